"""Keeps the samples whose size grows with the model within the limit for one journal record."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import msgspec

from observer.limits import MAX_RECORD_BYTES
from observer.operators import OperatorProfile

# The rest of the record is for the sample's own fields, and a note.
_MAX_BODY_BYTES = MAX_RECORD_BYTES - (64 << 10)


def split_rows[T](rows: list[T]) -> Iterator[list[T]]:
    """Split `rows` into consecutive parts that each fit a record, for a kind whose reader joins a step's samples."""
    if len(rows) < 2 or _measure_bytes(rows) <= _MAX_BODY_BYTES:
        yield rows
    else:
        yield from split_rows(rows[: len(rows) // 2])
        yield from split_rows(rows[len(rows) // 2 :])


def fit_operators(profile: OperatorProfile) -> OperatorProfile:
    """Return `profile`, or a copy with the costliest operators that fit a record and a note that says so."""
    excess_bytes = _measure_bytes(profile) - _MAX_BODY_BYTES
    if excess_bytes <= 0:
        return profile
    operators = profile.operators
    cheapest_first = sorted(range(len(operators)), key=lambda index: operators[index].seconds)
    freed_bytes = list(accumulate(_measure_bytes(operators[index]) for index in cheapest_first))
    kept = [operators[index] for index in sorted(cheapest_first[bisect_right(freed_bytes, excess_bytes) + 1 :])]
    note = (
        f"An operator step is over the limit of {MAX_RECORD_BYTES >> 20} MiB, so only its costliest operators are "
        "recorded. The phases' times are complete."
    )
    return msgspec.structs.replace(profile, operators=kept, notes=[*profile.notes, note])


def _measure_bytes(value: object) -> int:
    return len(msgspec.msgpack.encode(value))
