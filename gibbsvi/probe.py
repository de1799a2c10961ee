"""Try a problem's functions before any work starts, and find out whether its loss is continuous."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi.batching import mean_loss, vectorise
from gibbsvi.problem import Problem
from gibbsvi.runs import InputError

ROWS, POINTS = 203, 32
SEGMENTS, CELLS = 6, 32


def _call(what: str, function: Callable[..., Any], *arguments: Any) -> Tensor:
    try:
        return torch.as_tensor(function(*arguments), dtype=torch.float64)
    except Exception as error:
        shapes = " and ".join(str(tuple(a.shape)) for a in arguments if isinstance(a, Tensor))
        raise InputError(
            f"{what} failed on float64 tensors of shape {shapes}: {type(error).__name__}: {error}"
        ) from error


def _check_losses(problem: Problem, theta: Tensor, x: Tensor) -> None:
    first = _call("loss(theta, x)", problem.loss, theta[0], x)
    if first.shape != (len(x),):
        raise InputError(
            f"loss(theta, x) must return one loss for each row, shape {(len(x),)}, "
            f"but it returned shape {tuple(first.shape)}"
        )
    if len(x) > 1:
        half = _call("loss(theta, x)", problem.loss, theta[0], x[: len(x) // 2])
        if not torch.allclose(half, first[: len(x) // 2], rtol=1e-5, atol=1e-7, equal_nan=True):
            raise InputError("each loss must depend on theta and its own row alone, without noise")
    with warnings.catch_warnings(action="ignore"):
        losses = vectorise(problem.loss, (0, None))(theta, x).double()
    undefined = losses.isnan() | losses.isneginf()
    if undefined.any():
        where = theta[undefined.any(1)][0].tolist()
        raise InputError(
            f"the loss is NaN or -inf at the prior draw theta = {where}. "
            "Narrow the prior, or return +inf where theta is impossible."
        )
    if problem.loss_range is not None:
        check_range(losses, problem.loss_range)


def check_range(losses: Tensor, loss_range: float) -> None:
    low, high = float(losses.min()), float(losses.max())
    if not (low >= -1e-12 * loss_range and high <= loss_range * (1 + 1e-12)):
        raise InputError(
            f"loss_range = {loss_range:g} says that losses lie in [0, {loss_range:g}], "
            f"but they run from {low:.6g} to {high:.6g}"
        )


def check_pointwise(what: str, function: Callable[..., Any], problem: Problem, *extra: Any) -> None:
    """Check a function of theta that must give one number that is not negative."""
    space = problem._space
    for theta in space.to_theta(space.sample(np.random.default_rng(0), 8)):
        value = _call(what, function, theta, *extra)
        if value.numel() != 1 or not value.item() >= -1e-9:
            raise InputError(
                f"{what} must be one number >= 0, but at theta = {theta.tolist()} "
                f"it is {value.tolist()}"
            )


def _jumps(risk: Callable[[Tensor], Tensor], start: Tensor, end: Tensor) -> bool:
    """Whether the risk changes by more than its gradient explains, along some segments.

    Zoom in on the cell with the most unexplained change. Curvature and kinks fade; a jump stays.
    """
    fractions = torch.linspace(0, 1, CELLS + 1, dtype=torch.float64)[:, None]
    gaps = []
    for _ in range(6):
        points = (start[:, None] + fractions * (end - start)[:, None]).requires_grad_()
        values = risk(points.flatten(0, 1)).view(len(start), -1)
        (slopes,) = torch.autograd.grad(values.sum(), points)
        points, values = points.detach(), values.detach()
        explained = ((slopes[:, 1:] + slopes[:, :-1]) * points.diff(dim=1)).sum(-1) / 2
        gap, cell = (values.diff(dim=1) - explained).abs().nan_to_num(0, 0).max(1)
        gaps.append(gap)
        each = torch.arange(len(start))
        start, end = points[each, cell], points[each, cell + 1]
    return bool(
        ((gaps[-1] > 0.2 * gaps[-2]) & (gaps[-1] > 1e-6 * values.abs().amax(1) + 1e-12)).any()
    )


def probe(problem: Problem, data: np.ndarray) -> bool:
    """Return whether the loss is continuous. Raise InputError if it breaks its contract."""
    space = problem._space
    rows = np.linspace(0, len(data) - 1, min(len(data), ROWS)).astype(int)
    x = torch.from_numpy(data[rows])
    u = space.sample(np.random.default_rng(0), POINTS)
    _check_losses(problem, space.to_theta(u), x)
    if problem.continuous is not None:
        return problem.continuous

    # A wide prior would hide a jump among huge losses, so half of the segments are short.
    near = space.centre + (u - space.centre) / space.scale.clamp(min=1)
    ends = torch.cat([u[: 2 * SEGMENTS], near[: 2 * SEGMENTS]]).view(-1, 2, space.dimension)
    risk = mean_loss(problem.loss)
    try:
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            return not _jumps(
                lambda u: risk(space.to_theta(u)[None], x[None])[0], ends[:, 0], ends[:, 1]
            )
    except RuntimeError:  # the loss has no gradient: it compares, or it leaves torch
        return False
