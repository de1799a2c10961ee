"""One perceptron's buffers, and the calls of its kernels."""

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

    def __init__(
        self, widths: Sequence[int], state: State, part: int, scalars: np.ndarray, sparse: bool
    ) -> None:
        recipe, batch = state.recipe, state.recipe.batch_size
        layers = [Layer(batch, *p, recipe.noisy, recipe.trains_bound) for p in pairwise(widths)]
        self.forwards = [
            forward_kernel(layer, sparse and not k, k < len(layers) - 1, recipe.dropout > 0)
            for k, layer in enumerate(layers)
        ]
        self.backwards = [
            backward_kernel(layer, part == 1 or k > 0, k > 0) for k, layer in enumerate(layers)
        ]
        # PyTorch aligns its memory to cache lines, and NumPy does not.
        self.values, self.errors = (
            [torch.empty(batch, width, dtype=torch.float32).numpy() for width in widths]
            for _ in range(2)
        )
        self._packed = torch.empty((max(widths) + 1) * SPARSE_PANEL * LANES, dtype=torch.float32)
        self._values, self._errors = (
            [array.ctypes.data for array in arrays] for arrays in (self.values, self.errors)
        )
        self._scalars = scalars.ctypes.data
        sizes = ((layer.inputs + 1) * layer.outputs for layer in layers[:-1])
        self._starts = [4 * at for at in accumulate(sizes, initial=part * state.layout.sizes[0])]
        self._state = [
            tensor.data_ptr()
            for tensor in (
                state.first_moments[0],
                state.second_moments[0],
                state.position,
                state.position if state.centre is None else state.centre,
            )
        ]

    def forward(self, draws: Tensor, uniforms: Tensor | None) -> np.ndarray:
        """The output for `values[0]`. `uniforms` (2, B, hidden) decide the dropout."""
        (_, _, position, centre), packed = self._state, self._packed.data_ptr()
        for k, (kernel, at) in enumerate(zip(self.forwards, self._starts, strict=True)):
            drops = 0 if uniforms is None else uniforms.data_ptr() + 4 * k * uniforms.stride(0)
            weights = position + at, draws.data_ptr() + at, centre + at
            kernel(self._values[k], self._values[k + 1], drops, packed, self._scalars, *weights)
        return self.values[-1]

    def backward(self, draws: Tensor) -> np.ndarray:
        """Move the weights against `errors[-1]`. For the decoder, gives d/d(input)."""
        for k in reversed(range(len(self.backwards))):
            first, second, position, centre = (base + self._starts[k] for base in self._state)
            arrays = self._values[k], self._errors[k + 1], self._errors[k], first, second
            weights = position, draws.data_ptr() + self._starts[k], centre
            self.backwards[k](*arrays, self._scalars, *weights)
        return self.errors[0]
