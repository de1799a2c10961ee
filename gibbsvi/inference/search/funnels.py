"""Funnels: posteriors in which one coordinate sets the scale of others, as in a hierarchy.

No one Gaussian fits a funnel, and its mode lies in the neck, far from its mass. But it is nearly
Gaussian once that coordinate is held. So it is cut into slices along it, and each slice's Gaussian
is listed as a mode, from which samplers propose and against which their draws are weighed.
"""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.prior import log_det
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics.gaussian_descent import restrict
from gibbsvi.inference.numerics.proposal import gaussian_of
from gibbsvi.inference.search.peaks import Modes, ascend, climb, polish

STIFFENING = 2.0  # times the curvature, from one sd below a mode to one above
WIDENING = 1.0  # nats of volume for each sd. Both must be passed for slices to be cut.
DIRECTIONS = 3
CLEARLY = 2.0  # times as much must another coordinate stiffen the rest, to be taken for the scale
INDEPENDENT = 0.9  # a coordinate's sd given the others, as a share of its own
SURVEY, MAX_SLICES = 14, 48
REACH = 5.0  # of the first survey, in the prior's scales
DEPTH = 7.0  # nats below the heaviest slice, to which they go
FUNNEL_SLOPE, FUNNEL_RATIO = 2.5, 3.0


@dataclass(frozen=True)
class _Held(Target):
    """Posteriors with one coordinate held at a value, and a narrow Gaussian in its place."""

    axis: Tensor = field(kw_only=True)  # (r, p), true once
    value: Tensor = field(kw_only=True)  # (r,)
    width: Tensor = field(kw_only=True)  # (r,)

    def take(self, rows: np.ndarray) -> Self:
        some = super().take(rows)
        return replace(some, axis=self.axis[rows], value=self.value[rows], width=self.width[rows])

    def _slopes(self, u: Tensor, flat: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        axis = self.axis[:, None]
        value, width = self.value[:, None, None], self.width[:, None, None]
        density, _, slopes = super()._slopes(torch.where(axis, value, u), None)
        z = (u - value) / width * axis
        density = density - z.square().sum(-1) / 2
        return density, density, torch.where(axis, -z / width, slopes)


def _log_curvatures(
    search: Target, mean: Tensor, chol: Tensor, offsets: Tensor, rng: np.random.Generator
) -> Tensor:
    """Across each coordinate, in a random direction, at some sds along it: (r, offsets, p)."""
    count, p = mean.shape
    sds = chol.norm(dim=-1, keepdim=True)
    along = chol / sds @ chol.mT  # row j: one sd in coordinate j, and the others following
    across = torch.from_numpy(rng.choice([-1.0, 1.0], (count, 1, p))) @ chol.mT / p**0.5
    across = (across - along * (across.mT / sds))[:, None]
    places = mean[:, None, None] + offsets[:, None, None] * along[:, None]
    points = torch.stack([places, places - across, places + across], 1)
    heights = search.log_density(points.flatten(1, 3)).view(count, 3, len(offsets), p)
    return (2 * heights[:, 0] - heights[:, 1] - heights[:, 2]).log()


def _stiffening(search: Target, mean: Tensor, chol: Tensor, rng: np.random.Generator) -> Tensor:
    """For each coordinate, the log of the factor by which it changes the others' curvature (r, p).

    It is 0 unless the change is large, steady, and there in every direction that is tried.
    """
    p, offsets = mean.shape[1], torch.arange(-2.0, 3.0).double()
    least = max(math.log(STIFFENING), 4 * WIDENING / (p - 1))
    change = _log_curvatures(search, mean, chol, offsets[1::2], rng).diff(dim=1)[:, 0]
    change = change.nan_to_num(0, 0, 0)
    for _ in range(DIRECTIONS):
        change *= change.abs() > least
        rows = np.flatnonzero(change.any(1))
        if len(rows):
            found = _log_curvatures(search.take(rows), mean[rows], chol[rows], offsets, rng)
            steps = found.diff(dim=1) * change[rows, None].sign()
            # On the wide side, the curvature in directions that it does not scale takes over.
            narrowing = torch.where(change[rows, None] > 0, steps[:, 2:], steps[:, :2])
            change[rows] *= (narrowing > least / 2.5).all(1) & (steps > -0.05).all(1)
    return change.abs()


def _cause(search: Target, mean: Tensor, chol: Tensor, axis: Tensor) -> Tensor:
    """The scale itself, where `axis` (r,) stiffened the others only because the scale follows it.

    Each coordinate is moved alone, as far as it moves with the axis, and the others are probed.
    """
    (count, p), each = mean.shape, torch.arange(len(axis))
    moves = (chol @ chol[each, axis, :, None])[..., 0] / chol[each, axis].norm(dim=1)[:, None]
    probes = 0.5 / torch.linalg.inv_ex(chol).inverse.norm(dim=1)
    probes = (probes * (-1) ** torch.arange(p))[:, None] * (1 - torch.eye(p))
    places = mean[:, None, None] + torch.stack([-moves, moves], 1).diag_embed()
    points = torch.stack([places, places - probes[:, None], places + probes[:, None]], 1)
    heights = search.log_density(points.flatten(1, 3)).view(count, 3, 2, p)
    curvatures = (2 * heights[:, 0] - heights[:, 1] - heights[:, 2]).log()
    change = curvatures.diff(dim=1)[:, 0].abs().nan_to_num(0, 0, 0)
    most, which = change.max(1)
    return torch.where(most > CLEARLY * change[each, axis], which, axis)


def _second_scale(
    search: Target, mean: Tensor, chol: Tensor, axis: Tensor, rng: np.random.Generator
) -> Tensor:
    """The factor by which another coordinate changes the widths within a slice, or 0.

    A cone, as of a classifier, widens too, but samplers follow it. There all coordinates grow
    together, while a scale in its neck is independent of the rest.
    """
    change = _stiffening(search, mean, chol, rng)
    alone = restrict(chol, "diagonal").diagonal(dim1=1, dim2=2) > INDEPENDENT * chol.norm(dim=-1)
    change[torch.arange(len(axis)), axis] = 0
    most = (change * alone).amax(1)
    return (most / 2).exp() * (most > 0)


def _cut(
    search: Target, start: Tensor, axis: Tensor, values: Tensor, survey: tuple[Tensor, ...] = ()
) -> tuple[Tensor, ...]:
    """Means, factors and log masses of each posterior's slices at evenly spaced values (r, s).

    Each begins at `start`, or as the nearest slice of a `survey`, which is an earlier result.
    """
    count, size = values.shape
    owner = np.arange(count).repeat(size)
    parts = {part.name: getattr(search.take(owner), part.name) for part in fields(Target)}
    mask, width = torch.eye(start.shape[1], dtype=torch.bool)[axis], values[:, 1] - values[:, 0]
    held = _Held(**parts, axis=mask[owner], value=values.flatten(), width=0.6 * width[owner])
    each, flat = np.arange(len(owner)), torch.zeros(len(owner), dtype=torch.bool)
    if survey and survey[2].isfinite().any(1).all():
        means, chols, masses = (part[owner] for part in survey)
        distance = (means[each, :, axis[owner]] - held.value[:, None]).abs()
        nearest = distance.masked_fill(masses.isinf(), torch.inf).argmin(1)
        origin = torch.where(held.axis, held.value[:, None], means[each, nearest])
        frame = chols[each, nearest]
        frame[held.axis] = held.axis * held.width[:, None]
        mean, chol, log_mass, _ = polish(held, climb(held, each, origin, frame, flat, 100), frame)
    else:
        origin = torch.where(held.axis, held.value[:, None], start[owner])
        mean, chol, log_mass, _ = polish(held, ascend(held, each, origin, flat))
    log_mass = log_mass.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    log_mass -= math.log(0.6 * math.sqrt(2 * math.pi))
    return tuple(part.unflatten(0, (count, size)) for part in (mean, chol, log_mass))


def _find_axes(
    search: Target, modes: Modes, draws: Tensor | None, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Each posterior's scale coordinate or -1, and the point at which it showed.

    That is among its draws, or at one of its two heaviest modes. A mode alone may not do, since
    the density can rise until the neck is too narrow for a float.
    """
    axis, start = torch.full((len(search),), -1), modes.mean[:, 0].clone()
    slots = range(min(2, modes.mean.shape[1]))
    places = [(modes.mean[:, k], modes.chol[:, k], modes.log_mass[:, k] > -1e300) for k in slots]
    if draws is not None:
        mean, chol = gaussian_of(draws)
        places.insert(0, (mean, chol, mean.isfinite().all(1)))
    for mean, chol, real in places if start.shape[1] > 2 else ():
        rows = np.flatnonzero((axis < 0) & real)
        if len(rows):
            most, which = _stiffening(search.take(rows), mean[rows], chol[rows], rng).max(1)
            start[rows] = mean[rows]
            rows, which = rows[(most > 0).numpy()], which[most > 0]
        if len(rows):
            axis[rows] = _cause(search.take(rows), mean[rows], chol[rows], which)
    return axis, start


def with_slices(
    search: Target,
    modes: Modes,
    draws: Tensor | None,
    rng: np.random.Generator,
    skipped: Tensor | None = None,
) -> Modes:
    """The modes, and slices of each funnel that shows at them or among the draws."""
    axis, start = _find_axes(search, modes, draws, rng)
    wanted = axis if skipped is None else axis.masked_fill(skipped, -1)
    return replace(cut_along(search, modes, wanted, start, rng), sliced=axis)


def cut_along(
    search: Target,
    modes: Modes,
    axis: Tensor,
    start: Tensor,
    rng: np.random.Generator,
    cuts: tuple[int, ...] = (SURVEY, SURVEY, MAX_SLICES),
) -> Modes:
    """The modes, with slices in the place of those that lie deep in a funnel's neck.

    Each posterior is cut along its `axis` (r,), from `start` (r, p), or not at all where it is -1.
    `cuts` counts the slices of each round. A round spans the last one's heavy slices.
    """
    prior, count, second = search.prior, len(search), torch.zeros_like(search.beta)
    rows = np.flatnonzero(axis >= 0)
    size = cuts[-1] if len(rows) else 0
    mean, chol = modes.mean[:, :1].repeat(1, size, 1), modes.chol[:, :1].repeat(1, size, 1, 1)
    log_mass = torch.full((count, size), -torch.inf, dtype=torch.float64)
    if len(rows):
        start, own, each = start[rows], axis[rows], torch.arange(len(rows))
        low, high = (prior.centre[own] + side * REACH * prior.scale[own] for side in (-1, 1))
        low, high = low.minimum(start[each, own]), high.maximum(start[each, own])
        found: tuple[Tensor, ...] = ()
        for number in cuts:
            values = low[:, None] + (high - low)[:, None] * torch.linspace(0, 1, number).double()
            found = _cut(search.take(rows), start, own, values, found)
            means, chols, masses = found
            heavy = masses >= masses.amax(1, keepdim=True) - DEPTH
            step, start = values[:, 1] - values[:, 0], means[each, masses.argmax(1)]
            low = values.masked_fill(~heavy, torch.inf).amin(1) - step
            high = values.masked_fill(~heavy, -torch.inf).amax(1) + step
        heaviest = chols[each, masses.argmax(1)]
        second[rows] = _second_scale(search.take(rows), start, heaviest, own, rng)
        usable = masses.isfinite() & heavy
        mean[rows] = torch.where(usable[..., None], means, mean[rows])
        chol[rows] = torch.where(usable[..., None, None], chols, chol[rows])
        log_mass[rows] = masses.masked_fill(~usable, -torch.inf)
        narrowest = log_det(chols).masked_fill(~usable, torch.inf).amin(1, keepdim=True)
        deep = (log_det(modes.chol[rows]) < narrowest - DEPTH) & narrowest.isfinite()
        modes = replace(modes, log_mass=modes.log_mass.clone())
        modes.log_mass[rows] = modes.log_mass[rows].masked_fill(deep, -torch.inf)
    modes = modes.beside(Modes(mean, chol, log_mass, modes.unexhausted))
    return replace(modes, sliced=axis, unsliced=second)


def funnel(u: Tensor, log_density: Tensor, sampled: Tensor | None = None) -> np.ndarray:
    """How many times wider draws (r, m, p) are at one end of a funnel than at the other, or 0.

    In a funnel one coordinate sets the scale of others. Then the log density rises along it by many
    nats, while near a Gaussian the two are uncorrelated. Our moves have one scale, so they stay out
    of the neck, and nothing says how much lies in there. `sampled` (r,) names an axis to pass over.
    """
    count, size, p = u.shape
    result = np.zeros(count)
    sd, mean = torch.std_mean(u, 1, keepdim=True)
    centred = (log_density - log_density.mean(1, keepdim=True))[:, None]
    slopes = ((centred @ (u - mean)) / (sd * size))[:, 0].abs().nan_to_num(0, 0)
    if sampled is not None:
        slopes[torch.arange(p) == sampled[:, None]] = 0
    for row, axis in (slopes > FUNNEL_SLOPE).nonzero().tolist() if p > 1 else ():
        bands = u[row, u[row, :, axis].argsort()][: size - size % 6].view(6, -1, p)
        quartiles = bands.quantile(torch.tensor([0.25, 0.75]).double(), dim=1)
        widths = quartiles.diff(dim=0)[0].log()
        if bands.shape[1] >= 3 * p:  # given the others, since a common mean hides the narrowing
            given = restrict(gaussian_of(bands)[1], "diagonal").diagonal(dim1=1, dim2=2).log()
            widths = torch.stack([widths, given], 1)
        widening = (widths[-1] - widths[0]).abs().nan_to_num(0, 0)
        widening[..., axis] = 0
        result[row] = max(result[row], math.exp(widening.max()))
    return result * (result > FUNNEL_RATIO)
