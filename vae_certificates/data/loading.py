"""The two ways in: `load_dataset` for any source of images, and `fetch` for login nodes."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from numpy.typing import ArrayLike

from gibbsvi.runs import InputError, check_choice, enough_memory
from vae_certificates.data.catalogue import CATALOGUE
from vae_certificates.data.dataset import Dataset
from vae_certificates.data.named import load_named, load_strokes
from vae_certificates.data.own import read_own, with_test
from vae_certificates.data.pixels import describe

Location = str | os.PathLike[str]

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

    Args:
        source: A name in `DATASETS`, a file or folder, or an array with the images along its
            first axis. Text that is a built-in name always means that data set: write
            "./mnist" for a folder.
        data_dir: Where the built-in data sets' files are, or are downloaded to. The default is
            GIBBSVI_DATA_DIR, else the user's cache.
        test: The test images, for own images whose source has none.
        size: The number of training images, for "strokes" only.
        download: Whether a missing file is downloaded, or an error.
    """
    name = _built_in_name(source)
    if size is not None and name != "strokes":
        raise InputError("A size can be given only for the generated data set strokes.")
    if name is None:
        return _load_own(source, test)
    if test is not None:
        raise InputError(f"{name} has its own test images, so no others can be given.")
    return load_strokes(size) if name == "strokes" else load_named(name, data_dir, download)[0]


def fetch(name: str, data_dir: Location | None = None) -> list[Path]:
    """Download what `data_dir` lacks of a built-in data set, check it, and return its files."""
    name = _known_name(name)
    return [] if name == "strokes" else load_named(name, data_dir, download=True)[1]


def _known_name(text: str) -> str:
    return check_choice("data set", re.sub("(?i)binarised", "binarized", str(text)), DATASETS)


def _built_in_name(source: object) -> str | None:
    """The data set that `source` names, or None if it is a path or an array."""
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
    if not isinstance(source, str | os.PathLike):
        return "array"
    name = os.path.basename(os.path.abspath(source))
    try:
        return name if _built_in_name(name) is None else f"{name} (own images)"
    except InputError:
        return name
