"""`Run.log_slices`: per-example features and errors, gathered into windows of sums."""

import threading
from typing import TYPE_CHECKING, Any

from observer.array_reads import Array, Read, framework_of, host_array, together, when_read
from observer.guard import Guard
from observer.spans import checked_name
from observer.stats.arrays import as_column
from observer.stats.slice_windows import SliceFinder, SliceWindow
from observer.windows import windows_of

if TYPE_CHECKING:
    from observer.session import Session

SAMPLE_KIND = "slices"
MAX_FEATURES = 1000

# A pause this long ends a validation pass, whose slices should not wait for the next one.
_IDLE_S = 30.0


class SliceWindows:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._finder = SliceFinder()
        self._step = self._marker = 0
        self._time = 0.0
        self._lock = threading.RLock()

    def add(self, names: list[str], arrays: list[Array | None], step: int, now: float, marker: int) -> None:
        """`arrays` are the gradients, the hessians and then the named features."""
        guard = self._session.guard
        try:
            gradients = as_column("gradients", arrays[0])  # type: ignore[arg-type]
            hessians = None if arrays[1] is None else as_column("hessians", arrays[1], len(gradients))
        except ValueError as error:
            _drop_call(guard, str(error))
            return
        features = {}
        for name, array in zip(names, arrays[2:], strict=True):
            try:
                features[name] = as_column(f"feature {name!r}", array, len(gradients))  # type: ignore[arg-type]
            except ValueError as error:
                _drop_feature(guard, name, error)
        if not features:
            return
        if marker != self._marker:
            self.flush()
        with self._lock:
            self._step, self._time, self._marker = step, now, marker
            closed = self._finder.add(features, gradients, hessians)
        self._record(closed, step, now, marker)

    def close_old(self) -> None:
        if self._session.journal.clock.read_time() - self._time > _IDLE_S:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            closed, step, now, marker = self._finder.flush(), self._step, self._time, self._marker
        self._record(closed, step, now, marker)

    def _record(self, windows: list[SliceWindow], step: int, now: float, marker: int) -> None:
        """Outside our lock, which is also taken under the journal's."""
        session, finder = self._session, self._finder
        for window in windows:
            session.samples.record(SAMPLE_KIND, window, step=step, now=now, marker=marker)
        with self._lock:
            skipped, finder.skipped = finder.skipped, 0
        if skipped:
            message = "log_slices leaves out examples whose gradient is not finite, or whose hessian is not usable"
            session.guard.drop("unusable_example", message, count=skipped)


def log_slices(session: "Session", features: Any, gradients: Any, hessians: Any, step: int | None) -> None:
    at = session.metrics.step_for(step) if session.recording and session.deferred.has_room() else None
    if at is None:
        return
    guard, errors = session.guard, []
    try:
        columns = _columns(features)
        errors.append(_read("gradients", gradients))
        errors.append(Read(lambda: None) if hessians is None else _read("hessians", hessians))
    except ValueError as error:
        _drop_call(guard, str(error))
        when_read(session, together(errors, list), lambda arrays: None)
        return
    reads = {}
    for key, values in columns:
        if (name := checked_name(str(key), "feature name", guard)) is not None and name not in reads:
            try:
                reads[name] = _read(f"feature {name!r}", values)
            except ValueError as error:
                _drop_feature(guard, name, error)
    windows = windows_of(session, SAMPLE_KIND, SliceWindows)
    now, marker = session.journal.clock.read_time(), session.samples.marker
    read = together([*errors, *reads.values()], list)
    when_read(session, read, lambda arrays: windows.add(list(reads), arrays, at, now, marker))
    session.deferred.poll()


def _columns(features: Any) -> list[tuple[Any, Any]]:
    if hasattr(features, "columns") and not hasattr(features, "items"):  # Polars and Arrow
        columns = [(name, features[name]) for name in getattr(features, "column_names", features.columns)]
    elif hasattr(features, "items") and not hasattr(features, "dtype"):
        columns = list(features.items())
    else:
        raise ValueError(f"features must be a dict of arrays or a DataFrame, not a {type(features).__name__}")
    if not 0 < len(columns) <= MAX_FEATURES:
        raise ValueError(f"there must be 1 to {MAX_FEATURES:,} features, not {len(columns):,}")
    return columns


def _read(what: str, values: Any) -> Read[Any]:
    framework = framework_of(values)
    read: Read[Array] = framework.read_whole(what, values) if framework else Read(lambda: host_array(what, values))
    if read.ready is not None:
        return read
    # It may have to wait for another column's device, while the user fills the array again.
    copy = read.result().copy()
    return Read(lambda: copy)


def _drop_call(guard: Guard, cause: str) -> None:
    guard.drop("bad_slices", f"log_slices: {cause}; the call is not recorded", subject=cause.split()[0])


def _drop_feature(guard: Guard, name: str, error: ValueError) -> None:
    guard.drop("bad_feature", f"log_slices: {error}; the other features are recorded", subject=name)
