"""One process owns a data directory's store, and says where it listens.

SQLite's write-ahead log needs all its users on one host. A lock sees to that where locks reach across hosts.
Where they may not, the claim does: a file that is created exclusively and names the owner's host.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec
import psutil

from observer import home
from observer_server.disk_reserve import DiskReserve
from observer_server.errors import StartupError
from observer_server.mounts import mount_of
from observer_server.private_files import DATABASE_FILE, create_private, replace_private, secure_directory, using

CLAIM_FILE = "server.host"
_WANTED_FILE = "server.wanted"
_PROBE_S = 0.2
_HANDOVER_S = 20.0


class StoreBusyError(StartupError):
    """Another process owns the directory."""


class OwnerSuspendedError(StoreBusyError):
    def __init__(self, directory: Path, process: psutil.Process) -> None:
        pid, command = process.pid, ""
        with contextlib.suppress(psutil.Error):
            # The arguments may hold a secret.
            command = f" ({process.name()})"
        super().__init__(
            f"process {pid}{command} holds {directory} and is suspended: resume it with `fg` or `kill -CONT {pid}`"
        )
        self.pid = pid


@contextlib.contextmanager
def owning(directory: Path) -> Iterator[None]:
    """Raises `StoreBusyError` if a server has the directory. A private one is asked to leave, and waited for."""
    with contextlib.ExitStack() as stack:
        with using(directory):
            mount = mount_of(directory)
            if mount.unfit:
                raise _unsafe(directory, mount.kind)
            secure_directory(directory)
            stack.callback(_take_lock(directory).release)
            # Where the system has no locks, filelock falls back on a file that no client would see as one.
            if not is_owned(directory):
                raise _unsafe(directory, "a file system without locks")
            stack.enter_context(DiskReserve(directory).lending_for_startup())
            _claim(directory, mount.locks_reach_every_user)
            stack.enter_context(_removing_at_exit(directory / CLAIM_FILE))
            (directory / home.ADDRESS_FILE).unlink(missing_ok=True)
            # SQLite gives its other files the mode of this one.
            create_private(directory / DATABASE_FILE)
        yield


def is_owned(directory: Path) -> bool:
    return home.is_locked(str(directory / home.LOCK_FILE))


def is_wanted(directory: Path) -> bool:
    """Whether a process is waiting to own the directory."""
    return home.is_locked(str(directory / _WANTED_FILE))


def claiming_host(directory: Path) -> str | None:
    try:
        return (directory / CLAIM_FILE).read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return None


def check_not_suspended(directory: Path, pid: int | None = None) -> None:
    """Raise `OwnerSuspendedError` if process `pid`, or with None any process, is stopped and holds a lock."""
    if error := _find_suspended_holder(directory, pid):
        raise error


def _find_suspended_holder(directory: Path, pid: int | None) -> OwnerSuspendedError | None:
    for candidate in psutil.pids() if pid is None else [pid]:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(candidate)
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                lock_paths = {os.path.realpath(directory / name) for name in (home.LOCK_FILE, _WANTED_FILE)}
                if any(file.path in lock_paths for file in process.open_files()):
                    return OwnerSuspendedError(directory, process)
    return None


def busy(directory: Path) -> StoreBusyError:
    if suspended := _find_suspended_holder(directory, None):
        return suspended
    server = home.announced_server(str(directory))
    if server is None or server.private:
        return StoreBusyError(f"another Observer command is using {directory}; try again when it has finished")
    where = "" if server.host == home.host_name() else f" on host {server.host}"
    return StoreBusyError(f"another Observer process is using {directory}: it serves at {server.url}{where}")


@contextlib.contextmanager
def announcing(directory: Path, server: home.LocalServer) -> Iterator[None]:
    """For the directory's owner, while it listens."""
    lock = _lock(directory / home.ADDRESS_LOCK_FILE)
    with using(directory):
        replace_private(directory / home.ADDRESS_FILE, msgspec.json.encode(server))
        lock.acquire()
    with _removing_at_exit(directory / home.ADDRESS_FILE):
        try:
            yield
        finally:
            lock.release()


@contextlib.contextmanager
def _removing_at_exit(path: Path) -> Iterator[None]:
    """If the directory was deleted meanwhile, the file at `path` is a later owner's, and stays."""
    # The open descriptor keeps the inode number from being reused.
    with open(path, "rb") as file:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    path.unlink()


def _unsafe(directory: Path, file_system: str) -> StartupError:
    return StartupError(
        f"{directory} is on {file_system}, where a SQLite store is not safe: keep the store on a local disk with "
        f"`observer serve --dir LOCAL_DIR --journals {shlex.quote(str(directory))}`, or use --database-url"
    )


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path, mode=0o600, thread_local=False)


def _take_lock(directory: Path) -> filelock.BaseFileLock:
    lock = _lock(directory / home.LOCK_FILE)
    try:
        if is_wanted(directory):
            check_not_suspended(directory)
        with _lock(directory / _WANTED_FILE).acquire(timeout=_HANDOVER_S):
            for _ in range(int(_HANDOVER_S / _PROBE_S)):
                with contextlib.suppress(filelock.Timeout):
                    lock.acquire(timeout=_PROBE_S)
                    return lock
                check_not_suspended(directory)
                if (server := home.announced_server(str(directory))) and not server.private:
                    break
    except filelock.Timeout:
        pass
    raise busy(directory)


def _claim(directory: Path, lock_is_proof: bool) -> None:
    path, this_host = directory / CLAIM_FILE, home.host_name()
    if create_private(path, this_host.encode()):
        return
    host = claiming_host(directory)
    if host != this_host and not lock_is_proof:
        raise StartupError(
            f"an Observer process on host {host or 'unknown'} is using {directory}, or was killed while it did, and "
            f"this file system's locks cannot tell which: work on that host, or if none runs there, delete {path}"
        )
    replace_private(path, this_host.encode())
