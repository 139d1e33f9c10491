"""Records whose size grows with the job, at sizes that reach the limit for one record."""

import asyncio

import numpy as np
import pytest
import torch

import observer
from observer.limits import MAX_NAME_BYTES, MAX_RECORD_BYTES
from observer.operators import OperatorProfile
from observer.slices import MAX_FEATURES
from observer.stats import SliceWindow
from observer.stats.slice_windows import MAX_CATEGORIES
from observer.timers import MAX_TIMER_DEPTH, MAX_TIMERS
from tests.support.journalled import journalled

EVERY_STEP = observer.Sampling(1, operator_ratio=1)


def make_long_name(index, length=MAX_NAME_BYTES):
    return f"n{index}".ljust(length, "x")


def test_gradients_over_record_limit_are_recorded(sqlite_server):
    # Long names stand in for the 100,000 tensors that would otherwise be needed.
    names = [make_long_name(index, 4000) for index in range(2200)]
    assert len("".join(names)) > MAX_RECORD_BYTES
    model = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.ones(1)) for name in names})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with sqlite_server.run(id="r", sampling=EVERY_STEP) as run:
        run.watch(model, optimizer)
        with run.step():
            (2 * torch.cat(list(model.values())).sum()).backward()
            optimizer.step()
        assert run.flush(120)
    client = sqlite_server.client
    assert client.run("r").dropped == {}
    gradients = client.gradients("r")
    assert [layer.name for layer in gradients.layers] == list(model.keys())
    assert gradients.total_norm == pytest.approx([2 * len(names) ** 0.5])
    expected = {f"{kind}/{name}" for kind in ("gradients", "weights") for name in names}
    assert {item.name for item in client.distributions("r").items} == expected


def test_operator_step_over_record_limit_keeps_costliest(recorded, caplog):
    run, _ = recorded(sampling=EVERY_STEP)
    operator_count = 8500
    with run.step():
        for index in range(operator_count):
            with run.operator(make_long_name(index), type=make_long_name(index)):
                pass
    [(_, profile)] = journalled(run, "operators", OperatorProfile)
    kept = {operator.name for operator in profile.operators}
    assert run._session.guard.dropped == {"too_many_operators": operator_count - len(kept)}
    assert len(kept) > 7500
    all_seconds = {key[0]: seconds for key, seconds in run._session.samples.drawn.operator_s.items()}
    assert max(all_seconds[name] for name in all_seconds.keys() - kept) <= min(all_seconds[name] for name in kept)
    assert "only its costliest operators" in profile.notes[-1]
    assert "over the limit of 8 MiB" in caplog.text


def test_largest_key_set_is_recorded(recorded):
    run, memory = recorded()
    names = [make_long_name(index) for index in range(17_000)]
    run.log(dict.fromkeys(names, 1.0))
    assert run.flush(120)
    assert [name for event in memory.of_type(observer.events.Metrics) for name in event.values] == names


def test_largest_slice_window_is_recorded(recorded):
    run, _ = recorded()
    errors, hessians, column = np.random.default_rng(0).random((3, MAX_CATEGORIES))
    run.log_slices({make_long_name(index): column for index in range(MAX_FEATURES)}, errors, hessians)
    [(_, window)] = journalled(run, "slices", SliceWindow)
    assert len(window.features) == MAX_FEATURES


def test_concurrent_timers_stay_within_limits(recorded):
    run, _ = recorded()
    task_count = MAX_TIMERS + 500

    async def run_task(index):
        with run.timer(make_long_name(index)):
            await asyncio.sleep(0)

    async def run_nested(depth):
        with run.timer(make_long_name(depth)):
            await (run_nested(depth - 1) if depth > 1 else asyncio.gather(*map(run_task, range(task_count))))

    asyncio.run(run_nested(MAX_TIMER_DEPTH - 1))
    assert run.flush(120)
    assert len(run._session.timers.totals()) == MAX_TIMERS
    assert run._session.guard.dropped == {"too_many_timers": task_count + MAX_TIMER_DEPTH - 1 - MAX_TIMERS}


def test_any_other_record_over_limit_has_own_drop_reason(recorded, caplog):
    run, _ = recorded()
    run._session.samples.record("custom", bytes(MAX_RECORD_BYTES), step=0, now=1.0, marker=0)
    assert run._session.guard.dropped == {"record_too_large": 1}
    assert "'custom' is not recorded: a record of 8,388," in caplog.text
