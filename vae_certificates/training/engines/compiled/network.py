"""One perceptron's buffers, and the calls of its float32 kernels."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from vae_certificates.training.engines.compiled.backward import backward_kernel
from vae_certificates.training.engines.compiled.forward import SPARSE_PANEL, forward_kernel
from vae_certificates.training.engines.compiled.layer import Layer
from vae_certificates.training.engines.compiled.writer import LANES, Array, Writer
from vae_certificates.training.state import State

Addresses = list[Array | int]


class CompiledPerceptron:
    """Part 0 (the encoder) or 1 (the decoder) of a lone model's `state`.

    `values` are its input and each layer's output, and `errors` the derivatives in them. The
    kernels check nothing, so they only ever see these buffers, the state's and the feed's draws.
    Those are passed as addresses, and are read only if the recipe has weight noise or dropout.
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
        self._starts = list(accumulate(sizes, initial=part * state.layout.sizes[0]))
        moments: list[Tensor | None] = [state.first_moments[0], state.second_moments[0], None, None]
        if recipe.per_weight:
            moments[2:] = state.first_moments[1], state.second_moments[1]
        self._state, self._moments = (
            [[0 if t is None else t.data_ptr() + 4 * at for t in group] for at in self._starts]
            for group in ([state.position, state.centre, state.stretch], moments)
        )

    def forward(self, draws: int, uniforms: int) -> np.ndarray:
        """The output for `values[0]`. `uniforms` (2, B, hidden) decide the dropout."""
        self._passes[0](draws, uniforms)
        return self.values[-1]

    def backward(self, draws: int) -> np.ndarray:
        """Move the weights against `errors[-1]`. For the decoder, gives d/d(input)."""
        self._passes[1](draws)
        return self.errors[0]

    @cached_property
    def _passes(self) -> tuple[Callable[..., None], Callable[..., None]]:
        """Each pass as one call. Python is slow after a kernel has emptied the caches."""
        forward, backward = Writer(2), Writer(1)
        draws, uniforms = forward.arrays
        for k in range(len(self.layers)):
            drops = uniforms + k * self.values[1].size
            self._write_forward(forward, k, self._weights(k, draws), drops)
        for k in reversed(range(len(self.layers))):
            self._write_backward(backward, k, self._weights(k, *backward.arrays))
        return forward.finish(), backward.finish()

    def _write_forward(self, code: Writer, k: int, weights: Addresses, uniforms: Array) -> None:
        """Have `code` run the kernels of layer k."""
        raise NotImplementedError

    def _write_backward(self, code: Writer, k: int, weights: Addresses) -> None:
        raise NotImplementedError

    def _weights(self, k: int, draws: Array) -> Addresses:
        """The addresses of a layer's `Weights`."""
        position, *others = self._state[k]
        return [position, draws + self._starts[k], *others]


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

    def _write_forward(self, code: Writer, k: int, weights: Addresses, uniforms: Array) -> None:
        x, out, packed = self._values[k], self._values[k + 1], self._packed.data_ptr()
        code.run(self._forwards[k], x, out, uniforms, packed, self._scalars, *weights)

    def _write_backward(self, code: Writer, k: int, weights: Addresses) -> None:
        arrays = self._values[k], self._errors[k + 1], self._errors[k], *self._moments[k][:2]
        code.run(self._backwards[k], *arrays, self._scalars, *weights)
