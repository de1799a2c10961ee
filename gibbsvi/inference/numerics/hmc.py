"""Hamiltonian Monte Carlo on a batch of posteriors, with jumps between modes.

Each transition is one leapfrog trajectory of random length, then one independent proposal from the
mixture. Both have a Metropolis correction, so both leave the posterior invariant. The trajectory
keeps |momentum|^2 / 2 - log density nearly constant (Neal, "MCMC using Hamiltonian dynamics").

A call of torch costs as much as a hundred gradients, so each posterior has many chains, which leap
in step. Together they need only a short warm-up, in which alone they adapt: `scales` straightens a
hierarchy, a frame whitens what is left, and the slowest coordinate sets the trajectories' length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.prior import standard_normal
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics.proposal import Mixture
from gibbsvi.inference.numerics.scales import Scales, fit_scales

DURATION = 1.7  # a little over a quarter period of a whitened Gaussian, which decorrelates it
MAX_LEAPS, FIRST_LEAPS = 32, 10
ACCEPTANCE = 0.85
WINDOWS = (8, 10, 14)  # transitions, after each run of which the coordinates are fitted again
SETTLING = 8  # transitions in which only the step size adapts
OFFERS = 20  # jumps whose proposals are scored together


@dataclass
class Chains:
    position: Tensor  # (r, chains, p)
    density: Tensor  # (r, chains): the log density there
    slope: Tensor  # (r, chains, p): and its gradient
    scales: Scales | None  # the chains move in its coordinates v, or else in u
    frame: Tensor  # (r, p, p): a square root of the posterior's covariance in those coordinates
    step: Tensor  # (r,)
    duration: Tensor  # (r,)

    def take(self, rows: np.ndarray) -> "Chains":
        state = self.position[rows], self.density[rows], self.slope[rows]
        tuning = self.frame[rows], self.step[rows], self.duration[rows]
        return Chains(*state, self.scales and self.scales.take(rows), *tuning)

    def move(self, log_ratio: Tensor, offer: Sequence[Tensor], rng: np.random.Generator) -> None:
        """Metropolis's rule, for an offer of positions, densities and slopes."""
        moved = log_ratio > -torch.from_numpy(rng.standard_exponential(log_ratio.shape))
        self.position = torch.where(moved[..., None], offer[0], self.position)
        self.density = torch.where(moved, offer[1], self.density)
        self.slope = torch.where(moved[..., None], offer[2], self.slope)


def _glide(target: Target, chains: Chains, rng: np.random.Generator, most: int) -> Tensor:
    """One trajectory for each chain. Returns the acceptance rates (r,)."""
    scales, frame, shape = chains.scales, chains.frame, chains.position.shape
    leaps = min(most, round(float((chains.duration / chains.step).quantile(0.8))))
    jitter = torch.from_numpy(rng.uniform(0.6, 1.3, (*shape[:2], 1)))
    step = chains.step.minimum(chains.duration / leaps)[:, None, None] * jitter
    v, pull, momentum = chains.position, chains.slope, standard_normal(rng, *shape)
    change = momentum.square().sum(-1) / 2 - chains.density
    if scales:
        v, volume, pull = scales.to_v(v, pull)
        change -= volume
    momentum.addcmul_(step, pull @ frame, value=0.5)
    for left in reversed(range(leaps)):
        u = v = torch.baddbmm(v, step * momentum, frame.mT)
        if scales:
            log_width, rate = scales.widths(v)
            width = log_width.exp()
            u = torch.addcmul(scales.centre, width, v)
        density, slope = target.score(u)
        pull = scales.pulled(slope, v, width, rate) if scales else slope
        momentum.addcmul_(step, pull @ frame, value=1 if left else 0.5)
    change += density - momentum.square().sum(-1) / 2 + (log_width.sum(-1) if scales else 0)
    change = change.nan_to_num(-torch.inf)
    chains.move(change, (u, density, slope), rng)
    return change.clamp(max=0).exp().mean(1)


def _offers(
    target: Target, mixture: Mixture, rng: np.random.Generator, length: int, width: int
) -> Iterator[tuple[Tensor, ...]]:
    """For each jump, the log weights, points, densities and slopes. Many are scored in one pass."""
    for done in range(0, length, OFFERS):
        points = mixture.sample(rng, min(OFFERS, length - done) * width)
        densities, slopes = target.score(points)
        parts = densities - mixture.log_density(points), points, densities, slopes
        yield from zip(*(part.split(width, 1) for part in parts), strict=True)


def _transitions(
    target: Target,
    mixture: Mixture,
    chains: Chains,
    rng: np.random.Generator,
    length: int,
    thin: int = 1,
    most: int = MAX_LEAPS,
) -> Iterator[Tensor]:
    """Move the chains by `thin` trajectories and a jump, `length` times or until time is up.

    Yields the acceptance rates.
    """
    for t, (weight, *offer) in enumerate(
        _offers(target, mixture, rng, length, chains.density.shape[1])
    ):
        for _ in range(thin):
            if target.clock.is_up():
                return
            rate = _glide(target, chains, rng, most)
        chains.move(weight - chains.density + mixture.log_density(chains.position), offer, rng)
        target.clock.at(target.clock.stage, (t + 1) / length)
        yield rate


def run(
    target: Target,
    mixture: Mixture,
    chains: Chains,
    rng: np.random.Generator,
    length: int,
    thin: int = 1,
) -> Tensor:
    """Advance the chains in place. Returns draws (r, chains, length, p), or fewer if time is up."""
    target.clock.at(f"HMC, keeping 1 draw in {thin}" if thin > 1 else "HMC")
    moves = () if target.clock.is_up() else _transitions(target, mixture, chains, rng, length, thin)
    return torch.stack([chains.position for _ in moves] or [chains.position], 2)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-12)[:, None] ** exponent @ vectors.mT


def _refit(target: Target, chains: Chains, u: Tensor, slopes: Tensor) -> None:
    """Fit the coordinates to draws (r, m, p) and the gradients there.

    The covariance is the geometric mean of the draws' and of the inverse of the gradients'. For a
    Gaussian that is exact from any p + 1 points, however far the chains are from equilibrium.
    """
    (_, size, p), middle, frame = u.shape, u.mean(1, keepdim=True), chains.frame
    if chains.scales:
        frame = chains.scales.jacobian(middle) @ frame
    chains.scales = fit_scales(target, u, frame)
    if chains.scales:
        frame = torch.linalg.solve_ex(chains.scales.jacobian(middle), frame).result
        u, _, slopes = chains.scales.to_v(u, slopes)

    def covariance(points: Tensor) -> Tensor:  # shrunk toward the old frame
        centred = (points - points.mean(1, keepdim=True)).nan_to_num(0, 0, 0).clamp(-1e6, 1e6)
        return centred.mT @ centred / size + torch.eye(p) * (p / size / 2)

    root = _power(covariance(u @ torch.linalg.inv_ex(frame).inverse.mT), 0.5)
    chains.frame = frame @ root @ _power(root @ covariance(slopes @ frame) @ root, -0.25)
    slowest = (u.std(1) / chains.frame.norm(dim=2)).amax(1)
    chains.duration = DURATION * slowest.nan_to_num(1).clamp(1, MAX_LEAPS)


def _adapt(
    target: Target,
    mixture: Mixture,
    chains: Chains,
    rng: np.random.Generator,
    length: int,
    most: int = MAX_LEAPS,
) -> tuple[Tensor, Tensor]:
    """Tune the step size. Returns the later draws (r, m, p), and the gradients there."""
    target.clock.at("HMC's warm-up")
    draws, slopes = [chains.position], [chains.slope]
    for t, rate in enumerate(_transitions(target, mixture, chains, rng, length, most=most)):
        chains.step = (chains.step * (2 * (rate - ACCEPTANCE) / (1 + t) ** 0.5).exp()).clamp(max=1)
        draws.append(chains.position)
        slopes.append(chains.slope)
    early = len(draws) // 3
    return torch.cat(draws[early:], 1), torch.cat(slopes[early:], 1)


def retune(
    target: Target, mixture: Mixture, chains: Chains, draws: Tensor, rng: np.random.Generator
) -> None:
    """Go on with the warm-up, from a run (r, chains, t, p) that mixed badly."""
    u = draws[:, :, draws.shape[2] // 4 :].flatten(1, 2)
    _refit(target, chains, u, target.score(u)[1])
    _adapt(target, mixture, chains, rng, 3 * SETTLING)


def warm_up(target: Target, mixture: Mixture, start: Tensor, rng: np.random.Generator) -> Chains:
    """Chains from start (r, chains, p), with the main mode's frame as the first guess."""
    count, _, p = start.shape
    frame = mixture.chol[torch.arange(count), mixture.shares[:, :-1].argmax(1)]
    ones = torch.ones_like(target.beta)
    chains = Chains(start, *target.score(start), None, frame, ones / 2 / p**0.25, ones * DURATION)
    for window, length in enumerate(WINDOWS):
        found = _adapt(target, mixture, chains, rng, length, MAX_LEAPS if window else FIRST_LEAPS)
        if target.clock.is_up():
            return chains
        _refit(target, chains, *found)
    _adapt(target, mixture, chains, rng, SETTLING)
    return chains
