"""Mass around a mode that its curvature does not show.

A sparsity prior or a cusp puts a narrow peak on wide shoulders, which can hold most of the mass.
So each mode is looked at from further and further away: all round, and along each coordinate with
the others following it. Where the density has not died out, a wider Gaussian joins the modes.
"""

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.prior import standard_normal
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics.proposal import steady_cholesky

WIDTHS = 8.0 * 3.0 ** torch.arange(8.0, dtype=torch.float64)  # times the mode's own
ALL_ROUND = 2  # random directions
SLOW = 0.7  # a fall by less than this share of a Gaussian's, at the first width, calls for the rest
SLIGHT = 5.0  # nats below the heaviest mode
MAX_SHOULDERS = 12
LOOKED_AT = 8  # of the heaviest modes


def _heights(search: Target, mean: Tensor, steps: Tensor) -> Tensor:
    """The log of the mean density at mean ± steps: (b, p), (b, ..., p) -> (b, ...)."""
    flat = steps.flatten(1, -2)
    both = search.log_density(mean[:, None] + torch.cat([flat, -flat], 1))
    return (both.unflatten(1, (2, -1)).logsumexp(1) - np.log(2)).view(steps.shape[:-1])


def shoulders(
    search: Target, mean: Tensor, chol: Tensor, log_mass: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The means, factors and log masses of further Gaussians, laid out as those of the modes."""
    p = mean.shape[-1]
    owner, slot = (log_mass[:, :LOOKED_AT] > -1e300).nonzero().T
    none = mean[:, :0], chol[:, :0], log_mass[:, :0]
    if not len(owner):
        return none
    some, centre, root = search.take(owner.numpy()), mean[owner, slot], chol[owner, slot]
    z = standard_normal(rng, len(owner), ALL_ROUND, p)
    z = torch.cat([root / root.norm(dim=-1, keepdim=True), z / z.norm(dim=-1, keepdim=True)], 1)
    spread = torch.tensor([1.0] * p + [p] * ALL_ROUND).double()  # the dimensions that widen
    steps = spread.sqrt()[:, None] * z @ root.mT
    top = some.log_density(centre[:, None])
    fall = top - _heights(some, centre, WIDTHS[0] * steps)
    room = WIDTHS[-1].expand(len(owner))
    if search.prior.gaussian is not None:  # then no mass spreads much further than the prior's
        reach = search.prior.scale.maximum((centre - search.prior.centre).abs())
        room = room.minimum(3 * (reach / root.norm(dim=-1)).amax(1))
    most = spread * (room.log()[:, None] + 0.5) + SLIGHT  # what widening can make up for
    slow = (fall < most.minimum(SLOW * spread * WIDTHS[0] ** 2 / 2)).any(1)
    if not slow.any():
        return none

    owner, slot, centre, steps = owner[slow], slot[slow], centre[slow], steps[slow]
    heights = _heights(some.take(slow.numpy()), centre, WIDTHS[:, None, None] * steps[:, None])
    gains = heights - top[slow, None] + spread * (WIDTHS.log()[:, None] + 0.5)
    gain, width = gains.nan_to_num(-torch.inf, -torch.inf, -torch.inf).max(1)
    table = torch.full((len(mean), LOOKED_AT, len(spread)), -torch.inf, dtype=torch.float64)
    table[owner, slot] = log_mass[owner, slot, None] + gain
    masses, best = table.flatten(1).topk(MAX_SHOULDERS)
    masses[masses < log_mass.amax(1, keepdim=True) - SLIGHT] = -torch.inf
    used = int(masses.isfinite().sum(1).max())

    place = torch.zeros(table.shape[:2], dtype=torch.long)
    place[owner, slot] = torch.arange(len(owner))
    ray, masses = best[:, :used] % len(spread), masses[:, :used]
    which = place.gather(1, best[:, :used] // len(spread))
    narrow, times = chol[owner, slot][which], WIDTHS[width[which, ray]][..., None, None]
    step = steps[which, ray][..., None] * times
    along = steady_cholesky(narrow @ narrow.mT + step @ step.mT)
    return centre[which], torch.where((ray < p)[..., None, None], along, times * narrow), masses
