"""One perceptron's words, and the calls of its bfloat16 kernels."""

from collections.abc import Sequence

import numpy as np
import torch

from vae_certificates.devices import CPU, lasting_copy
from vae_certificates.training.engines.compiled.bfloat16.packing import batch_kernel, weight_kernel
from vae_certificates.training.engines.compiled.bfloat16.products import (
    forward_kernel,
    passing_kernel,
    update_kernel,
)
from vae_certificates.training.engines.compiled.bfloat16.words import pairs, whole
from vae_certificates.training.engines.compiled.network import Addresses, CompiledPerceptron
from vae_certificates.training.engines.compiled.writer import Array, Writer
from vae_certificates.training.state import State


class NarrowPerceptron(CompiledPerceptron):
    """Between the two passes, a hidden layer's `errors` hold the slopes of its activation."""

    def __init__(
        self, widths: Sequence[int], state: State, part: int, scalars: np.ndarray, activation: str
    ) -> None:
        super().__init__(widths, state, part, scalars)
        batch, dropping = state.recipe.batch_size, state.recipe.dropout > 0
        self._forwards, self._backwards, self._words = [], [], []
        for k, layer in enumerate(self.layers):
            passes, hidden = part == 1 or k > 0, k < len(self.layers) - 1
            self._forwards.append(
                (
                    weight_kernel(layer, passes),
                    batch_kernel(batch, layer.inputs, True),
                    forward_kernel(layer, activation if hidden else None, dropping),
                )
            )
            self._backwards.append(
                (
                    batch_kernel(batch, layer.outputs, False),
                    passing_kernel(layer, k > 0) if passes else None,
                    update_kernel(layer),
                )
            )
            # The backward pass needs these two. The rest are used at once, so layers share them.
            height = whole(layer.inputs + 1)
            self._words += [pairs(batch) * height, whole(layer.outputs) // 2 * height * passes]
        room = pairs(batch) * whole(max(widths) + 1)
        largest = max(whole(each.inputs + 1) * whole(each.outputs) for each in self.layers)
        sizes = [largest // 2, room, room, *self._words]
        self._memory = lasting_copy(torch.zeros(sum(sizes)), CPU)
        self._by_input, self._by_unit, self._by_image, *self._words = (
            piece.data_ptr() for piece in self._memory.split(sizes)
        )

    def _write_forward(self, code: Writer, k: int, weights: Addresses, uniforms: Array) -> None:
        draw, pack, multiply = self._forwards[k]
        x, by_output = self._words[2 * k : 2 * k + 2]
        code.run(draw, self._by_input, by_output, self._scalars, *weights)
        code.run(pack, self._values[k], self._by_unit, x)
        outputs = self._values[k + 1], self._errors[k + 1]
        code.run(multiply, self._by_unit, self._by_input, *outputs, uniforms, self._scalars)

    def _write_backward(self, code: Writer, k: int, weights: Addresses) -> None:
        pack, pass_on, update = self._backwards[k]
        x, by_output = self._words[2 * k : 2 * k + 2]
        code.run(pack, self._errors[k + 1], self._by_unit, self._by_image)
        if pass_on is not None:
            code.run(pass_on, self._by_unit, by_output, self._errors[k])
        code.run(update, x, self._by_image, self._scalars, *weights, *self._moments[k])
