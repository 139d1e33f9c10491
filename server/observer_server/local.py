"""Reads runs whether or not a server is running."""

import atexit
import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from observer import Client, home
from observer.transport import ObserverError, Transport
from observer_server.errors import InsufficientStorageError, StartupError
from observer_server.ownership import (
    OwnerSuspendedError,
    StoreBusyError,
    busy,
    check_not_suspended,
    is_owned,
    is_wanted,
)
from observer_server.store_copy import copy_store, find_write_failure, watch_disk

_POLL_S = 0.05
# The owner may be another command that is migrating or restoring a large store.
_OWNER_WAIT_S = 600.0
# Finding a suspended process that has not announced itself means looking at every process.
_SCAN_INTERVAL_S = 1.0
_ATTEMPTS = 5


class DirectoryClient(Client):
    """Reads through the server that owns the directory, and follows each change of owner.

    If there is none, a private one runs in this process, and gives way to a later `observer serve`. While the store
    cannot be written, or its owner is suspended, reads go to a temporary copy that follows the directory's journals.
    """

    _transport: "_DirectoryTransport"

    def __init__(self, directory: Path, timeout_s: float = 60.0) -> None:
        self._transport = _DirectoryTransport(directory, timeout_s)

    def prepare_database(self) -> str:
        """Return the URL of a database that has every local run, and is safe to read until `close`."""
        from observer_server.settings import load_settings

        self.runs(limit=1)
        return load_settings(dir=self._transport.get_store_directory(), workers=1).database


class _DirectoryTransport(Transport):
    """Sends each request to whoever owns the directory at that moment."""

    def __init__(self, directory: Path, timeout_s: float) -> None:
        self._directory, self._timeout_s = directory, timeout_s
        self.url = str(directory)
        self._choosing = threading.Lock()
        self._private: _PrivateServer | None = None
        self._owner: tuple[home.LocalServer, Transport] | None = None
        self._copying = threading.RLock()
        self._copy: _StoreCopy | None = None

    def request(self, method: str, *arguments: Any, **options: Any) -> bytes:
        with self._copying:
            if self._copy is not None and not (method == "GET" and self._copy.is_needed()):
                self._close_copy()
            copy = self._copy
        if copy is None:
            try:
                return self._request_owner(method, *arguments, **options)
            except (ObserverError, StartupError) as error:
                if method != "GET" or (copy := self._open_copy(error)) is None:
                    raise
        self.url = copy.transport.url
        return copy.transport.request(method, *arguments, **options)

    def get_store_directory(self) -> Path:
        return self._directory if self._copy is None else self._copy.directory

    def _open_copy(self, error: ObserverError | StartupError) -> "_StoreCopy | None":
        """None unless a copy is a remedy for `error`."""
        if isinstance(error, OwnerSuspendedError):
            is_needed = _watch_suspension(self._directory, error.pid)
        elif getattr(error, "status", None) == InsufficientStorageError.status or find_write_failure(error):
            is_needed = watch_disk(self._directory)
        else:
            return None
        with self._copying:
            try:
                self._copy = self._copy or _StoreCopy(self._directory, self._timeout_s, is_needed)
            except StartupError as copy_error:
                raise StartupError(f"{error}; {copy_error}") from copy_error
            return self._copy

    def _close_copy(self) -> None:
        with self._copying:
            copy, self._copy = self._copy, None
            if copy is not None:
                copy.close()

    def _request_owner(self, *arguments: Any, **options: Any) -> bytes:
        for _ in range(_ATTEMPTS):
            server, transport = self._current()
            try:
                return transport.request(*arguments, **options)
            except ObserverError as error:
                if error.status is None and server.pid is not None:
                    check_not_suspended(self._directory, server.pid)
                # A server that leaves first answers what it has begun, so this request was not carried out.
                if error.status is not None or self._running() == server:
                    raise
        raise busy(self._directory)

    def close(self) -> None:
        self._close_copy()
        if self._owner is not None:
            self._owner[1].close()
        if self._private is not None:
            self._private.stop()

    def _current(self) -> tuple[home.LocalServer, Transport]:
        with self._choosing:
            server = self._find_or_start()
            if self._owner is None or self._owner[0] != server:
                if self._owner is not None:
                    self._owner[1].close()
                self._owner = server, Transport(server.url, server.token, str(self._directory), self._timeout_s)
            self.url = server.url
            return self._owner

    def _running(self) -> home.LocalServer | None:
        if self._private is not None and not self._private.leaving.is_set():
            return self._private.address
        return home.local_server(str(self._directory))

    def _find_or_start(self) -> home.LocalServer:
        deadline, next_scan = time.monotonic() + _OWNER_WAIT_S, time.monotonic() + _SCAN_INTERVAL_S
        while (server := self._running()) is None:
            elsewhere = home.announced_server(str(self._directory))
            if elsewhere and elsewhere.host != home.host_name() and not elsewhere.private:
                raise StoreBusyError(f"{busy(self._directory)}; run this there, or pass --url")
            if time.monotonic() > deadline:
                raise busy(self._directory)
            # A private server on another host cannot be reached, so it is asked to give way.
            if not is_wanted(self._directory) and (elsewhere or not is_owned(self._directory)):
                with contextlib.suppress(StoreBusyError):
                    return self._start_private()
            if time.monotonic() > next_scan:
                check_not_suspended(self._directory)
                next_scan = time.monotonic() + _SCAN_INTERVAL_S
            time.sleep(_POLL_S)
        if server.pid is not None:
            check_not_suspended(self._directory, server.pid)
        return server

    def _start_private(self) -> home.LocalServer:
        try:
            self._private = _PrivateServer(self._directory)
        except StartupError as error:
            if find_write_failure(error) == "full":
                raise ObserverError(str(error), InsufficientStorageError.status) from error
            raise
        return self._private.address


def _watch_suspension(directory: Path, pid: int) -> Callable[[], bool]:
    def is_suspended() -> bool:
        try:
            check_not_suspended(directory, pid)
        except OwnerSuspendedError:
            return True
        return False

    return is_suspended


class _StoreCopy:
    """A private server on a temporary copy of the directory's store. Nothing that is written to it is kept."""

    def __init__(self, directory: Path, timeout_s: float, is_needed: Callable[[], bool]) -> None:
        self.is_needed = is_needed
        with contextlib.ExitStack() as stack:
            self.directory = stack.enter_context(copy_store(directory))
            server = _PrivateServer(self.directory, followed_directory=directory)
            stack.callback(server.stop)
            self.transport = Transport(server.address.url, server.address.token, str(self.directory), timeout_s)
            stack.callback(self.transport.close)
            self.close = stack.pop_all().close


class _PrivateServer:
    def __init__(self, directory: Path, followed_directory: Path | None = None) -> None:
        from observer_server.serving import listening
        from observer_server.settings import load_settings

        # Its token dies with it, and nothing that is set for `observer serve` opens it wider.
        token, write_token, read_token = (secrets.token_urlsafe(32) for _ in range(3))
        tokens = {"token": token, "write_token": write_token, "read_token": read_token}
        settings = load_settings(
            dir=directory, host="127.0.0.1", port=0, no_auth=False, root_path="", workers=1, **tokens
        )
        if followed_directory is not None:
            settings.journals = [*settings.journals, followed_directory]
        self._resources = contextlib.ExitStack()
        self._ready = self._resources.enter_context(listening(settings, private=True))
        self.address = home.LocalServer(self._ready.url, home.host_name(), token, private=True)
        self.leaving = threading.Event()
        self._thread = threading.Thread(target=self._host, args=[directory], name="observer-private", daemon=True)
        self._thread.start()
        # A client that is never closed must still give the store up cleanly.
        atexit.register(self.stop)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self.leaving.set()
        self._thread.join()

    def _host(self, directory: Path) -> None:
        with self._resources:
            answering = threading.Thread(target=self._ready.run, name="observer-http", daemon=True)
            answering.start()
            while not self.leaving.wait(_POLL_S * 4):
                if is_wanted(directory) or not answering.is_alive():
                    self.leaving.set()
            self._ready.server.should_exit = True
            answering.join()
