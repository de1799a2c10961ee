"""The user's own encoder and decoder: loading them, and checking that they can be certified."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gibbsvi.runs import InputError, derive_seed, load_object
from vae_certificates.data import Dataset, load_dataset
from vae_certificates.data.dataset import is_binary
from vae_certificates.devices import own_random_state
from vae_certificates.images import Images, Location, resolve
from vae_certificates.model import VAE, latent_size
from vae_certificates.split import NO_INDICES, Indices, fingerprints

CPU = torch.device("cpu")
_PROBES = 8
_SAME_DRAWINGS = {"omniglot", "omniglot-rebuilt"}


def load_model(model: Any, base: Path, seed: int = 0) -> VAE:
    """A private copy, on the CPU and in evaluation mode, of the modules that `model` names.

    `model` is a pair (encoder, decoder), a module with those two attributes, a function or class
    that returns either, or "file.py:name" for any of these. Fresh weights are drawn from `seed`.
    """
    with own_random_state(CPU, derive_seed("own model", seed)):
        found = load_object(model, base) if isinstance(model, str) else model
        if callable(found) and not isinstance(found, nn.Module):
            try:
                found = found()
            except Exception as error:
                raise InputError(f"Building the model failed: {error!r}") from error
    if hasattr(found, "encoder") and hasattr(found, "decoder"):
        found = (found.encoder, found.decoder)
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise InputError(
            "model must give a pair (encoder, decoder) of torch modules, or a module with those "
            f"two attributes, not a {type(found).__name__}."
        )
    vae = VAE(*found)
    if any(map(nn.parameter.is_lazy, (*vae.parameters(), *vae.buffers()))):
        raise InputError("The model has lazy layers with no weights yet. Call it once on zeros.")
    try:
        return copy.deepcopy(vae).cpu().eval()
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The model cannot be copied: {error}") from error


def seen_indices(
    seen: Any, images: Images, base: Path, data_dir: Location | None, copies: str
) -> Indices:
    """Which training images a model saw, from "none", their indices, a mask or the images."""
    train = images.dataset.train
    if isinstance(seen, str) and seen.strip().lower() in ("none", "all"):
        return NO_INDICES if seen.strip().lower() == "none" else np.arange(len(train))
    if isinstance(seen, bool | int | float):
        raise InputError(f'seen must be "none", a list of indices or images, not {seen!r}.')
    if not isinstance(seen, str | os.PathLike):
        seen = list(seen) if isinstance(seen, set | frozenset) else seen
        seen = np.asarray(seen.detach().cpu() if isinstance(seen, Tensor) else seen)
        if seen.ndim == 1:
            return _checked_indices(seen, len(train))
    if copies == "keep":
        raise InputError(
            'With copies = "keep", equal pixels do not say which draws the model saw. Give `seen` '
            "as indices."
        )
    shown = load_dataset(resolve(seen, base), data_dir)
    _check_matchable(shown, images.dataset)
    parts = [part for part in (shown.train, shown.test) if part is not None]
    known = {fingerprint for part in parts for fingerprint in fingerprints(part)}
    return np.flatnonzero([each in known for each in fingerprints(train)]).astype(np.int64)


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


@torch.no_grad()
def check_independence(vae: VAE, images: np.ndarray) -> None:
    """Refuse a network whose output for an image depends on anything but that image and its z.

    Evaluation mode already turns dropout off and freezes batch statistics. This finds the layers
    that ignore it, by changing what should not matter: the call, the order and the companions.
    """
    probe = copy.deepcopy(vae).cpu().eval()
    state = copy.deepcopy(probe.state_dict())
    x = torch.tensor(images[np.arange(_PROBES) % len(images)])
    with own_random_state(CPU, 0):
        noise = torch.randn(_PROBES, latent_size(probe, x.shape[1]))
        strangers, other_noise = torch.rand(40, x.shape[1]), 3 * torch.randn(40, noise.shape[1])
        first, again = probe(x, noise), probe(x, noise)
        mixed = probe(torch.cat([strangers, x.flip(0)]), torch.cat([other_noise, noise.flip(0)]))
        halves = [probe(*half) for half in zip(x.chunk(2), noise.chunk(2), strict=True)]
    if any(not _agree(value, state[name], 0) for name, value in probe.state_dict().items()):
        raise InputError(
            "The model changes its own state as it reads images, even in evaluation mode, so its "
            "losses are not independent. Update statistics only when `self.training` is true."
        )
    for part, output in (("encoder", "mean"), ("encoder", "log_sd"), ("decoder", "logits")):
        reference = getattr(first, output)
        if not _agree(getattr(again, output), reference, 1e-6):
            raise InputError(
                f"The {part} gives other outputs on a second call, even in evaluation mode, so "
                "its certificate could not be verified. Use nn.Dropout, or pass "
                "training=self.training to F.dropout."
            )
        in_company = getattr(mixed, output)[-_PROBES:].flip(0)
        apart = torch.cat([getattr(half, output) for half in halves])
        if not (_agree(in_company, reference, 1e-4) and _agree(apart, reference, 1e-4)):
            raise InputError(
                f"The {part}'s output for an image depends on the other images in its batch, so "
                "the losses are not independent. Batch normalisation needs "
                "track_running_stats=True; layer and group normalisation are always safe."
            )


def _agree(values: Tensor, reference: Tensor, tolerance: float) -> bool:
    """Equality to within a fraction of the largest value. NaN is left for the scoring to name."""
    values, reference = values.double().nan_to_num(), reference.double().nan_to_num()
    scale = reference.abs().max().item() if reference.numel() else 0.0
    return torch.allclose(values, reference, rtol=0, atol=tolerance * scale)


@torch.no_grad()
def gives_probabilities(vae: VAE, pixels: int) -> bool:
    """Whether the decoder's outputs stay in [0, 1] for wild codes, as logits would not."""
    generator = torch.Generator().manual_seed(0)
    outputs = vae.decoder(100 * torch.randn(64, latent_size(vae, pixels), generator=generator))
    return bool(0 <= outputs.min() < outputs.max() <= 1)
