"""Try a problem's functions before any work starts, and find out whether its loss is continuous.

A jump is invisible to autograd, so a method that trusts gradients would answer wrongly and
converge. The check compares the risk's change along short segments with the integral of its slope.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi.core.losses.batching import Loss, mean_loss, on_any_device, vectorise
from gibbsvi.core.prior import Prior
from gibbsvi.runs import InputError, out_of_memory

ROWS, POINTS = 203, 32
SEGMENTS, CELLS = 6, 32
ROUNDING = 1e-12  # by which a loss may leave its range, as a share of it
OWN_COLUMN = (
    "give a row's position, or what it needs of other rows, a column of its own in the data"
)


def _call(what: str, function: Callable[..., Any], *arguments: Any) -> Tensor:
    try:
        return torch.as_tensor(function(*arguments), dtype=torch.float64)
    except Exception as error:
        if out_of_memory(error):
            raise
        shapes = " and ".join(str(tuple(a.shape)) for a in arguments if isinstance(a, Tensor))
        raise InputError(
            f"{what} failed on float64 tensors of shape {shapes}: {type(error).__name__}: {error}"
        ) from error


def _check_losses(loss: Loss, theta: Tensor, x: Tensor, loss_range: float | None) -> None:
    given = theta[0].clone(), x.clone()
    first = _call("loss(theta, x)", loss, *given)
    if not (torch.equal(given[0], theta[0]) and torch.equal(given[1], x)):
        raise InputError("loss(theta, x) changes theta or x in place: write a = a - b, not a -= b")
    if first.shape != (len(x),):
        raise InputError(
            f"loss(theta, x) must return one loss for each row, shape {(len(x),)}, "
            f"but it returned shape {tuple(first.shape)}"
        )
    if len(x) > 1:
        half = _call("loss(theta, x)", loss, theta[0], x[: len(x) // 2])
        if not torch.allclose(half, first[: len(x) // 2], rtol=1e-5, atol=1e-7, equal_nan=True):
            raise InputError(
                f"each loss must depend on theta and its own row alone, without noise: {OWN_COLUMN}"
            )
    with warnings.catch_warnings(action="ignore"):
        losses = vectorise(loss, (0, None))(theta, x).double()
    undefined = losses.isnan() | losses.isneginf()
    if undefined.any():
        where = theta[undefined.any(1)][0].tolist()
        raise InputError(
            f"the loss is NaN or -inf at the prior draw theta = {where}. "
            "Narrow the prior, or return +inf where theta is impossible."
        )
    if loss_range is not None:
        check_range(losses, loss_range)


def ignores_order(loss: Loss, theta: Tensor, x: Tensor) -> bool:
    """Whether each row keeps its loss, at each theta (m, p), when the rows are shuffled and cut."""
    if len(x) < 2:
        return True
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(x))).to(x.device)
    if order[0] == 0:
        order = order.flip(0)
    pieces, loss = x[order].tensor_split([len(x) // 3] if len(x) > 5 else []), on_any_device(loss)
    for point in theta.to(x.device):
        whole = _call("loss(theta, x)", loss, point, x)[order]
        apart = torch.cat([_call("loss(theta, x)", loss, point, piece) for piece in pieces])
        typical = float(whole.nan_to_num(0, 0, 0).abs().mean())
        if not torch.allclose(apart, whole, rtol=1e-5, atol=1e-5 * typical, equal_nan=True):
            return False
    return True


def is_row_wise(loss: Loss, prior: Prior, data: np.ndarray) -> bool:
    """Whether the loss sees only its own row, as far as the prior's centre and two draws show."""
    u = torch.cat([prior.centre[None], prior.sample(np.random.default_rng(0), 2)])
    with np.errstate(all="ignore"):
        return ignores_order(loss, prior.to_theta(u), torch.tensor(data))


def check_range(losses: Tensor, loss_range: float, theta: Tensor | None = None) -> None:
    low, high = float(losses.min()), float(losses.max())
    if not (low >= -ROUNDING * loss_range and high <= loss_range * (1 + ROUNDING)):
        where = (
            "" if theta is None else f" at theta = {np.array2string(theta.numpy(), threshold=8)}"
        )
        raise InputError(
            f"loss_range = {loss_range:g} says that losses lie in [0, {loss_range:g}], "
            f"but they run from {low:.6g} to {high:.6g}{where}"
        )


def check_pointwise(what: str, function: Callable[..., Any], prior: Prior, *extra: Any) -> None:
    """Check a function of theta that must give one number that is not negative."""
    for theta in prior.to_theta(prior.sample(np.random.default_rng(0), 8)):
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
    for _ in range(8):
        points = (start[:, None] + fractions * (end - start)[:, None]).requires_grad_()
        values = risk(points.flatten(0, 1)).view(len(start), -1)
        (slopes,) = torch.autograd.grad(values.sum(), points)
        points, values = points.detach(), values.detach()
        explained = ((slopes[:, 1:] + slopes[:, :-1]) * points.diff(dim=1)).sum(-1) / 2
        gap, cell = (values.diff(dim=1) - explained).abs().nan_to_num(0, 0).max(1)
        if gap.max() < 1e-9:
            return False
        gaps.append(gap)
        each = torch.arange(len(start))
        start, end = points[each, cell], points[each, cell + 1]
    stays = gaps[-1] > 0.2 * torch.maximum(gaps[-2], gaps[-3] / 4)
    return bool((stays & (gaps[-1] > 1e-6 * values.abs().amax(1) + 1e-9)).any())


def check_loss(
    loss: Loss, prior: Prior, data: np.ndarray, loss_range: float | None, continuous: bool | None
) -> bool:
    """Whether the loss is continuous: as declared, or as far as a search for a jump shows."""
    rows = np.linspace(0, len(data) - 1, min(len(data), ROWS)).astype(int)
    x = torch.from_numpy(data[rows])
    u = prior.sample(np.random.default_rng(0), POINTS)
    _check_losses(loss, prior.to_theta(u), x, loss_range)
    if continuous is not None:
        return continuous

    # A wide prior would hide a jump among huge losses, so half of the segments are short.
    near = prior.centre + (u - prior.centre) / prior.scale.clamp(min=1)
    ends = torch.cat([u[: 2 * SEGMENTS], near[: 2 * SEGMENTS]]).view(-1, 2, prior.dimension)
    risk = mean_loss(loss)
    try:
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            return not _jumps(
                lambda u: risk(prior.to_theta(u)[None], x[None])[0], ends[:, 0], ends[:, 1]
            )
    except RuntimeError:  # the loss has no gradient: it compares, or it leaves torch
        return False
