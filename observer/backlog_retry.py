"""Repeats a request while the server ingests the local journals that it needs, with progress on a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable

from observer.transport import ObserverError

_RETRY_INTERVAL_S = 0.05
_ERASE_LINE = "\r\x1b[K"


def retry_during_backlog(send_request: Callable[[], bytes], timeout_s: float) -> bytes:
    """Retry after each 503 with `Retry-After: 0`, until its message has shown no progress for `timeout_s`."""
    message, deadline = None, 0.0
    try:
        while True:
            try:
                return send_request()
            except ObserverError as error:
                if (error.status, error.retry_after_s) != (503, 0):
                    raise
                if str(error) != message:
                    message, deadline = str(error), time.monotonic() + timeout_s
                    _show_progress(f"observer: {message.partition(': ')[2]}")
                elif time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_INTERVAL_S)
    finally:
        if message is not None:
            _show_progress("")


def _show_progress(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None and sys.stderr.isatty():
            sys.stderr.write(_ERASE_LINE + line)
            sys.stderr.flush()
