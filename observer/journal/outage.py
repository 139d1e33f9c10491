"""What runs leave for later runs while their server is unreachable: that it is, and which journals it lacks."""

import contextlib
import hashlib
import os
import threading
import time
from typing import Literal, get_args

from observer.guard import Guard
from observer.home import host_name
from observer.journal.backlog import JOURNAL_REFUSED, Upload, is_users_own
from observer.journal.segments import read_header
from observer.journal.writer import make_private_dirs
from observer.transport import ObserverError, Transport

OutageKind = Literal["error", "timeout"]
"""Whether requests fail at once, or get no prompt response."""

_UPLOAD_TIMEOUT_S = 2.0
_JOURNAL_SUFFIX = ".journal"


class OutageLog:
    """Empty files in the data directory, for one host and URL, so that the processes of a sweep share them.

    They are only hints. Without them a run waits its whole timeout, and `observer sync` finds every journal.
    """

    def __init__(self, journals_directory: str, url: str) -> None:
        self._journals_directory = journals_directory
        key = hashlib.blake2b(f"{host_name()} {url}".encode(errors="replace"), digest_size=8).hexdigest()
        self._directory = os.path.join(os.path.dirname(journals_directory), "outages", key)

    def record_outage(self, kind: OutageKind) -> None:
        self._touch_file(kind)

    def find_outage(self, since: float) -> OutageKind | None:
        """Return the kind of the latest outage that was recorded after the Unix time `since`."""
        latest = None
        for kind in get_args(OutageKind):
            with contextlib.suppress(OSError):
                if since < (recorded := os.stat(os.path.join(self._directory, kind)).st_mtime) <= time.time():
                    latest, since = kind, recorded
        return latest

    def clear_outage(self) -> None:
        for kind in get_args(OutageKind):
            self._delete_file(kind)

    def add_journal(self, directory: str) -> None:
        self._touch_file(os.path.basename(directory) + _JOURNAL_SUFFIX)

    def remove_journal(self, directory: str) -> None:
        self._delete_file(os.path.basename(directory) + _JOURNAL_SUFFIX)

    def list_journals(self) -> list[str]:
        """Return their directories, the oldest first."""
        try:
            names = sorted(name for name in os.listdir(self._directory) if name.endswith(_JOURNAL_SUFFIX))
        except OSError:
            return []
        return [os.path.join(self._journals_directory, name.removesuffix(_JOURNAL_SUFFIX)) for name in names]

    def _touch_file(self, name: str) -> None:
        path, now = os.path.join(self._directory, name), time.time()
        with contextlib.suppress(OSError):
            make_private_dirs(self._directory)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            # A network file system would use its own clock.
            os.utime(path, (now, now))

    def _delete_file(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._directory, name))


class BacklogUploader:
    """Sends the journals in an `OutageLog` from its own thread, so that they delay no live run's records."""

    def __init__(self, outages: OutageLog, transport: Transport, guard: Guard) -> None:
        self._outages, self._transport, self._guard = outages, transport, guard
        self._idle = threading.Event()
        self._idle.set()

    def start(self) -> None:
        if self._idle.is_set() and (directories := self._outages.list_journals()):
            thread = threading.Thread(
                target=self._upload_all, args=(directories,), name="observer-backlog", daemon=True
            )
            self._idle.clear()
            try:
                thread.start()
            except RuntimeError:
                # No thread can start while the interpreter shuts down. The journals stay listed.
                self._idle.set()

    def wait_until_idle(self, deadline: float) -> None:
        self._idle.wait(max(0.0, deadline - time.monotonic()))

    def _upload_all(self, directories: list[str]) -> None:
        try:
            with self._guard:
                for directory in directories:
                    if not self._upload_journal(directory):
                        return
                    self._outages.remove_journal(directory)
        finally:
            self._idle.set()

    def _upload_journal(self, directory: str) -> bool:
        """Return False if the server failed. Any other error is left to `observer sync`, which reports it."""
        with contextlib.suppress(OSError, ValueError):
            header = read_header(directory)
            if header is not None and header.destination == self._transport.url and is_users_own(directory):
                upload = Upload(directory, header, self._transport, _UPLOAD_TIMEOUT_S)
                error = upload.run(lambda _: None, delete=True).error
                return not isinstance(error, ObserverError) or error.status in JOURNAL_REFUSED
        return True
