"""A file that holds disk space back, because opening the store and deleting from it both need some first."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from observer_server.private_files import DATABASE_FILE

RESERVE_FILE = "server.reserve"

# For the address files, SQLite's shared memory and a short log.
_STARTUP_BYTES = 128 << 10
_MAX_BYTES = 64 << 20
# Below this much free space, the reserve takes a share of what is left.
_LOW_SPACE_BYTES = 1 << 30
_LOW_SPACE_SHARE = 0.25
# Above it, only a large store keeps one, in case the disk fills while no server runs.
_STORE_BYTES_PER_BLOCK = 64 << 20
_BLOCK_BYTES = 1 << 20


class DiskReserve:
    """For the directory's owner."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._path = directory, directory / RESERVE_FILE
        self._lock = threading.Lock()

    def replenish(self) -> bool:
        """Resize the reserve for the free space. As a `Worker`'s chore it returns False: there is never more to do."""
        with self._lock, contextlib.suppress(OSError):
            size_bytes = self._get_size()
            available_bytes = shutil.disk_usage(self._directory).free + size_bytes
            if available_bytes > _LOW_SPACE_BYTES:
                block_count = (self._directory / DATABASE_FILE).stat().st_size // _STORE_BYTES_PER_BLOCK
                self._resize(min(block_count * _BLOCK_BYTES, _MAX_BYTES))
            # It never shrinks here, or a disk that is filling up would erode it.
            elif size_bytes < (share_bytes := min(int(available_bytes * _LOW_SPACE_SHARE), _MAX_BYTES)) // 2:
                self._resize(share_bytes)
        return False

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Release all of the reserve, and take it back afterwards."""
        with self._lock, self._shrunk_by(_MAX_BYTES):
            yield

    @contextlib.contextmanager
    def lending_for_startup(self) -> Iterator[None]:
        """On a full disk, release what an owner needs until it has closed the store."""
        if shutil.disk_usage(self._directory).free >= _STARTUP_BYTES:
            yield
            return
        with self._shrunk_by(_STARTUP_BYTES):
            yield

    @contextlib.contextmanager
    def _shrunk_by(self, released_bytes: int) -> Iterator[None]:
        size_bytes = self._get_size()
        with contextlib.suppress(OSError):
            self._resize(max(0, size_bytes - released_bytes))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._resize(max(size_bytes, self._get_size()))

    def _get_size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def _resize(self, size_bytes: int) -> None:
        if size_bytes == self._get_size():
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)
        with open(os.open(self._path, flags, 0o600), "ab", buffering=0) as file:
            # Random, so that a file system can neither compress it nor keep it sparse.
            while (missing_bytes := size_bytes - os.fstat(file.fileno()).st_size) > 0:
                file.write(os.urandom(min(missing_bytes, _BLOCK_BYTES)))
            file.truncate(size_bytes)
