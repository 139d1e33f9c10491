"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _has(column: str) -> sa.TextClause:
    return sa.text(f"{column} IS NOT NULL")


def upgrade() -> None:
    op.create_table(
        "deleted_runs",
        sa.Column("run_id", TEXT, autoincrement=False, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("journal_ids", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", name=op.f("deleted_runs_pkey")),
    )
    op.create_table(
        "runs",
        sa.Column("run_id", TEXT, autoincrement=False, nullable=False),
        sa.Column("incarnation", sa.BigInteger(), nullable=False),
        sa.Column("project", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=True),
        sa.Column("group_name", TEXT, nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("last_seen", sa.Double(), nullable=False),
        sa.Column("state", TEXT, nullable=False),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("objective_metric", TEXT, nullable=False),
        sa.Column("objective_mode", TEXT, nullable=False),
        sa.Column("best_loss", sa.Double(), nullable=True),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", name=op.f("runs_pkey")),
    )
    op.create_index("runs_by_age", "runs", ["created"])
    op.create_index("runs_by_best", "runs", ["objective_metric", "objective_mode", "best_loss"])
    op.create_index("runs_by_best_in_project", "runs", ["project", "objective_metric", "objective_mode", "best_loss"])
    op.create_index("runs_by_project", "runs", ["project", "created"])
    op.create_index("runs_by_state", "runs", ["state"])

    op.create_table(
        "assessments",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("assessments_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", name=op.f("assessments_pkey")),
    )
    op.create_table(
        "batch_ids",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("batch_id", TEXT, autoincrement=False, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("batch_ids_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "batch_id", name=op.f("batch_ids_pkey")),
    )
    op.create_table(
        "batches",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("journal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("points", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("batches_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "journal", "position", name=op.f("batches_pkey")),
    )
    op.create_table(
        "chunks",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("journal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("series", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("points", sa.Integer(), nullable=False),
        sa.Column("growing", sa.Boolean(), nullable=False),
        sa.Column("min_step", sa.BigInteger(), nullable=False),
        sa.Column("max_step", sa.BigInteger(), nullable=False),
        sa.Column("min_time_ms", sa.BigInteger(), nullable=False),
        sa.Column("max_time_ms", sa.BigInteger(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.Column("outline_shift", sa.Integer(), nullable=True),
        sa.Column("outline", sa.LargeBinary(), nullable=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("chunks_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "journal", "series", "position", name=op.f("chunks_pkey")),
    )
    op.create_index("chunks_by_end", "chunks", ["run_id", "journal", "max_step"], postgresql_where=_has("max_step"))
    op.create_index(
        "chunks_growing", "chunks", ["run_id", "journal", "epoch", "growing"], postgresql_where=_has("growing")
    )

    op.create_table(
        "commands",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("commands_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "number", name=op.f("commands_pkey")),
    )
    op.create_table(
        "configs",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("configs_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", name=op.f("configs_pkey")),
    )
    op.create_table(
        "declarations",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("journal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("declarations_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "journal", "position", name=op.f("declarations_pkey")),
    )
    op.create_table(
        "journals",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("journal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("journal_id", TEXT, nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.Column("last_seen", sa.Double(), nullable=False),
        sa.Column("state", TEXT, nullable=True),
        sa.Column("committed", sa.BigInteger(), nullable=False),
        sa.Column("unsealed", sa.Boolean(), nullable=False),
        sa.Column("seal_due", sa.Double(), nullable=False),
        sa.Column("reach", sa.BigInteger(), nullable=True),
        sa.Column("retired", sa.Boolean(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("recent", sa.LargeBinary(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("journals_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "journal", name=op.f("journals_pkey")),
    )
    op.create_index(
        "journals_by_id", "journals", ["run_id", "journal_id"], unique=True, postgresql_where=_has("journal_id")
    )
    op.create_index("journals_by_rank", "journals", ["run_id", "rank", "reach"], postgresql_where=_has("rank"))
    op.create_index("journals_current", "journals", ["run_id", "retired"], postgresql_where=sa.text("NOT retired"))
    op.create_index("journals_unsealed", "journals", ["unsealed"])

    op.create_table(
        "resumes",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("rank", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("journal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("epoch", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("world_size", sa.Integer(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("began", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("resumes_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "rank", "journal", "epoch", name=op.f("resumes_pkey")),
    )
    op.create_index("resumes_by_time", "resumes", ["run_id", "rank", "began"], postgresql_where=_has("began"))

    op.create_table(
        "rungs",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("step", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("value", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("rungs_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "step", name=op.f("rungs_pkey")),
    )
    op.create_table(
        "samples",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("kind", TEXT, autoincrement=False, nullable=False),
        sa.Column("journal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("time_ms", sa.BigInteger(), nullable=False),
        sa.Column("marker", sa.BigInteger(), nullable=False),
        sa.Column("odds", sa.Double(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("samples_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "kind", "journal", "position", name=op.f("samples_pkey")),
    )
    op.create_index("samples_by_step", "samples", ["run_id", "kind", "step"], postgresql_where=_has("step"))

    op.create_table(
        "series",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("series", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("namespace", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=True),
        sa.Column("settled", sa.LargeBinary(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("series_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "series", name=op.f("series_pkey")),
    )
    op.create_index("series_across_runs", "series", ["name"])
    op.create_index(
        "series_by_name", "series", ["run_id", "namespace", "name", "rank"], unique=True, postgresql_where=_has("name")
    )
    op.create_index("series_by_rank", "series", ["run_id", "rank"], postgresql_where=sa.text("length(name) >= 0"))

    op.create_table(
        "timers",
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("journal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"], name=op.f("timers_run_fkey"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "journal", name=op.f("timers_pkey")),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Chunks are compressed already, and the other two are replaced too soon to be worth it.
        for table, column in (("chunks", "data"), ("batches", "data"), ("journals", "recent")):
            op.execute(f"ALTER TABLE {table} ALTER COLUMN {column} SET STORAGE EXTERNAL")
        # With no statistics on it, a run is taken for a two-hundredth of a table and not for as small as most.
        for table in ("journals", "declarations", "series", "batches", "chunks", "samples", "resumes"):
            op.execute(f"ALTER TABLE {table} ALTER COLUMN run_id SET STATISTICS 0")
