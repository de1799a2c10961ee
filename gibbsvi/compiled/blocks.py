"""Empirical risks by compiled code, where that code has been seen to agree with torch."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gibbsvi.batching import Blocks
from gibbsvi.compiled.kernels import Kernel
from gibbsvi.compiled.terms import gradient
from gibbsvi.compiled.tracing import trace
from gibbsvi.runs import derive_seed
from gibbsvi.space import Space

CHECK_POINTS, CHECK_ROWS = 6, 71
Loss = Callable[[Tensor, Tensor], Tensor]


class CompiledBlocks(Blocks):
    """Stands in for the blocks of a mean loss. A discontinuous loss has no `sloped` kernel."""

    def __init__(self, blocks: Blocks, space: Space, plain: Kernel, sloped: Kernel | None) -> None:
        super().__init__(blocks.function, blocks.stats, additive=True)
        self.space, self.plain, self.sloped = space, plain, sloped
        self.columns = blocks.stats.mT.numpy()

    def evaluate(self, points: Tensor, index: np.ndarray, gradient: bool) -> tuple[Tensor, Tensor]:
        kernel = self.sloped if gradient else self.plain
        if kernel is None:
            return super().evaluate(points, index, gradient)
        chained = gradient and not self.space.is_identity
        with torch.set_grad_enabled(chained):
            u = points.detach().requires_grad_(chained)
            theta = self.space.to_theta(u)
        means = torch.from_numpy(kernel(theta.detach().numpy(), self.columns, index))
        slopes = means[..., 1:]
        return means[..., 0], torch.autograd.grad(theta, u, slopes)[0] if chained else slopes


def _checked_kernels(
    loss: Loss, space: Space, data: Tensor, continuous: bool
) -> tuple[Kernel, Kernel | None]:
    """Kernels for the loss and for its gradient. Raises if they cannot be made, or differ."""
    u = space.sample(np.random.default_rng(derive_seed("check")), CHECK_POINTS)
    u[::2] = space.centre + (u[::2] - space.centre) / space.scale.clamp(min=1)
    theta = space.to_theta(u).requires_grad_(continuous)
    rows = data[torch.linspace(0, len(data) - 1, CHECK_ROWS, dtype=torch.float64).long()]
    # vmap refuses a loss that looks at its numbers in Python, which the trace would not see.
    with torch.enable_grad():
        losses = torch.vmap(loss)(theta, rows.expand(CHECK_POINTS, -1, -1))
        risks = losses.double().mean(1)
        slopes = torch.autograd.grad(risks.sum(), theta)[0] if continuous else None

    formula, sizes = trace(loss, theta[0], rows[:2]), (theta.shape[1], rows.shape[1])

    def checked(kernel: Kernel, wanted: Tensor) -> Kernel:
        found = kernel(theta.detach().numpy()[None], rows.T.numpy()[None], np.zeros(1, int))[0]
        right = wanted.detach().numpy()
        if not np.allclose(found, right, 1e-10, 1e-13 * np.abs(right).max(1, keepdims=True)):
            raise ArithmeticError("the compiled loss differs from torch's")
        return kernel

    plain = checked(Kernel([formula], *sizes), risks[:, None])
    if slopes is None:
        return plain, None
    sloped = Kernel([formula, *gradient(formula, sizes[0])], *sizes)
    return plain, checked(sloped, torch.cat([risks[:, None], slopes], 1))


def compiled(blocks: Blocks, loss: Loss, space: Space, continuous: bool) -> Blocks:
    """Faster blocks for the mean of a loss over `blocks.stats`, or else the same blocks."""
    try:
        with warnings.catch_warnings(action="ignore"):
            kernels = _checked_kernels(loss, space, blocks.stats[0], continuous)
    except Exception:  # whatever stopped the trace, torch computes the same numbers
        return blocks
    return CompiledBlocks(blocks, space, *kernels)
