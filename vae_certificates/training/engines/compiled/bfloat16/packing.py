"""The kernels that round the factors of a layer's products to words.

Rows are padded to whole vectors, and an odd number of them with one more, all with zeros.
"""

from collections.abc import Callable
from functools import cache, partial

from vae_certificates.training.engines.compiled.bfloat16.words import (
    across,
    along,
    transposed,
    whole,
)
from vae_certificates.training.engines.compiled.elementwise import add_to, draw, kl_places
from vae_certificates.training.engines.compiled.layer import Layer, Weights
from vae_certificates.training.engines.compiled.writer import LANES, Array, Value, Writer


@cache
def batch_kernel(batch: int, width: int, ones: bool) -> Callable[..., None]:
    """kernel(x, by_unit, by_image): x in words of two units, and in words of two images.

    With `ones`, x gets a last column of them, which makes the bias one more row of the weights.
    """
    code, room, half = Writer(3), whole(width + ones), LANES // 2
    x, by_unit, by_image = code.arrays

    def load(image: Value, column: Value, lanes: int) -> Value:
        value = (x + image * width + column).load(lanes).padded() if lanes else code.zeros(LANES)
        if lanes == LANES or not ones:
            return value
        order = [LANES if lane == lanes else lane for lane in range(LANES)]
        return value.shuffle(code.zeros(LANES) + 1, order)

    def vector(images: int, pair: Value, lanes: int, number: Value) -> None:
        first = load(pair * 2, number * LANES, lanes)
        second = load(pair * 2 + 1, number * LANES, lanes) if images == 2 else code.zeros(LANES)
        (by_image + pair * room + number * LANES).store(across(first, second))
        words = along(first, second)
        for k in range(images):
            place = (pair * 2 + k) * (room // 2) + number * half
            (by_unit + place).store(words.part(k * half, half))

    def row(images: int, pair: Value) -> None:
        code.loop(width // LANES, partial(vector, images, pair, LANES))
        if room > width - width % LANES:
            vector(images, pair, width % LANES, code.constant(width // LANES))

    code.in_pieces(batch, 2, row)
    return code.finish()


@cache
def weight_kernel(layer: Layer, passes: bool) -> Callable[..., None]:
    """kernel(by_input, by_output, scalars, position, draws, centre, stretch): the step's weights.

    `by_input` is W in words of two inputs. If the layer `passes` its error on, `by_output` is W's
    transpose in words of two outputs. A centred layer adds its terms of the KL to the scalars.
    """
    code = Writer(7)
    by_input, by_output, scalars, *arrays = code.arrays
    weights, drawn = Weights(layer, arrays, scalars), code.scratch(LANES * layer.outputs)
    height, width = whole(layer.inputs + 1), whole(layer.outputs)
    totals = kl_places(layer)

    def square(source: Array, rows: int, block: Value, lanes: int, number: Value) -> None:
        corner = source + number * LANES
        values = [(corner + k * layer.outputs).load(lanes).padded() for k in range(rows)]
        values += [code.zeros(LANES)] * (LANES - rows)
        targets = [(values, by_input + block * (LANES // 2 * width) + number * LANES, width)]
        if passes:
            start = by_output + number * (LANES // 2 * height) + block * LANES
            targets.append((transposed(values), start, height))
        for vectors, start, stride in targets:
            for k in range(LANES // 2):
                (start + k * stride).store(across(vectors[2 * k], vectors[2 * k + 1]))

    def block(rows: int, number: Value, *sums: Value) -> list[Value]:
        start = number * (LANES * layer.outputs)
        source, later = weights.position + start, list(sums)
        if layer.noisy:
            each = partial(draw, weights, start, drawn)
            source, later = drawn, code.in_pieces(rows * layer.outputs, LANES, each, *sums)
        code.in_pieces(layer.outputs, LANES, partial(square, source, rows, number))
        return later

    sums = code.in_pieces(layer.inputs + 1, LANES, block, *[code.zeros(LANES)] * len(totals))
    add_to(scalars, totals, sums)
    return code.finish()
