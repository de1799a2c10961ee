"""Variational fits against exact optima, and against SciPy's optimiser on quadrature."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from torch import distributions as dist

import gibbsvi
from gibbsvi.inference.catalogue import METHODS

N = 50
GRID, STEP = np.linspace(-14, 14, 14_001, retstep=True)


def as_users_own(problem):
    """The same loss and prior, without the closed forms."""
    own = replace(problem, name="own")
    assert own.closed_forms.gaussian_risk is None
    return own


@pytest.mark.parametrize("own", [False, True], ids=["built-in", "own"])
@pytest.mark.parametrize("beta", [1, 1e3, 1e5, 1e7])
@pytest.mark.parametrize("family", ["isotropic", "diagonal", "full"])
def test_conjugate_optimum(family, beta, own):
    problem = gibbsvi.builtin("gaussian-regression", p=3, correlation=0.9, prior_sd=2.0)
    data = problem.simulate(np.random.default_rng(0), N) * [1, 4, 0.5, 1]
    x, y, lam = data[:, :3], data[:, 3], beta / N
    precision = lam * x.T @ x + np.eye(3) / 4
    mean = np.linalg.solve(precision, lam * x.T @ y)
    covariance = {
        "isotropic": np.eye(3) * 3 / np.trace(precision),
        "diagonal": np.diag(1 / np.diag(precision)),
        "full": np.linalg.inv(precision),
    }[family]
    energy = lam * ((y - x @ mean) ** 2).sum() / 2 + mean @ mean / 8
    energy -= np.linalg.slogdet(covariance / 4)[1] / 2

    fit = gibbsvi.fit(as_users_own(problem) if own else problem, data, lam, f"vi-{family}")
    assert fit.converged
    assert (fit.mean - mean) @ precision @ (fit.mean - mean) < 0.01**2
    ratios = np.linalg.eigvals(np.linalg.solve(covariance, fit.covariance)).real
    np.testing.assert_allclose(ratios, 1, atol=0.01 if own else 1e-3)
    assert fit.elbo == pytest.approx(-energy, abs=1e-3)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (fit.draws - mean).T)
    np.testing.assert_allclose(whitened @ whitened.T / len(fit.draws), np.eye(3), atol=0.05)


def minimiser(objective, start=(0.8, -1.0)):
    """The mean and sd that minimise objective(mean, sd)."""
    found = optimize.minimize(
        lambda v: objective(v[0], math.exp(v[1])),
        start,
        method="Nelder-Mead",
        options={"xatol": 1e-5, "fatol": 1e-9},
    )
    return found.x[0], math.exp(found.x[1]), found.fun


def assert_same_gaussian(fit, mean, sd, tolerance):
    assert fit.converged
    assert fit.mean[0] == pytest.approx(mean, abs=tolerance * sd)
    assert math.sqrt(fit.covariance[0, 0]) == pytest.approx(sd, rel=tolerance)


def log_normal(mean, sd):
    return -(((GRID - mean) / sd) ** 2) / 2 - math.log(sd * math.sqrt(2 * math.pi))


def renyi(log_q, log_p, order):
    return special.logsumexp(order * log_q + (1 - order) * log_p, b=STEP) / (order - 1)


PRIOR = log_normal(0, 1)
PENALTIES = [
    ("vi-full", {}, lambda m, s: STEP * np.exp(log_normal(m, s)) @ (log_normal(m, s) - PRIOR)),
    ("gvi-renyi", {}, lambda m, s: renyi(log_normal(m, s), PRIOR, 2)),
    ("gvi-renyi", {"order": 0.5}, lambda m, s: renyi(log_normal(m, s), PRIOR, 0.5)),
    ("gvi-chi2", {}, lambda m, s: math.expm1(renyi(log_normal(m, s), PRIOR, 2))),
    ("gvi-wasserstein", {}, lambda m, s: m**2 + (s - 1) ** 2),
]


@pytest.mark.parametrize("own", [False, True], ids=["built-in", "own"])
@pytest.mark.parametrize("beta", [5, 200])
@pytest.mark.parametrize(("method", "options", "penalty"), PENALTIES)
def test_generalised_vi_on_the_welsch_loss(method, options, penalty, beta, own):
    problem = gibbsvi.builtin("welsch")
    data = problem.simulate(np.random.default_rng(0), N)
    risk = 1 - np.exp(-((data - GRID) ** 2) / 2).mean(0)
    mean, sd, value = minimiser(
        lambda m, s: beta * STEP * np.exp(log_normal(m, s)) @ risk + penalty(m, s)
    )
    fit = gibbsvi.fit(as_users_own(problem) if own else problem, data, beta / N, method, **options)
    assert_same_gaussian(fit, mean, sd, 0.03 if own else 0.002)
    assert fit.diagnostics["objective"] == pytest.approx(value, abs=0.03 if own else 1e-5)


@pytest.mark.parametrize(
    ("method", "exponent"), [("gvi-renyi", 1), ("gvi-chi2", 2 / 3), ("gvi-wasserstein", 2)]
)
def test_each_penalty_keeps_its_rate_at_large_beta(method, exponent):
    problem = gibbsvi.builtin("gaussian-location")
    data = problem.simulate(np.random.default_rng(0), N)
    fits = [gibbsvi.fit(problem, data, beta / N, method) for beta in (1e5, 1e7)]
    assert all(fit.converged for fit in fits)
    ratio = fits[0].covariance[0, 0] / fits[1].covariance[0, 0]
    assert math.log(ratio, 100) == pytest.approx(exponent, abs=0.005)


@pytest.mark.parametrize(
    ("method", "order"), [("dvi-kl", 0), ("dvi-renyi", 0.5), ("dvi-renyi", 0.8)]
)
def test_discrepancy_vi_on_a_skewed_posterior(method, order):
    problem = gibbsvi.Problem(
        lambda theta, x: theta.exp() - x[:, 0] * theta, dist.Normal(0.0, 3.0), continuous=True
    )
    log_posterior = log_normal(0, 3) - np.exp(GRID) + 0.4 * GRID
    log_posterior -= special.logsumexp(log_posterior, b=STEP)

    def divergence(mean, sd):
        if order:
            return renyi(log_normal(mean, sd), log_posterior, order)
        return STEP * np.exp(log_posterior) @ (log_posterior - log_normal(mean, sd))

    mean, sd, _ = minimiser(divergence)
    options = {"order": order} if order else {}
    fit = gibbsvi.fit(problem, [0.4], 1, method, draws=40_000, **options)
    assert_same_gaussian(fit, mean, sd, 0.02)


def test_inclusive_kl_keeps_the_marginals_that_mean_field_shrinks():
    problem = gibbsvi.builtin("correlated-regression")
    data = problem.simulate(np.random.default_rng(0), 20_000)
    exact = np.diag(gibbsvi.fit(problem, data, 1, "exact").covariance)
    inclusive = np.diag(gibbsvi.fit(problem, data, 1, "dvi-kl", family="diagonal").covariance)
    mean_field = np.diag(gibbsvi.fit(problem, data, 1, "vi-diagonal").covariance)
    np.testing.assert_allclose(inclusive, exact, rtol=0.01)
    np.testing.assert_allclose(np.sqrt(mean_field / exact), 0.141, rtol=0.02)


def test_several_starts_find_the_deeper_well():
    rng = np.random.default_rng(0)
    data = np.concatenate([rng.normal(0, 0.3, 20), rng.normal(5, 0.3, 30)])
    problem = gibbsvi.builtin("welsch", prior_sd=4.0)
    assert gibbsvi.fit(problem, data, 2, "vi-full", starts=1).mean[0] == pytest.approx(5, abs=0.2)
    fit = gibbsvi.fit(problem, data, 0.8, "vi-full")
    assert fit.mean[0] == pytest.approx(5, abs=0.2)
    assert fit.diagnostics["worse_optima"] >= 1


def test_a_prior_that_is_not_gaussian_is_fitted_in_free_coordinates():
    """For a Gamma(a, b) posterior, the best normal on log(theta) has variance 1 / a."""
    counts = np.random.default_rng(0).poisson(2.0, 6)
    problem = gibbsvi.Problem(lambda rate, x: rate - x[:, 0] * rate.log(), dist.Gamma(2.0, 1.0))
    fit = gibbsvi.fit(problem, counts, 1, "vi-full")
    shape, speed = 2 + counts.sum(), 7
    assert np.log(fit.draws).var() == pytest.approx(1 / shape, rel=0.03)
    assert fit.mean[0] == pytest.approx(shape / speed, rel=0.005)
    log_z = math.lgamma(shape) - shape * math.log(speed)
    assert fit.elbo == pytest.approx(log_z - 1 / (12 * shape), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_the_zero_one_loss_reaches_the_best_gaussian_on_a_grid(seed):
    problem = gibbsvi.builtin("threshold")
    data = problem.simulate(np.random.default_rng(seed), 200)
    cuts = torch.tensor(stats.norm.ppf((data[:, 0] + 1) / 2))
    means, sds = torch.linspace(-0.6, 0.6, 121), torch.logspace(-2.5, 0, 60)[:, None]
    margins = torch.tensor(data[:, 1]) * (cuts - means[:, None]) / sds[..., None]
    energies = 0.5 * torch.special.ndtr(-margins).sum(-1) + (means**2 + sds**2 - 1) / 2 - sds.log()
    assert -0.001 < gibbsvi.fit(problem, data, 0.5, "vi-full").elbo + energies.min() < 0.02


@pytest.mark.parametrize(("name", "beta"), [("welsch", 4), ("welsch-regression", 30)])
def test_quadrature_has_no_bias_that_a_study_would_see(name, beta):
    """At small beta the loss is far from quadratic over q. The closed form is the reference."""
    problem, rng = gibbsvi.builtin(name), np.random.default_rng(0)
    data = np.stack([problem.simulate(rng, 256) for _ in range(50)])
    method = METHODS["vi-full"].choose({}, 100)
    exact, own = (
        method.fit(each.target(data, beta / 256, True), each.closed_forms, 0)
        for each in (problem, as_users_own(problem))
    )
    ratios = own.gaussian[1].square().sum((1, 2)) / exact.gaussian[1].square().sum((1, 2))
    assert float(ratios.mean()) == pytest.approx(1, abs=0.0025)
    assert np.mean(own.variational_energy - exact.variational_energy) == pytest.approx(0, abs=0.003)
