"""Find each posterior's modes from several starts, and the Gaussian that fits at each.

The search starts from both sides: from the prior's centre and draws, and from the minimisers of the
empirical risk, which it reaches from `scouts` with the prior switched off. Where that shows more
than one peak it goes on, from more starts and from mixtures of the peaks' coordinates, until a
round adds no mass. A user's own starts are climbed from too. When time is up, the rest is left out.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.prior import whiten
from gibbsvi.core.target import Target
from gibbsvi.inference.search.funnels import MAX_SLICES, with_slices
from gibbsvi.inference.search.peaks import (
    MAX_MODES,
    NEGLIGIBLE,
    SAME_MODE,
    Modes,
    Peaks,
    ascend,
    by_owner,
    climb,
    elsewhere,
    polish,
    with_peaks,
)
from gibbsvi.inference.search.scouts import valleys
from gibbsvi.inference.search.shoulders import MAX_SHOULDERS, shoulders
from gibbsvi.inference.search.symmetries import images

CANDIDATES_PER_START = 16
MAX_TWINNINGS = 12
LATER_STARTS = 16  # at least, in each further round
FEW_DIMENSIONS = 10  # in which further rounds are cheap
EXHAUSTED = 0.02  # a round that adds a smaller share of the mass ends the search
TIMID = 1e-3  # the first step from a user's start, in the prior's scales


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


def _prior_starts(target: Target, rng: np.random.Generator, starts: int) -> Tensor:
    """The prior's centre, and promising draws that lie far apart: (r, starts, p)."""
    prior, count = target.prior, len(target)
    candidates = prior.sample(rng, count, CANDIDATES_PER_START * starts)
    picks = spread_out(candidates / prior.scale, target.log_density(candidates), starts - 1)
    drawn = candidates.take_along_dim(picks[..., None], 1)
    return torch.cat([prior.centre.expand(count, 1, -1), drawn], 1)


def _crossings(
    target: Target, modes: Modes, lowest: Tensor, rng: np.random.Generator, size: int
) -> Tensor:
    """The best mode with coordinates from elsewhere, as a sparsity prior keeps or drops each.

    First each coordinate alone is switched between the prior's centre and the risk's minimiser.
    """
    centre, best, p = target.prior.centre, modes.mean[:, :1], target.prior.dimension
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
    prior, count, p = target.prior, len(target), target.prior.dimension
    low, low_owner = valleys(target.take(rows), rng, starts)
    owner = np.concatenate([rows.repeat(origins.shape[1]), rows[low_owner]])
    flat = torch.arange(len(owner)) >= len(owner) - len(low)
    together = np.argsort(owner, kind="stable")  # a data set is then read once for all its climbs
    owner, flat = owner[together], flat[together]
    climbs = ascend(target, owner, torch.cat([origins.flatten(0, 1), low])[together], flat)
    peaks, minimisers = climbs.take(~flat), climbs.take(flat)
    if modes is None:
        best = peaks.take(by_owner(peaks.owner, peaks.height, count)[0][:, 0])
        mean, chol, log_mass, spikes = polish(target, best)
        log_mass = log_mass.nan_to_num(-1e300, -1e300, -1e300)
        modes = Modes(mean[:, None], chol[:, None], log_mass[:, None], torch.zeros_like(log_mass))
        modes = with_peaks(target, modes, spikes)

    lowest, found = modes.mean[:, 0].clone(), [peaks]
    if len(low):
        table, real = by_owner(minimisers.owner, minimisers.height, count)
        lowest[real[:, 0]] = minimisers.point[table[real[:, 0], 0]]
        # The prior's mass is at most 1, so a valley holds at most exp(-beta * its least risk).
        deep = minimisers.height > modes.log_mass[minimisers.owner, 0] - NEGLIGIBLE
        minimisers = minimisers.take(deep & elsewhere(minimisers, modes))
    if len(minimisers.owner):
        with_prior = torch.zeros(len(minimisers.owner), dtype=torch.bool)
        found.append(ascend(target, minimisers.owner, minimisers.point, with_prior))

    several = np.bincount(rows[low_owner], minlength=count) > (2 if p <= 2 else starts)
    for peaks in found:
        peaks = peaks.take(elsewhere(peaks, modes))
        widest = torch.maximum(prior.scale, (peaks.point - prior.centre).abs()).log().sum(1) + p
        if prior.gaussian is None or p <= 2:
            several[peaks.owner] = True
        plausible = peaks.height + widest > modes.log_mass[peaks.owner, 0] - NEGLIGIBLE
        modes = with_peaks(target, modes, peaks.take(plausible))
    return modes, lowest, several | modes.log_mass[:, 1:].isfinite().any(1).numpy()


def _with_nearest(target: Target, modes: Modes, origins: Tensor) -> Modes:
    """The modes and the peaks nearest to origins (r, s, p), which a bold step could leap from."""
    owner, points = np.arange(len(target)).repeat(origins.shape[1]), origins.flatten(0, 1)
    frame, flat = TIMID * target.prior.scale.expand_as(points), torch.zeros(len(owner)).bool()
    peaks = climb(target, owner, points, frame, flat, 100)
    return with_peaks(target, modes, peaks.take(elsewhere(peaks, modes)))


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
        height = target.prior.log_prior(twins) - risks[which, 0]
        peaks = Peaks(owner[which.numpy()], twins, height, scale)
        peaks = peaks.take(elsewhere(peaks, modes, by_width=True))
        modes = with_peaks(target, modes, peaks)
        if (modes.log_mass > -1e300).sum() <= used.sum() or (modes.unexhausted > EXHAUSTED).all():
            break
    return modes


def _sliced_again(search: Target, modes: Modes, known: Modes, rng: np.random.Generator) -> Modes:
    """Slices are dear. Where the known modes have them, and no peak is new, those modes stand."""
    assert known.sliced is not None
    assert known.unsliced is not None
    used = modes.log_mass > -1e300
    owner, mean = used.nonzero()[:, 0], modes.mean[used]
    stands = (known.sliced >= 0) & used.any(1)
    if not stands.any():
        return with_slices(search, modes, None, rng)
    distance = whiten(mean[:, None, None], known.mean[owner], known.chol[owner]).norm(dim=(2, 3))
    widths = (modes.chol[used].norm(dim=-1)[:, None] / known.chol.norm(dim=-1)[owner]).log()
    same = (distance < SAME_MODE) & (widths.abs().amax(2) < 1) & known.log_mass[owner].isfinite()
    stands[owner[~same.any(1)]] = False
    modes = with_slices(search, modes, None, rng, stands)
    assert modes.sliced is not None
    assert modes.unsliced is not None
    return replace(
        modes,
        log_mass=modes.log_mass.masked_fill(stands[:, None], -torch.inf),
        sliced=torch.where(stands, known.sliced, modes.sliced),
        unsliced=torch.where(stands, known.unsliced, modes.unsliced),
    ).beside(replace(known, log_mass=known.log_mass.masked_fill(~stands[:, None], -torch.inf)))


def find_modes(
    target: Target,
    rng: np.random.Generator,
    starts: int,
    draws: Tensor | None = None,
    known: Modes | None = None,
) -> Modes:
    """The modes that hold each posterior's mass, as far as a search from `starts` finds them.

    `draws` (r, m, p) of the posteriors, if there are any yet, help to tell a funnel. Or `known`
    is the result of an earlier search, whose slices need not be cut again.
    """
    p, search, rows = target.prior.dimension, target.for_search(), np.arange(len(target))
    target.clock.at("searching for modes")
    origins = _prior_starts(target, rng, starts)
    given = origins[:, :0] if target.start is None else target.start.expand(len(target), -1, -1)
    modes, lowest, several = _round(search, rows, torch.cat([origins, given], 1), None, rng, starts)
    if target.start is not None:
        modes = _with_nearest(search, modes, given)
        several |= modes.log_mass[:, 1:].isfinite().any(1).numpy()
    rows, size, new = rows[several], max(starts, LATER_STARTS), torch.zeros_like(target.beta)
    for _ in range(4 if p <= FEW_DIMENSIONS else 2):
        if not len(rows) or target.clock.is_up():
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
    if target.clock.is_up():
        return replace(modes, sliced=torch.full((len(target),), -1), unsliced=0 * target.beta)
    modes = _with_twins(search, modes)
    more = shoulders(search, modes.mean, modes.chol, modes.log_mass, rng)
    modes = modes.beside(Modes(*more, modes.unexhausted))
    if known is None:
        modes = with_slices(search, modes, draws, rng)
    else:
        modes = _sliced_again(search, modes, known, rng)
    modes = modes.heaviest(MAX_MODES + MAX_SHOULDERS + MAX_SLICES)
    return replace(modes, unexhausted=(modes.unexhausted + new).clamp(0, 1))
