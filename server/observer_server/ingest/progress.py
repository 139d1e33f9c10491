"""What a run's journals say about the run as a whole: its names, status, step count and step times."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from operator import attrgetter

from observer.journal.records import DEFAULT_PROJECT, MAX_TIME, Header
from observer.limits import MAX_STEP, printable
from observer_server.errors import InvalidError
from observer_server.store.journals import (
    StoredJournal,
    find_first_trainings,
    latest_by_rank,
    list_speaking,
    only_adds_values,
)
from observer_server.store.runs import STEP_TIME_BOUNDS_S, State, StepTimes, StoredRun
from observer_server.store.visibility import Cuts, Visibility

# Over ranks, the first of these that any rank has.
_PRECEDENCE: tuple[State, ...] = ("failed", "interrupted", "running", "pruned", "finished")
_MAX_DROP_REASONS = 64
# The one before the latest stays, since the latest may not have resumed yet and so taken back its steps.
_CURRENT_PER_RANK = 2


class ProjectConflictError(InvalidError):
    """The run's id belongs to another project. Nothing was stored."""

    status = 409


def check_project(run: StoredRun, project: str, start_time: float, now: float, remedy: str) -> None:
    """Raise `ProjectConflictError` unless a process that names `project` may write to the run."""
    if project in (run.project, DEFAULT_PROJECT):
        return
    # Ranks and evaluation scripts that name no project may arrive before the process that does.
    has_ended = run.status(now) != "running" and run.last_seen <= start_time
    if run.project != DEFAULT_PROJECT or (has_ended and run.digest.series):
        message = f"run {run.id!r} belongs to project {run.project!r}, so it takes no records of project {project!r}"
        raise ProjectConflictError(f"{message}: {remedy}", "project")


def describe(run: StoredRun, header: Header, started: float) -> None:
    """The latest process to start names the run. What it leaves out stays as an earlier one set it."""
    digest = run.digest
    latest = header.started >= digest.described
    if run.project == DEFAULT_PROJECT:
        run.project = header.project
    for holder, field in ((run, "name"), (run, "group"), (digest, "objective"), (digest, "pruning")):
        given = getattr(header, field)
        if given is not None and (latest or getattr(holder, field) is None):
            setattr(holder, field, given)
    digest.described = max(digest.described, header.started)
    digest.lowest_rank = header.rank if digest.lowest_rank is None else min(digest.lowest_rank, header.rank)
    run.created = min(run.created, started)


def settle_status(run: StoredRun, journals: list[StoredJournal]) -> dict[int, StoredJournal]:
    """Returns the journals that speak for their ranks."""
    by_rank = latest_by_rank(journals)
    if speakers := by_rank.values():
        deciding = min(speakers, key=lambda journal: (_PRECEDENCE.index(journal.state), journal.digest.last_time))
        run.state, run.digest.error = deciding.state or "running", deciding.digest.error
        run.digest.error_time = deciding.digest.last_time if deciding.state == "failed" else 0.0
        agreeing = (journal for journal in speakers if journal.state == deciding.state)
        run.digest.deciding_rank = max(agreeing, key=attrgetter("digest.last_time", "number")).rank
        silent = (journal.rank + 1 for journal in journals if journal.state is None)
        run.digest.world_size = max([*(journal.digest.world_size for journal in speakers), *silent])
    return by_rank


def visible_steps(journal: StoredJournal, cuts: Cuts) -> int:
    """How far the journal got, unless a later process went back."""
    return max(0, int(min(journal.digest.steps, cuts.limit(journal.digest.last_time * 1000))))


def run_steps(journals: list[StoredJournal], visibility: Visibility) -> tuple[int, StoredJournal | None]:
    """The furthest visible step count, and a journal that has it."""
    steps, furthest = 0, None
    # Of equals the newest, since ranks tend to restart in the order in which they started.
    for journal in sorted(journals, key=attrgetter("digest.steps", "number"), reverse=True):
        if journal.digest.steps <= steps:
            break
        visible = visible_steps(journal, visibility.cuts(journal.number, journal.rank, journal.digest.epoch))
        if visible > steps:
            steps, furthest = visible, journal
    return steps, furthest


def outlived(journals: list[StoredJournal]) -> list[StoredJournal]:
    """Those that have no say in the status until they are heard from again."""
    stated = [journal for journal in journals if journal.state is not None]
    newest = max(list_speaking(stated), key=attrgetter("started"), default=None)
    trainings = find_first_trainings(stated)
    heard: Counter[tuple[int, bool]] = Counter()
    found = []
    for journal in sorted(stated, key=attrgetter("digest.last_time", "started"), reverse=True):
        # Evaluations do not outlive a training, and the first training is what tells them apart.
        training = trainings.get(journal.rank)
        kind = journal.rank, only_adds_values(journal, training)
        heard[kind] += 1
        if heard[kind] > _CURRENT_PER_RANK and journal is not training and journal is not newest:
            found.append(journal)
    return found


def outranks(state: State | None, other: State) -> bool:
    return state is None or _PRECEDENCE.index(state) < _PRECEDENCE.index(other)


def count_dropped(run: StoredRun, counts: Mapping[str, int]) -> None:
    dropped = run.digest.dropped
    for given, count in counts.items():
        reason = printable(given, 64)
        if count > 0:
            reason = reason if reason in dropped or len(dropped) < _MAX_DROP_REASONS else "other"
            dropped[reason] = min(MAX_STEP, dropped.get(reason, 0) + count)


def add_step_times(run: StoredRun, columns: list[list[float]]) -> None:
    """`columns` are in the order of `NET_COLUMNS`."""
    totals = run.digest.step_times = run.digest.step_times or StepTimes()
    for seconds, odds, _marker, _host_seconds, input_seconds, items in zip(*columns, strict=True):
        if 0 < odds <= MAX_STEP and 0 <= seconds <= MAX_TIME:
            totals.counts[bisect_left(STEP_TIME_BOUNDS_S, seconds)] += odds
            totals.seconds += odds * seconds
            if 0 <= input_seconds <= MAX_TIME:
                totals.input_seconds = (totals.input_seconds or 0.0) + odds * input_seconds
            if 0 <= items <= MAX_STEP:
                totals.items = (totals.items or 0.0) + odds * items
