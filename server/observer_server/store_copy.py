"""A temporary copy of a SQLite store, for reading while the original cannot be written.

Reading takes writes: the store may need a migration, and local journals must be ingested first.
"""

import contextlib
import errno
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from observer_server.errors import DiskFullError, StartupError
from observer_server.ownership import is_owned
from observer_server.private_files import DATABASE_FILE

WriteFailure = Literal["full", "read-only"]

_ERRNO_FAILURES: dict[int | None, WriteFailure] = {
    errno.ENOSPC: "full",
    errno.EDQUOT: "full",
    errno.EROFS: "read-only",
    errno.EACCES: "read-only",
}
_SQLITE_FAILURES: dict[int, WriteFailure] = {
    sqlite3.SQLITE_FULL: "full",
    sqlite3.SQLITE_IOERR: "full",
    sqlite3.SQLITE_READONLY: "read-only",
    sqlite3.SQLITE_CANTOPEN: "read-only",
}
# The temporary directory is often on the disk that is full.
_MEMORY_DIRECTORY = "/dev/shm"
_HEADROOM_BYTES = 32 << 20
_FREED_BYTES = 1 << 20


def find_write_failure(error: BaseException | None) -> WriteFailure | None:
    """Why the store could not be written, if that is what caused `error`."""
    while error is not None:
        if isinstance(error, DiskFullError):
            return "full"
        if isinstance(error, OSError):
            return _ERRNO_FAILURES.get(error.errno)
        if isinstance(error, sqlite3.Error):
            return _SQLITE_FAILURES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
        error = error.__cause__ or error.__context__
    return None


def watch_disk(directory: Path) -> Callable[[], bool]:
    """Return a function that is true until the directory gains free space or changes its writability."""

    def get_state() -> tuple[int, bool]:
        with contextlib.suppress(OSError):
            return shutil.disk_usage(directory).free, os.access(directory, os.W_OK)
        return 0, False

    def is_unchanged() -> bool:
        free_bytes, is_writable = get_state()
        return free_bytes < initial_free_bytes + _FREED_BYTES and is_writable == was_writable

    initial_free_bytes, was_writable = get_state()
    return is_unchanged


@contextlib.contextmanager
def copy_store(directory: Path) -> Iterator[Path]:
    """Yield a private data directory with a snapshot of the database, if there is one."""
    with contextlib.ExitStack() as stack:
        try:
            # Listing raises for a directory that is unreadable, which must not pass for an empty one.
            names = sorted({DATABASE_FILE, f"{DATABASE_FILE}-wal"}.intersection(os.listdir(directory)))
            parent = _choose_parent(sum((directory / name).stat().st_size for name in names))
            target = Path(tempfile.mkdtemp(prefix="observer-copy-", dir=parent))
            stack.callback(_remove_copy, target, os.getpid())
            if DATABASE_FILE in names and not _copy_closed_database(directory, names, target):
                _copy_open_database(directory / DATABASE_FILE, target / DATABASE_FILE)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot read a copy either: {getattr(error, 'strerror', None) or error}") from error
        yield target


def _remove_copy(target: Path, creator_pid: int) -> None:
    # A forked child finalizes what it inherited, while its parent may still be reading.
    if os.getpid() == creator_pid:
        shutil.rmtree(target, ignore_errors=True)


def _choose_parent(size_bytes: int) -> str:
    required_bytes = size_bytes + _HEADROOM_BYTES
    for get_directory in (tempfile.gettempdir, lambda: _MEMORY_DIRECTORY):
        with contextlib.suppress(OSError):
            if os.access(parent := get_directory(), os.W_OK) and shutil.disk_usage(parent).free >= required_bytes:
                return parent
    raise StartupError(f"to read a copy of the store, set TMPDIR to a directory with {decimal(required_bytes)} free")


def _copy_closed_database(directory: Path, names: list[str], target: Path) -> bool:
    """False if a process has the database open. Copying the files needs none of SQLite's shared memory."""

    def get_versions() -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in ((directory / name).stat() for name in names)]

    if is_owned(directory):
        return False
    versions = get_versions()
    for name in names:
        shutil.copyfile(directory / name, target / name)
    if get_versions() != versions:
        raise StartupError("the store changed while it was copied; try again")
    return True


def _copy_open_database(source_path: Path, target_path: Path) -> None:
    with (
        contextlib.closing(sqlite3.connect(f"{source_path.absolute().as_uri()}?mode=ro", uri=True)) as source,
        contextlib.closing(sqlite3.connect(target_path)) as target,
    ):
        # This read times out on a lock that a suspended process holds, where `backup` would wait without end.
        source.executescript("BEGIN; SELECT count(*) FROM sqlite_schema")
        source.backup(target)
