"""Writing a function of float32 arrays in LLVM, with Python's operators."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir

from gibbsvi.machine_code import assemble

FLOAT, INTEGER, POINTER = ir.FloatType(), ir.IntType(64), ir.PointerType()
_SMALL = ir.IntType(32)
_LN2_HIGH = 0.693359375  # so few digits that its multiples are exact
_ROUNDER = 1.5 * 2**23 + 127  # adding it to n leaves the exponent field of 2^n in the low bits
LANES = 16  # floats in a vector, and in a cache line


@dataclass(frozen=True)
class Value:
    """An integer, a float or a vector of floats. A scalar beside a vector is broadcast."""

    code: Writer
    raw: Any

    def _apply(self, name: str, other: Value | float) -> Value:
        left, right = self.raw, self.code.constant(other, self.raw.type).raw
        if left.type == INTEGER:
            return Value(self.code, getattr(self.code.builder, name)(left, right))
        left, right = self.code.broadcast(left, right.type), self.code.broadcast(right, left.type)
        operation = getattr(self.code.builder, f"f{name}")
        return Value(self.code, operation(left, right, flags=("contract",)))

    def __add__(self, other: Value | float) -> Value:
        return self._apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._apply("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._apply("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("div", other)

    def __mod__(self, other: int) -> Value:
        return Value(self.code, self.code.builder.urem(self.raw, INTEGER(other)))

    def apply(self, function: str) -> Value:
        """One of LLVM's functions of a vector: "sqrt", "fabs", or "log", which is slow."""
        name = f"llvm.{function}.v{self.raw.type.count}f32"
        return self.code.call(name, self.raw.type, self.raw)

    def exp(self) -> Value:
        """For a vector within +-80: 2^n exp(r) with |r| <= log(2)/2, by Taylor's series."""
        builder, integers = self.code.builder, ir.VectorType(_SMALL, self.raw.type.count)
        rounded = self * (1 / math.log(2)) + _ROUNDER
        n = rounded - _ROUNDER
        r = self - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
        series = r * (1 / math.factorial(7))
        for k in range(6, 0, -1):
            series = (series + 1 / math.factorial(k)) * r
        power = builder.shl(builder.bitcast(rounded.raw, integers), integers([23] * integers.count))
        return (series + 1) * Value(self.code, builder.bitcast(power, self.raw.type))

    def sum(self) -> Value:
        """The sum of a vector's lanes."""
        name = f"llvm.vector.reduce.fadd.v{self.raw.type.count}f32"
        return self.code.call(name, FLOAT, FLOAT(-0.0), self.raw, flags=("reassoc",))

    @property
    def lanes(self) -> int:
        return int(self.raw.type.count)

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        """These lanes of this vector followed by the `other`."""
        mask = ir.VectorType(_SMALL, len(order))(list(order))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, mask))

    def part(self, first: int, lanes: int) -> Value:
        return self.shuffle(self, range(first, first + lanes))

    def padded(self) -> Value:
        """A vector, with zeros after it up to LANES."""
        order = [min(lane, self.lanes) for lane in range(LANES)]
        return self.shuffle(self.code.zeros(self.lanes), order)

    def seen_as(self, kind: Any) -> Value:
        """The same bits as another type."""
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def clamp(self, limit: float) -> Value:
        """A vector brought within +-limit. NaN stays NaN."""
        edge = self.code.zeros(self.lanes) + limit
        low = self.test(">", limit).choose(edge, self)
        return low.test("<", -limit).choose(edge * -1, low)

    def test(self, relation: str, other: Value | float) -> Value:
        """A comparison. As in Python, only != holds for NaN."""
        builder, right = self.code.builder, self.code.constant(other, self.raw.type).raw
        compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        compare = builder.icmp_signed if self.raw.type == INTEGER else compare
        return Value(
            self.code, compare(relation, self.raw, self.code.broadcast(right, self.raw.type))
        )

    def choose(self, yes: Value, no: Value | float) -> Value:
        """`yes` where this comparison holds, and `no` elsewhere."""
        other = self.code.broadcast(self.code.constant(no, yes.raw.type).raw, yes.raw.type)
        return Value(self.code, self.code.builder.select(self.raw, yes.raw, other))


@dataclass(frozen=True)
class Array:
    """Memory, from some element on."""

    code: Writer
    raw: Any
    element: Any = FLOAT

    def __add__(self, offset: Value | int) -> Array:
        index = [self.code.constant(offset).raw]
        place = self.code.builder.gep(self.raw, index, source_etype=self.element)
        return Array(self.code, place, self.element)

    def load(self, lanes: int | None = None) -> Value:
        kind = self.element if lanes is None else ir.VectorType(self.element, lanes)
        return Value(self.code, self.code.builder.load(self.raw, align=4, typ=kind))

    def unless(self, condition: Value, other: Array) -> Array:
        """This array, or `other` if the condition holds."""
        return Array(self.code, self.code.builder.select(condition.raw, other.raw, self.raw))

    def store(self, value: Value | float) -> None:
        self.code.builder.store(self.code.constant(value, self.element).raw, self.raw, align=4)

    def prefetch(self) -> None:
        """Start bringing this line into the L2 cache. It is harmless past the array's end."""
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self.raw, *map(_SMALL, (0, 2, 1)))


class Places:
    """A list of the places where a row or a column of a matrix is not zero."""

    def __init__(self, code: Writer, length: int) -> None:
        self.code, self.length = code, length
        self.list = code.scratch(length, _SMALL)

    def __getitem__(self, entry: Value) -> Value:
        return Value(self.code, self.code.builder.zext((self.list + entry).load().raw, INTEGER))

    def find(self, numbers: Array) -> Value:
        """List those among `length` consecutive numbers, a vector at a time, and count them."""
        code, builder, count = self.code, self.code.builder, self.code.constant(0)
        for start in range(0, self.length, LANES):
            lanes = min(LANES, self.length - start)
            wanted = (numbers + start).load(lanes).padded().test("!=", 0).raw
            places = ir.VectorType(_SMALL, LANES)(list(range(start, start + LANES)))
            end = (self.list + count).raw
            code.call(f"llvm.masked.compressstore.v{LANES}i32", ir.VoidType(), places, end, wanted)
            bits = builder.zext(builder.bitcast(wanted, ir.IntType(LANES)), INTEGER)
            count += Value(code, builder.ctpop(bits))
        return count


class Writer:
    """One function, whose arguments are the addresses of `arrays` arrays."""

    def __init__(self, arrays: int, module: Any = None) -> None:
        self.module = ir.Module() if module is None else module
        kind = ir.FunctionType(ir.VoidType(), [POINTER] * arrays)
        self.function = ir.Function(self.module, kind, self.module.get_unique_name("kernel"))
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arrays = [Array(self, argument) for argument in self.function.args]

    def constant(self, value: Value | float, like: Any = INTEGER) -> Value:
        return (
            value
            if isinstance(value, Value)
            else Value(self, getattr(like, "element", like)(value))
        )

    def zeros(self, lanes: int) -> Value:
        return Value(self, ir.VectorType(FLOAT, lanes)(None))

    def broadcast(self, raw: Any, like: Any) -> Any:
        if raw.type != FLOAT or like == FLOAT:
            return raw
        first = self.builder.insert_element(like(None), raw, _SMALL(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_SMALL, like.count)(None))

    def scratch(self, count: int, element: Any = FLOAT) -> Array:
        """Memory on the stack. Ask for it before any loop."""
        memory = self.builder.alloca(element, count)
        memory.align, memory.type = 64, POINTER
        return Array(self, memory, element)

    def call(self, name: str, result: Any, *arguments: Any, flags: Sequence[str] = ()) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(function, arguments, fastmath=flags))

    def loop(
        self, count: Value | int, body: Callable[..., Sequence[Value] | None], *carried: Value
    ) -> list[Value]:
        """`for i in range(count): carried = body(i, *carried)`; gives the last `carried`."""
        builder, before = self.builder, self.builder.block
        head, inside, after = (self.function.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        first = [self.constant(0), *carried]
        index, *current = (Value(self, builder.phi(value.raw.type)) for value in first)
        builder.cbranch(index.test("<", count).raw, inside, after)
        builder.position_at_end(inside)
        results = body(index, *current) or []
        for now, start, then in zip([index, *current], first, [index + 1, *results], strict=True):
            now.raw.add_incoming(start.raw, before)
            now.raw.add_incoming(then.raw, builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        return current

    def in_pieces(
        self, count: int, size: int, body: Callable[..., Sequence[Value] | None], *carried: Value
    ) -> list[Value]:
        """`loop` over `count` things, `size` at a time: body(things, piece's number, *carried)."""
        later = self.loop(count // size, partial(body, size), *carried)
        if count % size:
            return list(body(count % size, self.constant(count // size), *later) or [])
        return later

    def apart(self, body: Callable[..., None], *arrays: Array) -> None:
        """Run body(*arrays) in a function of its own, where it has every register to itself."""
        inner = Writer(len(arrays), self.module)
        body(*inner.arrays)
        inner.builder.ret_void()
        self.builder.call(inner.function, [array.raw for array in arrays])

    def run(self, kernel: Any, *arrays: Array | int) -> None:
        """Call a finished kernel, which must outlive this one. An integer is a fixed address."""
        kind = ir.FunctionType(ir.VoidType(), [POINTER] * len(arrays))
        start = INTEGER(kernel.engine.get_function_address("kernel"))
        given = [a.raw if isinstance(a, Array) else INTEGER(a).inttoptr(POINTER) for a in arrays]
        self.builder.call(self.builder.inttoptr(start, kind.as_pointer()), given)

    def finish(self) -> Callable[..., None]:
        """The machine code. It checks nothing: the caller answers for the arrays' sizes."""
        self.builder.ret_void()
        engine = assemble(str(self.module))
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(self.arrays))
        function = signature(engine.get_function_address("kernel"))
        function.engine = engine  # type: ignore[attr-defined]  # which owns the code
        return function
