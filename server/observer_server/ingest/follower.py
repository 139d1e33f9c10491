"""Reads the journals of local runs that have no URL. It deletes nothing, so they can later be synced elsewhere."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from observer.commands import Command
from observer.journal.clocks import ClockEstimator
from observer.journal.courier import Courier
from observer.journal.liveness import writer_is_dead, writer_is_here
from observer.journal.records import Header
from observer.journal.segments import COMMANDS_FILE, list_segments, read_header, segment_path
from observer_server.errors import BacklogError, BusyError, DatabaseUnavailableError, InvalidError, ServiceError
from observer_server.ingest.ingestor import Ingestor
from observer_server.store.database import Database
from observer_server.store.journals import ended_journal_ids, find_journal
from observer_server.store.runs import LOST_AFTER_S

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 5.0
# A directory's modification time is coarse, and cached on network file systems, so it is only trusted for so long.
_TRUST_LISTING_S = 2.0
_RECENTLY_CHANGED_S = 0.05
_RETRY_INTERVAL_S = 0.02
# Each journal costs a commit. With more than this many, a query reads live writers' in parallel, to share commits.
_MAX_SERIAL_JOURNALS = 16
_LIVE_LAG_BYTES = 64 << 10


class _Followed:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.lock = threading.Lock()
        self.header: Header | None = None
        self.courier: Courier | None = None
        self.commands: list[Command] = []
        self.stuck_since: float | None = None
        self.active_at = time.monotonic()
        self.next_look = 0.0
        self.measured_end = 0
        self.error: Exception | None = None
        """Why the latest attempt to ingest a piece failed, if it did."""

    @property
    def offset(self) -> int:
        return 0 if self.courier is None else self.courier.offset

    @property
    def backlog_bytes(self) -> int:
        return max(0, self.measured_end - self.offset)

    def measure_end(self) -> None:
        if bases := list_segments(self.directory):
            self.measured_end = bases[-1] + os.stat(segment_path(self.directory, bases[-1])).st_size

    def has_only_live_lag(self) -> bool:
        return self.backlog_bytes < _LIVE_LAG_BYTES and self.header is not None and not writer_is_dead(self.header)

    def describe_error(self, error: Exception) -> str:
        return f"cannot ingest the journal {self.directory}: {error}"


class Follower:
    def __init__(self, roots: Sequence[str], database: Database, ingestor: Ingestor) -> None:
        self._database, self._ingestor = database, ingestor
        self._listed: dict[str, tuple[int, float]] = dict.fromkeys(roots, (0, 0.0))
        self._followed: dict[str, _Followed] = {}
        self._done: set[str] | None = None
        self._lock = threading.Lock()
        """Guards the three above. A journal is read under its own lock, so that it delays no other run's queries."""
        self._quiet_until = 0.0

    def poll(self) -> bool:
        """Take one piece from each journal that has more. True if there was any."""
        progressed = False
        for name, followed in self._list_journals():
            with followed.lock:
                if self._followed.get(name) is followed and followed.next_look <= time.monotonic():
                    progressed |= self._advance(name, followed)
        return progressed

    def catch_up(self, run_id: str | None, timeout_s: float) -> list[str]:
        """Ingest what the journals of `run_id`, or of all runs, hold now. Returns why any could not be ingested.

        Raises `BacklogError` if that takes over `timeout_s`, and another `ServiceError` if it cannot be done.
        """
        pending, errors = self._find_pending(run_id, time.monotonic() + timeout_s)
        # Fixed here, because a live writer always has a little more.
        ends = [followed.measured_end for _, followed in pending]
        deadline = time.monotonic() + timeout_s
        is_many = len(pending) > _MAX_SERIAL_JOURNALS
        if is_many:
            self._drain_live_writers(pending, ends, deadline)
        for index, ((name, followed), end) in enumerate(zip(pending, ends, strict=True)):
            is_overdue = is_many and followed.offset < end and time.monotonic() > deadline
            if is_overdue or not self._drain(name, followed, end, deadline):
                left_bytes = sum(journal.backlog_bytes for _, journal in pending[index:])
                raise BacklogError(f"local journals are being ingested: {left_bytes:,} bytes left")
            if (error := followed.error) is not None and followed.offset < end:
                errors.append(followed.describe_error(error))
                # One unreadable journal must not make it impossible to list, and so to delete, runs.
                if run_id is not None:
                    raise ServiceError(errors[-1])
        return errors

    def _drain_live_writers(self, pending: list[tuple[str, _Followed]], ends: list[int], deadline: float) -> None:
        """Take at least one piece from each, even after `deadline`: a retry would find them all behind again."""
        with ThreadPoolExecutor(_MAX_SERIAL_JOURNALS, "observer-catch-up") as threads:
            futures = [
                threads.submit(self._drain, name, followed, end, deadline)
                for (name, followed), end in zip(pending, ends, strict=True)
                if followed.has_only_live_lag()
            ]
        for future in futures:
            future.result()

    def get_backlog_bytes(self) -> int:
        """The bytes that `catch_up` has found and that are not stored yet."""
        with self._lock:
            return sum(followed.backlog_bytes for followed in self._followed.values())

    def _find_pending(self, run_id: str | None, deadline: float) -> tuple[list[tuple[str, _Followed]], list[str]]:
        """The local journals of `run_id`, or of all runs, that have bytes which are not stored, and any errors."""
        journals, pending, errors = self._list_journals(), [], []
        for index, (name, followed) in enumerate(journals):
            try:
                if followed.header is None:
                    followed.header = read_header(followed.directory)
                    if followed.header is not None and time.monotonic() > deadline:
                        raise BacklogError(f"local journals are being scanned: {len(journals) - index:,} left")
                header = followed.header
                if header is not None and header.destination is None and run_id in (None, header.run):
                    followed.measure_end()
                    if followed.backlog_bytes:
                        pending.append((name, followed))
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                errors.append(followed.describe_error(error))
        return pending, errors

    def _drain(self, name: str, followed: _Followed, end: int, deadline: float) -> bool:
        """Ingest up to offset `end`, or as far as the journal can be read. False if `deadline` passed first."""
        while True:
            with followed.lock:
                is_done = self._followed.get(name) is not followed or followed.offset >= end
                progressed = not is_done and self._advance(name, followed)
                error = None if is_done else followed.error
            if isinstance(error, DatabaseUnavailableError):
                raise error
            if isinstance(error, BusyError):
                # The sealer has to make room first.
                time.sleep(_RETRY_INTERVAL_S)
            elif not progressed or followed.offset >= end:
                return True
            if time.monotonic() > deadline:
                return False

    def _list_journals(self) -> list[tuple[str, _Followed]]:
        if self._done is None:
            with self._database.read() as db:
                ended = ended_journal_ids(db)
            with self._lock:
                self._done = ended | (self._done or set())
        with self._lock:
            self._discover(self._done)
            return list(self._followed.items())

    def _discover(self, done: set[str]) -> None:
        for root, (modified_ns, listed_at) in self._listed.items():
            with contextlib.suppress(OSError):
                now, latest_ns = time.time(), os.stat(root).st_mtime_ns
                settled = listed_at - latest_ns / 1e9 > _RECENTLY_CHANGED_S
                if latest_ns == modified_ns and settled and now - listed_at < _TRUST_LISTING_S:
                    continue
                for name in sorted(set(os.listdir(root)) - done - self._followed.keys()):
                    self._followed[name] = _Followed(os.path.join(root, name))
                self._listed[root] = (latest_ns, now)

    def _advance(self, name: str, followed: _Followed) -> bool:
        progressed, followed.error = False, None
        try:
            progressed = self._send_piece(name, followed)
        except BusyError as error:
            followed.error = error
            # Waiting for a seal is routine. A database that takes nothing, as on a full disk, must be heard of.
            if isinstance(error, DatabaseUnavailableError) and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + LOST_AFTER_S
                log.warning("local journals are waiting: %s", error)
            return False
        except (InvalidError, ValueError) as error:
            log.warning("not following %s: %s", followed.directory, error)
            self._finish(name)
        except Exception as error:
            # One journal's trouble must not hold up the others.
            if followed.next_look <= time.monotonic():
                log.warning("cannot ingest %s: %s", followed.directory, error, exc_info=not isinstance(error, OSError))
                followed.next_look = time.monotonic() + LOST_AFTER_S
            followed.error = error
            return False
        now = time.monotonic()
        if progressed:
            followed.active_at = now
        followed.next_look = now + min(_LONGEST_PAUSE_S, (now - followed.active_at) / 10)
        return progressed

    def _send_piece(self, name: str, followed: _Followed) -> bool:
        header = followed.header = followed.header or read_header(followed.directory)
        if header is None:
            if not os.path.isdir(followed.directory):
                self._forget(name)
            return False
        if header.destination is not None:
            self._finish(name)
            return False
        courier = followed.courier = followed.courier or self._courier(followed.directory, header)
        # Checked before reading: only then is what is read the last of it.
        dead = writer_is_dead(header)
        # Over a network file system, bytes can show up late or out of order, so a hole is given time to fill.
        waited = followed.stuck_since is not None and time.monotonic() - followed.stuck_since > LOST_AFTER_S
        receipt = courier.advance(settled=dead, in_order=waited or writer_is_here(header))
        followed.stuck_since = (followed.stuck_since or time.monotonic()) if courier.stuck else None
        if receipt is None:
            if dead:
                self._finish(name)
            elif not os.path.isdir(followed.directory):
                # Not done with: a live writer puts its directory back.
                self._forget(name)
            return False
        if receipt.ended or receipt.deleted:
            self._finish(name)
        elif receipt.commands:
            followed.commands += receipt.commands
            self._leave_commands(followed)
        return True

    def _courier(self, directory: str, header: Header) -> Courier:
        clock = ClockEstimator(directory, header, time.time)
        courier = Courier(directory, header.run, header.journal, self._ingestor.ingest, clock)
        with self._database.read() as db:
            found = find_journal(db, header.run, header.journal)
        courier.offset = 0 if found is None else found[0].committed
        return courier

    def _leave_commands(self, followed: _Followed) -> None:
        path = os.path.join(followed.directory, COMMANDS_FILE)
        try:
            # Made afresh, since the directory may be someone else's and the name a link to a file of ours.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{path}.new")
            with open(f"{path}.new", "xb") as file:
                file.write(msgspec.json.encode(followed.commands))
            os.replace(f"{path}.new", path)
        except OSError as error:
            log.warning("cannot pass commands to the run in %s: %s", followed.directory, error)

    def _forget(self, name: str) -> None:
        with self._lock:
            self._followed.pop(name, None)

    def _finish(self, name: str) -> None:
        with self._lock:
            self._followed.pop(name, None)
            if self._done is not None:
                self._done.add(name)
