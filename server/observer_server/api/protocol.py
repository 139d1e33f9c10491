"""Bounds what uvicorn would hold without end: headers, before any token is asked for, and answers that nobody reads."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from observer_server.api.intake import STALL_S
from observer_server.api.responses import problem

MAX_HEADER_BYTES = 256 << 10
_STALL_AT_SHUTDOWN_S = 2.0


class BoundedProtocol(HttpToolsProtocol):
    _gathered_bytes = 0
    _stall_check: asyncio.TimerHandle | None = None
    _is_shutting_down = False

    def data_received(self, data: bytes | memoryview) -> None:
        self._gathered_bytes += len(data)
        super().data_received(data)
        if self._gathered_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            answer = problem(431, f"the headers are over the limit of {MAX_HEADER_BYTES >> 10} KiB", "headers")
            head = b"".join(b"%b: %b\r\n" % pair for pair in (*answer.raw_headers, (b"connection", b"close")))
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\n%b\r\n%b" % (head, bytes(answer.body))
            )
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._gathered_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._gathered_bytes = 0
        super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader()

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._is_shutting_down = True
        if self._stall_check is not None:
            self._watch_reader()
        super().shutdown()

    def _watch_reader(self, unsent_before: int | None = None) -> None:
        self._stop_watching()
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            wait_s = _STALL_AT_SHUTDOWN_S if self._is_shutting_down else STALL_S
            self._stall_check = self.loop.call_later(wait_s, self._watch_reader, unsent)

    def _stop_watching(self) -> None:
        if self._stall_check is not None:
            self._stall_check.cancel()
            self._stall_check = None
