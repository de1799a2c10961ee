"""The linear model with p = gamma n: its limit's check values, and its risk against real fits."""

import math

import numpy as np
import pytest

import gibbsvi
from gibbsvi.theory import proportional_limit

METHODS = ("exact", "vi-diagonal")


@pytest.mark.parametrize(
    ("lam", "gamma", "expected"),
    [
        (1, 0.5, (0.7016, 0.5730)),
        (1, 1, (1.5616, 1.1808)),
        (1, 2, (2.5616, 1.9474)),
        (100, 0.5, (0.5001, 0.4976)),
        (100, 1, (4.9022, 4.8097)),
        (100, 2, (2.4952, 1.5002)),
    ],
)
def test_the_limit_has_its_check_values_and_simulation_agrees(lam, gamma, expected):
    problem = gibbsvi.builtin("proportional", gamma=gamma, signal=2)
    for method, value in zip(METHODS, expected, strict=True):
        assert proportional_limit(gamma, lam, 2, method) == pytest.approx(value, abs=5e-5)
        risks = [problem.excess(method, 150, lam, np.random.default_rng(s)) for s in range(25)]
        assert abs(np.mean(risks) - value) < 4 * np.std(risks) / 5


@pytest.mark.parametrize("p", [6, 20])
@pytest.mark.parametrize("method", METHODS)
def test_the_risk_on_one_data_set_is_that_of_a_fit(p, method):
    n, rng = 10, np.random.default_rng(0)
    plain = gibbsvi.builtin("gaussian-regression", p=p, signal=2, prior_sd=2 / math.sqrt(p))
    x, star = rng.standard_normal((n, p)), plain.theta_star.numpy()
    fit = gibbsvi.fit(plain, np.c_[x, x @ star + rng.standard_normal(n)], 3, method)
    expected = (np.square(fit.mean - star).sum() + np.square(fit.sd).sum()) / 2
    solved = gibbsvi.builtin("proportional", gamma=p / n)
    assert solved.excess(method, n, 3, np.random.default_rng(0)) == pytest.approx(expected, 1e-3)


def test_what_has_no_limit_is_refused():
    with pytest.raises(gibbsvi.InputError, match="must be positive"):
        gibbsvi.builtin("proportional", signal=0)
    with pytest.raises(gibbsvi.InputError, match="method"):
        proportional_limit(1, 1, method="mcmc")
    with pytest.raises(gibbsvi.InputError, match="gamma"):
        proportional_limit(0, 1)
