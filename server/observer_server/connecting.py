"""Which store a command works on."""

from observer import Client, home
from observer.directory import DirectoryTransport
from observer.transport import check_url
from observer_server.errors import InvalidError


def chosen_url(url: str | None, dir: home.PathArgument | None) -> str | None:
    """Return None for the data directory. An empty `url` is rejected: it is usually an unset shell variable."""
    url = home.resolve_url(url, use_environment=dir is None) or url
    try:
        return None if url is None else check_url(url)
    except ValueError as error:
        raise InvalidError(str(error)) from None


def connect(url: str | None = None, dir: home.PathArgument | None = None, *, create: bool = False) -> Client:
    """Unless it may `create` a store, a `dir` must hold one, or journals."""
    if address := chosen_url(url, dir):
        return Client(address, dir=dir)
    return _OfDirectory(home.data_dir(dir), must_exist=dir is not None and not create)


class _OfDirectory(Client):
    def __init__(self, directory: str, *, must_exist: bool) -> None:
        self._transport = DirectoryTransport(directory, 60.0, must_exist=must_exist)
