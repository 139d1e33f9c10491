import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from observer import Best, Objective
from observer.best import BestTracker, MovingAverage


def judge(objective, values):
    tracker = BestTracker(objective)
    return tracker, [(tracker.judge(value, step), tracker.out_of_patience) for step, value in enumerate(values)]


@given(st.lists(st.floats()), st.sampled_from(["min", "max"]))
def test_events_are_the_strictly_better_finite_values(values, mode):
    tracker, verdicts = judge(Objective(mode=mode), values)
    sign = 1 if mode == "min" else -1
    expected = [
        math.isfinite(value) and all(sign * value < sign * old for old in values[:step] if math.isfinite(old))
        for step, value in enumerate(values)
    ]
    assert [event for event, _ in verdicts] == expected
    last = max((step for step, event in enumerate(expected) if event), default=None)
    assert tracker.best == (None if last is None else Best(values[last], last))


def test_a_run_resumed_with_a_smaller_tolerance_still_counts_from_the_last_value_that_beat_it():
    earlier, _ = judge(Objective(tolerance=1.0, patience=2), [10.0, 9.5])
    tracker = BestTracker(Objective(tolerance=0.1, patience=2), earlier.state())
    assert not tracker.judge(9.7, 2)
    assert (tracker.out_of_patience, tracker.best) == (False, Best(9.5, 1))


def test_patience_counts_from_the_last_value_that_beat_the_tolerance():
    # 9.6 and 9.2 are new bests that use up patience. 8.9 beats 10, not 9.2, by more than 1.
    _, verdicts = judge(Objective(tolerance=1, patience=3), [10, 9.6, 9.2, 8.9, 8.5, math.nan, 7.9])
    assert [stop for _, stop in verdicts] == [False] * 6 + [True]
    assert [event for event, _ in verdicts] == [True] * 5 + [False, True]


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=50), st.floats(0.01, 0.99))
def test_the_moving_average_is_the_normalised_weighted_mean(values, decay):
    average = MovingAverage(decay)
    last = [average.update(value) for value in values][-1]
    assert last == pytest.approx(np.average(values, weights=decay ** np.arange(len(values))[::-1]), abs=1e-6)


def test_with_decay_one_lucky_value_is_not_best_and_a_constant_never_improves():
    tracker, _ = judge(Objective(decay=0.9), [1.0] * 50 + [0.0] + [1.0] * 50 + [0.5] * 50)
    assert tracker.best.step == 150
    assert [event for event, _ in judge(Objective(decay=0.9), [0.1] * 100)[1]] == [True] + [False] * 99


@pytest.mark.parametrize("wrong", [{"mode": "low"}, {"tolerance": -1}, {"patience": 0}, {"decay": 1}, {"metric": "\0"}])
def test_a_wrong_objective_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Objective(**wrong)
