"""Bounded losses with a smooth risk: Welsch location, and Welsch or clipped regression."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.estimators import ClosedForms
from gibbsvi.core.prior import log_det, whiten
from gibbsvi.core.problem import Problem, with_closed_forms
from gibbsvi.problems import linear_losses
from gibbsvi.problems.common import (
    feature_root,
    largest_ratio,
    normal_prior,
    regression_data,
    regular_exponent,
    truth,
)


def _blurred_bump(points: Tensor, mean: Tensor, chol: Tensor, variance: float) -> Tensor:
    """E exp(-|point - theta|^2 / (2 variance)) under theta ~ N(mean, chol chol^T): (r, n)."""
    identity = torch.eye(mean.shape[-1], dtype=mean.dtype, device=mean.device)
    root = torch.linalg.cholesky_ex(identity + chol @ chol.mT / variance).L
    distance = whiten(points, mean, root).square().sum(-1) / variance
    return (-distance / 2 - log_det(root)[:, None]).exp()


def _location_bernstein(p: int, h: float, s: float) -> tuple[float, float]:
    """Both sides of the condition are Gaussian integrals, and functions of |theta - theta*|^2."""
    v, w = h * h + s * s, h * h + 2 * s * s
    distance = np.geomspace(1e-4 * h * h, 1e3 * w, 2000)
    # The mean square is proportional to 1 + a^2 - 2ab = (1 - a)^2 - 2a (b - 1).
    a, less_b = np.exp(-distance / (2 * w)), np.expm1(-distance * s * s / (2 * h * h * w))
    squares = np.expm1(-distance / (2 * w)) ** 2 - 2 * a * less_b
    return (v / w) ** (p / 2) * largest_ratio(squares, -np.expm1(-distance / (2 * v))), 1.0


@lru_cache(maxsize=256)
def residual_bernstein(
    loss_at: Callable[[float], linear_losses.LinearLoss], h: float, s: float
) -> tuple[float, float] | None:
    """For any regression function, under noise N(0, s^2) and the loss of scale h.

    The condition is made to hold for each error of prediction, so it holds for their mean. A loss
    much narrower than the noise has a K too large to be of use, and none is stated.
    """
    if h < s / 30:
        return None
    loss, z = loss_at(h / s), torch.linspace(-7, 7, 1401 if h > s / 3 else 14001).double()
    error = torch.from_numpy(np.geomspace(1e-3 * h / s, 20 * (1 + h / s), 200))
    squares = (loss.at(z - error[:, None]) - loss.at(z)).square() @ (-z * z / 2).softmax(0)
    one = torch.ones_like(error)
    excess = loss.smoothed(error, one) - loss.smoothed(0 * error, one)
    return largest_ratio(squares.numpy(), excess.numpy()), 1.0


def welsch_location(
    p: int = 1, h: float = 1.0, s: float = 1.0, signal: float = 1.0, prior_sd: float = 1.0
) -> Problem:
    """Welsch loss 1 - exp(-|x - theta|^2 / 2h^2) for the centre of N(theta*, s^2 I)."""
    star, v = truth(p, signal), h * h + s * s
    depth = (h * h / v) ** (p / 2)

    def risk(theta: Tensor, x: Tensor) -> Tensor:
        # |x - theta|^2 = |x|^2 - 2 x.theta + |theta|^2, so that one product does the work.
        exponent = torch.baddbmm(x.square().sum(2)[:, None], theta, x.mT, alpha=-2)
        exponent.add_(theta.square().sum(2, keepdim=True)).mul_(-0.5 / h**2)
        return 1 - exponent.exp_().mean(2)

    def gaussian_excess(mean: Tensor, chol: Tensor) -> Tensor:
        return depth * (1 - _blurred_bump(star.expand(len(mean), 1, p), mean, chol, v)[:, 0])

    problem = Problem(
        loss=lambda theta, x: -torch.expm1(-(x - theta).square().sum(1) / (2 * h * h)),
        prior=normal_prior(p, prior_sd),
        simulate=lambda rng, n: star.numpy() + s * rng.standard_normal((n, p)),
        excess_risk=lambda theta: -depth * torch.expm1(-(theta - star).square().sum() / (2 * v)),
        loss_range=1.0,
        theta_star=star,
        bernstein=_location_bernstein(p, h, s),
        continuous=True,
    )
    forms = ClosedForms(
        risk=risk,
        gaussian_risk=lambda mean, chol, x: 1 - _blurred_bump(x, mean, chol, h * h).mean(1),
        gaussian_excess=gaussian_excess,
        exponent=regular_exponent(p),
    )
    return with_closed_forms(problem, forms)


def _regression(
    loss_at: Callable[[float], linear_losses.LinearLoss],
    h: float,
    star: Tensor,
    root: Tensor,
    s: float,
    prior_sd: float,
) -> Problem:
    """The residual is Gaussian, with variance s^2 + |root^T (theta - theta*)|^2."""
    loss, constants = loss_at(h), residual_bernstein(loss_at, h, s)

    def excess(theta: Tensor) -> Tensor:
        distance = ((theta - star) @ root).square().sum()
        zero = torch.zeros_like(distance)
        return loss.smoothed(zero, s * s + distance) - loss.smoothed(zero, s * s + zero)

    prior, simulate = normal_prior(len(star), prior_sd), regression_data(star, root, s)
    problem = Problem(
        loss.loss,
        prior,
        simulate,
        excess,
        1.0,
        theta_star=star,
        bernstein=constants,
        continuous=True,
    )
    forms = replace(loss.closed_forms(), exponent=regular_exponent(len(star)))
    return with_closed_forms(problem, forms)


def welsch_regression(
    p: int = 5,
    h: float = 1.0,
    s: float = 1.0,
    correlation: float = 0.0,
    signal: float = 1.0,
    prior_sd: float = 1.0,
) -> Problem:
    """Welsch loss on the residuals of a linear regression with Gaussian features and noise."""
    root = feature_root(p, correlation)
    return _regression(linear_losses.welsch, h, truth(p, signal), root, s, prior_sd)


def clipped_regression(
    p: int = 1,
    h: float = 2.0,
    s: float = 1.0,
    correlation: float = 0.0,
    signal: float = 1.0,
    prior_sd: float = 1.0,
) -> Problem:
    """Clipped absolute error min(|residual| / h, 1) on the same data: bounded and Lipschitz."""
    root = feature_root(p, correlation)
    return _regression(linear_losses.clipped_absolute, h, truth(p, signal), root, s, prior_sd)
