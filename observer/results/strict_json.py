"""Results as JSON that every parser accepts."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from observer.results.splicing import Piece, spliced

_NON_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}
# A MessagePack float64 whose exponent is all ones. Other bytes look the same about once in half a megabyte.
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_BLOCK_ITEMS = 64
_BLOCK_NUMBERS = 1 << 14


def strict_json(result: object) -> bytes:
    """JSON has no NaN or infinity, so they are written as the strings that JavaScript's `Number` reads."""
    return b"".join(json_pieces(result))


def json_pieces(result: object) -> Iterator[Piece]:
    """`strict_json`, with long arrays written as they are asked for."""
    return spliced(_spell_if_needed(result), msgspec.json.encode, _spell_numpy, _array_pieces)


def _array_pieces(array: np.ndarray) -> Iterator[Piece]:
    for start in range(0, len(array), _BLOCK_NUMBERS):
        text = msgspec.json.encode(_spell_numpy(array[start : start + _BLOCK_NUMBERS]))
        yield (b"," if start else b"[") + memoryview(text)[1:-1]
    yield b"]"


def _spell_if_needed(value: Any) -> Any:
    # Traversing every result instead makes listing 1,000 runs take 1.3 times the CPU time, and 10,000 metrics 1.5.
    packed = msgspec.msgpack.encode(value, enc_hook=_scalars_alone)
    return _spell_non_finite(value) if _PACKED_NON_FINITE.search(packed) else value


def _scalars_alone(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else None


def _spell_non_finite(value: Any) -> Any:
    """Arrays are left to the encoder's hook."""
    if value is None or type(value) in (int, str, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _NON_FINITE.get(value, "NaN")
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        if config.array_like:
            return _spell_non_finite(msgspec.structs.astuple(value))
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return _spell_non_finite(tag | msgspec.structs.asdict(value))
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) <= _BLOCK_ITEMS:
            return [_spell_non_finite(item) for item in value]
        # One find, true or false, then costs a walk of its block alone.
        blocks = (value[start : start + _BLOCK_ITEMS] for start in range(0, len(value), _BLOCK_ITEMS))
        return [item for block in blocks for item in _spell_if_needed(block)]
    return _spell_non_finite(value.item()) if isinstance(value, np.generic) else value


def _spell_numpy(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return _spell_non_finite(value)
    listed = value.tolist()
    for index in np.flatnonzero(~np.isfinite(value)).tolist():
        listed[index] = _spell_non_finite(listed[index])
    return listed
