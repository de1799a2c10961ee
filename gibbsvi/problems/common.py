"""Parts that the built-in problems share."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.estimators import Exponent, Shrinkage

RISK_METRICS = ("excess_risk", "squared_distance", "kl", "hellinger")


def normal_prior(p: int, sd: float) -> torch.distributions.Distribution:
    zeros = torch.zeros(p, dtype=torch.float64)
    return torch.distributions.Independent(torch.distributions.Normal(zeros, zeros + sd), 1)


def truth(p: int, signal: float) -> Tensor:
    """theta*: equal coordinates, of length `signal`."""
    return torch.full((p,), signal / math.sqrt(p), dtype=torch.float64)


def feature_root(p: int, correlation: float) -> Tensor:
    """The Cholesky factor of the covariance of p equally correlated features of unit variance."""
    return torch.linalg.cholesky((1 - correlation) * torch.eye(p).double() + correlation)


def regression_data(
    star: Tensor, root: Tensor, s: float
) -> Callable[[np.random.Generator, int], np.ndarray]:
    """Rows (x, y) with x ~ N(0, root root^T) and y = x.theta* + N(0, s^2)."""
    mixing = torch.block_diag(root.T, torch.tensor([[s]], dtype=torch.float64))
    mixing[:-1, -1] = root.T @ star
    return lambda rng, n: rng.standard_normal((n, len(mixing))) @ mixing.numpy()


def regular_exponent(p: int) -> Exponent:
    """Exponents for a risk that is quadratic at its minimum.

    The excess risk is the posterior's variance plus a sampling error of order 1/n.
    """

    def exponent(shrinkage: Shrinkage | None, metric: str, a: float) -> float | None:
        power = shrinkage(p) if shrinkage else 1.0
        variance = power * max(1 - a, 0)
        if metric == "variance":
            return variance
        if metric == "renyi":  # of order lam, which is about lam times the excess risk
            return a + min(variance, 1) if a >= 0 else None
        return min(variance, 1) if metric in RISK_METRICS else None

    return exponent


def margin_exponent(kappa: float) -> Exponent:
    """Exponents for a 0-1 risk that grows as distance^kappa (Tsybakov's margin condition)."""

    def exponent(shrinkage: Shrinkage | None, metric: str, a: float) -> float | None:
        if shrinkage:
            return None
        excess = max(0, min(1 - a, kappa / (2 * kappa - 1)))
        return {"excess_risk": excess, "squared_distance": 2 * excess / kappa}.get(metric)

    return exponent
