"""A prior by name is the product of its parts, and its problem's functions get a dict."""

import dataclasses

import cloudpickle
import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist

import gibbsvi
from gibbsvi.core.prior import Prior
from gibbsvi.runs import code_digest

RNG = np.random.default_rng(0)
MIXED = {
    "matrix": dist.Normal(torch.arange(6.0).view(2, 3), 2.0),
    "half": dist.HalfNormal(torch.tensor([1.0, 3.0])),
    "heavy": dist.Independent(dist.HalfCauchy(torch.full((2, 1), 2.0)), 2),
    "rate": dist.Exponential(3.0),
    "inverse": dist.InverseGamma(3.0, 2.0),
    "log": dist.LogNormal(0.5, 0.3),
    "share": dist.Beta(2.0, 3.0),
    "box": dist.Uniform(-1.0, torch.tensor([1.0, 4.0])),
    "t": dist.StudentT(4.0, 1.0, 2.0),
    "cauchy": dist.Cauchy(1.0, 2.0),
    "laplace": dist.Laplace(0.0, 2.0),
    "pair": dist.MultivariateNormal(torch.zeros(2, 2), torch.tensor([[1, 0.5], [0.5, 1]])),
}


def test_the_density_is_torchs_times_the_jacobian_and_the_gradients_are_autograds():
    prior = Prior(MIXED)
    u = prior.sample(RNG, 3).requires_grad_()
    theta, density = prior.to_theta(u), prior.log_prior(u)
    own = sum(
        MIXED[k].log_prob(v).reshape(3, -1).sum(1) for k, v in prior.names.split(theta).items()
    )
    (stretch,) = torch.autograd.grad(theta.sum(), u)
    assert torch.allclose(density, own + stretch.log().sum(1), atol=1e-5)
    assert torch.allclose(prior.to_free(theta), u)
    values, slopes = prior.prior_score(u)
    assert torch.allclose(values, density)
    assert torch.allclose(slopes, torch.autograd.grad(density.sum(), u)[0])
    assert torch.allclose(prior.with_chain_rule(u)[1](torch.ones_like(u)), stretch)


def test_the_draws_follow_each_part():
    prior = Prior(MIXED)
    drawn = prior.names.split(prior.to_theta(prior.sample(RNG, 4000)).numpy())
    for values, law in [
        (drawn["matrix"][:, 1, 0], stats.norm(3, 2)),
        (drawn["half"][:, 1], stats.halfnorm(0, 3)),
        (drawn["heavy"][:, 1, 0], stats.halfcauchy(0, 2)),
        (drawn["rate"], stats.expon(0, 1 / 3)),
    ]:
        assert stats.kstest(values, law.cdf).pvalue > 1e-3


def test_a_simplex_beside_a_scale_has_its_conjugate_posterior():
    counts, waits = np.array([12, 5, 3]), np.random.default_rng(1).exponential(0.5, 20)
    data = np.column_stack([np.eye(3).repeat(counts, 0), waits])

    def loss(theta, x):
        return -x[:, :3] @ theta["p"].log() + theta["rate"] * x[:, 3] - theta["rate"].log()

    prior = {"p": dist.Dirichlet(torch.ones(3)), "rate": dist.Gamma(2.0, 1.0)}
    fit = gibbsvi.fit(gibbsvi.Problem(loss, prior), data, 1, "mcmc", draws=2000)
    assert fit.why_not_compiled is None
    assert fit.named["p"].mean(0) == pytest.approx((counts + 1) / 23, abs=0.01)
    assert fit.named["rate"].mean() == pytest.approx(22 / (1 + waits.sum()), rel=0.03)
    assert np.array_equal(fit.draws, np.column_stack([fit.named["p"], fit.named["rate"]]))


def _bounded(w, b, x):
    return torch.tanh((x[:, 2] - x[:, :2] @ w - b) ** 2)


def test_a_dict_of_normals_is_fitted_and_certified_as_the_flat_gaussian_is():
    data, parts = RNG.normal(size=(60, 3)), {"w": torch.ones(2), "b": torch.tensor(2.0)}
    by_name = {name: dist.Normal(0.0, sd) for name, sd in parts.items()}
    named = gibbsvi.Problem(lambda t, x: _bounded(t["w"], t["b"], x), by_name, loss_range=1)
    whole = dist.Normal(0.0, torch.tensor([1.0, 1.0, 2.0]))
    flat = gibbsvi.Problem(lambda t, x: _bounded(t[:2], t[2], x), whole, loss_range=1)
    one, other = (gibbsvi.fit(each, data, 0.1, "vi-diagonal") for each in (named, flat))
    assert one.mean == pytest.approx(other.mean, abs=1e-3)
    assert one.certificate().risk == pytest.approx(other.certificate().risk, abs=1e-3)


def test_the_theory_takes_a_named_excess_risk_and_minimiser():
    problem = gibbsvi.Problem(
        lambda t, x: x[:, 0] * 0,
        {"a": dist.Normal(0.0, 1.0), "b": dist.Normal(torch.zeros(1), 1.0)},
        excess_risk=lambda t: t["a"] ** 2 + (t["b"][0] - 1) ** 2,
        theta_star={"b": [1], "a": 0},
    )
    problem = cloudpickle.loads(cloudpickle.dumps(dataclasses.replace(problem, loss_range=1.0)))
    excess, kl = gibbsvi.theory.extended_prior_mass(problem, 1.0)
    assert (excess, kl) == pytest.approx((2.0, 0.5), abs=0.01)


def test_a_named_problem_is_fingerprinted_by_its_code_and_the_order_of_its_names():
    def digest(loss, *names):
        return code_digest(gibbsvi.Problem(loss, dict.fromkeys(names, dist.Normal(0, 1))).loss)

    one, other = (lambda t, x: x[:, 0] * t["a"]), (lambda t, x: x[:, 0] * t["b"])
    assert digest(one, "a", "b") == digest(one, "a", "b")
    assert len({digest(one, "a", "b"), digest(one, "b", "a"), digest(other, "a", "b")}) == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prior": {}}, "one or more strings"),
        ({"prior": {"a": 1.0}}, r"prior\['a'\] must be a torch distribution"),
        ({"prior": {"k": dist.Poisson(1.0)}}, r"prior\['k'\] must be continuous"),
        ({"prior": {"a": MIXED["half"]}, "theta_star": {"b": 1}}, "the prior's names"),
        ({"prior": {"a": MIXED["half"]}, "theta_star": {"a": [1, 2, 3]}}, "prior's shape"),
    ],
)
def test_a_faulty_part_is_named(given, message):
    with pytest.raises(gibbsvi.InputError, match=message):
        gibbsvi.Problem(lambda t, x: x[:, 0], **given)


def test_a_wishart_has_its_conjugate_posterior_and_evidence():
    x, scale = RNG.normal(size=(12, 2)), np.array([[1.0, 0.5], [0.5, 2.0]])
    prior = {"P": dist.Wishart(torch.tensor(4.0), torch.tensor(scale))}

    def loss(theta, x):
        return (((x @ theta["P"]) * x).sum(1) - theta["P"].logdet()) / 2

    fit = gibbsvi.fit(gibbsvi.Problem(loss, prior), x, start={"P": np.eye(2)}, draws=2000)
    after, at = stats.wishart(16, np.linalg.inv(np.linalg.inv(scale) + x.T @ x)), np.eye(2)
    log_z = stats.wishart(4, scale).logpdf(at) - (x**2).sum() / 2 - after.logpdf(at)
    assert fit.named["P"].mean(0) == pytest.approx(after.mean(), abs=0.05)
    assert fit.log_normalizer == pytest.approx(log_z, abs=0.05)


def test_every_correlation_of_an_lkj_prior_has_its_beta_law():
    law = dist.LKJCholesky(4, torch.tensor([1.0, 3.0], dtype=torch.float64))
    prior, rng = Prior({"L": law}), np.random.default_rng(0)
    u = prior.sample(rng, 4000)
    factor = prior.names.split(prior.to_theta(u))["L"]
    for which, shape in enumerate([2, 4]):
        for row, column in torch.tril_indices(4, 4, -1).T:
            values = (factor @ factor.mT)[:, which, row, column]
            assert stats.kstest(values, stats.beta(shape, shape, -1, 2).cdf).pvalue > 1e-3
    free = torch.ones(2, 4, 4).tril(-1).flatten() > 0
    stretch = torch.autograd.functional.jacobian(prior.to_theta, u[0])[free].logdet()
    assert prior.log_prior(u[0]) == pytest.approx(law.log_prob(factor[0]).sum() + stretch)
    assert torch.allclose(prior.to_free(prior.to_theta(u[:9])), u[:9])


def test_a_correlation_matrix_has_the_evidence_of_quadrature():
    def loss(theta, x):
        return x[:, 0] * (theta["L"][2] @ theta["L"][1]) ** 2

    problem = gibbsvi.Problem(loss, {"L": dist.LKJCholesky(3, 2.0)})
    evidence = stats.beta(2.5, 2.5, -1, 2).expect(lambda r: np.exp(-4 * r**2))
    fit = gibbsvi.fit(problem, np.ones(4))
    assert fit.log_normalizer == pytest.approx(np.log(evidence), abs=0.03)
