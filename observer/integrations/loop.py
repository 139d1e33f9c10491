"""Steps, input waits and timers for a loop that calls back, and so cannot use `with`."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from observer.run import Run
from observer.stepping import Step


class Loop:
    """Every call is safe in any order, since a trainer skips hooks when it stops early or fails."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.step: Step | None = None
        """The open step."""
        self._context = run.step()
        self._input: AbstractContextManager[None] | None = None
        self._timers: dict[str, AbstractContextManager[None]] = {}
        self._wrapped = contextlib.ExitStack()

    def begin_batch(self, items: float | None = None) -> Step:
        """Open a step, unless an earlier batch of the same optimizer step has."""
        self._end_input()
        if self.step is None:
            self.step = self.run.step(items).__enter__()
        elif self.step.items is not None:
            self.step.items = None if items is None else self.step.items + items
        return self.step

    def end_step(self) -> None:
        if self.step is not None:
            self._end_input()
            self.step = None
            self._context.__exit__(None, None, None)

    def abandon_step(self) -> None:
        """The open step keeps its number, and reports no timing."""
        if self.step is not None:
            self._end_input()
            self.step = None
            self._context.__exit__(GeneratorExit, None, None)

    def wait_for_input(self) -> None:
        """The time from here to the next batch goes to loading it."""
        if self.step is None:
            self.run.expect_step()
        elif self._input is None:
            self._input = self.run.input()
            self._input.__enter__()

    def start_timer(self, name: str) -> None:
        if name not in self._timers:
            self._end_input()
            self._timers[name] = self.run.timer(name, exclude=self.step is not None)
            self._timers[name].__enter__()

    def stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.__exit__(None, None, None)
            if not self._timers:
                self.wait_for_input()

    def time_calls(self, owner: object, method: str, name: str) -> None:
        """Put a method that has no hook under a timer."""

        def timed(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if name in self._timers:
                return call(*args, **kwargs)
            self.start_timer(name)
            try:
                return call(*args, **kwargs)
            finally:
                self.stop_timer(name)

        self.wrap(owner, method, timed)

    def wrap(self, owner: object, method: str, around: Callable[..., Any]) -> None:
        """Until the loop closes, calls of this one object's method go to `around(method, ...)`."""
        original, attributes = getattr(owner, method, None), vars(owner)
        if original is None:
            return
        wrapper, was_own = functools.partial(around, original), method in attributes
        attributes[method] = wrapper

        @self._wrapped.callback
        def restore() -> None:
            if attributes.get(method) is wrapper:
                del attributes[method]
                if was_own:
                    attributes[method] = original

    def on_close(self, action: Callable[[], object]) -> None:
        self._wrapped.callback(action)

    def close(self) -> None:
        for name in reversed(list(self._timers)):
            self.stop_timer(name)
        self.abandon_step()
        self._wrapped.close()

    def _end_input(self) -> None:
        if self._input is not None:
            self._input.__exit__(None, None, None)
            self._input = None


def batch_size(batch: Any) -> int | None:
    """The leading dimension of the first array in a batch."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((size for part in parts if (size := batch_size(part)) is not None), None)
