"""The kernel of a layer's backward pass, which also takes Adam's step."""

from collections.abc import Callable
from functools import cache, partial

from vae_certificates.training.engines.compiled.layer import (
    ALONG,
    DROP_GAIN,
    PULL,
    Layer,
    Panel,
    Weights,
    adam,
    panels,
)
from vae_certificates.training.engines.compiled.writer import LANES, Places, Value, Writer

PANEL = 10  # vectors of the gradient, and as many of the weights, that stay in registers


@cache
def backward_kernel(layer: Layer, passes: bool, hidden_input: bool) -> Callable[..., None]:
    """kernel(x, error, below, first, second, scalars, *weights).

    `x` is the layer's input and `error` the derivative in its output. Row i of the gradient is the
    sum of x[b, i] error[b] over the images b where x[b, i] is not zero; Adam updates `position` and
    the moments with it at once. A centred layer adds gradient . draws to scalars[ALONG].

    If it `passes` the error on, below[b, i] = W[i] . error[b], from the same loads. With a
    `hidden_input`, that is taken through the ReLU and the dropout that made x.
    """
    return _Backward(layer, passes, hidden_input).write()


class _Backward:
    def __init__(self, layer: Layer, passes: bool, hidden_input: bool) -> None:
        self.layer, self.passes, self.hidden_input = layer, passes, hidden_input
        self.code = code = Writer(10)
        self.x, self.error, self.below, self.first, self.second, self.scalars, *arrays = code.arrays
        self.weights = Weights(layer, arrays, self.scalars)
        self.gain = (self.scalars + DROP_GAIN).load() if hidden_input else 1.0
        self.images = Places(code, layer.batch)
        self.columns = code.scratch(LANES * layer.batch)  # LANES columns of x, as rows
        self.dots = code.scratch(LANES * layer.batch)  # a vector of partial sums for each image

    def write(self) -> Callable[..., None]:
        code, layer = self.code, self.layer
        (along,) = code.in_pieces(layer.inputs, LANES, self._rows, code.zeros(LANES))
        along = self._bias(along)
        if layer.centred:
            (self.scalars + ALONG).store((self.scalars + ALONG).load() + along.sum())
        return code.finish()

    def _rows(self, count: int, block: Value, along: Value) -> list[Value]:
        """The rows of the weights whose inputs share a cache line."""
        code, layer = self.code, self.layer

        def transpose(image: Value) -> None:
            start = image * layer.inputs + block * LANES
            for row in range(count):
                (self.columns + image + row * layer.batch).store((self.x + start + row).load())
            if self.passes:
                (self.below + start).store(code.zeros(count))

        code.loop(layer.batch, transpose)
        return code.loop(count, partial(self._row, block), along)

    def _row(self, block: Value, within: Value, along: Value) -> list[Value]:
        code, layer, row = self.code, self.layer, block * LANES + within
        values = self.columns + within * layer.batch
        # An input of exactly zero stops the error only if a ReLU or dropout made it.
        skips = self.hidden_input or not self.passes
        count = self.images.find(values) if skips else code.constant(layer.batch)

        def add(panel: Panel, weights: list[Value], entry: Value, *sums: Value) -> list[Value]:
            image = self.images[entry] if skips else entry
            value, errors = (values + image).load(), self._errors(image, panel)
            if self.passes:
                self._pass_on(panel, weights, errors, entry, image * layer.inputs + row)
            return [total + error * value for total, error in zip(sums, errors, strict=True)]

        for panel in panels(layer.outputs, PANEL):
            weights = [self.weights.load(row * layer.outputs + at, lanes) for at, lanes in panel]
            zeros = [code.zeros(lanes) for _, lanes in panel]
            gradient = code.loop(count, partial(add, panel, weights), *zeros)
            along = self._adam(row, panel, gradient, along)
        return [along]

    def _pass_on(
        self, panel: Panel, weights: list[Value], errors: list[Value], entry: Value, place: Value
    ) -> None:
        """Add a panel's share of weights . errors, and store the total after the last panel."""
        so_far, zero = self.dots + entry * LANES, self.code.zeros(LANES)
        chains = [so_far.load(LANES) if panel[0][0] else zero, zero]  # neither waits for the other
        for number, (error, weight) in enumerate(zip(errors, weights, strict=True)):
            chains[number % 2] += error.padded() * weight.padded()
        if sum(panel[-1]) < self.layer.outputs:
            so_far.store(chains[0] + chains[1])
        else:
            (self.below + place).store((chains[0] + chains[1]).sum() * self.gain)

    def _bias(self, along: Value) -> Value:
        def add(panel: Panel, image: Value, *sums: Value) -> list[Value]:
            return [a + b for a, b in zip(sums, self._errors(image, panel), strict=True)]

        code, layer = self.code, self.layer
        for panel in panels(layer.outputs, PANEL):
            zeros = [code.zeros(lanes) for _, lanes in panel]
            gradient = code.loop(layer.batch, partial(add, panel), *zeros)
            along = self._adam(code.constant(layer.inputs), panel, gradient, along)
        return along

    def _errors(self, image: Value, panel: Panel) -> list[Value]:
        row = self.error + image * self.layer.outputs
        return [(row + column).load(lanes) for column, lanes in panel]

    def _adam(self, row: Value, panel: Panel, gradients: list[Value], along: Value) -> Value:
        position, pull = self.weights.position, (self.scalars + PULL).load()
        for gradient, (column, lanes) in zip(gradients, panel, strict=True):
            place = row * self.layer.outputs + column
            if self.layer.centred:
                along += gradient.padded() * (self.weights.draws + place).load(lanes).padded()
                gradient += (position + place).load(lanes) * pull
            adam([position, self.first, self.second], place, gradient, self.scalars)
        return along
