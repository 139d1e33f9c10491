"""One step under `torch.profiler`, on request."""

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import profiler

from observer.deferred import Pending
from observer.kernels import SAMPLE_KIND, KernelProfile
from observer.pytorch.cuda_clock import CudaClock
from observer.pytorch.patches import Patch
from observer.pytorch.trace_summary import summarise
from observer.timeline import Timeline

if TYPE_CHECKING:
    from observer.session import Session

_STEPPED_ASIDE = "no kernels were captured, because another profiler was running"
_IN_GRAPH_CAPTURE = "no kernels were captured, because a CUDA graph was being captured"
_UNFINISHED = "no kernels were captured, because the step did not finish"
# The first version whose profiler can be unloaded and loaded again beside CUDA graphs.
_UNLOADS_FROM_CUDA = (12, 6)


class KernelCapture:
    """An instrument for one step. Unlike every other, it waits for the GPU: the profiler needs that."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._profile: Any = None
        self._patch: Patch | None = None
        self._outer_error: BaseException | None = None
        self._gpu: int | None = None
        self._step, self._started = 0, 0.0
        self._owner = (0, 0)

    def attach(self, timeline: Timeline, step: int) -> None:
        clock = timeline.clock
        self._step, self._outer_error = step, sys.exception()
        self._gpu = clock.index if isinstance(clock, CudaClock) else None
        if isinstance(clock, CudaClock) and clock.stream() is None:
            return self._give_up(_IN_GRAPH_CAPTURE)
        if _another_profiler_is_on():
            return self._give_up(_STEPPED_ASIDE)
        device = None if self._gpu is None else "cuda"
        profile = profiler.profile(use_kineto=True, use_device=device, record_shapes=True, with_flops=True)
        if self._gpu is not None:
            # Or the kernels that earlier steps left queued would count as this one's.
            torch.cuda.synchronize(self._gpu)
        profile.__enter__()
        self._profile, self._owner = profile, (os.getpid(), threading.get_ident())
        self._patch = Patch(profiler.profile, "_prepare_trace", self._yielding)
        self._patch.apply()
        self._started = time.perf_counter()

    def detach(self) -> None:
        if self._profile is None or self._owner[0] != os.getpid():
            return
        results, seconds = self._stop()
        if self._session.stepper.current is None or sys.exception() is not self._outer_error:
            self._give_up(_UNFINISHED)
        else:
            self._record_in_background(lambda: summarise(results.events(), seconds))

    def _stop(self, *, unload: bool = True) -> tuple[Any, float]:
        profile, self._profile = self._profile, None
        if self._patch is not None:
            self._patch.undo()
        with contextlib.ExitStack() as stack:
            if self._gpu is not None:
                # The profiler waits for the current device, and would create a context on an unused one.
                stack.enter_context(torch.cuda.device(self._gpu))
                stack.enter_context(_unloading_cupti() if unload else contextlib.nullcontext())
            stack.callback(profile.__exit__, None, None, None)
            if self._gpu is not None:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - self._started
        return profile.kineto_results, seconds

    def _yielding(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        """A process has one profiler, so ours stops when the user's starts in the middle of the step."""

        def prepare_after_ours(*args: Any, **kwargs: Any) -> Any:
            with self._session.guard:
                if self._profile is not None and self._owner == (os.getpid(), threading.get_ident()):
                    self._stop(unload=False)
                    self._give_up(_STEPPED_ASIDE)
            return prepare(*args, **kwargs)

        return prepare_after_ours

    def _give_up(self, reason: str) -> None:
        self._session.guard.warn_once("capture", reason, subject=reason)
        self._record_in_background(lambda: KernelProfile(notes=[reason]))

    def _record_in_background(self, make: Callable[[], KernelProfile]) -> None:
        session, step, now, marker = (
            self._session,
            self._step,
            self._session.journal.clock.read_time(),
            self._session.samples.marker,
        )
        done = threading.Event()

        def record() -> None:
            with session.guard:
                session.samples.record(SAMPLE_KIND, make(), step=step, now=now, marker=marker)
            done.set()

        def wait() -> None:
            done.wait()

        try:
            threading.Thread(target=record, name="observer-capture", daemon=True).start()
        except RuntimeError:
            # No thread starts once the interpreter is shutting down.
            record()
        # In the queue, it is waited for by `flush`, `close` and `resume`.
        session.deferred.add(Pending(done.is_set, wait, lambda: None))


def _another_profiler_is_on() -> bool:
    if torch._C._autograd._profiler_enabled() or getattr(profiler, "_is_profiler_enabled", False):
        return True
    # One that is warming up on a schedule has claimed the tracer and shows in no flag. It does count its steps.
    if "ProfilerStep" not in getattr(profiler.KinetoStepTracker, "_step_dict", ("ProfilerStep",)):
        return False
    scheduled = (each for each in gc.get_objects() if issubclass(type(each), torch.profiler.profile))
    tracers = [getattr(each, "profiler", None) for each in scheduled]
    return any(tracer is not None and tracer.entered and tracer.kineto_results is None for tracer in tracers)


@contextlib.contextmanager
def _unloading_cupti() -> Iterator[None]:
    """Left loaded, NVIDIA's tracing library slows every later kernel launch in the process."""
    version = tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])
    ours = version >= _UNLOADS_FROM_CUDA and "TEARDOWN_CUPTI" not in os.environ
    if ours:
        os.environ["TEARDOWN_CUPTI"] = "1"
    try:
        yield
    finally:
        if ours:
            del os.environ["TEARDOWN_CUPTI"]
