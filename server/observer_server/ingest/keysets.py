"""Turns one journal's key sets into series numbers, and its values records into batches."""

from collections import Counter
from collections.abc import Iterable
from itertools import repeat

import numpy as np

from observer.journal.records import MAX_TIME, NET_COLUMNS, Keys, Namespace
from observer.limits import MAX_SERIES, check_name
from observer_server.ingest.values import Values
from observer_server.store import catalog
from observer_server.store.database import Transaction
from observer_server.store.points import Batch
from observer_server.store.runs import StoredRun

_SERIES = np.dtype("<i4")
# In place of a series number, a key set holds why that key's values are dropped.
_REFUSALS = {-1: "bad_name", -2: "too_many_series", -3: "undeclared_keys", -4: "bad_time"}
_BAD_NAME, _TOO_MANY, _UNDECLARED, _BAD_TIME = _REFUSALS


class KeySets:
    """What the database knows of one journal's names, valid while the journal stands at offset `committed`."""

    def __init__(self, declared: dict[int, bytes]) -> None:
        self.committed = -1
        self.declared = declared
        self._knows_every_name = not declared
        self._numbers: dict[Namespace, dict[str, int | None]] = {"metric": {}, "net": {}, "system": {}}

    @property
    def size(self) -> int:
        """Roughly its bytes in memory."""
        names = sum(map(len, self._numbers.values()))
        return 1000 + 200 * names + sum(100 + len(numbers) for numbers in self.declared.values())

    def declare(self, db: Transaction, run: StoredRun, rank: int, key_sets: Iterable[Keys]) -> dict[int, bytes]:
        usable = [keys for keys in key_sets if keys.namespace != "net" or tuple(keys.names) == NET_COLUMNS]
        for namespace, known in self._numbers.items():
            names = (name for keys in usable if keys.namespace == namespace for name in keys.names)
            if unknown := [name for name in dict.fromkeys(names) if known.get(name) is None]:
                known.update(_register(db, run, namespace, rank, unknown))
        declared = {
            keys.id: np.array([self._numbers[keys.namespace][name] for name in keys.names], _SERIES).tobytes()
            for keys in usable
        }
        self.declared.update(declared)
        return declared

    def number_of(self, db: Transaction, run: StoredRun, rank: int, namespace: Namespace, name: str) -> int | None:
        """The series under which this journal has logged `name`, if it may have."""
        known = self._numbers[namespace]
        if name not in known and not self._knows_every_name:
            known[name] = catalog.find_numbers(db, run.id, namespace, rank, [name]).get(name)
        return known.get(name)

    def batch(self, values: Values, dropped: Counter[str]) -> Batch:
        prefixes, value = values.to_arrays()
        numbers = list(map(self.declared.get, prefixes["key_set"].tolist(), repeat(b"")))
        if [len(some) // _SERIES.itemsize for some in numbers] != values.widths:
            numbers = [
                some if len(some) == width * _SERIES.itemsize else np.full(width, _UNDECLARED, _SERIES).tobytes()
                for some, width in zip(numbers, values.widths, strict=True)
            ]
        series = np.frombuffer(b"".join(numbers), _SERIES)
        row = np.arange(len(numbers), dtype=np.int32).repeat(values.widths)
        time = prefixes["time"]
        timely = (time >= 0) & (time <= MAX_TIME)
        if np.count_nonzero(timely) < len(timely):
            series, time = np.where(timely[row], series, _BAD_TIME), np.where(timely, time, 0)
        if series[series.argmin()] < 0:
            kept = series >= 0
            for refusal, count in zip(*np.unique(series[~kept], return_counts=True), strict=True):
                dropped[_REFUSALS[int(refusal)]] += int(count)
            series, row, value = series[kept], row[kept], value[kept]
        # The microsecond keeps a time given to the millisecond from falling into the one before.
        return Batch.group(series, row, value, prefixes["step"].copy(), (time * 1000 + 0.001).astype(np.int64))


def _register(db: Transaction, run: StoredRun, namespace: Namespace, rank: int, names: list[str]) -> dict[str, int]:
    valid = [name for name in names if _is_valid(name)]
    existing = catalog.find_numbers(db, run.id, namespace, rank, valid) if run.digest.series else {}
    new = [name for name in valid if name not in existing]
    room = len(new)
    if run.digest.series + room > MAX_SERIES:
        room = max(0, MAX_SERIES - catalog.count_series(db, run.id, namespace, rank))
    added = {name: run.digest.series + index for index, name in enumerate(new[:room])}
    if added:
        catalog.add_series(db, run.id, namespace, rank, added)
        run.digest.series += len(added)
    return dict.fromkeys(names, _BAD_NAME) | dict.fromkeys(new, _TOO_MANY) | existing | added


def _is_valid(name: str) -> bool:
    try:
        check_name(name)
    except ValueError:
        return False
    return True
