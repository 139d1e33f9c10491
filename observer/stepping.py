"""Numbers the steps of a run, and measures the sampled ones."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from types import FrameType
from typing import Any, Protocol

from observer.clock import HOST_CLOCK, current_clock
from observer.guard import Guard
from observer.samples import SampleRecorder
from observer.sampling import NEVER, Plan, Sampling, StepKind
from observer.schedule import Schedule
from observer.slowest import SlowStep
from observer.stopwatch import Stopwatch
from observer.timeline import EXCLUDED, INPUT, OTHER, Timeline
from observer.values import read_now

_REQUESTED = Plan(0, "operator", 0.0)
_UNSAMPLED = Plan(0, "none", 0.0)


class Step:
    """One iteration of the loop. `items` may be set until the step ends."""

    # No __init__, and defaults on the class: an unsampled step sets one attribute.
    number: int
    kind: StepKind = "none"
    items: float | None = None

    def __repr__(self) -> str:
        return f"Step(number={self.number}, kind={self.kind!r})"


class Instrument(Protocol):
    """Something that is put on a model for one step and then taken off."""

    def attach(self, timeline: Timeline, step: int) -> None: ...

    def detach(self) -> None:
        """Ctrl-C may have cut `attach` short, or an earlier call of this."""


class Stepper:
    """The context behind `Run.step`. One thread steps; others may read `last` and `next_number`."""

    def __init__(self, seed: str, sampling: Sampling | None, samples: SampleRecorder, guard: Guard) -> None:
        self.next_number = 0
        self.current: Step | None = None
        self.last: Step | None = None
        """The open step, else the last one closed; None until one opens after the start or a resume."""
        self.next_items: float | None = None
        self.timeline: Stopwatch | None = None
        self.thread = 0
        """The thread that opened the latest measured step."""
        self.started = 0.0
        """When the open step began on the host, moved later by each pause of an unsampled step."""
        self.instruments: list[Instrument] = []
        self.sampling = sampling
        self.enabled = True
        self.schedule = Schedule(seed, samples.costs, guard)
        self._samples, self._guard = samples, guard
        self._costs, self._slowest = samples.costs, samples.slowest
        self._attached: list[Instrument] = []
        self._requested: list[Instrument] = []
        self._guests: list[Instrument] = []
        self._first_number = 0
        self._earlier_iterations = 0
        self._open_plan = NEVER
        self._wait_started = 0.0
        self._on_device = False
        samples.on_stall = self.schedule.note_stall
        self.set_sampling(sampling)

    @property
    def iterations(self) -> int:
        """Steps opened by this process, whatever their numbers."""
        return self._earlier_iterations + self.next_number - self._first_number

    @property
    def overhead(self) -> float | None:
        """The measured share of wall time that observing has cost. None until a step has been opened."""
        return self._costs.total_s / (perf_counter() - self.schedule.opened) if self.iterations else None

    def set_sampling(self, sampling: Sampling | None) -> None:
        self.sampling = sampling
        self._slowest.watch(False)
        if self.enabled:
            self.schedule.follow(sampling, self.next_number, self.iterations)
            if self._samples.in_flight:
                self.schedule.wake()

    def request_step(self, instrument: Instrument) -> None:
        """Make the next step an operator step that has only `instrument` on it, and that gives no sample."""
        self._requested.append(instrument)
        self.schedule.wake()

    def join_next_step(self, instrument: Instrument) -> None:
        """Put `instrument` on the next step, which stays sampled as drawn. It must exclude its own time."""
        self._guests.append(instrument)
        self.schedule.wake()

    def resume(self, number: int) -> None:
        self.end_open_step()
        self._earlier_iterations = self.iterations
        self._first_number = self.next_number = number
        self.last = None
        self.set_sampling(self.sampling)

    def disable(self) -> None:
        """From here on steps are numbered and nothing is measured."""
        if self.timeline is not None and _is_busy_with_hooks(self.thread):
            # The step's own end takes the instruments off.
            self.current = None
        else:
            self.end_open_step()
        self.enabled, self._requested, self._guests = False, [], []
        self._slowest.watch(False)
        self.schedule.stop()

    def end_open_step(self) -> None:
        """End a step that was left by `break` or an exception. It keeps its number and reports no timing."""
        self.current = None
        if self.timeline is not None:
            self._stop_measuring(None, perf_counter())

    def start_input_wait(self) -> None:
        """Time the wait for the next step's data, if that step will be sampled."""
        if self.current is not None or self.timeline is not None:
            self.end_open_step()
        if self.next_number >= self.schedule.plan.step:
            began = perf_counter()
            with self._guard:
                self.timeline, self.thread = Stopwatch(current_clock(), INPUT), threading.get_ident()
            self._wait_started = perf_counter()
            self._costs.net_s += self._wait_started - began

    def pause_unsampled(self) -> Callable[[], None] | None:
        """Keep a block out of an unsampled step, so that it makes no slow step. Returns what ends the pause."""
        step = self.current
        if step is None or not self.schedule.automatic:
            return None
        elapsed_s = perf_counter() - self.started

        def unpause() -> None:
            if self.current is step:
                self.started = perf_counter() - elapsed_s

        return unpause

    def __enter__(self) -> Step:
        if self.current is not None:
            self.end_open_step()
        step = Step()
        step.number = number = self.next_number
        if number >= self.schedule.due:
            self._attend(step)
        self.next_number = number + 1
        self.current = self.last = step
        if self.next_items is not None:
            step.items = self.next_items
        self.started = perf_counter()
        return step

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        now = perf_counter()
        if self.timeline is not None:
            self._stop_measuring(self.current if error_type is None else None, now)
        elif now - self.started > self._slowest.threshold_s and error_type is None:
            self._offer_as_slowest(now - self.started)
        self.current = None

    def _attend(self, step: Step) -> None:
        began, schedule, samples = perf_counter(), self.schedule, self._samples
        if self.timeline is not None:
            self.timeline.end_input_wait(self._wait_started, began)
        try:
            if samples.in_flight and step.number >= samples.poll_step:
                samples.poll(step.number)
                began = perf_counter()
            plan = schedule.attend(step.number)
            if self._requested:
                plan = _REQUESTED
                self._start_measuring(step, plan, [self._requested.pop(0)])
            elif self._guests:
                guests, self._guests = self._guests, []
                plan = _UNSAMPLED if plan is NEVER else plan
                usual = self.instruments if plan.kind == "operator" else []
                self._start_measuring(step, plan, list(dict.fromkeys(usual + guests)))
            elif plan is not NEVER:
                self._start_measuring(step, plan, self.instruments if plan.kind == "operator" else ())
            else:
                self.timeline = None
                if samples.in_flight:
                    schedule.attend_by(samples.poll_step)
            self._charge(plan, perf_counter() - began)
        except Exception as error:  # noqa: BLE001 - `with guard` would add two calls to every sample.
            self._guard.absorb(error)
        except BaseException:
            # Ctrl-C. The step has not opened, so nothing will close it.
            self.end_open_step()
            raise

    def _start_measuring(self, step: Step, plan: Plan, instruments: Sequence[Instrument]) -> None:
        timeline = self.timeline = self.timeline or Stopwatch(current_clock())
        self._open_plan, step.kind = plan, plan.kind
        self.thread = threading.get_ident()
        self._on_device = timeline.clock is not HOST_CLOCK
        if instruments:
            # Instruments may ask which step is open.
            self.next_number, self.current, self.last = step.number + 1, step, step
            timeline.instrumented = True
            timeline.switch(EXCLUDED)
            for instrument in instruments:
                self._attached.append(instrument)
                with self._guard:
                    instrument.attach(timeline, step.number)
        if timeline.current is not OTHER:
            timeline.switch(OTHER)

    def _stop_measuring(self, completed: Step | None, now: float) -> None:
        timeline, plan, schedule, samples = self.timeline, self._open_plan, self.schedule, self._samples
        self.timeline, self._open_plan = None, NEVER
        try:
            if timeline is not None and completed is not None:
                if timeline.paused:
                    timeline.count_pause(now)
                host_s = now - self.started - timeline.paused_s
                if plan is _REQUESTED:
                    self._charge(plan, self._costs.slowdown_s(host_s, 0))
                elif plan is _UNSAMPLED:
                    if host_s > self._slowest.threshold_s:
                        self._offer_as_slowest(host_s)
                elif plan is not NEVER:
                    items = None if completed.items is None else self._items_of(completed)
                    samples.record_step(plan, timeline, host_s, items)
                    # The first sample ends the warm-up, whose steps are slow for no reason worth reporting.
                    if schedule.automatic:
                        self._slowest.watch(True)
        except Exception as error:  # noqa: BLE001 - as in `_attend`.
            self._guard.absorb(error)
        finally:
            try:
                if self._attached:
                    self._detach()
            except BaseException:
                # Ctrl-C. Each instrument goes on from where it was interrupted.
                self._detach()
                raise
            if plan.kind == "operator":
                # Before planning, so that the next operator step is as far off as this one has cost.
                self._charge(plan, perf_counter() - now)
                now = perf_counter()
            schedule.advance(self.next_number)
            if self._requested or self._guests:
                schedule.wake()
            if samples.in_flight:
                schedule.attend_by(samples.poll_step)
            self._costs.net_s += perf_counter() - now

    def _detach(self) -> None:
        while self._attached:
            with self._guard:
                self._attached[-1].detach()
            del self._attached[-1]

    def _charge(self, plan: Plan, seconds: float) -> None:
        if plan is _REQUESTED:
            self._costs.requested_s += seconds
        else:
            self._costs.charge(plan.kind, seconds)

    def _offer_as_slowest(self, seconds: float) -> None:
        if step := self.current:
            with self._guard:
                marker, items = self._samples.marker, self._items_of(step)
                self._slowest.offer(
                    seconds,
                    SlowStep(seconds, step.number, self._samples.clock.read_time(), marker, items, self._on_device),
                )
                if seconds > self._costs.stall_s:
                    self.schedule.note_stall()

    def _items_of(self, step: Step) -> float | None:
        items: Any = step.items
        if items is None or type(items) in (int, float):
            return None if items is None else float(items)
        # Reading a tensor could wait for its device.
        if str(getattr(items, "device", "cpu")) == "cpu":
            with contextlib.suppress(TypeError):
                return read_now(items)
        self._guard.drop("bad_items", f"a step's items must be a plain number, not {type(items).__name__}")
        return None


def _is_busy_with_hooks(thread: int) -> bool:
    """Whether removing a hook now could raise in an optimizer that is going through them, or miss one being added.

    A signal handler can close a run at any point of the step, and so can another thread.
    """
    if thread != threading.get_ident():
        return thread in sys._current_frames()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is Stepper._attend.__code__ or frame.f_globals.get("__name__") == "torch.optim.optimizer":
            return True
        frame = frame.f_back
    return False
