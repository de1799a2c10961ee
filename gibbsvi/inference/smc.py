"""Adaptive tempered sequential Monte Carlo. It needs no gradients and estimates log Z.

Particles pass through exp(-b * empirical risk) * prior as b rises from 0 to beta. Each rise is as
large as keeps half of the effective sample. The particles then move by Metropolis steps until they
have forgotten where they started. The steps are Crank-Nicolson moves around a Student t fitted to
the particles, which range from independent proposals to a small random walk.

The particles live on CHAINS islands that never exchange members. Each island's t is fitted to the
other islands, since a proposal fitted to the particles that it moves is biased in high dimensions.
Disagreement between islands gives R-hat and the standard error of log Z.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from gibbsvi.inference.diagnostics import chain_diagnostics, well_mixed
from gibbsvi.inference.proposal import (
    degrees_of_freedom,
    moments,
    steady_cholesky,
    student_log_kernel,
)
from gibbsvi.posteriors import CHAINS, Posteriors, choose
from gibbsvi.space import standard_normal, whiten
from gibbsvi.target import Target

KEEP = 0.5  # share of the effective sample that survives a rise in b
MEMORY = 0.25  # correlation with the starting point at which moves stop
ACCEPTANCE = 0.25
MAX_STAGES = 1000
ESS_SHARE = 0.2
MAX_LOG_Z_ERROR = 1.0


def _next_rise(risk: Tensor, remaining: Tensor) -> Tensor:
    """The largest rise in b, up to `remaining`, that keeps the effective sample: (r, m) -> (r,)."""
    excess = risk - risk.amin(1, keepdim=True)
    finite = excess.isfinite()

    def keeps(rise: Tensor) -> Tensor:
        weights = (excess * -rise[:, None]).clamp_(min=-50).exp_()
        return weights.sum(1).square() >= KEEP * finite.sum(1) * weights.square().sum(1)

    ordered = torch.from_numpy(np.sort(excess.numpy(), axis=1))
    typical = ordered.gather(1, (0.9 * finite.sum(1, keepdim=True)).long())[:, 0]
    low, high = torch.minimum(0.5 / typical, remaining), remaining
    for _ in range(9):
        middle = low.sqrt() * high.sqrt()
        fine = keeps(middle)
        low, high = torch.where(fine, middle, low), torch.where(fine, high, middle)
    return torch.where(keeps(remaining), remaining, low)


def _fit_to_others(u: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each island, the mean and Cholesky factor of the weighted particles of the rest."""
    mean, covariance = moments(u, weights)
    pooled = mean.mean(1, keepdim=True)
    offset = mean - pooled
    second = covariance + offset[..., None] * offset[..., None, :]
    others_offset = -offset / (CHAINS - 1)
    others_second = (second.sum(1, keepdim=True) - second) / (CHAINS - 1)
    return pooled + others_offset, steady_cholesky(others_second)


def _signature(z: Tensor, risk: Tensor) -> Tensor:
    """What must be forgotten: each coordinate and the risk, centred and scaled to unit length."""
    features = torch.cat([z, risk[..., None]], -1).flatten(1, 2)
    features = features - features.mean(1, keepdim=True)
    return features / features.square().sum(1, keepdim=True).sqrt()


def _move(
    target: Target,
    b: Tensor,
    state: tuple[Tensor, Tensor, Tensor],
    fitted: tuple[Tensor, Tensor],
    rng: np.random.Generator,
) -> np.ndarray:
    """Move (particles, risks, step sizes) in place at temperature b. Returns the steps taken."""
    (u, risk, size), (mean, chol) = state, fitted
    count, _, length, p = u.shape
    nu = degrees_of_freedom(p)

    def log_weight(u: Tensor, radius: Tensor, risk: Tensor, b: Tensor) -> Tensor:
        return target.space.log_prior(u) - b[:, None, None] * risk - student_log_kernel(radius, p)

    z = whiten(u, mean, chol)
    radius = z.square().sum(-1)
    live = [z, risk.clone(), radius, log_weight(u, radius, risk, b), _signature(z, risk)]
    rows, steps, most = np.arange(count), np.zeros(count), 30 + 2 * p
    for step in range(1, most + 1):
        z, old_risk, radius, weight, start = live
        shape = (len(rows), CHAINS, length)
        # Sizes vary tenfold between particles, so rough and multimodal posteriors get some of each.
        s = (size[rows, None, None] * torch.from_numpy(10 ** rng.uniform(-0.5, 0.5, shape))).clamp(
            0, 1
        )
        stretch = ((nu + radius) / torch.from_numpy(rng.chisquare(nu + p, shape))).sqrt()
        new_z = standard_normal(rng, *shape, p).mul_((s * stretch)[..., None])
        new_z.addcmul_((1 - s * s).sqrt()[..., None], z)
        new_u = mean[rows, :, None] + new_z @ chol[rows].mT
        new_risk = target.take(rows).risk(new_u.flatten(1, 2)).view(shape)
        new_radius = new_z.square().sum(-1)
        new_weight = log_weight(new_u, new_radius, new_risk, b[rows])
        moved = new_weight - weight > -torch.from_numpy(rng.standard_exponential(shape))

        z, now = torch.where(moved[..., None], new_z, z), torch.where(moved, new_risk, old_risk)
        radius, weight = (
            torch.where(moved, new_radius, radius),
            torch.where(moved, new_weight, weight),
        )
        size[rows] = (size[rows] * (2 * (moved.double().mean((1, 2)) - ACCEPTANCE)).exp()).clamp(
            0, 4
        )
        memory = (start * _signature(z, now)).sum(1).nan_to_num()
        going = (torch.maximum(memory[:, :p].mean(1), memory[:, p]) > MEMORY) & (step < most)
        live = [z, now, radius, weight, start]
        if not going.all():
            ended = rows[~going.numpy()]
            u[ended] = mean[ended, :, None] + z[~going] @ chol[ended].mT
            risk[ended], steps[ended] = now[~going], step
            rows, live = rows[going.numpy()], [part[going] for part in live]
            if not len(rows):
                break
    return steps


def run_smc(
    target: Target, rng: np.random.Generator, draws: int
) -> tuple[Tensor, Tensor, np.ndarray, dict[str, np.ndarray]]:
    """Particles in free coordinates, their risks, log Z and diagnostics."""
    count, length = len(target), draws // CHAINS
    u = target.space.sample(rng, count, CHAINS, length)
    risk = target.risk(u.flatten(1, 2)).view(count, CHAINS, length)
    b, size = torch.zeros_like(target.beta), torch.full_like(target.beta, 4.0)
    log_z = torch.zeros(count, CHAINS, dtype=torch.float64)
    stages, moves = np.zeros((2, count))
    alive = risk.isfinite().any(-1).all(-1) & ~risk.isneginf().any(-1).any(-1)
    for _ in range(MAX_STAGES):
        rows = np.flatnonzero(((b < target.beta) & alive).numpy())
        if not len(rows):
            break
        remaining = target.beta[rows] - b[rows]
        rise = _next_rise(risk[rows].flatten(1), remaining)
        b[rows] = torch.where(rise >= remaining, target.beta[rows], b[rows] + rise)
        log_weights = -rise[:, None, None] * risk[rows]
        log_z[rows] += log_weights.logsumexp(-1) - math.log(length)
        weights = log_weights.softmax(-1)
        fitted = _fit_to_others(u[rows], weights)
        comb = (rng.random((len(rows), CHAINS, 1)) + np.arange(length)) / length
        parents = choose(weights, torch.from_numpy(comb))
        state = (
            u[rows].take_along_dim(parents[..., None], 2),
            risk[rows].gather(2, parents),
            size[rows],
        )
        moves[rows] += _move(target.take(rows), b[rows], state, fitted, rng)
        u[rows], risk[rows], size[rows] = state
        stages[rows] += 1
    log_z[b < target.beta] = torch.nan
    error = (log_z.std(1) / math.sqrt(CHAINS)).numpy()
    report = {"log_normalizer_se": error, "stages": stages, "moves": moves}
    return u, risk, (log_z.logsumexp(1) - math.log(CHAINS)).numpy(), report


def smc_converged(u: Tensor, report: dict[str, np.ndarray]) -> np.ndarray:
    """Add ESS and R-hat to the report, and judge. Siblings are adjacent, so the ESS sees them."""
    report.update(chain_diagnostics(u.numpy()))
    mixed = well_mixed(report, ESS_SHARE * u.shape[1] * u.shape[2])
    return mixed & (report["log_normalizer_se"] <= MAX_LOG_Z_ERROR)


def smc(target: Target, rng: np.random.Generator, *, draws: int) -> Posteriors:
    u, _, log_z, report = run_smc(target, rng, draws)
    return Posteriors(target.space.to_theta(u), smc_converged(u, report), report, log_z)
