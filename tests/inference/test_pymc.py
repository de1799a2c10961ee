"""Method `pymc`, users' own PyMC models and the ArviZ adapter, under the installed generation."""

import logging
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special, stats

import gibbsvi
from gibbsvi.inference.arviz_adapter import import_arviz
from gibbsvi.inference.diagnostics import chain_diagnostics

pytestmark = pytest.mark.pymc
Y = np.random.default_rng(0).normal(2.0, 1.0, 20)


@pytest.fixture
def pm():
    """PyMC without its compilers, which would take longer than sampling these small models."""
    import_arviz()
    import pymc
    import pytensor

    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield pymc


def assert_moments(draws, mean, sd, ess):
    assert abs(draws.mean() - mean) < 4 * sd / math.sqrt(ess)
    assert draws.std() == pytest.approx(sd, rel=4 / math.sqrt(ess))


def test_nuts_tempers_the_loss_and_not_the_prior(capfd, caplog):
    counts = np.array([0, 3, 1, 2, 4, 2, 1, 3.0])
    prior = torch.distributions.Gamma(6.0, 12.0)
    problem = gibbsvi.Problem(lambda rate, x: rate[0] - x[:, 0] * rate[0].log(), prior)
    with caplog.at_level(logging.INFO):
        fit = gibbsvi.fit(problem, counts, lam=0.25, method="pymc", draws=600)
    exact = stats.gamma(6 + 0.25 * counts.sum(), scale=1 / (12 + 0.25 * len(counts)))
    assert fit.converged
    assert fit.diagnostics["divergences"] == 0
    assert fit.log_normalizer is None
    assert_moments(fit.draws, exact.mean(), exact.std(), fit.diagnostics["ess"])
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.name.startswith("pymc")]


@pytest.mark.parametrize("method", ["nuts", "smc"])
def test_own_model_with_a_transform_a_deterministic_and_labels(pm, method):
    counts, lam = np.array([[0, 9], [3, 7], [1, 12], [2, 8]]), 0.3
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        rate = pm.Gamma("rate", 3.0, 2.0, dims="site", initval=np.ones(2))
        pm.Deterministic("total", rate.sum())
        pm.Poisson("y", rate, observed=counts)
    before = (dict(model.named_vars), list(model.observed_RVs), list(model.potentials))
    fit = gibbsvi.sample_tempered(model, lam, method=method, draws=800, tune=100)
    assert (dict(model.named_vars), list(model.observed_RVs), list(model.potentials)) == before

    shapes, speed = 3 + lam * counts.sum(0), 2 + lam * len(counts)
    assert fit.converged
    assert set(fit.draws) == {"rate", "total"}
    np.testing.assert_allclose(fit.draws["total"], fit.draws["rate"].sum(1))
    for draws, shape in zip(fit.draws["rate"].T, shapes, strict=True):
        assert_moments(draws, shape / speed, math.sqrt(shape) / speed, fit.diagnostics["ess"])
    south = fit.to_arviz().posterior["rate"].sel(site="south")
    np.testing.assert_array_equal(south.values.ravel(), fit.draws["rate"][:, 1])
    if method == "smc":
        each = special.gammaln(shapes) - shapes * math.log(speed) + 3 * math.log(2) - math.lgamma(3)
        log_z = each.sum() - lam * special.gammaln(counts + 1).sum()
        assert fit.log_normalizer == pytest.approx(log_z, abs=0.4)


def test_only_the_named_potentials_are_tempered(pm):
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Potential("prior", -2 * mu**2)
        pm.Potential("fit", -((Y - mu) ** 2).sum() / 2)
    with pytest.raises(gibbsvi.InputError, match=r"likelihood=.*'prior', 'fit'"):
        gibbsvi.sample_tempered(model, 0.1)
    with pytest.raises(gibbsvi.InputError, match="'mu', which is not among"):
        gibbsvi.sample_tempered(model, 0.1, likelihood=["mu"])
    with pytest.raises(gibbsvi.InputError, match='flat: use "nuts"'):
        gibbsvi.sample_tempered(model, 0.1, likelihood="fit", method="smc")
    fit = gibbsvi.sample_tempered(model, 0.1, likelihood="fit", draws=800, tune=100)
    assert_moments(fit.draws["mu"], 0.1 * Y.sum() / 6, 6**-0.5, fit.diagnostics["ess"])


def test_a_discrete_variable_keeps_its_prior(pm):
    with pm.Model() as model:
        shifted = pm.Bernoulli("shifted", 0.1)
        pm.Normal("y", 2.0 * shifted, 1.0, observed=Y)
    fit = gibbsvi.sample_tempered(model, 0.05, draws=2000, tune=50)
    share = special.expit(special.logit(0.1) + 0.05 * (2 * Y - 2).sum())
    assert fit.converged
    assert fit.draws["shifted"].mean() == pytest.approx(share, abs=0.05)


def test_divergences_count_against_convergence(pm):
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Potential("wall", pm.math.switch(mu < -1.5, -np.inf, 0.0))
        pm.Normal("y", mu, 10.0, observed=Y[:1])
    with pytest.warns(UserWarning, match="has not converged"):
        fit = gibbsvi.sample_tempered(model, 1.0, likelihood="y", draws=400, tune=100)
    assert fit.diagnostics["divergences"] > 0
    assert not fit.converged


def test_what_cannot_be_tempered_is_refused(pm):
    with pm.Model() as no_data:
        pm.Normal("mu")
    with pytest.raises(gibbsvi.InputError, match="no likelihood"):
        gibbsvi.sample_tempered(no_data, 0.5)
    with pytest.raises(gibbsvi.InputError, match="must be a pymc.Model"):
        gibbsvi.sample_tempered(gibbsvi.builtin("welsch"), 0.5)
    for lam in (0, -1, math.nan, True):
        with pytest.raises(gibbsvi.InputError, match="lam"):
            gibbsvi.sample_tempered(no_data, lam)


def test_the_example_in_the_manual(pm):
    page = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert_moments(names["fit"].draws["rate"], 1.5, 6**0.5 / 4, names["fit"].diagnostics["ess"])


def test_a_fit_converts_to_arviz_with_its_chains_and_diagnostics():
    arviz, problem = import_arviz(), gibbsvi.builtin("welsch-regression", p=3)
    fit = gibbsvi.fit(problem, problem.simulate(np.random.default_rng(0), 200), 0.5, "mcmc")
    converted = fit.to_arviz()
    theta = converted.posterior["theta"]
    assert theta.dims == ("chain", "draw", "theta_dim_0")
    np.testing.assert_array_equal(theta.values.reshape(-1, 3), fit.draws)
    assert converted.posterior.attrs["method"] == "mcmc"
    assert float(arviz.ess(converted)["theta"].min()) == pytest.approx(fit.diagnostics["ess"])
    assert float(arviz.rhat(converted)["theta"].max()) == pytest.approx(fit.diagnostics["r_hat"])
    assert len(arviz.summary(converted)) == 3


@pytest.mark.parametrize("length", [25, 200, 501])
def test_ess_and_r_hat_equal_arviz(length):
    import xarray

    arviz, rng = import_arviz(), np.random.default_rng(length)
    draws = rng.standard_normal((8, 4, length, 1))
    memory = np.array([0, 0.5, 0.9, 0.999, -0.6, 0.3, 0.3, 0.3])[:, None, None]
    for t in range(1, length):
        draws[:, :, t] += memory * draws[:, :, t - 1]
    draws[5] = draws[5].round()  # ties
    draws[6, 0] += 2  # a chain that is elsewhere
    draws[7, 0] *= 5  # a chain that is wider
    table = xarray.Dataset({"x": (("chain", "draw", "case"), draws[..., 0].transpose(1, 2, 0))})
    ours = chain_diagnostics(draws)
    np.testing.assert_allclose(ours["ess"], arviz.ess(table)["x"], rtol=1e-8)
    np.testing.assert_allclose(ours["r_hat"], arviz.rhat(table)["x"], rtol=1e-8)
