"""The shortcuts that keep reads of many samples quick give what reading them all gives."""

import random

import msgspec
import pytest

from observer import gradients, operators
from observer.gradients import GradientReading
from observer.journal.records import Sample
from observer.limits import MAX_STEP
from observer.operators import OperatorProfile, OperatorTime
from observer_server.analysis.gradients import read_gradients
from observer_server.analysis.operators import read_operators
from observer_server.analysis.series import metric_summaries
from observer_server.store.reader import Window
from observer_server.store.samples import latest_samples, list_samples, load_samples, sampled_steps
from tests.support.scripted import ScriptedJournal


def sample(kind, step, body, time=2.0, **fields):
    return Sample(kind, step, time, msgspec.Raw(msgspec.msgpack.encode(body)), **fields)


@pytest.mark.parametrize("resumed", [False, True])
def test_samples_of_ranks_that_are_out_of_line_are_found_in_every_way(service, resumed):
    draw, written = random.Random(0), []
    for rank in range(4):
        journal = ScriptedJournal("run", 1.0, rank=rank, world_size=4)
        for _ in range(7 * rank):
            journal.add(sample("other", 0, None))
        for step in draw.sample(range(30), 25):
            journal.add(sample("kind", step, [step, rank], time=2.0 + rank, marker=step % 2))
            written.append((step, rank))
        (journal.resume(20, 10.0) if resumed else journal).deliver(service)
    windows = Window(), Window(5, 24), Window(superseded=True), Window(40)
    with service.reading_run("run") as reader:
        for window, rank, marker in [(w, r, m) for w in windows for r in (None, 2) for m in (None, 1)]:
            last = min(window.last, 19) if resumed and not window.superseded else window.last
            expected = [
                [step, its_rank]
                for step, its_rank in sorted(written)
                if window.first <= step <= last and rank in (None, its_rank) and marker in (None, step % 2)
            ]
            where = {"rank": rank, "marker": marker}
            infos = list_samples(reader, "kind", window, **where)
            assert [body for _, body in load_samples(reader, "kind", infos, list[int])] == expected
            assert sampled_steps(reader, "kind", window, **where) == sorted({step for step, _ in expected})
            for count in (1, 6, 45, MAX_STEP):
                assert latest_samples(reader, "kind", window, count, **where) == infos[-count:]


def test_the_mean_of_very_many_operator_steps_is_a_close_estimate_and_says_so(service):
    journal, draw = ScriptedJournal("run", 1.0), random.Random(0)
    idle = [OperatorTime(f"idle{number}", "Idle", "forward", 1, 0.0) for number in range(298)]
    sums, weight = {"drifting": 0.0, "periodic": 0.0}, 0.0
    # Many dense samples, then a few that stand for most of the run.
    for step, odds in enumerate([1.0] * 540 + [54.0] * 360):
        seconds = {"drifting": 1 + step / 100 + draw.random(), "periodic": 1.0 + step % 2}
        timed = [OperatorTime(name, "Busy", "forward", 1, its_s) for name, its_s in seconds.items()]
        profile = OperatorProfile("host", sum(seconds.values()), None, {}, timed + idle)
        journal.add(sample(operators.SAMPLE_KIND, step, profile, odds=odds))
        sums, weight = {name: sums[name] + odds * seconds[name] for name in sums}, weight + odds
    journal.deliver(service)
    with service.reading_run("run") as reader:
        whole, few = (read_operators(reader, None, window, None) for window in (Window(), Window(0, 331)))
    assert {item.name: item.seconds for item in whole.items[:2]} == pytest.approx(
        {name: total / weight for name, total in sums.items()}, rel=0.03
    )
    assert whole.sampled_steps == 900
    assert [note.startswith("Estimated from ") and "of the 900" in note for note in whole.notes] == [True]
    assert (few.sampled_steps, few.notes, few.items[1].seconds) == (332, [], pytest.approx(1.5, rel=1e-12))


def test_thinning_finds_a_gradient_spike_however_its_reading_is_encoded(service):
    journal = ScriptedJournal("run", 1.0)
    for step in range(41):
        reordered = {"layers": [], "skipped": False, "total_norm": 9.0}
        reading = reordered if step == 33 else GradientReading(9.0 if step == 7 else 1.0, False, [])
        journal.add(sample(gradients.SAMPLE_KIND, step, reading))
    journal.deliver(service)
    with service.reading_run("run") as reader:
        assert read_gradients(reader, max_points=3).step.tolist() == [7, 33, 40]


@pytest.mark.parametrize(
    ("names", "hidden", "expected"),
    [("ab", False, {"a": 0, "b": 0}), ("a", False, {"a": 0, "b": 1}), ("ab", True, {"a": 0, "b": 1})],
)
def test_each_metric_is_summarized_at_the_lowest_rank_that_shows_it(service, names, hidden, expected):
    first, second = (ScriptedJournal("run", 1.0, rank=rank, world_size=2) for rank in range(2))
    first.log(0, 2.0, {"a": 1.0}).log(5, 2.0, dict.fromkeys(names, 1.0))
    (first.resume(5, 3.0) if hidden else first).deliver(service)
    second.log(5, 2.0, {"a": 2.0, "b": 2.0}).deliver(service)
    with service.reading_run("run") as reader:
        assert {one.name: one.rank for one in metric_summaries(reader, None)} == expected
