"""The closed forms of gradient algorithms, against running them."""

import numpy as np
import pytest

import gibbsvi
from gibbsvi.problems.budgets import excess_after

N, LAM, ETA = 20, 0.5, 0.3


@pytest.mark.parametrize("method", ["langevin", "vi-natural"])
@pytest.mark.parametrize(("steps", "rows"), [(2, N), (2, 1), (25, 3)])
def test_the_last_iterates_excess_risk(method, steps, rows):
    rng, count, beta = np.random.default_rng(0), 40_000, LAM * N
    data, theta = 1 + rng.standard_normal((count, N)), rng.standard_normal(count)
    precision, pull, h = 1.0, 0.0, ETA / (1 + beta)
    for _ in range(steps):
        picked = rng.integers(N, size=(count, rows))
        mean = (data if rows == N else np.take_along_axis(data, picked, 1)).mean(1)
        theta += h * (beta * (mean - theta) - theta) + rng.normal(0, (2 * h) ** 0.5, count)
        precision += ETA * (1 + beta - precision)
        pull += ETA * (beta * mean - pull)
    squares = (
        (theta - 1) ** 2 if method == "langevin" else (pull / precision - 1) ** 2 + 1 / precision
    )
    expected = excess_after(method, N, LAM, steps, ETA, rows)
    assert squares.mean() / 2 == pytest.approx(expected, abs=2 * squares.std() / count**0.5)


def test_a_large_budget_gives_the_posterior():
    problem = gibbsvi.builtin("gradient-budget", steps=1, step=1, batch=1)
    risks = [problem.excess(method, 10**4, 0.01, None) for method in problem.methods]
    assert risks == pytest.approx([((1 + 1) / 101**2 + 1 / 101) / 2] * 3, rel=1e-3)


@pytest.mark.filterwarnings("ignore:langevin has not converged")
def test_langevin_tends_to_the_stated_covariance():
    problem = gibbsvi.builtin("gaussian-regression", correlation=0.6)
    data = problem.simulate(np.random.default_rng(0), 100)
    precision = data[:, :2].T @ data[:, :2] + np.eye(2)
    h = 1 / np.linalg.eigvalsh(precision)[-1]
    fit = gibbsvi.fit(problem, data, 1, "langevin", steps=3000, step_size=h, start=[0, 0])
    limit = precision - h * precision @ precision / 2
    assert np.linalg.eigvals(fit.covariance @ limit) == pytest.approx(1, abs=0.1)
