"""One perceptron's scratch memory, and the calls of its dense float32 kernels."""

from collections.abc import Sequence

import numpy as np
import torch

from vae_certificates.devices import has_wide_vectors
from vae_certificates.training.engines.compiled.dense.kernels import (
    ROWS,
    backward_kernel,
    forward_kernel,
)
from vae_certificates.training.engines.compiled.network import Addresses, CompiledPerceptron
from vae_certificates.training.engines.compiled.writer import Array, Writer
from vae_certificates.training.state import State


class DensePerceptron(CompiledPerceptron):
    """Between the two passes, a hidden layer's `errors` hold the slopes of its activation."""

    def __init__(
        self,
        widths: Sequence[int],
        state: State,
        part: int,
        scalars: np.ndarray,
        activation: str,
        sparse: bool,
    ) -> None:
        super().__init__(widths, state, part, scalars)
        dropping, last = state.recipe.dropout > 0, len(self.layers) - 1
        self._forwards, self._backwards = [], []
        for k, layer in enumerate(self.layers):
            kind = sparse and not k, has_wide_vectors()
            after = activation if k < last else None
            self._forwards.append(forward_kernel(layer, after, dropping, *kind))
            self._backwards.append(backward_kernel(layer, part == 1 or k > 0, k > 0, *kind))
        self._block, self._turned = (
            torch.empty(rows * max(widths), dtype=torch.float32)
            for rows in (ROWS, 2 * state.recipe.batch_size)
        )

    def _write_forward(self, code: Writer, k: int, weights: Addresses, uniforms: Array) -> None:
        x = self._values[k], self._block.data_ptr()
        units = self._values[k + 1], self._errors[k + 1], uniforms
        code.run(self._forwards[k], *x, *units, self._scalars, *weights)

    def _write_backward(self, code: Writer, k: int, weights: Addresses) -> None:
        x = self._values[k], self._block.data_ptr()
        errors = self._errors[k + 1], self._errors[k], self._turned.data_ptr()
        code.run(self._backwards[k], *x, *errors, self._scalars, *weights, *self._moments[k])
