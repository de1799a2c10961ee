"""Risks of the whole sample: their posteriors, what is withheld from them, and their blocks."""

import numpy as np
import pytest
import torch
from torch import distributions as dist

import gibbsvi

PRIOR = dist.Normal(0.0, 1.0)
SERIES = np.cumsum(np.random.default_rng(0).normal(size=40)) / 3


def autoregression(theta, y):
    return ((y[1:, 0] - theta[0] * y[:-1, 0]) ** 2).mean() / 2


def misranked(theta, x):
    score = x[:, 0] * theta[0] + x[:, 1]
    return (score[x[:, 2] > 0][:, None] < score[x[:, 2] < 0]).double().mean()


@pytest.mark.parametrize("method", ["exact", "smc", "mcmc", "vi-full"])
def test_a_time_series_has_its_conjugate_posterior(method):
    fit = gibbsvi.fit(gibbsvi.Problem(risk=autoregression, prior=PRIOR), SERIES, 0.5, method)
    weight, before = 0.5 * 40 / 39, SERIES[:-1]
    precision = 1 + weight * before @ before
    assert fit.converged
    assert fit.mean[0] == pytest.approx(weight * before @ SERIES[1:] / precision, abs=0.03)
    assert fit.sd[0] == pytest.approx(precision**-0.5, rel=0.06)


def test_an_auc_is_found_discontinuous_and_matches_a_grid():
    x = np.random.default_rng(1).normal(size=(30, 3))
    x[:, 2] += x[:, 0] + x[:, 1]
    problem = gibbsvi.Problem(risk=misranked, prior=PRIOR)
    with pytest.raises(gibbsvi.InputError, match="discontinuous"):
        gibbsvi.fit(problem, x, 1, "mcmc")
    grid = np.linspace(-6, 6, 4001)
    scores = grid[:, None] * x[:, 0] + x[:, 1]
    risks = (scores[:, x[:, 2] > 0, None] < scores[:, None, x[:, 2] < 0]).mean((1, 2))
    z = np.trapezoid(np.exp(-30 * risks - grid**2 / 2), grid) / np.sqrt(2 * np.pi)
    assert gibbsvi.fit(problem, x, 1, "smc").log_normalizer == pytest.approx(np.log(z), abs=0.05)


def test_a_smooth_risk_that_leaves_torch_has_no_gradient():
    problem = gibbsvi.Problem(
        risk=lambda t, y: np.var(y.numpy() - t.item()) + t.item() ** 2, prior=PRIOR
    )
    assert not problem.check_loss(SERIES[:, None])


def test_bounds_are_withheld_with_the_reason():
    given = {"prior": PRIOR, "loss_range": 1.0, "excess_risk": lambda t: t[0] ** 2}
    problem = gibbsvi.Problem(risk=lambda t, y: autoregression(t, y).tanh(), **given)
    with pytest.raises(gibbsvi.InputError, match="not a sum over independent rows"):
        gibbsvi.fit(problem, SERIES, 1, "exact").certificate()
    with pytest.raises(gibbsvi.InputError, match="not a sum over independent rows"):
        gibbsvi.theory.oracle_bound(problem, 100, 0.1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": autoregression}, r"Problem\(risk=f\)"),
        ({"loss": lambda t, y: (y[:, 0] - y[:, 0].mean() - t[0]) ** 2}, r"Problem\(risk=f\)"),
        ({"risk": lambda t, y: y[:, 0] - t[0]}, r"Problem\(loss=f\)"),
        ({"risk": lambda t, y: (t + torch.randn(1)) ** 2}, "Draw its noise once"),
        ({"risk": lambda t, y: t.log()}, "the risk is NaN"),
        ({"risk": autoregression, "loss": autoregression}, "not both"),
        ({}, "needs either loss"),
    ],
)
def test_the_wrong_kind_of_function_is_told_the_right_one(given, message):
    with pytest.raises(gibbsvi.InputError, match=message):
        gibbsvi.fit(gibbsvi.Problem(prior=PRIOR, **given), SERIES)


def test_a_risk_over_pairs_is_evaluated_at_few_points_at_once():
    pairs = gibbsvi.Problem(risk=lambda t, y: (y - y.T - t).abs().mean(), prior=PRIOR)
    assert pairs.target(np.ones((1, 1000, 1)), 1.0, True).risk_blocks.capacity <= 4


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_risk_may_view_its_rows_as_one_series(order):
    def in_pairs(theta, pairs):
        return autoregression(theta, pairs.view(-1, 1))

    pairs = np.array(SERIES.reshape(20, 2), order=order)
    fit = gibbsvi.fit(gibbsvi.Problem(risk=in_pairs, prior=PRIOR), pairs, 1, "exact")
    weight, before = 20 / 39, SERIES[:-1]
    mean = weight * before @ SERIES[1:] / (1 + weight * before @ before)
    assert fit.mean[0] == pytest.approx(mean, abs=1e-3)
