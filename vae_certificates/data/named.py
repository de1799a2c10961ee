"""Loading the built-in data sets. Only the real pixels pass under a data set's name."""

import os
from pathlib import Path

import numpy as np

from gibbsvi.runs import InputError, check_number
from vae_certificates.data import omniglot
from vae_certificates.data.catalogue import CATALOGUE
from vae_certificates.data.dataset import Dataset
from vae_certificates.data.download import data_folder, gather, has_checksum
from vae_certificates.data.pixels import as_images
from vae_certificates.data.readers.formats import read_file
from vae_certificates.data.synthetic import MAX_STROKES, SIDE, draw_strokes

STROKES_SIZE = 10_000
_STROKES_TEST_SIZE = 2_000


def load_strokes(size: int | None) -> Dataset:
    """The spawn keys give streams that no seed of `strokes` reproduces."""
    size = STROKES_SIZE if size is None else size
    size = check_number("size", size, low=1, high=MAX_STROKES, integer=True)
    train, test = np.random.SeedSequence(0).spawn(2)
    return Dataset(
        "strokes", draw_strokes(size, train), draw_strokes(_STROKES_TEST_SIZE, test), (SIDE, SIDE)
    )


def load_named(
    name: str, data_dir: str | os.PathLike[str] | None, download: bool
) -> tuple[Dataset, list[Path]]:
    """A data set of the catalogue, and the files that it was read from."""
    paths = gather(name, CATALOGUE[name], data_folder(data_dir), download)
    try:
        dataset = omniglot.load_rebuilt(paths) if name == omniglot.NAME else _decode(name, paths)
    except InputError as error:
        raise InputError(f"{error} Remove the file to have it downloaded again.") from error
    if dataset is None:
        raise InputError(
            f"The images in {', '.join(map(str, paths))} are not those of {name}. Move these "
            "files away to have the real ones downloaded, or give their path as the data set."
        )
    return dataset, paths


def _decode(name: str, paths: list[Path]) -> Dataset | None:
    """The data set, or None if the files hold other images."""
    entry = CATALOGUE[name]
    if entry.digest is None and not all(map(has_checksum, paths, entry.files.values())):
        return None
    parts = []
    for path in paths:
        stored = read_file(path)
        parts += [as_images(a, str(path)) for a in (stored.train, stored.test) if a is not None]
    if any(part.shape[1:] != (28, 28) for part in parts):
        return None
    *train, test = (part.reshape(len(part), -1) for part in parts)
    joined = train[0] if len(train) == 1 else np.concatenate(train)
    dataset = Dataset(name, joined, test, (28, 28), entry.notices)
    return dataset if entry.digest is None or dataset.digest == entry.digest else None
