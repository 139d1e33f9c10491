"""Detects that an open SQLite database was deleted, moved or replaced, which SQLite itself does not in WAL mode.

It only calls `stat`: closing a descriptor of the database would release SQLite's POSIX locks.
"""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator

from observer_server.errors import DatabaseUnavailableError

_ADVICE = "restart the server"
_RESTORE_ADVICE = f"{_ADVICE}, after `observer restore` if that was meant to put a backup back"


class SqliteFiles:
    """Create it while `writer` holds both files open, so that their inode numbers cannot be reused."""

    def __init__(self, database_path: str, writer: sqlite3.Connection) -> None:
        self.is_overwritten = False
        self.log_bytes = 0
        """As the latest check found it."""
        self._writer = writer
        # SQLite puts the log beside the target of a symbolic link.
        self._paths = database_path, f"{os.path.realpath(database_path)}-wal"
        self._opened = {path: os.stat(path) for path in self._paths}
        self._size_bytes: int | None = None
        """As the latest write left it. A process that only reads, as for a backup, expects no size."""
        self._data_version = 0
        """From when `_size_bytes` last changed. SQLite's own changes when another connection commits."""
        self._is_changing = False
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raise `DatabaseUnavailableError` unless the paths still lead to the open files."""
        with self._lock:
            self._check_size(self._check_paths())

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Wraps each use of `writer`, during which the database may change size, and checks before and after it."""
        with self._lock:
            self._check_size(self._check_paths())
            self._is_changing = True
        try:
            yield
        finally:
            with self._lock:
                self._is_changing = False
                previous_bytes, self._size_bytes = self._size_bytes, None
                size_bytes = self._check_paths()
                with contextlib.suppress(sqlite3.Error):
                    if size_bytes != previous_bytes:
                        self._data_version = self._read_pragma("data_version")
                    self._size_bytes = size_bytes

    def read_logical_size(self) -> int:
        """The database's size in bytes, with the pages that are only in the log. For the user of `writer`."""
        return self._read_pragma("page_count") * self._read_pragma("page_size")

    def _check_paths(self) -> int:
        """Returns the size of the database file."""
        size_bytes, self.log_bytes = (self._stat_open_file(path).st_size for path in self._paths)
        return size_bytes

    def _check_size(self, size_bytes: int) -> None:
        """`cp` keeps the inode of the file that it overwrites."""
        if not self._is_changing and self._size_bytes is not None and size_bytes != self._size_bytes:
            self.is_overwritten = self.is_overwritten or not self._is_resized_by_sqlite(self._size_bytes, size_bytes)
        if self.is_overwritten:
            raise DatabaseUnavailableError(f"{self._paths[0]} was changed by another program; {_RESTORE_ADVICE}")

    def _is_resized_by_sqlite(self, from_bytes: int, to_bytes: int) -> bool:
        """Whether another connection has committed, or a checkpoint has moved the size toward the logical one."""
        try:
            low, high = sorted((from_bytes, self.read_logical_size()))
            return low <= to_bytes <= high or self._read_pragma("data_version") != self._data_version
        except sqlite3.Error:
            return False

    def _read_pragma(self, name: str) -> int:
        return int(self._writer.execute(f"PRAGMA {name}").fetchall()[0][0])

    def _stat_open_file(self, path: str) -> os.stat_result:
        try:
            current = os.stat(path)
        except OSError as error:
            raise DatabaseUnavailableError(f"{path}: {error.strerror}; {_ADVICE}") from error
        if not os.path.samestat(self._opened[path], current):
            raise DatabaseUnavailableError(f"{path} was replaced; {_ADVICE}")
        return current
