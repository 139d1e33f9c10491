"""The data directory, and the server that owns it."""

import os
import sys

import msgspec

DEFAULT_PORT = 8470
LOCK_FILE = "server.lock"
ADDRESS_FILE = "server.json"
ADDRESS_LOCK_FILE = "address.lock"
"""Held by the directory's owner while the address file is true, so that one left by a crash is never believed."""
TOKEN_FILE = "token"

PathArgument = str | os.PathLike[str]


def data_dir(given: PathArgument | None = None) -> str:
    """Absolute, so that a later `chdir` in the job moves nothing."""
    chosen = given or os.environ.get("OBSERVER_DIR")
    if not chosen:
        import platformdirs

        chosen = platformdirs.user_data_dir("observer", appauthor=False)
    return os.path.abspath(os.path.expanduser(os.fspath(chosen)))


def resolve_url(url: str | None, *, use_environment: bool = True) -> str | None:
    """Return the server's URL, or None for the data directory. `url=""` overrides OBSERVER_URL as any `url` does."""
    return (os.environ.get("OBSERVER_URL") if url is None and use_environment else url) or None


class LocalServer(msgspec.Struct, frozen=True):
    """The address file, which a server writes once it listens and removes before it stops."""

    url: str
    host: str
    token: str | None = None
    private: bool = False
    """It lives inside a command or a notebook, and may go at any moment."""
    pid: int | None = None

    def __repr__(self) -> str:
        return f"LocalServer({self.url!r} on {self.host!r})"

    def answers_at(self, url: str) -> bool:
        # Whoever has a URL to ask about has loaded this with the transport. A local run never does.
        from urllib.parse import urlsplit

        ours, theirs = urlsplit(self.url), urlsplit(url)
        return (theirs.scheme, theirs.port) == (ours.scheme, ours.port) and theirs.hostname in (
            ours.hostname,
            "localhost",
        )


def host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")


def is_locked(path: str) -> bool:
    """Whether a process holds this lock file. It creates nothing."""
    try:
        with open(path, "rb") as file:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                # Shared, so that two who ask at once do not take each other for the holder.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
    return False


def announced_server(directory: str) -> LocalServer | None:
    """The server, on any host, that holds the directory's lock right now."""
    if not is_locked(os.path.join(directory, ADDRESS_LOCK_FILE)):
        return None
    try:
        with open(os.path.join(directory, ADDRESS_FILE), "rb") as file:
            return msgspec.json.decode(file.read(), type=LocalServer)
    except (OSError, msgspec.DecodeError):
        return None


def local_server(directory: str) -> LocalServer | None:
    """The server on this host that holds the directory's lock right now."""
    server = announced_server(directory)
    return server if server and server.host == host_name() else None
