"""Journals that wait on disk: where they are, where each may be sent, and sending one to its end."""

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from observer.journal import segments
from observer.journal.clocks import measure_file_age
from observer.journal.courier import Receipt
from observer.journal.liveness import writer_is_dead, writer_is_here
from observer.journal.records import Header
from observer.journal.sender import PROJECT_CONFLICT, Sender
from observer.transport import ObserverError, Transport

# A writer on another host may only be suspended, so its journal is read to the end once it is quiet, and deleted only
# after a week.
_ABANDONED_AFTER_S = 7 * 86400.0
_WORTH_RETRYING = (408, 413, 429)
JOURNAL_REFUSED = (PROJECT_CONFLICT, 413, 422)
"""The server objects to this journal, and may well take the next."""


def find_journals(paths: Iterable[str]) -> list[str]:
    """Each path is a journal, a folder of journals, or a data directory."""
    found: list[str] = []
    for path in map(os.path.realpath, paths):
        if segments.list_segments(path):
            found.append(path)
            continue
        root = segments.journals_root(path) if os.path.isdir(segments.journals_root(path)) else path
        found += filter(_may_be_journal, (os.path.join(root, name) for name in sorted(os.listdir(root))))
    return list(dict.fromkeys(found))


def _may_be_journal(directory: str) -> bool:
    try:
        return bool(segments.list_segments(directory))
    except OSError:
        # Reported when it is read.
        return True


def is_users_own(directory: str) -> bool:
    """Nobody else can have written the address in it."""
    if not hasattr(os, "geteuid"):
        return False
    status = os.lstat(directory)
    owners = {status.st_uid}
    for base in segments.list_segments(directory):
        # A live shipper deletes what it has delivered.
        with contextlib.suppress(FileNotFoundError):
            owners.add(os.lstat(segments.segment_path(directory, base)).st_uid)
    return not status.st_mode & 0o022 and owners == {os.geteuid()}


@dataclass
class Outcome:
    sent_bytes: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    """What can never arrive, by reason."""
    notes: list[str] = field(default_factory=list)
    error: ObserverError | OSError | None = None
    """Why the rest still waits."""
    run_deleted: bool = False
    writer_done: bool = False
    deleted: bool = False


class Upload:
    """Sends what a journal holds now. It deletes only on request, and nothing that a writer may still need."""

    def __init__(self, directory: str, header: Header, transport: Transport, patience_s: float) -> None:
        self._outcome = Outcome()
        self._directory, self._patience_s = directory, patience_s
        self._give_up_at = 0.0
        # Asked before the files are measured: only then is what they hold the last of it.
        dead = writer_is_dead(header)
        self._extent = extent = segments.read_extent(directory)
        silent_s = measure_file_age(directory, extent.modified)
        self._settled = self._outcome.writer_done = dead or extent.closed or silent_s > _ABANDONED_AFTER_S
        self._quiet = segments.is_quiet(directory, extent)
        self._in_order = self._quiet or writer_is_here(header)
        # After a power cut the server may have more than the disk kept.
        self._sender = Sender(directory, header, transport, self._outcome.notes.append, lambda: math.inf)

    def run(self, on_progress: Callable[[int], None], *, delete: bool) -> Outcome:
        """`on_progress` gets how many of the bytes on disk the server has."""
        outcome, courier, extent = self._outcome, self._sender.courier, self._extent
        try:
            self._retrying(courier.ask)
            while courier.offset < extent.end and not outcome.run_deleted and self._retrying(self._send_piece):
                on_progress(max(0, min(courier.offset, extent.end) - extent.start))
            if courier.offset < extent.end and not outcome.run_deleted:
                # The run itself may have delivered and deleted the rest.
                self._retrying(courier.ask)
            left = 0 if outcome.run_deleted else extent.end - courier.offset
            if left > 0 and (self._settled or self._quiet):
                outcome.lost["damaged_bytes"] += left
            elif left > 0 and not self._in_order:
                raise OSError(f"{left:,} bytes from another host cannot be read yet; try again in a minute")
            if delete and self._settled and left <= 0:
                self._delete()
        except (ObserverError, OSError) as error:
            outcome.error = error
            if delete and self._settled:
                segments.delete_segments_before(self._directory, courier.offset)
        return outcome

    def _delete(self) -> None:
        try:
            segments.delete_journal(self._directory)
            self._outcome.deleted = True
        except OSError as error:
            self._outcome.notes.append(f"cannot delete it: {error.strerror}")

    def _send_piece(self) -> Receipt | None:
        courier, outcome = self._sender.courier, self._outcome
        before = max(courier.offset, self._extent.start)
        receipt = courier.advance(settled=self._settled, in_order=self._in_order, end=self._extent.end)
        if receipt is not None:
            outcome.sent_bytes += max(0, receipt.offset - before)
            outcome.lost.update(receipt.dropped)
            outcome.run_deleted = receipt.deleted
        return receipt

    def _retrying(self, request: Callable[[], Receipt | None]) -> Receipt | None:
        while True:
            if not self._sender.failures:
                self._give_up_at = time.monotonic() + self._patience_s
            try:
                return request()
            except ObserverError as error:
                pause_s = self._sender.pause_s(error)
                final = error.status is not None and error.status < 500 and error.status not in _WORTH_RETRYING
                if final or time.monotonic() + pause_s > self._give_up_at:
                    raise
                time.sleep(pause_s)
