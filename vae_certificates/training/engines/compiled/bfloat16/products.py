"""The kernels of a layer's three products, whose factors `packing.py` has made."""

from collections.abc import Callable
from functools import cache, partial

from vae_certificates.training.engines.compiled.bfloat16.words import Product, pairs, whole
from vae_certificates.training.engines.compiled.elementwise import Learner, Units, add_to
from vae_certificates.training.engines.compiled.layer import (
    ALONG,
    TILE,
    Layer,
    Panel,
    Weights,
    panels,
)
from vae_certificates.training.engines.compiled.writer import LANES, Array, Value, Writer


def _each_image(
    left: Array,
    right: Array,
    shape: tuple[int, int, int],
    width: int,
    finish: Callable[[Value, Value], None],
) -> None:
    """For shape (images, depth, columns), call finish(place, vector) on all of left @ right."""
    images, depth, columns = shape
    product = Product(whole(depth) // 2, 1, pairs(depth), width)
    sums = left.code.scratch(TILE * TILE * LANES)

    def tile(panel: Panel, rows: int, number: Value) -> None:
        start, count = panel[0][0], sum(lanes for _, lanes in panel)
        values = product.tile(left + number * (TILE * product.row), right, rows, panel)
        _store(values, panel, sums + -start, TILE * LANES)

        def vector(row: Value, lanes: int, k: Value) -> None:
            value = (sums + (row * TILE + k) * LANES).load(lanes)
            finish((number * TILE + row) * columns + k * LANES + start, value)

        left.code.loop(rows, lambda row: left.code.in_pieces(count, LANES, partial(vector, row)))

    for panel in panels(columns, TILE):
        left.code.in_pieces(images, TILE, partial(tile, panel))


def _store(tile: list[list[Value]], panel: Panel, target: Array, stride: int) -> None:
    for row, values in enumerate(tile):
        for value, (column, _) in zip(values, panel, strict=True):
            (target + (row * stride + column)).store(value)


@cache
def forward_kernel(layer: Layer, activation: str | None, dropping: bool) -> Callable[..., None]:
    """kernel(x, weights, out, slopes, uniforms, scalars): out = x W + bias.

    With an `activation`, that and any dropout follow, and `slopes` gets their derivative.
    """
    code = Writer(6)
    x, weights, *arrays = code.arrays
    finish = Units(activation, dropping, arrays).finish
    shape = layer.batch, layer.inputs + 1, layer.outputs
    _each_image(x, weights, shape, whole(layer.outputs), finish)
    return code.finish()


@cache
def passing_kernel(layer: Layer, hidden_input: bool) -> Callable[..., None]:
    """kernel(error, weights, below): below = error W^T, times its slopes for a `hidden_input`."""
    code = Writer(3)
    error, weights, below = code.arrays

    def finish(place: Value, value: Value) -> None:
        target = below + place
        target.store(value * target.load(value.lanes) if hidden_input else value)

    shape = layer.batch, layer.outputs, layer.inputs
    _each_image(error, weights, shape, whole(layer.inputs + 1), finish)
    return code.finish()


@cache
def update_kernel(layer: Layer) -> Callable[..., None]:
    """kernel(x, error, scalars, position, draws, centre, stretch, *moments): Adam along x^T error.

    A few rows of the gradient are made at a time, while what Adam needs for them is fetched.
    """
    code = Writer(11)
    x, error, scalars, *arrays = code.arrays
    weights, gradients = Weights(layer, arrays[:4], scalars), code.scratch(TILE * layer.outputs)
    learner = Learner(weights, arrays[4:], scalars)
    product = Product(1, whole(layer.inputs + 1), pairs(layer.batch), whole(layer.outputs))

    def fetch(start: Value, count: int, d: Value) -> None:
        for stream in learner.streams:
            (stream + start + d * -(-count // product.depth)).prefetch()

    def move(start: Value, lanes: int, number: Value, along: Value) -> list[Value]:
        place, gradient = start + number * LANES, (gradients + number * LANES).load(lanes)
        return learner.move(place, gradient, along)

    def strip(rows: int, number: Value, along: Value) -> list[Value]:
        start = number * (TILE * layer.outputs)
        for panel in panels(layer.outputs, TILE):
            ahead = partial(fetch, start + rows * panel[0][0], rows * len(panel) * LANES)
            tile = product.tile(x + number * TILE, error, rows, panel, ahead)
            _store(tile, panel, gradients, layer.outputs)
        return code.in_pieces(rows * layer.outputs, LANES, partial(move, start), along)

    add_to(scalars, [ALONG], code.in_pieces(layer.inputs + 1, TILE, strip, code.zeros(LANES)))
    return code.finish()
