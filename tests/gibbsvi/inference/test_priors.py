"""Priors in free coordinates: the true support, the density and the draws, against SciPy."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch import distributions as dist
from torch.distributions import AffineTransform as Affine
from torch.distributions import TransformedDistribution as Transformed

import gibbsvi
from gibbsvi.core.prior import Prior


class Blend:
    """An equal mixture of SciPy's distributions."""

    def __init__(self, *parts):
        self.parts = parts

    def cdf(self, x):
        return np.mean([part.cdf(x) for part in self.parts], 0)


class Mapped:
    """The law of a monotone function of one of SciPy's distributions, given the inverse."""

    def __init__(self, base, inverse, rising=True):
        self.cdf = lambda x: (base.cdf if rising else base.sf)(inverse(x))


def mixture(parts):
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts)


def pair(*values):
    return torch.tensor(values, dtype=torch.float64)


class HalfT(dist.Distribution):
    """As a user would write it."""

    arg_constraints = {}
    support = dist.constraints.positive
    doubling = math.log(2)

    def sample(self, sample_shape=()):
        return dist.StudentT(4.0).sample(sample_shape).abs()

    def log_prob(self, value):
        return dist.StudentT(4.0).log_prob(value) + self.doubling


class LogUniform(Transformed):
    def __init__(self, low, high):
        super().__init__(dist.Uniform(math.log(low), math.log(high)), dist.ExpTransform())


class PositiveNormal(dist.Normal):
    support = dist.constraints.positive

    def sample(self, sample_shape=()):
        return super().sample(sample_shape).abs()

    def log_prob(self, value):
        return super().log_prob(value) + math.log(2)


LAWS = {
    "shifted": (Transformed(dist.Gamma(2.0, 1.0), Affine(3.0, 0.5)), stats.gamma(2, 3, 0.5)),
    "negated": (Transformed(dist.Exponential(1.0), Affine(2.0, -1.0)), stats.weibull_max(1, 2)),
    "stretched": (Transformed(dist.Beta(2.0, 3.0), Affine(-4.0, 6.0)), stats.beta(2, 3, -4, 6)),
    "moved t": (Transformed(dist.StudentT(3.0), Affine(1.0, 2.0)), stats.t(3, 1, 2)),
    "log-uniform": (LogUniform(0.01, 10), stats.loguniform(0.01, 10)),
    "root": (Transformed(dist.Uniform(0.0, 1.0), dist.PowerTransform(0.5)), stats.beta(2, 1)),
    "folded": (Transformed(dist.Normal(1.0, 1.0), dist.AbsTransform()), stats.foldnorm(1)),
    "logistic": (
        Transformed(dist.Uniform(0.0, 1.0), dist.SigmoidTransform().inv),
        stats.logistic(),
    ),
    "nested": (
        Transformed(Transformed(dist.HalfNormal(1.0), Affine(1.0, 1.0)), dist.ExpTransform()),
        Mapped(stats.halfnorm(1), np.log),
    ),
    "gumbel": (dist.Gumbel(1.0, 2.0), stats.gumbel_r(1, 2)),
    "von mises": (dist.VonMises(0.0, 0.7), stats.vonmises(0.7)),
    "chi2": (dist.Chi2(3.0), stats.chi2(3)),
    "inverse gamma": (dist.InverseGamma(2.0, 3.0), stats.invgamma(2, scale=3)),
    "weibull": (dist.Weibull(2.0, 0.3), stats.weibull_min(0.3, scale=2)),
    "f": (dist.FisherSnedecor(3.0, 7.0), stats.f(3, 7)),
    "pareto": (dist.Pareto(2.0, 3.0), stats.pareto(3, scale=2)),
    "heavy pareto": (dist.Pareto(2.0, 0.05), stats.pareto(0.05, scale=2)),
    "kumaraswamy": (dist.Kumaraswamy(0.1, 2.0), Mapped(stats.beta(1, 2), lambda x: x**0.1)),
    "log-normal": (dist.LogNormal(1.0, 2.0), stats.lognorm(2, scale=math.e)),
    "half-cauchy": (dist.HalfCauchy(2.0), stats.halfcauchy(scale=2)),
    "two boxes": (
        mixture(dist.Uniform(pair(0, 2), pair(1, 5))),
        Blend(stats.uniform(0, 1), stats.uniform(2, 3)),
    ),
    "two gammas": (
        mixture(dist.Gamma(pair(0.1, 9), 1.0)),
        Blend(stats.gamma(0.1), stats.gamma(9)),
    ),
    "two shifts": (
        mixture(Transformed(dist.Exponential(pair(1, 1)), Affine(pair(-1, 2), 1.0))),
        Blend(stats.expon(-1), stats.expon(2)),
    ),
    "own class": (HalfT(), Mapped(stats.f(1, 4), np.square)),
    "own subclass": (PositiveNormal(0.0, 2.0), stats.halfnorm(scale=2)),
}
if hasattr(dist, "GeneralizedPareto"):
    LAWS["generalised pareto"] = (dist.GeneralizedPareto(1.0, 2.0, 0.3), stats.genpareto(0.3, 1, 2))


@pytest.mark.parametrize("name", LAWS)
def test_draws_and_density_are_those_of_the_law(name):
    prior, law = LAWS[name]
    free = Prior(prior)
    theta = free.to_theta(free.sample(np.random.default_rng(1), 4000))[:, 0].numpy()
    assert stats.kstest(theta, law.cdf).pvalue > 1e-4

    u = free.centre + free.scale * torch.linspace(-12, 12, 48_001).double().sinh()[:, None]
    density = free.log_prior(u).exp().nan_to_num().numpy()
    for point in np.quantile(theta, [0.1, 0.5, 0.9]):
        below = free.to_theta(u)[:, 0].numpy() <= point
        mass = integrate.trapezoid(density * below, u[:, 0].numpy())
        assert mass == pytest.approx(law.cdf(point), abs=2e-3)
    assert integrate.trapezoid(density, u[:, 0].numpy()) == pytest.approx(1, abs=2e-3)


def test_a_prior_on_vectors_keeps_each_coordinate_on_its_own_support():
    parts = dist.transforms.CatTransform([dist.ExpTransform(), Affine(5.0, 1.0)], dim=-1)
    box = dist.Independent(dist.Uniform(torch.zeros(2), torch.ones(2)), 1)
    free = pickle.loads(pickle.dumps(Prior(Transformed(box, parts))))
    ends = free.to_theta(pair(-40, 40)[:, None].expand(2, 2))
    np.testing.assert_allclose(ends, [[1, 5], [math.e, 6]])


@pytest.mark.parametrize("method", ["exact", "smc", "mcmc"])
def test_data_beyond_a_shifted_support_leave_the_posterior_at_its_edge(method):
    """An exponential prior above 2 and a normal mean: a normal posterior, cut off at 2."""
    x = np.random.default_rng(0).normal(1.0, 1.0, 30)
    prior = Transformed(dist.Exponential(3.0), Affine(2.0, 1.0))
    fit = gibbsvi.fit(gibbsvi.Problem(lambda t, x: (x[:, 0] - t) ** 2 / 2, prior), x, 1, method)
    centre, sd = x.mean() - 3 / 30, 30**-0.5
    exact = stats.truncnorm((2 - centre) / sd, np.inf, centre, sd)
    assert fit.converged
    assert fit.draws.min() > 2
    assert fit.mean[0] == pytest.approx(exact.mean(), abs=0.1 * exact.std())


@pytest.mark.parametrize("method", ["exact", "smc"])
@pytest.mark.parametrize("events", [0, 3])
def test_log_z_under_a_gamma_whose_draws_underflow(method, events):
    counts, a, b = np.eye(12)[0] * events, 0.002, 0.5
    problem = gibbsvi.Problem(lambda t, x: t - x[:, 0] * t.log(), dist.Gamma(pair(a), b))
    fit = gibbsvi.fit(problem, counts, 1, method)
    exact = a * math.log(b) - math.lgamma(a) + math.lgamma(a + events)
    assert fit.converged
    assert fit.log_normalizer == pytest.approx(exact - (a + events) * math.log(b + 12), abs=0.05)


@pytest.mark.parametrize("method", ["exact", "smc"])
def test_log_z_under_a_beta_whose_draws_round_to_one(method):
    def loss(t, x):
        return -x[:, 0] * t.log() - (1 - x[:, 0]) * (-t).log1p()

    fit = gibbsvi.fit(gibbsvi.Problem(loss, dist.Beta(pair(0.01), 0.01)), np.ones(9), 1, method)
    assert fit.converged
    exact = special.betaln(9.01, 0.01) - special.betaln(0.01, 0.01)
    assert fit.log_normalizer == pytest.approx(exact, abs=0.05)


def test_a_transform_that_no_prior_draw_shows_is_still_applied():
    """cdist keeps the loss from the compiler. The data pull u to where |u| is not u."""
    prior = Transformed(dist.Normal(pair(4.0), 1.0), dist.AbsTransform())
    loss = lambda t, x: torch.cdist(x, t[None])[:, 0] ** 2 / 2  # noqa: E731
    fit = gibbsvi.fit(gibbsvi.Problem(loss, prior), np.full(100, -3.0), 1, "smc", draws=800)
    assert fit.mean[0] == pytest.approx(1 / 296, rel=0.2)


def test_a_sparse_dirichlet_is_conjugate():
    shapes, counts = np.full(3, 0.01), np.array([7, 2, 0])
    problem = gibbsvi.Problem(lambda t, x: -x @ t.log(), dist.Dirichlet(torch.tensor(shapes)))
    fit = gibbsvi.fit(problem, np.eye(3).repeat(counts, 0), 1, "smc")

    def log_beta(a):
        return special.gammaln(a).sum() - special.gammaln(a.sum())

    assert fit.converged
    np.testing.assert_allclose(fit.mean, (shapes + counts) / 9.03, atol=0.015)
    assert fit.log_normalizer == pytest.approx(
        log_beta(shapes + counts) - log_beta(shapes), abs=0.1
    )


def test_a_loss_that_still_changes_where_theta_cannot_is_flagged():
    """The posterior is Beta(1, 0.02): half of it lies nearer to 1 than any float."""
    problem = gibbsvi.Problem(lambda t, x: -x[:, 0] * (-t).log1p(), dist.Beta(1.0, 0.01))
    with pytest.warns(UserWarning, match="nearer to the boundary"):
        assert not gibbsvi.fit(problem, np.ones(1), 0.01, "smc").converged


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"doubling": 0.0}, "sums to about 0.5"),
        ({"support": dist.constraints.real}, "no wider than"),
        ({"support": dist.constraints.unit_interval}, "outside the support"),
        ({"sample": dist.Distribution.sample}, "`sample`"),
    ],
)
def test_an_own_prior_that_contradicts_itself_is_refused(changes, message):
    with pytest.raises(gibbsvi.InputError, match=message):
        Prior(type("Slip", (HalfT,), changes)())


def test_a_prior_is_as_it_was_when_the_problem_was_made():
    mean = torch.zeros(1, dtype=torch.float64)
    problem = gibbsvi.Problem(lambda t, x: 0 * x[:, 0] * t, dist.Laplace(mean, 1.0))
    mean += 5
    assert gibbsvi.fit(problem, np.ones(3), 1, "exact").mean[0] == pytest.approx(0, abs=0.05)
