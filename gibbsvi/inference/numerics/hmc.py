"""Hamiltonian Monte Carlo on a batch of posteriors, with jumps between modes.

Each transition is one leapfrog trajectory of random length in whitened coordinates, then one
independent proposal from the mixture. Both have a Metropolis correction, so both leave the
posterior invariant. Step sizes and the whitening adapt during warm-up only. The trajectory
keeps |momentum|^2 / 2 - log density nearly constant (Neal, "MCMC using Hamiltonian dynamics").
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.prior import standard_normal
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics.proposal import Mixture, moments, steady_cholesky

DURATION = 1.5  # about a quarter period of a whitened Gaussian, which decorrelates it
MAX_LEAPS = 24
ACCEPTANCE = 0.85
WARM_UP = (25, 50, 25)


@dataclass
class Chains:
    position: Tensor  # (r, chains, p)
    frame: Tensor  # (r, p, p): a square root of the posterior's covariance
    step: Tensor  # (r,)

    def take(self, rows: np.ndarray) -> "Chains":
        return Chains(self.position[rows], self.frame[rows], self.step[rows])


def _accept(log_ratio: Tensor, rng: np.random.Generator) -> Tensor:
    return log_ratio > -torch.from_numpy(rng.standard_exponential(log_ratio.shape))


def _glide(target: Target, chains: Chains, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """One trajectory for each chain. Returns the log densities and the acceptance rates."""
    u, frame = chains.position, chains.frame
    leaps = min(MAX_LEAPS, math.ceil(DURATION / float(chains.step.quantile(0.2))))
    jitter = torch.from_numpy(rng.uniform(0.6, 1.3, (*u.shape[:2], 1)))
    step = chains.step.clamp(max=DURATION / leaps)[:, None, None] * jitter
    momentum = standard_normal(rng, *u.shape)
    before, slope = target.score(u)
    energy = momentum.square().sum(-1) / 2 - before
    for _ in range(leaps):
        momentum = momentum + step / 2 * (slope @ frame)
        u = u + step * (momentum @ frame.mT)
        after, slope = target.score(u)
        momentum = momentum + step / 2 * (slope @ frame)
    log_ratio = (energy + after - momentum.square().sum(-1) / 2).nan_to_num(-torch.inf)
    moved = _accept(log_ratio, rng)
    chains.position = torch.where(moved[..., None], u, chains.position)
    return torch.where(moved, after, before), log_ratio.clamp(max=0).exp().mean(1)


def run(
    target: Target,
    mixture: Mixture,
    chains: Chains,
    rng: np.random.Generator,
    length: int,
    thin: int = 1,
    adapt: bool = False,
) -> Tensor:
    """Advance the chains in place and return their draws, (r, chains, length, p)."""
    count, width, p = chains.position.shape
    jumps = mixture.sample(rng, length * width)
    jump_weights = (target.log_density(jumps) - mixture.log_density(jumps)).view(count, length, -1)
    jumps = jumps.view(count, length, width, p)
    kept = []
    for t in range(length):
        for _ in range(thin):
            density, rate = _glide(target, chains, rng)
        if adapt:
            change = ((rate - ACCEPTANCE) / (1 + t) ** 0.5).exp()
            chains.step = (chains.step * change).clamp(max=1.0)
        weight = density - mixture.log_density(chains.position)
        jumped = _accept(jump_weights[:, t] - weight, rng)
        chains.position = torch.where(jumped[..., None], jumps[:, t], chains.position)
        kept.append(chains.position)
    return torch.stack(kept, 2)


def warm_up(target: Target, mixture: Mixture, start: Tensor, rng: np.random.Generator) -> Chains:
    """Tune the step size, and shrink the frame from the main mode's toward the draws' own."""
    count, _, p = start.shape
    frame = mixture.chol[torch.arange(count), mixture.shares[:, :-1].argmax(1)]
    chains = Chains(start, frame, torch.full((count,), 0.8 / p**0.25, dtype=torch.float64))
    for window, length in enumerate(WARM_UP):
        draws = run(target, mixture, chains, rng, length, adapt=True).flatten(1, 2)
        if window < len(WARM_UP) - 1:
            size = draws.shape[1]
            _, covariance = moments(draws, torch.full_like(draws[..., 0], 1 / size))
            trust = size / (size + 10 * p)
            old = chains.frame @ chains.frame.mT
            chains.frame = steady_cholesky(trust * covariance + (1 - trust) * old)
    return chains
