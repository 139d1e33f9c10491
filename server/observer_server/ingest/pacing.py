"""Asks writers to send less often while they crowd the server, since a request costs far more than its points."""

import time
from collections.abc import Callable

_FULL_CPU_SHARE = 0.9
"""The interpreter has one core, and the rest of it is for queries."""
_FULL_WAIT_S = 0.25
"""A longer wait for the commit means that the database is behind."""
# Below this rate, whatever keeps the server busy is not the number of requests.
_FEW_REQUESTS_PER_S = 200
_SHORTEST_S = 1.0
# No longer than a heartbeat, so that commands still arrive within two.
_LONGEST_S = 5.0
_WINDOW_S = 2.0


class Pacer:
    """Only the event loop calls it."""

    def __init__(self, now: float, cpu_clock: Callable[[], float] = time.process_time) -> None:
        self._cpu_clock = cpu_clock
        self._pause_s = _SHORTEST_S
        self._start_window(now)

    def pause_s(self, began: float, now: float) -> float:
        """Count a request that is being answered, and return how long its writer should wait before the next."""
        self._requests += 1
        self._waited_s += now - began
        elapsed_s = now - self._window_start
        if elapsed_s >= _WINDOW_S:
            cpu_share = (self._cpu_clock() - self._cpu_start_s) / elapsed_s
            load = max(cpu_share / _FULL_CPU_SHARE, self._waited_s / self._requests / _FULL_WAIT_S)
            load = min(load, self._requests / elapsed_s / _FEW_REQUESTS_PER_S, 2)
            # Writers answer to a change only after their pause, so it moves halfway at a time.
            self._pause_s = min(_LONGEST_S, max(_SHORTEST_S, self._pause_s * load**0.5))
            self._start_window(now)
        return self._pause_s

    def _start_window(self, now: float) -> None:
        self._window_start, self._cpu_start_s = now, self._cpu_clock()
        self._requests, self._waited_s = 0, 0.0
