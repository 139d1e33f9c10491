"""Takes in requests within the limits, and turns away what there is no room for. Routes get a whole, unpacked body."""

import asyncio
import codecs
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from observer.limits import MAX_REQUEST_BYTES, MAX_UNPACKED_BYTES
from observer_server.api import PREFIX
from observer_server.api.access import OPEN_PATHS
from observer_server.api.failures import answer_to
from observer_server.api.prefix import route_path
from observer_server.api.response_budget import ResponseBudget
from observer_server.errors import BusyError, InvalidError, ServiceError, TooLargeError

MAX_BYTES_IN_FLIGHT = 128 << 20
# Apart, so that a crowd of dashboards cannot shut out the jobs.
MAX_IN_FLIGHT = {"reads": 256, "writes": 1024}
STALL_S = 30.0

_UNPACK_SLICE_BYTES = 1 << 20
# What curl, wget and fetch call a body when they are not told.
_DEFAULT_TYPES = (b"", b"application/x-www-form-urlencoded", b"text/plain")


class _StalledError(ServiceError):
    status = 408


class _EncodingError(ServiceError):
    status = 415


class Intake:
    """Its counts need no lock: only the event loop touches them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests: Counter[str] = Counter()
        self._room = _Room()
        self._response_budget = ResponseBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (path := route_path(scope)) in OPEN_PATHS:
            return await self._app(scope, receive, send)
        kind = "reads" if scope["method"] in ("GET", "HEAD") else "writes"
        body = _Body(self._room, receive)
        self._requests[kind] += 1
        try:
            try:
                if self._requests[kind] > MAX_IN_FLIGHT[kind]:
                    raise BusyError(f"the server is busy with {MAX_IN_FLIGHT[kind]:,} {kind}")
                if kind == "writes":
                    headers = dict(scope["headers"])
                    await body.take_in(headers)
                    if path != f"{PREFIX}/ingest":
                        body.take_as_json(scope, headers)
                else:
                    return await self._response_budget.serve(self._app, scope, receive, send)
            except ClientDisconnect:
                return None
            except ServiceError as error:
                return await answer_to(error)(scope, receive, send)
            return await self._app(scope, body.receive, send)
        finally:
            self._requests[kind] -= 1
            body.release()


class _Room:
    taken_bytes = 0


class _Body:
    def __init__(self, room: _Room, receive: Receive) -> None:
        self._room, self._receive = room, receive
        self._reserved = 0
        self._data: bytes | None = None

    async def receive(self) -> Message:
        data, self._data = self._data, None
        return await self._receive() if data is None else {"type": "http.request", "body": data}

    async def take_in(self, headers: Mapping[bytes, bytes]) -> None:
        encoding = headers.get(b"content-encoding", b"identity").strip().lower()
        if encoding not in (b"identity", b"gzip", b"x-gzip"):
            raise _EncodingError("Content-Encoding must be gzip, or be left out", "content-encoding")
        self._expect(int(headers.get(b"content-length", 0)))
        # One buffer, since a list of tiny chunks would weigh many times their bytes.
        data, more = bytearray(), True
        while more:
            try:
                async with asyncio.timeout(STALL_S):
                    message = await self._receive()
            except TimeoutError:
                raise _StalledError(f"no more of the body came for {STALL_S:g} seconds", "body") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            data += message.get("body", b"")
            more = message.get("more_body", False)
            self._expect(len(data))
        self._data = bytes(data if encoding == b"identity" else await self._unpack(data))

    def take_as_json(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        """The label guards nothing here, as pages of other origins are refused before this."""
        self._data = (self._data or b"").removeprefix(codecs.BOM_UTF8)
        if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() in _DEFAULT_TYPES:
            scope["headers"] = list((headers | {b"content-type": b"application/json"}).items())

    def release(self) -> None:
        self._room.taken_bytes -= self._reserved

    def _expect(self, size_bytes: int) -> None:
        if size_bytes > MAX_REQUEST_BYTES:
            raise TooLargeError(f"the request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB: send less", "body")
        self._reserve(size_bytes)

    def _reserve(self, size_bytes: int) -> None:
        if (more := size_bytes - self._reserved) > 0:
            if self._room.taken_bytes + more > MAX_BYTES_IN_FLIGHT:
                raise BusyError(f"the server is busy with {MAX_BYTES_IN_FLIGHT >> 20} MiB of requests")
            self._room.taken_bytes += more
            self._reserved = size_bytes

    async def _unpack(self, packed: bytearray) -> bytearray:
        unpacked = bytearray()
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file:
                # On a thread, since a long run of empty members is work that yields no slice.
                while part := await asyncio.to_thread(file.read, _UNPACK_SLICE_BYTES):
                    if len(unpacked) + len(part) > MAX_UNPACKED_BYTES:
                        limit = f"{MAX_UNPACKED_BYTES >> 20} MiB"
                        raise TooLargeError(f"unpacked, the request is over the limit of {limit}: send less", "body")
                    self._reserve(len(packed) + len(unpacked) + len(part))
                    unpacked += part
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidError(f"body: not intact gzip: {error}", "body") from None
        return unpacked
