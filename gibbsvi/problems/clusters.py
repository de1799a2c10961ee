"""Welsch location on three clusters: the risk has a local minimum at each, and so may VI.

The data are N(c, 1) around c = -signal, 0 and signal, with the weights 0.3, 0.2 and 0.5. Every
expectation is a sum of three Gaussian integrals.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.problem import Problem, with_closed_forms
from gibbsvi.problems.common import largest_ratio
from gibbsvi.problems.robust import welsch_location

WEIGHTS = (0.3, 0.2, 0.5)


def clusters(signal: float = 5.0, prior_sd: float = 5.0) -> Problem:
    """Welsch location on three clusters, `signal` apart, where VI has several local optima."""
    centres = torch.tensor([-signal, 0, signal], dtype=torch.float64)
    weights = torch.tensor(WEIGHTS, dtype=torch.float64)

    def gain(mean: Tensor, variance: Tensor | float = 0.0) -> Tensor:
        """1 - the risk of N(mean, variance), for means (..., 1)."""
        total = 2 + variance
        return (total**-0.5 * (-(mean - centres).square() / (2 * total)).exp()) @ weights

    def overlap(a: Tensor, b: Tensor) -> Tensor:
        """The mean of (1 - loss(a)) (1 - loss(b))."""
        exponent = (a - b).square() / 4 + ((a + b) / 2 - centres).square() / 3
        return (-exponent).exp() @ weights / math.sqrt(3)

    star = centres[2:]
    for _ in range(200):  # mean shift, from the heaviest cluster
        pulls = weights * (-(star - centres).square() / 4).exp()
        star = (pulls @ centres / pulls.sum())[None]
    grid = (centres[:, None] + torch.linspace(-12, 12, 1201).double()).reshape(-1, 1)
    grid = grid[(grid - star).abs()[:, 0] > 0.01]
    squares = overlap(grid, grid) - 2 * overlap(grid, star) + overlap(star, star)
    constant = largest_ratio(squares.numpy(), (gain(star) - gain(grid)).numpy())

    def simulate(rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.choice(centres.numpy(), (n, 1), p=WEIGHTS) + rng.standard_normal((n, 1))

    plain = welsch_location(prior_sd=prior_sd)
    problem = replace(
        plain,
        simulate=simulate,
        excess_risk=lambda theta: gain(star) - gain(theta),
        theta_star=star,
        bernstein=(constant, 1.0),
    )
    forms = replace(
        plain.closed_forms,
        gaussian_excess=lambda mean, chol: gain(star) - gain(mean, chol[:, 0].square()),
    )
    return with_closed_forms(problem, forms)
