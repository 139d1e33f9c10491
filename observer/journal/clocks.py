"""The clock that timestamps a journal's records, and its offset from the clock of the server that stores them."""

import functools
import os
import sys
import time
from collections.abc import Callable

from observer.home import host_name
from observer.journal.liveness import writer_is_dead, writer_is_here
from observer.journal.records import ClockReference, Header

read_uptime: Callable[[], float] = time.monotonic
"""Seconds that are never stepped. They include a suspend, which Linux leaves out of `time.monotonic`."""
if sys.platform == "linux":
    read_uptime = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)

OFFSET_TOLERANCE_S = 0.1
# Some file systems round modification times to this.
_FILE_TIME_RESOLUTION_S = 2.0


class JournalClock:
    """Unix time as the host had it when the run opened. Setting the host's clock afterwards does not move it."""

    def __init__(self, boot_time: float | None = None) -> None:
        self.boot_time = time.time() - read_uptime() if boot_time is None else boot_time

    def read_time(self) -> float:
        return read_uptime() + self.boot_time

    def create_reference(self, journals_root: str) -> ClockReference:
        """Relate this clock to the two that a reader may share with the writer: uptime and the file system's."""
        try:
            offset_s = _measure_file_system_offset(journals_root, self.read_time)
            return ClockReference(self.boot_time, offset_s, _get_inode(journals_root))
        except OSError:
            return ClockReference(self.boot_time)


class ClockEstimator:
    """Estimates, in any process that reads a journal, what the writer's clock reads and how far the server's is ahead.

    `read_server_time` is for a reader inside the server. Others call `record_round_trip`.
    """

    def __init__(self, directory: str, header: Header, read_server_time: Callable[[], float] | None = None) -> None:
        self._read_server_time = read_server_time
        self._offset_s: float | None = None
        self._has_round_trip = False
        self.is_exact = header.clock is not None and _shares_uptime(header)
        self.is_known = self.is_exact
        """False for a journal that was copied here or written by release 0.1.0. This host's clock then stands in."""
        self._clock: JournalClock | None = None
        self._writer_ahead_s = 0.0
        if header.clock is not None and self.is_exact:
            self._clock = JournalClock(header.clock.boot_time)
        elif header.clock is not None and (ahead_s := _compare_file_times(directory, header.clock)) is not None:
            self.is_known, self._writer_ahead_s = True, ahead_s

    @property
    def needs_round_trip(self) -> bool:
        return self.is_known and self._read_server_time is None and not self._has_round_trip

    def read_time(self) -> float:
        return self._clock.read_time() if self._clock else max(0.0, time.time() + self._writer_ahead_s)

    def get_offset(self) -> float | None:
        """The server's clock minus the writer's, or None if it is unknown."""
        if self._read_server_time is not None:
            self.record_round_trip(self.read_time(), self._read_server_time())
        return self._offset_s

    def record_round_trip(self, sent_time: float, server_time: float | None) -> None:
        """The server read `server_time` between `sent_time` and now, so a slow request only widens the bounds."""
        self._has_round_trip = True
        if server_time is None or not self.is_known:
            return
        lower_s, upper_s, offset_s = server_time - self.read_time(), server_time - sent_time, self._offset_s or 0.0
        is_consistent = lower_s - OFFSET_TOLERANCE_S <= offset_s <= upper_s + OFFSET_TOLERANCE_S
        self._offset_s = offset_s if is_consistent else lower_s


def measure_file_age(directory: str, modified: float) -> float:
    """Seconds since `modified`, a modification time in `directory`, by the file system's own clock."""
    return time.time() + _measure_own_offset(directory) - modified


def _measure_own_offset(directory: str) -> float:
    try:
        return _measure_file_system_offset(directory, time.time)
    except OSError:
        return 0.0


def _shares_uptime(header: Header) -> bool:
    """False once the writer has exited: a virtual machine may have been paused since, which uptime leaves out."""
    is_this_process = not header.pid_space and (header.host, header.pid) == (host_name(), os.getpid())
    return is_this_process or (writer_is_here(header) and not writer_is_dead(header))


def _compare_file_times(directory: str, reference: ClockReference) -> float | None:
    """How far the writer's clock is ahead of this host's, or None if the journal is not where it was written."""
    try:
        if _get_inode(os.path.dirname(directory)) != reference.directory_inode:
            return None
    except OSError:
        return None
    ahead_s = _measure_own_offset(directory) - reference.file_system_offset
    return ahead_s if abs(ahead_s) > _FILE_TIME_RESOLUTION_S else 0.0


def _measure_file_system_offset(directory: str, read_time: Callable[[], float]) -> float:
    """The file system's clock minus `read_time`. On NFS the file server sets the time, for every host."""
    before = read_time()
    os.utime(directory)
    modified = os.stat(directory).st_mtime
    # The nearest value within the call's duration, so that a slow call does not look like an offset.
    return modified - min(max(modified, before), read_time())


def _get_inode(path: str) -> int:
    return os.stat(path).st_ino % 2**63
