"""The thread that sends a live run's journal to its server."""

import math
import os
import threading
import time
from collections.abc import Callable

from observer.commands import Command
from observer.guard import Guard
from observer.journal.courier import Receipt
from observer.journal.outage import BacklogUploader, OutageKind, OutageLog
from observer.journal.segments import delete_segments_before
from observer.journal.sender import FIRST_RETRY_S, PROJECT_CONFLICT, TOKEN_REFUSED, Sender
from observer.journal.wakeup import Wakeup
from observer.journal.writer import JournalWriter
from observer.lifecycle import EXIT_TIMEOUT_S
from observer.pulse import HEARTBEAT_S
from observer.transport import ObserverError, Transport

_INTERVAL_S = 1.0
# A restart or a busy moment of the server is not worth a line in the job's log.
_WARN_AFTER_S = 10.0
_OUTAGE_AFTER_S = 2.0
# An outage that was last seen longer before a run's start says nothing about the server now.
_OUTAGE_EXPIRY_S = 60.0
_PROMPT_RESPONSE_S = 0.25


class Shipper:
    """Sends bytes as they lie in the file, so the training thread never waits for it and memory stays flat."""

    def __init__(
        self,
        journal: JournalWriter,
        transport: Transport,
        guard: Guard,
        on_command: Callable[[Command], None],
        still_needed_from: Callable[[], float],
    ) -> None:
        self.trouble: str | None = None
        """Why the latest attempt failed, if it did."""
        self.has_project_conflict = False
        self._journal, self._transport, self._guard = journal, transport, guard
        self._on_command, self._still_needed_from = on_command, still_needed_from
        self._sender = Sender(
            journal.directory or "",
            journal.header,
            transport,
            lambda message: guard.drop("refused_record", message),
            journal.recent_end_offset,
        )
        self._outages = OutageLog(os.path.dirname(journal.directory or ""), transport.url)
        self._backlog = BacklogUploader(self._outages, transport, guard)
        self._wake = Wakeup()
        self._progress = threading.Condition()
        self._stopped = False
        self._run_deleted = False
        self._waiters = 0
        self._refusal_count = 0
        self._failure_count = 0
        self._failed_slowly = False
        self._receipt_time: float | None = None
        self._unanswered_since = math.inf
        """When the first request since the latest receipt began."""
        self._retry_at = 0.0
        self._not_before = 0.0
        self._interval_s = _INTERVAL_S
        journal.on_backlog = self._wake.set
        threading.Thread(target=self._loop, name="observer-shipper", daemon=True).start()

    @property
    def offset(self) -> int:
        return self._sender.courier.offset

    def wait_until(self, offset: int, deadline: float, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Wait until the server has committed `offset` or refuses the run, or the monotonic `deadline` passes."""
        with self._progress:
            self._waiters += 1
            self._retry_at, refusals = 0.0, self._refusal_count
            self._wake.set()
            try:
                self._progress.wait_for(
                    lambda: self.offset >= offset or self._refusal_count > refusals or give_up(),
                    deadline - time.monotonic(),
                )
            finally:
                self._waiters -= 1
        return self.offset >= offset

    def drain(self, offset: int, deadline: float) -> bool:
        """Like `wait_until`, for a closed journal. What is not delivered is left to later runs.

        An outage costs the default timeout once, and not once for each trial of a sweep. A longer timeout is obeyed.
        """
        since = self._receipt_time or self._journal.header.started - _OUTAGE_EXPIRY_S
        outage = self._outages.find_outage(since) if deadline - time.monotonic() <= EXIT_TIMEOUT_S else None
        if outage is None or self._probe_server(outage, offset, deadline):
            self.wait_until(offset, deadline)
        if self.offset >= offset:
            self._backlog.start()
            self._backlog.wait_until_idle(deadline)
            return True
        if self.has_project_conflict:
            return False
        self._outages.add_journal(self._sender.courier.directory)
        if time.monotonic() - self._unanswered_since >= _OUTAGE_AFTER_S or (outage and self.trouble):
            self._outages.record_outage("error" if self.trouble and not self._failed_slowly else "timeout")
        return False

    def _probe_server(self, outage: OutageKind, offset: int, deadline: float) -> bool:
        """Return whether the server has recovered, after waiting for at most one request."""
        now, receipt_time, failure_count = time.monotonic(), self._receipt_time, self._failure_count
        if now < self._not_before:
            return False
        if outage == "timeout":
            deadline = min(deadline, min(now, self._unanswered_since) + _PROMPT_RESPONSE_S)
        self.wait_until(
            offset, deadline, lambda: self._receipt_time != receipt_time or self._failure_count > failure_count
        )
        return self._receipt_time != receipt_time

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _loop(self) -> None:
        while not self._stopped:
            if time.monotonic() >= max(self._retry_at, self._not_before):
                with self._guard:
                    self._ship()
            pause_s = max(self._retry_at, self._not_before) - time.monotonic()
            self._wake.wait(pause_s if pause_s > 0 else FIRST_RETRY_S if self.trouble else self._interval_s)
        self._transport.close()

    def _ship(self) -> None:
        courier, end = self._sender.courier, self._journal.recent_end_offset()
        request_started = time.monotonic()
        try:
            more = True
            while more and not self._stopped and courier.offset < end:
                if self._run_deleted:
                    courier.offset = end
                else:
                    request_started = time.monotonic()
                    self._unanswered_since = min(self._unanswered_since, request_started)
                    receipt = courier.advance(settled=True, end=end)
                    more = receipt is not None
                    # With the files gone, `observer sync` may have delivered them.
                    self._accept(receipt or courier.ask())
                with self._progress:
                    self._progress.notify_all()
                self._free_space()
            # On a full disk nothing new is sent, and this is what makes room.
            if self._journal.failing:
                self._free_space()
        except (ObserverError, OSError) as error:
            self._failed_slowly = time.monotonic() - request_started > _PROMPT_RESPONSE_S
            self._back_off(error)

    def _free_space(self) -> None:
        delete_segments_before(self._sender.courier.directory, int(min(self.offset, self._still_needed_from())))

    def _accept(self, receipt: Receipt) -> None:
        if self._receipt_time is None or self.trouble is not None:
            self._outages.clear_outage()
            self._backlog.start()
        self.trouble, self._receipt_time, self._unanswered_since = None, time.time(), math.inf
        self.has_project_conflict = False
        self._interval_s = min(HEARTBEAT_S, max(_INTERVAL_S, receipt.pause_s))
        for command in receipt.commands:
            self._on_command(command)
        if receipt.deleted:
            self._run_deleted = True
            self._guard.warn_once("deleted", f"run {self._journal.header.run} was deleted; nothing more is sent")

    def _back_off(self, error: ObserverError | OSError) -> None:
        now = time.monotonic()
        status, asked_s = (error.status, error.retry_after_s) if isinstance(error, ObserverError) else (None, None)
        self.trouble, waiting = str(error), f"records wait in {self._journal.directory}"
        self.has_project_conflict = status == PROJECT_CONFLICT
        if self.has_project_conflict:
            self._guard.warn_once("project", f"{error}; {waiting}")
        elif status in TOKEN_REFUSED:
            self._guard.warn_once("token", f"{error}. Check `token` or OBSERVER_TOKEN; {waiting}")
            self.trouble = f"{self._transport.url} needs the right OBSERVER_TOKEN"
        elif now - self._unanswered_since >= _WARN_AFTER_S:
            self._guard.warn_once("delivery", f"{error}; training goes on, and {waiting}", subject=str(status))
        with self._progress:
            # Someone in flush or close has little time, so retry briskly for them, but never sooner than asked.
            self._retry_at = now + self._sender.pause_s(error, hurried=self._waiters > 0)
            self._not_before = now + max(asked_s or 0, FIRST_RETRY_S / 2)
            self._failure_count += 1
            self._refusal_count += status in TOKEN_REFUSED or self.has_project_conflict
            self._progress.notify_all()
