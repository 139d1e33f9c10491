"""`observer sync`: deliver the journals that their runs left behind."""

import contextlib
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from observer import home
from observer.journal import segments
from observer.journal.backlog import JOURNAL_REFUSED, Outcome, Upload, find_journals, is_users_own
from observer.journal.reassignment import reassign_journal
from observer.journal.records import Header
from observer.limits import check_id
from observer.summary import terminal_text
from observer.transport import ObserverError, Transport, check_url
from observer_server.cli.failures import FAILED, SOME_LOST, explained
from observer_server.cli.options import Dir


class _Job(NamedTuple):
    directory: str
    header: Header
    url: str
    size: int


class _Sync:
    def __init__(self, data_dir: str, url: str | None, usual_url: str | None, patience_s: float) -> None:
        self.waiting = self.damaged = self.local = 0
        self._data_dir, self._url, self._usual_url, self._patience_s = data_dir, url, usual_url, patience_s
        self._given_up: dict[str, Outcome] = {}

    def plan(self, directory: str) -> _Job | None:
        try:
            header, extent = segments.read_header(directory), segments.read_extent(directory)
            if header is None:
                if extent.end > extent.start:
                    self.damaged += 1
                    _say(f"{directory}: too damaged to tell which run it belongs to")
                return None
            url = self._url or self._own_server(directory, header)
        except (OSError, ValueError) as error:
            # A run that has just delivered everything takes its journal away.
            if os.path.exists(directory):
                self.waiting += 1
                _say(f"{directory}: not sent: {error}")
            return None
        self.local += url is None
        return None if url is None else _Job(directory, header, url, extent.end - extent.start)

    def _own_server(self, directory: str, header: Header) -> str | None:
        """Anyone can write an address into a journal, so the user's word must stand behind it as well."""
        if header.destination is None:
            return None
        url = check_url(header.destination)
        if url == self._usual_url:
            return url
        # A journal that was copied from elsewhere has a new owner, so the token also asks where it lies.
        at_home = os.path.dirname(directory) == os.path.realpath(segments.journals_root(self._data_dir))
        may_have_token = not os.environ.get("OBSERVER_TOKEN") or (at_home and self._usual_url is None)
        if may_have_token and is_users_own(directory):
            return url
        command = shlex.join(["observer", "sync", "--url", url, directory])
        raise ValueError(f"only the journal names {url}. If you trust that server with your token, run: {command}")

    def send(self, job: _Job, on_progress: Callable[[int], None], *, delete: bool) -> None:
        outcome = self._given_up.get(job.url)
        if outcome is None:
            transport = Transport(job.url, None, self._data_dir, self._patience_s)
            with contextlib.closing(transport):
                try:
                    upload = Upload(job.directory, job.header, transport, self._patience_s)
                    outcome = upload.run(on_progress, delete=delete or job.url == job.header.destination)
                except FileNotFoundError:
                    return
                except (OSError, ValueError) as error:
                    outcome = Outcome(error=OSError(str(error)))
        if isinstance(outcome.error, ObserverError) and outcome.error.status not in JOURNAL_REFUSED:
            self._given_up[job.url] = Outcome(error=outcome.error)
        self.waiting += outcome.error is not None
        self.damaged += bool(outcome.lost)
        _say(f"run {job.header.run}: {_describe(job, outcome)}")


def _describe(job: _Job, outcome: Outcome) -> str:
    from rich.filesize import decimal

    if outcome.error is not None:
        parts = [explained(outcome.error), f"the rest waits in {job.directory}"]
    elif outcome.run_deleted:
        parts = [f"it was deleted on {job.url}, which wants no more of it"]
    else:
        parts = [f"sent {decimal(outcome.sent_bytes)} to {job.url}" if outcome.sent_bytes else f"already on {job.url}"]
    if outcome.lost:
        parts.append("lost " + ", ".join(f"{count:,} {reason}" for reason, count in sorted(outcome.lost.items())))
    if outcome.error is None and not outcome.writer_done:
        parts.append("its process may still be running, so the journal is kept")
    elif outcome.error is None and not outcome.deleted and job.url != job.header.destination:
        parts.append(f"the journal is kept for {job.header.destination or 'local use'}")
    return "; ".join([*parts, *outcome.notes])


def _say(line: str) -> None:
    # Plain `print` finds the stream that the progress bar has put in place, and so keeps above the bar.
    print(terminal_text(line), flush=True)  # noqa: T201


def _checked(url: str | None, source: str) -> str | None:
    try:
        return None if url is None else check_url(url)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=source) from None


def _reassign_journals(directories: list[str], run_id: str) -> list[str]:
    """Return the directories of the journals, which now belong to `run_id`."""
    try:
        check_id(run_id)
        headers = {directory: header for directory in directories if (header := segments.read_header(directory))}
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--id") from None
    if len(runs := sorted({f"{header.run} ({header.project})" for header in headers.values()})) != 1:
        found = ", ".join(runs[:5]) or "none"
        raise typer.BadParameter(f"PATH must hold journals of one run and project; found {found}", param_hint="--id")
    reassigned = []
    for directory, header in headers.items():
        try:
            reassigned.append(directory if header.run == run_id else reassign_journal(directory, header, run_id))
        except (OSError, ValueError) as error:
            raise ObserverError(f"cannot move {directory} to run {run_id!r}: {error}") from None
        _say(f"run {run_id}: its journal is {reassigned[-1]}")
    return reassigned


def sync(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH",
            exists=True,
            file_okay=False,
            help="Journals, folders of them or data directories. Default: --dir.",
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Send all of them here, even those that are local or meant for another server.")
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="First move the journals in PATH to this run id, as after a project conflict.")
    ] = None,
    dir: Dir = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="With --url, also delete the local and redirected ones once delivered.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=1e6, help="Give up on a server after so many seconds without progress.")
    ] = 30.0,
) -> None:
    """Send the journals that were not delivered, each to its own server.

    Exits with 0 if all arrived, 1 if some still wait, and 3 if all arrived but for what is damaged or missing.
    """
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    data_dir = home.data_dir(dir)
    if dir is not None and not paths and not os.path.isdir(data_dir):
        raise typer.BadParameter(f"there is no directory {data_dir!r}", param_hint="--dir")
    if id is not None and not paths:
        raise typer.BadParameter("name the journals to move as PATH", param_hint="--id")
    usual_url = None if url else _checked(home.resolve_url(None), "OBSERVER_URL")
    work = _Sync(data_dir, _checked(url, "--url"), usual_url, timeout)
    try:
        directories = find_journals(map(str, paths) if paths else filter(os.path.exists, [data_dir]))
    except OSError as error:
        raise ObserverError(f"cannot read {error.filename}: {error.strerror}") from None
    if id is not None:
        directories = _reassign_journals(directories, id)
    jobs = [job for directory in directories if (job := work.plan(directory))]
    console = Console()
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=not (jobs and console.is_terminal)) as progress:
        task, done = progress.add_task("Sending", total=sum(job.size for job in jobs)), 0

        def show(sent: int) -> None:
            progress.update(task, completed=done + sent)

        for job in jobs:
            work.send(job, show, delete=delete)
            done += job.size
            show(0)
    if work.local:
        _say(f"local journals left alone: {work.local:,}. `observer serve` reads them, and --url sends them elsewhere")
    elif not jobs and not work.waiting and not work.damaged:
        _say(f"nothing waits in {', '.join(map(str, paths or [Path(data_dir)]))}")
    raise typer.Exit(FAILED if work.waiting else SOME_LOST if work.damaged else 0)


def register(app: typer.Typer) -> None:
    app.command()(sync)
