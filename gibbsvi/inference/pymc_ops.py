"""A torch density as a PyTensor operation. Importing this module imports PyTensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
import torch
from pytensor.graph import Apply, Op
from torch import Tensor


class TorchDensity(Op):
    """u of shape (p,) -> a log density and its gradient, which is zero if `smooth` is false."""

    default_output = 0

    def __init__(self, density: Callable[[Tensor], Tensor], smooth: bool) -> None:
        self.density, self.smooth = density, smooth

    def make_node(self, *inputs: Any) -> Apply:
        u = pt.as_tensor_variable(inputs[0])
        return Apply(self, [u], [pt.dscalar(), u.type()])

    def perform(self, node: Any, inputs: Any, output_storage: Any) -> None:
        u = torch.tensor(inputs[0], dtype=torch.float64, requires_grad=self.smooth)
        with torch.set_grad_enabled(self.smooth):
            value = self.density(u)
        slope = torch.autograd.grad(value, u)[0] if value.requires_grad else torch.zeros_like(u)
        output_storage[0][0] = value.detach().nan_to_num(-torch.inf, torch.inf, -torch.inf).numpy()
        output_storage[1][0] = slope.numpy()

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]

    def L_op(self, inputs: Any, outputs: Any, output_grads: Any) -> list[Any]:
        """PyTensor 2's name for `pullback`."""
        return self.pullback(inputs, outputs, output_grads)
