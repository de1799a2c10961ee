"""Keeps the data tests away from the real download addresses and from the user's cache."""

import dataclasses

import pooch
import pytest

from vae_certificates.data.catalogue import CATALOGUE


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooch, "os_cache", lambda project: folder)
        for name, entry in CATALOGUE.items():
            # requests has no adapter for this scheme, so it opens no connection.
            patch.setitem(CATALOGUE, name, dataclasses.replace(entry, mirrors=("none://mirror/",)))
        yield folder
