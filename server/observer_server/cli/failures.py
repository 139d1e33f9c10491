"""How a command words a failure, and the statuses that it exits with."""

from observer_server.errors import InvalidError

FAILED = 1
WRONG_USAGE = 2
SOME_LOST = 3


def explained(error: Exception) -> str:
    """A server speaks of a header, which the user of a command never sees."""
    advice = "; set OBSERVER_TOKEN to what `observer token` prints there" if _http_status(error) == 401 else ""
    return f"{error}{advice}"


def exit_status(error: Exception) -> int:
    """Whether the command or the server found an argument invalid, it is wrong usage."""
    return WRONG_USAGE if _http_status(error) == InvalidError.status else FAILED


def _http_status(error: Exception) -> int | None:
    return getattr(error, "status", None)
