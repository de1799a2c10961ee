"""Conjugate models: the log-loss of a Gaussian with unit noise, under a Gaussian prior.

The empirical risk is the quadratic v^T G v / 2 in v = (theta, -1), so the Gram matrix G is all
that is kept of the data. The log-likelihood's constant log(2 pi) / 2 is left out of the loss.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.estimators import ClosedForms
from gibbsvi.core.posteriors import Posteriors, gaussian_draws
from gibbsvi.core.problem import Problem, with_closed_forms
from gibbsvi.core.target import Target
from gibbsvi.inference.numerics import penalties
from gibbsvi.problems.common import (
    feature_root,
    normal_prior,
    regression_data,
    regular_exponent,
    truth,
)


def _risk(theta: Tensor, gram: Tensor) -> Tensor:
    v = torch.nn.functional.pad(theta, (0, 1), value=-1.0)
    return ((v @ gram) * v).sum(-1) / 2


def _gaussian_risk(mean: Tensor, chol: Tensor, gram: Tensor) -> Tensor:
    return _risk(mean[:, None], gram)[:, 0] + ((gram[:, :-1, :-1] @ chol) * chol).sum((1, 2)) / 2


def _posterior(target: Target, rng: np.random.Generator, draws: int) -> Posteriors:
    prior = target.prior.gaussian
    assert prior is not None
    scaled, prior_precision = target.beta[:, None, None] * target.stats, prior[1].cholesky_inverse()
    covariance = torch.linalg.cholesky(scaled[:, :-1, :-1] + prior_precision).cholesky_inverse()
    mean = (covariance @ (scaled[:, :-1, -1] + prior_precision @ prior[0])[..., None])[..., 0]
    chol = torch.linalg.cholesky(covariance)
    energy = _gaussian_risk(mean, chol, scaled) + penalties.kl((mean, chol), prior)
    theta = gaussian_draws(target.prior, mean, chol, rng, draws)
    return Posteriors(theta, np.ones(len(target), bool), {}, -energy.numpy(), (mean, chol))


def _closed_forms(gram: Callable[[Tensor], Tensor], star: Tensor, design: Tensor) -> ClosedForms:
    """`design` is a root of the risk's Hessian."""

    def gaussian_excess(mean: Tensor, chol: Tensor) -> Tensor:
        return (
            ((mean - star) @ design).square().sum(1) + (design.T @ chol).square().sum((1, 2))
        ) / 2

    return ClosedForms(
        summarise=gram,
        risk=_risk,
        gaussian_risk=_gaussian_risk,
        gaussian_excess=gaussian_excess,
        posterior=_posterior,
        exponent=regular_exponent(len(star)),
    )


def gaussian_location(p: int = 1, signal: float = 1.0, prior_sd: float = 1.0) -> Problem:
    """Log-loss for the mean of N(theta*, I). Conjugate; the loss is unbounded."""
    star = truth(p, signal)

    def gram(x: Tensor) -> Tensor:
        result = torch.eye(p + 1, dtype=x.dtype).repeat(len(x), 1, 1)
        result[:, :p, p] = result[:, p, :p] = x.mean(1)
        result[:, p, p] = x.square().sum(2).mean(1)
        return result

    problem = Problem(
        loss=lambda theta, x: (x - theta).square().sum(1) / 2,
        prior=normal_prior(p, prior_sd),
        simulate=lambda rng, n: star.numpy() + rng.standard_normal((n, p)),
        excess_risk=lambda theta: (theta - star).square().sum() / 2,
        theta_star=star,
        renyi=lambda theta, alpha: alpha * (theta - star).square().sum() / 2,
        continuous=True,
    )
    return with_closed_forms(problem, _closed_forms(gram, star, torch.eye(p, dtype=torch.float64)))


def gaussian_regression(
    p: int = 2, correlation: float = 0.0, signal: float = 1.0, prior_sd: float = 1.0
) -> Problem:
    """Log-loss for linear regression on equally correlated Gaussian features. Conjugate."""
    star = truth(p, signal)
    design = feature_root(p, correlation)

    def excess(theta: Tensor) -> Tensor:
        return ((theta - star) @ design).square().sum() / 2

    def renyi(theta: Tensor, alpha: float) -> Tensor:
        return torch.log1p(2 * alpha * (1 - alpha) * excess(theta)) / (2 * (1 - alpha))

    problem = Problem(
        loss=lambda theta, x: (x[:, p] - x[:, :p] @ theta).square() / 2,
        prior=normal_prior(p, prior_sd),
        simulate=regression_data(star, design, 1.0),
        excess_risk=excess,
        theta_star=star,
        renyi=renyi,
        continuous=True,
    )
    return with_closed_forms(problem, _closed_forms(lambda x: x.mT @ x / x.shape[1], star, design))


def correlated_regression(
    p: int = 2, correlation: float = 0.99, signal: float = 1.0, prior_sd: float = 10.0
) -> Problem:
    """Gaussian regression where mean-field VI keeps the excess risk and loses the coverage."""
    return gaussian_regression(p, correlation, signal, prior_sd)
