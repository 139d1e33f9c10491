"""A run's own row: what lists, rankings and scrapes need without reading anything else."""

import secrets
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from sqlalchemy import bindparam, delete, select, update

from observer.best import BestState, Objective
from observer.journal.records import EndStatus, Heartbeat
from observer.pruning import Pruning
from observer.results.holdings import Deletion
from observer.results.runs import Status
from observer_server.errors import NotFoundError
from observer_server.store import schema
from observer_server.store.database import Transaction, in_lists, insert_if_absent, upsert
from observer_server.store.prepared import Prepared

LOST_AFTER_S = 60.0
STEP_TIME_BOUNDS_S = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)

State = Literal["running"] | EndStatus


class Judgement(msgspec.Struct):
    """How far the objective has been judged, so that the next batch can go on from there."""

    rank: int
    journal: int
    time_ms: int
    state: BestState
    last: float
    """The latest value to arrive."""
    is_from_evaluations: bool = False
    """Only `RunDigest.evaluation_journals` have a value of the objective."""


class SettledJudgement(msgspec.Struct):
    """The judgement as the latest resume left it, so that the next resume need judge only what came since."""

    series: int
    points: int
    below: int
    """All those points lay below this step."""
    judgement: Judgement


class StepTimes(msgspec.Struct):
    """Running totals of the lowest rank's net samples, each weighed by its odds. Resumes take nothing back."""

    counts: list[float] = msgspec.field(default_factory=lambda: [0.0] * (len(STEP_TIME_BOUNDS_S) + 1))
    """Steps at or under each of `STEP_TIME_BOUNDS_S` and above the one before; the last is unbounded."""
    seconds: float = 0.0
    input_seconds: float | None = None
    items: float | None = None


class Barrier(msgspec.Struct, array_like=True):
    """By `received_time` on its own clock, the server had stored records with times up to `latest_time`."""

    received_time: float
    latest_time: float


class Successor(msgspec.Struct, array_like=True):
    """A stored journal that follows one which has not arrived."""

    preceding_time: float
    """On the missing journal's clock. It precedes `time`, which is on the run's timeline."""
    time: float
    undelayed_time: float
    """`time` by the successor's clock alone."""
    ended_rank: int | None
    """If the missing journal has this rank, it is presumed to have ended by `time`."""


class RunDigest(msgspec.Struct, omit_defaults=True):
    objective: Objective | None = None
    pruning: Pruning | None = None
    described: float = 0.0
    """When the process started whose names and objective the run bears."""
    world_size: int = 1
    lowest_rank: int | None = None
    error: str | None = None
    error_time: float = 0.0
    dropped: dict[str, int] = {}
    judgement: Judgement | None = None
    settled: SettledJudgement | None = None
    step_times: StepTimes | None = None
    heartbeat: Heartbeat | None = None
    """The lowest rank's latest, with its times moved to the server's clock."""
    journals: int = 0
    deciding_rank: int = 0
    """One whose state is the run's."""
    furthest_rank: int = 0
    """One whose journals have got as far as the run's `steps`."""
    retired_steps: int = 0
    """No retired journal has got further."""
    state_changes: int = 0
    """How often a journal has been added or has changed its state."""
    series: int = 0
    resumes: int = 0
    resumed: float = 0.0
    """The time of the latest resume. No later record is hidden, so ingest seldom has to read the resumes."""
    commands: int = 0
    latest_time: float = 0.0
    """Of any journal's latest record. It is ahead of the server's clock if a writer's was, and was not measured."""
    barrier: Barrier | None = None
    successors: dict[str, Successor] = {}
    """By the id of the missing journal."""
    latest_unresumed_start: float = 0.0
    """No journal that started later can be a rerun."""
    rerun_start: float = 0.0
    """When the lowest rank's latest rerun started. Configs from before then are superseded."""
    has_process_configs: bool = False
    """False until a release after 0.1.0 stores a config of the run."""
    evaluation_journals: set[int] = set()
    """Those of rank 0 with the role "evaluation". Their values are judged only if no other journal has one."""


class StoredRun(msgspec.Struct):
    id: str
    incarnation: int
    project: str
    name: str | None
    group: str | None
    created: float
    last_seen: float
    state: State
    steps: int
    digest: RunDigest

    @property
    def objective(self) -> Objective:
        return self.digest.objective or _DEFAULT_OBJECTIVE

    def status(self, now: float) -> Status:
        return status_at(self.state, self.last_seen, now)

    def columns(self) -> dict[str, Any]:
        objective, judgement = self.objective, self.digest.judgement
        best = judgement.state.best if judgement else None
        return {
            "project": self.project,
            "name": self.name,
            "group_name": self.group,
            "created": self.created,
            "last_seen": self.last_seen,
            "state": self.state,
            "steps": self.steps,
            "objective_metric": objective.metric,
            "objective_mode": objective.mode,
            "best_loss": None if best is None else objective.sign * best.value,
            "digest": msgspec.msgpack.encode(self.digest),
        }


_DEFAULT_OBJECTIVE = Objective()
_decode_digest = msgspec.msgpack.Decoder(RunDigest).decode
_r = schema.runs.c
SELECT_RUNS = select(
    _r.run_id,
    _r.incarnation,
    _r.project,
    _r.name,
    _r.group_name,
    _r.created,
    _r.last_seen,
    _r.state,
    _r.steps,
    _r.digest,
)
_ONE = Prepared(SELECT_RUNS.where(_r.run_id == bindparam("run")))
_LOCK_ONE = Prepared(SELECT_RUNS.where(_r.run_id == bindparam("run")).with_for_update())
_UPDATE = Prepared(update(schema.runs).where(_r.run_id == bindparam("run")))
_DELETED = select(schema.deleted_runs).where(schema.deleted_runs.c.run_id == bindparam("run"))


def status_at(state: State, last_seen: float, now: float) -> Status:
    return "lost" if state == "running" and now - last_seen > LOST_AFTER_S else state


def run_from_row(row: Sequence[Any]) -> StoredRun:
    fields: list[Any] = [*row[:9], _decode_digest(row[9])]
    return StoredRun(*fields)


def find_run(db: Transaction, run_id: str, *, lock: bool = False) -> StoredRun | None:
    """Every write starts by locking its run, which is all the ordering that writes need."""
    rows = (_LOCK_ONE if lock else _ONE).run(db, {"run": run_id})
    return run_from_row(rows[0]) if rows else None


def get_run(db: Transaction, run_id: str, *, lock: bool = False) -> StoredRun:
    run = find_run(db, run_id, lock=lock)
    if run is None:
        raise NotFoundError(f"there is no run {run_id!r}", "id")
    return run


def get_runs(db: Transaction, run_ids: Sequence[str]) -> list[StoredRun]:
    rows = (row for some in in_lists(run_ids) for row in db.execute(SELECT_RUNS.where(_r.run_id.in_(some))))
    found = {row.run_id: run_from_row(row) for row in rows}
    return [found[run_id] for run_id in run_ids if run_id in found]


def create_run(db: Transaction, run_id: str, project: str, created: float) -> StoredRun:
    """Return the run locked, whether this call or a concurrent one made it."""
    run = StoredRun(run_id, secrets.randbits(63), project, None, None, created, 0.0, "running", 0, RunDigest())
    inserted = insert_if_absent(db, schema.runs, {"run_id": run_id, "incarnation": run.incarnation, **run.columns()})
    return run if inserted else get_run(db, run_id, lock=True)


def save_run(db: Transaction, run: StoredRun, before: dict[str, Any]) -> None:
    """Write the columns that differ from `before`, so that untouched indexes stay untouched."""
    if changed := {name: value for name, value in run.columns().items() if value != before[name]}:
        _UPDATE.run(db, {"run": run.id, **changed})


class _DeletedRun(msgspec.Struct):
    """The column `deleted_runs.journal_ids`, in which release 0.1.0 stored the list alone."""

    journal_ids: list[str]
    project: str


_decode_deleted_run = msgspec.msgpack.Decoder(_DeletedRun | list[str]).decode


def delete_run(db: Transaction, run_id: str, now: float) -> None:
    run = get_run(db, run_id, lock=True)
    earlier = find_deletion(db, run_id)
    journal_ids = db.scalars(select(schema.journals.c.journal_id).where(schema.journals.c.run_id == run_id)).all()
    refused = _DeletedRun(sorted({*journal_ids, *(earlier.journal_ids if earlier else ())}), run.project)
    db.execute(delete(schema.runs).where(_r.run_id == run_id))
    upsert(db, schema.deleted_runs, {"run_id": run_id, "time": now, "journal_ids": msgspec.msgpack.encode(refused)})


def find_deletion(db: Transaction, run_id: str) -> Deletion | None:
    row = db.execute(_DELETED, {"run": run_id}).first()
    if row is None:
        return None
    stored = _decode_deleted_run(row.journal_ids)
    return (
        Deletion(row.time, stored)
        if isinstance(stored, list)
        else Deletion(row.time, stored.journal_ids, stored.project)
    )
