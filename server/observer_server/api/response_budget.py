"""Bounds the memory of large responses, which stay in memory for as long as their readers take."""

import asyncio
import threading
import time

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from observer_server.errors import BusyError

SMALL_RESPONSE_BYTES = 256 << 10
MAX_RESERVED_BYTES = 256 << 20
# Together far below the limit on reads in flight, so that small reads always find a slot.
MAX_LARGE_RESPONSES = 64
MAX_WAITING_REQUESTS = 64
# Longer than it takes to disconnect a stalled reader, and shorter than a client's timeout.
WAIT_TIMEOUT_S = 45.0

_POLL_INTERVAL_S = 0.05
_SCOPE_KEY = "observer.reservation"


class _BudgetExceededError(Exception):
    """Not a `ServiceError`, so that it passes the exception handlers and reaches `ResponseBudget.serve`."""


class ResponseBudget:
    def __init__(self) -> None:
        self._reserved_bytes: dict[Reservation, int] = {}
        self._lock = threading.Lock()
        self._waiting_count = 0

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a GET. If its response does not fit, wait without a thread or a snapshot, and run it again."""
        reservation, deadline = Reservation(self), time.monotonic() + WAIT_TIMEOUT_S
        scope[_SCOPE_KEY] = reservation
        try:
            while True:
                try:
                    return await app(scope, receive, send)
                except _BudgetExceededError:
                    self._release(reservation)
                await self._wait_to_reserve(reservation, deadline)
                reservation.size_bytes = 0
        finally:
            self._release(reservation)

    def try_reserve(self, reservation: "Reservation") -> bool:
        """A response that exceeds the whole budget is served when it is the only large one."""
        with self._lock:
            size_bytes = reservation.size_bytes
            if size_bytes <= max(SMALL_RESPONSE_BYTES, self._reserved_bytes.get(reservation, 0)):
                return True
            others = [size for other, size in self._reserved_bytes.items() if other is not reservation]
            if others and (len(others) >= MAX_LARGE_RESPONSES or sum(others) + size_bytes > MAX_RESERVED_BYTES):
                return False
            self._reserved_bytes[reservation] = size_bytes
            return True

    async def _wait_to_reserve(self, reservation: "Reservation", deadline: float) -> None:
        self._waiting_count += 1
        try:
            is_queue_full = self._waiting_count > MAX_WAITING_REQUESTS
            while not self.try_reserve(reservation):
                if is_queue_full or time.monotonic() > deadline:
                    raise BusyError("the server is busy sending other large responses")
                await asyncio.sleep(_POLL_INTERVAL_S)
        finally:
            self._waiting_count -= 1

    def _release(self, reservation: "Reservation") -> None:
        with self._lock:
            self._reserved_bytes.pop(reservation, None)


class Reservation:
    """The memory that one request's response takes. With no `budget` it is never refused."""

    def __init__(self, budget: ResponseBudget | None) -> None:
        self.size_bytes = 0
        self._budget = budget

    def add(self, size_bytes: int) -> None:
        self.ensure(self.size_bytes + size_bytes)

    def ensure(self, total_bytes: int) -> None:
        self.size_bytes = max(self.size_bytes, total_bytes)
        if self._budget is not None and not self._budget.try_reserve(self):
            raise _BudgetExceededError


def get_reservation(request: Request) -> Reservation:
    """A write cannot be run again, so it is outside the budget."""
    return request.scope.get(_SCOPE_KEY) or Reservation(None)
