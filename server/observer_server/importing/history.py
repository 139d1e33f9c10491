"""A run as another tool recorded it, with what its restarts have superseded kept apart."""

from array import array
from collections import Counter
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Curve(NamedTuple):
    step: np.ndarray
    value: np.ndarray
    time: np.ndarray

    def take(self, chosen: np.ndarray | slice) -> "Curve":
        return Curve(self.step[chosen], self.value[chosen], self.time[chosen])


class Track:
    """The points of one series, in the order in which they were written."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.steps, self.times = array("q"), array("d")
        self.values: MutableSequence[Any] = array("d")
        self._restarts: list[tuple[int, int]] = []

    def restart(self, step: int) -> None:
        """Supersede the points so far from `step` on."""
        self._restarts.append((len(self.steps), step))

    def split(self) -> tuple[Curve, Curve]:
        """The points that stand, by step, and the superseded ones."""
        curve = Curve(np.array(self.steps, np.int64), self._copy_values(), np.array(self.times))
        superseded = np.zeros(len(curve.step), bool)
        limit, end = None, len(curve.step)
        for start, step in [*reversed(self._restarts), (0, 0)]:
            if limit is not None:
                superseded[start:end] = curve.step[start:end] >= limit
            limit, end = step if limit is None else min(limit, step), start
        standing = curve.take(~superseded)
        return standing.take(np.argsort(standing.step, kind="stable")), curve.take(superseded)

    def _copy_values(self) -> np.ndarray:
        return np.array(self.values)


class HistogramTrack(Track):
    """Its values are `Histogram`s."""

    def __init__(self, tag: str) -> None:
        super().__init__(tag)
        self.values = []

    def _copy_values(self) -> np.ndarray:
        return np.fromiter(self.values, object)


def split_tracks(tracks: list[Track]) -> tuple[Curve, Curve]:
    """Like `Track.split`, for a series that several directories add to. None of them supersedes another."""
    if len(tracks) == 1:
        return tracks[0].split()
    standing, superseded = (
        Curve(*map(np.concatenate, zip(*curves, strict=True)))
        for curves in zip(*(track.split() for track in tracks), strict=True)
    )
    return standing.take(np.argsort(standing.step, kind="stable")), superseded


@dataclass
class History:
    id: str
    path: Path
    started: float
    config: dict[str, Any]
    scalars: dict[str, list[Track]] = field(default_factory=dict)
    histograms: dict[str, list[Track]] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    """How many values are of a kind that Observer does not store, by that kind's noun."""
    parent_path: Path | None = None
    """The run that this one would be part of, had it not been imported by itself before."""
    trial_keys: frozenset[str] = frozenset()
    """The config keys of the sweep below this run. An import during its first trial has stored them on this run."""
