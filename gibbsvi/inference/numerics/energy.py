"""The variational objective of a Gaussian, by a closed form or by nodes, and the error of that.

For q = N(m, L L^T) it is beta * E risk(m + L z) + D(q || prior), with z standard normal. Fixed
nodes in z make that a smooth function of (m, L), which a deterministic optimiser can minimise.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gibbsvi.core.posteriors import sobol_normal
from gibbsvi.core.prior import log_det, squared_length, whiten
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics import penalties
from gibbsvi.inference.numerics.gaussian_descent import Energy

Penalty = Callable[[penalties.Gaussian, penalties.Gaussian], Tensor]
NodeRule = Callable[..., Tensor]
"""(rng, size, p, sets) -> standard normal nodes. None in its place stands for the closed form."""

ELBO_ERROR = 0.1  # in nats
MAX_DOUBLINGS = 6
MAX_NODE_VALUES = 2**22  # for one posterior
STRETCHES = 4
RADII = (2.0, 3.0, 3.75, 4.5)  # in sds: one among the nodes, and the rest beyond them


def node_count(p: int) -> int:
    """In few dimensions small sets all look alike, so their error does not average out."""
    return max(16, 256 >> p, 1 << math.ceil(math.log2(3 * p)))


def cubature(rng: np.random.Generator, size: int, p: int, *sets: int) -> Tensor:
    """Points (*sets, size, p) in mirrored pairs with unit covariance, so exact for every cubic.

    Whitening a small set shortens its tails, which would bias every fit alike. So the radii are
    stretched until their fourth moment is the normal's too.
    """
    half = sobol_normal(rng, *sets, size // 2, p)
    origin = torch.zeros(p, dtype=torch.float64)
    for stretches_left in range(STRETCHES, -1, -1):
        half = whiten(half, origin, torch.linalg.cholesky(half.mT @ half / (size // 2)))
        if stretches_left:
            squares = squared_length(half)[..., None]
            spread = squares.var(-2, correction=0, keepdim=True)
            half = half * squares ** (((2 * p / spread).log() / 4).clamp(-0.3, 0.3))
    return torch.cat([half, -half], -2)


def energy_of(target: Target, penalty: Penalty, nodes: Tensor | None) -> Energy:
    """The objective, by the closed form (nodes=None) or by a mean over standard normal nodes.

    Nodes are (m, p), or (r, m, p) with a set for each posterior.
    """
    prior = target.prior

    def energy(mean: Tensor, chol: Tensor, rows: np.ndarray) -> Tensor:
        some = target.take(rows)
        if nodes is None:
            value = some.beta * some.gaussian_risk(mean, chol)
        else:
            points = mean[:, None] + (nodes if nodes.ndim == 2 else nodes[rows]) @ chol.mT
            value = some.beta * some.risk_blocks(points, some.index).mean(1)
        if prior.gaussian is not None:
            return value + penalty((mean, chol), prior.gaussian)
        entropy = log_det(chol) + prior.dimension * math.log(2 * math.pi * math.e) / 2
        return value - entropy - prior.log_prior(points).mean(1)

    return energy


def variational_energy(
    target: Target, mean: Tensor, chol: Tensor, rule: NodeRule | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """beta * E_q(empirical risk) + KL(q || prior) of given Gaussians, and its error.

    A Gaussian that was fitted to something else may have most of this in its tails. So the nodes
    double, and the error is the spread of the last three values.
    """
    p, rows = target.prior.dimension, np.arange(len(target))
    if rule is None:
        return energy_of(target, penalties.kl, None)(mean, chol, rows).numpy(), np.zeros(len(rows))
    values = np.full((3, len(rows)), np.nan)
    for doubling in range(2, MAX_DOUBLINGS + 3):
        size = node_count(p) << doubling
        if not len(rows) or (doubling > 4 and p * size > MAX_NODE_VALUES):
            break
        if doubling > 2 and target.clock.is_up():
            break
        for some in np.array_split(rows, min(len(rows), 1 + len(rows) * p * size // 2**24)):
            energy = energy_of(target.take(some), penalties.kl, rule(rng, size, p, len(some)))
            values[:2, some] = values[1:, some]
            values[2, some] = energy(mean[some], chol[some], np.arange(len(some))).numpy()
        with np.errstate(invalid="ignore"):
            error = np.ptp(values, axis=0)
        rows = rows[~(error[rows] <= ELBO_ERROR / 3)]
    return values[2], error + tail_error(target, mean, chol)


def tail_error(target: Target, mean: Tensor, chol: Tensor) -> np.ndarray:
    """The nats that a cliff beyond the nodes adds to the objective, judged along a few rays."""
    p, radii = target.prior.dimension, torch.tensor(RADII).double()
    rays = torch.eye(p).double()
    if p == 2:
        rays = torch.cat([rays, torch.tensor([[1, 1], [1, -1]]) / 2**0.5])
    z = (radii[:, None, None] * torch.cat([rays, -rays])).flatten(0, 1)
    points = torch.cat([mean[:, None], mean[:, None] + z @ chol.mT], 1)
    heights = target.for_search().log_density(points)
    drops = (heights[:, :1] - heights[:, 1:]).unflatten(1, (len(RADII), -1))
    usual = 4 * (radii[:, None] / radii[0]) ** 2 * drops[:, :1].abs().clamp(min=2)
    cliffs = (drops - usual).clamp(min=0).nan_to_num(torch.inf, torch.inf).amax(2)
    return cliffs.numpy() @ special.ndtr(-radii.numpy())
