"""A run's best, from the visible points of the lowest rank that logs its objective.

An evaluation may be on any data, so its points count only if no other process has logged the objective.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from observer.best import Best, BestState, BestTracker, Objective
from observer_server.store import catalog
from observer_server.store.points import Points
from observer_server.store.reader import RunReader, Window
from observer_server.store.runs import Judgement, SettledJudgement, StoredRun


def best_events(points: Points, objective: Objective, state: BestState) -> tuple[Points, BestState]:
    """The best-loss events among points in arrival order, and the state to go on from."""
    if objective.decay:
        tracker = BestTracker(objective, state)
        judged = enumerate(zip(points.value.tolist(), points.step.tolist(), strict=True))
        found = {index: best.value for index, point in judged if tracker.judge(*point) and (best := tracker.best)}
        events = points.take(np.array(list(found), np.int64))._replace(value=np.array(list(found.values()), np.float64))
        return events, tracker.state()
    # Without an average, an event is a value below the running minimum, which NumPy finds a hundred times faster.
    so_far = math.inf if state.best is None else objective.sign * state.best.value
    loss = np.concatenate(([so_far], np.where(np.isfinite(points.value), objective.sign * points.value, math.inf)))
    events = points.take(loss[1:] < np.minimum.accumulate(loss)[:-1])
    return events, BestState(Best(float(events.value[-1]), int(events.step[-1]))) if events.size else state


def all_best_events(reader: RunReader) -> Iterator[Points]:
    state = BestState()
    found = _objective_series(reader)
    digest = reader.run.digest
    excluded = () if digest.judgement and digest.judgement.is_from_evaluations else digest.evaluation_journals
    for _, points in reader.arrivals_in_parts(*found, excluded_journals=excluded) if found else ():
        events, state = best_events(points, reader.run.objective, state)
        yield events


def judge_afresh(reader: RunReader, found: tuple[int, int] | None = None) -> Judgement | None:
    """`found` is the objective's series and rank, if the caller knows them."""
    found = found or _objective_series(reader)
    if found is None:
        return None
    objective, evaluations = reader.run.objective, reader.run.digest.evaluation_journals
    judgement = _judge_parts(None, objective, reader.arrivals_in_parts(*found, excluded_journals=evaluations), found[1])
    if judgement is None and evaluations:
        judgement = _judge_parts(None, objective, reader.arrivals_in_parts(*found), found[1])
        return _mark_source(judgement, is_evaluation=True)
    return judgement


def judge_after_resume(reader: RunReader, rank: int, step: int) -> None:
    """Renew the judgement, which was of this rank.

    The summaries must be up to date, and no resume may have cut into `settled`.
    """
    run, digest = reader.run, reader.run.digest
    found = catalog.first_with_points(reader.db, run.id, "metric", run.objective.metric, rank)
    if found is None or found[1] != rank or (total := catalog.stored_summary(reader.db, run.id, found[0])) is None:
        # Another rank takes over, if any has points, and its stored summary may lack its recent ones.
        digest.judgement, digest.settled = found and judge_afresh(reader, found), None
        return
    settled, judgement = digest.settled, None
    if settled is not None and settled.series == found[0] and not settled.judgement.is_from_evaluations:
        judgement, points = settled.judgement, settled.points
        for journal, part in reader.arrivals_in_parts(*found, Window(settled.below), digest.evaluation_journals):
            if part.time_ms.min() <= settled.judgement.time_ms:
                break
            judgement, points = _judge_parts(judgement, run.objective, [(journal, part)], found[1]), points + part.size
        # Any that are missing came before the settled ones, in time or in step.
        judgement = judgement if points == total.count else None
    digest.judgement = judgement = judgement or judge_afresh(reader, found)
    below = catalog.Settled.by_resume(step, total).below
    digest.settled = SettledJudgement(found[0], total.count, below, judgement) if judgement else None


def _objective_series(reader: RunReader) -> tuple[int, int] | None:
    return catalog.find_series(reader.db, reader.run.id, "metric", reader.run.objective.metric, None)


def _judge_parts(
    judgement: Judgement | None, objective: Objective, parts: Iterable[tuple[int, Points]], rank: int
) -> Judgement | None:
    """Go on with points that follow all those judged so far."""
    for journal, points in parts:
        state, time_ms = (judgement.state, judgement.time_ms) if judgement else (BestState(), 0)
        state = best_events(points, objective, state)[1]
        judgement = Judgement(rank, journal, max(time_ms, int(points.time_ms.max())), state, float(points.value[-1]))
    return judgement


def judge_more(run: StoredRun, points: Points, journal: int, rank: int) -> Judgement | None:
    """Go on with newly arrived points. None if they do not simply follow the others, and all must be judged afresh."""
    judgement, is_evaluation = run.digest.judgement, journal in run.digest.evaluation_journals
    if judgement is not None and rank > judgement.rank:
        return judgement
    if judgement is not None and rank == judgement.rank and is_evaluation != judgement.is_from_evaluations:
        return judgement if is_evaluation else None
    return _mark_source(_extend_judgement(judgement, run.objective, points, journal, rank), is_evaluation=is_evaluation)


def _mark_source(judgement: Judgement | None, *, is_evaluation: bool) -> Judgement | None:
    if judgement is not None:
        judgement.is_from_evaluations = is_evaluation
    return judgement


def _extend_judgement(
    judgement: Judgement | None, objective: Objective, points: Points, journal: int, rank: int
) -> Judgement | None:
    if judgement is not None and rank != judgement.rank:
        # A lower rank had no visible points until now, or the judgement would have been its own.
        return _judge_parts(None, objective, [(journal, points)], rank)
    if judgement is None or journal == judgement.journal or int(points.time_ms[0]) > judgement.time_ms:
        return _judge_parts(judgement, objective, [(journal, points)], rank)
    best = judgement.state.best
    # Out of order, only an average or a tie with the best can change the outcome.
    if objective.decay or (best is not None and (points.value == best.value).any()):
        return None
    latest_ms = int(points.time_ms.max())
    last = float(points.value[-1]) if latest_ms > judgement.time_ms else judgement.last
    return Judgement(
        rank, -1, max(latest_ms, judgement.time_ms), best_events(points, objective, judgement.state)[1], last
    )
