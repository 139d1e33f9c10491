"""What the rules that read series see. Each part is read once, when first asked for, and in bounded time."""

import heapq
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from observer.gradients import SAMPLE_KIND as GRADIENTS
from observer.results.gradients import Gradients
from observer_server.analysis.findings.vitals import Rhythm
from observer_server.analysis.gradients import read_gradients
from observer_server.analysis.net import NetSamples
from observer_server.metric_names import get_terms, is_held_out, is_loss
from observer_server.store import catalog
from observer_server.store.catalog import Entry
from observer_server.store.excerpts import outer_samples, stretches
from observer_server.store.journals import StoredJournal, speakers
from observer_server.store.points import NO_POINTS, Points, join
from observer_server.store.reader import RunReader, Window
from observer_server.store.timers import load_timers

# Any other word before `loss` may name an auxiliary term, or one that rises in sound training, such as a critic's.
_MAIN_LOSS_TERMS = ("lm loss", "mlm loss", "ce loss", "nll loss", "mse loss")
_MAX_LOSSES = 8
_MAX_TIMERS = 32
_GRADIENT_READINGS = 5


class Steps(NamedTuple):
    """The net samples that were drawn at random, by step. NaN stands for what was not measured."""

    step: np.ndarray
    time_ms: np.ndarray
    seconds: np.ndarray
    weight: np.ndarray
    input_seconds: np.ndarray
    items: np.ndarray
    marker: np.ndarray

    def take(self, index: slice | np.ndarray) -> "Steps":
        return Steps(*(column[index] for column in self))


class History:
    def __init__(self, reader: RunReader, now: float) -> None:
        self.reader, self.run, self.now = reader, reader.run, now
        self.rank = self.run.digest.lowest_rank or 0
        self._curves: dict[str, Points] = {}

    @cached_property
    def speakers(self) -> dict[int, StoredJournal]:
        return speakers(self.reader.db, self.run.id)

    @cached_property
    def losses(self) -> dict[str, Entry]:
        """The training loss first, then the objective, then other metrics that are named like a loss."""
        objective = self.run.objective.metric
        named = [entry for name, entry in self._metrics.items() if name == objective or is_loss(name)]
        named.sort(key=lambda e: (_distance_from_training_loss(e.name), e.name != objective, len(e.name)))
        return {entry.name: entry for entry in named[:_MAX_LOSSES]}

    @cached_property
    def other_non_finite_losses(self) -> list[Entry]:
        """Losses with a non-finite value that `losses` omits, such as those of other ranks. The gravest few."""
        objective, known = self.run.objective.metric, {entry.series for entry in self.losses.values()}
        if self.run.digest.journals == 1:
            candidates = [entry for entry in self._metrics.values() if entry.summary.non_finite]
        else:
            candidates = catalog.find_non_finite(self.reader.db, self.run.id, "loss", objective)
        found = [e for e in candidates if e.series not in known and (e.name == objective or is_loss(e.name))]
        return heapq.nsmallest(_MAX_LOSSES, found, key=lambda e: (math.isfinite(e.summary.last), e.rank, e.name))

    @cached_property
    def training_loss(self) -> str | None:
        """Without one by name, an objective that should fall stands in."""
        name, objective = next(iter(self.losses), ""), self.run.objective
        if name == objective.metric:
            return name if objective.mode == "min" else None
        return name if _distance_from_training_loss(name) < 2 else None

    def curve(self, name: str | None) -> Points:
        """The finite values of one of `losses`, by step, since the run last started over."""
        if name is None or name not in self.losses:
            return NO_POINTS
        if name not in self._curves:
            entry = self.losses[name]
            points = join([self.reader.points(entry.series, entry.rank, w) for w in stretches(self.reader, entry)])
            # An id that is used again without a resume counts from its first step once more.
            restart_ms = points.time_ms[points.step == points.step[:1]].max(initial=0)
            self._curves[name] = points.take(np.isfinite(points.value) & (points.time_ms >= restart_ms))
        return self._curves[name]

    @cached_property
    def steps(self) -> Steps:
        if not self._net:
            return Steps(*np.empty((len(Steps._fields), 0)))
        parts = [(*net.points, net.weights, *map(net.column, Steps._fields[-3:])) for net in self._net]
        steps = Steps(*map(np.concatenate, zip(*parts, strict=True)))
        return steps.take(steps.weight > 0)

    def gradients(self, *, earliest: bool = False) -> Gradients | None:
        """The latest few readings, or the earliest."""
        infos = outer_samples(self.reader, GRADIENTS, self.rank, _GRADIENT_READINGS, earliest=earliest)
        return read_gradients(self.reader, Window(infos[0].step, infos[-1].step), _GRADIENT_READINGS) if infos else None

    @cached_property
    def latest_gradients(self) -> Gradients | None:
        return self.gradients()

    @cached_property
    def rhythm(self) -> Rhythm:
        speaker = self.speakers.get(self.rank)
        if speaker is None or self.run.state != "running":
            return Rhythm()
        timers: dict[str, float] = {}
        for total in load_timers(self.reader.db, self.run.id, self.rank):
            path = "/".join(total.path)
            timers[path] = max(timers.get(path, 0.0), total.max_s)
        skew_s = speaker.last_seen - speaker.digest.last_time
        logged_ms = max((entry.summary.last_time_ms for entry in self._metrics.values()), default=None)
        since_ms, counts_steps = speaker.started * 1000, speaker.digest.counts_steps
        sources = (join([net.points for net in self._net]), self.curve(next(iter(self.losses), None)))
        return Rhythm(
            max(_longest_pause_s(points.take(points.time_ms >= since_ms), counts_steps) for points in sources),
            dict(heapq.nlargest(_MAX_TIMERS, timers.items(), key=lambda timer: timer[1])),
            None if logged_ms is None else logged_ms / 1000 + skew_s,
            skew_s,
        )

    @cached_property
    def _net(self) -> list[NetSamples]:
        timed = [e for e in catalog.entries(self.reader.db, self.run.id, "net", self.rank) if e.name == "seconds"]
        return [NetSamples(self.reader, self.rank, w) for entry in timed for w in stretches(self.reader, entry)]

    @cached_property
    def _metrics(self) -> dict[str, Entry]:
        """The lowest rank's, and those of the rank that logs the objective."""
        judgement = self.run.digest.judgement
        ranks = sorted({self.rank, judgement.rank if judgement else self.rank}, reverse=True)
        return {e.name: e for rank in ranks for e in catalog.entries(self.reader.db, self.run.id, "metric", rank)}


def _distance_from_training_loss(name: str) -> int:
    """Return 0 for the whole training loss, 1 for its main term, and 2 for any other metric."""
    terms = "" if is_held_out(name) else " ".join(get_terms(name))
    return 0 if terms == "loss" else 1 if terms in _MAIN_LOSS_TERMS else 2


def _longest_pause_s(points: Points, counts_steps: bool) -> float:
    """The longest time that the run has gone without a sign of progress."""
    strides, gaps_s = np.diff(points.step.astype(np.float64)), np.diff(points.time_ms) / 1000
    moved = strides > 0
    if not moved.any():
        return float(gaps_s.max(initial=0.0))
    if counts_steps:
        # The steps between two points were progress too.
        gaps_s = gaps_s - np.maximum(strides - 1, 0) * np.median(gaps_s[moved] / strides[moved])
    # A far longer stride than usual is a seam between excerpts.
    return float(gaps_s[strides <= 50 * np.median(strides[moved])].max(initial=0.0))
