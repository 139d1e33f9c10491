"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from observer_server.errors import StartupError

Dir = Annotated[Path | None, typer.Option("--dir", help="The data directory. Default: OBSERVER_DIR, else the user's.")]
Url = Annotated[str | None, typer.Option("--url", help="The server. Default, without --dir: OBSERVER_URL.")]
DatabaseUrl = Annotated[
    str | None,
    typer.Option("--database-url", help="PostgreSQL. Default: OBSERVER_DATABASE_URL, else SQLite in the directory."),
]


def file_to_write(text: str) -> Path:
    """`Path` would drop a last slash, and so make a file where a directory was meant."""
    path = os.path.expanduser(text)
    if not os.path.basename(path) and not os.path.isdir(path):
        raise StartupError(f"there is no directory {text!r}")
    return Path(path)
