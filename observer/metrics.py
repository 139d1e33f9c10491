"""`Run.log`: from a dict of values to a journal record and a verdict on the objective."""

from collections.abc import Callable, Iterable, Mapping
from math import isfinite
from typing import Any

from observer.best import BestState, BestTracker, Objective
from observer.deferred import Deferred, Pending
from observer.guard import Guard
from observer.journal.clocks import read_uptime
from observer.journal.writer import JournalWriter
from observer.limits import MAX_CONFIG_DEPTH, MAX_SERIES, MAX_STEP, MIN_STEP, check_integer
from observer.spans import checked_name
from observer.stepping import Step, Stepper
from observer.values import PLAIN_TYPES, DeviceRead, DeviceReader, read_number


def _read_on_host(values: Iterable[Any]) -> list[float]:
    """The values as floats, or none of them if one is on a device."""
    numbers = []
    for value in values:
        number = value if type(value) is float else read_number(value)
        if type(number) is not float:
            return []
        numbers.append(number)
    return numbers


def _flatten(values: Any, prefix: str, depth: int) -> list[tuple[Any, Any]]:
    flat = []
    for key, value in list(values.items()):
        if type(key) is str:
            name = prefix + key
        else:
            name = str(key) if not isinstance(key, str) and hasattr(key, "__index__") else key
            name = prefix + name if prefix and isinstance(name, str) else name
        nested = type(value) is dict or (type(value) not in PLAIN_TYPES and isinstance(value, Mapping))
        if nested and isinstance(name, str) and depth < MAX_CONFIG_DEPTH:
            flat += _flatten(value, name + "/", depth + 1)
        else:
            flat.append((name, value))
    return flat


class MetricRecorder:
    """The journal's lock guards all of this, so `log` is safe from any thread."""

    def __init__(
        self, journal: JournalWriter, stepper: Stepper, deferred: Deferred, objective: Objective, guard: Guard
    ) -> None:
        self.tracker = BestTracker(objective)
        self.names: dict[str, str] = {}
        """Every name logged so far, mapped to its plain `str`."""
        self.closed_because: str | None = None
        self.on_objective: Callable[[int], None] | None = None
        self.on_non_finite: Callable[[str, int], None] | None = None
        self._journal, self._stepper, self._deferred, self._guard = journal, stepper, deferred, guard
        self._metric = objective.metric
        self._boot_time = journal.clock.boot_time
        self._counted_step = 0
        self._highest_step = MIN_STEP
        self._improved_in: Step | None = None
        self._unjudged = 0

    @property
    def next_step(self) -> int:
        """Where a resumed run goes on. A loop that opens no steps has got as far as it has logged."""
        if self._stepper.last is not None:
            return self._stepper.next_number
        return min(max(self._counted_step, self._highest_step + 1), MAX_STEP)

    @property
    def logs_own_steps(self) -> bool:
        """It opens steps, and has logged at none beyond them, as a loop would that goes on from its own counter."""
        return self._stepper.iterations > 0 and self._highest_step <= self._stepper.next_number

    @property
    def improved(self) -> bool:
        return self.settled_tracker().improved and self._improved_in is self._stepper.last

    def settled_tracker(self) -> BestTracker:
        """The tracker, once every value of the objective that is still on a device has been judged."""
        if self._unjudged:
            self._deferred.wait_while(lambda: self._unjudged > 0)
        return self.tracker

    def resume(self, step: int, best: BestState | None) -> None:
        self.tracker = BestTracker(self.tracker.objective, best)
        self._counted_step, self._highest_step = step, MIN_STEP

    def step_for(self, step: object) -> int | None:
        """The step of a record that is not counted as a `log` call, or None, with a warning, if `step` is wrong."""
        if step is None:
            last = self._stepper.last
            return last.number if last else max(self.next_step - 1, self._stepper.next_number)
        try:
            return check_integer(step, "step")
        except (TypeError, ValueError) as error:
            self._guard.drop("bad_step", f"{error}; the call is not recorded", subject=type(step).__name__)
            return None

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        journal = self._journal
        try:
            with journal.lock:
                last = self._stepper.last
                if step is not None:
                    if type(step) is not int or not MIN_STEP <= step <= MAX_STEP:
                        step = self.step_for(step)
                        if step is None:
                            return
                    if step > self._highest_step:
                        self._highest_step = step
                elif last is not None:
                    step = last.number
                else:
                    step = self._counted_step
                    self._counted_step = step + 1
                # The common call, a flat dict of host numbers whose keys were seen before, costs one pack and write.
                # It is spelled out here because each further call would add a fortieth to its time.
                if type(values) is dict and not self._unjudged:
                    layout = journal.latest_layout
                    try:
                        numbers = layout.read(values) if len(values) == layout.width else None
                    except KeyError:
                        numbers = None
                    if numbers is None:
                        layout, numbers = journal.recognize(values)
                    try:
                        for number in numbers:
                            if type(number) is not float and type(number) not in PLAIN_TYPES:
                                numbers = _read_on_host(numbers)
                                break
                        if numbers:
                            journal.write_values(layout, step, read_uptime() + self._boot_time, numbers)
                    except Exception:  # noqa: BLE001 - the careful way, below, finds the value at fault.
                        numbers = ()
                    if numbers:
                        if layout.objective_at is not None:
                            if self.tracker.judge(float(numbers[layout.objective_at]), step):
                                self._improved_in = last
                            if self.on_objective:
                                self.on_objective(step)
                        if self.on_non_finite and not all(map(isfinite, numbers)):
                            self._report_non_finite(layout.names, numbers, step)
                        return
                self._log_any(values, step, last)
            # Outside the journal's lock: whoever finishes deferred work takes the two locks in the other order.
            if self._deferred.queue:
                self._deferred.poll()
        except Exception as error:  # noqa: BLE001 - `with guard` would add two calls to every log.
            self._guard.absorb(error)

    def _log_any(self, values: object, step: int, during: Step | None) -> None:
        now = self._journal.clock.read_time()
        if self.closed_because:
            self._guard.warn_once("closed", f"{self.closed_because}, so what is logged now is not recorded")
        if not hasattr(values, "items"):
            self._guard.drop("not_a_number", f"log takes a dict of names and numbers, not a {type(values).__name__}")
            return
        names: list[str] = []
        numbers: list[float] = []
        on_devices: dict[DeviceReader, list[tuple[str, Any]]] = {}
        for key, value in _flatten(values, "", 0):
            name = self.names.get(key) or self._admit(key)
            if name is None:
                continue
            if type(value) is float:
                names.append(name)
                numbers.append(value)
                continue
            try:
                number = read_number(value)
            except TypeError as error:
                self._guard.drop("not_a_number", f"{name!r} {error}; it is not recorded", subject=name)
                continue
            except Exception as error:  # noqa: BLE001 - a value's own methods can raise anything.
                self._guard.absorb(error)
                continue
            if isinstance(number, DeviceReader):
                on_devices.setdefault(number, []).append((name, value))
            else:
                names.append(name)
                numbers.append(number)
        self._journal.append_values("metric", tuple(names), step, now, numbers)
        self._report_non_finite(names, numbers, step)
        if self._metric in names:
            self._judge_in_turn(numbers[names.index(self._metric)], step, during)
        for reader, pairs in on_devices.items():
            if self._deferred.has_room(len(pairs)) and (read := reader.start([value for _, value in pairs])):
                self._defer(tuple(name for name, _ in pairs), read, step, now, during)

    def _admit(self, key: object) -> str | None:
        name = checked_name(key, "metric name", self._guard)
        if name is None:
            return None
        if len(self.names) >= MAX_SERIES and name not in self.names:
            self._guard.drop("too_many_series", f"a rank has at most {MAX_SERIES:,} series; {name!r} is not recorded")
            return None
        self.names[name] = name
        return name

    def _judge(self, value: float, step: int, during: Step | None) -> None:
        if self.tracker.judge(value, step):
            self._improved_in = during
        if self.on_objective:
            self.on_objective(step)

    def _report_non_finite(self, names: Iterable[str], numbers: Iterable[float], step: int) -> None:
        if self.on_non_finite:
            for name, number in zip(names, numbers, strict=True):
                if not isfinite(number):
                    self.on_non_finite(name, step)

    def _judge_in_turn(self, value: float, step: int, during: Step | None) -> None:
        if self._unjudged:
            self._defer((self._metric,), DeviceRead(lambda: True, lambda: None, lambda: [value]), step, None, during)
        else:
            self._judge(value, step, during)

    def _defer(
        self, names: tuple[str, ...], read: DeviceRead, step: int, now: float | None, during: Step | None
    ) -> None:
        """Judge the values when they arrive, and journal them too unless `now` is None."""
        judged = self._metric in names
        self._unjudged += judged

        def finish() -> None:
            with self._journal.lock:
                try:
                    numbers = read.numbers()
                    if now is not None:
                        self._journal.append_values("metric", names, step, now, numbers)
                        self._report_non_finite(names, numbers, step)
                    if judged:
                        self._judge(numbers[names.index(self._metric)], step, during)
                finally:
                    self._unjudged -= judged

        self._deferred.queue.append(Pending(read.ready, read.wait, finish))
