"""The working parts of one open run, and the order in which they start and end."""

import contextlib
import os
import shlex
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from observer import home, lifecycle
from observer.attempts import Attempt
from observer.best import BestState, Objective
from observer.config import RunConfig
from observer.control import Control
from observer.deferred import Deferred
from observer.delivery import Delivery
from observer.guard import Guard
from observer.journal.records import Config, End, EndStatus, Header, Predecessor
from observer.journal.writer import JournalWriter
from observer.metrics import MetricRecorder
from observer.pulse import Pulse
from observer.samples import SampleRecorder
from observer.sampling import Sampling
from observer.stepping import Instrument, Stepper
from observer.summary import format_duration, summary_lines, terminal_text
from observer.system import SystemMonitor
from observer.timers import TimerSet, timer_tree

if TYPE_CHECKING:
    from observer.reporters import Reporter
    from observer.transport import Transport

_LONGEST_WAIT_S = 1e6


class Session:
    """`Run` checks arguments and names things for users; this does the work. No `directory`, no recording."""

    def __init__(self, header: Header, directory: str | None, sampling: Sampling | None, *, quiet: bool) -> None:
        self.header = header
        self.guard = guard = Guard()
        self.journal = JournalWriter(directory, header, guard)
        self.attempt = Attempt(header, None if directory is None else self._data_dir())
        self.deferred = Deferred(guard, self.journal.lock)
        self.samples = SampleRecorder(self.journal, self.deferred)
        self.stepper = Stepper(header.run, sampling, self.samples, guard)
        objective = header.objective or Objective()
        self.metrics = MetricRecorder(self.journal, self.stepper, self.deferred, objective, guard)
        self.timers = TimerSet(self.deferred, guard)
        self.config = RunConfig(self._record_config)
        self.control = Control(self.stepper, guard, self._new_capture)
        self.pulse = Pulse(self.journal, self.stepper, self.samples, self.timers, self.metrics, guard)
        self.system = SystemMonitor(self.journal, lambda: self.metrics.step_for(None) or 0, guard)
        self.windows: dict[str, Any] = {}
        """By sample kind, what gathers several calls into one record. Each has `flush()`."""
        self.resumed = False
        self.outcome_at_exit: lifecycle.Outcome = None, None
        """What the run ends with if it is never closed, and no exception ends it."""
        self.recording = directory is not None
        self.is_replaced = False
        """Another session of this process goes on with the run, and gives the closing summary and warnings."""
        self._quiet = quiet
        self._id_reused = False
        self._started = time.monotonic()
        self._delivery: Delivery | None = None
        hooks = lifecycle.Hooks(self._end_unclosed, self.close, self._abandon, self._get_progress)
        self.lifetime = lifecycle.RunLifetime(hooks, guard)
        self._status: EndStatus | None = None
        self._delivered: bool | None = None
        self._closing = threading.RLock()
        if not self.recording:
            self.stepper.disable()

    def start(self, transport: "Transport | None", reporters: "Sequence[Reporter]") -> None:
        if not self.recording:
            return
        self.pulse.beat()
        self._claim_id()
        earlier_threads = set(threading.enumerate())
        self._delivery = Delivery(self.journal, transport, reporters, self.guard, self.control.receive)
        if self.header.pruning is not None:
            from observer.rungs import RungMessenger

            self.metrics.on_objective = RungMessenger(self, self._delivery, self._data_dir()).note_objective
        self.system.start()
        new_threads = set(threading.enumerate()) - earlier_threads
        self.pulse.thread_clocks.add(thread for thread in new_threads if thread.name.startswith("observer-"))
        self.pulse.chores += [self.deferred.poll, self._delivery.poll_local_commands, self._close_if_unreferenced]
        self.pulse.start()

    def resume(self, step: int, best: BestState | None, writer: Predecessor | None = None) -> None:
        """`writer` is the journal of this run that saved the checkpoint."""
        self.stepper.end_open_step()
        # What is still on a device was recorded before the resume, and must lie before it in the journal.
        self.deferred.wait_while(lambda: True)
        self.close_windows()
        predecessor = self.attempt.follow_checkpoint(writer, self.journal.clock)
        with self.journal.lock:
            self.resumed = True
            self.samples.record_slowest()
            self.stepper.resume(step)
            self.metrics.resume(step, best)
            self.journal.resume(step, self.journal.clock.read_time(), best, predecessor)
        if self.pulse.role == "evaluation":
            self.pulse.declare_role(None)

    def flush(self, timeout_s: float) -> bool:
        if self._delivery is None or self._delivered is not None:
            return self._delivered is not False
        deadline = time.monotonic() + min(timeout_s, _LONGEST_WAIT_S)
        with self.guard:
            drained = self._catch_up(deadline)
            return self._delivery.wait(deadline) and drained
        return False

    def end(self, deadline: float, status: EndStatus | None, error: str | None = None) -> None:
        """Write the last records. Only the first call counts."""
        if self._status is not None:
            return
        self._status = status or ("pruned" if self.control.pruned else "finished")
        self.stepper.disable()
        with self.guard:
            if not self.deferred.drain(deadline):
                message = "the device did not finish in time; its last values are not recorded"
                self.guard.drop("device_timeout", message, count=len(self.deferred.queue))
            self._catch_up(deadline)
        with self.journal.lock:
            self.journal.append(End(self.journal.clock.read_time(), self._status, error))
            self.journal.close()
        self.pulse.stop()
        self.system.stop()
        if self.recording:
            self.recording = False
            self.metrics.closed_because = f"run {self.header.run} is closed"

    def close(self, timeout_s: float, status: EndStatus | None = None, error: str | None = None) -> bool:
        deadline = time.monotonic() + min(timeout_s, _LONGEST_WAIT_S)
        if not self._closing.acquire(timeout=min(timeout_s, _LONGEST_WAIT_S)):
            return False
        try:
            if self._delivered is None:
                self._delivered = False
                with self.guard:
                    self.end(deadline, status, error)
                    self._delivered = self._delivery is None or self._delivery.finish(deadline)
                self.lifetime.stop()
                if self._delivery is not None:
                    with self.guard:
                        self._say_goodbye()
            return self._delivered
        finally:
            self._closing.release()

    def _end_unclosed(self, outcome: lifecycle.Outcome) -> None:
        deadline = time.monotonic() + lifecycle.EXIT_TIMEOUT_S / 2
        # Without the lock, another thread's `close` could deliver the journal before its last record is written.
        if self._closing.acquire(timeout=lifecycle.EXIT_TIMEOUT_S / 2):
            try:
                self.end(deadline, *(outcome if outcome[0] else self.outcome_at_exit))
            finally:
                self._closing.release()

    def _close_if_unreferenced(self) -> None:
        # The contexts of a step and a timer do not refer to their `Run`.
        if self.stepper.current is None and not self.timers.open_names():
            self.lifetime.close_if_unreferenced()

    def _get_progress(self) -> tuple[int, int]:
        return self.stepper.iterations, self.metrics.next_step

    def _catch_up(self, deadline: float) -> bool:
        drained = self.deferred.drain(deadline)
        self.close_windows()
        self._warn_if_not_resumed()
        try:
            self.config.record_nested_changes()
        except (TypeError, ValueError) as error:
            self.guard.drop("bad_config", f"a change inside the config is not recorded: {error}")
        self.pulse.beat()
        return drained

    def close_windows(self) -> None:
        for windows in list(self.windows.values()):
            with self.guard:
                windows.flush()

    def _claim_id(self) -> None:
        if (earlier := self.attempt.claim_id()) is None:
            return
        if other_project := self.attempt.find_other_project(earlier):
            command = shlex.join(["observer", "sync", "--id", "NEW_ID", str(self.journal.directory)])
            message = (
                f"run {self.header.run!r} belongs to project {other_project!r}, so unless it was deleted it takes no "
                f"records of project {self.header.project!r}: use another id. To store this job, run: {command}"
            )
            self.guard.warn_once("project", message)
        elif not self.resumed:
            self._id_reused = True
            self.stepper.schedule.call_at(None, lambda: self._warn_if_not_resumed(stepping=True))
            self.pulse.chores.append(self._warn_if_not_resumed)

    def _warn_if_not_resumed(self, *, stepping: bool = False) -> None:
        role = self.pulse.role
        if not self.resumed and (stepping or role == "new_training" or (role is None and self.metrics.names)):
            self.warn_if_id_reused()

    def warn_if_id_reused(self) -> None:
        if self._id_reused:
            message = (
                f"run {self.header.run} was used before and has not been resumed: it starts at step 0. Training it "
                "again supersedes the earlier attempt, and other values are added to it. To go on from a checkpoint, "
                "use Run(state=...) or run.resume(step)"
            )
            self.guard.warn_once("reused_id", message)

    def _data_dir(self) -> str:
        return os.path.dirname(os.path.dirname(self.journal.directory or ""))

    def _new_capture(self) -> Instrument:
        from observer.pytorch.capture import KernelCapture

        return KernelCapture(self)

    def _record_config(self, values: dict[str, Any], removed: list[str]) -> None:
        self.journal.set_config(Config(self.journal.clock.read_time(), values, removed))

    def _abandon(self) -> None:
        self.guard.reset_lock()
        self.journal.abandon()
        self.deferred.abandon()
        self.stepper.disable()
        self._closing = threading.RLock()
        self.recording, self._delivery, self._status, self._delivered = False, None, "finished", True
        self._id_reused = False
        self.metrics.closed_because = f"run {self.header.run} belongs to the parent process"

    def _say_goodbye(self) -> None:
        header = self.header
        if header.rank != 0 or self.is_replaced:
            return
        if header.objective and header.objective.metric not in self.metrics.names and not self.metrics.tracker.best:
            logged = ", ".join(map(repr, list(self.metrics.names)[:10])) or "nothing"
            self.guard.warn_once(
                "objective", f"the objective {header.objective.metric!r} was never logged; got {logged}"
            )
        if self._quiet:
            return
        steps, elapsed = self.metrics.next_step, format_duration(time.monotonic() - self._started)
        headline = f"run {header.run} ({header.project}) {self._status}: {steps:,} steps, {elapsed}"
        tree = timer_tree(self.timers.totals())
        lines = summary_lines(
            headline, self.samples, self.metrics.tracker, tree, self.guard.dropped, self._where_next()
        )
        # stderr may be closed or gone by the time that the process exits.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write("".join(f"{terminal_text(line)}\n" for line in lines))

    def _where_next(self) -> str:
        if self.header.destination:
            return f"{self.header.destination}/runs/{self.header.run}"
        data_dir = self._data_dir()
        option = "" if data_dir == home.data_dir() else f" --dir {shlex.quote(data_dir)}"
        return f"observer show {self.header.run}{option}, or for charts: observer serve{option}"
