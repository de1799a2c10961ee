"""The kernel of a layer's forward pass."""

from collections.abc import Callable
from functools import cache, partial

from vae_certificates.training.engines.compiled.layer import (
    DISTANCE,
    DROP_GAIN,
    DROP_RATE,
    TILE,
    Layer,
    Panel,
    Weights,
    panels,
)
from vae_certificates.training.engines.compiled.writer import LANES, Array, Places, Value, Writer

SPARSE_PANEL = 13  # vectors; 784 rows of them fill half of an L2 cache


@cache
def forward_kernel(layer: Layer, sparse: bool, hidden: bool, dropping: bool) -> Callable[..., None]:
    """kernel(x, out, uniforms, packed, scalars, *weights): out = x W + bias.

    A `hidden` layer then applies ReLU and any dropout. `packed` is scratch memory for
    (inputs + 1) * SPARSE_PANEL vectors. A centred layer adds |position|^2 to scalars[DISTANCE].
    `sparse` skips the zeros of x, which changes the speed and not the sums.
    """
    return _Forward(layer, hidden, dropping).write(sparse)


class _Forward:
    def __init__(self, layer: Layer, hidden: bool, dropping: bool) -> None:
        self.layer, self.hidden, self.dropping = layer, hidden, dropping
        self.code = Writer(9)
        self.x, self.out, self.uniforms, self.packed, self.scalars, *arrays = self.code.arrays
        self.weights = Weights(layer, arrays, self.scalars)
        self.rate, self.gain = ((self.scalars + k).load() for k in (DROP_RATE, DROP_GAIN))
        self.inked = Places(self.code, layer.inputs)

    def write(self, sparse: bool) -> Callable[..., None]:
        code, batch = self.code, self.layer.batch
        for panel in panels(self.layer.outputs, SPARSE_PANEL if sparse else TILE):
            if sparse and not self.layer.noisy:  # each weight is read too seldom to repay a copy
                row = partial(self._stored_row, panel)
            else:
                self._pack(panel)
                row = partial(self._packed_row, panel)
            if sparse:
                code.loop(batch, partial(self._image, panel, row))
                continue
            code.in_pieces(batch, TILE, partial(self._tile, panel))
        return code.finish()

    def _pack(self, panel: Panel) -> None:
        """Draw a panel of the weights into consecutive memory."""
        code, layer = self.code, self.layer

        def copy(k: Value, squares: Value) -> list[Value]:
            for number, (column, lanes) in enumerate(panel):
                place = k * layer.outputs + column
                target = self.packed + (k * len(panel) + number) * LANES
                target.store(self.weights.load(place, lanes))
                position = (self.weights.position + place).load(lanes).padded()
                squares += position * position
            return [squares]

        (squares,) = code.loop(layer.inputs + 1, copy, code.zeros(LANES))
        if layer.centred:
            (self.scalars + DISTANCE).store((self.scalars + DISTANCE).load() + squares.sum())

    def _packed_row(self, panel: Panel, k: Value) -> list[Value]:
        row = self.packed + k * (len(panel) * LANES)
        return [(row + number * LANES).load(lanes) for number, (_, lanes) in enumerate(panel)]

    def _stored_row(self, panel: Panel, k: Value) -> list[Value]:
        row = self.weights.position + k * self.layer.outputs
        return [(row + column).load(lanes) for column, lanes in panel]

    def _image(self, panel: Panel, row: Callable[[Value], list[Value]], image: Value) -> None:
        x = self.x + image * self.layer.inputs

        def add(entry: Value, *sums: Value) -> list[Value]:
            k = self.inked[entry]
            value = (x + k).load()
            return [total + weight * value for total, weight in zip(sums, row(k), strict=True)]

        bias = row(self.code.constant(self.layer.inputs))
        self._finish(panel, image, self.code.loop(self.inked.find(x), add, *bias))

    def _tile(self, panel: Panel, images: int, tile: Value) -> None:
        layer, ahead = self.layer, self._next_panel(panel, tile)
        x = self.x + tile * (TILE * layer.inputs)

        def add(k: Value, *sums: Value) -> list[Value]:
            (ahead + k * layer.outputs).prefetch()
            row = self._packed_row(panel, k)
            values = [(x + k + image * layer.inputs).load() for image in range(images)]
            products = [(weight, value) for value in values for weight in row]
            return [total + w * value for total, (w, value) in zip(sums, products, strict=True)]

        bias = self._packed_row(panel, self.code.constant(layer.inputs))
        sums = self.code.loop(layer.inputs, add, *bias * images)
        for image in range(images):
            self._finish(panel, tile * TILE + image, sums[image * len(panel) :])

    def _next_panel(self, panel: Panel, tile: Value) -> Array:
        """While memory is idle, each tile fetches one cache line of every row of the next panel."""
        lines, (chosen, *others) = TILE + 1, self.weights.streams
        for number, stream in enumerate(others, 1):
            chosen = chosen.unless(tile.test(">=", number * lines), stream)
        return chosen + (tile % lines) * LANES + sum(panel[-1])

    def _finish(self, panel: Panel, image: Value, sums: list[Value]) -> None:
        for value, (column, lanes) in zip(sums, panel, strict=False):
            place, zero = image * self.layer.outputs + column, self.code.zeros(lanes)
            if self.hidden:
                value = value.test("<", 0).choose(zero, value)
            if self.hidden and self.dropping:
                kept = (self.uniforms + place).load(lanes).test(">=", self.rate)
                value = kept.choose(value * self.gain, zero)
            (self.out + place).store(value)
