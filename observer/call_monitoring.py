"""Reports how a running Python call ends, through `sys.monitoring`.

Python tells exit handlers neither the exit code nor the exception of a thread, a task or a pool trial.
"""

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType

Callback = Callable[[FrameType, BaseException | None], None]

# Ids 0, 1, 2 and 5 are reserved for debuggers, coverage tools, profilers and optimizers, so they come last.
_TOOL_IDS = (4, 3, 5, 2)
_events = sys.monitoring.events
# Before 3.15, PY_UNWIND can be enabled only for all code, which costs 0.13 µs for each frame that an exception leaves.
_GLOBAL_EVENTS = _events.PY_UNWIND if sys.version_info < (3, 15) else 0
_EXIT_EVENTS = _events.PY_RETURN | _events.PY_UNWIND

_lock = threading.RLock()
_tool_id: int | None = None
_callbacks: dict[int, dict[tuple[FrameType, int], dict[Callback, None]]] = {}
"""By the id of the frame's code, because hashing a code object is slow; then by frame and event mask."""


def call_on_exit(frame: FrameType, callback: Callback) -> None:
    """Call `callback` once, when `frame` returns (with None) or an exception leaves it (with the exception)."""
    _subscribe(frame, _EXIT_EVENTS, callback)


def call_before_next_call(frame: FrameType, callback: Callback) -> None:
    """Call `callback` once, before `frame` makes its next call, with the exception that it is handling."""
    _subscribe(frame, _events.CALL, callback)


def cancel_exit_callback(frame: FrameType, callback: Callback) -> None:
    with _lock:
        callbacks = _callbacks.get(id(frame.f_code), {}).get((frame, _EXIT_EVENTS), {})
        callbacks.pop(callback, None)
        if not callbacks:
            _pop_callbacks(frame, _EXIT_EVENTS)


def _subscribe(frame: FrameType, event_mask: int, callback: Callback) -> None:
    with _lock:
        _acquire_tool_id()
        _callbacks.setdefault(id(frame.f_code), {}).setdefault((frame, event_mask), {})[callback] = None
        _update_events(frame.f_code)


def _pop_callbacks(frame: FrameType, event_mask: int) -> dict[Callback, None]:
    with _lock:
        callbacks = _callbacks.get(id(frame.f_code), {}).pop((frame, event_mask), {})
        _update_events(frame.f_code)
    return callbacks


def _update_events(code: CodeType) -> None:
    code_mask = 0
    for _, event_mask in list(_callbacks.get(id(code), ())):
        code_mask |= event_mask
    if not code_mask:
        _callbacks.pop(id(code), None)
    if _tool_id is not None:
        sys.monitoring.set_local_events(_tool_id, code, code_mask & ~_GLOBAL_EVENTS)


def _acquire_tool_id() -> None:
    global _tool_id
    if _tool_id is not None:
        return
    _tool_id = next((tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
    if _tool_id is None:
        return
    sys.monitoring.use_tool_id(_tool_id, "observer")
    sys.monitoring.register_callback(_tool_id, _events.PY_RETURN, _on_return)
    sys.monitoring.register_callback(_tool_id, _events.PY_UNWIND, _on_unwind)
    sys.monitoring.register_callback(_tool_id, _events.CALL, _on_call)
    sys.monitoring.set_events(_tool_id, _GLOBAL_EVENTS)


def _on_return(code: CodeType, offset: int, value: object) -> None:
    _dispatch(sys._getframe(1), _EXIT_EVENTS, None)


def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    if id(code) in _callbacks:
        _dispatch(sys._getframe(1), _EXIT_EVENTS, error)


def _on_call(code: CodeType, offset: int, function: object, first_argument: object) -> None:
    _dispatch(sys._getframe(1), _events.CALL, sys.exception())


def _dispatch(frame: FrameType, event_mask: int, error: BaseException | None) -> None:
    if (frame, event_mask) in _callbacks.get(id(frame.f_code), ()):
        for callback in _pop_callbacks(frame, event_mask):
            callback(frame, error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
