"""Regressions whose loss is no true log-likelihood, so that lam = 1 has no claim to be right."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal, Weibull

from gibbsvi.core.estimators import ClosedForms
from gibbsvi.core.problem import Problem, with_closed_forms
from gibbsvi.problems.common import normal_prior, regular_exponent

NODES = 64
NOISE, PRIOR_RATE = 1 / 20, 1 / 40  # the variance off the origin, and the rate of 1 / sd^2


def median_regression(s: float = 2.0, prior_sd: float = 10.0) -> Problem:
    """Absolute error for the line y = 2 + x + N(0, s^2), where x + 2 is chi-squared(2).

    Its intervals are calibrated at lam = sqrt(2 / pi) / s, twice the noise's density at 0.
    """
    star = torch.tensor([2.0, 1.0], dtype=torch.float64)
    nodes, weights = map(torch.from_numpy, np.polynomial.laguerre.laggauss(NODES))

    def simulate(rng: np.random.Generator, n: int) -> np.ndarray:
        x = rng.chisquare(2, n) - 2
        return np.column_stack([x, 2 + x + s * rng.standard_normal(n)])

    def excess(theta: Tensor) -> Tensor:
        shift = (theta - star) / (s * math.sqrt(2))
        z = shift[0] + shift[1] * (2 * nodes - 2)
        return s * math.sqrt(2) * (z * z.erf() + (-z * z).expm1() / math.sqrt(math.pi)) @ weights

    problem = Problem(
        loss=lambda theta, x: (x[:, 1] - theta[0] - theta[1] * x[:, 0]).abs(),
        prior=normal_prior(2, prior_sd),
        simulate=simulate,
        excess_risk=excess,
        theta_star=star,
        continuous=True,
    )
    return with_closed_forms(problem, ClosedForms(exponent=regular_exponent(2)))


def inlier_regression(p: int = 20, inliers: float = 0.5, signal: float = 0.2) -> Problem:
    """Log-loss for a regression of unknown variance, where a share of the rows is exactly 0.

    After Grünwald and van Ommen, "Inconsistency of Bayesian inference for misspecified linear
    models, and a proposal for repairing it", with one model in place of their nested ones. Every
    line fits the inliers, so Bayes infers too little noise, and trusts a line that is over-fitted.

    theta is the coefficients over the noise's sd, then 1 / sd. The loss is convex in these, and
    the prior is the conjugate one.
    """
    line = torch.full((p,), signal / math.sqrt(p), dtype=torch.float64)
    noisy = 1 - inliers
    best = 1 / math.sqrt(noisy * NOISE)

    def simulate(rng: np.random.Generator, n: int) -> np.ndarray:
        x = rng.standard_normal((n, p))
        y = x @ line.numpy() + math.sqrt(NOISE) * rng.standard_normal(n)
        return np.column_stack([x, y]) * (rng.random((n, 1)) >= inliers)

    def loss(theta: dict[str, Tensor], x: Tensor) -> Tensor:
        residual = theta["inverse_sd"] * x[:, p] - x[:, :p] @ theta["slopes"]
        return residual.square() / 2 - theta["inverse_sd"].log()

    def excess(theta: dict[str, Tensor]) -> Tensor:
        ratio, error = theta["inverse_sd"] / best, theta["inverse_sd"] * line - theta["slopes"]
        return (noisy * error.square().sum() + ratio.square() - 1) / 2 - ratio.log()

    prior = {
        "slopes": Normal(torch.zeros(p, dtype=torch.float64), 1.0),
        "inverse_sd": Weibull(torch.tensor(PRIOR_RATE**-0.5, dtype=torch.float64), 2.0),
    }
    star = {"slopes": best * line, "inverse_sd": best}
    return Problem(loss, prior, simulate, excess, theta_star=star, continuous=True)
