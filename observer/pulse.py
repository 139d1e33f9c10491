"""A run's background beat: heartbeats, timer totals, and whatever else is due every second."""

import threading
import time
from collections.abc import Callable

from observer.guard import Guard
from observer.journal.records import Heartbeat, Role, Timers
from observer.journal.writer import JournalWriter
from observer.metrics import MetricRecorder
from observer.overhead import ThreadClocks
from observer.samples import SampleRecorder
from observer.stepping import Stepper
from observer.timers import TimerSet

TICK_S = 1.0
HEARTBEAT_S = 5.0


class Pulse:
    def __init__(
        self,
        journal: JournalWriter,
        stepper: Stepper,
        samples: SampleRecorder,
        timers: TimerSet,
        metrics: MetricRecorder,
        guard: Guard,
    ) -> None:
        self.chores: list[Callable[[], None]] = []
        """Called on the pulse thread every tick."""
        self._journal, self._stepper, self._timers, self._guard = journal, stepper, timers, guard
        self.thread_clocks = ThreadClocks()
        self._samples, self._metrics = samples, metrics
        self._stopped = threading.Event()
        self._iterations = 0
        self._advanced: float | None = None
        self._timer_changes = 0
        self._role: Role | None = None

    @property
    def role(self) -> Role | None:
        """An evaluation ends when a step opens, as the user's own loop may follow it in the same `Run`."""
        return None if self._role == "evaluation" and self._stepper.iterations else self._role

    def declare_role(self, role: Role | None) -> None:
        """Write it at once, so that it precedes the values and survives a crash."""
        if role != self._role:
            self._role = role
            self.beat()

    def start(self) -> None:
        threading.Thread(target=self._loop, name="observer-pulse", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def beat(self, *, with_timers: bool = True) -> None:
        stepper = self._stepper
        with self._journal.lock:
            self._samples.record_slowest()
            now = self._journal.clock.read_time()
            if stepper.iterations != self._iterations:
                self._iterations, self._advanced = stepper.iterations, now
            changes = self._timers.changes
            due = with_timers and changes != self._timer_changes
            if due and self._journal.append(Timers(now, self._timers.totals()), loses=0):
                self._timer_changes = changes
            heartbeat = Heartbeat(
                time=now,
                next_step=stepper.next_number if self._iterations else None,
                iterations=self._iterations,
                advanced=self._advanced,
                open_timers=self._timers.open_names(),
                sampling=stepper.sampling,
                overhead=stepper.overhead,
                dropped=self._guard.dropped,
                logs_own_steps=self._metrics.logs_own_steps,
                role=self.role,
            )
            self._journal.append(heartbeat, loses=0)

    def _loop(self) -> None:
        last_full_beat = last_tick = time.monotonic()
        while not self._stopped.wait(TICK_S):
            for chore in self.chores:
                with self._guard:
                    chore()
            with self._guard:
                interval_s, last_tick = time.monotonic() - last_tick, time.monotonic()
                self._samples.costs.note_background(self.thread_clocks.total_s(), interval_s)
                # Steps may have slowed so much that the next planned sample is hours away.
                self._stepper.schedule.wake()
                if time.monotonic() - last_full_beat >= HEARTBEAT_S - TICK_S / 2:
                    last_full_beat = time.monotonic()
                    self.beat()
                    self._journal.sync()
                elif self._stepper.iterations != self._iterations:
                    self.beat(with_timers=False)
        self._journal.sync()
