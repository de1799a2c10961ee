"""The posterior itself: a closed form where the problem has one, else quadrature for p <= 2.

Quadrature is the midpoint rule on a grid that is refined only where the posterior lives. The grid
is regular in v, with u = centre + scale * sinh(v), so that it spans heavy tails and data far from
the prior, and is fine near the centre. Each level halves the cells that hold mass and their
neighbours. The change from the last level is the error estimate. A grid can step over a narrow
mode, so cells where a search found one are halved until they are smaller than it.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from gibbsvi.inference.audit import suspects
from gibbsvi.inference.modes import Modes
from gibbsvi.inference.proposal import moments
from gibbsvi.posteriors import CHAINS, Posteriors, choose, stratified
from gibbsvi.space import Space
from gibbsvi.target import Target

HALF_WIDTH = 16.0
NEGLIGIBLE = 18.0  # nats below the highest cell
HEAVY = 9.0  # nats below log Z, down to which a mode must be resolved
FIRST_CELLS = {1: 1024, 2: 96}  # along each axis
ALWAYS_KEPT = {1: 128, 2: 512}  # a coarse grid can underrate a narrow mode
RESOLUTION = {1: 200, 2: 800}  # effective number of cells
MAX_CELLS = {1: 2**14, 2: 2**16}
TOLERANCE, ACCEPTABLE = 1e-3, 2e-2  # in log Z, and in mean and sd as shares of the sd


def _place(space: Space, cells: Tensor, width: float) -> tuple[Tensor, Tensor]:
    """Grid positions in free coordinates, and the log volume of a cell there."""
    v = cells * width - HALF_WIDTH
    return space.centre + space.scale * v.sinh(), (width * space.scale * v.cosh()).log().sum(-1)


def _unresolved(space: Space, modes: Modes, log_z: float, width: float) -> tuple[np.ndarray, float]:
    """The cells of one posterior's heavy modes that are narrower than a cell, and their share."""
    heavy = modes.log_mass[0] > max(log_z - HEAVY, -1e300)
    mean, chol = modes.mean[0, heavy], modes.chol[0, heavy]
    v = ((mean - space.centre) / space.scale).asinh()
    narrowest = 1 / torch.cholesky_inverse(chol).diagonal(dim1=1, dim2=2).sqrt()
    hidden = (width * space.scale * v.cosh() > narrowest).any(1)
    share = float((modes.log_mass[0, heavy][hidden] - log_z).exp().sum().clamp(max=1))
    return ((v[hidden] + HALF_WIDTH) / width).floor().long().numpy(), share


def _refine(cells: np.ndarray, log_mass: np.ndarray, hiding: np.ndarray) -> np.ndarray:
    """The children of the cells that matter or are `hiding` a mode, and of their neighbours."""
    p = cells.shape[1]
    level = min(log_mass.max() - NEGLIGIBLE, np.sort(log_mass)[-min(len(cells), ALWAYS_KEPT[p])])
    around = np.array(list(itertools.product((-1, 0, 1), repeat=p)))
    parents = (np.concatenate([cells[log_mass >= level], hiding])[:, None] + around).reshape(-1, p)
    parents = parents[np.lexsort(parents.T)]
    parents = parents[np.concatenate([[True], np.diff(parents, axis=0).any(1)])]
    return (2 * parents[:, None] + np.array(list(itertools.product((0, 1), repeat=p)))).reshape(
        -1, p
    )


def _integrate(
    target: Target, modes: Modes, rng: np.random.Generator, draws: int
) -> tuple[Tensor, float, float]:
    """Draws in free coordinates, log Z and its error estimate, for a single posterior."""
    space, p = target.space, target.space.dimension
    cells = np.indices((FIRST_CELLS[p],) * p).reshape(p, -1).T
    width, error, previous = 2 * HALF_WIDTH / FIRST_CELLS[p], math.inf, None
    for level in itertools.count():
        u, log_volume = _place(space, torch.from_numpy(cells + 0.5), width)
        # The grid reaches where losses overflow. A NaN counts against the fit only elsewhere.
        log_prior = space.log_prior(u)
        risk = target.for_search().risk_blocks(u[None], target.index)[0]
        target.nan_losses[target.index] += int(
            (risk.isnan() & (log_prior + log_volume > -20)).sum()
        )
        log_mass = (log_prior - target.beta * risk + log_volume).nan_to_num(-1e300, -1e300, -1e300)
        weights, log_z = log_mass.softmax(0), float(log_mass.logsumexp(0))
        mean, covariance = moments(u, weights)
        sd = covariance.diagonal().sqrt()
        if previous is not None:
            shifts = torch.cat([mean - previous[1], sd - previous[2]]).abs() / sd.repeat(2)
            error = max(abs(log_z - previous[0]), float(shifts.nan_to_num(torch.inf).max()))
        resolved = 1 / float(weights.square().sum()) >= RESOLUTION[p]
        crowded = int((log_mass > log_mass.max() - NEGLIGIBLE).sum()) * 2**p > MAX_CELLS[p]
        hiding, hidden = _unresolved(space, modes, log_z, width)
        if (resolved and max(error, hidden) <= TOLERANCE) or crowded or level == 36:
            break
        cells, width = _refine(cells, log_mass.numpy(), hiding), width / 2
        previous = log_z, mean, sd
    at_edge = torch.from_numpy(np.abs((cells + 0.5) * width - HALF_WIDTH) > HALF_WIDTH - 1).any(1)
    error = max(error, hidden, 1e3 * float(weights[at_edge].sum()))
    chosen = torch.from_numpy(cells)[choose(weights, stratified(rng, 1, draws)[0])]
    return _place(space, chosen + torch.from_numpy(rng.random((draws, p))), width)[0], log_z, error


def quadrature(target: Target, rng: np.random.Generator, draws: int) -> Posteriors:
    modes = suspects(target, None, rng)
    rows = np.arange(len(target))[:, None]
    fits = [_integrate(target.take(row), modes.take(row), rng, draws) for row in rows]
    points, log_z, error = zip(*fits, strict=True)
    u, errors = torch.stack(points).unflatten(1, (CHAINS, -1)), np.array(error)
    report = {"quadrature_error": errors}
    return Posteriors.of(target.space, u, errors <= ACCEPTABLE, report, np.array(log_z))


def exact(target: Target, rng: np.random.Generator, *, draws: int) -> Posteriors:
    return (target.known.posterior or quadrature)(target, rng, draws)
