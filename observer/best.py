"""Best loss and early stopping. Pure: the server judges stored points by the same rules."""

import math
from typing import Literal

import msgspec

from observer.limits import check_integer, check_name

Mode = Literal["min", "max"]


class Objective(msgspec.Struct, frozen=True):
    """Which metric makes a run good, and when to give up on it.

    `should_stop` turns true after `patience` values in a row fail to beat, by more than `tolerance`, the last value
    that did. With `decay`, a bias-corrected moving average is judged in place of the raw value.
    """

    metric: str = "loss"
    mode: Mode = "min"
    tolerance: float = 0.0
    patience: int | None = None
    decay: float = 0.0

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {self.mode!r}")
        if not 0 <= self.tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and not negative, got {self.tolerance!r}")
        if not 0 <= self.decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, got {self.decay!r}")
        # Plain types, so that an objective built from NumPy values can be journalled.
        assign = msgspec.structs.force_setattr
        assign(self, "metric", check_name(self.metric, "metric"))
        assign(self, "tolerance", float(self.tolerance))
        assign(self, "decay", float(self.decay))
        if self.patience is not None:
            assign(self, "patience", check_integer(self.patience, "patience", 1))

    @property
    def sign(self) -> float:
        """Multiply by this, and lower is better."""
        return 1.0 if self.mode == "min" else -1.0


class Best(msgspec.Struct, frozen=True):
    value: float
    step: int


class MovingAverage(msgspec.Struct):
    """An exponential moving average with its start-up bias removed."""

    decay: float
    value: float = 0.0
    weight: float = 0.0

    def update(self, value: float) -> float:
        self.weight = self.decay * self.weight + (1 - self.decay)
        share = (1 - self.decay) / self.weight
        change = value - self.value
        if share == 1:
            self.value = value
        elif math.isfinite(change):
            # In this form a constant input stays exactly constant, so rounding never makes a new best.
            self.value += share * change
        else:
            self.value = (1 - share) * self.value + share * value
        return self.value


class BestState(msgspec.Struct):
    """What a tracker remembers; all of it is plain JSON."""

    best: Best | None = None
    reference: float | None = None
    """The last value that beat its predecessor by more than the tolerance."""
    misses: int = 0
    average: float = 0.0
    average_weight: float = 0.0


class BestTracker:
    """Judges the objective's values in arrival order, each in O(1)."""

    def __init__(self, objective: Objective, state: BestState | None = None) -> None:
        state = state or BestState()
        self.objective = objective
        self.improved = False
        self._sign = sign = objective.sign
        self._tolerance = objective.tolerance
        self._average = MovingAverage(objective.decay, state.average, state.average_weight) if objective.decay else None
        self._lowest = math.inf if state.best is None else sign * state.best.value
        self._best_step = 0 if state.best is None else state.best.step
        self._reference = math.inf if state.reference is None else sign * state.reference
        self._misses = state.misses
        # A state from a run with a larger tolerance can have a reference that a value worse than the best still beats.
        self._worse_is_a_miss = self._average is None and self._reference - self._tolerance <= self._lowest

    def judge(self, value: float, step: int) -> bool:
        """Return whether this value is a best-loss event."""
        # The first test only saves time: most values are worse than the best, and so beat no reference either.
        if (self._sign * value > self._lowest and self._worse_is_a_miss) or not math.isfinite(value):
            self._misses += 1
            self.improved = False
            return False
        if self._average is not None:
            value = self._average.update(value)
        loss = self._sign * value
        if loss < self._reference - self._tolerance:
            self._reference = loss
            self._misses = 0
        else:
            self._misses += 1
        if loss < self._lowest:
            self._lowest = loss
            self._best_step = step
            self.improved = True
            return True
        if loss > self._lowest:
            self.improved = False
        return False

    @property
    def best(self) -> Best | None:
        return None if self._lowest == math.inf else Best(self._sign * self._lowest, self._best_step)

    @property
    def out_of_patience(self) -> bool:
        return self.objective.patience is not None and self._misses >= self.objective.patience

    def state(self) -> BestState:
        average = self._average or MovingAverage(0.0)
        reference = None if self._reference == math.inf else self._sign * self._reference
        return BestState(self.best, reference, self._misses, average.value, average.weight)
