"""The data directory and its files are the owner's alone."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from observer import home
from observer.journal.segments import journals_root
from observer.journal.writer import make_private_dirs
from observer_server.errors import StartupError

DATABASE_FILE = "observer.db"
_OUR_NAMES = ("journals", "used-ids", DATABASE_FILE, home.TOKEN_FILE, "server.", home.ADDRESS_LOCK_FILE, "lost+found")


@contextlib.contextmanager
def using(directory: Path) -> Iterator[None]:
    """Says in one line why the directory cannot be used."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot use {directory} as the data directory: {error.strerror or error}") from error


def secure_directory(directory: Path) -> None:
    make_private_dirs(str(directory))
    names = os.listdir(directory)
    # A directory that also holds other things, such as a project's, is not ours to close. Our files in it are.
    if all(name.startswith(_OUR_NAMES) for name in names) and not directory.stat().st_mode & stat.S_ISVTX:
        _close_to_others(directory)
    for path in (Path(journals_root(str(directory))), *directory.glob(f"{DATABASE_FILE}*")):
        _close_to_others(path)


def create_private(path: Path, data: bytes = b"") -> bool:
    """False if the file exists."""
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
    except FileExistsError:
        return False
    return True


def replace_private(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    try:
        create_private(draft, data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def stored_token(directory: Path) -> str:
    """The directory's own token, made on first use."""
    import filelock

    from observer_server.settings import check_token

    path = directory / home.TOKEN_FILE
    with using(directory):
        secure_directory(directory)
        # `observer serve & observer token` must agree on one token.
        with filelock.FileLock(f"{path}.lock", mode=0o600):
            if not path.exists() or not path.read_bytes().strip():
                replace_private(path, f"{secrets.token_urlsafe(32)}\n".encode())
        if hasattr(os, "geteuid") and path.stat().st_uid not in (os.geteuid(), 0) and os.geteuid() != 0:
            raise StartupError(f"{path} belongs to another user, who could sign in with it: choose another --dir")
        _close_to_others(path)
        try:
            return check_token(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            cause = "is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)
            raise StartupError(f"the token in {path} {cause}; delete the file to get a new one") from None


def _close_to_others(path: Path) -> None:
    # What is missing needs nothing, and what is another user's, such as a mounted volume, cannot be changed.
    with contextlib.suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)
