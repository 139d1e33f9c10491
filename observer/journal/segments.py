"""A journal on disk: a directory of segment files, each named by the journal offset of its first byte."""

import contextlib
import errno
import itertools
import os
import re
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from observer.journal.clocks import measure_file_age
from observer.journal.framing import Scan
from observer.journal.records import HEADER_KIND, MAX_TIME, VALUES_KIND, VALUES_PREFIX, End, Header, Keys, decode
from observer.limits import MAX_REQUEST_BYTES

COMMANDS_FILE = "commands.json"
"""Where the local follower leaves commands for a run that has no URL."""

_SEGMENT_NAME = re.compile(r"([0-7][0-9a-f]{15})\.seg")
_HEADER_SEARCH_BYTES = 1 << 18
_END_SEARCH_BYTES = 1 << 14
# A live writer adds a heartbeat every few seconds.
_QUIET_AFTER_S = 60.0


def journals_root(data_dir: str) -> str:
    return os.path.join(data_dir, "journals")


def new_journal_id() -> str:
    """Ids sort by start time, so readers deliver the first journal of a run first."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{microseconds:06d}-{os.urandom(8).hex()}"


def segment_path(directory: str, base: int) -> str:
    return os.path.join(directory, f"{base:016x}.seg")


def refused_path(directory: str, offset: int) -> str:
    """Where a record is kept that no request can carry to the server."""
    return os.path.join(directory, f"{offset:016x}.refused")


def list_segments(directory: str) -> list[int]:
    try:
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(int(match[1], 16) for name in names if (match := _SEGMENT_NAME.fullmatch(name)))


def read_segment(directory: str, base: int, offset: int, max_bytes: int) -> bytes:
    with open(segment_path(directory, base), "rb", opener=_open_without_waiting) as file:
        # read(n) allocates n bytes up front, and most polls find few or none.
        available = os.fstat(file.fileno()).st_size - (offset - base)
        file.seek(offset - base)
        return file.read(max(0, min(max_bytes, available)))


def _open_without_waiting(path: str, flags: int) -> int:
    """A pipe with a segment's name would otherwise hold the reader for ever."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def segment_header(directory: str, base: int) -> Header | None:
    """Raises `ValueError` if it is intact and yet not one that this format allows."""
    with contextlib.suppress(FileNotFoundError):
        for kind, payload in Scan(read_segment(directory, base, base, _HEADER_SEARCH_BYTES), complete=True):
            if kind == HEADER_KIND and isinstance(header := decode(kind, payload), Header):
                return header
    return None


def read_header(directory: str) -> Header | None:
    """The first intact header in the journal, if there is one yet."""
    for bases in _listings(directory):
        if header := next(filter(None, (segment_header(directory, base) for base in bases)), None):
            return header
    return None


def _listings(directory: str) -> Iterator[list[int]]:
    """The segments, again for as long as they change: a live shipper may delete all that were just listed."""
    bases, earlier = list_segments(directory), None
    while bases != earlier:
        yield bases
        bases, earlier = list_segments(directory), bases


class Extent(NamedTuple):
    """What a journal's files hold right now."""

    start: int
    end: int
    modified: float
    closed: bool
    """The last record ends the run."""


def read_extent(directory: str) -> Extent:
    """Raises `FileNotFoundError` if there is no segment."""
    for bases in _listings(directory):
        with contextlib.suppress(FileNotFoundError):
            return _extent(directory, bases or [0])
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), directory)


def _extent(directory: str, bases: list[int]) -> Extent:
    last, status = bases[-1], os.stat(segment_path(directory, bases[-1]))
    end, closed = last + status.st_size, False
    tail = list(Scan(read_segment(directory, last, max(last, end - _END_SEARCH_BYTES), end - last), complete=True))
    if tail and tail[-1][0] != VALUES_KIND:
        with contextlib.suppress(ValueError):
            closed = isinstance(decode(*tail[-1]), End)
    return Extent(bases[0], end, status.st_mtime, closed)


def is_quiet(directory: str, extent: Extent) -> bool:
    return measure_file_age(directory, extent.modified) > _QUIET_AFTER_S


def find_latest_time(data: bytes) -> float | None:
    """The latest time among the last intact records in `data`."""
    for tail in (data[-_END_SEARCH_BYTES:], data):
        if times := [time for record in Scan(tail, complete=True) if (time := _get_record_time(*record)) is not None]:
            return max(times)
    return None


def _get_record_time(kind: int, payload: bytes) -> float | None:
    with contextlib.suppress(ValueError, struct.error):
        if kind == VALUES_KIND:
            time: float = VALUES_PREFIX.unpack_from(payload)[2]
            return time if 0 <= time <= MAX_TIME else None
        if not isinstance(record := decode(kind, payload), Keys):
            return record.started if isinstance(record, Header) else record.time
    return None


def read_latest_time(directory: str) -> float | None:
    """The time of the journal's last records, or None if it is gone or cannot be read."""
    with contextlib.suppress(OSError):
        for base in reversed(list_segments(directory)):
            if (time := find_latest_time(read_segment(directory, base, base, MAX_REQUEST_BYTES))) is not None:
                return time
    return None


def delete_segments_before(directory: str, offset: int) -> None:
    """Delete the segments that end at or before `offset`. The newest one stays, as it may still grow."""
    bases = list_segments(directory)
    for base, following in itertools.pairwise(bases):
        if following <= offset:
            with contextlib.suppress(OSError):
                os.unlink(segment_path(directory, base))


def delete_journal(directory: str) -> None:
    """Remove a journal's own files, and its directory if nothing else is in it."""
    paths = [segment_path(directory, base) for base in list_segments(directory)]
    for path in (*paths, os.path.join(directory, COMMANDS_FILE)):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    with contextlib.suppress(OSError):
        os.rmdir(directory)
