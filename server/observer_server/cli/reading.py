"""What the commands that read runs have in common: their options, their client and their output."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from observer.limits import check_id
from observer_server.errors import InvalidError, StartupError

if TYPE_CHECKING:
    from observer import Client

# DEL, the C1 controls and the two separators that some readers take for line ends. JSON allows them all unescaped.
_UNSAFE_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")


class By(StrEnum):
    operator = "operator"
    type = "type"
    tree = "tree"


def checked_id(text: str | None) -> str | None:
    try:
        return None if text is None else check_id(text)
    except ValueError as error:
        raise InvalidError(str(error)) from None


RunId = Annotated[str, typer.Argument(metavar="RUN_ID", callback=checked_id, help="As `observer runs` lists it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with every row and no rounding.")]
Everything = Annotated[bool, typer.Option("--all", help="Print every row of each table.")]
Project = Annotated[str | None, typer.Option(help="Only this project's runs.")]
Group = Annotated[str | None, typer.Option(help="Only this group's runs.")]
RollUp = Annotated[By, typer.Option("--by", help="Sum operators by type, or add to each module all beneath it.")]


@contextlib.contextmanager
def reading(url: str | None, dir: Path | None) -> Iterator["Client"]:
    """A client. The command ends quietly if the reader of its output goes away."""
    from observer_server.connecting import connect

    with connect(url, dir) as client:
        try:
            yield client
            sys.stdout.flush()
        except OSError as error:
            # Python flushes once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):
                raise StartupError(f"{error.filename or 'cannot write the output'}: {error.strerror}") from None


def json_text(result: object) -> bytes:
    """As the API spells it, and safe to print on a terminal."""
    from observer.results.strict_json import strict_json

    return _UNSAFE_IN_JSON.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), strict_json(result))


def print_json(result: object) -> None:
    import msgspec

    sys.stdout.write(msgspec.json.format(json_text(result), indent=2).decode() + "\n")
