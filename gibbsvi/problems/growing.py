"""Gaussian models whose dimension grows with n, where VI and the posterior part ways.

Both are conjugate, so the mean of the excess risk over data sets is computed exactly.
"""

import math

import numpy as np
from scipy import special

from gibbsvi.problems.common import SolvedProblem

_IS_WHOLE = {"exact": True, "vi-truncated": False}  # whether a method keeps every coordinate


def sequence_model(smoothness: float = 2.0) -> SolvedProblem:
    """Gaussian sequence model with prior variances j^-2, where truncated VI beats the posterior.

    The truth is theta*_j = j^-(smoothness + 1/2), seen in unit noise, and the excess risk is
    |theta - theta*|^2 / 2. `vi-truncated` keeps the posterior of the first n^(1/(2 smoothness + 1))
    coordinates and sets the rest to zero.
    """
    decay = 2 * smoothness + 1

    def excess(method: str, n: int, lam: float, rng: np.random.Generator) -> float:
        beta = lam * n
        kept = round(n ** (1 / decay))
        if _IS_WHOLE[method]:
            kept = min(1000 + int(300 * math.sqrt(beta)), 2_000_000)
        j = np.arange(1.0, kept + 1)
        shrinkage = beta / (beta + j * j)
        error = ((1 - shrinkage) ** 2 * j**-decay + shrinkage**2 / n + shrinkage / beta).sum()
        error += special.zeta(decay, kept + 1)
        if _IS_WHOLE[method]:  # the posterior variances beyond the last term, as an integral
            error += math.atan(math.sqrt(beta) / (kept + 0.5)) / math.sqrt(beta)
        return float(error) / 2

    def exponent(method: str, a: float) -> float | None:
        if a != 0 or smoothness < 0.5:
            return None
        return 0.5 if _IS_WHOLE[method] else 2 * smoothness / decay

    return SolvedProblem("sequence", tuple(_IS_WHOLE), excess, exponent)


def rank_one(b: float = 0.5, signal: float = 1.0) -> SolvedProblem:
    """The loss (u.theta - x)^2 / 2 in p = n^b dimensions, where mean-field VI loses the rate.

    Here u = 1/sqrt(p) in every coordinate, x ~ N(signal, 1) and the prior is N(0, I). Every
    Gaussian family has the posterior's mean. A diagonal one gives u.theta the variance
    1 / (1 + beta / p), where the posterior gives it 1 / (1 + beta).
    """
    mean_field = ("vi-diagonal", "vi-isotropic")

    def excess(method: str, n: int, lam: float, rng: np.random.Generator) -> float:
        beta, p = lam * n, max(1, round(n**b))
        variance = 1 / (1 + beta / p) if method in mean_field else 1 / (1 + beta)
        return ((signal**2 + beta**2 / n) / (1 + beta) ** 2 + variance) / 2

    def exponent(method: str, a: float) -> float:
        return max(0, min(1, 1 - a - b * (method in mean_field)))

    return SolvedProblem("rank-one", ("exact", "vi-full", *mean_field), excess, exponent)
