"""What gathers several calls into one record. It is closed on time, and at a flush, a checkpoint or a resume."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from observer.session import Session


class Windows(Protocol):
    def close_old(self) -> None: ...

    def flush(self) -> None: ...


def windows_of[W: Windows](session: "Session", kind: str, make: Callable[["Session"], W]) -> W:
    """The run's own, made on first use by whichever thread comes first."""
    if kind not in session.windows:
        fresh = make(session)
        if session.windows.setdefault(kind, fresh) is fresh:
            session.pulse.chores.append(fresh.close_old)
    windows: W = session.windows[kind]
    return windows
