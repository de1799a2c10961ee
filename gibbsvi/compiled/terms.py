"""Formulas in real numbers, and their derivatives. True and false are 1 and 0."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_births = itertools.count()


class Term:
    """An operation on other terms. Calling `Term` with plain numbers makes constants of them.

    `detail` is a constant's value, the position of a "theta" or "x", or the comparison by which
    "choose" (left, right, then, otherwise) decides.
    """

    __slots__ = ("arguments", "born", "detail", "op", "reads_row", "reads_theta")

    def __init__(self, op: str, *arguments: Term | float, detail: Any = None) -> None:
        self.op, self.detail = op, detail
        self.arguments: tuple[Term, ...] = tuple(as_term(argument) for argument in arguments)
        self.reads_row: bool = op == "x" or any(a.reads_row for a in self.arguments)
        self.reads_theta: bool = op == "theta" or any(a.reads_theta for a in self.arguments)
        self.born = next(_births)

    def __add__(self, other: Term | float) -> Term:
        return Term("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return Term("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return Term("sub", other, self)

    def __mul__(self, other: Term | float) -> Term:
        return Term("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return Term("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return Term("div", other, self)

    def __neg__(self) -> Term:
        return Term("neg", self)

    __radd__, __rmul__ = __add__, __mul__


def as_term(value: Term | float) -> Term:
    return value if isinstance(value, Term) else Term("constant", detail=float(value))


def choose(comparison: str, *arguments: Term | float) -> Term:
    """(left, right, then, otherwise), by one of LLVM's comparisons, such as "olt" for <."""
    return Term("choose", *arguments, detail=comparison)


def where(condition: Term, then: Term | float, otherwise: Term | float) -> Term:
    outcomes = [(term.op, term.detail) for term in condition.arguments[2:]]
    if outcomes == [("constant", 1.0), ("constant", 0.0)]:
        return choose(condition.detail, *condition.arguments[:2], then, otherwise)
    return choose("une", condition, 0, then, otherwise)


def sign(a: Term) -> Term:
    return choose("ogt", a, 0, 1, choose("olt", a, 0, -1, 0))


def in_order(results: Iterable[Term]) -> list[Term]:
    """Every term that some results need, each after its arguments."""
    found, waiting = set(), list(results)
    while waiting:
        term = waiting.pop()
        if term not in found:
            found.add(term)
            waiting.extend(term.arguments)
    return sorted(found, key=lambda term: term.born)


# (the slope with respect to the result, the result, *arguments) -> slopes for the arguments
_CHAIN_RULES: dict[str, Callable[..., Sequence[Term | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "pow": lambda g, y, a, b: (g * b * Term("pow", a, b - 1), g * y * Term("log", a)),
    "neg": lambda g, y, a: (-g,),
    "fabs": lambda g, y, a: (g * sign(a),),
    "sqrt": lambda g, y, a: (g / (2 * y),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * Term("exp", -a * a),),
    "sin": lambda g, y, a: (g * Term("cos", a),),
    "cos": lambda g, y, a: (-g * Term("sin", a),),
    "choose": lambda g, y, left, right, then, otherwise: (
        None,
        None,
        choose(y.detail, left, right, g, 0),
        choose(y.detail, left, right, 0, g),
    ),
}


def gradient(result: Term, size: int) -> list[Term]:
    """The slopes of a formula in each coordinate of theta, by reverse accumulation."""
    slopes, of_theta = {result: as_term(1)}, [as_term(0)] * size
    for term in reversed(in_order([result])):
        if term not in slopes or not term.reads_theta:
            continue
        if term.op == "theta":
            of_theta[term.detail] = slopes[term]
            continue
        parts = _CHAIN_RULES[term.op](slopes[term], term, *term.arguments)
        for argument, part in zip(term.arguments, parts, strict=True):
            if part is not None:
                slopes[argument] = slopes[argument] + part if argument in slopes else part
    return of_theta
