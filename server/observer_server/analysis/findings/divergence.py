"""A training loss that blew up, or that gave back what it had gained."""

from typing import NamedTuple

import numpy as np

from observer.results.findings import Finding
from observer_server.analysis.findings.history import History
from observer_server.analysis.findings.levels import block_medians, onset, scatter
from observer_server.metric_names import is_held_out, is_loss

_LEAST_VALUES = 12
_BLOW_UP, _BLOW_UP_IN_NOISE = 5.0, 50.0
_ODDS_AGAINST_CHANCE = 1000
_CALM = 0.25
_GIVEN_BACK, _PARTLY_GIVEN_BACK = 3 / 4, 1 / 3
_TELLING_VALUES = 30
_STILL_UP = 0.85
_TIMES_NOISE = 5.0
_ADVICE = "Lower the learning rate, lengthen the warm-up or clip gradients, and restart from before the rise."
_HELD_OUT_ADVICE = "If it is overfitting, stop sooner or regularise. Log the training loss to tell it from a blow-up."


class _Rise(NamedTuple):
    before: float
    began: int
    partial: bool = False


def check(history: History) -> Finding | None:
    name = history.training_loss
    curve = history.curve(name)
    if name is None or curve.size < _LEAST_VALUES or _objective_is_improving(history):
        return None
    size = min(max(curve.size // 20, 5), 500)
    relapse = _relapse(curve.value, size)
    rise = relapse if relapse and not relapse.partial else _blow_up(curve.value, size) or relapse
    if rise is None:
        return None
    before, began, partial = rise
    recent, peak = float(np.median(curve.value[-size:])), float(curve.value[began:].max())
    may_overfit = is_held_out(name) and peak < _BLOW_UP * abs(curve.value[0])
    if may_overfit and partial:
        return None
    step = int(curve.step[began])
    return Finding(
        "divergence",
        "warning" if partial or may_overfit else "critical",
        f"{name} rose from {before:.4g} to as much as {peak:.4g} from step {step:,} on, and is still at {recent:.4g}.",
        _HELD_OUT_ADVICE if may_overfit else _ADVICE,
        {"metric": name, "before": before, "peak": peak, "recent": recent},
        step,
    )


def _objective_is_improving(history: History) -> bool:
    """In reinforcement learning, a loss may well rise while the reward does."""
    objective = history.run.objective
    costs = objective.sign * history.curve(objective.metric).value
    if is_loss(objective.metric) or objective.metric == history.training_loss or len(costs) < 3:
        return False
    first, middle, last = (np.median(third) for third in np.array_split(costs, 3))
    return bool(last <= middle and first - last > scatter(costs))


def _relapse(values: np.ndarray, size: int) -> _Rise | None:
    """The lowest level and where the curve left it, if it is now far above."""
    levels = block_medians(values, size)
    lowest = int(levels.argmin())
    low, since = float(levels[lowest]), values[lowest * size :]
    gained = max(float(np.median(values[:3])), float(levels[0])) - low
    rise = float(np.quantile(values[-size:], 0.25)) - low
    noise = scatter(values[max(0, lowest - 3) * size : max((lowest + 1) * size, _LEAST_VALUES)])
    # A curve that never fell has no gain to measure by, so it has to double.
    if rise <= max(_TIMES_NOISE * noise, abs(low) * (0.25 if gained > 0.25 * abs(low) else 1)):
        return None
    left = onset(since, low + min(rise / 2, max(gained, abs(low), _TIMES_NOISE * noise)))
    partial = rise <= _GIVEN_BACK * gained
    if partial and not _is_stuck(since[left:] - low, size, _PARTLY_GIVEN_BACK * gained):
        return None
    return _Rise(low, lowest * size + left, partial)


def _is_stuck(rises: np.ndarray, size: int, least: float) -> bool:
    """A warm restart or a spike lifts a loss as far, but then it falls again."""
    count = max(2 * size, _TELLING_VALUES)
    if len(rises) < count:
        return False
    earlier, later = (np.median(half) for half in np.array_split(rises[-count:], 2))
    return bool(min(earlier, later) > least and later > _STILL_UP * np.median(rises))


def _blow_up(values: np.ndarray, size: int) -> _Rise | None:
    """A rate that is far too high does its harm in a step or two, so the first value is the only sound one."""
    first, recent = float(values[0]), values[-max(size, min(len(values) // 2, 20)) :]
    level, later = float(np.median(recent)), values[3:]
    if first <= 0 or level < 0.9 * first:
        return None
    # In a loss that swings widely, the first value may have been low by chance, and a later one high.
    calm = max(scatter(recent), float(np.std(recent))) < _CALM * level
    times = _BLOW_UP if calm else _BLOW_UP_IN_NOISE
    # In noise that reaches zero, the odds against a first value r times below the n later ones are about r * n.
    clearance = later.min() / first
    improbable = clearance > max(_BLOW_UP, _ODDS_AGAINST_CHANCE / len(later))
    keeps_off_zero = np.quantile(later, 0.05) > level / 2 and (calm or len(later) >= _TELLING_VALUES)
    stayed_up = level > _BLOW_UP * first and (improbable or (keeps_off_zero and clearance > 2))
    # The loss of a network that the blow-up has killed falls back. Two values, since one bad batch is no blow-up.
    collapsed = np.minimum(values[1:], values[:-1]).max() > times * max(first, level)
    return _Rise(first, int((values > 2 * first).argmax())) if stayed_up or collapsed else None
