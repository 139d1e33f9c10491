"""A GPU's own clock: events that are recorded now and read once the GPU has passed them."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from observer.pytorch import driver


class Mark:
    """An event on loan from its clock, with the stream that it was recorded on.

    Events go back to the clock and are never destroyed, since that aborts a forked child such as a data loader.
    """

    __slots__ = ("_idle", "event", "stream")

    def __init__(self, event: Any, stream: Any, idle: list[Any]) -> None:
        self.event, self.stream, self._idle = event, stream, idle

    def release(self) -> None:
        event, self.event = self.event, None
        if event is not None:
            self._idle.append(event)

    __del__ = release


class CudaClock:
    name = "cuda"

    def __init__(self, index: int) -> None:
        self.index = index
        self._idle: list[Any] = []
        self._streams: dict[int, Any] = {}

    def stream(self) -> Any:
        """The calling thread's current stream, or None while it is being captured."""
        # `torch.cuda.current_stream` costs more than recording the event.
        handle = torch._C._cuda_getCurrentRawStream(self.index)
        if handle and torch.cuda.is_current_stream_capturing():
            return None
        stream = self._streams.get(handle)
        return self._streams.setdefault(handle, torch.cuda.current_stream(self.index)) if stream is None else stream

    def mark(self) -> Mark | None:
        """None during graph capture, where a recorded event would become part of the graph."""
        stream = self.stream()
        if stream is None:
            return None
        try:
            event = self._idle.pop()
        except IndexError:
            event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return Mark(event, stream, self._idle)

    def ready(self, mark: Mark | None) -> bool:
        if mark is None:
            return True
        with driver.BesideCapture(self.index):
            return driver.may_query() and bool(mark.event.query())

    def wait(self, mark: Mark | None) -> None:
        if mark is not None:
            with driver.BesideCapture(self.index):
                mark.event.synchronize()

    def gaps_s(self, marks: Sequence[Mark | None]) -> list[float] | None:
        recorded = [mark for mark in marks if mark is not None]
        try:
            with driver.BesideCapture(self.index):
                return _gaps_s(recorded) if len(recorded) == len(marks) else None
        finally:
            self.release(recorded)

    def release(self, marks: Sequence[Mark]) -> None:
        for mark in marks:
            mark.release()


def _gaps_s(marks: list[Mark]) -> list[float] | None:
    """Streams overlap, so each mark is held between the one before it and the last, and the gaps still add up."""
    first, last, last_stream = marks[0].event, marks[-1].event, marks[-1].stream
    if marks[0].stream is not last_stream and not first.query():
        return None
    total_ms = max(0.0, first.elapsed_time(last))
    gaps, reached_ms = [], 0.0
    for mark in marks[1:-1]:
        at_ms = reached_ms
        # A side stream that nobody waited for may still be running; it did not hold the step up.
        if mark.stream is last_stream or mark.event.query():
            at_ms = min(total_ms, max(reached_ms, first.elapsed_time(mark.event)))
        gaps.append((at_ms - reached_ms) / 1e3)
        reached_ms = at_ms
    return [*gaps, (total_ms - reached_ms) / 1e3]


@functools.cache
def clock_of(index: int) -> CudaClock:
    return CudaClock(index)


class _Preferred(threading.local):
    index: int | None = None


_preferred = _Preferred()


def prefer_device(device: torch.device | None) -> None:
    """This thread trains a model on this GPU, which need not be its current one."""
    _preferred.index = None if device is None else device.index


def thread_clock() -> CudaClock | None:
    """None unless the calling thread works on a GPU that has a context already: an event would create one."""
    if not driver.thread_uses_gpu():
        return None
    if _preferred.index is not None:
        return clock_of(_preferred.index)
    current = torch.cuda.current_device()
    if _has_context(current):
        return clock_of(current)
    return next(map(clock_of, filter(_has_context, range(torch.cuda.device_count()))), None)


def _has_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))
