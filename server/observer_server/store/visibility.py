"""What resumes hide. Worked out when reading, so journals may arrive in any order and nothing is rewritten."""

import bisect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from observer_server.store.points import run_starts
from observer_server.store.resumes import COLUMNS, EVER, ResumeReader

_ResumesOf = Callable[[int, float], np.ndarray]
"""Given a rank and a time, its resumes from then on, by journal and epoch."""


class _LaterResumes:
    """The resumes that cover a rank, asked for the lowest step among those after a given time."""

    def __init__(self, resumes_of: _ResumesOf, rank: int, since: float) -> None:
        """Those before `since` are read only if an earlier time is asked about."""
        resumes = resumes_of(rank, since)
        if rank:
            of_leader = resumes_of(0, since)
            resumes = np.concatenate([resumes, of_leader[of_leader["world_size"] <= rank]])
        ordered = resumes.take(resumes["time"].argsort())
        self._arrays = ordered["time"] * 1000, np.minimum.accumulate(ordered["step"][::-1])[::-1]
        self._times_ms: list[float] = self._arrays[0].tolist()
        self._lowest: list[int] = self._arrays[1].tolist()
        self._since_ms = since * 1000
        self._all = cache(partial(_LaterResumes, resumes_of, rank, EVER))

    def lowest_after(self, time_ms: float) -> float:
        if time_ms < self._since_ms:
            return self._all().lowest_after(time_ms)
        index = bisect.bisect_right(self._times_ms, time_ms)
        return self._lowest[index] if index < len(self._lowest) else math.inf

    def spare(self, step: np.ndarray, time_ms: np.ndarray) -> np.ndarray:
        """Which of these records no later resume hides."""
        times_ms, lowest = (self if time_ms.min() >= self._since_ms else self._all())._arrays
        later = times_ms.searchsorted(time_ms, side="right")
        spared: np.ndarray = (later == len(times_ms)) | (step < lowest.take(later, mode="clip"))
        return spared


class _OwnResumes:
    """A rank's resumes by journal and epoch."""

    def __init__(self, resumes: np.ndarray) -> None:
        self._journals: list[int] = resumes["journal"].tolist()
        self._epochs: list[int] = resumes["epoch"].tolist()
        self._times_ms: list[float] = (resumes["began"] * 1000).tolist()
        steps, bounds = resumes["step"].copy(), run_starts(resumes["journal"])
        for index in (np.diff(bounds) > 1).nonzero()[0].tolist():
            span = slice(bounds[index], bounds[index + 1])
            steps[span] = np.minimum.accumulate(steps[span][::-1])[::-1]
        self._lowest_from: list[int] = steps.tolist()

    def around(self, journal: int, epoch: int) -> tuple[float, float]:
        """The lowest step to which the journal went back after this epoch, and when the epoch began."""
        first, end = bisect.bisect_left(self._journals, journal), bisect.bisect_right(self._journals, journal)
        later = bisect.bisect_right(self._epochs, epoch, first, end)
        began_ms = self._times_ms[later - 1] if later > first and self._epochs[later - 1] == epoch else 0.0
        return self._lowest_from[later] if later < end else math.inf, began_ms


class Cuts(NamedTuple):
    """For the records of one journal in one epoch: the step from which they are hidden."""

    own_limit: float
    """From the journal's own later resumes, which go by position and not by time."""
    by_time: _LaterResumes
    not_before_ms: float
    """When the epoch began. Its records come after that resume, even those whose time was rounded down past it."""

    def limit(self, time_ms: float) -> float:
        """Records made at this time are hidden from this step on. It never falls as time goes on."""
        return min(self.own_limit, self.by_time.lowest_after(max(time_ms, self.not_before_ms)))

    def visible(self, step: np.ndarray, time_ms: np.ndarray) -> np.ndarray | None:
        """A mask, or None if nothing is hidden."""
        if self is NO_CUTS or not len(step) or int(step.max()) < self.limit(int(time_ms.min())):
            return None
        visible = self.by_time.spare(step, np.maximum(time_ms, self.not_before_ms))
        return visible if self.own_limit == math.inf else visible & (step < self.own_limit)


NO_CUTS = Cuts(math.inf, _LaterResumes(lambda _rank, _since: np.empty(0, COLUMNS), 0, EVER), 0.0)


class Visibility:
    """Ranks and journals are worked out when asked for, since most readers want a few of what may be thousands."""

    def __init__(self, stored: ResumeReader | None, leave_out: tuple[int, int] | None = None) -> None:
        """None stands for a run that has no resumes."""
        self._stored, self._leave_out = stored, leave_out
        self._ranks: dict[tuple[int, float], tuple[_OwnResumes, _LaterResumes]] = {}
        self._cuts: dict[tuple[int, int], Cuts] = {}

    def before(self, journal: int, epoch: int) -> "Visibility":
        """As it was before the journal's resumes from this epoch on."""
        return Visibility(self._stored, (journal, epoch))

    def cuts(self, journal: int, rank: int, epoch: int) -> Cuts:
        if (stored := self._stored) is None:
            return NO_CUTS
        if (cuts := self._cuts.get((journal, epoch))) is None:
            since = stored.since_for(journal, rank, epoch)
            if (rank, since) not in self._ranks:
                resumes_of = stored.of_rank if self._leave_out is None else partial(_without, stored, *self._leave_out)
                self._ranks[rank, since] = _OwnResumes(resumes_of(rank, since)), _LaterResumes(resumes_of, rank, since)
            own, by_time = self._ranks[rank, since]
            own_limit, began_ms = own.around(journal, epoch)
            cuts = self._cuts[journal, epoch] = Cuts(own_limit, by_time, began_ms)
        return cuts


def _without(stored: ResumeReader, journal: int, from_epoch: int, rank: int, since: float) -> np.ndarray:
    resumes = stored.of_rank(rank, since)
    kept: np.ndarray = resumes[(resumes["journal"] != journal) | (resumes["epoch"] < from_epoch)]
    return kept
