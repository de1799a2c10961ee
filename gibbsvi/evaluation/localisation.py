"""The Bernstein bound and the localised one, from a population risk.

`bounds/bernstein.py` has the formula. The localised bound is its least value over gamma, and each
gamma costs one integral, Z(gamma). Every gamma gives a valid bound, so the search may be short: it
models Z by the mean and variance of the excess risk at the last gamma, as if that had a gamma
distribution, and goes to the model's optimum. Where Z is a power of gamma the model is exact.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gibbsvi.bounds.bernstein import bernstein_excess, bernstein_price
from gibbsvi.core.prior import Prior
from gibbsvi.core.target import risk_target
from gibbsvi.evaluation.oracle import Excess, has_gradient
from gibbsvi.inference.exact import quadrature
from gibbsvi.inference.smc import run_smc

MOST_STEPS = 5
SHARES = 1 / (1 + np.exp(-np.linspace(-14, 7, 211)))  # of the largest gamma, which the model tries


@dataclass(frozen=True)
class Tempered:
    """The prior times exp(-gamma excess): log Z, erring upward, and the excess risks of draws."""

    gamma: float
    log_z: float
    error: float
    risks: np.ndarray

    @staticmethod
    def of(prior: Prior, excess: Excess, gamma: float, smooth: bool, effort: int) -> "Tempered":
        target = risk_target(prior, excess, torch.tensor([gamma], dtype=torch.float64))
        target = replace(target, continuous=smooth and has_gradient(prior, excess))
        rng = np.random.default_rng(1)
        if prior.dimension == 1:
            fit = quadrature(target, rng, 2048)
            assert fit.log_normalizer is not None
            risks, log_z = excess(fit.draws), fit.log_normalizer
            error = float(fit.diagnostics["quadrature_error"][0])
        else:
            _, risks, log_z, report = run_smc(target, rng, effort // 4 + 32 * prior.dimension)
            error = 2 * float(report["log_normalizer_se"][0])
        return Tempered(gamma, float(log_z[0]) + error, error, risks.flatten().numpy())

    def fall_to(self, beta: float) -> float:
        """log Z(gamma) - log Z(beta), by reweighting the draws. It is precise for a near beta."""
        exponents = torch.from_numpy((self.gamma - beta) * self.risks)
        return math.log(len(self.risks)) - float(exponents.logsumexp(0))

    def modelled_log_z(self, gamma: float) -> float:
        mean, variance = float(self.risks.mean()), float(self.risks.var())
        if not (mean > 0 and variance > 0):
            return self.log_z
        ratio = 1 + (gamma - self.gamma) * variance / mean
        log_z = self.log_z - mean**2 / variance * math.log(ratio) if ratio > 0 else 0.0
        return min(log_z, self.error)


@dataclass(frozen=True)
class Sharper:
    """The bounds of one method at one n and lam. `infimum` is the oracle inequality's."""

    n: int
    lam: float
    infimum: float
    K: float
    kappa: float
    loss_range: float

    @property
    def price(self) -> float:
        return bernstein_price(self.lam, self.K, self.loss_range)

    def _root(self, gamma: float, log_z: float, floor: float = 0.0) -> float:
        complexity = max(log_z + self.lam * self.n * self.infimum, floor, 0.0)
        return bernstein_excess(
            self.n, self.lam, complexity, self.K, self.kappa, gamma, self.loss_range
        )

    def why_none(self) -> str | None:
        """Why neither bound says anything."""
        if math.isfinite(self.bernstein()):
            return None
        low, high = -700.0, math.log(self.lam)
        for _ in range(60):
            middle = (low + high) / 2
            fits = bernstein_price(math.exp(middle), self.K, self.loss_range) < 1
            low, high = (middle, high) if fits else (low, middle)
        return (
            f"with K = {self.K:.3g} and κ = {self.kappa:.3g} they need λ below {math.exp(low):.3g}"
        )

    def bernstein(self) -> float:
        return self._root(0.0, 0.0)

    def localised(self, prior: Prior, excess: Excess, smooth: bool, effort: int = 4096) -> float:
        beta, best = self.lam * self.n, self.bernstein()
        # Above this gamma the left side is negative at `best`, so the root is no lower.
        largest = beta * (1 - self.price * best ** (1 / self.kappa - 1)) if best > 0 else 0.0
        if not (math.isfinite(best) and largest > 0):
            return best
        gamma = largest / 2
        for _ in range(MOST_STEPS):
            at = Tempered.of(prior, excess, gamma, smooth, effort)
            if not math.isfinite(at.log_z + at.risks.sum()):
                break
            # The difference of two noisy integrals must not fall below the direct estimate of it.
            best = min(best, self._root(gamma, at.log_z, at.fall_to(beta)))
            hopes = [self._root(g, at.modelled_log_z(g)) for g in largest * SHARES]
            noise = self._root(gamma, at.log_z + at.error) / self._root(gamma, at.log_z)
            gamma = largest * float(SHARES[np.argmin(hopes)])
            if best <= min(hopes) * max(noise, 1.0005) or gamma == at.gamma:
                break
        return best
