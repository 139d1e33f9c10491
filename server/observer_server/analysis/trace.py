"""Operator steps as they were recorded, a page at a time."""

import numpy as np

from observer.operators import SAMPLE_KIND, OperatorProfile
from observer.results.timing import Operator
from observer.results.trace import OperatorStep, Trace
from observer_server.store.reader import RunReader, Window
from observer_server.store.samples import SampleInfo, list_samples, load_samples, sampled_steps


def read_trace(reader: RunReader, window: Window, limit: int, *, rank: int | None, marker: int | None) -> Trace:
    """The first `limit` steps, each with all its ranks."""
    steps = sampled_steps(reader, SAMPLE_KIND, window, rank=rank, marker=marker)
    shown = window._replace(first=steps[0], last=steps[:limit][-1]) if steps else window
    infos = list_samples(reader, SAMPLE_KIND, shown, rank=rank, marker=marker)
    page = sorted(infos, key=lambda info: (info.step, info.rank))
    items = [_operator_step(*loaded) for loaded in load_samples(reader, SAMPLE_KIND, page, OperatorProfile)]
    return Trace(items, np.array(steps[limit:], np.int64))


def _operator_step(info: SampleInfo, profile: OperatorProfile) -> OperatorStep:
    operators = [
        Operator(one.name, one.type, one.phase, one.calls, one.seconds, one.host_seconds, one.flops, one.input_shapes)
        for one in sorted(profile.operators, key=lambda one: one.start_s)
    ]
    return OperatorStep(
        step=info.step,
        rank=info.rank,
        time=info.time_ms / 1000,
        marker=info.marker,
        clock=profile.clock,
        seconds=profile.seconds,
        phases=profile.phases,
        operators=operators,
        notes=profile.notes,
    )
