"""`observer serve` and `observer token`."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from observer_server.cli.options import DatabaseUrl, Dir
from observer_server.errors import InvalidError, StartupError

if TYPE_CHECKING:
    from observer_server.settings import Settings


def load_settings(**given: Any) -> "Settings":
    """For commands, which import the settings only when they run."""
    from observer_server import settings

    return settings.load_settings(**given)


def serve(
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8470. 0 takes any free port.")] = None,
    dir: Dir = None,
    database_url: DatabaseUrl = None,
    journals: Annotated[list[Path] | None, typer.Option(help="Another data directory whose runs to follow.")] = None,
    root_path: Annotated[str | None, typer.Option(help="The prefix that a proxy serves it under.")] = None,
    workers: Annotated[int | None, typer.Option(help="Server processes, on PostgreSQL. Default: 1.")] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Ask for no token. Loopback only.")] = False,
) -> None:
    """Run the service."""
    from observer_server.processes import prepare_process, run_to_the_end, supervise

    prepare_process()
    from observer_server.serving import listening

    settings = load_settings(
        host=host,
        port=port,
        dir=dir,
        database_url=database_url,
        journals=journals or None,
        root_path=root_path,
        workers=workers,
        no_auth=no_auth or None,
    )
    with contextlib.ExitStack() as stack:
        # With several workers too: this migrates once, and says in one line if the service cannot start.
        ready = stack.enter_context(listening(settings))
        typer.echo(f"Observer is serving at {ready.url}")
        # The link holds a key, so it is for a person's eyes and not for a log file.
        if sys.stdout.isatty():
            typer.echo(f"Open {ready.link}")
        if settings.workers == 1:
            run_to_the_end(ready)
        else:
            with ready.socket.dup() as listener:
                stack.close()
                supervise(settings, listener)


def token(
    dir: Dir = None,
    link: Annotated[bool, typer.Option("--link", help="Print the link that signs a browser in.")] = False,
    url: Annotated[str | None, typer.Option(help="The server's address in that link, if a proxy changes it.")] = None,
) -> None:
    """Print the token of the data directory's server."""
    from observer import home
    from observer_server.api.keys import browser_key
    from observer_server.connecting import chosen_url
    from observer_server.private_files import stored_token

    if url is not None and not link:
        raise InvalidError("--url is the address in a link, so it needs --link; no server tells its token")
    settings = load_settings(dir=dir, workers=1)
    server = home.announced_server(str(settings.dir))
    address = f"http://127.0.0.1:{settings.port}"
    if server is not None and not server.private:
        secret, address = server.token, server.url
    elif settings.token:
        secret, address = settings.token.get_secret_value(), chosen_url(None, dir) or address
    elif settings.uses_sqlite:
        secret = stored_token(settings.dir)
    else:
        raise StartupError("a server on PostgreSQL keeps no token: it is the OBSERVER_TOKEN that it was started with")
    if link:
        address = chosen_url(url, settings.dir) or address
        typer.echo(f"{address}/{f'#key={browser_key(secret)}' if secret else ''}")
    elif secret is None:
        raise StartupError(f"the server at {address} runs with --no-auth, so it has no token")
    else:
        typer.echo(secret)


def register(app: typer.Typer) -> None:
    app.command()(serve)
    app.command()(token)
