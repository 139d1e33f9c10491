"""Missing values, and whole numbers of other types than `int`."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

import observer
from observer.config import plain_config
from observer.distributions import DistributionWindow
from observer.events import Metrics, NetSample
from observer.limits import check_integer
from observer.stats import QuantileSummary, SliceWindow
from tests.support.journalled import journalled

pytestmark = pytest.mark.filterwarnings("error", "ignore:The PyTorch API of MaskedTensors")

MISSING_VALUES = {
    "masked": lambda: np.ma.masked_invalid([np.nan]).mean(),
    "masked_scalar": lambda: np.ma.array(-1, mask=True),
    "masked_vector": lambda: np.ma.array([-1.0], mask=True),
    "pandas_na": lambda: pd.NA,
    "pandas_mean": lambda: pd.Series([None], dtype="Float64").mean(),
    "pandas_column": lambda: pd.Series([None], dtype="Int64"),
    "masked_tensor": lambda: torch.masked.masked_tensor(torch.tensor(-1.0), torch.tensor(False)),
}
COLUMNS_WITH_MISSING_VALUE = {
    "masked_array": lambda: np.ma.array([1, -99, 1], mask=[0, 1, 0]),
    "masked_objects": lambda: np.ma.array([1, -99, 1], mask=[0, 1, 0], dtype=object),
    "masked_in_list": lambda: [1, np.ma.masked, 1],
    "list_of_masked": lambda: [np.ma.array([number], mask=number < 0) for number in (1, -99, 1)],
    "na_in_list": lambda: [1, pd.NA, 1],
    "pandas_objects": lambda: pd.Series([1, pd.NA, 1], dtype=object),
    "pandas_integers": lambda: pd.array([1, None, 1], dtype="Int64"),
    "pandas_booleans": lambda: pd.Series([True, None, True], dtype="boolean"),
    "masked_tensor": lambda: torch.masked.masked_tensor(torch.tensor([1, -99, 1]), torch.tensor([True, False, True])),
}
THREES = [3.0, Decimal("3.00"), Fraction(6, 2), np.ma.array(3.0), torch.tensor(3.0), torch.tensor([3])]
THREES += [kind(3) for kind in (np.float16, np.float32, np.longdouble, np.uint8)] + [np.array(3.0), np.array([3])]
INVALID_STEPS = [3.5, math.nan, math.inf, 1e19, True, "3", 3j, Decimal("sNaN"), Decimal("1e999999999"), Fraction(7, 2)]
INVALID_STEPS += [np.True_, np.float32(3.5), np.array([3, 4]), np.ma.array(3, mask=True), pd.NA, torch.tensor(True)]


def parametrize_factories(factories):
    return pytest.mark.parametrize("make_value", factories.values(), ids=factories)


@parametrize_factories(MISSING_VALUES)
def test_missing_value_is_logged_as_nan(recorded, make_value):
    run, memory = recorded(sampling=observer.Sampling(1))
    run.log({"first": make_value()})
    run.log({"loss": 0.5})
    with run.step(items=make_value()):
        run.log({"loss": make_value()})
    assert run.flush()
    values = [value for event in memory.of_type(Metrics) for value in event.values.values()]
    assert values == pytest.approx([math.nan, 0.5, math.nan], nan_ok=True)
    assert run.best.value == 0.5
    assert [sample.items for sample in memory.of_type(NetSample)] == [None]


@parametrize_factories(COLUMNS_WITH_MISSING_VALUE)
def test_missing_entry_is_in_no_distribution_or_slice(recorded, make_value):
    run, _ = recorded()
    run.log_distribution("values", make_value())
    run.log_slices({"feature": np.arange(3)}, make_value())
    [(_, distribution)] = journalled(run, "distribution", DistributionWindow)
    summary = QuantileSummary.from_data(distribution.summary)
    assert (summary.count, summary.min, summary.max) == (2, 1, 1)
    [(_, window)] = journalled(run, "slices", SliceWindow)
    assert (window.count, window.totals) == (2, (2, 2))
    assert run._session.guard.dropped == {"unusable_example": 1}


def test_missing_value_in_config_is_null():
    config = {"a": np.ma.masked, "b": pd.NA, "c": np.ma.array([1, 2], mask=True), "d": pd.array([1, None])}
    assert plain_config(config) == {"a": None, "b": None, "c": [None, None], "d": [1, None]}


def test_whole_number_of_any_type_is_a_step(sqlite_server):
    client = sqlite_server.client
    with sqlite_server.run(id="r") as run:
        for step in THREES:
            run.resume(step)
            assert run.state_dict()["step"] == 3
            run.load_state_dict({**run.state_dict(), "step": step})
            assert run.state_dict()["step"] == 3
            assert run.flush()
            assert client.capture("r", step=step).step == 3
        for step in THREES:
            run.log({"loss": 1.0}, step)
            run.log_distribution("values", [1.0], step)
            run.log_slices({"feature": [1, 2]}, [1.0, 2.0], step=step)
        assert {sample.step for sample, _ in journalled(run, "slices", SliceWindow)} == {3}
    assert client.run("r").dropped == {}
    for step in THREES:
        assert client.series("r", "loss", from_step=step, to_step=step).step.tolist() == [3] * len(THREES)
        assert client.distributions("r", from_step=step, to_step=step).items[0].count == len(THREES)


@pytest.mark.parametrize("step", INVALID_STEPS, ids=repr)
def test_invalid_step_is_dropped_or_refused(recorded, step):
    run, _ = recorded()
    run.log({"loss": 1.0}, step)
    assert run._session.guard.dropped == {"bad_step": 1}
    with pytest.raises((TypeError, ValueError), match="step must be"):
        run.resume(step)


def test_large_step_keeps_every_digit():
    assert check_integer(Decimal(2**63 - 1), "step") == check_integer(Fraction(2**63 - 1), "step") == 2**63 - 1
