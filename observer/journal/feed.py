"""The thread that turns a live run's journal into events for its reporters."""

import math
import threading
import time
from collections.abc import Iterator, Sequence

import msgspec

from observer import events, operators
from observer.best import BestTracker, Objective
from observer.guard import Guard, describe
from observer.journal import records
from observer.journal.courier import Courier, Piece, Receipt
from observer.journal.framing import Scan
from observer.journal.wakeup import Wakeup
from observer.journal.writer import JournalWriter
from observer.reporters import Reporter

_INTERVAL_S = 0.25
_PIECE_BYTES = 256 << 10


class EventDecoder:
    """Reads a journal's records in order, and judges the objective as the run did."""

    def __init__(self) -> None:
        self._keys: dict[int, records.Keys] = {}
        self._tracker: BestTracker | None = None
        self._epoch = 0

    def decode(self, kind: int, payload: bytes) -> Iterator[events.Event]:
        if kind == records.VALUES_KIND:
            yield from self._values(payload)
            return
        match record := records.decode(kind, payload):
            case records.Header():
                self._keys.clear()
                if self._tracker is None:
                    self._tracker = BestTracker(record.objective or Objective())
                    yield events.RunStarted(record.run, record.project, record.rank, record.started)
                for resume in record.resumes:
                    yield from self._resume(resume)
            case records.Keys():
                self._keys[record.id] = record
            case records.Resume():
                yield from self._resume(record)
            case records.Sample(kind=operators.SAMPLE_KIND):
                profile = msgspec.msgpack.decode(record.body, type=operators.OperatorProfile)
                yield events.OperatorSample(record.step, record.time, record.odds, record.marker, profile)
            case records.End():
                yield events.RunEnded(record.time, record.status, record.error)

    def _resume(self, resume: records.Resume) -> Iterator[events.Event]:
        if self._tracker is not None and resume.number > self._epoch:
            self._epoch = resume.number
            self._tracker = BestTracker(self._tracker.objective, resume.best)
            yield events.Resumed(resume.step, resume.time)

    def _values(self, payload: bytes) -> Iterator[events.Event]:
        key_set, step, now = records.VALUES_PREFIX.unpack_from(payload)
        keys, tracker = self._keys.get(key_set), self._tracker
        if keys is None or tracker is None:
            return
        _, _, _, *numbers = records.get_values_struct(len(keys.names)).unpack_from(payload)
        if keys.namespace == "net":
            seconds, odds, marker, *optional = numbers
            host_s, input_s, items = (None if math.isnan(value) else value for value in optional)
            yield events.NetSample(step, now, seconds, odds, int(marker), host_s, input_s, items)
        elif keys.namespace == "metric":
            values = dict(zip(keys.names, numbers, strict=True))
            yield events.Metrics(step, now, values)
            metric = tracker.objective.metric
            if metric in values and tracker.judge(values[metric], step) and (best := tracker.best):
                yield events.BestLoss(step, now, metric, best.value)


class Feed:
    """Reporters read from the file, so a slow one delays nothing, loses nothing and takes no memory."""

    def __init__(self, journal: JournalWriter, reporters: Sequence[Reporter], guard: Guard) -> None:
        self._journal, self._reporters, self._guard = journal, reporters, guard
        self._decoder = EventDecoder()
        self._courier = Courier(journal.directory or "", journal.header.run, journal.header.journal, self._report)
        self._courier.piece_bytes = _PIECE_BYTES
        self._wake = Wakeup()
        self._progress = threading.Condition()
        self._stopped = False
        threading.Thread(target=self._loop, name="observer-reporters", daemon=True).start()

    @property
    def offset(self) -> int:
        return self._courier.offset

    def wait_until(self, offset: int, deadline: float) -> bool:
        self._wake.set()
        with self._progress:
            return self._progress.wait_for(lambda: self.offset >= offset, deadline - time.monotonic())

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _loop(self) -> None:
        while not self._stopped:
            end = self._journal.recent_end_offset()
            with self._guard:
                while not self._stopped and self.offset < end and self._courier.advance(settled=True, end=end):
                    with self._progress:
                        self._progress.notify_all()
            self._wake.wait(_INTERVAL_S)

    def _report(self, piece: Piece) -> Receipt:
        scan = Scan(piece.data, complete=piece.complete)
        batch = tuple(event for kind, payload in scan for event in self._decoder.decode(kind, payload))
        for reporter in self._reporters if batch else ():
            try:
                reporter.report(batch)
            except Exception as error:  # noqa: BLE001 - the user's code, and no fault of ours for the guard.
                name = type(reporter).__name__
                message = f"{name}.report raised {describe(error)}; it misses those events"
                self._guard.drop("reporter_error", message, subject=name)
        return Receipt(offset=piece.start + scan.consumed)
