"""Named timers that always run, and nest into a tree."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec

from observer.clock import HOST_CLOCK, Clock, current_clock
from observer.deferred import Deferred, Pending
from observer.guard import Guard
from observer.journal.records import TimerTotal
from observer.spans import checked_name

MAX_TIMERS = 1000
MAX_TIMER_DEPTH = 12

Path = tuple[str, ...]


class TimerNode(NamedTuple):
    total: TimerTotal
    self_s: float


def timer_tree(totals: Iterable[TimerTotal]) -> list[TimerNode]:
    """Merge totals by path and list them depth first, each with the time that its children do not account for."""
    merged: dict[Path, TimerTotal] = {}
    for total in totals:
        _add(merged, total)
    children_s: dict[Path, float] = {}
    for path, total in merged.items():
        children_s[path[:-1]] = children_s.get(path[:-1], 0.0) + total.total_s
    return [
        TimerNode(total, max(0.0, total.total_s - children_s.get(path, 0.0))) for path, total in sorted(merged.items())
    ]


def _add(totals: dict[Path, TimerTotal], more: TimerTotal) -> None:
    total = totals.get(more.path)
    if total is None:
        totals[more.path] = msgspec.structs.replace(more)
        return
    total.count += more.count
    total.total_s += more.total_s
    total.min_s = min(total.min_s, more.min_s)
    total.max_s = max(total.max_s, more.max_s)


class _Block:
    """One entry into a timer. It has no `path` if it is not recorded."""

    def __init__(self, timer: "Timer", timers: "TimerSet") -> None:
        self.timer: Timer | None = timer
        self.timers: TimerSet | None = timers
        """Both are None once it has ended, so that a context holds no run alive."""
        self.path: Path = ()
        self.clock: Clock = HOST_CLOCK
        self.start: Any = None


# The blocks around the running thread or asyncio task. Generators end theirs in any order, and on any thread, so an
# ended block is only marked, and the next entry drops it.
_around: ContextVar[tuple[_Block, ...]] = ContextVar("observer_timers", default=())


class TimerSet:
    """A run's timers. Each thread and each asyncio task nests its own."""

    def __init__(self, deferred: Deferred, guard: Guard) -> None:
        self.changes = 0
        self.guard = guard
        self._deferred = deferred
        self._totals: dict[Path, TimerTotal] = {}
        self._paths: set[Path] = set()
        """Those that have begun. Counting only finished ones would let concurrent timers pass the limit."""
        self._open: dict[_Block, None] = {}

    def totals(self) -> list[TimerTotal]:
        return list(self._totals.copy().values())

    def open_names(self) -> list[str]:
        """The innermost timers that are running."""
        paths = dict.fromkeys(block.path for block in self._open.copy())
        outer = {path[:-1] for path in paths}
        return ["/".join(path) for path in paths if path and path not in outer]

    def begin(self, timer: "Timer", name: object) -> None:
        around = [block for block in _around.get() if block.timers is not None]
        block = _Block(timer, self)
        _around.set((*around, block))
        self._open[block] = None
        checked = checked_name(name, "timer name", self.guard)
        if checked is None:
            return
        outer = [each.path for each in around if each.timers is self and each.path]
        path = (*outer[-1], checked) if outer else (checked,)
        if len(path) > MAX_TIMER_DEPTH or (path not in self._paths and len(self._paths) >= MAX_TIMERS):
            limit = f"a run has at most {MAX_TIMERS} timers, {MAX_TIMER_DEPTH} deep"
            self.guard.drop("too_many_timers", f"{limit}; {checked!r} is not recorded")
            return
        self._paths.add(path)
        block.clock = current_clock()
        block.path, block.start = path, block.clock.mark()

    def end(self, timer: "Timer") -> None:
        blocks = [each for each in _around.get() if each.timer is timer]
        block = (blocks or [each for each in self._open.copy() if each.timer is timer])[-1]
        path, clock, start = block.path, block.clock, block.start
        block.timer = block.timers = block.start = None
        del self._open[block]
        if not path:
            return
        end = clock.mark()

        # Totals change only inside the deferred queue, whose lock orders the threads.
        def finish() -> None:
            if gaps := clock.gaps_s([start, end]):
                _add(self._totals, TimerTotal(path, 1, gaps[0], gaps[0], gaps[0]))
                self.changes += 1

        self._deferred.add(Pending(lambda: clock.ready(end), lambda: clock.wait(end), finish))


class Timer:
    """It may be entered again, also inside itself and on several threads at once."""

    def __init__(self, timers: TimerSet, name: str, exclusion: AbstractContextManager[None] | None) -> None:
        self._timers, self._name, self._exclusion = timers, name, exclusion

    def __enter__(self) -> None:
        if self._exclusion is not None:
            self._exclusion.__enter__()
        with self._timers.guard:
            self._timers.begin(self, self._name)

    def __exit__(self, *exception: object) -> None:
        with self._timers.guard:
            self._timers.end(self)
        if self._exclusion is not None:
            self._exclusion.__exit__(None, None, None)
