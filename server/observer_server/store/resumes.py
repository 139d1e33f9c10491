"""The rows that record resumes. `visibility` works out what they hide."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import bindparam, literal_column, select

from observer_server.store import schema
from observer_server.store.database import Transaction
from observer_server.store.prepared import Prepared

EVER = -math.inf
COLUMNS = np.dtype(
    [("journal", "i8"), ("epoch", "i8"), ("world_size", "i8"), ("step", "i8"), ("time", "f8"), ("began", "f8")]
)
_LATEST = 16

_r = schema.resumes.c
_OF_RANK = (_r.run_id == bindparam("run")) & (_r.rank == bindparam("rank"))
_SINCE = Prepared(select(*(_r[name] for name in COLUMNS.names or ())).where(_OF_RANK, _r.began >= bindparam("since")))
_NEWEST_FIRST = select(_r.began).where(_OF_RANK, _r.began >= literal_column("0")).order_by(_r.began.desc())
# An unprepared PostgreSQL plan that sees the offset sorts all of the rank's resumes.
_NTH_LATEST = Prepared(_NEWEST_FIRST.limit(literal_column("1")).offset(select(bindparam("n")).scalar_subquery()))
_OWN = select(_r.began).where(_OF_RANK, _r.journal == bindparam("journal"), _r.epoch >= bindparam("epoch"))
_FIRST_OWN = Prepared(_OWN.order_by(_r.epoch).suffix_with("LIMIT 1"))
# Adding 0 keeps PostgreSQL off the key, through which it would sort all of the rank's reruns.
_IS_RERUN = _r.epoch + literal_column("0") < literal_column("1")
_LATEST_RERUN = Prepared(_NEWEST_FIRST.where(_IS_RERUN).suffix_with("LIMIT 1"))


class StoredResume(NamedTuple):
    journal: int
    epoch: int
    rank: int
    world_size: int
    step: int
    time: float
    began: float

    def covers(self, rank: int) -> bool:
        return rank == self.rank or (self.rank == 0 and rank >= self.world_size)


def add_resumes(db: Transaction, run_id: str, resumes: Sequence[StoredResume]) -> None:
    db.execute(schema.resumes.insert(), [{"run_id": run_id, **resume._asdict()} for resume in resumes])


def get_latest_rerun_time(db: Transaction, run_id: str, rank: int) -> float:
    """A rerun is the only resume in epoch 0."""
    rows = _LATEST_RERUN.run(db, {"run": run_id, "rank": rank})
    return float(rows[0][0]) if rows else EVER


class ResumeReader:
    """Reads a rank's latest few resumes where those will do, as they do for a restart, and else all of them."""

    def __init__(self, db: Transaction, run_id: str, count: int) -> None:
        """`count` is how many the run has."""
        self._db, self._run_id, self._count = db, run_id, count
        self._rows: dict[tuple[int, float], np.ndarray] = {}
        self._latest: dict[int, float] = {}
        self._asked = 0

    def of_rank(self, rank: int, since: float) -> np.ndarray:
        """By journal and epoch."""
        if (rank, since) not in self._rows:
            rows = _SINCE.run(self._db, {"run": self._run_id, "rank": rank, "since": since})
            self._rows[rank, since] = np.array(sorted(rows), COLUMNS)
        return self._rows[rank, since]

    def since_for(self, journal: int, rank: int, epoch: int) -> float:
        """A time from which the rank's resumes include the journal's own, of this epoch and all later ones."""
        self._asked += 1
        if not self._asked <= _LATEST < self._count:
            return EVER
        where = {"run": self._run_id, "rank": rank}
        if rank not in self._latest:
            found = _NTH_LATEST.run(self._db, {**where, "n": _LATEST - 1})
            self._latest[rank] = found[0][0] if found else EVER
        own = _FIRST_OWN.run(self._db, {**where, "journal": journal, "epoch": epoch})
        return EVER if own and own[0][0] < self._latest[rank] else self._latest[rank]
