import copy
import enum
import json
import logging
import math
import pickle
import random
import socket
import subprocess
import sys
import threading
from decimal import Decimal

import numpy as np
import pytest

import observer
from observer import metrics
from observer.events import BestLoss, RunEnded, RunStarted
from tests.support.runs import logged


def test_importing_and_logging_loads_no_framework_and_no_server_library():
    script = "import observer, sys; observer.Run(quiet=True).log({'a': 1}); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"numpy", "torch", "jax", "fastapi", "sqlalchemy", "pydantic", "urllib3", "observer_server"}
    assert "observer" in loaded
    assert not loaded & heavy


def test_a_local_run_loads_no_slow_standard_module_beyond_those_of_its_libraries():
    script = (
        "import msgspec, sys; before = set(sys.modules); import observer; "
        "observer.Run(quiet=True, config={'lr': 1}).log({'a': 1}); print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "observer" in loaded
    assert not loaded & {"urllib.parse", "traceback", "logging"}


def test_numbers_of_every_kind_are_logged_as_they_were_at_the_call(recorded):
    class Split(enum.StrEnum):
        VAL = "val"

    run, memory = recorded()
    array = np.array([0.5])
    given = {"f32": np.float32(0.1), "int": np.int64(3), "bool": True, "array": array, Split.VAL: Decimal("1.5")}
    for _ in range(2):
        run.log({**given, "by": {"class": {0: 0.25}}})
    array[0] = 9
    expected = {"f32": float(np.float32(0.1)), "int": 3, "bool": 1, "array": 0.5, "val": 1.5, "by/class/0": 0.25}
    assert logged(run, memory) == [(0, expected), (1, expected)]


@pytest.mark.parametrize("bad", ["1.0", None, [1], 1j, 10**400, np.ones(2), np.str_("a"), np.complex64(1), object()])
def test_a_bad_value_costs_only_itself_even_under_keys_seen_before(recorded, caplog, bad):
    run, memory = recorded()
    run.log({"loss": 1.0, "other": 1.0})
    run.log({"loss": 0.5, "other": bad})
    assert logged(run, memory)[1:] == [(1, {"loss": 0.5})]
    assert run.best.value == 0.5
    assert "'other'" in caplog.text


def test_values_keep_their_names_whatever_the_order_and_mix_of_keys(recorded):
    run, memory = recorded()
    draw, expected = random.Random(0), []
    for step in range(400):
        names = draw.sample(["loss", "a", "b", "c"], draw.randint(1, 3))
        numbers = [draw.uniform(1, 9) for _ in names]
        kind = draw.choice([float, np.float64, np.array])
        run.log(dict(zip(names, map(kind, numbers), strict=True)), step)
        expected.append(dict(zip(names, numbers, strict=True)))
    assert logged(run, memory) == list(enumerate(expected))
    assert (run.best.value, run.best.step) == min((one.get("loss", 10), step) for step, one in enumerate(expected))


def test_values_keep_their_names_in_a_dict_that_changes_during_the_call(recorded):
    class Meddling(str):
        """Does, while the names are looked up, what another thread may do at that moment."""

        def __hash__(self):
            if "a" in values:
                values["a"] = values.pop("a")
            return super().__hash__()

    values = {}
    values = {"a": 1.0, Meddling("b"): 2.0}
    run, memory = recorded()
    run.log({"a": 1.0, "b": 2.0})
    run.log(values)
    assert logged(run, memory) == [(0, {"a": 1.0, "b": 2.0}), (1, {"a": 1.0, "b": 2.0})]


def test_a_value_that_raises_costs_only_itself(recorded, absorbed):
    class Broken:
        def __float__(self):
            raise KeyError("surprise")

    run, memory = recorded()
    run.log({"broken": Broken(), "loss": 1.0})
    assert logged(run, memory) == [(0, {"loss": 1.0})]
    absorbed.clear()


def test_recording_calls_never_raise(recorded, caplog):
    run, _ = recorded(sampling=observer.Sampling(1, operator_ratio=2))
    for _ in range(20):
        with run.step(items="many"), run.timer(None), run.operator(3, type=[]):
            run.log(0.5)
            run.log({None: 1, "\ud800": 1, "x" * 513: 1})
    run.close()
    run.log({"loss": 1})
    for cause in ("takes a dict", "not valid Unicode", "the limit is 512", "timer name", "is closed"):
        assert caplog.text.count(cause) == 1


def test_a_wide_call_is_kept_whole_up_to_the_series_limit(recorded, monkeypatch, caplog):
    monkeypatch.setattr(metrics, "MAX_SERIES", 20_000)
    run, memory = recorded()
    values = {f"m{index}": float(index) for index in range(20_001)}
    run.log(values)
    del values["m20000"]
    assert {name: value for _, part in logged(run, memory) for name, value in part.items()} == values
    assert "'m20000' is not recorded" in caplog.text


def test_threads_may_log_at_once(recorded):
    run, memory = recorded()
    threads = [threading.Thread(target=lambda n=n: [run.log({f"t{n}": i}) for i in range(2000)]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    events = logged(run, memory)
    assert [step for step, _ in events] == list(range(8000))
    assert [values["t2"] for _, values in events if "t2" in values] == list(range(2000))


def test_improved_lasts_until_the_next_step_or_a_worse_value(recorded):
    run, memory = recorded(objective=observer.Objective(patience=2))
    assert (run.best, run.improved) == (None, False)
    with run.step():
        run.log({"loss": 1.0})
    assert run.improved
    with run.step():
        assert not run.improved
        run.log({"loss": 0.5})
        run.log({"loss": 0.5})
        assert (run.improved, run.should_stop) == (True, False)
        run.log({"loss": math.nan})
        assert (run.improved, run.should_stop) == (False, True)
    run.flush()
    assert [(event.step, event.value) for event in memory.of_type(BestLoss)] == [(0, 1.0), (1, 0.5)]


def test_state_is_plain_json_and_carries_step_best_and_patience(recorded):
    objective = observer.Objective(patience=2)
    first, _ = recorded(objective=objective)
    for loss in first.steps([1.0, 2.0]):
        first.log({"loss": loss})
        state = json.loads(json.dumps(first.state_dict(), allow_nan=False))
    second, memory = recorded(objective=objective, state=state)
    with second.step() as step:
        second.log({"loss": 1.5})
    assert (second.id, step.number, second.best, second.should_stop) == (first.id, 2, observer.Best(1.0, 0), True)
    assert second.flush()
    assert not memory.of_type(BestLoss)
    second.resume(1)
    assert (second.best, second.should_stop) == (None, False)
    assert recorded(state=state, id="fork")[0].id == "fork"
    assert recorded(state=state, objective="accuracy")[0].best is None


@pytest.mark.parametrize(("step", "expected"), [(None, 2), (40, 41)])
def test_a_loop_that_only_logs_resumes_after_what_it_logged(recorded, step, expected):
    run, _ = recorded()
    run.log({"loss": 1})
    run.log({"loss": 1}, step=step)
    assert run.state_dict()["step"] == expected


@pytest.mark.parametrize(
    "wrong",
    [
        {"id": ".."},
        {"id": "a/b"},
        {"project": None},
        {"sampling": 10},
        {"objective": 1},
        {"marker": 0.5},
        {"config": [1]},
        {"config": {"big": "x" * 2**20}},
        {"state": {"step": 1}},
        {"rank": 2, "world_size": 2},
        {"reporters": [observer.MemoryReporter]},
        {"url": "localhost:8470"},
        {"pruning": observer.Pruning(10)},
    ],
)
def test_a_wrong_argument_raises_at_once_and_leaves_no_run(data_dir, wrong):
    with pytest.raises((TypeError, ValueError)):
        observer.Run(**wrong)
    assert not list(data_dir.glob("journals/*"))


def test_disabled_records_nothing_and_still_judges(monkeypatch, data_dir, capsys):
    monkeypatch.setenv("OBSERVER_DISABLED", "1")
    with observer.Run(objective=observer.Objective(patience=1)) as run:
        for loss in run.steps([2, 1, 3]):
            run.log({"loss": loss})
    assert (run.best, run.should_stop, run.close()) == (observer.Best(1, 1), True, True)
    assert not data_dir.exists()
    assert not capsys.readouterr().err


def test_the_users_exception_passes_through_and_fails_the_run(recorded):
    run, memory = recorded()
    error = KeyError("mine")
    with pytest.raises(KeyError) as raised, run, run.step(), run.timer("t"):
        raise error
    assert raised.value is error
    assert isinstance(memory.events[0], RunStarted)
    assert [(end.status, end.error) for end in memory.of_type(RunEnded)] == [("failed", "KeyError: 'mine'")]


def test_no_global_random_generator_is_drawn_from(sqlite_server):
    before = random.getstate(), np.random.get_state()[1].tolist()
    with sqlite_server.run(sampling=observer.Sampling(3, operator_ratio=2)) as run:
        for _ in run.steps(range(50)):
            run.log({"loss": 1})
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_silent_server_and_a_stuck_reporter_hold_up_no_step(recorded):
    released = threading.Event()

    class Stuck:
        def report(self, events):
            released.wait()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        run, _ = recorded(url=f"http://127.0.0.1:{silent.getsockname()[1]}", reporters=[Stuck()])
        connection, _ = silent.accept()
        with connection:
            # Neither ever answers, so a step that waited for one would never end.
            for _ in run.steps(range(5000)):
                run.log({"loss": 1})
            assert not run.flush(0.05)
            assert not run.close(0.05)
    released.set()


def test_a_failing_reporter_stops_no_other(recorded, caplog):
    class Failing:
        def report(self, events):
            raise OSError("down")

    memory = observer.MemoryReporter()
    caplog.set_level(logging.INFO)
    run, _ = recorded(reporters=[Failing(), memory, observer.LogReporter()])
    run.log({"loss": 0.25})
    assert logged(run, memory) == [(0, {"loss": 0.25})]
    assert "Failing.report raised OSError: down" in caplog.text
    assert "step 0: new best 'loss' 0.25" in caplog.text


def test_an_object_that_holds_a_run_can_be_copied_and_pickled(recorded):
    run, memory = recorded()
    assert copy.deepcopy({"run": run})["run"] is run
    twin = pickle.loads(pickle.dumps(run))
    twin.log({"loss": 1})
    twin.close()
    run.log({"loss": 2})
    assert (twin.id, logged(run, memory)) == (run.id, [(0, {"loss": 2})])


def test_close_prints_a_summary_and_warns_of_an_objective_never_logged(capsys, caplog):
    with observer.Run("p", id="r1", sampling=observer.Sampling(1, operator_ratio=2)) as run:
        for number in run.steps(range(30)):
            with run.timer("outer"), run.timer("inner"), run.operator("conv\x1b[2J"):
                run.log({"loss": 30 - number})
    summary = capsys.readouterr().err
    for part in (
        "r1 (p) finished: 30 steps",
        "step time",
        "loss 1 at step 29",
        "conv\\x1b[2J",
        "  inner",
        "observer show r1",
    ):
        assert part in summary
    assert "never logged" not in caplog.text
    with observer.Run(objective="val_loss", quiet=True) as run:
        run.log({"val/loss": 1})
    assert "the objective 'val_loss' was never logged; got 'val/loss'" in caplog.text
    assert not capsys.readouterr().err


def test_the_summary_weighs_operator_steps_as_the_server_does(sqlite_server, capsys, monkeypatch):
    now = [0.0]
    for module in ("stepping", "stopwatch", "timeline"):
        monkeypatch.setattr(f"observer.{module}.perf_counter", lambda: now[0])
    with observer.Run(id="a") as run:
        for rate, steps, seconds in ((1, 10, 1.0), (20, 400, 11.0)):
            run.sampling = observer.Sampling(rate, operator_ratio=1)
            for _ in run.steps(range(steps)):
                with run.operator("conv"):
                    now[0] += seconds
    operators = sqlite_server.client.operators("a")
    summary = capsys.readouterr().err
    assert f"from {operators.sampled_steps} sampled" in summary
    assert f" {operators.items[0].seconds:.3g} s 100%  conv" in summary
