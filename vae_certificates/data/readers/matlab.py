"""MATLAB files (versions 5 to 7), whose images may run along the first axis or the last."""

import math

import numpy as np

from gibbsvi.runs import InputError
from vae_certificates.data.readers.matfile import numeric_arrays
from vae_certificates.data.readers.names import Splits, choose_splits, is_labels

_Shape = tuple[int, ...]


def read_mat(data: bytearray, where: str) -> Splits[np.ndarray]:
    """The file's images, moved to the first axis."""
    arrays = {
        name: array
        for name, array in numeric_arrays(data, where).items()
        if not is_labels(name) and max(array.shape) < array.size  # not a vector
    }
    stored = choose_splits(arrays, where, "dense array")
    splits = [array for array in (stored.train, stored.test) if array is not None]
    axis = _image_axis([array.shape for array in splits], where)
    train, *test = (array if axis == 0 else _from_last_axis(array) for array in splits)
    notice = (
        f"The MATLAB array of size {_size(stored.train.shape)} was read as "
        f"{len(train):,} images along its {'first' if axis == 0 else 'last'} axis."
    )
    return Splits(train, test[0] if test else None, (*stored.notices, notice))


def _size(shape: _Shape) -> str:
    return " x ".join(map(str, shape))


def _is_square(shape: _Shape) -> bool:
    if len(shape) == 1:
        return math.isqrt(shape[0]) ** 2 == shape[0]
    return shape[-1] == shape[-2] or shape[0] == shape[1]


def _image_axis(shapes: list[_Shape], where: str) -> int:
    """0 or -1: the first of these clues that singles one out decides."""
    train, test = shapes[0], shapes[-1]
    clues = [
        (train[1:] == test[1:], train[:-1] == test[:-1]),  # both splits have one image size
        (_is_square(train[1:]), _is_square(train[:-1])),
    ]
    if len(train) > 2:
        clues.append((train[0] > max(train[1:]), train[-1] > max(train[:-1])))
    for first, last in clues:
        if first != last:
            return 0 if first else -1
    raise InputError(
        f"{where}: an array of size {_size(train)} could hold its images along the first axis or "
        "the last. Save it as height x width x count, or as .npy with the count first."
    )


def _from_last_axis(array: np.ndarray) -> np.ndarray:
    """MATLAB flattens a matrix column by column, so a column of a square image is transposed."""
    images = np.moveaxis(array, -1, 0)
    if images.ndim == 2 and _is_square(images.shape[1:]):
        side = math.isqrt(images.shape[1])
        return images.reshape(-1, side, side).transpose(0, 2, 1)
    return images
