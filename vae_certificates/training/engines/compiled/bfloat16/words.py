"""Vectors of bfloat16 pairs, and the tile of a matrix product that is made of them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from vae_certificates.training.engines.compiled.layer import Panel
from vae_certificates.training.engines.compiled.writer import FLOAT, LANES, Array, Value


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


WORDS, HALVES = ir.VectorType(FLOAT, LANES), ir.VectorType(_BFloat(), 2 * LANES)
ALTERNATING = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]


def whole(count: int) -> int:
    """The room for so many numbers in whole vectors."""
    return count + -count % LANES


def pairs(count: int) -> int:
    return (count + 1) // 2


def _rounded(first: Value, second: Value) -> Value:
    return first.code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", HALVES, second.raw, first.raw)


def along(first: Value, second: Value) -> Value:
    """Words of neighbouring lanes: those of `first`, then those of `second`."""
    return _rounded(first, second).seen_as(WORDS)


def across(first: Value, second: Value) -> Value:
    """Words of the same lane of two vectors."""
    both = _rounded(first, second)
    return both.shuffle(both, ALTERNATING).seen_as(WORDS)


def transposed(rows: list[Value]) -> list[Value]:
    """A square of LANES vectors. Each round rotates the bits of (row, lane) by one place."""
    half, orders = LANES // 2, (ALTERNATING[:LANES], ALTERNATING[LANES:])
    for _ in range(half.bit_length()):
        rows = [rows[k].shuffle(rows[k + half], order) for k in range(half) for order in orders]
    return rows


class Product(NamedTuple):
    """Left word (i, d) is at i * row + d * step, and right word (d, j) at d * width + j.

    Sum (i, j) goes to i * stride + j.
    """

    row: int
    step: int
    depth: int
    width: int
    stride: int

    def tile(
        self,
        left: Array,
        right: Array,
        target: Array,
        rows: int,
        panel: Panel,
        wanted: Sequence[Array] = (),
    ) -> None:
        """Store a panel of the first rows. It reads whole vectors, and stores only the panel's.

        Meanwhile as many numbers as it stores are fetched from the start of each `wanted` array.
        Its sums need nearly all registers, so it runs apart from the constants of its caller.
        """
        left.code.apart(partial(self._tile, rows, panel), left, right, target, *wanted)

    def _tile(self, rows: int, panel: Panel, *arrays: Array) -> None:
        left, right, target, *wanted = arrays
        code, pace = left.code, -(-rows * len(panel) * LANES // self.depth)

        def add(d: Value, *sums: Value) -> list[Value]:
            vectors = [(right + d * self.width + at).load(LANES).seen_as(HALVES) for at, _ in panel]
            factors = []
            for i in range(rows):
                word = code.broadcast((left + d * self.step + i * self.row).load().raw, WORDS)
                factors += [(Value(code, word).seen_as(HALVES), vector) for vector in vectors]
            later = [
                code.call("llvm.x86.avx512bf16.dpbf16ps.512", WORDS, total.raw, a.raw, b.raw)
                for total, (a, b) in zip(sums, factors, strict=True)
            ]
            for stream in wanted:  # last, or LLVM loads all factors at once and spills the sums
                (stream + d * pace).prefetch()
            return later

        sums = iter(code.loop(self.depth, add, *[code.zeros(LANES)] * (rows * len(panel))))
        for i in range(rows):
            for column, lanes in panel:
                (target + (i * self.stride + column)).store(next(sums).part(0, lanes))
