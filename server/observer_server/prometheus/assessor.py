"""Works out, in the background, what is too costly to work out in a scrape."""

import logging
import random
import time

import msgspec
from prometheus_client import Counter

from observer.operators import SAMPLE_KIND
from observer.results.findings import Finding
from observer_server.analysis.findings.history import History
from observer_server.analysis.findings.rules import history_findings
from observer_server.analysis.findings.vitals import Rhythm
from observer_server.analysis.operators import average_operators
from observer_server.errors import BusyError
from observer_server.prometheus.settings import MetricsSettings
from observer_server.service import Service
from observer_server.store import assessments
from observer_server.store.catalog import Entry
from observer_server.store.excerpts import outer_samples
from observer_server.store.reader import RunReader
from observer_server.store.runs import find_run

log = logging.getLogger(__name__)

_DUTY = 0.1
_TURN_S = 0.1
_CANDIDATES = 200
_WANTED_FOR_S = 600.0
_OPERATOR_STEPS = 8
_MAX_PHASES = 8
_OPERATOR_TYPES = 5


class Assessment(msgspec.Struct, omit_defaults=True):
    time: float = 0.0
    findings: list[Finding] = []
    losses: list[str] = []
    """The metrics whose summaries the quick rules need."""
    rhythm: Rhythm = msgspec.field(default_factory=Rhythm)
    phases: dict[str, float] = {}
    operator_types: dict[str, float] = {}
    other_non_finite_losses: list[Entry] = []


_decode = msgspec.msgpack.Decoder(Assessment).decode


def stored_assessment(data: bytes | None) -> Assessment:
    try:
        return Assessment() if data is None else _decode(data)
    except msgspec.DecodeError:
        # Written by a replica of another version. It is replaced when next due.
        return Assessment()


def assess(reader: RunReader, now: float) -> Assessment:
    history = History(reader, now)
    recent = outer_samples(reader, SAMPLE_KIND, history.rank, _OPERATOR_STEPS)
    operators = average_operators(reader, recent, "type")
    types: dict[str, float] = {}
    for item in operators.items:
        types[item.type] = types.get(item.type, 0.0) + item.seconds
    phases, types = _costliest(operators.phases, _MAX_PHASES), _costliest(types, _OPERATOR_TYPES)
    return Assessment(
        now,
        history_findings(history),
        list(history.losses),
        history.rhythm,
        phases,
        types,
        history.other_non_finite_losses,
    )


def _costliest(seconds: dict[str, float], count: int) -> dict[str, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1])[:count])


class Assessor:
    """Replicas need no lock: each picks at random among the runs that are due, and the later result stands."""

    def __init__(self, service: Service, settings: MetricsSettings, failures: Counter) -> None:
        self._service, self._settings, self._failures = service, settings, failures
        self._wanted_until = self._rests_until = 0.0

    def note_scrape(self) -> None:
        """A service that nobody scrapes assesses nothing."""
        self._wanted_until = time.monotonic() + _WANTED_FOR_S

    def take_turn(self) -> bool:
        began = time.monotonic()
        if self._rests_until <= began < self._wanted_until:
            self._assess_due(began + _TURN_S)
            self._rests_until = began + (time.monotonic() - began) / _DUTY
        return False

    def _assess_due(self, deadline: float) -> None:
        now, settings = self._service.clock(), self._settings
        with self._service.database.read() as db:
            due = assessments.due_runs(db, now - settings.grace_s, now - settings.refresh_s, _CANDIDATES)
        random.shuffle(due)
        for run_id in due:
            self._assess(run_id)
            if time.monotonic() > deadline:
                break

    def _assess(self, run_id: str) -> None:
        now = self._service.clock()
        with self._service.database.read() as db:
            run = find_run(db, run_id)
            if run is None:
                return
            try:
                data = msgspec.msgpack.encode(assess(RunReader(db, run), now))
            except BusyError:
                raise
            except Exception:
                # It counts as done all the same, or this run would stay first in line and starve the others.
                log.exception("cannot assess run %s", run_id)
                self._failures.inc()
                data = msgspec.msgpack.encode(Assessment())
        # Not waited for, so that a turn's writes share a commit. One that fails leaves the run due.
        self._service.database.submit(lambda db: assessments.save_assessment(db, run, now, data))
