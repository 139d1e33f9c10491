"""One schema for SQLite, PostgreSQL and Citus: every key starts with the run id.

Values live in binary columns, since neither database keeps every float64 as it is. Float columns only sort.
Large columns come last, so that SQLite reaches the small ones without reading them.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData(naming_convention={"pk": "%(table_name)s_pkey", "fk": "%(table_name)s_run_fkey"})

# Byte order in both databases, so that lists and their cursors agree.
_Text = Text().with_variant(Text(collation="C"), "postgresql")


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _of_run(name: str, *columns: Column[Any] | Index) -> Table:
    run_id = Column("run_id", _Text, ForeignKey("runs.run_id", ondelete="CASCADE"), primary_key=True)
    return Table(name, metadata, run_id, *columns)


def _within_run(name: str, *columns: str, when: str, unique: bool = False) -> Index:
    """An index that PostgreSQL may use only where a query implies `when`, as a comparison implies IS NOT NULL.

    Its statistics take a new run for as small as most. It would then use any index that starts with the run id, and go
    through the whole run for each row that it looks up.
    """
    return Index(name, "run_id", *columns, unique=unique, postgresql_where=text(when))


_ANY_NAME = "length(name) >= 0"
ANY_NAME = text(_ANY_NAME)
"""Always true. A query for all of a rank's series says it, since one for a single series names the rank too."""


runs = Table(
    "runs",
    metadata,
    _key("run_id", _Text),
    # Tells a run from an earlier, deleted one with the same id.
    _required("incarnation", BigInteger),
    _required("project", _Text),
    Column("name", _Text),
    Column("group_name", _Text),
    _required("created", Double),
    _required("last_seen", Double),
    # Never "lost": that is read off `last_seen`.
    _required("state", _Text),
    _required("steps", BigInteger),
    _required("objective_metric", _Text),
    _required("objective_mode", _Text),
    # The best value, negated for mode "max", so that lower is always better.
    Column("best_loss", Double),
    _required("digest", LargeBinary),
    Index("runs_by_age", "created"),
    Index("runs_by_project", "project", "created"),
    Index("runs_by_state", "state"),
    Index("runs_by_best", "objective_metric", "objective_mode", "best_loss"),
    Index("runs_by_best_in_project", "project", "objective_metric", "objective_mode", "best_loss"),
)

deleted_runs = Table(
    "deleted_runs", metadata, _key("run_id", _Text), _required("time", Double), _required("journal_ids", LargeBinary)
)

configs = _of_run("configs", _required("time", Double), _required("data", LargeBinary))

journals = _of_run(
    "journals",
    # Stands for the journal in other tables.
    _key("journal", Integer),
    _required("journal_id", _Text),
    _required("rank", Integer),
    _required("started", Double),
    _required("last_seen", Double),
    # NULL for a writer that adds points without speaking for the run's status.
    Column("state", _Text),
    _required("committed", BigInteger),
    _required("unsealed", Boolean),
    _required("seal_due", Double),
    # No visible point lies beyond this step, or anywhere if it is NULL. The highest there is while it is unsealed.
    Column("reach", BigInteger),
    # Later processes have taken over, so the run's status and step count can be worked out without it.
    _required("retired", Boolean),
    _required("digest", LargeBinary),
    # Summaries of the points that are not yet in `series.summary`, by series.
    Column("recent", LargeBinary),
    _within_run("journals_by_id", "journal_id", when="journal_id IS NOT NULL", unique=True),
    _within_run("journals_by_rank", "rank", "reach", when="rank IS NOT NULL"),
    _within_run("journals_current", "retired", when="NOT retired"),
    Index("journals_unsealed", "unsealed"),
)

declarations = _of_run(
    "declarations", _key("journal", Integer), _key("position", BigInteger), _required("data", LargeBinary)
)

series = _of_run(
    "series",
    _key("series", Integer),
    _required("namespace", _Text),
    _required("name", _Text),
    _required("rank", Integer),
    Column("summary", LargeBinary),
    # The summary as the latest resume left it, so that the next resume need read only what came since.
    Column("settled", LargeBinary),
    _within_run("series_by_name", "namespace", "name", "rank", when="name IS NOT NULL", unique=True),
    _within_run("series_by_rank", "rank", when=_ANY_NAME),
    Index("series_across_runs", "name"),
)

batches = _of_run(
    "batches",
    _key("journal", Integer),
    _key("position", BigInteger),
    _required("epoch", Integer),
    _required("points", Integer),
    _required("data", LargeBinary),
)

chunks = _of_run(
    "chunks",
    _key("journal", Integer),
    _key("series", Integer),
    _key("position", BigInteger),
    _required("epoch", Integer),
    _required("points", Integer),
    # Not yet full, so a later seal may merge it.
    _required("growing", Boolean),
    _required("min_step", BigInteger),
    _required("max_step", BigInteger),
    _required("min_time_ms", BigInteger),
    _required("max_time_ms", BigInteger),
    _required("summary", LargeBinary),
    Column("outline_shift", Integer),
    Column("outline", LargeBinary),
    _required("data", LargeBinary),
    _within_run("chunks_growing", "journal", "epoch", "growing", when="growing IS NOT NULL"),
    # A resume reads the chunks near the end alone.
    _within_run("chunks_by_end", "journal", "max_step", when="max_step IS NOT NULL"),
)

samples = _of_run(
    "samples",
    _key("kind", _Text),
    _key("journal", Integer),
    _key("position", BigInteger),
    _required("name", _Text),
    _required("rank", Integer),
    _required("epoch", Integer),
    _required("step", BigInteger),
    _required("time_ms", BigInteger),
    _required("marker", BigInteger),
    _required("odds", Double),
    _required("body", LargeBinary),
    _within_run("samples_by_step", "kind", "step", when="step IS NOT NULL"),
)

resumes = _of_run(
    "resumes",
    _key("rank", Integer),
    _key("journal", Integer),
    _key("epoch", Integer),
    _required("world_size", Integer),
    _required("step", BigInteger),
    _required("time", Double),
    # The latest time of the journal's resumes up to this one, which differs if its clock was set back.
    _required("began", Double),
    _within_run("resumes_by_time", "rank", "began", when="began IS NOT NULL"),
)

timers = _of_run("timers", _key("journal", Integer), _required("rank", Integer), _required("data", LargeBinary))

commands = _of_run("commands", _key("number", Integer), _required("data", LargeBinary))

batch_ids = _of_run("batch_ids", _key("batch_id", _Text))

# A run's best objective value on reaching each rung of successive halving. NULL: it had no finite value.
rungs = _of_run("rungs", _key("step", BigInteger), Column("value", Double))

# What the finding rules last concluded, so that a scrape reads no series.
assessments = _of_run("assessments", _required("time", Double), _required("data", LargeBinary))
