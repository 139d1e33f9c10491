"""The `observer` command. Every module here that has `register(app)` adds its commands.

Those modules import what is heavy inside their commands, so that each command pays only for itself.
"""

import atexit
import gc
import importlib
import io
import pkgutil
import sys
from typing import Annotated

import typer

from observer.summary import terminal_text
from observer.transport import ObserverError
from observer.version import __version__
from observer_server.cli.failures import exit_status, explained
from observer_server.errors import InvalidError, ServiceError, StartupError

_ALLOCATIONS_PER_COLLECTION = 50_000


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Training telemetry: is it learning, where does the time go, and which run is best."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    for module in pkgutil.iter_modules(__path__):
        if register := getattr(importlib.import_module(f"{__name__}.{module.name}"), "register", None):
            register(app)
    return app


def main() -> None:
    # With PYTHONUNBUFFERED, Python drops the rest of a write that a signal such as Ctrl-Z cuts short.
    if isinstance(raw := getattr(sys.stdout, "buffer", None), io.FileIO) and sys.stdout is sys.__stdout__:
        sys.stdout = open(raw.fileno(), "w", buffering=1, closefd=False)  # noqa: SIM115 - open until exit.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Most of what a command allocates is imported code, which is not worth searching for garbage, least of all at exit.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    try:
        build_app()(prog_name="observer")
    except UnicodeEncodeError as error:
        _fail(InvalidError(f"{error.object!r} is not valid UTF-8"))
    except (ObserverError, ServiceError, StartupError) as error:
        _fail(error)


def _fail(error: Exception) -> None:
    typer.echo(f"observer: {terminal_text(explained(error))}", err=True)
    sys.exit(exit_status(error))
