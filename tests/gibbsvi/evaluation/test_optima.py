"""The local optima of VI, against a grid over the variational objective."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy import ndimage

import gibbsvi
from gibbsvi import bounds

PROBLEM = gibbsvi.builtin("clusters")
DATA = PROBLEM.simulate(np.random.default_rng(0), 200)
LAM = 0.5


def objective(mean, sd):
    """The empirical risk and the KL to N(0, 25) of N(mean, sd^2), written out."""
    total = (1 + sd**2)[..., None]
    risk = 1 - (np.exp(-((mean[..., None] - DATA[:, 0]) ** 2) / (2 * total)) / total**0.5).mean(-1)
    return risk, np.log(5 / sd) + (sd**2 + mean**2) / 50 - 0.5


@pytest.fixture(scope="module")
def found():
    return gibbsvi.local_optima(PROBLEM, DATA, LAM)


def test_the_optima_are_those_of_a_grid(found):
    """One of these starts first stops on a saddle, near N(0.42, 0.88^2)."""
    mean, sd = np.meshgrid(np.linspace(-9, 9, 361), np.geomspace(0.1, 10, 80))
    risk, kl = objective(mean, sd)
    energy = LAM * len(DATA) * risk + kl
    lowest = energy == ndimage.minimum_filter(energy, 7, mode="nearest")
    order = np.argsort(energy[lowest])
    assert len(found) == len(order) >= 3
    np.testing.assert_allclose(np.concatenate(found["mean"]), mean[lowest][order], atol=0.06)
    np.testing.assert_allclose(-found["elbo"], energy[lowest][order], atol=0.02)
    assert found["starts"].sum() == 100
    assert found["share"].sum() == pytest.approx(1)


def test_each_has_its_own_risk_and_certificate(found):
    mean, sd = (np.concatenate(found[name]) for name in ("mean", "sd"))
    risks, kls = objective(mean, sd)
    expected = [bounds.kl_bound(*each, len(DATA), 0.05) for each in zip(risks, kls, strict=True)]
    np.testing.assert_allclose(found["empirical_risk"], risks)
    np.testing.assert_allclose(found["certificate"], expected)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    points = torch.from_numpy(mean[:, None] + sd[:, None] * nodes)[..., None]
    excess = torch.vmap(torch.vmap(PROBLEM.excess_risk))(points).numpy() @ weights / weights.sum()
    np.testing.assert_allclose(found["excess_risk"], excess, rtol=1e-6)


def test_a_users_loss_gives_the_same_optima_and_pays_for_sampling(found):
    own = gibbsvi.local_optima(dataclasses.replace(PROBLEM), DATA, LAM, starts=30)
    for name, atol in (("elbo", 0.02), ("excess_risk", 1e-3)):
        np.testing.assert_allclose(own[name], found[name], atol=atol)
    assert (own["certificate"] - found["certificate"]).between(0, 0.05).all()


def test_a_long_valley_is_one_optimum_and_an_unbounded_loss_has_no_certificate():
    problem = gibbsvi.builtin("correlated-regression")
    data = problem.simulate(np.random.default_rng(0), 100)
    (only,) = gibbsvi.local_optima(problem, data, starts=20).itertuples()
    np.testing.assert_allclose(only.mean, gibbsvi.fit(problem, data, 1, "exact").mean, atol=0.02)
    assert only.share == 1
    assert np.isnan(only.certificate)


def test_starts_that_fail_are_counted(monkeypatch):
    monkeypatch.setattr("gibbsvi.evaluation.optima.ACCEPTABLE", -1)
    with pytest.warns(UserWarning, match="5 of 5 starts did not converge"):
        (row,) = gibbsvi.local_optima(PROBLEM, DATA, LAM, starts=5).itertuples()
    assert (row.share, row.converged) == (1, False)


@pytest.mark.parametrize("given", [{"method": "mcmc"}, {"starts": 0}, {"delta": 1}])
def test_bad_arguments_are_refused(given):
    with pytest.raises(gibbsvi.InputError, match=next(iter(given))):
        gibbsvi.local_optima(PROBLEM, DATA, **given)
