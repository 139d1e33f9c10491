"""Each rank's state, and how it has lately spent a step."""

from collections import defaultdict
from itertools import repeat

import msgspec
import numpy as np

from observer.operators import SAMPLE_KIND
from observer.results.ranks import RankInfo
from observer.timeline import WAIT
from observer_server.analysis.net import NetSamples
from observer_server.analysis.stragglers import Timing, find_stragglers
from observer_server.store.journals import StoredJournal, speakers
from observer_server.store.reader import RunReader, Window
from observer_server.store.runs import status_at
from observer_server.store.samples import list_samples, load_samples

# How much is read, over all ranks. It keeps the answer quick for a month of a thousand ranks.
_OPERATOR_SAMPLES, _NET_STEPS, _INPUT_SAMPLES = 4000, 2_000_000, 100_000
_LEAST_OPERATOR_STEPS, _MOST_OPERATOR_STEPS = 12, 200
_LEAST_NET_STEPS = 2000
_FEW_STEPS = 5


class _Phases(msgspec.Struct):
    """Of an operator sample, without its operators."""

    seconds: float
    phases: dict[str, float]


def read_ranks(reader: RunReader, window: Window, marker: int | None, now: float) -> list[RankInfo]:
    journals = speakers(reader.db, reader.run.id)
    ranks = {rank: _describe(journals[rank], now) for rank in sorted(journals)}
    if not ranks:
        return []
    last_step = min(window.last, max(info.steps for info in ranks.values()))
    net_window = window._replace(first=max(window.first, last_step - max(_NET_STEPS // len(ranks), _LEAST_NET_STEPS)))
    inputs: list[Timing] = []
    drawn_s: list[np.ndarray] = []
    for rank, info in ranks.items():
        net = NetSamples(reader, rank, net_window, marker)
        seconds, input_s = net.points.value, net.column("input_seconds")
        info.step_seconds, info.input_seconds = net.mean(seconds), net.mean(input_s)
        if reader.run.digest.world_size == 1:
            info.compute_seconds = info.step_seconds
        elif (drawn := np.flatnonzero(net.weights)[-(_INPUT_SAMPLES // len(ranks) + 1) :]).size:
            drawn_s.append(seconds[drawn])
            columns = (column[drawn].tolist() for column in (net.points.step, seconds, input_s))
            inputs += map(Timing._make, zip(repeat(rank), *columns))
    waits = _read_waits(reader, ranks, window, marker) if reader.run.digest.world_size > 1 else []
    if 0 < len({wait.step for wait in waits}) < _FEW_STEPS and (long_step_s := _long_step_s(drawn_s)):
        # Among so few, one hiccup would pass for a straggler. A real one's operator step is like its other steps.
        hiccups = {wait.step for wait in waits if wait.seconds > 2 * long_step_s}
        waits = [wait for wait in waits if wait.step not in hiccups]
    for rank, straggler in find_stragglers(waits, inputs).items():
        ranks[rank].straggler = True
        ranks[rank].delay_seconds, ranks[rank].cause = straggler
    return list(ranks.values())


def _long_step_s(by_rank: list[np.ndarray]) -> float:
    return max([0.0, *(float(np.quantile(seconds, 0.9)) for seconds in by_rank)])


def _describe(journal: StoredJournal, now: float) -> RankInfo:
    digest = journal.digest
    return RankInfo(
        rank=journal.rank,
        status=status_at(journal.state or "running", journal.last_seen, now),
        host=digest.host,
        steps=digest.steps,
        last_seen=journal.last_seen,
        error=digest.error,
        overhead=digest.heartbeat.overhead if digest.heartbeat else None,
    )


def _read_waits(reader: RunReader, ranks: dict[int, RankInfo], window: Window, marker: int | None) -> list[Timing]:
    """Fill in compute and wait from the latest operator steps, and return those in which ranks met."""
    wanted = min(max(_OPERATOR_SAMPLES // len(ranks), _LEAST_OPERATOR_STEPS), _MOST_OPERATOR_STEPS)
    if earliest := list_samples(reader, SAMPLE_KIND, window, rank=min(ranks), marker=marker)[-wanted:][:1]:
        window = window._replace(first=earliest[0].step)
    infos = [info for info in list_samples(reader, SAMPLE_KIND, window, marker=marker) if info.rank in ranks]
    infos = [info for info in infos if info.odds > 0] or infos
    waits: list[Timing] = []
    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for info, body in load_samples(reader, SAMPLE_KIND, infos, _Phases):
        wait_s = body.phases.get(WAIT.phase)
        totals[info.rank] += (info.odds or 1.0) * np.array([1.0, body.seconds, wait_s or 0.0])
        if wait_s is not None:
            waits.append(Timing(info.rank, info.step, body.seconds, wait_s))
    for rank in {wait.rank for wait in waits}:
        _, seconds, mean_wait_s = (totals[rank] / totals[rank][0]).tolist()
        ranks[rank].compute_seconds, ranks[rank].wait_seconds = seconds - mean_wait_s, mean_wait_s
    return waits
