"""Parts that the built-in problems share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.estimators import Exponent, Rates, Shrinkage


@dataclass(frozen=True)
class SolvedProblem:
    """A problem that changes with n and lam, given by its excess risk under methods of its own.

    It has no loss or prior to fit, so it serves in studies only.
    """

    name: str
    methods: tuple[str, ...]
    excess: Callable[[str, int, float, np.random.Generator], float]  # method, n, lam, generator
    exponent: Callable[[str, float], float | None]  # of a method's excess risk, at lam = n^-a
    bound: Callable[[int, float], float] | None = None
    source: Mapping[str, Any] | None = None
    random: bool = False  # otherwise `excess` is already the mean over data sets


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


def largest_ratio(squares: np.ndarray, excess: np.ndarray) -> float:
    """Bernstein's K from both sides of the condition on a fine grid, with 1% for what it misses."""
    return 1.01 * float((squares / excess).max())


def regular_exponent(p: int) -> Exponent:
    """Exponents for a risk that is quadratic at its minimum.

    The excess risk is the posterior's variance plus a sampling error of order 1/n. The variance
    falls as 1/beta, unless the method states another shrinkage.
    """

    def exponent(shrinkage: Shrinkage, a: float) -> Rates:
        variance = (shrinkage(p) if shrinkage else 1.0) * max(1 - a, 0)
        return Rates(min(variance, 1), min(variance, 1), variance)

    return exponent


def margin_exponent(kappa: float) -> Exponent:
    """Exponents for a 0-1 risk that grows as distance^kappa (Tsybakov's margin condition)."""

    def exponent(shrinkage: Shrinkage, a: float) -> Rates:
        excess = max(0, min(1 - a, kappa / (2 * kappa - 1)))
        return Rates() if shrinkage else Rates(excess, 2 * excess / kappa)

    return exponent
