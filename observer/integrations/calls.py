"""Finds a trainer's call on the stack, for what its hooks do not tell."""

import sys
import threading
from types import FrameType
from typing import Any

from observer import lifecycle
from observer.session import Session


def find(package: str | tuple[str, ...], *functions: str) -> FrameType | None:
    """The innermost call of one of the package's functions on this thread. A package may have several names."""
    packages = (package,) if isinstance(package, str) else package
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__", "").partition(".")[0] in packages:
            break
        frame = frame.f_back
    return frame


def get_variable(call: FrameType | None, name: str) -> Any:
    return None if call is None else call.f_locals.get(name)


def end_at_prompt(session: Session) -> None:
    """A notebook keeps the exception that it has shown, and the process goes on. The run then ends with that one."""
    earlier = getattr(sys, "last_value", None)

    def look() -> None:
        error = getattr(sys, "last_value", None)
        if error is not None and error is not earlier:
            session.close(lifecycle.EXIT_TIMEOUT_S, *lifecycle.outcome(error))

    if hasattr(sys, "ps1") and threading.current_thread() is threading.main_thread():
        session.pulse.chores.append(look)
