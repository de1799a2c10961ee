"""A PAC-Bayes certificate for one fitted posterior, with its Monte-Carlo error paid for.

A Gaussian fit has a known KL to the prior, so the kl bound of Seeger and Maurer applies.

The Gibbs posterior's KL is known only through log Z. Catoni's bound for a fixed lam ("PAC-Bayesian
supervised classification: the thermodynamics of statistical learning") needs nothing else. For
losses in [0, 1], with probability 1 - delta,

    E_posterior risk <= (1 - exp((log Z + log delta) / n)) / (1 - exp(-lam)).

Where log Z has no closed form, fresh importance sampling gives an unbiased estimate of Z, and by
Markov's inequality Z is at least delta' times that estimate. A poor sampler can loosen this
certificate, but cannot make it false.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from gibbsvi import bounds
from gibbsvi.batching import vectorise
from gibbsvi.inference import penalties
from gibbsvi.inference.proposal import Mixture, moments, steady_cholesky
from gibbsvi.posteriors import Posteriors
from gibbsvi.probe import check_range
from gibbsvi.problem import Problem
from gibbsvi.runs import InputError, check_number, derive_seed
from gibbsvi.space import standard_normal
from gibbsvi.target import Target, make_target

FRESH_DRAWS = 20_000


@dataclass(frozen=True)
class Certificate:
    """With probability at least 1 - delta over the data, the mean risk is at most `risk`.

    It holds for independent rows, and a prior and lam chosen without looking at them.
    `terms` itemises what went into the bound named by `bound`.
    """

    risk: float
    empirical_risk: float
    bound: str
    n: int
    delta: float
    terms: dict[str, float]


def _gaussian(
    target: Target, fit: Posteriors, n: int, scale: float, delta: float, rng: np.random.Generator
) -> Certificate:
    assert fit.gaussian is not None
    if target.space.gaussian is None:
        raise InputError(
            "a Gaussian fit is certified only under a Gaussian or uniform prior: use smc"
        )
    mean, chol = fit.gaussian
    kl = float(penalties.kl(fit.gaussian, target.space.gaussian).clamp(min=0))
    terms = {"kl": kl, "sampling_delta": 0.0 if target.gaussian_blocks else delta / 2}
    if target.gaussian_blocks:
        empirical = float(target.gaussian_risk(mean, chol))
        ceiling = float(np.clip(empirical / scale, 0, 1))
    else:
        z = standard_normal(rng, 1, FRESH_DRAWS, target.space.dimension)
        empirical = float(target.risk(mean[:, None] + z @ chol.mT).mean())
        slack = -math.log(terms["sampling_delta"]) / FRESH_DRAWS
        ceiling = bounds.kl_inverse(float(np.clip(empirical / scale, 0, 1)), slack)
    risk = bounds.kl_bound(ceiling, kl, n, delta - terms["sampling_delta"])
    return Certificate(scale * risk, empirical, "kl", n, delta, terms)


def _log_z_floor(target: Target, u: torch.Tensor, delta: float, rng: np.random.Generator) -> float:
    """A number that log Z exceeds with probability at least 1 - delta."""
    mean, covariance = moments(u, torch.full_like(u[..., 0], 1 / u.shape[1]))
    chol = steady_cholesky(covariance)
    proposal = Mixture.around(
        target.space, mean[:, None], chol[:, None], torch.zeros(1, 1).double()
    )
    points = proposal.sample(rng, FRESH_DRAWS)
    log_weights = target.log_density(points) - proposal.log_density(points)
    return float(log_weights.logsumexp(1)) + math.log(delta / FRESH_DRAWS)


def certify(
    problem: Problem,
    data: np.ndarray,
    lam: float,
    method: str,
    fit: Posteriors,
    delta: float,
    seed: int,
) -> Certificate:
    delta = check_number("delta", delta, low=0, high=1, low_open=True, high_open=True)
    if problem.loss_range is None:
        raise InputError(
            "Catoni's bound and the kl bound need a bounded loss. Give the Problem a loss_range, "
            "or use a bounded loss such as Welsch's; a likelihood has a Renyi bound in rate_study."
        )
    scale, n, theta = problem.loss_range, len(data), fit.draws.flatten(1, 2)
    if not theta.isfinite().all() or fit.diagnostics.get("nan_losses", np.zeros(1)).any():
        raise InputError("the fit failed, so there is no posterior to certify")
    for rows in torch.from_numpy(data).split(8192):
        check_range(vectorise(problem.loss, (0, None))(theta[0, :32], rows).double(), scale)
    target = make_target(problem, data[None], lam, continuous=False)
    rng = np.random.default_rng(derive_seed("certificate", seed))
    if fit.gaussian is not None:
        return _gaussian(target, fit, n, scale, delta, rng)

    u = problem._space.to_free(theta)
    if method == "exact" and problem._known.posterior and fit.log_normalizer is not None:
        share, log_z = 0.0, float(fit.log_normalizer[0])
    else:
        share, log_z = delta / 2, _log_z_floor(target, u, delta / 2, rng)
    risk = math.expm1((log_z + math.log(delta - share)) / n) / math.expm1(-lam * scale)
    terms = {"log_normalizer_floor": log_z, "sampling_delta": share}
    rounded = float(np.clip(risk * (1 + 1e-12), 0, 1))
    return Certificate(scale * rounded, float(target.risk(u).mean()), "catoni", n, delta, terms)
