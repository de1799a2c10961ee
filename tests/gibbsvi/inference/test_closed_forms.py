"""Penalties and Gaussian expectations against quadrature and Monte Carlo."""

import numpy as np
import pytest
import torch
from scipy import integrate, linalg, stats

import gibbsvi
from gibbsvi.inference.numerics import penalties
from gibbsvi.inference.numerics.energy import cubature
from gibbsvi.problems import linear_losses

Q = np.array([0.4, -0.3]), np.array([[0.5, 0.2], [0.2, 0.4]])
PRIOR = np.array([-0.2, 0.1]), np.array([[1.5, -0.3], [-0.3, 0.9]])


def factored(mean, covariance):
    return torch.tensor(mean), torch.tensor(np.linalg.cholesky(covariance))


def penalty_of(function, q, *arguments):
    return float(function(tuple(part[None] for part in factored(*q)), factored(*PRIOR), *arguments))


def test_divergences_equal_their_integrals():
    axis, step = np.linspace(-9, 9, 301, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    log_q, log_prior = (stats.multivariate_normal(*part).logpdf(grid) for part in (Q, PRIOR))

    def moment(order):
        return np.exp(order * log_q + (1 - order) * log_prior).sum() * step**2

    kl = (np.exp(log_q) * (log_q - log_prior)).sum() * step**2
    assert penalty_of(penalties.kl, Q) == pytest.approx(kl)
    assert penalty_of(penalties.chi_squared, Q) == pytest.approx(moment(2) - 1)
    for order in (0.3, 2.0, 2.5):
        wanted = np.log(moment(order)) / (order - 1)
        assert penalty_of(penalties.renyi, Q, order) == pytest.approx(wanted)
    assert penalty_of(penalties.renyi, (Q[0], 2.01 * PRIOR[1]), 2.0) == np.inf


def test_wasserstein_is_the_cost_of_the_optimal_map():
    root = linalg.sqrtm(Q[1])
    inverse = np.linalg.inv(root)
    stretch = inverse @ linalg.sqrtm(root @ PRIOR[1] @ root) @ inverse
    np.testing.assert_allclose(stretch @ Q[1] @ stretch, PRIOR[1])
    moved = stretch - np.eye(2)
    cost = ((Q[0] - PRIOR[0]) ** 2).sum() + np.trace(moved @ Q[1] @ moved)
    assert penalty_of(penalties.wasserstein, Q) == pytest.approx(cost)


@pytest.mark.parametrize(
    ("loss", "plain"),
    [
        (linear_losses.zero_one(), lambda t: float(t <= 0)),
        (linear_losses.clipped_hinge(), lambda t: min(max(1 - t, 0), 2) / 2),
        (linear_losses.welsch(0.7), lambda t: 1 - np.exp(-(t**2) / 0.98)),
        (linear_losses.clipped_absolute(2.0), lambda t: min(abs(t), 2) / 2),
    ],
    ids=["zero-one", "hinge", "welsch", "absolute"],
)
@pytest.mark.parametrize(("mean", "sd"), [(0.0, 1.0), (-0.9, 0.05), (1.7, 3.0)])
def test_a_smoothed_loss_is_its_gaussian_integral(loss, plain, mean, sd):
    wanted, _ = integrate.quad(
        lambda z: plain(mean + sd * z) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi),
        *(-9, 9),
        points=[z for kink in range(-2, 3) if abs(z := (kink - mean) / sd) < 9],
    )
    at, variance = torch.tensor([mean, sd**2], dtype=torch.float64)
    assert float(loss.smoothed(at, variance)) == pytest.approx(wanted, abs=1e-9)
    assert float(loss.at(at.clone())) == pytest.approx(plain(mean))


@pytest.mark.parametrize(
    ("name", "p"),
    [
        ("threshold", 1),
        ("welsch", 2),
        ("welsch-regression", 3),
        ("welsch-regression", 30),
        ("clipped-regression", 3),
        ("linear-classifier", 3),
        ("linear-classifier", 30),
        ("gaussian-location", 2),
        ("gaussian-regression", 3),
    ],
)
def test_built_in_risks_are_means_of_the_plain_loss(name, p):
    problem, rng = gibbsvi.builtin(name, **({"p": p} if p > 1 else {})), np.random.default_rng(0)
    data = problem.simulate(rng, 40)
    target = problem.target(data[None], 1.0, problem.continuous)
    mean = torch.tensor(rng.normal(size=(1, p))) / p**0.5
    chol = (torch.tensor(rng.normal(size=(1, p, p))).tril(-1) / p + 0.4 * torch.eye(p)) / p**0.5
    u = mean + torch.tensor(rng.normal(size=(20_000, p))) @ chol[0].T
    losses = torch.vmap(problem.loss, (0, None))(problem.free_prior.to_theta(u), torch.tensor(data))
    risks = losses.mean(1)
    torch.testing.assert_close(target.risk(u[None])[0], risks)
    error = float(risks.std()) / len(u) ** 0.5
    assert float(target.gaussian_risk(mean, chol)) == pytest.approx(
        float(risks.mean()), abs=4 * error
    )


def test_cubature_is_exact_for_cubics():
    nodes = cubature(np.random.default_rng(0), 16, 3).numpy()
    np.testing.assert_allclose(nodes.mean(0), 0, atol=1e-14)
    np.testing.assert_allclose(nodes.T @ nodes / 16, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(np.einsum("ma,mb,mc->abc", nodes, nodes, nodes), 0, atol=1e-12)
