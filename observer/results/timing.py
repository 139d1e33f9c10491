"""Where the time goes."""

from typing import Literal

import msgspec

from observer.results.wire import Integers, Number, Numbers

RollUp = Literal["operator", "type", "tree"]


class HostTimedSteps(msgspec.Struct):
    step: Integers
    seconds: Numbers


class Net(msgspec.Struct):
    """Whole-step times. Percentiles and means weigh each sample by its odds, and are None without samples."""

    step: Integers
    seconds: Numbers
    time: Numbers
    total: int
    p50: Number | None = None
    p95: Number | None = None
    p99: Number | None = None
    mean: Number | None = None
    host_seconds: Number | None = None
    """Mean host time, where `seconds` is a GPU's. If the two are close, the step is launch-bound."""
    input_seconds: Number | None = None
    items_per_second: Number | None = None
    """Over step time and input wait together."""
    host_timed: HostTimedSteps | None = None
    """On a GPU: the slowest of the steps that were not sampled, for which only the host's time is known."""


# A trace has these by the hundred thousand, and none is in a cycle, so the collector need not walk them.
class Operator(msgspec.Struct, gc=False):
    """All figures are for one sampled step, on average."""

    name: str
    type: str
    phase: str
    calls: Number
    seconds: Number
    host_seconds: Number | None = None
    flops: Number | None = None
    input_shapes: list[list[int]] | None = None


class Operators(msgspec.Struct):
    sampled_steps: int
    step_seconds: Number | None
    phases: dict[str, Number]
    items: list[Operator]
    clock: str | None = None
    notes: list[str] = []


class TimerInfo(msgspec.Struct):
    """`name` is `path` joined by slashes. Times are in seconds."""

    name: str
    path: list[str]
    count: int
    total: Number
    mean: Number
    min: Number
    max: Number
    self: Number
