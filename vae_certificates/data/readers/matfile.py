"""The real, dense arrays in a MAT-file of level 5 (what MATLAB 5 to 7 and SciPy write).

After a header of 128 bytes the file is a list of elements, each a type code, a length and data.
A variable is an element, perhaps compressed, that holds elements for its flags, dimensions, name
and values. scipy.io.loadmat is not used because one damaged type code crashes the interpreter
(SciPy 1.17); the tests compare the two readers on files written by MATLAB.
"""

import math
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from gibbsvi.runs import InputError
from vae_certificates.data.limits import MAX_FILE_BYTES, check_size

_BYTE_ORDERS = {b"IM": "<", b"MI": ">"}
_TYPES = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
}
_MATRIX, _COMPRESSED = 14, 15
_NUMERIC_CLASSES = range(6, 16)
_COMPLEX_FLAG = 0x800


def numeric_arrays(data: bytes | bytearray, where: str) -> dict[str, np.ndarray]:
    """The variables by name, in the type they are stored in. Cells and structs are passed over."""
    if data.startswith(b"MATLAB 7.3"):
        raise InputError(f"{where} is in MATLAB's HDF5 format. Save it again with save -v7.")
    order = _BYTE_ORDERS.get(bytes(data[126:128]))
    if order is None:
        raise ValueError("its header is not complete")
    arrays: dict[str, np.ndarray] = {}
    for kind, content in _elements(memoryview(data)[128:], order):
        if kind == _COMPRESSED:
            kind, content = next(_elements(_inflate(content), order))
        if kind != _MATRIX:
            raise ValueError(f"it has an element of type {kind} where a variable should be")
        arrays |= _variable(content, order, where)
    return arrays


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    position = 0
    while position < len(data):
        kind, length = struct.unpack_from(order + "II", data, position)
        if kind >> 16:  # up to four bytes of data are packed into the tag
            kind, length, start, end = kind & 0xFFFF, kind >> 16, position + 4, position + 8
        else:
            start = position + 8
            end = start + length + (0 if kind == _COMPRESSED else -length % 8)
        if start + length > min(end, len(data)):
            raise ValueError("a header claims more data than the file holds")
        yield kind, data[start : start + length]
        position = end


def _inflate(content: memoryview) -> memoryview:
    inflater = zlib.decompressobj()
    data = inflater.decompress(content, MAX_FILE_BYTES)
    if not inflater.eof:
        raise ValueError(f"a variable is cut short, or past the limit of {MAX_FILE_BYTES:,} bytes")
    return memoryview(data)


def _variable(content: memoryview, order: str, where: str) -> dict[str, np.ndarray]:
    """The variable under its name, or nothing if it is not a real, dense array."""
    parts = _elements(content, order)
    (flags,) = struct.unpack_from(order + "I", next(parts)[1])
    if flags & 0xFF not in _NUMERIC_CLASSES or flags & _COMPLEX_FLAG:
        return {}
    (_, dimensions), (_, name), (kind, stored) = parts
    shape = np.frombuffer(dimensions, order + "u4").tolist()
    check_size(f"{where}, by its header", shape)
    if kind not in _TYPES:
        raise ValueError(f"it has numbers of the unknown type {kind}")
    values = np.frombuffer(stored, order + _TYPES[kind])
    if values.size != math.prod(shape):
        raise ValueError(f"a header claims {math.prod(shape):,} values, but holds {values.size:,}")
    return {bytes(name).decode("latin-1"): values.reshape(shape, order="F")}
