"""Plain JSON writes. They become the same records as a journal's, and take the same way into the store."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from observer.journal.records import MAX_TIME, Config, Header, Keys, Resume, get_values_struct
from observer.journal.redaction import redact_record
from observer.limits import MAX_CONFIG_DEPTH, MAX_STEP, check_integer, check_name
from observer.redaction.names import NameTable
from observer.results.runs import Rejection, Written
from observer_server.ingest import progress, timeline
from observer_server.ingest.keysets import KeySets
from observer_server.ingest.parse import Contents, Stretch
from observer_server.ingest.update import RunUpdate
from observer_server.ingest.values import Values
from observer_server.store import journals, runs, sealing
from observer_server.store.batch_ids import claim_batch_id
from observer_server.store.database import Transaction
from observer_server.store.journals import StoredJournal
from observer_server.store.runs import State

_MAX_REJECTIONS_LISTED = 100
_POINT_FIELDS = {"step", "time", "values"}
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_JSON_TYPES = {str: "a string", list: "an array", dict: "an object", type(None): "null"}


def journal_id(rank: int) -> str:
    return f"json-{rank}"


class _Point(NamedTuple):
    key_set: int
    step: int | None
    time: float | None
    numbers: Sequence[float]


class PlainPoints:
    """A request's points, checked one by one so that a bad one costs only itself."""

    def __init__(self, points: Iterable[Any], now: float) -> None:
        self.accepted = 0
        self.rejected: list[Rejection] = []
        self.contents = Contents(last_time=now, knows_world=False)
        self._points: list[_Point] = []
        self._key_sets: dict[tuple[str, ...], int] = {}
        self._names = NameTable()
        for index, point in enumerate(points):
            self._add(f"points[{index}]", point)

    @property
    def lack_steps(self) -> bool:
        return any(point.step is None for point in self._points)

    def values(self, next_step: int, default_time: float) -> Values:
        """A point without a step follows the highest one so far."""
        values = Values()
        for point in self._points:
            step = next_step if point.step is None else point.step
            next_step = min(MAX_STEP, max(next_step, step + 1))
            time = default_time if point.time is None else point.time
            values.add(get_values_struct(len(point.numbers)).pack(point.key_set, step, time, *point.numbers))
        return values

    def _add(self, field: str, point: Any) -> None:
        if not isinstance(point, dict) or not isinstance(point.get("values"), dict):
            return self._reject("not_a_number", field, 'a point must look like {"step": 0, "values": {"loss": 0.5}}')
        if unknown := point.keys() - _POINT_FIELDS:
            return self._reject("bad_field", field, f"a point has step, time and values, not {min(unknown)[:40]!r}")
        step, time = point.get("step"), point.get("time")
        try:
            if step is not None:
                step = check_integer(step, "step")
        except (TypeError, ValueError) as error:
            return self._reject("bad_step", f"{field}.step", str(error))
        if time is not None and (type(time) not in (int, float) or not 0 <= time < MAX_TIME / 10):
            return self._reject("bad_time", f"{field}.time", "time must be a number of Unix seconds")
        values = point["values"]
        # Most points repeat names that have been checked, with floats alone.
        if (names := tuple(values)) not in self._key_sets or set(map(type, values.values())) != {float}:
            values = dict(self._numbers(f"{field}.values", values, "", 0))
            names = tuple(values)
        if values:
            key_set = self._key_sets.setdefault(names, len(self._key_sets))
            if key_set not in self.contents.keys:
                self.contents.keys[key_set] = redact_record(Keys(key_set, "metric", list(names)), self._names)
            self._points.append(_Point(key_set, step, time, array("d", values.values())))
            self.accepted += len(values)
        return None

    def _numbers(self, field: str, values: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
        for key, value in values.items():
            try:
                name = check_name(prefix + key, "metric name")
            except ValueError as error:
                self._reject("bad_name", field, str(error))
                continue
            if isinstance(value, dict) and depth < MAX_CONFIG_DEPTH:
                yield from self._numbers(field, value, name + "/", depth + 1)
            elif isinstance(value, float) or value in _NON_FINITE or (isinstance(value, int) and abs(value) < 2**1023):
                yield name, float(value)
            else:
                self._reject(
                    "not_a_number", f"{field}.{name}", f"is {_JSON_TYPES.get(type(value), 'too large')}, not a number"
                )

    def _reject(self, reason: str, field: str, error: str) -> None:
        self.contents.dropped[reason] += 1
        if len(self.rejected) < _MAX_REJECTIONS_LISTED:
            self.rejected.append(Rejection(field, error))


class PointsRequest(NamedTuple):
    points: PlainPoints
    rank: int
    batch_id: str | None
    resume: int | None
    status: State | None
    error: str | None


def open_run(db: Transaction, header: Header, config: dict[str, Any] | None, now: float) -> bool:
    """Create the run, or update the names, objective and config of one that exists. True if it is new."""
    header = redact_record(header, NameTable())
    run = runs.find_run(db, header.run, lock=True) or runs.create_run(db, header.run, header.project, now)
    is_new = not run.digest.journals
    progress.check_project(run, header.project, now, now, "use another id")
    time = timeline.get_current_time(run, now)
    header = msgspec.structs.replace(header, started=time)
    update = RunUpdate(db, run, now)
    update.describe(header)
    journal, recent = _journal(update, header, "running" if is_new else None)
    contents = Contents(config=None if config is None else Config(time, config), last_time=time)
    update.apply(journal, recent, KeySets({}), contents)
    return is_new


def add_points(db: Transaction, run_id: str, request: PointsRequest, now: float) -> Written:
    run = runs.get_run(db, run_id, lock=True)
    if request.batch_id is not None and not claim_batch_id(db, run_id, request.batch_id):
        return Written(0, [], duplicate=True)
    update, time = RunUpdate(db, run, now), timeline.get_current_time(run, now)
    rank, points = request.rank, request.points
    world_size = max(run.digest.world_size, rank + 1)
    header = Header(
        run=run_id, journal=journal_id(rank), project=run.project, rank=rank, world_size=world_size, started=time
    )
    # Adding an evaluation to a finished run does not make it run again.
    journal, recent = _journal(update, header, None)
    sealing.check_room(journal)
    if request.status is not None:
        update.set_state(journal, request.status, request.error)
    resume = None if request.resume is None else Resume(journal.digest.epoch + 1, request.resume, time)
    next_step = journal.digest.steps if request.resume is None else request.resume
    if request.resume is None and points.lack_steps and run.digest.journals > 1:
        next_step = update.steps_of_rank(journal)
    contents = points.contents
    contents.stretches, contents.last_time = [Stretch(resume, points.values(next_step, time))], time
    key_sets = KeySets({})
    key_sets.declare(db, run, rank, contents.keys.values())
    update.apply(journal, recent, key_sets, contents)
    over = update.dropped["too_many_series"]
    refused = [Rejection("points", f"{over} values would start series beyond the run's limit")] if over else []
    return Written(points.accepted - over, points.rejected + refused)


def _journal(update: RunUpdate, header: Header, state: State | None) -> tuple[StoredJournal, bytes | None]:
    found = journals.find_journal(update.db, header.run, header.journal)
    if found is None:
        return update.add_journal(header, state), None
    journal = found[0]
    if journal.state not in (update.run.state, None):
        speaker = journals.latest_by_rank(journals.journals_of(update.db, header.run, header.rank)).get(header.rank)
        # Once a process has taken over the rank, a status that was posted before that must not come back.
        if speaker is not None and speaker.number != journal.number:
            update.set_state(journal, None, None)
    return found
