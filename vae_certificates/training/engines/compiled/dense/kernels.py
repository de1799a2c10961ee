"""The kernels of a layer's two passes. A `sparse` one skips the zeros of x."""

from collections.abc import Callable
from functools import cache, partial

from vae_certificates.training.engines.compiled.dense.products import Ink, Matrix, multiply
from vae_certificates.training.engines.compiled.elementwise import (
    Learner,
    Units,
    add_to,
    draw,
    kl_places,
)
from vae_certificates.training.engines.compiled.layer import ALONG, Layer, Weights
from vae_certificates.training.engines.compiled.writer import LANES, Value, Writer

ROWS, BACKWARD_ROWS = 100, 10  # of the weights, in a block; Adam needs more of the cache


@cache
def forward_kernel(
    layer: Layer, activation: str | None, dropping: bool, sparse: bool, wide: bool
) -> Callable[..., None]:
    """kernel(x, block, out, slopes, uniforms, scalars, *weights): out = x W + bias, then `Units`.

    `block` is room for ROWS rows of W. A centred layer adds its terms of the KL to the scalars.
    """
    code, (batch, inputs, outputs) = Writer(10), layer[:3]
    x, block, out = map(Matrix, code.arrays, (inputs, outputs, outputs))
    units, scalars = Units(activation, dropping, code.arrays[2:6]), code.arrays[5]
    weights, ink = Weights(layer, code.arrays[6:], scalars), Ink(code, batch, outputs, wide)

    def draw_rows(rows: int, first: Value, *sums: Value) -> list[Value]:
        each = partial(draw, weights, first * outputs, block.array)
        return code.in_pieces(rows * outputs, LANES, each, *sums)

    def start(image: Value, lanes: int, number: Value) -> None:
        out.at(image, number * LANES).store(block.at(0, number * LANES).load(lanes))

    def add(rows: int, number: Value, *sums: Value) -> list[Value]:
        later, columns = draw_rows(rows, number * ROWS, *sums), x.from_(0, number * ROWS)
        if sparse:
            code.loop(rows, lambda i: ink.spread(columns.from_(0, i), block.at(i), out))
        else:
            multiply(columns, block, out, (batch, rows, outputs), wide, add=True)
        return later

    def finish(lanes: int, number: Value) -> None:
        units.finish(number * LANES, (out.array + number * LANES).load(lanes))

    places = kl_places(layer)
    sums = draw_rows(1, code.constant(inputs), *[code.zeros(LANES)] * len(places))
    code.loop(batch, lambda image: code.in_pieces(outputs, LANES, partial(start, image)))
    add_to(scalars, places, code.in_pieces(inputs, ROWS, add, *sums))
    if activation:
        code.in_pieces(batch * outputs, LANES, finish)
    return code.finish()


@cache
def backward_kernel(
    layer: Layer, passes: bool, hidden_input: bool, sparse: bool, wide: bool
) -> Callable[..., None]:
    """kernel(x, block, error, below, turned, scalars, *weights, *moments): Adam along x^T error.

    If it `passes` the error on, below = error W^T, times what `below` held for a `hidden_input`.
    That product is made transposed, since a batch is smaller to turn than W. `turned` is room for
    both transposes.
    """
    code, (batch, inputs, outputs) = Writer(14), layer[:3]
    widths = inputs, outputs, outputs, inputs, batch
    x, block, error, below, turned = map(Matrix, code.arrays, widths)
    scalars, passed = code.arrays[5], turned.from_(outputs)
    weights, ink = Weights(layer, code.arrays[6:10], scalars), Ink(code, batch, outputs, wide)
    learner, one = Learner(weights, code.arrays[10:], scalars), code.scratch(1)

    def learn(rows: int, first: Value, along: Value) -> list[Value]:
        def move(lanes: int, number: Value, along: Value) -> list[Value]:
            gradient = (block.array + number * LANES).load(lanes)
            return learner.move(first * outputs + number * LANES, gradient, along)

        return code.in_pieces(rows * outputs, LANES, move, along)

    def update(rows: int, number: Value, along: Value) -> list[Value]:
        first = number * BACKWARD_ROWS
        if passes:
            each = partial(draw, weights, first * outputs, block.array)
            code.in_pieces(rows * outputs, LANES, each)
            multiply(block, turned, passed.from_(first), (rows, outputs, batch), wide, add=False)
        columns = x.from_(0, first)
        if sparse:
            code.loop(rows, lambda i: ink.gather(columns.from_(0, i), error, block.at(i)))
        else:
            multiply(columns.transposed(), error, block, (rows, batch, outputs), wide, add=False)
        return learn(rows, first, along)

    def turn(j: Value, b: Value) -> None:
        turned.at(j, b).store(error.at(b, j).load())

    def turn_back(b: Value, i: Value) -> None:
        value = passed.at(i, b).load()
        below.at(b, i).store(value * below.at(b, i).load() if hidden_input else value)

    if passes:
        code.loop(outputs, lambda j: code.loop(batch, partial(turn, j)))
    along = code.in_pieces(inputs, BACKWARD_ROWS, update, code.zeros(LANES))
    one.store(1.0)
    multiply(Matrix(one, 0, 0), error, block, (1, batch, outputs), wide, add=False)
    add_to(scalars, [ALONG], learn(1, code.constant(inputs), *along))
    if passes:
        code.loop(batch, lambda b: code.loop(inputs, partial(turn_back, b)))
    return code.finish()
