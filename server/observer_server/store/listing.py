"""Finding and ordering runs. Nothing here reads a point."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_, func, or_, select, true, tuple_

from observer.best import Mode
from observer.results.runs import Leader, Status
from observer_server.store import catalog, schema
from observer_server.store.database import Transaction
from observer_server.store.runs import LOST_AFTER_S, SELECT_RUNS, StoredRun, get_runs, run_from_row

_r = schema.runs.c
SORT_COLUMNS = {
    "created": _r.created,
    "last_seen": _r.last_seen,
    "id": _r.run_id,
    "name": _r.name,
    "project": _r.project,
    "group": _r.group_name,
    "status": _r.state,
    "steps": _r.steps,
    "best": _r.best_loss,
}
SORT_STATISTICS = ("last", "min", "max")

Position = tuple[str | int | float | None, str]
"""A run's place in a sorted list: its sort value, then its id."""


class RunFilter(NamedTuple):
    project: str | None = None
    group: str | None = None
    status: Status | None = None
    search: str | None = None
    """Text that the id, the name or the group contains."""
    seen_since: float | None = None
    seen_before: float | None = None

    def condition(self, now: float) -> ColumnElement[bool]:
        conditions: list[ColumnElement[bool]] = []
        if self.project is not None:
            conditions.append(_r.project == self.project)
        if self.group is not None:
            conditions.append(_r.group_name == self.group)
        if self.status in ("running", "lost"):
            fresh = _r.last_seen >= now - LOST_AFTER_S
            conditions += [_r.state == "running", fresh if self.status == "running" else ~fresh]
        elif self.status is not None:
            conditions.append(_r.state == self.status)
        if self.search:
            texts = (_r.run_id, _r.name, _r.group_name)
            conditions.append(or_(*(text.icontains(self.search, autoescape=True) for text in texts)))
        if self.seen_since is not None:
            conditions.append(_r.last_seen >= self.seen_since)
        if self.seen_before is not None:
            conditions.append(_r.last_seen < self.seen_before)
        return and_(true(), *conditions)


class Order(NamedTuple):
    """A key of `SORT_COLUMNS`, or one of `SORT_STATISTICS` with a metric. Runs without a value always come last."""

    key: str
    descending: bool = False
    metric: str | None = None

    @property
    def value_type(self) -> type:
        return float if self.metric is not None else SORT_COLUMNS[self.key].type.python_type


def list_runs(
    db: Transaction, wanted: RunFilter, order: Order, limit: int, after: Position | None, now: float
) -> list[tuple[StoredRun, Position]]:
    if order.metric is not None:
        return _by_metric(db, wanted.condition(now), order, order.metric, limit, after)
    column = SORT_COLUMNS[order.key]
    statement = SELECT_RUNS.add_columns(column.label("position")).where(wanted.condition(now))
    # Two queries, because the databases disagree on where NULL sorts, and NULLS LAST keeps SQLite off the index.
    queries = []
    if after is None or after[0] is not None:
        valued = statement.where(column.is_not(None))
        if after is not None:
            place = tuple_(column, _r.run_id)
            valued = valued.where(place < after if order.descending else place > after)
        keys = (column, _r.run_id)
        queries.append(valued.order_by(*(key.desc() if order.descending else key for key in keys)))
    if column.nullable:
        last_id = after[1] if after is not None and after[0] is None else ""
        queries.append(statement.where(column.is_(None), _r.run_id > last_id).order_by(_r.run_id))
    found: list[tuple[StoredRun, Position]] = []
    for query in queries:
        if len(found) < limit:
            found += [(run_from_row(row), (row[-1], row[0])) for row in db.execute(query.limit(limit - len(found)))]
    return found


def _by_metric(
    db: Transaction, condition: ColumnElement[bool], order: Order, metric: str, limit: int, after: Position | None
) -> list[tuple[StoredRun, Position]]:
    sign = -1 if order.descending else 1
    valued = {
        run_id: sign * value
        for (run_id, _), summary in catalog.across_runs(db, [metric], condition).items()
        if not math.isnan(value := getattr(summary, order.key)) and (order.key == "last" or summary.has_finite)
    }
    last_value, last_id = after or (None, "")
    page: list[Position] = []
    if after is None or last_value is not None:
        ranked: Iterable[tuple[float, str]] = zip(valued.values(), valued, strict=True)
        if last_value is not None:
            start = sign * float(last_value), last_id
            ranked = (place for place in ranked if place > start)
        page = [(sign * value, run_id) for value, run_id in heapq.nsmallest(limit, ranked)]
    if len(page) < limit:
        later = select(_r.run_id).where(condition, _r.run_id > (last_id if last_value is None else ""))
        unvalued = [run_id for run_id in db.scalars(later.order_by(_r.run_id)).all() if run_id not in valued]
        page += [(None, run_id) for run_id in unvalued[: limit - len(page)]]
    return list(zip(get_runs(db, [run_id for _, run_id in page]), page, strict=True))


def count_by_project(db: Transaction) -> list[tuple[str, int]]:
    rows = db.execute(select(_r.project, func.count()).group_by(_r.project).order_by(_r.project))
    return [(project, count) for project, count in rows]


def latest_objective(db: Transaction, condition: ColumnElement[bool], metric: str | None) -> tuple[str, Mode] | None:
    """The objective of the newest run that has a best value, optionally among those that judge `metric`."""
    statement = select(_r.objective_metric, _r.objective_mode).where(condition, _r.best_loss.is_not(None))
    if metric is not None:
        # Concatenation keeps SQLite on the index by age, where the first row usually answers.
        statement = statement.where(_r.objective_metric + "" == metric)
    row = db.execute(statement.order_by(_r.created.desc()).limit(1)).first()
    return None if row is None else (row[0], row[1])


def leaders(db: Transaction, condition: ColumnElement[bool], metric: str, mode: Mode, k: int) -> list[Leader]:
    """Runs whose objective this is stand by their best; the others by the metric's minimum or maximum."""
    sign = 1 if mode == "min" else -1
    judged = and_(_r.objective_metric == metric, _r.objective_mode == mode)
    top = SELECT_RUNS.where(condition, judged, _r.best_loss.is_not(None)).order_by(_r.best_loss, _r.run_id).limit(k)
    found = [
        Leader(run.id, run.name, best.value, best.step)
        for run in map(run_from_row, db.execute(top))
        if run.digest.judgement and (best := run.digest.judgement.state.best)
    ]
    # Written as ranges, so that the index shows at once that a sweep has no other objective.
    other_mode = and_(_r.objective_metric == metric, _r.objective_mode == ("max" if mode == "min" else "min"))
    others = (_r.objective_metric < metric, _r.objective_metric > metric, other_mode)
    if db.scalar(select(or_(*(select(_r.run_id).where(condition, other).exists() for other in others)))):
        extremes = [
            (sign * summary.min, run_id, summary.min_step)
            if mode == "min"
            else (sign * summary.max, run_id, summary.max_step)
            for (run_id, _), summary in catalog.across_runs(db, [metric], and_(condition, ~judged)).items()
            if summary.has_finite
        ]
        extremes = heapq.nsmallest(k, extremes)
        runs = get_runs(db, [run_id for _, run_id, _ in extremes])
        found += [
            Leader(run.id, run.name, sign * loss, step) for run, (loss, _, step) in zip(runs, extremes, strict=True)
        ]
    return sorted(found, key=lambda leader: (sign * leader.value, leader.id))[:k]
