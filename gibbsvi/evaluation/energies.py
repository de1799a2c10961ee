"""Metrics of the free energy F = beta * E_q(empirical risk) + KL(q || prior).

The posterior minimises F, at -log Z, so F + log Z is the KL divergence from a fit to it. F / beta
above the risk at theta* is the objective, whose mean the oracle inequality's infimum bounds.
"""

import numpy as np

from gibbsvi.core.posteriors import CHAINS
from gibbsvi.evaluation.metric import Measurement, Metric, Subject
from gibbsvi.evaluation.oracle import log_normalizer


def _noise(of: Subject) -> np.ndarray | float:
    """The standard error of an energy that a stochastic descent has estimated."""
    return 0.0 if of.fits.diagonal is None else of.fits.diagnostics.get("elbo_error", 0.0)


def _kl_to_posterior(of: Subject) -> Measurement:
    energy, posterior = of.fits.variational_energy, of.population.problem.closed_forms.posterior
    if energy is None:
        return None
    if posterior is None:
        log_z, error = log_normalizer(of.target, of.generator(), 2000)
        return energy + log_z, np.hypot(error, _noise(of))
    fits = posterior(of.target, of.generator(), CHAINS)
    return energy + fits.log_normalizer, np.zeros_like(energy) + _noise(of)


def _objective(of: Subject) -> Measurement:
    energy, beta, report = of.fits.free_energy, of.target.beta.numpy(), of.fits.diagnostics
    if energy is None:
        return None
    at_star = of.target.risk(of.target.prior.to_free(of.star).expand(len(beta), 1, -1))
    sampled = report if of.fits.gaussian is None else {}
    error = sampled.get("log_normalizer_se", report.get("quadrature_error", 0.0))
    return energy / beta - at_star[:, 0].numpy(), np.hypot(error, _noise(of)) / beta


KL_TO_POSTERIOR = Metric(
    "kl_to_posterior",
    "KL from the fit to the posterior",
    _kl_to_posterior,
    refusal=lambda methods, lams: (
        not any(method.variational for method in methods)
        and "kl_to_posterior measures a variational fit: add one, such as vi-full"
    ),
)
OBJECTIVE = Metric(
    "objective",
    "excess PAC-Bayes objective",
    _objective,
    star_error="absolute",
    refusal=lambda methods, lams: (
        not any(method.has_free_energy for method in methods)
        and "objective needs log Z or a variational fit: use smc or vi-full"
    ),
    # The objective all but attains the infimum, so an estimate of that cannot judge it.
    bound=lambda infimum, population, lam: infimum if population.kind == "exact" else None,
    is_free=True,
)
