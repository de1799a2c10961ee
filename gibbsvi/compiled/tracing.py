"""Find the formula of one row's loss, by watching the operations that torch runs.

Each tensor's storage has a shadow: an array of terms, read through the tensor's own strides. So
indexing, reshaping and writing in place need no rules; only arithmetic does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gibbsvi.compiled.terms import Term, as_term, choose, in_order, sign, where

MAX_TERMS = 400  # beyond this, torch's matrix products are the faster way


class Untraceable(Exception):
    """The loss does something that has no rule here."""


def _times(factor: Term | float, a: Term) -> Term:
    return a if factor == 1 else a * factor


def _power(a: Term, b: Term) -> Term:
    square = a * a
    shortcuts = {1: a, 2: square, 3: square * a, 4: square * square, 0.5: Term("sqrt", a)}
    shortcuts |= {0: as_term(1), -1: 1 / a, -2: 1 / square}
    return (
        shortcuts[b.detail] if b.op == "constant" and b.detail in shortcuts else Term("pow", a, b)
    )


def _limit(comparison: str, a: Term, bound: Term | None) -> Term:
    """The bound where `a` passes it, else `a`. A NaN in either comes through, as in torch."""
    if bound is None:
        return a
    return choose("uno", bound, bound, bound, choose(comparison, a, bound, bound, a))


def _softplus(a: Term, beta: Term | float = 1.0, threshold: Term | float = 20.0) -> Term:
    return choose("ogt", a * beta, threshold, a, Term("log1p", Term("exp", a * beta)) / beta)


def _comparison(name: str) -> Callable[[Term, Term], Term]:
    return lambda a, b: choose(name, a, b, 1, 0)


_at_least, _at_most = partial(_limit, "olt"), partial(_limit, "ogt")
_ELEMENTWISE: dict[str, Callable[..., Term]] = {
    **{name: partial(Term, name) for name in ("mul", "div", "neg", "sqrt", "exp", "expm1")},
    **{name: partial(Term, name) for name in ("log", "log1p", "tanh", "erf", "sin", "cos")},
    **{name: _comparison(f"o{name}") for name in ("lt", "le", "gt", "ge", "eq")},
    "ne": _comparison("une"),
    "add": lambda a, b, alpha=1: a + _times(alpha, b),
    "sub": lambda a, b, alpha=1: a - _times(alpha, b),
    "rsub": lambda a, b, alpha=1: b - _times(alpha, a),
    "pow": _power,
    "abs": partial(Term, "fabs"),
    "sign": sign,
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / Term("sqrt", a),
    "sigmoid": lambda a: choose(
        "olt", a, -700, 0, 1 / (1 + Term("exp", _at_most(-a, as_term(700))))
    ),
    "softplus": _softplus,
    "relu": lambda a: _at_least(a, as_term(0)),
    "clamp": lambda a, min=None, max=None: _at_most(_at_least(a, min), max),
    "clamp_min": _at_least,
    "clamp_max": _at_most,
    "maximum": _at_least,
    "minimum": _at_most,
    "where": where,
    "masked_fill": lambda a, mask, value: where(mask, value, a),
    "logical_and": lambda a, b: where(a, where(b, 1, 0), 0),
    "logical_or": lambda a, b: where(a, 1, where(b, 1, 0)),
    "logical_not": lambda a: where(a, 0, 1),
}
_ON_BOOLEANS = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")}


def _sum(a: np.ndarray, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> np.ndarray:
    return np.asarray(a.sum(tuple(dim) if dim else None, keepdims=keepdim))


def _mean(a: np.ndarray, *arguments: Any, **options: Any) -> np.ndarray:
    total = _sum(a, *arguments, **options)
    return total / (a.size / total.size)


def _pad(a: np.ndarray, widths: list[int], value: float = 0.0) -> np.ndarray:
    pairs = np.reshape(widths + [0] * (2 * a.ndim - len(widths)), (-1, 2))[::-1]
    return np.pad(a, pairs, constant_values=value)


_WHOLE_ARRAY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "mv", "dot", "bmm"), np.matmul),
    **dict.fromkeys(("clone", "_to_copy"), lambda a, **layout: a),
    **dict.fromkeys(("copy", "fill"), lambda a, source, non_blocking=False: source),
    "sum": _sum,
    "mean": _mean,
    "cat": np.concatenate,
    "stack": np.stack,
    "constant_pad_nd": _pad,
}
_VIEWS = ("_unsafe_view", "squeeze", "unsqueeze", "t", "transpose")  # also when done in place
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


class _Shadows(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: dict[int, tuple[Tensor, np.ndarray]] = {}  # the tensor keeps its address

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spares torch the import of its compiler, which takes seconds."""
        return False

    def follows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self.storages

    def _places(self, tensor: Tensor) -> np.ndarray:
        """Where in its storage each element lies."""
        places = np.array(tensor.storage_offset())
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            places = places[..., None] + stride * np.arange(size)
        return places

    def write(self, tensor: Tensor, terms: Any) -> None:
        storage = tensor.untyped_storage()
        if not self.follows(tensor):
            blank = np.full(storage.nbytes() // tensor.element_size(), math.nan, object)
            self.storages[storage.data_ptr()] = (tensor, blank)
        places = self._places(tensor)
        shadow = self.storages[storage.data_ptr()][1]
        shadow[places.ravel()] = np.broadcast_to(np.asarray(terms, object), places.shape).ravel()

    def read(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.read(part) for part in value]
        if not isinstance(value, Tensor):
            return value
        if value.numel() > 4 * MAX_TERMS:
            raise Untraceable("too large")
        if self.follows(value):
            held = self.storages[value.untyped_storage().data_ptr()][1][self._places(value)]
        else:
            held = np.array(value.tolist(), object)
        return np.asarray(np.frompyfunc(as_term, 1, 1)(held), object)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, func.overloadpacket.__name__.rstrip("_")
        inputs = _tensors([*args, *options.values()])
        if func.is_view or name in _VIEWS + _SHAPE_ONLY or not any(map(self.follows, inputs)):
            if func._schema.is_mutable and name not in _VIEWS and self.follows(inputs[0]):
                raise Untraceable(name)
            return func(*args, **options)
        if func._schema.is_mutable and not self.follows(inputs[0]):
            raise Untraceable("writes into a constant")
        terms = self._apply(name, self.read(args), {k: self.read(v) for k, v in options.items()})
        result = func(*args, **options)
        if result.dtype == torch.bool:
            terms = np.frompyfunc(lambda term: where(as_term(term), 1, 0), 1, 1)(terms)
        elif name in _ON_BOOLEANS or not (
            result.dtype == torch.float64 or not any(t.is_floating_point() for t in inputs)
        ):
            raise Untraceable(f"{name} rounds to {result.dtype}")
        self.write(result, terms)
        return result

    def _apply(self, name: str, arguments: list[Any], options: dict[str, Any]) -> Any:
        if name in _WHOLE_ARRAY:
            return _WHOLE_ARRAY[name](*arguments, **options)
        rule = _ELEMENTWISE.get(_ON_BOOLEANS.get(name, name))
        if rule is None:
            raise Untraceable(name)

        def on_numbers(*values: Any) -> Term:
            return rule(*(v if v is None else as_term(v) for v in values), **options)

        return np.frompyfunc(on_numbers, len(arguments), 1)(*arguments)


def trace(loss: Callable[[Tensor, Tensor], Tensor], theta: Tensor, rows: Tensor) -> Term:
    """The loss of the first of some rows (2, k), in terms of "theta" and of that row's "x"."""
    theta, rows = theta.detach().clone(), rows.clone()
    shadows = _Shadows()
    shadows.write(theta, [Term("theta", detail=j) for j in range(len(theta))])
    shadows.write(rows, Term("another row"))
    shadows.write(rows[0], [Term("x", detail=j) for j in range(rows.shape[1])])
    with shadows:
        losses = loss(theta, rows)
    result = shadows.read(losses)[0]
    needed = in_order([result])
    if len(needed) > MAX_TERMS or any(term.op == "another row" for term in needed):
        raise Untraceable("too long, or not a function of one row")
    return result
