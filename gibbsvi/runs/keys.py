"""Keys and seeds that depend on values alone: not on order, process, machine or grid position."""

import hashlib
import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any


def canonical(value: object) -> Any:
    """`value` as plain JSON data in which equal settings are spelt alike.

    Tuples become lists, 1.0 becomes 1, and a numpy array becomes its type, shape and checksum.
    """
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            return {"float": repr(float(value))}
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"Keys must be text, but these are {list(value)!r}.")
        return {key: canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    numpy = sys.modules.get("numpy")  # without the import, `value` cannot be one of its objects
    if numpy is not None and isinstance(value, numpy.generic):
        return canonical(value.item())
    if numpy is not None and isinstance(value, numpy.ndarray):
        if value.dtype.hasobject:
            return canonical(value.tolist())
        little = numpy.ascontiguousarray(value, dtype=value.dtype.newbyteorder("<"))
        checksum = hashlib.sha256(little.reshape(-1).view("u1")).hexdigest()
        return {"array": checksum, "dtype": little.dtype.str, "shape": list(value.shape)}
    raise TypeError(f"A {type(value).__name__} cannot be part of a key; give plain JSON data.")


def digest(value: object) -> str:
    """The SHA-256 of `value`'s canonical JSON, in hexadecimal."""
    text = json.dumps(canonical(value), separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def derive_seed(*values: object) -> int:
    """A seed in [0, 2^63) from `values`. Different values give unrelated seeds."""
    return int(digest(values)[:16], 16) >> 1
