"""Appends records to a journal. A record is in the file when its call returns."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from zlib import crc32

import msgspec

from observer.best import BestState, Objective
from observer.guard import Guard
from observer.journal import records
from observer.journal.clocks import JournalClock
from observer.journal.framing import CHECKSUM, RecordTooLargeError, Scan
from observer.journal.layout import NO_LAYOUT, Layout, Names
from observer.journal.records import Config, Header, Keys, Namespace, Predecessor, Record, Resume
from observer.journal.segments import segment_path
from observer.redaction.names import NameTable

SEGMENT_BYTES = 4 << 20
# As many as fit in one record with the longest names.
MAX_KEYS_PER_RECORD = 16_000
_NOTIFY_BYTES = 1 << 20
_MAX_RESUMES_IN_HEADER = 1000
_LOCK_PATIENCE_S = 0.05
_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)


_pack_checksum = CHECKSUM.pack


class JournalWriter:
    """Writes one process's records for one run. A failing disk costs the records that hit it and nothing more.

    A `directory` of None discards everything.
    """

    def __init__(self, directory: str | None, header: Header, guard: Guard) -> None:
        self.directory = directory
        self.header = header
        self.clock = JournalClock(header.clock.boot_time if header.clock else None)
        # Re-entrant, because a signal handler may log or close while the main thread is inside `log`.
        self.lock = threading.RLock()
        self.latest_layout = NO_LAYOUT
        """The one that `log` tries before it asks `recognize`."""
        self.on_backlog: Callable[[], None] = lambda: None
        self.failing = False
        """The latest write did not reach the file."""
        self._layouts: dict[Namespace, dict[Names, Layout]] = {"metric": {}, "net": {}, "system": {}}
        self._objective_metric = (header.objective or Objective()).metric
        self._names = NameTable()
        # First, so that it is not numbered and matches the objective in the header.
        self._names.redact(self._objective_metric)
        self.guard = guard
        self._accepting = directory is not None
        self._fd = -1
        self._base = 0
        self._known_end = 0
        self._bytes_until_check = _NOTIFY_BYTES
        self._unsynced: set[int] = set()
        self._named: set[int] = set()
        self._key_sets = 0
        self._encoded_config = b""
        self._resumes: list[Resume] = []
        self._epoch = 0

    def recognize(self, values: dict[str, Any]) -> tuple[Layout, Sequence[Any]]:
        """The layout of these metric names and their values, or no values if this segment has not seen the names."""
        # In this order no call ends between the two reads, so no other thread gets a turn to change the dict.
        numbers, names = [*values.values()], tuple(values)
        layout = self._layouts["metric"].get(names)
        if layout is None:
            return NO_LAYOUT, ()
        if layout.width > 1:
            self.latest_layout = layout
        return layout, numbers

    def write_values(self, layout: Layout, step: int, time: float, numbers: Iterable[float]) -> None:
        """The hot path. The caller holds `lock`, and has held it since it looked `layout` up."""
        body = layout.pack(layout.opening, step, time, *numbers)
        record = body + _pack_checksum(crc32(body))
        # What `_write` does when all goes well, without the call: a twentieth of the cost of `log`.
        try:
            written = os.write(self._fd, record)
        except OSError:
            written = 0
        if written == layout.size and self._bytes_until_check > written:
            self._bytes_until_check -= written
        else:
            self._write(record, layout.width, written=written)

    def append_values(self, namespace: Namespace, names: Names, step: int, time: float, numbers: list[float]) -> None:
        """Write values under valid `names`, declaring them first if this segment has not seen them."""
        with self.lock:
            for start in range(0, len(names), MAX_KEYS_PER_RECORD):
                part = names[start : start + MAX_KEYS_PER_RECORD]
                if layout := self._layouts[namespace].get(part) or self._declare(namespace, part):
                    self.write_values(layout, step, time, numbers[start : start + MAX_KEYS_PER_RECORD])

    def append(self, record: Record, *, loses: int = 1) -> bool:
        """Return whether it was written. `loses` is 0 for records that a later one replaces."""
        try:
            data = records.encode(record, self._names)
        except RecordTooLargeError as error:
            subject = getattr(record, "kind", type(record).__name__)
            self.guard.drop("record_too_large", f"{subject!r} is not recorded: {error}", subject=subject)
            return False
        with self.lock:
            return self._ensure_segment(loses) and self._write(data, loses)

    def set_config(self, config: Config) -> None:
        data = records.encode(config)
        with self.lock:
            self._encoded_config = data
            # A new segment opens with the config anyway.
            if self._fd < 0:
                self._ensure_segment(0)
            else:
                self._write(data, 0)

    def resume(self, step: int, time: float, best: BestState | None, predecessor: Predecessor | None = None) -> None:
        with self.lock:
            self._epoch += 1
            resume = Resume(self._epoch, step, time, best, predecessor)
            # A later resume to a lower step hides all that an earlier one did.
            self._resumes = [*(kept for kept in self._resumes if kept.step < step), resume][-_MAX_RESUMES_IN_HEADER:]
            self.append(resume, loses=0)

    def end_offset(self) -> int:
        """The offset after the last record. Asked of the file, since Ctrl-C can fall between a write and a count."""
        with self.lock:
            # A network file system fails here once the file is gone, and `keep_in_place` then starts another.
            with contextlib.suppress(OSError):
                self._known_end = self._base + (os.lseek(self._fd, 0, os.SEEK_END) if self._fd >= 0 else 0)
            return self._known_end

    def recent_end_offset(self) -> int:
        """For threads that `close` waits for: a signal handler may be closing while its thread holds the lock."""
        if self.lock.acquire(timeout=_LOCK_PATIENCE_S):
            try:
                self.end_offset()
            finally:
                self.lock.release()
        return self._known_end

    def keep_in_place(self) -> None:
        """If the open segment's file was deleted, put it back: its bytes last for as long as it is open."""
        # Asked without the lock first, so that `log` does not wait for a slow directory.
        if self._is_misplaced():
            with self.lock:
                if self._is_misplaced():
                    self._put_back()

    def sync(self) -> None:
        """Push what was written to the disk. This can be slow, so it works on descriptors of its own, unlocked."""
        with self.lock:
            bases, self._unsynced = self._unsynced, {self._base} if self._fd >= 0 else set()
        directory = self.directory or ""
        paths = [segment_path(directory, base) for base in bases]
        # A new file survives a power cut only if the directories that name it do.
        if bases - self._named:
            paths += [directory, os.path.dirname(directory)]
            self._named = bases
        for path in paths:
            with contextlib.suppress(OSError):
                fd = os.open(path, os.O_RDWR if path.endswith(".seg") else os.O_RDONLY)
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)

    def close(self) -> None:
        with self.lock:
            self.keep_in_place()
            self._accepting = False
            self._end_segment()

    def abandon(self) -> None:
        """In a forked child: let go of the parent's file, and of a lock that a vanished thread may hold."""
        self.lock = threading.RLock()
        self._accepting = False
        self._end_segment()

    def _is_misplaced(self) -> bool:
        return self._fd >= 0 and not os.path.exists(segment_path(self.directory or "", self._base))

    def _put_back(self) -> None:
        directory = self.directory or ""
        path = segment_path(directory, self._base)
        size = self.end_offset() - self._base
        try:
            make_private_dirs(directory)
            with open(self._fd, "rb", closefd=False) as deleted, open(f"{path}.new", "wb") as draft:
                deleted.seek(0)
                draft.write(deleted.read())
            os.replace(f"{path}.new", path)
            deleted_fd, self._fd = self._fd, os.open(path, _OPEN_FLAGS, 0o666)
            os.close(deleted_fd)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(f"{path}.new")
            self._end_segment()
            # The server counts the bytes that it misses.
            self._report(error, 0)
            return
        message = f"{directory} was deleted while the run was writing to it; its last {size:,} bytes are put back"
        self.guard.warn_once("journal_deleted", message)

    def _declare(self, namespace: Namespace, names: Names) -> Layout | None:
        if not self._ensure_segment(len(names)):
            return None
        self._key_sets = (self._key_sets + 1) % 2**32
        key_set = self._key_sets
        # Twice, so that one flipped bit cannot cost every record that uses these keys.
        declaration = records.encode(Keys(key_set, namespace, list(names)), self._names) * 2
        if not self._write(declaration, len(names), may_end_segment=False):
            return None
        layout = self._layouts[namespace][names] = Layout(key_set, names, self._objective_metric)
        return layout

    def _ensure_segment(self, loses: int) -> bool:
        if self._fd >= 0:
            return True
        if not self._accepting or self.directory is None:
            return False
        try:
            make_private_dirs(self.directory)
            self._fd = os.open(segment_path(self.directory, self._base), _OPEN_FLAGS, 0o666)
        except OSError as error:
            self._report(error, loses)
            return False
        self._unsynced.add(self._base)
        resumes = [msgspec.structs.replace(resume, best=None) for resume in self._resumes[:-1]] + self._resumes[-1:]
        opening = records.encode(msgspec.structs.replace(self.header, resumes=resumes)) * 2
        self.failing = not self._write(opening + self._encoded_config, loses, may_end_segment=False)
        return not self.failing

    def _write(self, data: bytes, loses: int, may_end_segment: bool = True, written: int = 0) -> bool:
        try:
            while written < len(data):
                written += os.write(self._fd, data[written:])
        except OSError as error:
            # A reader may already have taken the whole records among these bytes, so only the torn one goes.
            # An opening goes whole, and is written again in the same place: kept, it would take a file for each try.
            scan = Scan(b"" if data[1] == records.HEADER_KIND else data[:written], complete=False)
            list(scan)
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, os.lseek(self._fd, 0, os.SEEK_END) - written + scan.consumed)
            # The next record opens a new segment, whose header restates what may have been lost here.
            self._end_segment()
            self._report(error, loses)
            return False
        self._bytes_until_check -= written
        if self._bytes_until_check < 0 and may_end_segment:
            self._bytes_until_check = _NOTIFY_BYTES
            if self.end_offset() - self._base >= SEGMENT_BYTES:
                self.keep_in_place()
                self._end_segment()
            self.on_backlog()
        return True

    def _end_segment(self) -> None:
        self.latest_layout = NO_LAYOUT
        for layouts in self._layouts.values():
            layouts.clear()
        fd, self._fd = self._fd, -1
        if fd < 0:
            return
        try:
            self._base += os.lseek(fd, 0, os.SEEK_END)
        except OSError:
            # The size is unknown, so step past anything that the file can hold.
            self._base += 16 * SEGMENT_BYTES
        with contextlib.suppress(OSError):
            os.close(fd)

    def _report(self, error: OSError, loses: int) -> None:
        # A signal handler closed the run under this write.
        if not self._accepting:
            return
        self.failing = True
        reason = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "disk_error"
        message = f"cannot write the journal in {self.directory} ({error.strerror}); records are dropped until it can"
        if loses:
            self.guard.drop(reason, message, count=loses)
        else:
            self.guard.warn_once(reason, message)


def make_private_dirs(path: str) -> None:
    """Like `os.makedirs`, but every directory that it creates is the owner's alone."""
    parent = os.path.dirname(path)
    if parent != path and not os.path.isdir(parent):
        make_private_dirs(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
