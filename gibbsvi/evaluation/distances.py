"""Metrics of where the draws of theta lie. A Gaussian in theta has them in closed form.

What the loss cannot see of theta, such as the length of a classifier, is removed first.
"""

import torch
from torch import Tensor

from gibbsvi.evaluation.metric import Metric, Subject

CREDIBLE = 0.95


def _identified(of: Subject) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """The draws and theta*, and the means and variances of a fit that is Gaussian in theta."""
    identify, gaussian = of.population.problem.closed_forms.identify, of.fits.gaussian
    diagonal = of.fits.diagonal
    if identify is not None:
        return identify(of.fits.draws), identify(of.star), None
    if (gaussian or diagonal) is None or not of.target.prior.is_identity:
        return of.fits.draws, of.star, None
    if gaussian is not None:
        return of.fits.draws, of.star, (gaussian[0], gaussian[1].square().sum(-1))
    return of.fits.draws, of.star, diagonal and (diagonal[0], diagonal[1].square())


def _squared_distance(of: Subject) -> Tensor:
    draws, star, gaussian = _identified(of)
    if gaussian is not None:
        return ((gaussian[0] - star).square() + gaussian[1]).sum(1)
    return (draws - star).square().sum(-1).mean(-1)


def _variance(of: Subject) -> Tensor:
    draws, _, gaussian = _identified(of)
    if gaussian is not None:
        return gaussian[1].mean(1)
    return (draws - draws.mean((1, 2), keepdim=True)).square().mean((2, 3))


def _coverage(of: Subject) -> Tensor:
    draws, star, gaussian = _identified(of)
    below = (draws < star).double().mean((1, 2))
    if gaussian is not None:
        below = torch.special.ndtr((star - gaussian[0]) / gaussian[1].sqrt())
    return ((2 * below - 1).abs() <= CREDIBLE).double().mean(1)


SQUARED_DISTANCE = Metric(
    "squared_distance",
    "squared distance to θ*",
    _squared_distance,
    star_error="relative",
    exponent=lambda rates, a: rates.distance,
    is_free=True,
    is_usual=True,
)
VARIANCE = Metric(
    "variance",
    "posterior variance",
    _variance,
    exponent=lambda rates, a: rates.variance,
    is_free=True,
)
COVERAGE = Metric(
    "coverage",
    "coverage of 95% intervals",
    _coverage,
    is_share=True,
    nominal=CREDIBLE,
    star_error="relative",
    is_free=True,
    is_usual=True,
)
