"""Matrix products in float32, in tiles that fit the CPU's registers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from vae_certificates.training.engines.compiled.layer import TILE, panels
from vae_certificates.training.engines.compiled.writer import (
    INTEGER,
    LANES,
    Array,
    Value,
    Writer,
)


class Matrix(NamedTuple):
    """Entry (i, j) is at i * down + j * across."""

    array: Array
    down: int
    across: int = 1

    def at(self, i: Value | int, j: Value | int = 0) -> Array:
        return self.array + i * self.down + j * self.across

    def from_(self, i: Value | int, j: Value | int = 0) -> "Matrix":
        return self._replace(array=self.at(i, j))

    def transposed(self) -> "Matrix":
        return Matrix(self.array, self.across, self.down)


def _vectors(columns: int) -> list[tuple[int, int]]:
    return panels(columns, columns)[0]


def multiply(
    left: Matrix, right: Matrix, out: Matrix, shape: tuple[int, int, int], wide: bool, add: bool
) -> None:
    """out = left @ right, or += to `add`, for shape (rows, depth, columns).

    A tile is TILE vectors across with the `wide` registers of AVX-512, and one with AVX2.
    """
    (height, depth, width), code, size = shape, out.array.code, LANES * (TILE if wide else 1)

    def tile(columns: int, first: Value, rows: int, number: Value) -> None:
        vectors, corner = _vectors(columns), out.from_(number * TILE, first)
        strip, strand = left.from_(number * TILE), right.from_(0, first)
        cells = [(corner.at(i, j), lanes) for i in range(rows) for j, lanes in vectors]

        def step(d: Value, *sums: Value) -> list[Value]:
            row = [strand.at(d, j).load(lanes) for j, lanes in vectors]
            column = [strip.at(i, d).load() for i in range(rows)]
            pairs = [(vector, factor) for factor in column for vector in row]
            return [total + a * b for total, (a, b) in zip(sums, pairs, strict=True)]

        starts = [cell.load(lanes) if add else code.zeros(lanes) for cell, lanes in cells]
        for (cell, _), total in zip(cells, code.loop(depth, step, *starts), strict=True):
            cell.store(total)

    def panel(columns: int, number: Value) -> None:
        code.in_pieces(height, TILE, partial(tile, columns, number * size))

    code.in_pieces(width, size, panel)


class Ink:
    """Products with a batch x that is mostly zeros, one column of it at a time."""

    def __init__(self, code: Writer, batch: int, width: int, wide: bool) -> None:
        self.code, self.batch, self.width = code, batch, width
        self.images, self.size = code.scratch(batch, INTEGER), LANES * TILE * (3 if wide else 1)

    def spread(self, x: Matrix, weights: Array, out: Matrix) -> None:
        """out[b] += x[b, 0] weights."""

        def panel(count: Value, columns: int, number: Value) -> None:
            places = [(number * self.size + j, lanes) for j, lanes in _vectors(columns)]
            row = [(weights + j).load(lanes) for j, lanes in places]

            def image(entry: Value) -> None:
                b = (self.images + entry).load()
                factor = x.at(b).load()
                for (j, lanes), vector in zip(places, row, strict=True):
                    out.at(b, j).store(out.at(b, j).load(lanes) + vector * factor)

            self.code.loop(count, image)

        self._each_panel(x, panel)

    def gather(self, x: Matrix, error: Matrix, out: Array) -> None:
        """out = the sum of x[b, 0] error[b]."""

        def panel(count: Value, columns: int, number: Value) -> None:
            vectors, part = _vectors(columns), error.from_(0, number * self.size)

            def image(entry: Value, *sums: Value) -> list[Value]:
                b = (self.images + entry).load()
                factor, row = x.at(b).load(), [part.at(b, j).load(lanes) for j, lanes in vectors]
                return [total + each * factor for total, each in zip(sums, row, strict=True)]

            sums = self.code.loop(count, image, *(self.code.zeros(lanes) for _, lanes in vectors))
            for (j, _), total in zip(vectors, sums, strict=True):
                (out + number * self.size + j).store(total)

        self._each_panel(x, panel)

    def _each_panel(self, x: Matrix, panel: Callable[[Value, int, Value], None]) -> None:
        def note(b: Value, count: Value) -> list[Value]:
            (self.images + count).store(b)
            return [x.at(b).load().test("!=", 0).choose(count + 1, count)]

        (count,) = self.code.loop(self.batch, note, self.code.constant(0))
        self.code.in_pieces(self.width, self.size, partial(panel, count))
