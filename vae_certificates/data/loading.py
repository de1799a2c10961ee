"""The two ways in: `load_dataset` for any source of images, and `fetch` for login nodes.

Only the real pixels pass under a built-in data set's name.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike

from gibbsvi.checks import check_choice, check_number
from gibbsvi.errors import InputError
from gibbsvi.runs import enough_memory
from vae_certificates.data import omniglot
from vae_certificates.data.catalogue import CATALOGUE
from vae_certificates.data.dataset import Dataset
from vae_certificates.data.download import data_folder, gather, has_checksum
from vae_certificates.data.own import read_own, with_test
from vae_certificates.data.pixels import as_images, describe
from vae_certificates.data.readers.formats import read_file
from vae_certificates.data.spool import Spool
from vae_certificates.data.synthetic import MAX_STROKES, SIDE, draw_strokes

Location = str | os.PathLike[str]
STROKES_SIZE = 10_000
_STROKES_TEST_SIZE = 2_000

DATASETS: Mapping[str, str] = MappingProxyType(
    {name: entry.description for name, entry in CATALOGUE.items()}
    | {"strokes": "Generated binary pen strokes, with no download: 10,000 + 2,000 images"}
)


@enough_memory("Images take 4 bytes a value: use fewer or smaller ones, or more memory.")
def load_dataset(
    source: Location | ArrayLike,
    data_dir: Location | None = None,
    *,
    test: Location | ArrayLike | None = None,
    size: int | None = None,
    download: bool = True,
) -> Dataset:
    """Load a built-in data set or the user's own images.

    Parameters
    ----------
    source
        A name in `DATASETS`, a file or folder, or an array with the images along its first axis.
        Text that is a built-in name always means that data set: write "./mnist" for a folder.
    data_dir
        Where the built-in data sets' files are, or are downloaded to. The default is
        GIBBSVI_DATA_DIR, else the user's cache.
    test
        The test images, for own images whose source has none.
    size
        The number of training images, for "strokes" only.
    download
        Whether a missing file is downloaded, or an error.
    """
    name = built_in_name(source)
    if size is not None and name != "strokes":
        raise InputError("A size can be given only for the generated data set strokes.")
    if name is None:
        return _load_own(source, test)
    if test is not None:
        raise InputError(f"{name} has its own test images, so no others can be given.")
    return load_strokes(size) if name == "strokes" else load_named(name, data_dir, download)[0]


def fetch(name: str, data_dir: Location | None = None) -> list[Path]:
    """Download what `data_dir` lacks of the data set `name`, check it, and return its files."""
    name = _known_name(name)
    return [] if name == "strokes" else load_named(name, data_dir, download=True)[1]


def _known_name(text: str) -> str:
    return check_choice("data set", re.sub("(?i)binarised", "binarized", str(text)), DATASETS)


def built_in_name(source: object) -> str | None:
    """The name in `DATASETS` that `source` spells, or None if it is a path or an array."""
    if not isinstance(source, str):
        return None
    try:
        return _known_name(source)
    except InputError as error:
        if os.path.exists(os.path.expanduser(source)) or any(mark in source for mark in "./\\"):
            return None
        raise InputError(f"{error} Or give the path of your own images.") from None


def _load_own(source: Location | ArrayLike, test: Location | ArrayLike | None) -> Dataset:
    name = _own_name(source)
    found = read_own(source, "The array of images")
    if test is not None:
        found = with_test(found, read_own(test, "The array of test images"), name)
    shape = found.train.shape[1:]
    if found.test is not None and found.test.shape[1:] != shape:
        raise InputError(
            f"{name}: the training images have shape {shape}, "
            f"but the test images {found.test.shape[1:]}."
        )
    dataset = Dataset(
        name,
        found.train.reshape(len(found.train), -1),
        None if found.test is None else found.test.reshape(len(found.test), -1),
        shape,
    )
    return dataclasses.replace(dataset, notices=(*found.notices, *describe(dataset)))


def _own_name(source: object) -> str:
    """The file's or folder's name, marked if a table's reader could take it for a built-in one."""
    if not isinstance(source, str | os.PathLike | Spool):
        return "array"
    name = source.name if isinstance(source, Spool) else os.path.basename(os.path.abspath(source))
    try:
        return name if built_in_name(name) is None else f"{name} (own images)"
    except InputError:
        return name


def load_strokes(size: int | None) -> Dataset:
    """The spawn keys give streams that no seed of `strokes` reproduces."""
    size = STROKES_SIZE if size is None else size
    size = check_number("size", size, low=1, high=MAX_STROKES, integer=True)
    train, test = np.random.SeedSequence(0).spawn(2)
    return Dataset(
        "strokes", draw_strokes(size, train), draw_strokes(_STROKES_TEST_SIZE, test), (SIDE, SIDE)
    )


def load_named(name: str, data_dir: Location | None, download: bool) -> tuple[Dataset, list[Path]]:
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
