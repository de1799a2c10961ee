"""One perceptron's buffers, and the calls of its float32 kernels."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from vae_certificates.training.engines.compiled.backward import backward_kernel
from vae_certificates.training.engines.compiled.forward import SPARSE_PANEL, forward_kernel
from vae_certificates.training.engines.compiled.layer import Layer
from vae_certificates.training.engines.compiled.writer import LANES
from vae_certificates.training.state import State


class CompiledPerceptron:
    """Part 0 (the encoder) or 1 (the decoder) of a lone model's `state`.

    `values` are its input and each layer's output, and `errors` the derivatives in them. The
    kernels check nothing, so they only ever see these buffers, the state's and the feed's draws.
    """

    def __init__(self, widths: Sequence[int], state: State, part: int, scalars: np.ndarray) -> None:
        recipe, batch = state.recipe, state.recipe.batch_size
        kinds = recipe.noisy, recipe.trains_bound, recipe.per_weight
        self.layers = [Layer(batch, *pair, *kinds) for pair in pairwise(widths)]
        # PyTorch aligns its memory to cache lines, and NumPy does not.
        self.values, self.errors = (
            [torch.empty(batch, width, dtype=torch.float32).numpy() for width in widths]
            for _ in range(2)
        )
        self._values, self._errors = (
            [array.ctypes.data for array in arrays] for arrays in (self.values, self.errors)
        )
        self._scalars = scalars.ctypes.data
        sizes = ((layer.inputs + 1) * layer.outputs for layer in self.layers[:-1])
        self._starts = [4 * at for at in accumulate(sizes, initial=part * state.layout.sizes[0])]
        moments: list[Tensor | None] = [state.first_moments[0], state.second_moments[0], None, None]
        if recipe.per_weight:
            moments[2:] = state.first_moments[1], state.second_moments[1]
        self._state, self._moments = (
            [[0 if each is None else each.data_ptr() + at for each in group] for at in self._starts]
            for group in ([state.position, state.centre, state.stretch], moments)
        )

    def forward(self, draws: Tensor, uniforms: Tensor | None) -> np.ndarray:
        """The output for `values[0]`. `uniforms` (2, B, hidden) decide the dropout."""
        raise NotImplementedError

    def backward(self, draws: Tensor) -> np.ndarray:
        """Move the weights against `errors[-1]`. For the decoder, gives d/d(input)."""
        raise NotImplementedError

    def _weights(self, k: int, draws: Tensor) -> list[int]:
        """The addresses of a layer's `Weights`."""
        position, *others = self._state[k]
        return [position, draws.data_ptr() + self._starts[k], *others]

    @staticmethod
    def _uniforms(k: int, uniforms: Tensor | None) -> int:
        return 0 if uniforms is None else uniforms.data_ptr() + 4 * k * uniforms.stride(0)


class SparsePerceptron(CompiledPerceptron):
    """With ReLUs, in float32. It skips inactive units, and the zeros of a `sparse` input."""

    def __init__(
        self, widths: Sequence[int], state: State, part: int, scalars: np.ndarray, sparse: bool
    ) -> None:
        super().__init__(widths, state, part, scalars)
        last, dropping = len(self.layers) - 1, state.recipe.dropout > 0
        self._forwards = [
            forward_kernel(layer, sparse and not k, k < last, dropping)
            for k, layer in enumerate(self.layers)
        ]
        self._backwards = [
            backward_kernel(layer, part == 1 or k > 0, k > 0) for k, layer in enumerate(self.layers)
        ]
        self._packed = torch.empty((max(widths) + 1) * SPARSE_PANEL * LANES, dtype=torch.float32)

    def forward(self, draws: Tensor, uniforms: Tensor | None) -> np.ndarray:
        for k, kernel in enumerate(self._forwards):
            arrays = *self._values[k : k + 2], self._uniforms(k, uniforms), self._packed.data_ptr()
            kernel(*arrays, self._scalars, *self._weights(k, draws))
        return self.values[-1]

    def backward(self, draws: Tensor) -> np.ndarray:
        for k, kernel in reversed(list(enumerate(self._backwards))):
            arrays = self._values[k], self._errors[k + 1], self._errors[k], *self._moments[k][:2]
            kernel(*arrays, self._scalars, *self._weights(k, draws))
        return self.errors[0]
