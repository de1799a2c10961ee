"""The search and mcmc take a user's starts, stop when time is up, and need no flat sum of rows."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import distributions as dist

import gibbsvi
from gibbsvi.core.clock import Clock
from gibbsvi.inference import mcmc
from gibbsvi.inference.catalogue import METHODS

WELL = torch.tensor([1.3, -0.7, 0.4]).double()


def fit_of(problem, target, method="mcmc", draws=400, **changes):
    return (
        METHODS[method].choose({}, draws).fit(replace(target, **changes), problem.closed_forms, 0)
    )


@pytest.mark.parametrize(("method", "smooth"), [("mcmc", True), ("smc", True), ("smc", False)])
def test_a_start_reveals_a_well_that_nothing_else_points_to(method, smooth):
    def loss(theta, x):
        gap = ((theta - WELL) / 0.01).square().sum() + 0 * x[:, 0]
        return gap.clamp(max=60) if smooth else 60 * (gap > 1).double()

    problem = gibbsvi.Problem(loss, dist.Normal(torch.zeros(3), 1.0))
    target = problem.target(np.zeros((1, 1, 1)), 1.0, continuous=smooth)
    blind, told = (fit_of(problem, target, method, start=u) for u in (None, WELL[None] + 0.003))
    assert (blind.draws - WELL).norm(dim=-1).median() > 1
    assert (told.draws - WELL).norm(dim=-1).max() < 0.05


class Counting(Clock):
    """Time is up once it has been asked so many times."""

    def __init__(self, allowed):
        super().__init__(1e6)
        self.allowed, self.asked = allowed, itertools.count()

    def is_up(self):
        self.ran_out = next(self.asked) >= self.allowed
        return self.ran_out


def test_mcmc_returns_flagged_draws_wherever_its_time_ends(monkeypatch):
    monkeypatch.setattr(mcmc, "MAX_WEIGHT", 0)  # so that it passes through every stage
    problem = gibbsvi.Problem(
        lambda t, x: (x - t).square().sum(1), dist.Normal(torch.zeros(5), 1.0)
    )
    target, whole = problem.target(np.ones((2, 2, 5)), 1.0, continuous=True), Counting(np.inf)
    assert fit_of(problem, target, draws=200, clock=whole).converged.all()
    stages = set()
    for allowed in np.linspace(0, next(whole.asked) - 1, 9).astype(int):
        clock = Counting(allowed)
        fits = fit_of(problem, target, draws=200, clock=clock)
        stages.add(clock.stage)
        assert fits.diagnostics["out_of_time"].all()
        assert not fits.converged.any()
        assert fits.draws.shape == (2, 4, 50, 5)
        distinct = min(len(row.flatten(0, 1).unique(dim=0)) for row in fits.draws)
        assert fits.diagnostics["ess"].min() <= 2.5 * distinct
        if allowed:
            assert float(fits.draws.mean()) == pytest.approx(0.8, abs=0.25)
    assert stages >= {"sampling", "HMC"}


def test_a_limit_that_is_not_reached_changes_no_draw():
    problem = gibbsvi.builtin("welsch-regression", p=2)
    target = problem.target(problem.simulate(np.random.default_rng(0), 200)[None], 1.0, True)
    free, limited = (fit_of(problem, target, clock=Clock(seconds)) for seconds in (None, 1e6))
    assert limited.converged.all()
    assert torch.equal(free.draws, limited.draws)


def test_a_far_well_of_a_whole_sample_risk_under_a_prior_by_name():
    """The risk is flat but near the data's median, and the simplex makes theta longer than u."""

    def risk(theta, x):
        return ((theta["where"] - x[:, 0].median()) ** 2).clamp(max=1) - theta["w"][0].log() / 200

    prior = {"where": dist.Normal(0.0, 1.0), "w": dist.Dirichlet(torch.ones(3))}
    data = 9 + np.linspace(-1, 1, 200)[:199]
    fit = gibbsvi.fit(gibbsvi.Problem(risk=risk, prior=prior), data, 200 / 199, "mcmc", draws=800)
    assert fit.converged
    np.testing.assert_allclose(fit.mean, [np.median(data) * 400 / 401, 0.5, 0.25, 0.25], atol=0.04)
