import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import observer
from observer import distributions
from observer.distributions import DistributionWindow
from observer.results.distributions import DistributionHistory, Distributions
from tests.support.journalled import journalled
from tests.support.servers import wait_for


def listed(server, **query):
    return {item.name: item for item in server.client.get("/runs/r/distributions", Distributions, **query).items}


def assert_describes(item, values, tolerance=0.01):
    exact = np.sort(values[np.isfinite(values)], axis=None)
    assert (item.count, item.non_finite) == (exact.size, values.size - exact.size)
    assert (item.min, item.max) == (exact[0], exact[-1])
    fractions = np.array([0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 1])
    assert (np.searchsorted(exact, item.quantiles, "left") / exact.size <= fractions + tolerance).all()
    assert (np.searchsorted(exact, item.quantiles, "right") / exact.size >= fractions - tolerance).all()


def test_ranks_and_step_ranges_merge(server):
    values = np.random.default_rng(0).standard_cauchy((2, 20, 500)) + 5 * np.arange(2)[:, None, None]
    for rank in range(2):
        with server.run(id="r", rank=rank, world_size=2) as run:
            for step in run.steps(range(20)):
                run.log_distribution("x", values[rank, step])
                run.log_distribution("y", [step])
    assert_describes(listed(server)["x"], values)
    assert_describes(listed(server, rank=1, from_step=5, to_step=9)["x"], values[1, 5:10])
    assert [(name, item.first_step, item.last_step) for name, item in listed(server, name="y").items()] == [
        ("y", 0, 19)
    ]


def test_arrays_of_every_kind_and_size(sqlite_server):
    rng = np.random.default_rng(0)
    holed = rng.standard_cauchy((1000, 900)).astype(np.float32)
    holed[::7, 1::3], holed[5] = np.nan, -np.inf
    needle = np.full(10**6, np.nan)
    needle[123_457] = 2.0
    arrays = {
        "holed, strided": holed.T[1::2],
        "sorted": np.arange(10**6),
        "periodic": np.tile(np.arange(16.0), 1 << 16),
        "constant": np.full(10**5, 3, np.float16),
        "needle": needle,
        "flags": rng.random(10**5) < 0.1,
    }
    others = {
        "nested list": ([[1, 2.5], [math.inf, None]], [1, 2.5, math.inf, math.nan]),
        "series": (pd.Series([1, None, 3], dtype="Int64"), [1, math.nan, 3]),
        "masked": (np.ma.masked_greater([1, 2, 99], 5), [1, 2]),
        "scalar": (7, [7]),
    }
    with sqlite_server.run(id="r") as run:
        for name, values in {**arrays, **{name: pair[0] for name, pair in others.items()}}.items():
            run.log_distribution(name, values)
        run.log_distribution("empty", [])
    items = listed(sqlite_server)
    for name, values in {**arrays, **{name: pair[1] for name, pair in others.items()}}.items():
        assert_describes(items[name], np.asarray(values, float))
    assert (items["empty"].count, items["empty"].min, len(items["empty"].quantiles)) == (0, None, 0)


def test_a_huge_array_is_not_copied():
    values = np.ones((4000, 4000), np.float32)[:, ::2]
    values[0, 0] = np.nan
    with observer.Run(quiet=True) as run:
        run.log_distribution("warm", [1])
        tracemalloc.start()
        run.log_distribution("x", values)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < values.nbytes / 2


def test_jax_arrays_may_be_donated_after_the_call(sqlite_server, caplog):
    jax = pytest.importorskip("jax")
    values = {size: np.random.default_rng(0).normal(size=(size, 4)).astype(np.float32) for size in (10, 50_000)}
    values[50_000][7] = np.nan
    with sqlite_server.run(id="r") as run:
        for size, each in values.items():
            array = jax.numpy.array(each)
            run.log_distribution(str(size), array)
            array.delete()
        run.log_distribution("half", jax.numpy.ones(3, jax.numpy.bfloat16))
        run.log_distribution("deleted", array)
        jax.jit(lambda traced: run.log_distribution("traced", traced))(1.0)
    items = listed(sqlite_server)
    for size, each in values.items():
        assert_describes(items[str(size)], each)
    assert items["half"].count == 3
    assert "donated or deleted" in caplog.text
    assert "being traced" in caplog.text


@pytest.mark.parametrize("values", [None, "text", ["a"], [[1, 2], [3]], {"a": 1}, [1j], iter([1])])
def test_bad_values_cost_only_their_call(caplog, values):
    with observer.Run(quiet=True) as run:
        run.log_distribution("bad", values)
        run.log_distribution("good", [1])
        assert [sample.name for sample, _ in journalled(run, distributions.SAMPLE_KIND, DistributionWindow)] == ["good"]
        assert run._session.guard.dropped == {"bad_distribution": 1}
    assert "distribution 'bad' must" in caplog.text


def test_a_call_every_step_takes_logarithmic_storage_and_loses_nothing(sqlite_server):
    values = np.random.default_rng(0).normal(size=(6000, 64)) + np.linspace(0, 30, 6000)[:, None]
    with observer.Run(id="r", quiet=True) as run:
        for step, row in enumerate(values):
            run.log_distribution("x", row, step)
        samples = [sample for sample, _ in journalled(run, distributions.SAMPLE_KIND, DistributionWindow)]
    assert sum(sample.step >= 3000 for sample in samples) < 200
    assert max(len(sample.body) for sample in samples) < 3000
    assert_describes(listed(sqlite_server)["x"], values)
    history = sqlite_server.client.get("/runs/r/distributions/history", DistributionHistory, name="x", max_points=10)
    assert (len(history.step), history.step[-1], history.count.sum()) == (10, 5999, values.size)
    last = values[history.step[-2] + 1 :]
    exact = np.histogram(last.clip(history.edges[0], history.edges[-1]), history.edges)[0] / last.size
    assert history.shares[-1] == pytest.approx(exact, abs=0.02)
    assert sqlite_server.http.get("/runs/r/distributions/history?name=z").status_code == 404


def test_an_open_window_is_written_in_time_and_before_a_resume(sqlite_server, monkeypatch):
    monkeypatch.setattr(distributions, "_WINDOW_SHARE", 0.9)
    with observer.Run(id="r", quiet=True) as run:
        for step in range(3):
            run.log_distribution("x", [step], step)
        run.resume(1)
        run.log_distribution("x", [10], 1)
        monkeypatch.setattr(distributions, "_WINDOW_SHARE", 0.01)
        monkeypatch.setattr(distributions, "_LEAST_WINDOW_S", 0)
        wait_for(lambda: listed(sqlite_server)["x"].max == 10)
        assert listed(sqlite_server)["x"].count == 2


def test_resume_keeps_calls_before_checkpoint(sqlite_server):
    with sqlite_server.run(id="r") as run:
        for step in range(1003):
            with run.step():
                run.log_distribution("values", [float(step)])
                run.log_slices({"feature": [step]}, [1.0])
            if step == 1000:
                state = run.state_dict()
    sqlite_server.run(state=state).close()
    [distribution] = sqlite_server.client.distributions("r").items
    assert (distribution.count, distribution.max) == (1001, 1000)
    assert sqlite_server.client.slices("r").last_step == 1000
