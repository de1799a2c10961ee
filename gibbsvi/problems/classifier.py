"""A linear classifier through the origin under the 0-1 loss, on standard Gaussian features.

Only the direction of theta matters, so distances are taken between unit vectors.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.posteriors import Posteriors
from gibbsvi.core.problem import Problem, with_closed_forms
from gibbsvi.core.target import Target
from gibbsvi.problems.common import largest_ratio, margin_exponent, normal_prior, truth
from gibbsvi.problems.linear_losses import zero_one
from gibbsvi.problems.threshold import draw_from_steps


def direction(theta: Tensor) -> Tensor:
    return theta / theta.norm(dim=-1, keepdim=True)


def _planar_posterior(target: Target, rng: np.random.Generator, draws: int) -> Posteriors:
    """For p = 2 the angle is uniform under the prior, and each row is wrong on half the circle."""
    data = target.stats
    signed = data[..., :2] * data[..., 2:]
    right_at = torch.atan2(signed[..., 1], signed[..., 0])
    begins = (right_at + math.pi / 2) % (2 * math.pi)
    ends = (right_at - math.pi / 2) % (2 * math.pi)
    cuts, order = torch.cat([begins, ends], 1).sort(1)
    changes = torch.where(order < data.shape[1], 1.0, -1.0).double()
    errors = torch.cat([(ends < begins).sum(1, keepdim=True), changes], 1).cumsum(1)
    zero = torch.zeros_like(cuts[:, :1])
    edges = torch.cat([zero, cuts, zero + 2 * math.pi], 1)
    angle, _, log_z = draw_from_steps(edges, errors / data.shape[1], target.beta, rng, draws)
    radius = torch.from_numpy(rng.rayleigh(size=angle.shape))
    theta = torch.stack([radius * angle.cos(), radius * angle.sin()], -1)
    return Posteriors(theta, np.ones(len(target), bool), {}, log_z)


def _bernstein(flip: float, noise: float) -> tuple[float, float]:
    """Two classifiers at an angle disagree with chance angle / pi."""
    if not noise:
        return 1 / (1 - 2 * flip), 1.0
    angle, correlation = np.geomspace(1e-3 * min(noise, 1), math.pi, 2000), 1 / math.hypot(1, noise)
    # arccos(correlation cos(angle)) - arccos(correlation), in a form that loses no digits
    least, most = math.atan(noise), np.arctan2(np.hypot(noise, np.sin(angle)), np.cos(angle))
    gap = 2 * np.arcsin(correlation * np.sin(angle / 2) ** 2 / np.sin((least + most) / 2))
    return largest_ratio(angle / math.pi, np.sqrt((1 - 2 * flip) * gap / math.pi)), 2.0


def _classifier(p: int, flip: float, noise: float) -> Problem:
    """Labels are sign(x.theta* + noise * N(0, 1)), then flipped with probability `flip`."""
    star, loss = truth(p, 1.0), zero_one()
    correlation = 1 / math.hypot(1, noise)

    def simulate(rng: np.random.Generator, n: int) -> np.ndarray:
        rows = rng.standard_normal((n, p + 1))
        positive = rows[:, :p] @ star.numpy() + noise * rows[:, p] > 0
        rows[:, p] = np.where(positive != (rng.random(n) < flip), 1.0, -1.0)
        return rows

    def excess(theta: Tensor) -> Tensor:
        # The angle between theta and the direction that makes the labels, noise included.
        along = theta @ star
        across = (theta - along * star).square().sum() + (1 - correlation**2) * along.square()
        angle = torch.atan2(across.sqrt(), correlation * along)
        return (1 - 2 * flip) * (angle - math.acos(correlation)) / math.pi

    prior = normal_prior(p, 1.0)
    known: dict[str, Any] = {"theta_star": star, "bernstein": _bernstein(flip, noise)}
    problem = Problem(loss.loss, prior, simulate, excess, 1.0, continuous=False, **known)
    forms = replace(
        loss.closed_forms(),
        posterior=_planar_posterior if p == 2 else None,
        identify=direction,
        exponent=margin_exponent(2 if noise else 1) if p > 1 else None,
    )
    return with_closed_forms(problem, forms)


def linear_classifier(p: int = 2, eta: float = 0.1) -> Problem:
    """0-1 loss of a linear classifier whose labels are flipped with probability eta."""
    return _classifier(p, eta, 0.0)


def probit_classifier(p: int = 2, s: float = 0.5) -> Problem:
    """0-1 loss of a linear classifier with probit labels, sign(x.theta* + N(0, s^2))."""
    return _classifier(p, 0.0, s)
