"""Gradient-based MCMC, for losses that are continuous in theta.

Gradients locate the modes. Most posteriors of a sweep are then close to the Laplace mixture, so an
independence Metropolis sampler mixes well, and all its proposals can be scored in one pass over
the data. Posteriors that it serves badly go on to Hamiltonian Monte Carlo. Every earlier attempt
is warm-up for the next; the draws returned all come from one fixed kernel.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gibbsvi.inference import hmc
from gibbsvi.inference.diagnostics import chain_diagnostics, well_mixed
from gibbsvi.inference.modes import find_modes
from gibbsvi.inference.proposal import Mixture
from gibbsvi.posteriors import CHAINS, Posteriors
from gibbsvi.target import Target

BURN_IN = 6
ESS_SHARE = 0.5  # the bulk ESS asked for, as a share of the draws
MAX_WEIGHT = 8.0  # an importance weight this far above the mean marks a tail that is under-proposed
HMC_THINNING = (1, 3, 8)


def _independence(
    target: Target, mixture: Mixture, rng: np.random.Generator, length: int, thin: int
) -> tuple[Tensor, np.ndarray]:
    """Independence Metropolis chains (r, CHAINS, length, p), and their largest relative weight."""
    count, steps = len(target), (BURN_IN + length) * thin
    points = mixture.sample(rng, steps * CHAINS)
    log_weights = target.log_density(points) - mixture.log_density(points)
    heaviest = (log_weights.softmax(1).amax(1) * steps * CHAINS).numpy()

    weights = log_weights.view(count, steps, CHAINS).permute(1, 0, 2).contiguous().numpy()
    offers = weights + rng.standard_exponential(weights.shape)
    accepted = np.zeros(weights.shape, bool)
    current = weights[0].copy()
    for t in range(1, steps):
        np.greater(offers[t], current, out=accepted[t])
        np.copyto(current, weights[t], where=accepted[t])
    latest = np.maximum.accumulate(accepted * np.arange(steps)[:, None, None])
    kept = torch.from_numpy(latest[BURN_IN * thin :: thin]).permute(1, 2, 0)
    proposals = points.view(count, steps, CHAINS, -1).transpose(1, 2)
    return proposals.take_along_dim(kept[..., None], 2), heaviest


def mcmc(target: Target, rng: np.random.Generator, *, draws: int, starts: int) -> Posteriors:
    """Sample until the bulk ESS is half the number of draws, or the effort allowed is spent."""
    count, length, wanted = len(target), draws // CHAINS, ESS_SHARE * draws
    modes = find_modes(target, rng, starts)
    mixture = Mixture.around(target.space, modes.mean, modes.chol, modes.log_mass)
    u = torch.empty(count, CHAINS, length, target.space.dimension, dtype=torch.float64)
    report = {name: np.zeros(count) for name in ("ess", "r_hat", "thinning", "hamiltonian")}
    done = np.zeros(count, bool)

    def keep(rows: np.ndarray, chains: Tensor, thin: int) -> None:
        u[rows] = chains
        found = chain_diagnostics(chains.numpy())
        report["ess"][rows], report["r_hat"][rows] = found["ess"], found["r_hat"]
        report["thinning"][rows] = thin
        done[rows] = well_mixed(found, wanted)

    rows = np.arange(count)
    for thin in (1, 3):
        chains, heaviest = _independence(target.take(rows), mixture.take(rows), rng, length, thin)
        keep(rows, chains, thin)
        done[rows] &= heaviest <= MAX_WEIGHT * thin
        if not done.all():
            mixture = mixture.reweighted(u.flatten(1, 2))
        rows = np.flatnonzero(~done & (report["ess"] > wanted / 5))
        if not len(rows):
            break

    rows = np.flatnonzero(~done)
    if len(rows):
        report["hamiltonian"][rows] = 1
        state = hmc.warm_up(target.take(rows), mixture.take(rows), u[rows, :, -1], rng)
        for thin in HMC_THINNING:
            keep(
                rows, hmc.run(target.take(rows), mixture.take(rows), state, rng, length, thin), thin
            )
            mixture = mixture.reweighted(u.flatten(1, 2))
            state, rows = state.take(np.flatnonzero(~done[rows])), rows[~done[rows]]
            if not len(rows):
                break
    return Posteriors(target.space.to_theta(u), done, report)
