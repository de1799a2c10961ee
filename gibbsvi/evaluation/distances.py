"""Metrics of where the draws of theta lie. A Gaussian in theta has them in closed form.

What the loss cannot see of theta, such as the length of a classifier, is removed first.
"""

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.prior import MAX_DENSE, whiten
from gibbsvi.core.regions import CREDIBLE, reach
from gibbsvi.evaluation.metric import Metric, Subject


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


def _interval_length(of: Subject) -> Tensor:
    draws, _, gaussian = _identified(of)
    levels = torch.tensor([1 - CREDIBLE, 1 + CREDIBLE], dtype=torch.float64) / 2
    if gaussian is not None:
        return 2 * torch.special.ndtri(levels[1]) * gaussian[1].sqrt().mean(1)
    # Of the usual definitions, this one's interval holds a further draw 95% of the time.
    low, high = np.quantile(draws.flatten(1, 2).numpy(), levels.numpy(), 1, method="weibull")
    return torch.from_numpy(high - low).mean(1)


def _joint_coverage(of: Subject) -> Tensor:
    draws, star, gaussian = _identified(of)
    if gaussian is None:
        if len(star) > MAX_DENSE:
            return torch.full((len(draws),), torch.nan)
        found = reach(draws.flatten(1, 2), star)
        return (found <= 1).double().where(~found.isnan(), torch.nan)
    z = (star - gaussian[0]) / gaussian[1].sqrt()
    if of.fits.gaussian is not None:
        z = whiten(star.expand(len(z), 1, -1), *of.fits.gaussian)[:, 0]
    mass = torch.special.gammainc(torch.tensor(len(star) / 2), z.square().sum(1) / 2)
    return (mass <= CREDIBLE).double()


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
INTERVAL_LENGTH = Metric(
    "interval_length",
    "length of 95% intervals",
    _interval_length,
    exponent=lambda rates, a: rates.variance / 2,
)
JOINT_COVERAGE = Metric(
    "joint_coverage",
    "coverage of the joint 95% region",
    _joint_coverage,
    is_share=True,
    nominal=CREDIBLE,
    star_error="relative",
)
