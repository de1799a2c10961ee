"""Where a method that takes small noisy steps should begin, found in a few passes over the rows.

The search for modes runs on a sample of the rows, and all rows then settle each peak. Beyond a few
dimensions it runs only if a first climb finds the posterior nearly Gaussian at its peak. A network
has no such peak: its steps begin near the prior's centre, off the saddle that lies there.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.prior import Prior, log_det, squared_length, standard_normal, whiten
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics.lbfgs import minimise
from gibbsvi.inference.numerics.mean_field import MeanFields
from gibbsvi.inference.numerics.noisy_score import is_sampled, on_rows
from gibbsvi.inference.search.modes import FEW_DIMENSIONS, find_modes
from gibbsvi.inference.search.peaks import (
    NEGLIGIBLE,
    SAME_MODE,
    Modes,
    Peaks,
    ascend,
    by_owner,
    elsewhere,
    polish,
)
from gibbsvi.inference.search.scouts import valleys

MAX_CLIMBED = 128  # dimensions, in which a peak's curvature is worth its 2p gradients
SAMPLE = 4096  # rows that a search sees
STARTS = 4
NEAR = 0.1  # how far from the prior's centre a first point lies, if the prior is wider
PROBES, LEEWAY = 32, 2.0  # pairs of points, and by what factor their drop may miss a Gaussian's


def near_centre(prior: Prior, rng: np.random.Generator, *shape: int, reach: float = NEAR) -> Tensor:
    offsets = prior.scale.clamp(max=reach) * standard_normal(rng, *shape, prior.dimension)
    return prior.centre + offsets


def first_gaussians(target: Target, rng: np.random.Generator, each: int) -> MeanFields:
    """`each` for every posterior in turn: at the user's starts, or else near the prior's centre."""
    prior, count = target.prior, len(target)
    if target.start is None:
        mean = near_centre(prior, rng, count * each)
    else:
        mean = target.start[torch.arange(each) % len(target.start)].repeat(count, 1)
    return MeanFields.narrow(mean, prior.scale.clamp(max=NEAR))


def as_modes(target: Target, peaks: Peaks) -> Modes:
    mean, chol, log_mass, _ = polish(target, peaks)
    log_mass = log_mass.nan_to_num(-1e300, -1e300, -1e300)
    table, real = by_owner(peaks.owner, log_mass, len(target))
    log_mass = log_mass[table].masked_fill(~real, -torch.inf)
    return Modes(mean[table], chol[table], log_mass, torch.zeros_like(target.beta))


def climbs(target: Target, owner: np.ndarray, origins: Tensor) -> Peaks:
    return ascend(target, owner, origins, torch.zeros(len(owner), dtype=torch.bool))


def modes_above(target: Target, origins: Tensor) -> Modes:
    """The peak that a climb reaches from each origin (r, s, p)."""
    owner, search = np.arange(len(target)).repeat(origins.shape[1]), target.for_search()
    return as_modes(search, climbs(search, owner, origins.flatten(0, 1)))


def is_nearly_gaussian(target: Target, modes: Modes, rng: np.random.Generator) -> np.ndarray:
    """Whether the density falls round each posterior's best mode about as its curvature says."""
    mean, z = modes.mean[:, :1], standard_normal(rng, len(target), PROBES, target.prior.dimension)
    z = torch.cat([0 * z[:, :1], z, -z], 1)
    heights = target.for_search().log_density(mean + z @ modes.chol[:, 0].mT)
    ratio = (heights[:, :1] - heights).sum(1) / (squared_length(z).sum(1) / 2)
    return ((ratio > 1 / LEEWAY) & (ratio < LEEWAY)).numpy()


def _with_valleys(sample: Target, modes: Modes, rng: np.random.Generator) -> Modes:
    """A sample's noise can outweigh any mode's mass, so those it finds light are listed too."""
    low, owner = valleys(sample, rng, STARTS)
    if len(owner):
        peaks = climbs(sample, owner, low)
        if len((peaks := peaks.take(elsewhere(peaks, modes))).owner):
            return modes.beside(as_modes(sample, peaks))
    return modes


def _fits_all_rows(target: Target, mean: Tensor, frame: Tensor, rng: np.random.Generator) -> bool:
    """Whether slopes an sd from each peak (c, p) are about those that its frame foretells."""
    z = torch.from_numpy(rng.choice([-1.0, 1.0], (len(mean), 2, mean.shape[1])))
    slopes = target.score(mean[:, None] + torch.cat([z, -z], 1) @ frame.mT)[1] @ frame
    return bool(((slopes + torch.cat([z, -z], 1)).abs() <= LEEWAY).all())


def _on_all_rows(target: Target, modes: Modes, rng: np.random.Generator) -> Modes:
    """Climb on from a sample's modes, in its frames, and weigh them again.

    A sample that lacks a rare feature or an outlier has the wrong curvature. Only then is that
    taken again, at 2p passes over all rows.
    """
    used = modes.log_mass > -1e300
    used[:, 0] = True
    owner, origin, frame = used.nonzero()[:, 0].numpy(), modes.mean[used], modes.chol[used]

    def objective(x: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = origin[which, None] + reach * torch.from_numpy(x)[:, None] @ frame[which].mT
        values, slopes = target.take(owner[which]).score(points)
        return -values[:, 0].numpy() / reach**2, -(slopes @ frame[which])[:, 0].numpy() / reach

    reach = math.sqrt(1 + 10 * float(target.beta.max()) / SAMPLE)  # a sample's error, in sds
    with np.errstate(all="ignore"):
        found = minimise(objective, np.zeros(origin.shape), passes=30, tolerance=0.1 / reach)
    mean, log_mass = modes.mean.clone(), torch.full_like(modes.log_mass, -torch.inf)
    mean[used] = origin + reach * (frame @ torch.from_numpy(found.x)[..., None])[..., 0]
    volume = log_det(frame) + origin.shape[1] * math.log(2 * math.pi) / 2
    log_mass[used] = (volume - reach**2 * torch.from_numpy(found.value)).clamp(min=-1e300)
    chol = modes.chol.clone()
    if not target.clock.is_up() and not _fits_all_rows(target.take(owner), mean[used], frame, rng):
        mean[used], chol[used], masses, _ = polish(target, climbs(target, owner, mean[used]))
        log_mass[used] = masses.nan_to_num(-1e300, -1e300, -1e300)
    same = whiten(mean[:, None], mean, chol).norm(dim=-1) < SAME_MODE
    log_mass[(same & log_mass.isfinite()[..., None]).triu(1).any(1)] = -torch.inf
    log_mass[log_mass < log_mass.amax(1, keepdim=True) - NEGLIGIBLE] = -torch.inf
    return replace(modes, mean=mean, chol=chol, log_mass=log_mass).heaviest(mean.shape[1])


def footholds(
    target: Target, rng: np.random.Generator, start: Tensor | None, any_shape: bool = False
) -> Modes | None:
    """Modes to step from, or None. With `start` (s, p), only those that climbs from there reach.

    Peaks that are far from Gaussian are left out in many dimensions, unless `any_shape` will do.
    """
    count, p = len(target), target.prior.dimension
    if p > MAX_CLIMBED or target.clock.is_up():
        return None
    target.clock.at("finding modes")
    sampled = is_sampled(target, SAMPLE) and not target.summarised
    sample = on_rows(target, rng.choice(target.rows, SAMPLE, replace=False)) if sampled else target
    modes = None if start is None else modes_above(sample, start.expand(count, -1, -1))
    if p > FEW_DIMENSIONS and not any_shape:
        first = modes or modes_above(sample, near_centre(target.prior, rng, count, 1))
        if is_nearly_gaussian(sample, first, rng).mean() < 0.5:
            return None
    if modes is None:
        modes = find_modes(sample, rng, STARTS)
        modes = _with_valleys(sample.for_search(), modes, rng) if sampled else modes
    return _on_all_rows(target.for_search(), modes, rng) if sampled else modes
