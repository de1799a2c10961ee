"""What is measured of a posterior. Each metric is a mean under the posterior, given the data."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.losses.batching import pointwise
from gibbsvi.core.posteriors import CHAINS, Posteriors
from gibbsvi.core.problem import Problem
from gibbsvi.core.target import Target
from gibbsvi.evaluation.oracle import log_normalizer
from gibbsvi.evaluation.population import Population

CREDIBLE = 0.95
SCORED_DRAWS = 8  # for each chain, where scoring a draw means a pass over the population
CHEAP_ROWS = 2048


@dataclass(frozen=True)
class Subject:
    """What the metrics of one batch of fits are taken from."""

    population: Population
    star: Tensor | None
    target: Target
    fits: Posteriors
    lam: float
    radius: float | None  # M * epsilon, for mass_outside

    @property
    def problem(self) -> Problem:
        return self.population.problem


def _representatives(draws: Tensor, star: Tensor, rng: np.random.Generator) -> Tensor:
    """A few draws of each chain, one from each stratum of distance to theta*: still unbiased."""
    offsets = draws - star
    spread = offsets.square().mean((1, 2), keepdim=True).sqrt()
    order = (offsets / spread).square().sum(-1).argsort(-1)
    levels = (rng.random((*draws.shape[:2], 1)) + np.arange(SCORED_DRAWS)) / SCORED_DRAWS
    chosen = order.gather(2, torch.from_numpy(levels * draws.shape[2]).long())
    return draws.take_along_dim(chosen[..., None], 2)


def _risk_metrics(of: Subject, rng: np.random.Generator) -> tuple[dict[str, Tensor], Tensor]:
    draws, population = of.fits.draws, of.population
    if of.star is not None and population.kind != "exact" and len(population.rows) > CHEAP_ROWS:
        draws = _representatives(draws, of.star, rng)
    by_fold = population.excess_by_fold(draws, of.star)
    excess = by_fold.mean(0)
    found = {"excess_risk": excess.mean(-1)}
    if of.fits.gaussian is not None and of.problem.closed_forms.gaussian_excess is not None:
        found["excess_risk"] = of.problem.closed_forms.gaussian_excess(*of.fits.gaussian)
    if of.radius is not None:
        found["mass_outside"] = (excess > of.radius).double().mean(-1)
    return found, by_fold.mean((2, 3)).T


def _distance_metrics(of: Subject) -> dict[str, Tensor]:
    identify = of.problem.closed_forms.identify
    draws = of.fits.draws if identify is None else identify(of.fits.draws)
    gaussian = of.fits.gaussian if identify is None and of.target.prior.is_identity else None
    found = {"variance": (draws - draws.mean((1, 2), keepdim=True)).square().mean((2, 3))}
    if gaussian is not None:
        mean, variances = gaussian[0], gaussian[1].square().sum(-1)
        found["variance"] = variances.mean(1)
    if of.star is None:
        return found
    star = of.star if identify is None else identify(of.star)
    found["squared_distance"] = (draws - star).square().sum(-1).mean(-1)
    below = (draws < star).double().mean((1, 2))
    if gaussian is not None:
        found["squared_distance"] = ((mean - star).square() + variances).sum(1)
        below = torch.special.ndtr((star - mean) / variances.sqrt())
    found["coverage"] = ((2 * below - 1).abs() <= CREDIBLE).double().mean(1)
    return found


def _likelihood_metrics(of: Subject) -> dict[str, Tensor]:
    renyi = of.problem.renyi
    if renyi is None:
        return {}

    def divergence(order: float) -> Tensor:
        return pointwise(lambda theta: renyi(theta, order))(of.fits.draws)

    found = {"hellinger": -torch.expm1(-divergence(0.5) / 2).mean(-1)}
    return found | ({"renyi": divergence(of.lam).mean(-1)} if of.lam < 1 else {})


def _log_normalizer(of: Subject, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    if (posterior := of.problem.closed_forms.posterior) is None:
        return log_normalizer(of.target, rng, 2000)
    log_z = posterior(of.target, rng, CHAINS).log_normalizer
    assert log_z is not None
    return log_z, np.zeros(len(log_z))


def measure(of: Subject, names: Collection[str], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Arrays over the batch: NAME, its numerical standard error NAME.error, and excess_risk.folds.

    A metric that means nothing for this method or lam is left out.
    """
    found, folds = _risk_metrics(of, rng)
    found |= _distance_metrics(of) | _likelihood_metrics(of)
    found |= {name: torch.from_numpy(values) for name, values in of.fits.exact.items()}
    if of.problem.renyi is not None:
        found["kl"] = found["excess_risk"]
    arrays = {"excess_risk.folds": folds.numpy()} if folds.shape[1] > 1 else {}
    sd_error = of.fits.diagnostics.get("quadrature_error", 0.0)  # relative; metrics go as sd^2
    for name in found.keys() & names:
        by_chain = found[name] if found[name].ndim == 2 else found[name][:, None].expand(-1, CHAINS)
        arrays[name] = by_chain.mean(1).numpy()
        error = by_chain.std(1).numpy() / math.sqrt(CHAINS)
        arrays[f"{name}.error"] = np.hypot(error, 2 * sd_error * np.nan_to_num(arrays[name]))

    energy, beta = of.fits.free_energy, of.target.beta.numpy()
    if "objective" in names and energy is not None and of.star is not None:
        at_star = of.target.risk(of.target.prior.to_free(of.star).expand(len(beta), 1, -1))
        arrays["objective"] = energy / beta - at_star[:, 0].numpy()
        sampled = of.fits.diagnostics if of.fits.gaussian is None else {}
        arrays["objective.error"] = sampled.get("log_normalizer_se", sd_error) / beta
    if "kl_to_posterior" in names and of.fits.variational_energy is not None:
        log_z, arrays["kl_to_posterior.error"] = _log_normalizer(of, rng)
        arrays["kl_to_posterior"] = of.fits.variational_energy + log_z
    return arrays
