"""`Run.log_distribution`: each name's calls gather in windows that grow with the run."""

import threading
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from observer.array_reads import Array, Read, framework_of, host_array, when_read
from observer.spans import checked_name
from observer.stats.quantile_summary import QuantileData, QuantileSummary
from observer.stats.thinning import SAMPLE_SIZE, Sampled, sample_array
from observer.windows import windows_of

if TYPE_CHECKING:
    from observer.session import Session

SAMPLE_KIND = "distribution"
MAX_NAMES = 10_000

# A window closes once it holds this share of the name's calls or of its age, so n calls make O(log n) records.
_WINDOW_SHARE = 1 / 256
_LEAST_WINDOW_S = 10.0


class DistributionWindow(msgspec.Struct, array_like=True):
    """The calls for one name from `first_step` to the sample's own step."""

    first_step: int
    non_finite: int
    summary: QuantileData


class _Window:
    def __init__(self, step: int, now: float, marker: int) -> None:
        self.first_step = self.last_step = step
        self.marker = marker
        self.opened = self.time = now
        self.calls = self.non_finite = 0
        self.summary = QuantileSummary()

    def add(self, part: Array | Sampled) -> None:
        if not isinstance(part, Sampled) and part.size > SAMPLE_SIZE:
            part = sample_array(part)
        if isinstance(part, Sampled):
            self.summary.add_sample(part.values, part.size - part.non_finite, part.low, part.high)
            self.non_finite += part.non_finite
        else:
            before = self.summary.count
            self.summary.add(part)
            self.non_finite += part.size - (self.summary.count - before)


class DistributionWindows:
    def __init__(self, session: "Session") -> None:
        self.calls: dict[str, int] = {}
        self._session = session
        self._open: dict[str, _Window] = {}
        self._started = session.journal.clock.read_time()
        self._lock = threading.RLock()

    def add(self, name: str, parts: list[Array | Sampled], step: int, now: float, marker: int) -> None:
        closed = []
        with self._lock:
            if name in self._open and self._open[name].marker != marker:
                closed.append(self._open.pop(name))
            # Out of `_open` while it changes, since a signal handler may flush in the middle of this.
            window = self._open.pop(name, None) or _Window(step, now, marker)
            for part in parts:
                window.add(part)
            window.first_step, window.last_step = min(window.first_step, step), max(window.last_step, step)
            window.time = now
            window.calls += 1
            self.calls[name] += 1
            if window.calls >= self.calls[name] * _WINDOW_SHARE:
                closed.append(window)
            else:
                self._open[name] = window
        for window in closed:
            self._record(name, window)

    def close_old(self) -> None:
        now = self._session.journal.clock.read_time()
        self._close(opened_before=now - max(_LEAST_WINDOW_S, (now - self._started) * _WINDOW_SHARE))

    def flush(self) -> None:
        self._close(opened_before=np.inf)

    def _close(self, *, opened_before: float) -> None:
        with self._lock:
            old = [name for name, window in self._open.items() if window.opened < opened_before]
            closed = {name: self._open.pop(name) for name in old}
        for name, window in closed.items():
            self._record(name, window)

    def _record(self, name: str, window: _Window) -> None:
        window.summary.compact()
        body = DistributionWindow(window.first_step, window.non_finite, window.summary.to_data())
        self._session.samples.record(
            SAMPLE_KIND, body, step=window.last_step, now=window.time, marker=window.marker, name=name
        )


def log_distribution(session: "Session", name: str, values: Any, step: int | None) -> None:
    if not (session.recording and session.deferred.has_room()):
        return
    guard, windows = session.guard, windows_of(session, SAMPLE_KIND, DistributionWindows)
    checked, at = checked_name(name, "distribution name", guard), session.metrics.step_for(step)
    if checked is None or at is None:
        return
    if checked not in windows.calls and len(windows.calls) >= MAX_NAMES:
        guard.drop("too_many_distributions", f"a run has at most {MAX_NAMES:,} distributions; {name!r} is not recorded")
        return
    try:
        read = _read(f"distribution {checked!r}", values)
    except ValueError as error:
        guard.drop("bad_distribution", f"{error}; it is not recorded", subject=checked)
        return
    windows.calls.setdefault(checked, 0)
    now, marker = session.journal.clock.read_time(), session.samples.marker
    when_read(session, read, lambda parts: windows.add(checked, parts, at, now, marker))
    session.deferred.poll()


def _read(what: str, values: Any) -> Read[list[Array | Sampled]]:
    if framework := framework_of(values):
        read: Read[list[Array | Sampled]] = framework.read_sampled(what, values)
        return read
    array = host_array(what, values.compressed() if isinstance(values, np.ma.MaskedArray) else values)
    return Read(lambda: [array])
