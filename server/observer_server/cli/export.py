"""`observer export`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from observer_server.cli.options import Dir, Url, file_to_write
from observer_server.cli.reading import checked_id, reading
from observer_server.errors import InvalidError, NotFoundError, StartupError

if TYPE_CHECKING:
    from observer.client import Client, StepFilter


class Format(StrEnum):
    csv = "csv"
    jsonl = "jsonl"
    trace = "trace"


_BY_ENDING = {".csv": Format.csv, ".jsonl": Format.jsonl, ".ndjson": Format.jsonl, "trace.json": Format.trace}


def export(
    ids: Annotated[list[str], typer.Argument(metavar="RUN_ID", help="One run or several.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", show_default=False, help="Default: standard output.")
    ] = "-",
    format: Annotated[
        Format | None,
        typer.Option("--format", "-f", help="Default: by the ending .csv, .jsonl or trace.json; csv if there is none."),
    ] = None,
    metric: Annotated[list[str] | None, typer.Option("--metric", "-m", help="Only this one. Repeat for more.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Default: every rank.")] = None,
    from_step: Annotated[int | None, typer.Option(help="The first step to include.")] = None,
    to_step: Annotated[int | None, typer.Option(help="The last step to include.")] = None,
    superseded: Annotated[bool, typer.Option("--superseded", help="Also include what a resume hid.")] = False,
    url: Url = None,
    dir: Dir = None,
) -> None:
    """Write metrics as CSV or JSON Lines, or operator steps as a Chrome trace."""
    for id in ids:
        checked_id(id)
    ids = list(dict.fromkeys(ids))
    path = None if output == "-" else file_to_write(output)
    format = format or _format_of(path)
    if format is Format.trace and metric:
        raise InvalidError("a trace holds operator steps and no metrics: leave out --metric, or use --format jsonl")
    if from_step is not None and to_step is not None and from_step > to_step:
        raise InvalidError(f"--from-step {from_step} is after --to-step {to_step}")
    where: StepFilter = {"rank": rank, "from_step": from_step, "to_step": to_step, "superseded": superseded}
    from observer_server.cli.formats import points

    with reading(url, dir) as client:
        # Every run and metric is looked up before the first byte is written.
        if format is Format.trace:
            blocks = _trace(client, ids, where)
        else:
            pages = {id: client.pages(id, metric or None, **where) for id in ids}
            on_terminal = path is None and sys.stdout.isatty()
            blocks = points.csv_blocks(pages, on_terminal) if format is Format.csv else points.jsonl_blocks(pages)
        with _opened(path) as file:
            file.writelines(blocks)


def _format_of(path: Path | None) -> Format:
    if path is None or not path.suffix:
        return Format.csv
    for ending, format in _BY_ENDING.items():
        if path.name.lower().endswith(ending):
            return format
    raise InvalidError(f"{path.name} names no format: end it in one of {', '.join(_BY_ENDING)}, or pass --format")


def _trace(client: "Client", ids: list[str], where: "StepFilter") -> Iterator[bytes]:
    from observer_server.cli.formats.chrome_trace import trace_blocks

    runs = {}
    for id in ids:
        steps = client.trace(id, **where)
        if (first := next(steps, None)) is None:
            raise NotFoundError(
                f"run {id!r} has no operator step to trace; `observer sampling` can ask a live run for some"
            )
        runs[id] = chain([first], steps)
    return trace_blocks(runs)


@contextlib.contextmanager
def _opened(output: Path | None) -> Iterator[BinaryIO]:
    """A file appears whole or not at all, so a failed export leaves an earlier one as it was."""
    if output is None:
        yield sys.stdout.buffer
        return
    try:
        if output.exists() and not output.is_file():
            with output.open("wb") as file:
                yield file
            return
        target = output.resolve()
        draft = target.with_name(f".observer-export-{os.urandom(6).hex()}")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror}") from None


def register(app: typer.Typer) -> None:
    app.command()(export)
