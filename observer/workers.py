"""What this process is to `multiprocessing`, so that runs behave alike under fork, spawn and forkserver."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

# They import the parent's modules: to prepare a process, to preload the fork server, or to unpickle a task.
_IMPORTING_MODULES = {f"multiprocessing.{name}" for name in ("spawn", "forkserver", "queues", "connection")}
_POOL_LOOPS = {
    ("multiprocessing.pool", "worker"),
    ("concurrent.futures.process", "_process_worker"),
    ("joblib.externals.loky.process_executor", "_process_worker"),
}
_RUN_ID_TAKEN_KEY = "observer_run_id_taken"


def is_child_process() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def is_importing_parent_module() -> bool:
    """A spawned child imports its parent's modules again, and a `Run` at the top level of one is the parent's."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return False
    modules = (_get_module_name(frame) for frame in _walk_stack())
    innermost = next((module for module in modules if module.startswith("multiprocessing.")), None)
    return innermost in _IMPORTING_MODULES or getattr(multiprocessing.current_process(), "_inheriting", False)


def is_pool_loop(frame: FrameType | None) -> bool:
    """Whether `frame` is the loop in which a pool's worker process calls tasks."""
    return frame is not None and (_get_module_name(frame), frame.f_code.co_name) in _POOL_LOOPS and is_child_process()


def is_in_pool_worker() -> bool:
    return any(map(is_pool_loop, _walk_stack()))


def find_root_frame() -> FrameType | None:
    """The frame whose exception decides the exit code. A child's start-up code turns the exception into a number."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and (caller := frame.f_back) is not None:
        if (_get_module_name(caller), caller.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
            break
        frame = caller
    return frame


def mark_run_id_taken() -> None:
    """Tell later children that `OBSERVER_RUN_ID` is used. The environment would miss a running fork server."""
    import multiprocessing

    multiprocessing.current_process()._config[_RUN_ID_TAKEN_KEY] = True  # type: ignore[attr-defined]


def is_run_id_taken_by_parent() -> bool:
    return is_child_process() and _RUN_ID_TAKEN_KEY in sys.modules["multiprocessing"].current_process()._config


def filter_fork_warning() -> None:
    """Before a fork: Python warns if the process has other threads, and raises under `-W error`. Ours are fork-safe."""
    other_threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    pattern = rf"This process \(pid={os.getpid()}\) is multi-threaded"
    if other_threads and all(thread.name.startswith("observer-") for thread in other_threads):
        warnings.filterwarnings("ignore", pattern, DeprecationWarning)
    else:
        filters: Any = warnings.filters
        filters[:] = [entry for entry in filters if getattr(entry[1], "pattern", None) != pattern]


def _walk_stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
