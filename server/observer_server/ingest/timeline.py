"""Converts a journal's times to its run's timeline, which the store uses to order processes.

The timeline is the server's clock, except where that would put a journal before one that it is known to follow.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from observer.journal.records import MAX_TIME, Header, Predecessor
from observer_server.ingest.parse import Contents, Stretch
from observer_server.store import journals
from observer_server.store.database import Transaction
from observer_server.store.journals import StoredJournal, TimeConversion
from observer_server.store.runs import LOST_AFTER_S, Barrier, StoredRun, Successor

# Points are stored to the millisecond.
_MIN_GAP_S = 0.002
# A smaller violation of causal order can be an error of measurement.
_PROVEN_SKEW_S = 2.0
_MAX_SUCCESSORS = 32


class _Evidence(NamedTuple):
    """Journals, the oldest first, that came before `time` on the writer's clock."""

    time: float
    predecessors: list[Predecessor]


def create_conversion(
    db: Transaction, run: StoredRun, header: Header, contents: Contents, measured_offset: float | None, now: float
) -> TimeConversion:
    """For a new journal. `measured_offset` is the server's clock minus the writer's, if the sender could measure it."""
    conversion = TimeConversion(measured_offset or 0.0, measured_offset)
    if measured_offset is not None and (barrier := _find_barrier(db, run, header.started + measured_offset, now)):
        _delay_after(conversion, header.started, barrier.latest_time)
    evidence = [_Evidence(header.started, header.predecessors), *_list_resume_evidence(contents, header.journal, 0)]
    successor = run.digest.successors.pop(header.journal, None)
    _Placement(db, run, header.rank, conversion, header.started).apply_evidence(evidence, successor)
    return conversion


def update_conversion(
    db: Transaction, run: StoredRun, journal: StoredJournal, contents: Contents, measured_offset: float | None
) -> None:
    """The offset never decreases, so that a journal's own records stay in order."""
    conversion = journal.digest.conversion
    if measured_offset is not None and measured_offset != conversion.measured_offset:
        if conversion.measured_offset is not None and measured_offset > conversion.measured_offset:
            conversion.offset = max(conversion.offset, measured_offset)
        conversion.measured_offset = measured_offset
    if evidence := list(_list_resume_evidence(contents, journal.id, journal.digest.epoch)):
        _Placement(db, run, journal.rank, conversion, math.inf).apply_evidence(evidence, None)


def get_current_time(run: StoredRun, now: float) -> float:
    """The time on the run's timeline of a request that has no clock of its own."""
    latest_time = run.digest.latest_time
    return now if now >= latest_time else min(MAX_TIME, latest_time + _MIN_GAP_S)


def _list_resume_evidence(contents: Contents, journal_id: str, epoch: int) -> Iterator[_Evidence]:
    for resume in (stretch.resume for stretch in contents.stretches):
        if resume and resume.number > epoch and resume.predecessor and resume.predecessor.journal != journal_id:
            yield _Evidence(resume.time, [resume.predecessor])


def _find_barrier(db: Transaction, run: StoredRun, start_time: float, now: float) -> Barrier | None:
    """Records that the server had received before `start_time` precede it, even if their times lie in the future."""
    digest = run.digest
    if run.last_seen > now + _PROVEN_SKEW_S and now - start_time < LOST_AFTER_S:
        # The server's clock was set back, or another replica's is ahead. A journal that has just opened is the latest.
        return Barrier(start_time, digest.latest_time)
    if digest.journals and run.last_seen <= start_time:
        # Release 0.1.0 stored no `latest_time`.
        latest_time = digest.latest_time or max(
            (journal.digest.last_time for journal in journals.current_journals(db, run.id)), default=0.0
        )
        digest.barrier = Barrier(run.last_seen, latest_time) if latest_time > run.last_seen else None
    return digest.barrier if digest.barrier and digest.barrier.received_time <= start_time else None


class _Placement:
    """Adjusts one journal's conversion to the evidence. A delay applies from `start_time`, to include its config."""

    def __init__(
        self, db: Transaction, run: StoredRun, rank: int, conversion: TimeConversion, start_time: float
    ) -> None:
        self._db, self._run, self._rank = db, run, rank
        self._conversion, self._start_time, self._initial_offset = conversion, start_time, conversion.offset
        self._stored: dict[str, StoredJournal] = {}

    def apply_evidence(self, evidence: list[_Evidence], successor: Successor | None) -> None:
        """From the weakest to the strongest: estimates of missing journals, a successor, and stored predecessors."""
        for time, predecessors in evidence:
            for predecessor in predecessors:
                if found := journals.find_journal(self._db, self._run.id, predecessor.journal):
                    self._stored[predecessor.journal] = found[0]
                elif predecessor.time is not None and self._conversion.measured_offset is None:
                    self._delay(time, predecessor.time + predecessor.offset)
        if successor is not None:
            _advance_before(self._conversion, successor, self._rank)
        for item in evidence:
            self._delay(item.time, self._get_min_time(item))
        for item in evidence:
            self._add_successors(item)

    def _delay(self, time: float, preceding_time: float) -> None:
        if time + self._conversion.offset < preceding_time + _MIN_GAP_S:
            _delay_after(self._conversion, min(time, self._start_time), preceding_time)

    def _get_min_time(self, evidence: _Evidence) -> float:
        """After the stored predecessors, with room for the missing ones that followed them."""
        min_time = -math.inf
        for predecessor, room_s in _list_with_room(evidence.predecessors):
            if stored := self._stored.get(predecessor.journal):
                undelayed_time = evidence.time + self._initial_offset
                min_time = max(min_time, _get_preceding_time(stored, predecessor, self._rank, undelayed_time))
            else:
                min_time += room_s
        return min_time

    def _add_successors(self, evidence: _Evidence) -> None:
        """Bound the times of the missing predecessors, for when they arrive."""
        successors, offset = self._run.digest.successors, self._conversion.offset
        max_time = offset + (evidence.time if offset == self._initial_offset else min(evidence.time, self._start_time))
        for predecessor, room_s in reversed(_list_with_room(evidence.predecessors)):
            if predecessor.journal in self._stored or predecessor.time is None:
                continue
            ended_rank = self._rank if predecessor.is_presumed_ended else None
            successor = Successor(predecessor.time, max_time, evidence.time + self._initial_offset, ended_rank)
            other = successors.setdefault(predecessor.journal, successor)
            if successor.time - successor.preceding_time < other.time - other.preceding_time:
                successors[predecessor.journal] = successor
            max_time -= room_s
        while len(successors) > _MAX_SUCCESSORS:
            del successors[next(iter(successors))]


def _list_with_room(predecessors: list[Predecessor]) -> list[tuple[Predecessor, float]]:
    """Each with the seconds that it needs after those before it: its duration, less what overlaps theirs."""
    found, latest_time = [], 0.0
    for predecessor in predecessors:
        time = latest_time if predecessor.time is None else max(latest_time, predecessor.time + predecessor.offset)
        found.append((predecessor, min(predecessor.duration, time - latest_time) + 3 * _MIN_GAP_S))
        latest_time = time
    return found


def _get_preceding_time(journal: StoredJournal, predecessor: Predecessor, rank: int, successor_time: float) -> float:
    if predecessor.time is None:
        return journal.digest.last_time if journal.has_ended else -math.inf
    time = convert_time(journal.digest.conversion, predecessor.time)
    # The clocks cannot order what it recorded after the checkpoint either.
    has_ended = predecessor.is_presumed_ended and journal.rank == rank and time - successor_time > _PROVEN_SKEW_S
    return max(time, journal.digest.last_time) if has_ended else time


def _delay_after(conversion: TimeConversion, time: float, preceding_time: float) -> None:
    conversion.offset = max(conversion.offset, preceding_time + _MIN_GAP_S - time)


def _advance_before(conversion: TimeConversion, successor: Successor, rank: int) -> None:
    """For a journal that arrives after its successor."""
    time = successor.preceding_time + conversion.offset
    if successor.ended_rank == rank and time - successor.undelayed_time > _PROVEN_SKEW_S:
        conversion.max_time = max(0.0, successor.time - _MIN_GAP_S)
    if time > successor.time - _MIN_GAP_S:
        conversion.offset = successor.time - _MIN_GAP_S - successor.preceding_time


def convert_time(conversion: TimeConversion, time: float) -> float:
    return min(max(0.0, time + conversion.offset), conversion.max_time)


def convert_times_ms(conversion: TimeConversion, times_ms: np.ndarray) -> np.ndarray:
    # Rounded down, so that no point moves past a resume that followed it.
    converted: np.ndarray = times_ms + math.floor(conversion.offset * 1000)
    return converted.clip(0, int(conversion.max_time * 1000))


def convert_contents(conversion: TimeConversion, contents: Contents) -> Contents:
    """A copy with the times of all but the values records converted. A retried transaction needs the original."""
    if conversion.is_identity:
        return contents

    def convert(record: Any, *fields: str) -> Any:
        times = {field: time for field in fields if (time := getattr(record, field, None)) is not None}
        converted = {field: convert_time(conversion, time) for field, time in times.items()}
        return record and msgspec.structs.replace(record, **converted)

    stretches = [
        Stretch(
            convert(stretch.resume, "time"),
            stretch.values,
            [convert(sample, "time") for sample in stretch.samples],
            convert(stretch.heartbeat, "time", "advanced"),
        )
        for stretch in contents.stretches
    ]
    return replace(
        contents,
        header=convert(contents.header, "started"),
        stretches=stretches,
        config=convert(contents.config, "time"),
        last_time=contents.last_time and convert_time(conversion, contents.last_time),
    )
