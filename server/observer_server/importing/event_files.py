"""Finds TensorBoard's event files, and reads those in one directory."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any

from observer.integrations.libraries import require
from observer.journal.records import MAX_TIME
from observer_server.importing.event_records import DecodeError, read_events
from observer_server.importing.histograms import Histogram, convert_buckets, convert_histogram_proto
from observer_server.importing.history import HistogramTrack, Track
from observer_server.importing.hyperparameters import parse_session_start, parse_text_summary

_events = require("tensorboard", "tensorboard.compat.proto.event_pb2")
_hparams = require("tensorboard", "tensorboard.plugins.hparams.plugin_data_pb2")
_tensors = require("tensorboard", "tensorboard.util.tensor_util")

RUN_ID_PREFIX = "tb-"
# The host and pid in `events.out.tfevents.TIME.HOST.PID.COUNTER`. tensorboardX and TensorFlow 1 write no pid.
_WRITER_PROCESS = re.compile(r"tfevents\.\d+\.(.+?\.\d+)\.\d")
# By kind of event, kind of value, or plugin.
_SKIPPED_NOUNS = {
    "graph_def": "graph",
    "meta_graph_def": "graph",
    "graph_keras_model": "graph",
    "graph_run_metadata_graph": "graph",
    "tagged_run_metadata": "trace",
    "image": "image",
    "images": "image",
    "audio": "audio clip",
    "text": "text",
    "pr_curves": "PR curve",
}


@dataclass
class EventDirectory:
    """What the event files in one directory hold."""

    id: str
    path: Path
    started: float
    scalars: dict[str, Track] = field(default_factory=dict)
    histograms: dict[str, Track] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    plugins: dict[str, str] = field(default_factory=dict)
    """By tag, since writers may name the plugin on a tag's first value only."""
    session_count: int = 0
    """The sessions of the hparams plugin that have ended."""
    processes: set[str] = field(default_factory=set)
    """The writers' `HOST.PID`, from the file names that have them."""

    def list_tags(self) -> list[str]:
        return [*self.scalars, *self.histograms]

    def list_tracks(self) -> list[Track]:
        return [*self.scalars.values(), *self.histograms.values()]

    def find_end_time(self) -> float:
        return max([self.started, *(track.times[-1] for track in self.list_tracks())])

    def overlaps_in_time(self, other: "EventDirectory") -> bool:
        return max(self.started, other.started) <= min(self.find_end_time(), other.find_end_time())

    def may_share_process(self, other: "EventDirectory") -> bool:
        return not (self.processes and other.processes and self.processes.isdisjoint(other.processes))

    def has_curves(self) -> bool:
        """Whether a tag has more values than the one result of each session."""
        return any(len(track.steps) > max(1, self.session_count) for track in self.list_tracks())

    @property
    def is_from_add_scalars(self) -> bool:
        """`add_scalars` reads the clock before it opens a file. Any other writer's first point follows the opening."""
        return len(self.list_tags()) == 1 and any(track.times[0] <= self.started for track in self.scalars.values())

    @property
    def is_from_add_hparams(self) -> bool:
        return self.session_count > 0 and not self.has_curves()


def find_event_files(root: Path, warn: Callable[[str], None]) -> dict[Path, list[Path]]:
    """By directory. Links are followed, as TensorBoard does, and each directory is visited once."""
    found: dict[Path, list[Path]] = {}
    seen: set[str] = set()
    walk = os.walk(root, onerror=lambda error: warn(f"{error.filename}: {error.strerror}"), followlinks=True)
    for directory, children, names in walk:
        if (real := os.path.realpath(directory)) in seen:
            children.clear()
            continue
        seen.add(real)
        children.sort(key=lambda child: (os.path.islink(os.path.join(directory, child)), child))
        if files := [Path(directory, name) for name in sorted(names) if _is_event_file(name)]:
            found[Path(directory)] = files
    return found


def _is_event_file(name: str) -> bool:
    # Hidden files are macOS's attributes, Hadoop's checksums and rsync's unfinished copies.
    return "tfevents" in name and not name.endswith(".profile-empty") and not name.startswith(".")


def make_run_id(identity: bytes) -> str:
    return RUN_ID_PREFIX + blake2b(identity, digest_size=6).hexdigest()


def read_directory(
    files: list[Path], warn: Callable[[str], None], advance: Callable[[int], None]
) -> EventDirectory | None:
    """Read the `files` of one directory. None if they hold no event. `advance` is told of bytes as they are read."""
    starts = []
    for path in files:
        first = next(read_events(path, lambda _: None, lambda _: None), None)
        starts.append((first.wall_time if first is not None and _is_time(first.wall_time) else math.inf, path))
    # Names begin with the time too, but only to the second.
    starts.sort()
    started, oldest = starts[0]
    # The place tells a run from a copy that went its own way, and the first file from a later run in the same place.
    identity = os.fsencode(oldest.parent.resolve() / oldest.name) + repr(started).encode()
    directory = EventDirectory(make_run_id(identity), oldest.parent, started)
    directory.processes = {match[1] for path in files if (match := _WRITER_PROCESS.search(path.name))}
    for _, path in starts:
        _add_file(directory, path, warn, advance)
    return directory if started < math.inf else None


def _is_time(wall_time: float) -> bool:
    return 0 <= wall_time <= MAX_TIME


def _add_file(
    directory: EventDirectory, path: Path, warn: Callable[[str], None], advance: Callable[[int], None]
) -> None:
    in_this_file: set[Track] = set()
    unusable = 0
    for event in read_events(path, warn, advance):
        kind, step, wall_time = event.WhichOneof("what"), event.step, event.wall_time
        if kind == "session_log" and event.session_log.status == _events.SessionLog.START:
            for each in directory.list_tracks():
                each.restart(step)
        elif kind in _SKIPPED_NOUNS:
            directory.skipped[_SKIPPED_NOUNS[kind]] += 1
        for value in event.summary.value if kind == "summary" else ():
            tag = value.tag or value.node_name
            try:
                if value.WhichOneof("value") == "simple_value":
                    point = value.simple_value
                elif (point := _read_other(directory, tag, value)) is None:
                    continue
            except (ValueError, TypeError, KeyError, DecodeError):
                unusable += 1
                continue
            if not _is_time(wall_time):
                unusable += 1
                continue
            is_histogram = isinstance(point, Histogram)
            tracks = directory.histograms if is_histogram else directory.scalars
            if (track := tracks.get(tag)) is None:
                track = tracks[tag] = HistogramTrack(tag) if is_histogram else Track(tag)
            if track not in in_this_file:
                in_this_file.add(track)
                track.restart(step)
            track.steps.append(step)
            track.values.append(point)
            track.times.append(wall_time)
    if unusable:
        warn(f"{path}: {unusable:,} values are left out, being no single number or histogram, or having no valid time")


def _read_other(directory: EventDirectory, tag: str, value: Any) -> float | Histogram | None:
    """Return a histogram, or a scalar of the tensor form. Hyperparameters go to the config, and the rest is counted."""
    plugin, kind = value.metadata.plugin_data, value.WhichOneof("value")
    if plugin.plugin_name == "hparams":
        content = _hparams.HParamsPluginData.FromString(plugin.content)
        directory.config |= parse_session_start(content.session_start_info)
        directory.session_count += content.HasField("session_end_info")
        return None
    if kind == "histo":
        return convert_histogram_proto(value.histo)
    if plugin.plugin_name:
        directory.plugins.setdefault(tag, plugin.plugin_name)
    if kind == "tensor":
        kind = directory.plugins.get(tag, "tensor")
        if kind == "scalars":
            return float(_tensors.make_ndarray(value.tensor).item())
        if kind == "histograms":
            return convert_buckets(_tensors.make_ndarray(value.tensor))
        text = b"".join(value.tensor.string_val).decode(errors="replace") if kind == "text" else ""
        if config := parse_text_summary(tag, text):
            directory.config |= config
            return None
    if kind is not None:
        directory.skipped[_SKIPPED_NOUNS.get(kind, f"{kind} value")] += 1
    return None
