"""Turns finished measurements into journal records."""

import math
from collections.abc import Callable
from time import perf_counter

import msgspec

from observer import operators
from observer.clock import HOST_CLOCK
from observer.deferred import Deferred, Pending
from observer.journal.records import NET_COLUMNS, Sample
from observer.journal.writer import JournalWriter
from observer.overhead import Costs
from observer.sample_size import fit_operators
from observer.sampling import Plan
from observer.slowest import SlowestStep
from observer.stopwatch import Stopwatch

_NAN = math.nan
_LONGEST_POLL_GAP = 256


class OperatorTotals:
    """Operator steps, added up by their weights."""

    def __init__(self) -> None:
        self.steps = 0
        self.weight = self.step_s = 0.0
        self.operator_s: dict[tuple[str, str, str], float] = {}

    def add(self, profile: operators.OperatorProfile, weight: float) -> None:
        self.steps += 1
        self.weight += weight
        self.step_s += weight * profile.seconds
        for operator in profile.operators:
            key = (operator.name, operator.type, operator.phase)
            self.operator_s[key] = self.operator_s.get(key, 0.0) + weight * operator.seconds


class SampleRecorder:
    """Also keeps the few totals that the closing summary prints."""

    def __init__(self, journal: JournalWriter, deferred: Deferred) -> None:
        self.marker = 0
        self.clock = journal.clock
        self.costs = Costs()
        self.slowest = SlowestStep()
        self.on_stall: Callable[[], None] = lambda: None
        self.in_flight: set[int] = set()
        """The steps whose samples wait for a device."""
        self.poll_step = 0
        """When to ask the device about them."""
        self._poll_gap = 1
        self.net_weight = 0.0
        self.net_weighted_s = 0.0
        self.input_weighted_s = 0.0
        self.operator_steps = 0
        self.drawn, self.bursts = OperatorTotals(), OperatorTotals()
        self._journal, self._deferred = journal, deferred

    def record_step(self, plan: Plan, timeline: Stopwatch, host_s: float, items: float | None) -> None:
        """Write the sample of a step that kept the host for `host_s`, now or once the device has got that far."""
        on_host = timeline.clock is HOST_CLOCK
        if on_host and plan.kind == "net":
            self._record_net(plan, self.clock.read_time(), self.marker, host_s, None, timeline.input_s, items)
            return
        timeline.end()
        now, marker = self.clock.read_time(), self.marker

        def record() -> None:
            if (times := timeline.resolve()) is None:
                return
            if plan.kind == "operator":
                profile = times.profile()
                self._record_operators(plan, now, marker, profile)
                self.costs.operator_s += self._added_inside_s(profile, host_s, timeline.instrumented)
            else:
                self._record_net(plan, now, marker, times.seconds, times.host_seconds, times.input_seconds, items)

        def record_later() -> None:
            began = perf_counter()
            self.in_flight.discard(plan.step)
            record()
            self.costs.charge(plan.kind, perf_counter() - began)

        if on_host:
            record()
        else:
            if not self.in_flight:
                self.poll_step = plan.step + self._poll_gap
            self.in_flight.add(plan.step)
            self._deferred.queue.append(Pending(timeline.ready, timeline.wait, record_later))

    def poll(self, step: int) -> None:
        """Finish the samples that the device has got past. Each counts its own cost; asking the device counts here."""
        costs, waiting = self.costs, len(self.in_flight)
        began, before_s = perf_counter(), costs.total_s
        self._deferred.poll()
        costs.net_s += max(0.0, perf_counter() - began - (costs.total_s - before_s))
        # A device can be hundreds of steps behind, and asking at each would cost more than the sample.
        in_vain = len(self.in_flight) == waiting
        self._poll_gap = min(2 * self._poll_gap, _LONGEST_POLL_GAP) if in_vain else max(self._poll_gap // 2, 1)
        self.poll_step = step + self._poll_gap

    def record_slowest(self) -> None:
        """Report the slowest step since the last call, if it was not sampled. At odds 0 it moves no weighted figure."""
        with self._journal.lock:
            if slow := self.slowest.take():
                # The device was not timed in that step, and the host's time is no stand-in for it.
                seconds, host_seconds = (_NAN, slow.host_seconds) if slow.on_device else (slow.host_seconds, _NAN)
                numbers = [seconds, 0.0, slow.marker, host_seconds, _NAN, _NAN if slow.items is None else slow.items]
                self._journal.append_values("net", NET_COLUMNS, slow.step, slow.time, numbers)

    def record(
        self, kind: str, body: object, *, step: int, now: float, marker: int, name: str = "", odds: float = 1
    ) -> None:
        """Write any detailed measurement. `body` is whatever msgspec can encode."""
        self._journal.append(
            Sample(kind, step, now, msgspec.Raw(msgspec.msgpack.encode(body)), name, marker, float(odds))
        )

    def _record_net(
        self,
        plan: Plan,
        now: float,
        marker: int,
        seconds: float,
        host_seconds: float | None,
        input_seconds: float | None,
        items: float | None,
    ) -> None:
        step, _, odds = plan
        self.net_weight += odds
        self.net_weighted_s += odds * seconds
        self.input_weighted_s += odds * (input_seconds or 0.0)
        numbers = [
            seconds,
            odds,
            marker,
            _NAN if host_seconds is None else host_seconds,
            _NAN if input_seconds is None else input_seconds,
            _NAN if items is None else items,
        ]
        self._journal.append_values("net", NET_COLUMNS, step, now, numbers)
        on_host_s = seconds if host_seconds is None else host_seconds
        if on_host_s > self.slowest.threshold_s:
            self.slowest.offer(on_host_s, None)
        if seconds > self.costs.stall_s:
            self.on_stall()
        self.costs.note_net_step(seconds)

    def _record_operators(self, plan: Plan, now: float, marker: int, profile: operators.OperatorProfile) -> None:
        self.operator_steps += 1
        (self.drawn if plan.odds else self.bursts).add(profile, plan.odds or 1.0)
        fitted = fit_operators(profile)
        if omitted_count := len(profile.operators) - len(fitted.operators):
            self._journal.guard.drop("too_many_operators", fitted.notes[-1], count=omitted_count)
        self.record(operators.SAMPLE_KIND, fitted, step=plan.step, now=now, marker=marker, odds=plan.odds)

    def _added_inside_s(self, profile: operators.OperatorProfile, host_s: float, instrumented: bool) -> float:
        calls = sum([operator.calls for operator in profile.operators])
        if not (calls or instrumented):
            return 0.0
        # Instruments keep their own bookkeeping out of the profile, and it is a cost all the same.
        hidden_s = host_s - (profile.seconds if profile.host_seconds is None else profile.host_seconds)
        return max(0.0, hidden_s) + self.costs.slowdown_s(profile.seconds, calls)
