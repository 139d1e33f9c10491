"""Field types shared by all results, and their binary form."""

import struct
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from observer.results.splicing import Piece, spliced

MSGPACK = "application/msgpack"

_NUMBER_OR_NON_FINITE = {"type": ["number", "string"], "pattern": "^(NaN|-?Infinity)$"}
Number = Annotated[float, msgspec.Meta(extra_json_schema=_NUMBER_OR_NON_FINITE)]
"""A float that may be non-finite. JSON spells those "NaN", "Infinity" and "-Infinity"."""
Integers = Annotated[np.ndarray, msgspec.Meta(extra_json_schema={"type": "array", "items": {"type": "integer"}})]
Numbers = Annotated[np.ndarray, msgspec.Meta(extra_json_schema={"type": "array", "items": _NUMBER_OR_NON_FINITE})]

_ARRAY_TYPES = {1: "<i8", 2: "<f8"}
_EXT_32 = struct.Struct(">BIb")
"""Opens a MessagePack extension value: 0xC9, its length and its type."""


class Items[T](msgspec.Struct):
    items: list[T]


def packed_pieces(result: object) -> list[Piece]:
    """MessagePack, with each array as one extension value, so that a long series costs no per-point work."""
    return list(spliced(result, msgspec.msgpack.encode, _pack_numpy, _pack_in_place))


def unpack[T](data: bytes | msgspec.Raw, result_type: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=result_type, ext_hook=_unpack_array, dec_hook=lambda _, value: value)


def _pack_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else msgspec.msgpack.Ext(*_code_and_bytes(value))


def _pack_in_place(array: np.ndarray) -> Iterator[Piece]:
    code, data = _code_and_bytes(array)
    yield _EXT_32.pack(0xC9, len(data), code)
    yield data


def _code_and_bytes(array: np.ndarray) -> tuple[int, memoryview]:
    code = 2 if array.dtype.kind == "f" else 1
    return code, np.ascontiguousarray(array, _ARRAY_TYPES[code]).data.cast("B")


def _unpack_array(code: int, data: memoryview) -> np.ndarray:
    # The copy is aligned and writable.
    return np.frombuffer(data, _ARRAY_TYPES[code]).copy()
