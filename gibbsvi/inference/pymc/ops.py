"""A density of ours as a PyTensor operation. Importing this module imports PyTensor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
import torch
from pytensor.graph import Apply, Op
from torch import Tensor


class Density(Op):
    """u of shape (p,) -> a log density and its gradient, from a function that gives both."""

    default_output = 0

    def __init__(self, evaluate: Callable[[np.ndarray], tuple[Any, np.ndarray]]) -> None:
        self.evaluate = evaluate

    def make_node(self, *inputs: Any) -> Apply:
        u = pt.as_tensor_variable(inputs[0])
        return Apply(self, [u], [pt.dscalar(), u.type()])

    def perform(self, node: Any, inputs: Any, output_storage: Any) -> None:
        value, slope = self.evaluate(inputs[0])
        output_storage[0][0] = np.array(-np.inf if np.isnan(value) else value, np.float64)
        output_storage[1][0] = slope.astype(inputs[0].dtype, copy=False)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]

    def L_op(self, inputs: Any, outputs: Any, output_grads: Any) -> list[Any]:
        """PyTensor 2's name for `pullback`."""
        return self.pullback(inputs, outputs, output_grads)


class TorchDensity(Density):
    """A torch function as a `Density`. The gradient is zero if `smooth` is false."""

    def __init__(self, density: Callable[[Tensor], Tensor], smooth: bool) -> None:
        def evaluate(point: np.ndarray) -> tuple[Any, np.ndarray]:
            u = torch.tensor(point, dtype=torch.float64, requires_grad=smooth)
            with torch.set_grad_enabled(smooth):
                value = density(u)
            slope = torch.autograd.grad(value, u)[0] if value.requires_grad else torch.zeros_like(u)
            return value.detach().numpy(), slope.numpy()

        super().__init__(evaluate)
