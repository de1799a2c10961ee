"""Finding images that are altered copies of others: binarised, rescaled, inverted or turned.

Images are compared by the correlation of their coarse content, in each orientation. Honest images
can be very alike, as MNIST's ones are, so no distance alone marks a copy. What does is a match that
stands out: an image's *ratio* is its distance to its nearest image over that to the next nearest.
Two sets share drawings if small ratios are far more common between them than within one of them.
"""

import math
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from vae_certificates.data.dataset import Pixels
from vae_certificates.data.split import frozen_stream
from vae_certificates.data.spool import blocks

QUERIES = 600  # images that are looked up, among all the images of the other set
FREQUENCIES = 14  # of the cosine transform, along each side
SLACK = 1.2  # honest sets in two binarisations can have ratios lower by this factor between them
CHANCE = 1e-6  # of so many small ratios between the sets, were the two alike
MOST_VERSIONS = 64
_STANDS_OUT = 0.75  # the largest ratio that can mark a copy
_FLOOR = 1e-3  # distances below it are rounding
_BLOCK = 256  # targets at once, so that their correlations stay in the processor's cache

Planes = NDArray[np.float32]  # (images, height, width)
Features = NDArray[np.float32]  # (even or odd along each side: 4, images, frequencies)


def have_near_copies(first: Pixels, second: Pixels, shape: tuple[int, ...]) -> bool:
    """Whether two sets, each without exact repeats, clearly hold versions of the same images."""
    small, large = sorted((first, second), key=len)
    if len(small) < 2 or len(large) < 8:
        return False
    # A weak match shows best from the cleaner set, if enough of its images can have one.
    both_ways = len(large) <= 4 * len(small) and len(small) >= 8
    return _found_in(large, small, shape) or (both_ways and _found_in(small, large, shape))


def _found_in(pool: Pixels, images: Pixels, shape: tuple[int, ...]) -> bool:
    """Whether `images` have matches in `pool` that stand out more than those within it do."""
    targets, chosen = _features(pool, shape), _sample(len(pool), 2 * QUERIES)
    across = _ratios(_views(images[_sample(len(images), QUERIES)], shape), targets)
    return _in_excess(across, _ratios(_views(pool[chosen], shape), targets, chosen))


def versions_of_each(images: Pixels, shape: tuple[int, ...]) -> int:
    """k, if nine images in ten lie in a group of exactly k near copies, else 1.

    Independent draws may fall in clusters too, but not in clusters of one size.
    """
    if len(images) < 40:
        return 1
    chosen, count = _sample(len(images), QUERIES // 3), min(MOST_VERSIONS, len(images) // 10)
    nearest = _distances(_views(images[chosen], shape), _features(images, shape), count, chosen)
    shares = np.mean(nearest[:, :-1] < _STANDS_OUT * nearest[:, 1:], axis=0)
    return int(shares.argmax()) + 2 if shares.max() >= 0.9 else 1


def _in_excess(across: Pixels, within: Pixels) -> bool:
    """Whether, below some cut, a binomial test is sure that ratios are more common `across`."""
    cuts = np.sort(across[across < _STANDS_OUT])
    hits, others = np.arange(1, len(cuts) + 1), np.searchsorted(np.sort(within), SLACK * cuts)
    chances = bdtrc(hits - 1, hits + others, len(across) / (len(across) + len(within)))
    return bool((chances < CHANCE).any())


def _sample(count: int, size: int) -> NDArray[np.int64]:
    return frozen_stream(count).permutation(count)[:size]


def _planes(images: Pixels, shape: tuple[int, ...]) -> Planes:
    layout = (1, 1, *shape)[-3:]
    return np.concatenate([each.reshape(-1, *layout).mean(axis=1) for each in blocks(images)])


def _cosines(side: int, count: int) -> NDArray[np.float32]:
    """The lowest waves of the cosine transform, with a row of zeros if their number is odd."""
    orders = np.arange(min(side, count))[:, None]
    waves = np.cos(math.pi * orders * (np.arange(side) + 0.5) / side)
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    return np.pad(waves, [(0, len(waves) % 2), (0, 0)]).astype(np.float32)


def _features(images: Pixels, shape: tuple[int, ...]) -> Features:
    parts = (images[first : first + _BLOCK] for first in range(0, len(images), _BLOCK))
    return np.concatenate([_coarse(_planes(part, shape)) for part in parts], axis=1)


def _coarse(planes: Planes) -> Features:
    """Unit vectors of low frequencies, without the mean. A blank image's is 0."""
    count, height, width = planes.shape
    rows = _cosines(height, FREQUENCIES)
    columns = _cosines(width, FREQUENCIES**2 // min(height, FREQUENCIES))
    waves = rows @ planes @ columns.T
    waves[:, 0, 0] = 0
    waves /= np.linalg.norm(waves, axis=(1, 2), keepdims=True).clip(min=_FLOOR)
    return np.stack([waves[:, i::2, j::2].reshape(count, -1) for i in (0, 1) for j in (0, 1)])


def _views(images: Pixels, shape: tuple[int, ...]) -> list[Features]:
    """Features as given and transposed. If images are oblong, either set may be the transposed."""
    planes = _planes(images, shape)
    count, height, width = planes.shape
    turned = [planes, planes.transpose(0, 2, 1).reshape(planes.shape)]
    if height != width:
        turned.append(planes.reshape(count, width, height).transpose(0, 2, 1))
    return [_coarse(each) for each in turned]


def _likeness(view: Features, targets: Features) -> Pixels:
    """The largest size of each pair's correlation under flips, which negate the odd frequencies."""
    even, across, down, odd = view @ targets.transpose(0, 2, 1)
    return np.maximum(abs(even + odd) + abs(across + down), abs(even - odd) + abs(across - down))


def _ratios(
    views: list[Features], targets: Features, own: NDArray[np.int64] | None = None
) -> Pixels:
    nearest = _distances(views, targets, 2, own)
    return nearest[:, 0] / nearest[:, 1]


def _distances(
    views: list[Features], targets: Features, count: int, own: NDArray[np.int64] | None
) -> Pixels:
    """Each image's `count` least distances to the targets, leaving out its `own` place in them."""
    best = np.zeros((views[0].shape[1], count), np.float32)
    for first in range(0, targets.shape[1], _BLOCK):
        block = targets[:, first : first + _BLOCK]
        alike = reduce(np.maximum, (_likeness(view, block) for view in views))
        if own is not None:
            rows = np.flatnonzero((first <= own) & (own < first + _BLOCK))
            alike[rows, own[rows] - first] = 0
        best = np.partition(np.hstack([best, alike]), -count, axis=1)[:, -count:]
    return np.sort(1 - best, axis=1).clip(min=0) + np.float32(_FLOOR)
