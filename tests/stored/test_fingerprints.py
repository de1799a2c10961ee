"""What a user's code can reach of ours has the fingerprint that the release gave it.

Stored results are found by these digests, so a move or a new name must not change them. The file
beside this one was written by the first release, with `digest_of`. Never write it again.
"""

import json
from pathlib import Path

import pytest

import gibbsvi.schedules
import gibbsvi.tabular
import vae_certificates.data
import vae_certificates.model
import vae_certificates.training
from gibbsvi.runs import code_digest, released_names

DIGESTS = json.loads((Path(__file__).parent / "fingerprints-1" / "digests.json").read_text())


def digest_of(expression):
    names = {"gibbsvi": gibbsvi, "vae_certificates": vae_certificates}
    return code_digest(eval(expression, names))


@pytest.mark.parametrize("expression", DIGESTS)
def test_the_digest_is_the_released_one(expression):
    assert digest_of(expression) == DIGESTS[expression]


def test_a_move_would_change_it(monkeypatch):
    monkeypatch.setattr(released_names, "_MODULES", {})
    assert digest_of("gibbsvi.Problem") != DIGESTS["gibbsvi.Problem"]
