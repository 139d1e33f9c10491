"""Runs the service on a socket."""

import contextlib
import dataclasses
import errno
import ipaddress
import os
import socket
import time
from collections.abc import Callable, Iterator

import uvicorn

from observer import home
from observer_server.api.keys import Keys
from observer_server.api.protocol import BoundedProtocol
from observer_server.app import create_app
from observer_server.errors import StartupError
from observer_server.ownership import announcing, busy
from observer_server.private_files import stored_token
from observer_server.service import Service, open_service
from observer_server.settings import Settings
from observer_server.store.opening import startup_failures

# Longer than a quiet run's heartbeat, so that its connection is reused.
_KEEP_ALIVE_S = 75
_DRAIN_S = 10


class _Server(uvicorn.Server):
    withdraw: Callable[[], None]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Before the port is given up: the owner's clients must not take the token to whoever has it next.
        self.withdraw()
        await super().shutdown(sockets)


@dataclasses.dataclass(frozen=True)
class Listening:
    """A service that is ready: connections queue on its socket until `run` takes them."""

    service: Service
    server: uvicorn.Server
    socket: socket.socket
    url: str
    token: str | None = dataclasses.field(repr=False)
    link: str = dataclasses.field(repr=False)
    """Signs a browser in."""

    def run(self) -> None:
        self.server.run([self.socket])


@contextlib.contextmanager
def listening(
    settings: Settings,
    clock: Callable[[], float] = time.time,
    *,
    private: bool = False,
    listener: socket.socket | None = None,
) -> Iterator[Listening]:
    """A `private` service is for one command's own use."""
    with contextlib.ExitStack() as stack:
        token = _token(settings)
        keys = None if token is None else _keys(token, settings)
        if settings.uses_sqlite and (other := home.announced_server(str(settings.dir))) and not other.private:
            raise busy(settings.dir)
        listener = stack.enter_context(listener or _bind(settings))
        url = _url_of(listener)
        with startup_failures(settings.database):
            service = stack.enter_context(open_service(settings, clock))
        # No root_path here: uvicorn would put it in front of paths that already have it.
        config = uvicorn.Config(
            create_app(service, keys),
            http=BoundedProtocol,
            access_log=False,
            log_config=None,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_DRAIN_S,
        )
        server, announcement = _Server(config), stack.enter_context(contextlib.ExitStack())
        server.withdraw = announcement.close
        if settings.uses_sqlite:
            address = home.LocalServer(url, home.host_name(), token, private, os.getpid())
            announcement.enter_context(announcing(settings.dir, address))
        # After the announcement, whose space the workers could take on a full disk.
        stack.enter_context(service.tending())
        link = f"{url}/#key={keys.browser_key}" if keys else f"{url}/"
        yield Listening(service, server, listener, url, token, link)


def _token(settings: Settings) -> str | None:
    if settings.no_auth:
        return None
    if settings.token is not None:
        return settings.token.get_secret_value()
    if not settings.uses_sqlite:
        raise StartupError("with PostgreSQL, set OBSERVER_TOKEN, so that every replica has the same one")
    return stored_token(settings.dir)


def _keys(token: str, settings: Settings) -> Keys:
    weaker = [secret.get_secret_value() if secret else None for secret in (settings.write_token, settings.read_token)]
    if token in weaker:
        raise StartupError("OBSERVER_WRITE_TOKEN and OBSERVER_READ_TOKEN must differ from the data directory's token")
    return Keys(token, *weaker)


def _bind(settings: Settings) -> socket.socket:
    host, place = settings.host.strip("[]"), f"{settings.host}:{settings.port}"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, settings.port, family, socket.SOCK_STREAM)[0][4]
        if settings.no_auth and not ipaddress.ip_address(address[0]).is_loopback:
            raise StartupError(f"--no-auth is allowed on loopback alone, not on {settings.host}")
        return socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"cannot listen on {place}: that is no address or known host name") from error
    except OSError as error:
        advice = "; choose another with --port" if error.errno == errno.EADDRINUSE else ""
        raise StartupError(f"cannot listen on {place}: {os.strerror(error.errno or 0)}{advice}") from error


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
    return f"http://{host}:{port}" if address.version == 4 else f"http://[{host}]:{port}"
