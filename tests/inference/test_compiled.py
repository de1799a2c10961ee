"""Compiled losses against torch, and the losses that must be left to torch."""

import math

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as dist

import gibbsvi
from gibbsvi.batching import Blocks
from gibbsvi.compiled.blocks import CompiledBlocks
from gibbsvi.compiled.kernels import Kernel
from gibbsvi.compiled.terms import Term
from gibbsvi.target import make_target

NORMAL = dist.Normal(torch.zeros(3), 1.0)
WEIGHTS = torch.tensor([0.5, -2.0, 1.0], dtype=torch.float64)


def residual(theta, x):
    return x[:, 3] - x[:, :3] @ theta


def in_place(theta, x):
    shifted = x[:, :3] - theta
    shifted[:, 1].mul_(3)
    shifted[:, 2] = 1.5 * theta[0]
    return shifted.square().mean(1)


SMOOTH = {
    "welsch": lambda t, x: 1 - torch.exp(-(residual(t, x) ** 2) / 2),
    "expm1": lambda t, x: -torch.expm1(-residual(t, x).square()),
    "logistic": lambda t, x: F.softplus(-residual(t, x)) + torch.sigmoid(residual(t, x)),
    "hinge": lambda t, x: (1 - residual(t, x)).clamp(0, 2) + F.relu(t[0] * x[:, 0]),
    "extremes": lambda t, x: torch.maximum(t[0], x[:, 0]) - torch.minimum(t[1] * x[:, 1], t[2]),
    "huber": lambda t, x: torch.where((r := residual(t, x).abs()) < 1, r * r / 2, r - 0.5),
    "powers": lambda t, x: (
        (1 + residual(t, x) ** 4) ** 0.3 + (2 + x[:, 0] ** 2).rsqrt() * t[0] ** 3
    ),
    "library": lambda t, x: (t[0] * x[:, 0]).tanh().sin() + t[1].cos() * (t[2] + x[:, 1]).erf(),
    "log": lambda t, x: (1 + (x[:, :3] - t).square().sum(1)).sqrt().log() / (2 + t[0] ** 2),
    "constants": lambda t, x: torch.cat([x[:, :2], torch.ones_like(x[:, :1])], 1) @ (t * WEIGHTS),
    "density": lambda t, x: -dist.Normal(t[0], t[1].exp(), validate_args=False).log_prob(x[:, 0]),
    "in place": in_place,
}
STEPPED = {
    "bool": lambda t, x: x[:, 3] * (x[:, :3] @ t) <= 0,
    "float32": lambda t, x: (torch.sign(x[:, :3] @ t) != torch.sign(x[:, 3])).float(),
    "logic": lambda t, x: ((x[:, 0] > t[0]) & ~(x[:, 1] >= t[1]) | (x[:, 2] < t[2])).double(),
    "sum of bools": lambda t, x: ((x[:, 0] > t[0]) + (x[:, 1] > t[1])).long() * 2,
}
LEFT_TO_TORCH = {
    "no rule": lambda t, x: torch.lgamma(1 + residual(t, x) ** 2),
    "single precision": lambda t, x: residual(t, x).float().square(),
    "rounding": lambda t, x: residual(t, x).long() * t[0],
    "cut gradient": lambda t, x: residual(t, x) * residual(t, x).detach(),
    "rare branch": lambda t, x: residual(t, x) * (2 if t[0] > 3 else 1),
    "rare branch unseen": lambda t, x: residual(t, x) * (2 if t.tolist()[0] > 3 else 1),
}


def check_against_torch(loss, continuous, n=53, prior=NORMAL):
    """Risks and slopes at points and on data sets that the compiler's own check did not use."""
    rng, problem = np.random.default_rng(0), gibbsvi.Problem(loss, prior)
    data, index = rng.normal(size=(3, n, 4)), np.array([2, 0, 2])
    blocks = make_target(problem, data, 1.0, continuous).risk_blocks
    u = torch.tensor(2 * rng.normal(size=(3, 9, 3)), requires_grad=True)
    theta = problem._space.to_theta(u)
    wanted = torch.stack(
        [loss(t, torch.tensor(data[i])).double().mean() for i, ts in zip(index, theta) for t in ts]  # noqa: B905
    ).view(3, 9)
    torch.testing.assert_close(blocks(u.detach(), index), wanted.detach(), rtol=1e-12, atol=1e-13)
    if continuous:
        slopes = torch.autograd.grad(blocks(u, index).sum(), u)[0]
        torch.testing.assert_close(slopes, torch.autograd.grad(wanted.sum(), u)[0])
    return type(blocks)


@pytest.mark.parametrize("name", [*SMOOTH, *STEPPED])
def test_common_losses_are_compiled_and_equal_torch(name):
    assert check_against_torch((SMOOTH | STEPPED)[name], name in SMOOTH) is CompiledBlocks


@pytest.mark.filterwarnings("ignore:a function of the problem cannot be vectorised")
@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_other_losses_are_left_to_torch(name):
    assert check_against_torch(LEFT_TO_TORCH[name], continuous=True) is Blocks


@pytest.mark.parametrize("n", [1, 2, 3, 4, 15, 16, 17, 64, 20_007])
@pytest.mark.parametrize("loss", [SMOOTH["welsch"], LEFT_TO_TORCH["no rule"]])
def test_every_row_counts_once(loss, n):
    check_against_torch(loss, continuous=True, n=n)


@pytest.mark.parametrize(
    "prior", [dist.Uniform(-torch.ones(3), 2.0), dist.Dirichlet(WEIGHTS.abs())]
)
def test_slopes_pass_through_the_transform_of_a_constrained_prior(prior):
    problem = gibbsvi.Problem(SMOOTH["welsch"], prior)
    target = make_target(problem, np.random.default_rng(0).normal(size=(1, 30, 4)), 1.0, True)
    u = problem._space.sample(np.random.default_rng(1), 1, 2).requires_grad_()
    assert isinstance(target.risk_blocks, CompiledBlocks)
    assert torch.autograd.gradcheck(lambda u: target.risk_blocks(u, target.index), u)


def test_a_changed_constant_is_not_served_from_the_cache():
    for scale in (1.0, 1.0 + 1e-9):
        check_against_torch(lambda t, x, scale=scale: scale * residual(t, x) ** 2, continuous=True)


@pytest.mark.parametrize(("name", "exact"), [("exp", mpmath.exp), ("expm1", mpmath.expm1)])
def test_the_exponential_is_accurate_to_rounding(name, exact):
    kernel = Kernel([Term(name, Term("theta", detail=0) + Term("x", detail=0))], 1, 1)

    def at(points):
        return kernel(np.reshape(points, (1, -1, 1)), np.zeros((1, 1, 1)), np.array([0])).ravel()

    rng = np.random.default_rng(0)
    points = np.concatenate([rng.uniform(-707, 709.7, 500), rng.normal(size=500), [0, 1e-200]])
    with mpmath.workdps(40):
        np.testing.assert_allclose(at(points), [float(exact(x)) for x in points], rtol=6e-16)
    floor = float(exact(-math.inf))
    np.testing.assert_array_equal(
        at([-math.inf, -1e300, -800, 709.79, 1e300, math.inf, math.nan]),
        [floor, floor, floor, math.inf, math.inf, math.inf, math.nan],
    )


@pytest.mark.parametrize("clip", [F.relu, lambda r: r.clamp(0, 1), lambda r: r.minimum(WEIGHTS[0])])
def test_clipping_does_not_hide_a_nan(clip):
    problem = gibbsvi.Problem(lambda t, x: clip((t[0] + 9 + x[:, 0]).sqrt()), NORMAL)
    target = make_target(problem, np.ones((1, 20, 1)), 1.0, continuous=False)
    assert isinstance(target.risk_blocks, CompiledBlocks)
    assert target.risk(torch.full((1, 1, 3), -20.0).double()).isposinf().all()
    assert target.nan_losses[0] == 1
