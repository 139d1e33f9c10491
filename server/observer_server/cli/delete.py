"""`observer delete`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from observer import home
from observer.summary import terminal_text
from observer_server.cli.confirmation import Yes, confirm, counted
from observer_server.cli.options import Dir, Url

if TYPE_CHECKING:
    from observer_server.removal import Plan, Remover

_RUNS_LISTED = 20


def delete(
    ids: Annotated[list[str], typer.Argument(metavar="RUN_ID", help="One run or several.")],
    url: Url = None,
    dir: Dir = None,
    yes: Yes = False,
) -> None:
    """Delete runs for good, with their local journals."""
    with removing(url, dir) as remover:
        ask_and_remove(remover, remover.plan_delete(ids), yes, spare_revived=False)


@contextlib.contextmanager
def removing(url: str | None, dir: Path | None) -> "Iterator[Remover]":
    from observer_server.connecting import chosen_url, connect
    from observer_server.removal import Remover

    with connect(url, dir) as client:
        yield Remover(client, chosen_url(url, dir), home.data_dir(dir))


def ask_and_remove(remover: "Remover", plan: "Plan", yes: bool, *, spare_revived: bool) -> None:
    for run in plan.runs[:_RUNS_LISTED]:
        label = "/".join(filter(None, (run.project, run.name)))
        typer.echo(terminal_text(f"  {run.id}  {label}  {run.status}, {counted(run.steps, 'step')}"))
    if len(plan.runs) > _RUNS_LISTED:
        typer.echo(f"  and {len(plan.runs) - _RUNS_LISTED:,} more")
    _print_notes(plan)
    if not plan.runs and not plan.journals:
        typer.echo("Nothing to delete")
        return
    confirm(f"Delete {_amount(plan)} of {remover.place}?", yes)
    done = remover.carry_out(plan, spare_revived=spare_revived)
    _print_notes(done)
    typer.echo(f"Deleted {_amount(done)}")


def _print_notes(plan: "Plan") -> None:
    for note in plan.notes:
        typer.echo(terminal_text(note))


def _amount(plan: "Plan") -> str:
    from rich.filesize import decimal

    size = decimal(sum(journal.size_bytes for journal in plan.journals))
    journals = f" and {counted(len(plan.journals), 'local journal')} ({size})" if plan.journals else ""
    return counted(len(plan.runs), "run") + journals


def register(app: typer.Typer) -> None:
    app.command()(delete)
