"""Each built-in problem's closed forms, against simulation with its plain loss."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import gibbsvi

CASES = [
    ("threshold", {}),
    ("threshold", {"kappa": 2, "h": 1.0}),
    ("welsch", {"p": 3, "h": 1.5, "s": 0.7}),
    ("welsch-regression", {"p": 3, "h": 0.8, "s": 0.5, "correlation": 0.6}),
    ("clipped-regression", {"p": 2, "h": 1.5, "s": 0.5, "correlation": 0.3}),
    ("clusters", {"signal": 3}),
    ("network", {"width": 3, "h": 0.8}),
    ("median-regression", {"s": 1.5, "prior_sd": 2.0}),
    ("inlier-regression", {"p": 3, "inliers": 0.7, "signal": 0.5}),
    ("linear-classifier", {"p": 4, "eta": 0.2}),
    ("probit-classifier", {"p": 3, "s": 0.8}),
    ("gaussian-location", {"p": 2}),
    ("gaussian-regression", {"p": 3, "correlation": 0.4}),
    ("correlated-regression", {"prior_sd": 1.0}),
]


@pytest.fixture(params=CASES, ids=lambda case: case[0])
def problem(request):
    name, options = request.param
    return gibbsvi.builtin(name, **options)


def prior_draws(problem, count):
    return problem.free_prior.sample(np.random.default_rng(1), count)


def test_excess_risk_is_the_mean_loss_above_that_of_theta_star(problem):
    x = torch.from_numpy(problem.simulate(np.random.default_rng(0), 200_000))
    for theta in problem.free_prior.to_theta(prior_draws(problem, 3)):
        gaps = problem.loss(theta, x) - problem.loss(problem.theta_star, x)
        se = float(gaps.std()) / math.sqrt(len(x))
        assert float(problem.excess_risk(theta)) == pytest.approx(float(gaps.mean()), abs=4 * se)
    assert float(problem.excess_risk(problem.theta_star)) == pytest.approx(0, abs=1e-7)


def test_batched_risk_is_the_mean_of_the_plain_loss(problem):
    data = np.stack([problem.simulate(np.random.default_rng(seed), 50) for seed in range(2)])
    u = prior_draws(problem, 5)
    batched = problem.target(data, 1.0, problem.continuous).risk(u.expand(2, -1, -1))
    plain = [
        [float(problem.loss(theta, x).double().mean()) for theta in problem.free_prior.to_theta(u)]
        for x in torch.from_numpy(data)
    ]
    np.testing.assert_allclose(batched, plain, rtol=1e-10, atol=1e-12)


def test_a_gaussian_fit_reports_the_mean_excess_risk_of_its_draws():
    for name in ("welsch", "correlated-regression"):
        problem = gibbsvi.builtin(name, p=2)
        mean = torch.tensor([[0.3, -0.2]], dtype=torch.float64)
        chol = torch.tensor([[[0.8, 0.0], [-0.5, 0.4]]], dtype=torch.float64)
        nodes, weights = np.polynomial.hermite_e.hermegauss(40)
        grid = torch.cartesian_prod(*[torch.from_numpy(nodes)] * 2)
        values = torch.vmap(problem.excess_risk)(mean + grid @ chol[0].T).numpy()
        expected = values @ np.outer(weights, weights).ravel() / (2 * math.pi)
        assert float(problem.closed_forms.gaussian_excess(mean, chol)) == pytest.approx(expected)


@pytest.mark.parametrize("alpha", [0.1, 0.5, 0.9])
def test_renyi_divergences_against_quadrature(alpha):
    def affinity(shift):
        def integrand(y):
            return stats.norm.pdf(y - shift) ** alpha * stats.norm.pdf(y) ** (1 - alpha)

        y = np.linspace(-20, 20, 2001)
        return np.trapezoid(integrand(y), y)

    theta = torch.tensor([1.7], dtype=torch.float64)
    location, regression = (
        gibbsvi.builtin(f"gaussian-{k}", p=1) for k in ("location", "regression")
    )
    over_x = integrate.quad(lambda x: stats.norm.pdf(x) * affinity(0.7 * x), -9, 9)[0]
    assert float(location.renyi(theta, alpha)) == pytest.approx(
        math.log(affinity(0.7)) / (alpha - 1)
    )
    assert float(regression.renyi(theta, alpha)) == pytest.approx(math.log(over_x) / (alpha - 1))


def test_the_threshold_posterior_against_a_fine_grid():
    problem = gibbsvi.builtin("threshold", kappa=2, h=1.0)
    data = problem.simulate(np.random.default_rng(3), 40)
    grid = (np.arange(200_000) + 0.5) / 100_000 - 1
    weights = np.exp(-0.7 * ((data[:, 0] > grid[:, None]) != (data[:, 1] > 0)).sum(1))
    fit = gibbsvi.fit(problem, data, 0.7, "exact")
    assert fit.log_normalizer == pytest.approx(math.log(weights.mean()), abs=1e-3)
    assert fit.mean[0] == pytest.approx(np.average(grid, weights=weights), abs=2e-3)
    exact = fit._source.posteriors.exact["excess_risk"][0]
    assert exact == pytest.approx(np.average(grid**2 / 4, weights=weights), rel=2e-3)


def test_the_planar_classifier_posterior_against_a_fine_grid():
    problem = gibbsvi.builtin("linear-classifier", eta=0.2)
    data = problem.simulate(np.random.default_rng(4), 30)
    angle = np.linspace(0, 2 * math.pi, 100_000, endpoint=False)
    directions = np.column_stack([np.cos(angle), np.sin(angle)])
    weights = np.exp(-0.5 * (directions @ data[:, :2].T * data[:, 2] <= 0).sum(1))
    fit = gibbsvi.fit(problem, data, 0.5, "exact", draws=20_000)
    assert fit.log_normalizer == pytest.approx(math.log(weights.mean()), abs=1e-3)
    expected = math.sqrt(math.pi / 2) * np.average(directions, 0, weights)
    np.testing.assert_allclose(fit.mean, expected, atol=0.02)


def test_replacing_the_prior_drops_the_closed_form_posterior():
    narrow = torch.distributions.Uniform(torch.tensor([0.5]), torch.tensor([0.6]))
    problem = dataclasses.replace(gibbsvi.builtin("threshold"), prior=narrow)
    fit = gibbsvi.fit(problem, problem.simulate(np.random.default_rng(0), 50), 1.0, "exact")
    assert 0.5 <= fit.draws.min() < fit.draws.max() <= 0.6001


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("treshold", {}, "Did you mean 'threshold'"),
        ("threshold", {"kapa": 2}, "Did you mean 'kappa'"),
        ("threshold", {"h": 1.5}, "at most 1"),
        ("threshold", {"kappa": 0.5}, "kappa must be at least 1"),
        ("welsch", {"p": 2.5}, "whole number"),
        ("linear-classifier", {"eta": 0.5}, "below 0.5"),
        ("decoys", {"M": 1e30}, "at most"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(gibbsvi.InputError, match=message):
        gibbsvi.builtin(name, **options)
