"""Which of the images a user's model has met, from the user's statement of it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gibbsvi.runs import InputError
from vae_certificates.data import Dataset, load_dataset
from vae_certificates.data.dataset import is_binary
from vae_certificates.images import Images, Location, resolve
from vae_certificates.split import NO_INDICES, Indices, fingerprints

_SAME_DRAWINGS = {"omniglot", "omniglot-rebuilt"}


@dataclass(frozen=True, eq=False)
class Seen:
    """Sorted indices into the training images, and reasons to doubt that they are all."""

    indices: Indices
    doubts: tuple[str, ...] = ()


def read_seen(
    seen: Any, images: Images, base: Path, data_dir: Location | None, copies: str
) -> Seen:
    """Which training images a model saw, from "none", their indices, a mask or the images."""
    train = images.dataset.train
    if isinstance(seen, str) and seen.strip().lower() in ("none", "all"):
        return Seen(NO_INDICES if seen.strip().lower() == "none" else np.arange(len(train)))
    if isinstance(seen, bool | int | float):
        raise InputError(f'seen must be "none", a list of indices or images, not {seen!r}.')
    if not isinstance(seen, str | os.PathLike):
        seen = list(seen) if isinstance(seen, set | frozenset) else seen
        seen = np.asarray(seen.detach().cpu() if isinstance(seen, Tensor) else seen)
        if seen.ndim == 1:
            return Seen(_checked_indices(seen, len(train)))
    if copies == "keep":
        raise InputError(
            'With copies = "keep", equal pixels do not say which draws the model saw. Give `seen` '
            "as indices."
        )
    shown = load_dataset(resolve(seen, base), data_dir)
    _check_matchable(shown, images.dataset)
    parts = [part for part in (shown.train, shown.test) if part is not None]
    known = {fingerprint for part in parts for fingerprint in fingerprints(part)}
    return Seen(np.flatnonzero([each in known for each in fingerprints(train)]).astype(np.int64))


def _check_matchable(shown: Dataset, certified: Dataset) -> None:
    """Refuse seen images in another form. None would match, and all would count as unseen."""
    pixels = shown.train.shape[1], certified.train.shape[1]
    kinds = ["binary" if is_binary(each.train) else "grey" for each in (shown, certified)]
    if pixels[0] != pixels[1]:
        difference = f"have {pixels[0]} pixels and those to certify {pixels[1]}"
    elif kinds[0] != kinds[1]:
        difference = f"are {kinds[0]} and those to certify {kinds[1]}"
    elif {shown.name, certified.name} == _SAME_DRAWINGS:
        difference = f"are the drawings of {certified.name} with other pixels"
    else:
        return
    raise InputError(
        f"The images in `seen` {difference}, so they cannot be matched. Give indices instead."
    )


def _checked_indices(values: np.ndarray, count: int) -> Indices:
    if values.dtype == bool and len(values) == count:
        return np.flatnonzero(values).astype(np.int64)
    if not len(values):
        return NO_INDICES
    if values.dtype.kind not in "iu" or values.min() < 0 or values.max() >= count:
        raise InputError(
            f"The indices in `seen` must be whole numbers from 0 to {count - 1:,}, or {count:,} "
            "true-or-false values."
        )
    if len(values) == count > 2 and values.max() <= 1:
        raise InputError("`seen` looks like a mask of 0s and 1s. Give booleans, or indices.")
    return np.unique(values).astype(np.int64)
