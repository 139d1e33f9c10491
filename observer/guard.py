"""The one boundary between our faults and the training job."""

import threading
from types import TracebackType

from observer.redaction.text import redact_text

_MAX_DISTINCT_WARNINGS = 100


def warn(message: str) -> None:
    # Not `warnings`, which raises under -W error. Imported late because most runs never warn.
    import logging

    logging.getLogger("observer").warning("observer: %s", redact_text(message))


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # noqa: BLE001 - its __str__ is the user's code.
        return type(error).__name__


class Guard:
    """Counts what a run could not record, by reason, and warns once for each cause.

    As a context it absorbs any `Exception` from our own code. Ctrl-C and `SystemExit` pass through.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._dropped: dict[str, int] = {}
        self._warned: set[tuple[str, str]] = set()

    @property
    def dropped(self) -> dict[str, int]:
        return self._dropped.copy()

    def drop(self, reason: str, message: str, *, count: int = 1, subject: str = "") -> None:
        with self._lock:
            self._dropped[reason] = self._dropped.get(reason, 0) + count
        self.warn_once(reason, message, subject=subject)

    def warn_once(self, reason: str, message: str, *, subject: str = "") -> None:
        # Past the cap only new reasons speak, so a loop over bad names cannot flood the log.
        key = (reason, subject if len(self._warned) < _MAX_DISTINCT_WARNINGS else "")
        if key not in self._warned:
            self._warned.add(key)
            warn(message)

    def absorb(self, error: Exception) -> None:
        message = f"a measurement failed and training goes on: {describe(error)}"
        self.drop("internal_error", message, subject=type(error).__name__)

    def reset_lock(self) -> None:
        """For a forked child, where the thread that held the lock no longer exists."""
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.absorb(error)
            return True
        return False
