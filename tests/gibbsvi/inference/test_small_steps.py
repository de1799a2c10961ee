"""vi-stochastic and langevin against conjugate Gaussians, where their errors are known too."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import distributions as dist

import gibbsvi
from gibbsvi.cli import app
from gibbsvi.core.clock import Clock
from gibbsvi.inference.catalogue import METHODS
from gibbsvi.inference.numerics.energy import ELBO_ERROR
from gibbsvi.runs import run_cli

pytestmark = pytest.mark.filterwarnings("ignore:.*has not converged")
BOTH = ("vi-stochastic", "langevin")


def squares(theta, x):
    return (x[:, -1] - x[:, :-1] @ theta) ** 2 / 2


def location(theta, x):
    return (x[:, 0] - theta[0]) ** 2 / 2


LOCATION = gibbsvi.Problem(location, dist.Normal(0.0, 1.0))


def regression(n, scales, lam, prior_sd):
    """A problem with correlated features, its data, and the posterior's mean and precision."""
    rng, p = np.random.default_rng(0), len(scales)
    x = (rng.normal(size=(n, p)) + 2) * scales
    y = x @ (1 / np.array(scales)) + rng.normal(size=n)
    precision = lam * x.T @ x + np.eye(p) / prior_sd**2
    problem = gibbsvi.Problem(squares, dist.Normal(torch.zeros(p), prior_sd))
    return problem, np.c_[x, y], np.linalg.solve(precision, lam * x.T @ y), precision


def fit_all(problem, data, method, lam=1.0, changes=None, **options):
    """One batch of data sets, as a study fits them."""
    target = replace(problem.target(np.array(data, float), lam, True), **(changes or {}))
    return METHODS[method].choose(options, 400).fit(target, problem.closed_forms, 0)


@pytest.mark.parametrize(("n", "lam", "prior_sd"), [(300, 1e-3, 0.5), (20_000, 1e4, 1024.0)])
def test_stochastic_vi_finds_the_mean_field_optimum_at_any_scale(n, lam, prior_sd):
    problem, data, mean, precision = regression(n, [1e-2, 1, 1e3], lam, prior_sd)
    fit = gibbsvi.fit(problem, data, lam, "vi-stochastic", steps=300, draws=100)
    assert fit.converged
    assert (fit.mean - mean) @ precision @ (fit.mean - mean) < 0.05**2
    np.testing.assert_allclose(np.diag(fit.covariance) * np.diag(precision), 1, atol=0.05)
    energy = lam * squares(mean, data).sum() + mean @ mean / (2 * prior_sd**2)
    energy += np.log(np.diag(precision) * prior_sd**2).sum() / 2
    assert fit.elbo == pytest.approx(-energy, abs=0.01 + 4 * fit.diagnostics["elbo_error"])


def test_stochastic_vi_fits_a_named_positive_parameter_in_its_logarithm():
    """For a Gamma(a, b) posterior, the best normal on log(theta) has variance 1 / a."""
    counts = np.random.default_rng(0).poisson(0.1, 40)
    problem = gibbsvi.Problem(
        lambda t, x: t["rate"] - x[:, 0] * t["rate"].log(), {"rate": dist.Gamma(2.0, 1.0)}
    )
    fit = gibbsvi.fit(problem, counts, 1, "vi-stochastic", steps=400, batch_size=10)
    shape = 2 + counts.sum()
    assert fit.converged
    assert np.log(fit.draws).var() == pytest.approx(1 / shape, rel=0.1)
    assert fit.mean[0] == pytest.approx(shape / 41, rel=0.03)


def test_stochastic_vi_travels_far_in_many_dimensions_where_no_mode_is_sought():
    centres = torch.linspace(-40, 40, 130).double()
    problem = gibbsvi.Problem(
        lambda t, x: x[:, 0] * (t - centres).square().sum() / 2,
        dist.Normal(torch.zeros(130), 1.0),
        continuous=True,
    )
    short, long = (fit_all(problem, [[[99]]], "vi-stochastic", steps=k) for k in (40, 1000))
    assert short.diagnostics["unsettled"].all()
    assert not short.converged.any()
    assert long.converged.all()
    np.testing.assert_allclose(long.diagonal[0][0], 0.99 * centres, atol=0.01)
    np.testing.assert_allclose(long.diagonal[1][0], 0.1, rtol=0.05)


def test_a_learning_rate_too_small_to_move_is_not_taken_for_convergence():
    """The start is the mode's Gaussian, which this skewed posterior's optimum is not."""
    problem = gibbsvi.Problem(lambda t, x: t[0].exp() - x[:, 0] * t[0], dist.Normal(0.0, 3.0))
    fit = gibbsvi.fit(problem, [0.4], 1, "vi-stochastic", steps=200, step_size=1e-9)
    assert fit.diagnostics["drift"] < 1e-3
    assert fit.diagnostics["unsettled"]
    assert not fit.converged


def test_langevin_by_default_is_near_the_posterior_at_any_scale():
    problem, data, mean, precision = regression(20_000, [1e-2, 1, 1e3], 1e4, 1024.0)
    fit = gibbsvi.fit(problem, data, 1e4, "langevin", steps=3000, batch_size=64)
    z = (fit.draws - mean) @ np.linalg.cholesky(precision)
    error = 4 / math.sqrt(fit.diagnostics["ess"])
    assert fit.converged
    np.testing.assert_allclose(z.mean(0), 0, atol=error)
    np.testing.assert_allclose(np.cov(z.T), np.eye(3), atol=0.1 + error)


@pytest.mark.parametrize(("step", "batch"), [(0.1, 99), (1.0, 99), (0.1, 5)])
def test_langevin_has_its_known_bias_and_reports_it(step, batch):
    """With precision a and gradient noise V, the variance is (2 + h V) / (a (2 - h a))."""
    rows, a = np.random.default_rng(0).normal(size=(99, 1)), 100
    h, noise = step / a, 99**2 * rows.var() / batch * (batch < 99)
    ratio = (2 + h * noise) / (2 - h * a)
    fits = fit_all(LOCATION, [rows] * 24, "langevin", steps=500, step_size=h, batch_size=batch)
    assert a * float((fits.draws - rows.sum() / a).square().mean()) == pytest.approx(ratio, rel=0.1)
    assert fits.diagnostics["inflation"].mean() == pytest.approx(ratio - 1, rel=0.1)
    assert fits.diagnostics.get("inflated", np.zeros(1)).all() == (ratio > 1.1)
    assert ratio < 1.1 or not fits.converged.any()


def test_langevin_sees_inflation_along_an_axis_that_no_coordinate_shows():
    problem = gibbsvi.Problem(
        lambda t, x: (t.sum() - x[:, 0]) ** 2, dist.Normal(torch.zeros(20), 1)
    )
    fits = fit_all(problem, [[[0]]] * 4, "langevin", steps=400, step_size=0.5 / 41)
    assert fits.diagnostics["inflation"].mean() == pytest.approx(1 / 3, rel=0.15)


def test_langevin_sees_inflation_along_an_axis_that_turns():
    """On a thin shell the stiff axis is the radius, whose variance is too large by a third."""
    shell = gibbsvi.Problem(
        lambda t, x: 200 * (t.norm() - x[:, 0]) ** 2, dist.Normal(torch.zeros(150), 1)
    )
    with pytest.warns(UserWarning, match="has not converged"):
        fit = gibbsvi.fit(
            shell, [3], 1, "langevin", start=np.full(150, 0.25), steps=1500, step_size=0.5 / 400
        )
    assert 400 * np.linalg.norm(fit.draws, axis=1).var() > 1.2
    assert 0.1 < fit.diagnostics["inflation"] < 0.4
    assert fit.diagnostics["inflated"]


@pytest.mark.parametrize(("step_size", "flag"), [(1e-7, "unsettled"), (50.0, "inflated")])
def test_langevin_that_crawls_or_diverges_is_flagged(step_size, flag):
    with pytest.warns(UserWarning, match="has not converged"):
        fit = gibbsvi.fit(LOCATION, np.ones(9), 1, "langevin", steps=200, step_size=step_size)
    assert fit.diagnostics[flag]
    assert not fit.converged


def test_langevin_is_flagged_when_its_chains_agree_but_miss_a_mode():
    wells = gibbsvi.Problem(lambda t, x: 3 * (t[0].abs() - x[:, 0]) ** 2, dist.Normal(0.0, 8.0))
    changes = {"start": torch.tensor([[4.0]]).double()}
    fits = fit_all(wells, [[[4]]], "langevin", changes=changes, steps=2000, step_size=0.025)
    assert (fits.draws > 0).all()
    assert "unsettled" not in fits.diagnostics
    assert fits.diagnostics["missed_mass"][0] > 0.2
    assert not fits.converged[0]


def test_only_the_gaussian_is_certified():
    problem = gibbsvi.builtin("welsch")
    data = problem.simulate(np.random.default_rng(0), 400)
    own, fixed = (gibbsvi.fit(problem, data, 1, m) for m in ("vi-stochastic", "vi-diagonal"))
    assert own.certificate().risk == pytest.approx(fixed.certificate().risk, abs=0.002)
    with pytest.raises(gibbsvi.InputError, match="no bound here covers its draws"):
        gibbsvi.fit(problem, data, 1, "langevin", steps=20).certificate()


@pytest.mark.parametrize("method", BOTH)
def test_a_whole_sample_risk_takes_all_rows_and_refuses_a_minibatch(method):
    problem = gibbsvi.Problem(risk=lambda t, x: (t[0] - x.median()) ** 2 / 2, prior=LOCATION.prior)
    data = np.random.default_rng(0).exponential(size=399)
    fit = gibbsvi.fit(problem, data, 1, method, steps=300)
    assert fit.mean[0] == pytest.approx(np.median(data), abs=0.03)
    with pytest.raises(gibbsvi.InputError, match="a minibatch would estimate another risk"):
        gibbsvi.fit(problem, data, 1, method, batch_size=32)


@pytest.mark.parametrize("method", BOTH)
def test_bad_options_and_a_loss_that_jumps_are_refused(method):
    for name, value in [("steps", 0), ("steps", 2.5), ("step_size", 0), ("batch_size", "all")]:
        with pytest.raises(gibbsvi.InputError, match=name):
            gibbsvi.fit(LOCATION, [1.0], 1, method, **{name: value})
    with pytest.raises(gibbsvi.InputError, match="needs gradients"):
        gibbsvi.fit(gibbsvi.builtin("threshold"), [[0.1, 1]], 1, method)


class Ticking(Clock):
    """Its time is up once it has been asked so often."""

    def __init__(self, asks):
        super().__init__()
        self.asks = asks

    def is_up(self):
        self.asks -= 1
        self.ran_out = self.asks < 0
        return self.ran_out


@pytest.mark.parametrize("method", [*BOTH, "vi-full", "gvi-renyi", "dvi-renyi"])
def test_a_fit_that_is_out_of_time_returns_what_it_has(method):
    options = {"steps": 10**9} if method in BOTH else {}
    fits = fit_all(LOCATION, [[[3]]], method, changes={"clock": Ticking(0)}, **options)
    assert fits.diagnostics["out_of_time"].all()
    assert not fits.converged.any()
    assert fits.draws.shape == (1, 4, 100, 1)
    assert fits.draws.isfinite().all()


def test_langevin_that_is_cut_short_spreads_the_draws_that_it_has():
    fits = fit_all(LOCATION, [[[3]]], "langevin", changes={"clock": Ticking(400)}, steps=500)
    assert fits.diagnostics["out_of_time"].all()
    assert fits.diagnostics["steps"] < 400
    assert 50 < len(fits.draws[0, 0].unique()) < 100
    assert float(fits.draws.mean()) == pytest.approx(1.5, abs=0.4)


@pytest.mark.parametrize("method", ["vi-stochastic", "vi-diagonal", "gvi-renyi"])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_start_chooses_between_equal_optima(method, side):
    wells = gibbsvi.Problem(lambda t, x: 3 * (t[0].abs() - x[:, 0]) ** 2, dist.Normal(0.0, 8.0))
    options = {"steps": 100} if method in BOTH else {}
    changes = {"start": torch.tensor([[3.0 * side]]).double()}
    fits = fit_all(wells, [[[4]]], method, changes=changes, **options)
    assert float(fits.gaussian[0]) == pytest.approx(4 * side, abs=0.1)


class Spending(Clock):
    """Each question whether its time is up costs one of its seconds."""

    left = 0.0

    def __init__(self, seconds):
        super().__init__()
        self.left = seconds

    def is_up(self):
        self.left -= 1
        self.ran_out = self.left < 0
        return self.ran_out


@pytest.mark.parametrize("method", BOTH)
def test_too_many_steps_for_the_time_become_a_whole_shorter_run(method):
    """Cut off in its first stage, VI would be several sds off, and langevin have one draw."""
    problem = gibbsvi.Problem(
        lambda t, x: 50 * (t - x[:, :1]).square().sum(1), dist.Normal(torch.zeros(130), 1.0)
    )
    fits = fit_all(problem, [[[1]]], method, changes={"clock": Spending(800)}, steps=10**9)
    assert fits.diagnostics["out_of_time"].all()
    assert not fits.converged.any()
    assert 700 < fits.diagnostics["steps"][0] <= 800
    draws = fits.draws.flatten(0, 2)
    assert float((draws.mean(0) - 100 / 101).square().mean().sqrt()) < 0.03
    assert float(draws.std(0).mean()) == pytest.approx(0.1, rel=0.1)


def test_ample_time_changes_nothing():
    free, timed = (
        gibbsvi.fit(LOCATION, [3.0], 1, "langevin", steps=100, seconds=s) for s in (None, 1e5)
    )
    np.testing.assert_array_equal(free.draws, timed.draws)


def far_well(theta, x):
    """In 12 dimensions, the well at -3 has e^13 times the mass of the one at 0.5."""
    near, far = (2 * (theta - centre).square().sum() for centre in (0.5, -3.0))
    return torch.minimum(near + 15, far) + 0 * x[:, 0]


@pytest.mark.parametrize("method", BOTH)
def test_a_heavier_mode_beyond_the_nearest_is_found(method):
    problem = gibbsvi.Problem(far_well, dist.Normal(torch.zeros(12), 5.0))
    fit = gibbsvi.fit(problem, [0.0], 1, method, steps=300)
    assert fit.mean.mean() == pytest.approx(-3 * 4 / 4.04, abs=0.1)


def test_langevin_started_in_a_light_mode_of_many_dimensions_is_flagged():
    problem = gibbsvi.Problem(far_well, dist.Normal(torch.zeros(12), 5.0))
    fit = gibbsvi.fit(problem, [0.0], 1, "langevin", start=[0.5] * 12)
    assert "unsettled" not in fit.diagnostics
    assert fit.diagnostics["missed_mass"] > 0.5
    assert not fit.converged


def test_a_study_file_gives_both_their_options(tmp_path, monkeypatch):
    """The posterior is Gaussian here, so the scaled variance about its known mean is 1."""
    monkeypatch.setattr("gibbsvi.study.report._add_study", lambda *_: None)  # figures are slow
    (tmp_path / "mine.py").write_text(
        "import gibbsvi, torch\n"
        "problem = gibbsvi.Problem(\n"
        "    lambda t, x: (x[:, 0] - t['m']) ** 2 / 2,\n"
        "    {'m': torch.distributions.Normal(0.0, 1.0)},\n"
        "    simulate=lambda rng, n: rng.normal(1, 1, n))\n"
        "def variance(draws, data, problem):\n"
        "    return ((draws - data.sum() / (len(data) + 1)) ** 2).mean() * (len(data) + 1)\n"
    )
    (tmp_path / "study.toml").write_text(
        'problem = "mine.py:problem"\nn = [50, 400]\nlam = 1\nreplicates = 8\n'
        'methods = ["vi-stochastic", "langevin"]\nmetrics = ["mine.py:variance"]\n'
        "[method_options.vi-stochastic]\nsteps = 100\nbatch_size = 20\n"
        "[method_options.langevin]\nsteps = 700\nbatch_size = 20\n"
    )
    out = str(tmp_path / "out")
    assert run_cli(app, ["study", str(tmp_path / "study.toml"), "--out", out, "--jobs", "1"]) == 0
    study = gibbsvi.load_study(out)
    assert study.summary["mean"].tolist() == pytest.approx([1] * 4, abs=0.2)
    converged = study.replicates.groupby("method")["converged"].mean()
    assert converged["vi-stochastic"] == 1
    assert converged["langevin"] < 0.5  # 700 steps are too few for an ESS of 200


def test_a_feature_too_rare_for_the_searchs_sample_gets_its_own_width():
    x = np.c_[np.ones(200_000), np.arange(200_000) < 10]
    y = x @ [1, 2] + np.random.default_rng(0).normal(size=len(x))
    problem = gibbsvi.Problem(squares, dist.Normal(torch.zeros(2), 10.0))
    fit = gibbsvi.fit(problem, np.c_[x, y], 1, "vi-stochastic", steps=100, batch_size=20_000)
    np.testing.assert_allclose(fit.sd, np.diag(x.T @ x + 0.01) ** -0.5, rtol=0.15)


def test_a_noisy_elbo_is_estimated_at_length_before_it_fails_a_fit():
    problem, data, *_ = regression(2000, [1, 1, 1], 1, 10.0)
    fit = gibbsvi.fit(problem, data, 1, "vi-stochastic", steps=300, batch_size=4)
    assert fit.diagnostics["elbo_error"] <= 0.1
    assert fit.converged


def test_a_study_counts_the_noise_of_a_stochastic_elbo():
    """Data sets differ only in order, so the replicates differ by the method's own noise alone."""
    rows = np.random.default_rng(0).normal(size=(200, 1))
    problem = gibbsvi.Problem(
        lambda t, x: (x[:, 0] - t[0]).abs(),
        torch.distributions.Normal(0.0, 1.0),
        simulate=lambda rng, n: np.resize(rng.permutation(rows), (n, 1)),
        excess_risk=lambda t: t[0] ** 2,
        theta_star=0,
    )
    options = {"vi-stochastic": {"steps": 200, "batch_size": 20}}
    study = gibbsvi.rate_study(
        *(problem, 200, 1, "vi-stochastic", 25),
        metrics="objective",
        method_options=options,
        execution=gibbsvi.Execution(jobs=1),
    )
    row = study.summary.iloc[0]
    assert row["failed"] == 0  # so each ELBO's error is within its limit
    assert row["se"] <= row["numerical_se"] <= ELBO_ERROR / 200 / 25**0.5
