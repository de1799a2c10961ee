"""Find each posterior's modes from several starts, and the Gaussian that fits at each.

The search starts from both sides: from the prior's centre and draws, and from the minimisers of the
empirical risk, which it reaches from `scouts` with the prior switched off. Where that shows more
than one peak it goes on, from more starts and from mixtures of the peaks' coordinates, until a
round adds no mass.

Curvature comes from differences of gradients across one posterior standard deviation, not from
second derivatives. That is the scale which matters, and it also serves losses with kinks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gibbsvi.inference.lbfgs import minimise
from gibbsvi.inference.scouts import valleys
from gibbsvi.inference.shoulders import MAX_SHOULDERS, shoulders
from gibbsvi.inference.symmetries import images
from gibbsvi.space import log_det, whiten
from gibbsvi.target import Target

CANDIDATES_PER_START = 16
SAME_MODE = 1.5  # in posterior sds
SAME_WIDTH = 8.0  # times as wide
NEGLIGIBLE = 16.0  # nats of mass below the best mode
SPIKE = 3.0  # nats above the points one sd away, where a Gaussian has 0.5 and a kink 1
NARROWER = 1e-3  # the first guess at a spike's width, as a share of its mode's
MAX_MODES = 64
MAX_TWINNINGS = 12
LATER_STARTS = 16  # at least, in each further round
FEW_DIMENSIONS = 10  # in which further rounds are cheap
EXHAUSTED = 0.02  # a round that adds a smaller share of the mass ends the search


@dataclass(frozen=True)
class Modes:
    """Up to s modes for each posterior, the heaviest first. Unused slots have log_mass = -inf."""

    mean: Tensor  # (r, s, p)
    chol: Tensor  # (r, s, p, p)
    log_mass: Tensor  # (r, s): Laplace's estimate of the mode's part of Z
    unexhausted: Tensor  # (r,): the share of the mass that was new in the last round, or let go

    @property
    def failed(self) -> np.ndarray:
        """Whether no start had a finite density and gradient."""
        return (self.log_mass[:, 0] <= -1e300).numpy()

    def take(self, rows: np.ndarray) -> Modes:
        return Modes(self.mean[rows], self.chol[rows], self.log_mass[rows], self.unexhausted[rows])

    def beside(self, other: Modes) -> Modes:
        log_mass = torch.cat([self.log_mass, other.log_mass], 1)
        mean, chol = torch.cat([self.mean, other.mean], 1), torch.cat([self.chol, other.chol], 1)
        return replace(self, mean=mean, chol=chol, log_mass=log_mass)

    def heaviest(self, most: int) -> Modes:
        """Sorted, and cut to as many slots as are used. What is cut counts as unexhausted."""
        log_mass, order = self.log_mass.sort(descending=True, stable=True)
        used = min(int(log_mass.isfinite().sum(1).max()), most)
        rows, order = torch.arange(len(order))[:, None], order[:, :used]
        let_go = self.unexhausted + log_mass.softmax(1)[:, used:].sum(1)
        return Modes(self.mean[rows, order], self.chol[rows, order], log_mass[:, :used], let_go)


@dataclass(frozen=True)
class _Peaks:
    """Where climbs ended, in one list for all posteriors."""

    owner: np.ndarray  # (b,)
    point: Tensor  # (b, p)
    height: Tensor  # (b,)
    scale: Tensor  # (b, p): a first guess at the peak's sds

    def take(self, which: Tensor) -> _Peaks:
        owner = self.owner[which.numpy()]
        return _Peaks(owner, self.point[which], self.height[which], self.scale[which])


def lower_factor(root: Tensor) -> Tensor:
    """The Cholesky factor of root root^T, found without squaring the condition number."""
    lower = torch.linalg.qr(root.mT, mode="r").R.mT
    return lower * lower.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def spread_out(points: Tensor, scores: Tensor, count: int) -> Tensor:
    """Indices (r, count): the best point, then the better half's furthest from those chosen."""
    good = scores.topk(max(count, scores.shape[1] // 2)).indices
    points = points.take_along_dim(good[..., None], 1)
    chosen = [torch.zeros_like(good[:, :1])]
    distance = torch.full(good.shape, torch.inf, dtype=torch.float64)
    for _ in range(count - 1):
        latest = points.take_along_dim(chosen[-1][..., None], 1)
        distance = torch.minimum(distance, (points - latest).norm(dim=-1))
        chosen.append(distance.argmax(1, keepdim=True))
    return good.gather(1, torch.cat(chosen, 1))[:, :count]


def _climb(
    target: Target, owner: np.ndarray, origin: Tensor, frame: Tensor, flat: Tensor, passes: int
) -> _Peaks:
    """Ascend from origin (b, p) in coordinates x, where u = origin + frame x.

    The frames are matrices, or their diagonals (b, p). A `flat` climb ignores the prior.
    """

    def times(vectors: Tensor, frames: Tensor) -> Tensor:
        return vectors * frames if frames.ndim == 2 else (frames @ vectors[..., None])[..., 0]

    def objective(x: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        frames = frame[which]
        points = origin[which] + times(torch.from_numpy(x), frames)
        values, slopes = target.score_of(points, owner[which], flat[which])
        return -values.numpy(), -times(slopes, frames.transpose(1, -1)).numpy()

    with np.errstate(all="ignore"):
        found = minimise(objective, np.zeros(origin.shape), passes=passes, decrement=0.01)
    point = origin + times(torch.from_numpy(found.x), frame)
    width = torch.from_numpy(found.inverse_curvature).sqrt().nan_to_num(1).clamp(1e-12, 1)
    scale = width[:, None] * (frame if frame.ndim == 2 else frame.norm(dim=-1))
    return _Peaks(owner, point, torch.from_numpy(-found.value), scale)


def _ascend(target: Target, owner: np.ndarray, origin: Tensor, flat: Tensor) -> _Peaks:
    """Climb at the prior's scale, or at that of the start's distance where it lies far out."""
    space = target.space
    scale = torch.maximum(space.scale, (origin - space.centre).abs() / 8)
    scale[flat] = scale[flat].amax(1, keepdim=True).clamp(max=1).maximum(scale[flat])
    return _climb(target, owner, origin, scale, flat, 100)


def _polish(target: Target, peaks: _Peaks) -> tuple[Tensor, Tensor, Tensor, _Peaks]:
    """Alternate curvature and ascent until a frame whitens the posterior at each peak.

    Returns the modes, Cholesky factors and Laplace's estimates of the log mass. Gradients one sd
    away do not see a spike between them, so the last part lists those that the heights betray.
    """
    target, mean, frame = target.take(peaks.owner), peaks.point.clone(), peaks.scale.diag_embed()
    count, p = mean.shape
    height, spike = torch.empty(2, count, dtype=torch.float64)
    summit, highest = mean.clone(), peaks.height.clone()
    rows, idle = np.arange(count), np.zeros(count, int)  # idle: climbs that gained nothing
    for _ in range(16):
        axes = frame[rows].mT
        offsets = torch.cat([axes, -axes, torch.zeros_like(axes[:, :1])], 1)
        values, slopes = target.take(rows).score(mean[rows, None] + offsets)
        height[rows] = values[:, -1]
        summit, highest = (
            torch.where((height > highest)[:, None], mean, summit),
            highest.fmax(height),
        )
        drops = values[:, -1:] - values[:, :p].maximum(values[:, p : 2 * p])
        spike[rows] = ((drops - 0.5) * (drops > SPIKE)).nan_to_num(0, 0, 0).sum(1)
        slopes = slopes @ frame[rows]
        hessian = ((slopes[:, p : 2 * p] - slopes[:, :p]) / 2).nan_to_num(0).clamp(-1e100, 1e100)
        curvatures, directions = torch.linalg.eigh((hessian + hessian.mT) / 2)
        curvatures = curvatures.abs().clamp(0.01, 1e4)
        curvatures[~values.isfinite().all(1)] = 16.0
        root = directions / curvatures.sqrt()[:, None]
        frame[rows] = frame[rows] @ root
        newton = slopes[:, -1:] @ root
        near = newton.norm(dim=(1, 2)) < 0.5
        mean[rows] += (near[:, None, None] * newton @ frame[rows].mT)[:, 0]
        far = rows[~near.numpy() & (idle[rows] < 2)]
        if len(far):
            with_prior = torch.zeros(len(far), dtype=torch.bool)
            top = _climb(target, far, mean[far], frame[far], with_prior, 30)
            mean[far] = top.point
            idle[far] += (~(top.height > height[far] + 0.2)).numpy()
        arrived = near.numpy() | (idle[rows] >= 2)  # at a kink or a cusp the slope never vanishes
        rows = rows[~(arrived & (curvatures.log().abs().amax(1) < 1.0).numpy())]
        if not len(rows):
            break
    chol, height = lower_factor(frame), height - spike
    spikes = _Peaks(peaks.owner, summit, highest, NARROWER * chol.norm(dim=-1))
    log_mass = height + log_det(chol) + p * math.log(2 * math.pi) / 2
    return mean, chol, log_mass, spikes.take((highest - height > SPIKE - 0.5) & height.isfinite())


def _by_owner(owner: np.ndarray, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A list as rows: indices (count, most), the largest value first, and which are real."""
    order = np.lexsort((-values.numpy(), owner))
    column = np.arange(len(owner)) - np.searchsorted(owner[order], owner[order])
    table = np.full((count, column.max() + 1), -1)
    table[owner[order], column] = order
    return torch.from_numpy(table).clamp(min=0), torch.from_numpy(table >= 0)


def _elsewhere(peaks: _Peaks, modes: Modes) -> Tensor:
    """Whether each peak lies apart from all of its posterior's modes."""
    table, real = _by_owner(peaks.owner, peaks.height, len(modes.mean))
    distance = whiten(peaks.point[table][:, None], modes.mean, modes.chol).norm(dim=-1)
    apart = ~((distance < SAME_MODE) & modes.log_mass.isfinite()[..., None]).any(1)
    result = torch.zeros_like(peaks.height, dtype=torch.bool)
    result[table[real]] = apart[real]
    return result & peaks.height.isfinite()


def _with(target: Target, modes: Modes, peaks: _Peaks, depth: int = 2) -> Modes:
    """The modes and the polished peaks together. A mode that several found counts once."""
    if not len(peaks.owner):
        return modes
    mean, chol, log_mass, spikes = _polish(target, peaks)
    table, real = _by_owner(peaks.owner, log_mass, len(target))
    mean, chol, log_mass = mean[table], chol[table], log_mass[table]
    log_mass = log_mass.nan_to_num(-torch.inf, -torch.inf, -torch.inf).masked_fill(
        ~real, -torch.inf
    )
    unused = log_mass.isinf()
    mean = torch.cat([modes.mean, torch.where(unused[..., None], modes.mean[:, :1], mean)], 1)
    chol = torch.where(unused[..., None, None], modes.chol[:, :1], chol)
    chol, log_mass = torch.cat([modes.chol, chol], 1), torch.cat([modes.log_mass, log_mass], 1)

    # A spike on top of a broad mode is another mode, so their widths must agree too.
    near = whiten(mean[:, None], mean, chol).norm(dim=-1) < SAME_MODE
    volume, widths = log_det(chol), chol.norm(dim=-1).log()
    alike = torch.cdist(widths, widths, p=math.inf) < math.log(SAME_WIDTH)
    near &= (near.mT & alike) | ((volume[:, None] - volume[..., None]).abs() < 1)
    repeats = (near & (log_mass > -1e300)[..., None]).triu(1).any(1)
    repeats |= log_mass < log_mass.amax(1, keepdim=True) - NEGLIGIBLE
    log_mass = log_mass.masked_fill(repeats, -torch.inf)
    modes = Modes(mean, chol, log_mass, modes.unexhausted).heaviest(MAX_MODES)
    return _with(target, modes, spikes, depth - 1) if depth else modes


def _prior_starts(target: Target, rng: np.random.Generator, starts: int) -> Tensor:
    """The prior's centre, and promising draws that lie far apart: (r, starts, p)."""
    space, count = target.space, len(target)
    candidates = space.sample(rng, count, CANDIDATES_PER_START * starts)
    picks = spread_out(candidates / space.scale, target.log_density(candidates), starts - 1)
    drawn = candidates.take_along_dim(picks[..., None], 1)
    return torch.cat([space.centre.expand(count, 1, -1), drawn], 1)


def _crossings(
    target: Target, modes: Modes, lowest: Tensor, rng: np.random.Generator, size: int
) -> Tensor:
    """The best mode with coordinates from elsewhere, as a sparsity prior keeps or drops each.

    First each coordinate alone is switched between the prior's centre and the risk's minimiser.
    """
    centre, best, p = target.space.centre, modes.mean[:, :1], target.space.dimension
    lowest = lowest[:, None]
    switched = torch.where((best - centre).abs() < (best - lowest).abs(), lowest, centre)
    alone = torch.eye(p, dtype=torch.bool)[rng.permutation(p)[: 4 * size]]
    donors = torch.cat([modes.mean[:, :size], switched], 1)
    donor = torch.from_numpy(rng.integers(donors.shape[1], size=(2, size)))
    taken = torch.from_numpy(rng.random((size, p)) < 0.5)
    mixed = torch.where(taken, donors[:, donor[0]], donors[:, donor[1]])
    return torch.cat([torch.where(alone, switched, best), mixed], 1)


def _round(
    target: Target,
    rows: np.ndarray,
    origins: Tensor,
    modes: Modes | None,
    rng: np.random.Generator,
    starts: int,
) -> tuple[Modes, Tensor, np.ndarray]:
    """Search some posteriors from origins (len(rows), s, p), and from the valleys of their risks.

    Returns all posteriors' modes, each one's lowest point of the risk, and who has several peaks.
    """
    space, count, p = target.space, len(target), target.space.dimension
    low, low_owner = valleys(target.take(rows), rng, starts)
    owner = np.concatenate([rows.repeat(origins.shape[1]), rows[low_owner]])
    flat = torch.arange(len(owner)) >= len(owner) - len(low)
    climbs = _ascend(target, owner, torch.cat([origins.flatten(0, 1), low]), flat)
    peaks, minimisers = climbs.take(~flat), climbs.take(flat)
    if modes is None:
        best = peaks.take(_by_owner(peaks.owner, peaks.height, count)[0][:, 0])
        mean, chol, log_mass, spikes = _polish(target, best)
        log_mass = log_mass.nan_to_num(-1e300, -1e300, -1e300)
        modes = Modes(mean[:, None], chol[:, None], log_mass[:, None], torch.zeros_like(log_mass))
        modes = _with(target, modes, spikes)

    lowest, found = modes.mean[:, 0].clone(), [peaks]
    if len(low):
        table, real = _by_owner(minimisers.owner, minimisers.height, count)
        lowest[real[:, 0]] = minimisers.point[table[real[:, 0], 0]]
        # The prior's mass is at most 1, so a valley holds at most exp(-beta * its least risk).
        deep = minimisers.height > modes.log_mass[minimisers.owner, 0] - NEGLIGIBLE
        minimisers = minimisers.take(deep & _elsewhere(minimisers, modes))
    if len(minimisers.owner):
        with_prior = torch.zeros(len(minimisers.owner), dtype=torch.bool)
        found.append(_ascend(target, minimisers.owner, minimisers.point, with_prior))

    several = np.bincount(rows[low_owner], minlength=count) > (2 if p <= 2 else starts)
    for peaks in found:
        peaks = peaks.take(_elsewhere(peaks, modes))
        widest = torch.maximum(space.scale, (peaks.point - space.centre).abs()).log().sum(1) + p
        if space.gaussian is None or p <= 2:
            several[peaks.owner] = True
        plausible = peaks.height + widest > modes.log_mass[peaks.owner, 0] - NEGLIGIBLE
        modes = _with(target, modes, peaks.take(plausible))
    return modes, lowest, several | modes.log_mass[:, 1:].isfinite().any(1).numpy()


def _with_twins(target: Target, modes: Modes) -> Modes:
    """The modes and their images under the risk's symmetries, until there are no new ones."""
    for _ in range(MAX_TWINNINGS):
        used = modes.log_mass > -1e300
        owner, mean = used.nonzero()[:, 0].numpy(), modes.mean[used]
        if not len(owner):
            break
        some, twins = target.take(owner), images(mean)
        risks = some.beta[:, None] * some.risk(torch.cat([mean[:, None], twins], 1))
        same = torch.isclose(risks[:, 1:], risks[:, :1], rtol=1e-12, atol=1e-9)
        if not same.any():
            break
        which, twins = same.nonzero()[:, 0], twins[same]
        scale = images(modes.chol[used].norm(dim=-1)).abs()[same]
        height = target.space.log_prior(twins) - risks[which, 0]
        peaks = _Peaks(owner[which.numpy()], twins, height, scale)
        peaks = peaks.take(_elsewhere(peaks, modes))
        modes = _with(target, modes, peaks)
        if (modes.log_mass > -1e300).sum() <= used.sum() or (modes.unexhausted > EXHAUSTED).all():
            break
    return modes


def find_modes(target: Target, rng: np.random.Generator, starts: int) -> Modes:
    """The modes that hold each posterior's mass, as far as a search from `starts` finds them."""
    p, search, rows = target.space.dimension, target.for_search(), np.arange(len(target))
    origins = _prior_starts(target, rng, starts)
    modes, lowest, several = _round(search, rows, origins, None, rng, starts)
    rows, size, new = rows[several], max(starts, LATER_STARTS), torch.zeros_like(target.beta)
    for _ in range(4 if p <= FEW_DIMENSIONS else 2):
        if not len(rows):
            break
        some, before = target.take(rows), modes.log_mass.logsumexp(1)
        origins = _prior_starts(some, rng, size)
        if p > 1:
            crossed = _crossings(some, modes.take(rows), lowest[rows], rng, size)
            origins = torch.cat([origins, crossed], 1)
        modes = _round(search, rows, origins, modes, rng, size)[0]
        new[rows] = -(before - modes.log_mass.logsumexp(1)).expm1()[rows]
        rows = rows[(new[rows] > EXHAUSTED).numpy()]
        size = min(2 * size, 256) if p <= 2 else size
    modes = _with_twins(search, modes)
    more = shoulders(search, modes.mean, modes.chol, modes.log_mass, rng)
    modes = modes.beside(Modes(*more, modes.unexhausted)).heaviest(MAX_MODES + MAX_SHOULDERS)
    return replace(modes, unexhausted=(modes.unexhausted + new).clamp(0, 1))
