"""Makes a server's run equal to a history, by sending only what differs.

All imports of a run append to one journal. Its offset makes each piece count once, and a resume in it hides by
position, which a resume in another journal could not: old points keep their old times.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from time import time as get_current_time
from typing import NamedTuple

import msgspec
import numpy as np

from observer import Client
from observer.config import plain_config
from observer.distributions import MAX_NAMES as MAX_DISTRIBUTIONS
from observer.distributions import SAMPLE_KIND, DistributionWindow
from observer.journal import records
from observer.journal.courier import PIECE_BYTES, Piece
from observer.journal.framing import frame
from observer.journal.records import VALUES_KIND, Config, End, Header, Keys, Resume, Sample
from observer.limits import MAX_SERIES, MAX_STEP, check_name
from observer.redaction.names import NameTable
from observer.transport import ObserverError
from observer_server.importing.histograms import make_fingerprint, merge_equal_steps
from observer_server.importing.history import Curve, History, Track, split_tracks

_POINT = records.get_values_struct(1)
_LEAST_HEADER_BYTES = 64
_NO_POINTS = Curve(np.empty(0, np.int64), np.empty(0), np.empty(0))

Curves = dict[str, Curve]


class _DeletedError(Exception):
    pass


class Uploaded(NamedTuple):
    id: str
    points: int
    new_points: int
    histograms: int
    new_histograms: int
    skipped: Counter[str]


class _Difference(NamedTuple):
    """How the server's curves of one kind differ from the `expected` ones."""

    expected: Curves
    shared_counts: dict[str, int]
    """How many points each curve begins with on both sides."""
    conflict_steps: list[int]
    """A resume at the lowest of these hides all stored points that are not expected."""

    def count_points(self) -> tuple[int, int]:
        """Return the number of expected points, and how many of them are new."""
        total = sum(len(curve.step) for curve in self.expected.values())
        return total, total - sum(self.shared_counts.values())

    def select_unsent(self, resume_step: int | None) -> Curves:
        """A resume hides all series alike, so whatever still stands beyond it is sent again after it."""
        unsent = {}
        for name, curve in self.expected.items():
            visible_count = len(curve.step) if resume_step is None else int(curve.step.searchsorted(resume_step))
            unsent[name] = curve.take(slice(min(self.shared_counts[name], visible_count), None))
        return unsent


class _Changes(NamedTuple):
    superseded: Curves
    resume_step: int | None
    standing: Curves
    histograms: Curves


def list_imported_ids(client: Client, prefix: str) -> set[str]:
    """Return the ids of the histories that have a run on the server, in any generation."""
    pattern = re.compile(rf"({re.escape(prefix)}[^-]+)(?:-\d+)?")
    return {match[1] for run in client.runs(search=prefix, config=False) if (match := pattern.fullmatch(run.id))}


def upload(client: Client, history: History, header: Header, warn: Callable[[str], None]) -> Uploaded:
    standing, superseded = _usable_curves(history.scalars, MAX_SERIES, "series", warn)
    histograms, old_histograms = _usable_curves(history.histograms, MAX_DISTRIBUTIONS, "distributions", warn)
    skipped = history.skipped + Counter({"superseded histogram": sum(len(old.step) for old in old_histograms.values())})
    histograms = {name: merge_equal_steps(curve) for name, curve in histograms.items()}
    times = [
        curve.time for curves in (standing, superseded, histograms) for curve in curves.values() if len(curve.time)
    ]
    ended = max([history.started, *(float(each.max()) for each in times)])
    try:
        config = plain_config(history.config)
    except ValueError as error:
        warn(f"{header.name}: its hyperparameters are left out: {error}")
        config = {}
    generation = 1
    while True:
        journal = _Journal(client, header)
        stored = _stored_curves(client, header.run, standing, ended) if journal.offset else {}
        stored_histograms = _read_histograms(client, header.run, histograms, old_histograms) if journal.offset else {}
        scalar_difference = _compare_curves(standing, stored, _match_scalars)
        histogram_difference = _compare_curves(histograms, stored_histograms, _match_histograms)
        changes = _plan_changes(scalar_difference, histogram_difference, superseded, stored)
        points, new_points = scalar_difference.count_points()
        histogram_count, new_histogram_count = histogram_difference.count_points()
        try:
            stale_keys = _list_stale_keys(client, header.run, history) if stored else []
            if (
                not journal.offset
                or new_points
                or new_histogram_count
                or changes.resume_step is not None
                or stale_keys
                or _lags(client, header.run, config)
            ):
                # The server ignores a removal that is older than the stored config, which has the first trial's time.
                config_record = Config(max(ended, get_current_time()) if stale_keys else ended, config, stale_keys)
                journal.append(_records(header, changes, config_record, ended, journal.offset))
        except _DeletedError:
            # A deleted run never takes its journal back, so the import goes on under the next id.
            generation += 1
            header = msgspec.structs.replace(header, run=f"{history.id}-{generation}")
            continue
        for reason, count in journal.dropped.items():
            warn(f"{header.name}: the server left out {count:,} values ({reason})")
        return Uploaded(header.run, points, new_points, histogram_count, new_histogram_count, skipped)


def _usable_curves(
    tracks: dict[str, list[Track]], max_count: int, plural: str, warn: Callable[[str], None]
) -> tuple[Curves, Curves]:
    standing: Curves = {}
    superseded: Curves = {}
    names = NameTable()
    for tag in list(tracks)[:max_count]:
        try:
            # Redacted before it is encoded, since a repeated import looks the series up by its stored name.
            name = names.redact(check_name(tag, "the tag"))
            standing[name], superseded[name] = split_tracks(tracks[tag])
        except ValueError as error:
            warn(f"{error}; it is left out")
    if len(tracks) > max_count:
        warn(f"a run has at most {max_count:,} {plural}; {len(tracks) - max_count:,} more are left out")
    return standing, superseded


def _lags(client: Client, run_id: str, config: dict[str, object]) -> bool:
    """An import was interrupted just before its end, or hyperparameters have been written since."""
    run = client.run(run_id)
    return run.status == "lost" or not config.keys() <= run.config.keys()


def _list_stale_keys(client: Client, run_id: str, history: History) -> list[str]:
    """Only trials' keys are removed: any other stored key may have been set by the user."""
    keys = history.trial_keys - history.config.keys()
    return sorted(keys & client.run(run_id).config.keys()) if keys else []


def _stored_curves(client: Client, run_id: str, wanted: Curves, until: float) -> Curves:
    stored = {}
    for metric in client.metrics(run_id, rank=0):
        if metric.name in wanted:
            series = client.series(run_id, metric.name, rank=0)
            curve = Curve(np.asarray(series.step), np.asarray(series.value), np.asarray(series.time))
            # Later points are not ours: training may have gone on under the run's id.
            stored[metric.name] = curve.take(curve.time <= until + 0.001)
    return stored


def _read_histograms(client: Client, run_id: str, standing: Curves, superseded: Curves) -> Curves:
    """Return the stored distributions as curves of fingerprints, with no times."""
    stored = {}
    for name, curve in standing.items():
        # Later steps are not ours: training may have gone on under the run's id.
        last_step = int(np.concatenate((curve.step, superseded[name].step)).max())
        found = client.distribution_history(run_id, name, max_points=MAX_STEP, bins=1, rank=0, to_step=last_step)
        fingerprints = np.fromiter(map(make_fingerprint, found.count, found.non_finite, found.quantiles), object)
        stored[name] = Curve(np.asarray(found.step), fingerprints, np.zeros(len(fingerprints)))
    return stored


def _plan_changes(scalars: _Difference, histograms: _Difference, superseded: Curves, stored: Curves) -> _Changes:
    latest = max((float(curve.time.max()) for curve in stored.values() if len(curve.time)), default=-1.0)
    superseded = {name: curve.take(curve.time > latest + 0.001) for name, curve in superseded.items()}
    superseded_steps = [int(curve.step.min()) for curve in superseded.values() if len(curve.step)]
    resume_step = min(superseded_steps + scalars.conflict_steps + histograms.conflict_steps, default=None)
    return _Changes(superseded, resume_step, scalars.select_unsent(resume_step), histograms.select_unsent(resume_step))


def _compare_curves(
    expected: Curves, stored: Curves, match_values: Callable[[Curve, Curve], np.ndarray]
) -> _Difference:
    difference = _Difference(expected, {}, [])
    for name, curve in expected.items():
        there = stored.get(name, _NO_POINTS)
        both = slice(min(len(curve.step), len(there.step)))
        ours, theirs = curve.take(both), there.take(both)
        same = (ours.step == theirs.step) & match_values(ours, theirs)
        difference.shared_counts[name] = count = len(same) if same.all() else int(same.argmin())
        if count < len(there.step):
            difference.conflict_steps.extend([int(there.step[count]), *curve.step[count : count + 1].tolist()])
    return difference


def _match_scalars(ours: Curve, theirs: Curve) -> np.ndarray:
    """The server keeps times to the millisecond."""
    same_value = (ours.value == theirs.value) | (np.isnan(ours.value) & np.isnan(theirs.value))
    same: np.ndarray = same_value & (np.abs(ours.time - theirs.time) < 0.002)
    return same


def _match_histograms(ours: Curve, theirs: Curve) -> np.ndarray:
    pairs = zip(ours.value, theirs.value, strict=True)
    return np.array([histogram.compute_fingerprint() == fingerprint for histogram, fingerprint in pairs], bool)


def _records(header: Header, changes: _Changes, config: Config, ended: float, offset: int) -> Iterator[bytes]:
    yield records.encode(header)
    if config.values or config.removed:
        yield records.encode(config)
    key_sets = {name: number for number, name in enumerate(changes.standing)}
    for name, number in key_sets.items():
        yield records.encode(Keys(number, "metric", [name]))
    yield from _points(changes.superseded, key_sets)
    if changes.resume_step is not None:
        # Resumes must be numbered upwards, and each import writes a header and at most one resume.
        yield records.encode(Resume(offset // _LEAST_HEADER_BYTES + 1, changes.resume_step, ended))
    yield from _points(changes.standing, key_sets)
    yield from _encode_histograms(changes.histograms)
    yield records.encode(End(ended, "finished"))


def _points(curves: Curves, key_sets: dict[str, int]) -> Iterator[bytes]:
    for name, curve in curves.items():
        key_set = key_sets[name]
        for step, time, value in zip(curve.step.tolist(), curve.time.tolist(), curve.value.tolist(), strict=True):
            yield frame(VALUES_KIND, _POINT.pack(key_set, step, time, value))


def _encode_histograms(curves: Curves) -> Iterator[bytes]:
    for name, curve in curves.items():
        for step, time, histogram in zip(curve.step.tolist(), curve.time.tolist(), curve.value, strict=True):
            body = msgspec.msgpack.encode(DistributionWindow(step, histogram.non_finite_count, histogram.summary))
            yield records.encode(Sample(SAMPLE_KIND, step, time, msgspec.Raw(body), name))


class _Journal:
    """The server's end of the run's journal."""

    def __init__(self, client: Client, header: Header) -> None:
        self.dropped: Counter[str] = Counter()
        self._client = client
        self._piece = Piece(run=header.run, journal=header.journal, segment=0, offset=1, data=b"", complete=True)
        # A piece at the wrong offset stores nothing, and is answered with the right one.
        self.offset = client.ingest(self._piece).offset

    def append(self, encoded: Iterator[bytes]) -> None:
        segment, data = self.offset, bytearray()
        for record in encoded:
            if len(data) + len(record) > PIECE_BYTES:
                self._send(segment, bytes(data))
                data.clear()
            data += record
        self._send(segment, bytes(data))

    def _send(self, segment: int, data: bytes) -> None:
        piece = msgspec.structs.replace(self._piece, segment=segment, offset=self.offset, data=data)
        receipt = self._client.ingest(piece)
        if receipt.deleted:
            raise _DeletedError
        if receipt.offset != self.offset + len(data):
            raise ObserverError(f"run {piece.run} changed on the server during the import; run the import again")
        self.offset = receipt.offset
        self.dropped.update(receipt.dropped)
