"""Steps that take longer than they used to, and the operators that grew."""

import statistics
from typing import Any

import numpy as np

from observer.operators import SAMPLE_KIND, OperatorProfile
from observer.results.findings import Finding
from observer.summary import format_duration
from observer_server.analysis.findings.history import History, Steps
from observer_server.analysis.findings.levels import block_medians, onset
from observer_server.analysis.findings.wording import listing
from observer_server.store.excerpts import outer_samples
from observer_server.store.reader import Window
from observer_server.store.samples import SampleInfo, load_samples

_LEAST_BLOCK = 10
_BLOCKS = 32
_MOST_RECENT = 2000
# A busy neighbour can slow a machine for some seconds, so a young slowdown must be a large one.
_SHARP_RATIO, _SHARP_GROWTH_S, _SHARP_S = 2.0, 0.003, 0.25
_LASTING_RATIO, _LASTING_S = 1.2, 60.0
_OPERATOR_STEPS = 9
_CULPRIT_SHARE = 0.15


def check(history: History) -> Finding | None:
    steps = history.steps
    if len(steps.step) < 3 * _LEAST_BLOCK:
        return None
    # A new marker announces a change that was meant.
    steps = steps.take(steps.marker == steps.marker[-1])
    seconds = steps.seconds + np.nan_to_num(steps.input_seconds)
    began = _slow_since(steps, seconds)
    if began is None or _work_grew_too(steps, seconds, began):
        return None
    before_s, after_s = _medians(seconds, began)
    if not after_s > before_s > 0:
        return None
    step, growth_s = int(steps.step[began]), after_s - before_s
    wait_before_s, wait_after_s = _medians(np.nan_to_num(steps.input_seconds), began)
    grown = _grown_operators(history, int(steps.step[began - 1]), step, growth_s)
    if wait_after_s - wait_before_s > growth_s / 2:
        cause = f"The wait for data grew by {format_duration(wait_after_s - wait_before_s)}."
        advice = "Look at the loader and its storage: a cache that no longer fits, or a slower shard."
    elif grown:
        names = [
            f"{o['name']} {o['phase']} (+{format_duration(o['after_seconds'] - o['before_seconds'])})" for o in grown
        ]
        cause = f"What grew: {listing(names)}."
        advice = "Look at what changed for those operators: their input shapes, or state that keeps growing."
    elif grown is None:
        cause = "Operators were not sampled both before and after."
        advice = "Check the system metrics for throttling or a busy host, and sample operators to see which grew."
    else:
        cause = "No one operator accounts for it."
        advice = "Check the system metrics for throttling, memory pressure or another job on the host."
    return Finding(
        "slowdown",
        "warning",
        f"Since step {step:,} a step takes {format_duration(after_s)}, up from {format_duration(before_s)}. {cause}",
        advice,
        {"before_seconds": before_s, "after_seconds": after_s, "ratio": after_s / before_s, "operators": grown or []},
        step,
    )


def _slow_since(steps: Steps, seconds: np.ndarray) -> int | None:
    """The index at which a slowdown began that has not ended."""
    count = len(seconds)
    if count < 3 * _LEAST_BLOCK:
        return None
    recent = seconds[-min(max(count // 10, _LEAST_BLOCK), _MOST_RECENT) :]
    # The second-fastest stretch, since the fastest may be luck.
    usual_s = float(np.sort(block_medians(seconds[: -len(recent)], max(_LEAST_BLOCK, count // _BLOCKS)))[1])
    quick_s, recent_s = np.quantile(recent, [0.2, 0.5]).tolist()
    began = onset(seconds, (usual_s + recent_s) / 2)
    lasted_s = float(seconds[began:] @ steps.weight[began:])
    sharp = lasted_s >= _SHARP_S and quick_s >= max(_SHARP_RATIO * usual_s, usual_s + _SHARP_GROWTH_S)
    lasting = lasted_s >= _LASTING_S and quick_s > usual_s and recent_s >= _LASTING_RATIO * usual_s
    if not (sharp or lasting) or began < _LEAST_BLOCK or count - began < _LEAST_BLOCK:
        return None
    # Against all that went before, too: steps that always came in fast and slow spells have not slowed.
    return began if sharp or _spells_differ(seconds, began) else None


def _spells_differ(seconds: np.ndarray, began: int) -> bool:
    before_s, after_s = _medians(seconds, began)
    return after_s >= _LASTING_RATIO * before_s and bool(
        np.quantile(seconds[:began], 0.75) < np.quantile(seconds[began:], 0.25)
    )


def _work_grew_too(steps: Steps, seconds: np.ndarray, began: int) -> bool:
    """Larger batches or longer sequences are no slowdown."""
    if not (steps.items > 0).all():
        return False
    before_s, after_s = _medians(seconds / steps.items, began)
    return after_s < _LASTING_RATIO * before_s


def _medians(values: np.ndarray, began: int) -> tuple[float, float]:
    return float(np.median(values[:began])), float(np.median(values[began:]))


def _grown_operators(history: History, last_fast: int, first_slow: int, growth_s: float) -> list[dict[str, Any]] | None:
    """Those that account for a fair share of the growth, the largest first. None if there is nothing to compare."""
    before, after = (
        outer_samples(history.reader, SAMPLE_KIND, history.rank, _OPERATOR_STEPS, window)
        for window in (Window(last=last_fast), Window(first=last_fast + 1))
    )
    # Between the two net samples only a burst is known to follow a slow step. It may be all that there is.
    after = [info for info in after if info.step >= first_slow or not info.odds]
    earlier, later = _typical_operators(history, before), _typical_operators(history, after)
    if not earlier or not later:
        return None
    growth = {key: seconds - earlier.get(key, 0.0) for key, seconds in later.items()}
    culprits = sorted((key for key in growth if growth[key] >= _CULPRIT_SHARE * growth_s), key=lambda key: -growth[key])
    fields = ("name", "type", "phase", "before_seconds", "after_seconds")
    return [dict(zip(fields, (*key, earlier.get(key, 0.0), later[key]), strict=True)) for key in culprits]


def _typical_operators(history: History, infos: list[SampleInfo]) -> dict[tuple[str, str, str], float]:
    profiles = [
        {(one.name, one.type, one.phase): one.seconds for one in profile.operators}
        for _, profile in load_samples(history.reader, SAMPLE_KIND, infos, OperatorProfile)
    ]
    # Interference only ever adds time, so of two samples the lower is the better.
    keys = {key for profile in profiles for key in profile}
    return {key: statistics.median_low(profile.get(key, 0.0) for profile in profiles) for key in keys}
