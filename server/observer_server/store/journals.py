"""Each writer's position and state, and the key sets that its current segment has declared."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import bindparam, delete, false, select, true, update

from observer.journal.records import MAX_TIME, Heartbeat, Role
from observer.limits import MAX_STEP
from observer_server.store import schema
from observer_server.store.database import Transaction
from observer_server.store.prepared import Prepared
from observer_server.store.runs import State

# A metric with this many points is a curve. An evaluation logs a metric once.
CURVE_POINT_COUNT = 2


class TimeConversion(msgspec.Struct, omit_defaults=True, gc=False):
    """From a writer's clock to its run's timeline. See `ingest.timeline`."""

    offset: float = 0.0
    measured_offset: float | None = None
    """The server's clock minus the writer's, as the sender last measured it."""
    max_time: float = MAX_TIME

    @property
    def is_identity(self) -> bool:
        return not self.offset and self.max_time == MAX_TIME


class JournalDigest(msgspec.Struct, omit_defaults=True, gc=False):
    host: str = ""
    world_size: int = 1
    segment: int = 0
    epoch: int = 0
    resumed: float = 0.0
    """The time of its latest resume."""
    last_time: float = 0.0
    """Of its latest record, on the run's timeline."""
    steps: int = 0
    counts_steps: bool = False
    """It opens steps, so the steps of logged values say nothing about its progress."""
    error: str | None = None
    heartbeat: Heartbeat | None = None
    commands_before: int = 0
    """Commands up to this number were meant for earlier processes."""
    heard_at: int = 0
    """The run's `state_changes` when the status last took this journal's word for its rank."""
    rows: int = 0
    """Batches and samples so far; it gives each its position."""
    tail_batches: int = 0
    tail_points: int = 0
    sealed_steps: tuple[int, int] | None = None
    """The lowest and highest step in its chunks."""
    conversion: TimeConversion = msgspec.field(default_factory=TimeConversion)
    point_counts: dict[int, int] | None = None
    """By series, for its first metrics, and only as far as `ingest.reruns` counts. None if release 0.1.0 stored it."""
    first_steps: dict[int, int] = {}
    """By series, for those in `point_counts` that have a point."""
    is_continuation: bool = False
    """It resumed before it had logged a training curve, or at a step that it had not reached."""

    @property
    def opens_steps(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.iterations > 0

    @property
    def curves(self) -> list[int]:
        """The series in `point_counts` that are curves, in the order in which they were declared."""
        return [series for series, count in (self.point_counts or {}).items() if count == CURVE_POINT_COUNT]

    @property
    def role(self) -> Role | None:
        return self.heartbeat.role if self.heartbeat else None

    @property
    def is_training(self) -> bool:
        """By its declared role, or else if it has opened a step or logged a curve."""
        return self.role == "new_training" if self.role else self.opens_steps or bool(self.curves)

    def can_repeat(self, training: "JournalDigest") -> bool:
        """False for an evaluation of checkpoints, which opens no steps and logs only the validation curves again."""
        required = training.curves if training.opens_steps else training.curves[:1]
        return self.opens_steps or set(required) <= set(self.curves)


class StoredJournal(msgspec.Struct, gc=False):
    number: int
    id: str
    rank: int
    started: float
    last_seen: float
    state: State | None
    committed: int
    digest: JournalDigest
    seal_due: float = 0.0
    indexed: tuple[bool, bool] = (False, False)
    """`unsealed` and `retired`, as its row has them."""

    @property
    def unsealed(self) -> bool:
        return self.digest.tail_batches > 0

    @property
    def has_ended(self) -> bool:
        return self.state not in ("running", None)


_decode_digest = msgspec.msgpack.Decoder(JournalDigest).decode
_j, _d = schema.journals.c, schema.declarations.c
_OF_RUN = select(
    _j.journal,
    _j.journal_id,
    _j.rank,
    _j.started,
    _j.last_seen,
    _j.state,
    _j.committed,
    _j.digest,
    _j.seal_due,
    _j.unsealed,
    _j.retired,
).where(_j.run_id == bindparam("run"))
_ALL = Prepared(_OF_RUN)
_OF_RANK = Prepared(_OF_RUN.where(_j.rank == bindparam("rank")))
_REACHING = Prepared(_OF_RUN.where(_j.rank == bindparam("rank"), _j.reach >= bindparam("step")))
_CURRENT = Prepared(_OF_RUN.where(_j.retired == false()))
_BY_ID = Prepared(_OF_RUN.add_columns(_j.recent).where(_j.journal_id == bindparam("id")))
_UPDATE = Prepared(update(schema.journals).where(_j.run_id == bindparam("run"), _j.journal == bindparam("number")))
_DECLARED = (_d.run_id == bindparam("run")) & (_d.journal == bindparam("number"))
_INSERT, _DECLARE = Prepared(schema.journals.insert()), Prepared(schema.declarations.insert())
_DECLARATIONS = select(_d.data).where(_DECLARED).order_by(_d.position)
_FORGET_DECLARATIONS = Prepared(delete(schema.declarations).where(_DECLARED))


def _from_row(row: Sequence[Any]) -> StoredJournal:
    indexed = bool(row[9]), bool(row[10])
    return StoredJournal(
        row[0], row[1], row[2], row[3], row[4], row[5], row[6], _decode_digest(row[7]), row[8], indexed
    )


def _columns(journal: StoredJournal) -> dict[str, Any]:
    return {
        "last_seen": journal.last_seen,
        "state": journal.state,
        "committed": journal.committed,
        "seal_due": journal.seal_due,
        "digest": msgspec.msgpack.encode(journal.digest),
    }


def _indexed_columns(journal: StoredJournal) -> dict[str, Any]:
    """A journal that is written to is never retired."""
    sealed = journal.digest.sealed_steps
    reach = MAX_STEP if journal.unsealed else sealed and sealed[1]
    return {"unsealed": journal.unsealed, "reach": reach, "retired": False}


def find_journal(db: Transaction, run_id: str, journal_id: str) -> tuple[StoredJournal, bytes | None] | None:
    """The journal, and its encoded recent summaries."""
    rows = _BY_ID.run(db, {"run": run_id, "id": journal_id})
    return (_from_row(rows[0]), rows[0][-1]) if rows else None


def journals_of(db: Transaction, run_id: str, rank: int | None = None) -> list[StoredJournal]:
    rows = _ALL.run(db, {"run": run_id}) if rank is None else _OF_RANK.run(db, {"run": run_id, "rank": rank})
    return list(map(_from_row, rows))


def journals_reaching(db: Transaction, run_id: str, rank: int, step: int) -> list[StoredJournal]:
    """All that have visible points at `step` or later, and perhaps some others."""
    return list(map(_from_row, _REACHING.run(db, {"run": run_id, "rank": rank, "step": step})))


def set_reaches(db: Transaction, run_id: str, reaches: dict[int, int | None]) -> None:
    _UPDATE.run_many(db, [{"run": run_id, "number": number, "reach": reach} for number, reach in reaches.items()])


def current_journals(db: Transaction, run_id: str) -> list[StoredJournal]:
    return list(map(_from_row, _CURRENT.run(db, {"run": run_id})))


def retire(db: Transaction, run_id: str, journals: Sequence[StoredJournal]) -> None:
    _UPDATE.run_many(db, [{"run": run_id, "number": journal.number, "retired": True} for journal in journals])


def recall_retired(db: Transaction, run_id: str) -> None:
    db.execute(update(schema.journals).where(_j.run_id == run_id, _j.retired == true()).values(retired=False))


def speakers(db: Transaction, run_id: str) -> dict[int, StoredJournal]:
    return latest_by_rank(current_journals(db, run_id))


def ranks_from(db: Transaction, run_id: str, first: int) -> list[int]:
    return list(db.scalars(select(_j.rank).where(_j.run_id == run_id, _j.rank >= first).distinct()))


def find_first_trainings(journals: list[StoredJournal]) -> dict[int, StoredJournal]:
    """By rank, the first journal that is a training."""
    latest_first = sorted(journals, key=attrgetter("started", "id"), reverse=True)
    return {
        journal.rank: journal for journal in latest_first if journal.state is not None and journal.digest.is_training
    }


def only_adds_values(journal: StoredJournal, training: StoredJournal | None) -> bool:
    """Whether the journal neither resumes, repeats nor extends `training`, the first of its rank."""
    digest = journal.digest
    # A posted status is explicit, and release 0.1.0 stored no counts.
    is_unknown = digest.heartbeat is None or digest.point_counts is None
    if training is None or journal.started <= training.started or digest.epoch or is_unknown:
        return False
    if digest.role or not training.digest.curves:
        return not digest.is_training
    is_repeat = digest.can_repeat(training.digest) and not set(training.digest.curves).isdisjoint(digest.curves)
    # An evaluation of the last checkpoint logs at the training's step count.
    goes_further = bool(digest.curves) and digest.steps > training.digest.steps + 1
    return not (is_repeat or goes_further)


def list_speaking(journals: list[StoredJournal]) -> list[StoredJournal]:
    """Those that have a say in the status. A finished evaluation has none, and takes that of those before it."""
    trainings = find_first_trainings(journals)
    speaking, ranks_with_finished_evaluation = [], set()
    for journal in sorted(journals, key=attrgetter("digest.last_time", "started"), reverse=True):
        if only_adds_values(journal, trainings.get(journal.rank)):
            if journal.state == "finished":
                ranks_with_finished_evaluation.add(journal.rank)
            if journal.rank in ranks_with_finished_evaluation:
                continue
        if journal.state is not None:
            speaking.append(journal)
    return speaking


def latest_by_rank(journals: list[StoredJournal]) -> dict[int, StoredJournal]:
    """The process that speaks for each rank: the one heard from last. Ranks beyond the latest world are left out."""
    speaking = list_speaking(journals)
    if not speaking:
        return {}
    speaking.sort(key=attrgetter("digest.last_time", "started"))
    timed = speaking[bisect_right(speaking, 0, key=attrgetter("digest.last_time")) :]
    world_size = max(timed or speaking, key=attrgetter("started")).digest.world_size
    # A lone process that joins a run, such as an evaluator, does not end the ranks that still work beside it.
    newest_start = max(map(attrgetter("started"), speaking))
    return {j.rank: j for j in speaking if j.rank < world_size or j.digest.last_time > newest_start}


def ended_journal_ids(db: Transaction) -> set[str]:
    return set(db.scalars(select(_j.journal_id).where(_j.state != "running")))


def add_journal(db: Transaction, run_id: str, journal: StoredJournal) -> None:
    fixed = {"journal": journal.number, "journal_id": journal.id, "rank": journal.rank, "started": journal.started}
    _INSERT.run(db, {"run_id": run_id, **fixed, **_columns(journal), **_indexed_columns(journal)})


def save_journal(db: Transaction, run_id: str, journal: StoredJournal, recent: bytes | None) -> None:
    values = {"run": run_id, "number": journal.number, **_columns(journal), "recent": recent}
    # SQLite rewrites the index entries of every column that is set, changed or not.
    if journal.indexed != (journal.unsealed, False):
        values |= _indexed_columns(journal)
    _UPDATE.run(db, values)


def load_declarations(db: Transaction, run_id: str, journal: int) -> dict[int, bytes]:
    """Each key set of the journal's current segment, as packed series numbers."""
    declared: dict[int, bytes] = {}
    for data in db.scalars(_DECLARATIONS, {"run": run_id, "number": journal}):
        declared.update(msgspec.msgpack.decode(data, type=dict[int, bytes]))
    return declared


def add_declarations(db: Transaction, run_id: str, journal: int, position: int, declared: dict[int, bytes]) -> None:
    row = {"run_id": run_id, "journal": journal, "position": position, "data": msgspec.msgpack.encode(declared)}
    _DECLARE.run(db, row)


def forget_declarations(db: Transaction, run_id: str, journal: int) -> None:
    _FORGET_DECLARATIONS.run(db, {"run": run_id, "number": journal})
