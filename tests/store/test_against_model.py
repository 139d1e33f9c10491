"""The store against a plain list of points, whatever the order of arrival, the clocks and the moments of sealing."""

import math
import uuid
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from observer.attempts import Attempt
from observer.best import BestTracker, Objective
from observer.journal.records import Header, Sample
from observer.operators import SAMPLE_KIND, OperatorProfile
from observer_server.analysis import net, operators, runs, series
from observer_server.errors import NotFoundError
from observer_server.store import chunks, resumes, sealing
from observer_server.store import reader as reader_module
from observer_server.store.downsample import thin
from observer_server.store.listing import RunFilter
from observer_server.store.points import Points
from observer_server.store.reader import Window
from tests.support.scripted import ScriptedJournal

NAMES = ["loss", "a", "b"]
PROCESSES = [(0, 2), (1, 2), (0, 1), (0, 2), (0, 2), (0, 2)]
"""The rank and world size of each process that may write."""

steps = st.integers(-2, 12)
values = st.sampled_from([math.nan, math.inf, -math.inf, 1.0, 2.0]) | st.integers(-50, 50).map(lambda n: n / 4)
process = st.integers(0, len(PROCESSES) - 1)
log = st.tuples(st.just("log"), process, steps, st.dictionaries(st.sampled_from(NAMES), values, min_size=1))
actions = st.one_of(
    log,
    log,
    log,
    st.tuples(st.just("resume"), process, steps),
    st.tuples(st.just("sample"), process, steps, st.integers(1, 40), st.sampled_from([0, 1, 1, 5])),
    st.tuples(st.just("deliver"), process, st.integers(1, 8)),
    st.tuples(st.just("deliver"), process, st.none()),
    st.tuples(st.just("seal")),
)


@st.composite
def training(draw):
    """Mostly rising steps with resumes a little way back, which go on from what the resume before left."""
    script, step, writer = [], 0, 0
    for _ in range(draw(st.integers(3, 8))):
        for _ in range(draw(st.integers(1, 5))):
            script.append(("log", writer, step, {"loss": draw(values), "a": draw(values)}))
            step += 1
        script += draw(st.lists(actions, max_size=2))
        script += [("deliver", writer, None), ("seal",), ("deliver", writer, None)][: draw(st.integers(0, 3))]
        step, writer = step - draw(st.integers(0, 5)), draw(st.sampled_from([writer, 0, 3, 4, 5]))
        script += [("resume", writer, step), *[("deliver", writer, None)] * draw(st.integers(0, 3))]
    return script


scripts = st.lists(actions, min_size=15, max_size=70) | training()
skews = st.sampled_from([0, 0, -3, 3, -120, 120, 86400])
objectives = st.builds(Objective, mode=st.sampled_from(["min", "max"]), decay=st.sampled_from([0.0, 0.0, 0.5]))


class Point(NamedTuple):
    name: str
    rank: int
    step: int
    value: float
    time: float
    odds: int = 1


class Model:
    def __init__(self):
        self.all, self.visible = [], []

    def log(self, point):
        self.all.append(point)
        self.visible.append(point)

    def resume(self, rank, world_size, step):
        def hidden(point):
            return point.step >= step and (point.rank == rank or (rank == 0 and point.rank >= world_size))

        self.visible = [point for point in self.visible if not hidden(point)]

    def arrivals(self, name, rank=None, superseded=False):
        named = [point for point in (self.all if superseded else self.visible) if point.name == name]
        rank = min((point.rank for point in named), default=0) if rank is None else rank
        return [point for point in named if point.rank == rank]

    def series(self, name, rank=None, superseded=False):
        return sorted(self.arrivals(name, rank, superseded), key=lambda point: point.step)


@pytest.fixture(autouse=True)
def tiny_chunks(monkeypatch):
    """So that a few dozen points fill, merge and outline chunks."""
    monkeypatch.setattr(chunks, "FULL_CHUNK_POINTS", 6)
    monkeypatch.setattr(sealing, "FULL_CHUNK_POINTS", 6)
    monkeypatch.setattr(sealing, "_MERGE_FAN_IN", 2)
    monkeypatch.setattr(sealing, "_MAX_POINTS_AT_ONCE", 20)
    monkeypatch.setattr(reader_module, "_POINTS_IN_A_SPAN", 2)
    monkeypatch.setattr(resumes, "_LATEST", 2)
    monkeypatch.setattr(chunks, "_COARSER_BITS", 1)
    monkeypatch.setattr(chunks, "_MIN_OUTLINED_POINTS", 4)
    monkeypatch.setattr(chunks, "_POINTS_PER_OUTLINE_BUCKET", 2)


def play(service, script, objective, final_order, hasty, skews_s):
    """When `hasty`, all that a process does before another's turn falls in one millisecond."""
    run_id, model, journals = uuid.uuid4().hex, Model(), {}
    now, writer = 1_000_000, None
    for action, *arguments in script:
        if action == "seal":
            seal(service)
            continue
        if action != "deliver" and not (hasty and writer == arguments[0]):
            now, writer, resumes = now + 1, arguments[0], 0
        rank, world_size = PROCESSES[arguments[0]]
        journal, skew_s = journals.get(arguments[0]), skews_s[arguments[0]]
        clock = now + skew_s
        if journal is None:
            header = {"project": run_id, "rank": rank, "world_size": world_size, "objective": objective}
            journal = journals[arguments[0]] = ScriptedJournal(run_id, clock, -skew_s, **header)
        if action == "log":
            journal.log(arguments[1], clock, arguments[2])
            for name, value in arguments[2].items():
                model.log(Point(name, rank, arguments[1], value, now))
        elif action == "sample":
            _, step, seconds, odds = arguments
            body = msgspec.Raw(msgspec.msgpack.encode(OperatorProfile("cpu", seconds, None, {}, [])))
            journal.net(step, clock, seconds, odds).add(Sample(SAMPLE_KIND, step, clock, body, odds=odds))
            model.log(Point("sample", rank, step, float(seconds), now, odds))
        elif action == "resume":
            resumes += 1
            journal.resume(arguments[1], clock + resumes / 100_000)
            model.resume(rank, world_size, arguments[1])
        else:
            journal.deliver(service, arguments[1])
    for index in final_order:
        if index in journals:
            journals[index].deliver(service)
    return run_id if journals else None, model


def seal(service):
    while True:
        with service.database.read() as db:
            due = sealing.journals_due(db, math.inf)
        if not due:
            return
        for run_id, journal_id in due:
            sealing.seal(service.database, run_id, journal_id, 0.0)


def read(reader, name, rank, window, max_points=None):
    try:
        found = series.read_series(reader, name, rank, window, max_points)
    except NotFoundError:
        return [], 0
    return list(
        zip(found.step.tolist(), map(repr, found.value.tolist()), found.time.tolist(), strict=True)
    ), found.total


def rows(points):
    return [(point.step, repr(point.value), point.time) for point in points]


def check_series(reader, model):
    for name in NAMES:
        for rank in (None, 1):
            assert read(reader, name, rank, Window())[0] == rows(model.series(name, rank))
        assert read(reader, name, 0, Window(superseded=True))[0] == rows(model.series(name, 0, superseded=True))
        expected = model.series(name)
        assert read(reader, name, None, Window(3, 7))[0] == rows(point for point in expected if 3 <= point.step <= 7)
    expected = model.series("loss")
    columns = [[p.step for p in expected], [p.time for p in expected], [p.value for p in expected]]
    for max_points in (3, 8):
        step, time, value = thin(Points(*map(np.array, columns)), max_points)
        thinned = list(zip(step.tolist(), map(repr, value.tolist()), time.tolist(), strict=True))
        assert read(reader, "loss", None, Window(), max_points) == (thinned, len(expected))


def check_summaries(reader, model):
    found = {summary.name: summary for summary in series.metric_summaries(reader, None)}
    assert found.keys() == {point.name for point in model.visible} - {"sample"}
    for name, summary in found.items():
        points = model.series(name)
        finite = [point for point in points if math.isfinite(point.value)]
        low, high = (pick(finite, key=lambda point: point.value, default=None) for pick in (min, max))
        assert (summary.count, summary.non_finite) == (len(points), len(points) - len(finite))
        assert (repr(summary.last), summary.last_step) == (repr(points[-1].value), points[-1].step)
        assert (summary.min, summary.min_step) == ((low.value, low.step) if low else (None, None))
        assert (summary.max, summary.max_step) == ((high.value, high.step) if high else (None, None))


def check_best(reader, model, objective):
    tracker = BestTracker(objective)
    events = [tracker.best for point in model.arrivals("loss") if tracker.judge(point.value, point.step)]
    found = series.best_events(reader)
    assert list(zip(found.value, found.step, strict=True)) == [(event.value, event.step) for event in events]
    best = runs.describe_run(reader.db, reader.run, 0).best
    assert (best and (best.value, best.step)) == (tracker.best and (tracker.best.value, tracker.best.step))
    judgement, arrivals = reader.run.digest.judgement, model.arrivals("loss")
    assert repr(judgement and judgement.last) == repr(arrivals[-1].value if arrivals else None)
    leaders = runs.leaderboard(reader.db, RunFilter(reader.run.id), "a", "max", 1, 0).items
    finite = [point.value for point in model.series("a") if math.isfinite(point.value)]
    assert [leader.value for leader in leaders] == ([max(finite)] if finite else [])


def check_samples(reader, model):
    expected = model.series("sample")
    every_step = sorted(point.value for point in expected for _ in range(point.odds))
    found = net.read_net(reader, None, Window(), None, None)
    assert list(zip(found.step, found.seconds, strict=True)) == [(point.step, point.value) for point in expected]
    assert found.mean == (pytest.approx(np.mean(every_step)) if every_step else None)
    assert found.p50 == (every_step[(len(every_step) - 1) // 2] if every_step else None)
    assert found.p95 == (every_step[(95 * len(every_step) - 1) // 100] if every_step else None)
    profile = operators.read_operators(reader, None, Window(), None)
    counted = every_step or [point.value for point in expected]
    assert profile.step_seconds == (pytest.approx(np.mean(counted)) if counted else None)


def check_steps(reader, model):
    assert reader.run.steps >= max((point.step + 1 for point in model.visible), default=0)


@settings(max_examples=50)
@given(scripts, objectives, st.permutations(range(len(PROCESSES))), st.booleans(), st.tuples(*[skews] * len(PROCESSES)))
def test_any_mix_of_logs_resumes_and_sealing_reads_like_a_list(service, script, objective, final_order, hasty, skews_s):
    run_id, model = play(service, script, objective, final_order, hasty, skews_s)
    for _ in ("as it arrived", "sealed") if run_id else ():
        with service.reading_run(run_id) as reader:
            check_series(reader, model)
            check_summaries(reader, model)
            check_best(reader, model, objective)
            check_samples(reader, model)
            check_steps(reader, model)
        seal(service)


attempts = st.tuples(skews, st.booleans(), st.integers(0, 4), st.lists(values, min_size=1, max_size=5))
"""A clock's skew, whether it is measured, how many steps the attempt goes back, and its losses."""


@settings(max_examples=60)
@given(st.lists(attempts, min_size=2, max_size=5), st.permutations(range(5)))
def test_attempts_in_one_directory_keep_their_order_under_any_clocks(service, script, arrival_order):
    run_id, model, journals, mark = uuid.uuid4().hex, Model(), [], []
    now, step = 1_000_000, 0
    for index, (skew_s, is_measured, lost_steps, losses) in enumerate(script):
        now, step = now + 1, max(0, step - lost_steps)
        fields = {"name": str(index), "predecessors": list(mark)}
        journal = ScriptedJournal(run_id, now + skew_s, -skew_s if is_measured else None, **fields)
        header = Header(run=run_id, journal=journal.id, project="p", started=now + skew_s, **fields)
        journal.resume(step, now + skew_s)
        model.resume(0, 1, step)
        for loss in losses:
            now, step = now + 1, step + 1
            journal.log(step - 1, now + skew_s, {"loss": loss})
            model.log(Point("loss", 0, step - 1, loss, now))
        journals.append(journal.end(now + skew_s, "failed", str(index)))
        mark.append(replace(Attempt(header, "unused").describe(now + skew_s), duration=len(losses)))
    for index in arrival_order:
        if index < len(journals):
            journals[index].deliver(service)
    with service.reading_run(run_id) as reader:
        found = [row[:2] for row in read(reader, "loss", 0, Window())[0]]
        assert found == [row[:2] for row in rows(model.series("loss"))]
        check_summaries(reader, model)
        check_best(reader, model, Objective())
        assert (reader.run.name, reader.run.digest.error, reader.run.steps) == (*[str(len(script) - 1)] * 2, step)
