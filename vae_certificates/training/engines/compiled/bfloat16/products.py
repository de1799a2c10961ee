"""The kernels of a layer's three products, whose factors `packing.py` has made."""

import itertools
from collections.abc import Callable, Sequence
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

STRIP = 3 * TILE  # rows of the gradient made at a time: their tiles share a panel in the L1 cache


def _each_image(
    left: Array,
    right: Array,
    shape: tuple[int, int, int],
    width: int,
    finish: Callable[[Value, Value], None],
    streams: Sequence[Array],
) -> None:
    """For shape (images, depth, columns), call finish(place, vector) on all of left @ right.

    The `streams` are the arrays that `finish` touches. A tile's part of them is fetched beforehand.
    """
    images, depth, columns = shape
    product = Product(whole(depth) // 2, 1, pairs(depth), width, TILE * LANES)
    sums = left.code.scratch(TILE * TILE * LANES)

    def tile(panel: Panel, rows: int, number: Value) -> None:
        start, count = panel[0][0], sum(lanes for _, lanes in panel)
        for stream, row, (column, _) in itertools.product(streams, range(rows), panel):
            (stream + number * (TILE * columns) + (row * columns + column)).prefetch()
        product.tile(left + number * (TILE * product.row), right, sums + -start, rows, panel)

        def vector(row: Value, lanes: int, k: Value) -> None:
            value = (sums + (row * TILE + k) * LANES).load(lanes)
            finish((number * TILE + row) * columns + k * LANES + start, value)

        left.code.loop(rows, lambda row: left.code.in_pieces(count, LANES, partial(vector, row)))

    for panel in panels(columns, TILE):
        left.code.in_pieces(images, TILE, partial(tile, panel))


@cache
def forward_kernel(layer: Layer, activation: str | None, dropping: bool) -> Callable[..., None]:
    """kernel(x, weights, out, slopes, uniforms, scalars): out = x W + bias.

    With an `activation`, that and any dropout follow, and `slopes` gets their derivative.
    """
    code = Writer(6)
    x, weights, *arrays = code.arrays
    units = Units(activation, dropping, arrays)
    shape = layer.batch, layer.inputs + 1, layer.outputs
    _each_image(x, weights, shape, whole(layer.outputs), units.finish, units.streams)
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
    _each_image(error, weights, shape, whole(layer.inputs + 1), finish, [below])
    return code.finish()


@cache
def update_kernel(layer: Layer) -> Callable[..., None]:
    """kernel(x, error, scalars, position, draws, centre, stretch, *moments): Adam along x^T error.

    While a strip of the gradient is made, what Adam needs for it is fetched.
    """
    code = Writer(11)
    x, error, scalars, *arrays = code.arrays
    weights, gradients = Weights(layer, arrays[:4], scalars), code.scratch(STRIP * layer.outputs)
    learner = Learner(weights, arrays[4:], scalars)
    height, width = whole(layer.inputs + 1), whole(layer.outputs)
    product = Product(1, height, pairs(layer.batch), width, layer.outputs)

    def move(start: Value, lanes: int, number: Value, along: Value) -> list[Value]:
        place, gradient = start + number * LANES, (gradients + number * LANES).load(lanes)
        return learner.move(place, gradient, along)

    def strip(rows: int, number: Value, along: Value) -> list[Value]:
        start = number * (STRIP * layer.outputs)

        def tile(panel: Panel, count: int, k: Value) -> None:
            fetched = start + rows * panel[0][0] + k * (TILE * len(panel) * LANES)
            wanted = [stream + fetched for stream in learner.streams]
            target = gradients + k * (TILE * layer.outputs)
            product.tile(x + number * STRIP + k * TILE, error, target, count, panel, wanted)

        for panel in panels(layer.outputs, TILE):
            code.in_pieces(rows, TILE, partial(tile, panel))
        return code.in_pieces(rows * layer.outputs, LANES, partial(move, start), along)

    add_to(scalars, [ALONG], code.in_pieces(layer.inputs + 1, STRIP, strip, code.zeros(LANES)))
    return code.finish()
