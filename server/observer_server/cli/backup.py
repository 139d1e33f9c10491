"""`observer backup` and `observer restore`."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from observer_server.cli.confirmation import Yes, confirm, counted
from observer_server.cli.options import DatabaseUrl, Dir, file_to_write
from observer_server.cli.serve import load_settings
from observer_server.errors import InvalidError, StartupError
from observer_server.private_files import DATABASE_FILE, create_private, using

if TYPE_CHECKING:
    from observer_server.settings import Settings


def backup(
    target: Annotated[str, typer.Argument(metavar="FILE", help="A new file, or a directory in which to make one.")],
    dir: Dir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Write one consistent copy of the store. The server and its jobs carry on meanwhile."""
    from rich.filesize import decimal

    from observer_server.local import DirectoryClient
    from observer_server.store import backups, opening

    settings, file = _settings(dir, database_url), file_to_write(target)
    if os.path.isdir(file):
        file /= time.strftime("observer-%Y%m%dT%H%M%SZ.backup", time.gmtime())
    if os.path.lexists(file):
        raise StartupError(f"{file} exists, and a backup replaces nothing")
    with contextlib.ExitStack() as stack:
        source_url = settings.database
        if settings.uses_sqlite:
            if not any(os.path.exists(settings.dir / name) for name in (DATABASE_FILE, "journals")):
                raise StartupError(f"{settings.dir} holds no Observer store")
            source_url = stack.enter_context(DirectoryClient(settings.dir)).prepare_database()
        with _draft_of(file) as draft, opening.startup_failures(settings.database, f"write {file} from"):
            runs = backups.write_backup(source_url, draft)
            draft.replace(file)
    source, size = opening.describe(settings.database), decimal(file.stat().st_size)
    typer.echo(f"Backed up {counted(runs, 'run')} from {source} to {file} ({size})")


def restore(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="What `observer backup` wrote, from either kind of database.")
    ],
    dir: Dir = None,
    database_url: DatabaseUrl = None,
    yes: Yes = False,
) -> None:
    """Replace the store with a backup. Stop the server first; jobs may carry on."""
    from observer_server.store import backups, opening

    settings = _settings(dir, database_url)
    runs = counted(backups.runs_in_backup(file), "run")
    with opening.startup_failures(settings.database):
        place = opening.describe(settings.database)
        if settings.uses_sqlite:
            _restore_file(file, settings.dir, f"Replace {place} with the backup's {runs}?", yes)
        else:
            if present := backups.runs_in_postgres(settings.database):
                confirm(f"Replace the {counted(present, 'run')} in {place} with the backup's {runs}?", yes)
            backups.restore_to_postgres(file, settings.database)
    typer.echo(f"Restored {runs} to {place}")


def _settings(dir: Path | None, database_url: str | None) -> "Settings":
    settings = load_settings(dir=dir, database_url=database_url, workers=1)
    if dir is not None and not settings.uses_sqlite:
        source = "OBSERVER_DATABASE_URL" if database_url is None else "--database-url"
        raise InvalidError(f"--dir and {source} name two different stores: leave one of them out")
    return settings


def _restore_file(file: Path, directory: Path, question: str, yes: bool) -> None:
    from observer_server.ownership import owning
    from observer_server.store.backups import restore_to_file

    store = directory / DATABASE_FILE
    aside = directory / f"{DATABASE_FILE}.replaced-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.getpid()}"
    with owning(directory), using(directory), _draft_of(store) as draft:
        if in_use := store.stat().st_size > 0:
            confirm(question, yes)
        restore_to_file(file, draft)
        # A log left by a crash belongs to the old file, and would corrupt the new one.
        for suffix in ("-wal", "-shm", "-journal", ""):
            old = Path(f"{store}{suffix}")
            if in_use and old.exists():
                old.replace(f"{aside}{suffix}")
            old.unlink(missing_ok=True)
        draft.replace(store)
    if in_use:
        typer.echo(f"The old store is now {aside}")


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """An empty private file beside `path`, so that nothing half written ever has the real name."""
    draft = path.with_name(f"{path.name}.partial-{os.urandom(4).hex()}")
    try:
        create_private(draft)
        yield draft
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def register(app: typer.Typer) -> None:
    app.command()(backup)
    app.command()(restore)
