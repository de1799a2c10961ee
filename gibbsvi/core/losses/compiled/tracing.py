"""Find the formula of one row's loss, by watching the operations that torch runs.

Each tensor's storage has a shadow: an array of terms, read through the tensor's own strides. So
indexing, reshaping and writing in place need no rules; only arithmetic does.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gibbsvi.core.losses.compiled.operations import ELEMENTWISE
from gibbsvi.core.losses.compiled.terms import Term, as_term, in_order, product, where

MAX_TERMS = 400  # beyond this, torch's matrix products are the faster way


class Untraceable(Exception):
    """The loss does something that has no rule here."""


_ON_BOOLEANS = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")}


def _sum(a: np.ndarray, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> np.ndarray:
    return np.asarray(a.sum(tuple(dim) if dim else None, keepdims=keepdim))


def _mean(a: np.ndarray, *arguments: Any, **options: Any) -> np.ndarray:
    total = _sum(a, *arguments, **options)
    return total / (a.size / total.size)


def _matmul(a: np.ndarray, b: np.ndarray) -> Any:
    """The products inside a sum may be fused with it, as in BLAS. A lone one is rounded."""
    rounded = np.frompyfunc(lambda t: product(*t.arguments) if t.op == "mul" else t, 1, 1)
    return rounded(a @ b)


def _pad(a: np.ndarray, widths: list[int], value: float = 0.0) -> np.ndarray:
    pairs = np.reshape(widths + [0] * (2 * a.ndim - len(widths)), (-1, 2))[::-1]
    return np.pad(a, pairs, constant_values=value)


_WHOLE_ARRAY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "mv", "dot", "bmm"), _matmul),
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
    def __init__(self, sloped: bool) -> None:
        super().__init__()
        self.sloped = sloped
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
            raise Untraceable("a tensor is too large")
        if self.follows(value):
            held = self.storages[value.untyped_storage().data_ptr()][1][self._places(value)]
        else:
            held = np.array(value.tolist(), object)
        return np.asarray(np.frompyfunc(as_term, 1, 1)(held), object)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, func.overloadpacket.__name__.rstrip("_")
        inputs = _tensors([*args, *options.values()])
        if self.sloped and (name == "detach" or not torch.is_grad_enabled()):
            self._refuse_theta(inputs)
        if func.is_view or name in _VIEWS + _SHAPE_ONLY or not any(map(self.follows, inputs)):
            if func._schema.is_mutable and name not in _VIEWS and self.follows(inputs[0]):
                raise Untraceable(f"{name} writes in place")
            return func(*args, **options)
        if func._schema.is_mutable and not self.follows(inputs[0]):
            raise Untraceable("the loss writes into a constant")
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

    def _refuse_theta(self, inputs: list[Tensor]) -> None:
        for tensor in filter(self.follows, inputs):
            if any(term.reads_theta for term in self.read(tensor).flat):
                raise Untraceable("the loss cuts the gradient, or has its own")

    def _apply(self, name: str, arguments: list[Any], options: dict[str, Any]) -> Any:
        if name in _WHOLE_ARRAY:
            return _WHOLE_ARRAY[name](*arguments, **options)
        rule = ELEMENTWISE.get(_ON_BOOLEANS.get(name, name))
        if rule is None:
            raise Untraceable(f"there is no rule for {name}")

        def on_numbers(*values: Any) -> Term:
            return rule(*(v if v is None else as_term(v) for v in values), **options)

        return np.frompyfunc(on_numbers, len(arguments), 1)(*arguments)


def trace(
    loss: Callable[[Tensor, Tensor], Tensor], theta: Tensor, rows: Tensor, sloped: bool
) -> Term:
    """The loss of the first of some rows (2, k), in terms of "theta" and of that row's "x".

    `sloped` says that the formula's gradient must be autograd's too.
    """
    theta, rows = theta.detach().clone(), rows.clone()
    shadows = _Shadows(sloped)
    shadows.write(theta, [Term("theta", detail=j) for j in range(len(theta))])
    shadows.write(rows, Term("another row"))
    shadows.write(rows[0], [Term("x", detail=j) for j in range(rows.shape[1])])
    with torch.enable_grad(), shadows:
        losses = loss(theta, rows)
    result = shadows.read(losses)[0]
    needed = [term for term in in_order([result]) if term.op != "with slopes"]
    if len(needed) > MAX_TERMS or any(term.op == "another row" for term in needed):
        raise Untraceable("the formula is too long, or not a function of one row")
    return result
