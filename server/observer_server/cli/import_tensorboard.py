"""`observer import tensorboard`."""

import contextlib
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from observer.journal.records import Header
from observer.limits import MAX_NAME_BYTES, check_name
from observer.redaction.text import redact_text
from observer.summary import terminal_text
from observer_server.cli.confirmation import counted
from observer_server.cli.failures import SOME_LOST
from observer_server.cli.options import Dir, Url
from observer_server.errors import InvalidError, StartupError

if TYPE_CHECKING:
    from observer_server.importing.upload import Uploaded


def register(app: typer.Typer) -> None:
    importing = typer.Typer(help="Bring in runs that another tool recorded.", no_args_is_help=True)
    importing.command()(tensorboard)
    app.add_typer(importing, name="import")


def tensorboard(
    logdir: Annotated[
        Path, typer.Argument(metavar="LOGDIR", exists=True, file_okay=False, help="Searched at every depth.")
    ],
    project: Annotated[str | None, typer.Option(help="Default: the directory's name.")] = None,
    group: Annotated[str | None, typer.Option(help="The group of the new runs.")] = None,
    objective: Annotated[
        str | None, typer.Option(help="The tag that makes a run best. Default: a reward or a loss.")
    ] = None,
    maximize: Annotated[
        bool | None, typer.Option("--maximize/--minimize", help="The objective's direction. Default: from its name.")
    ] = None,
    url: Url = None,
    dir: Dir = None,
) -> None:
    """Import the scalars, histograms and hyperparameters of event files. Importing again adds only what is new.

    Exits with 3 if something was unreadable, damaged or left out, and the rest is imported.
    """
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from observer_server.connecting import connect
    from observer_server.importing.objectives import choose_objective, find_series
    from observer_server.importing.upload import list_imported_ids, upload

    try:
        from observer_server.importing.event_files import RUN_ID_PREFIX, find_event_files, read_directory
        from observer_server.importing.layouts import read_runs

        for what, name in {"project": project, "group": group, "objective": objective}.items():
            check_name(name or "", f"--{what}")
    except ModuleNotFoundError as error:
        raise StartupError(str(error)) from None
    except ValueError as error:
        raise InvalidError(str(error)) from None
    if maximize is not None and objective is None:
        raise InvalidError(f"--{'maximize' if maximize else 'minimize'} needs --objective")

    warnings: list[str] = []

    def write_note(message: str) -> None:
        sys.stderr.write(f"observer: {terminal_text(redact_text(message))}\n")

    def warn(message: str) -> None:
        warnings.append(message)
        write_note(message)

    root = logdir.resolve()
    directories = find_event_files(root, warn)
    if not directories:
        raise StartupError(f"no event files (events.out.tfevents.*) under {logdir}")
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    # Redirected, our lines would go to stderr even where stdout is a pipe.
    progress = Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    )
    task = progress.add_task("Importing", total=sum(_size(path) for files in directories.values() for path in files))
    imported = 0
    read_silently = partial(read_directory, warn=lambda _: None, advance=lambda _: None)
    read = partial(read_directory, warn=warn, advance=lambda count: progress.advance(task, count))
    with connect(url, dir, create=True) as client, progress:
        if objective is not None and not any(
            find_series(history, objective) for history in read_runs(directories, root, read_silently, ())
        ):
            raise InvalidError(f"--objective {objective!r} is no tag in the event files under {logdir}")
        for history in read_runs(directories, root, read, list_imported_ids(client, RUN_ID_PREFIX)):
            name = _name_run(history.path, root)
            if not history.scalars and not history.histograms:
                if history.skipped:
                    write_note(f"{name}: no scalars or histograms; {_describe_skipped(history.skipped)}")
                continue
            header = Header(
                run=history.id,
                journal=history.id,
                project=project or _as_name(root.name) or "default",
                name=name,
                group=group,
                started=history.started,
                objective=choose_objective(
                    history, objective, None if maximize is None else "max" if maximize else "min"
                ),
            )
            uploaded = upload(client, history, header, warn)
            imported += 1
            sys.stdout.write(terminal_text(f"{uploaded.id}  {name}: {_describe_upload(uploaded)}") + "\n")
            if history.parent_path is not None:
                parent_name = _name_run(history.parent_path, root)
                remedy = f"Delete {uploaded.id} and import again to join it to {parent_name}"
                write_note(f"{name} was imported as its own run. {remedy}")
    if not imported:
        raise StartupError(f"the event files under {logdir} hold no scalars or histograms")
    if warnings:
        raise typer.Exit(SOME_LOST)


def _describe_upload(uploaded: "Uploaded") -> str:
    parts = [f"{counted(uploaded.points, 'point')}, {uploaded.new_points:,} new"]
    if uploaded.histograms:
        parts.append(f"{counted(uploaded.histograms, 'histogram')}, {uploaded.new_histograms:,} new")
    if uploaded.skipped:
        parts.append(_describe_skipped(uploaded.skipped))
    return "; ".join(parts)


def _describe_skipped(counts: Mapping[str, int]) -> str:
    return "skipped " + ", ".join(counted(count, noun) for noun, count in sorted(counts.items()))


def _name_run(directory: Path, root: Path) -> str:
    return _as_name(root.name if directory == root else directory.relative_to(root).as_posix())


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def _as_name(path: str) -> str:
    """A path may be longer than a name, or no valid Unicode. Its end tells runs apart."""
    return redact_text(path).encode(errors="replace")[-MAX_NAME_BYTES:].decode(errors="ignore")
