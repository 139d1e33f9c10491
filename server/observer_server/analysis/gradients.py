"""Gradient readings, put together from the ranks' shards."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from observer.gradients import FAULT, OVERFLOW, SAMPLE_KIND, GradientReading, LayerReading
from observer.results.gradients import Fault, Gradients, Layer
from observer_server.store.reader import EVERYTHING, RunReader, Window
from observer_server.store.samples import SampleInfo, list_samples, load_openings, load_samples

DEFAULT_POINTS = 100


class _TotalNorm(msgspec.Struct):
    total_norm: float


# How an encoded reading starts, less the byte that counts its fields. The norm's eight bytes follow.
_NORM_KEY = msgspec.msgpack.encode(_TotalNorm(0.0))[1:-8]


def read_gradients(
    reader: RunReader,
    window: Window = EVERYTHING,
    max_points: int = DEFAULT_POINTS,
    *,
    rank: int | None = None,
    marker: int | None = None,
) -> Gradients:
    """The whole model's figures, or with `rank`, those of that rank's own shards."""
    infos = list_samples(reader, SAMPLE_KIND, window, rank=rank, marker=marker)
    by_step: dict[int, list[SampleInfo]] = defaultdict(list)
    for info in infos:
        by_step[info.step].append(info)
    fault = _first_fault(reader, infos)
    steps = _chosen_steps(reader, by_step, max_points, fault)
    overflows = {info.step for info in infos if info.name == OVERFLOW}
    overflows -= {info.step for info in infos if info.name == FAULT}
    result = Gradients(np.array(steps, np.int64), [], [], [], len(by_step), len(overflows), fault)
    layers: dict[str, Layer] = {}
    for column, step in enumerate(steps):
        readings = _load(reader, by_step[step])
        norms = []
        for name, shards in _shards_by_layer(readings).items():
            layer = layers.get(name)
            if layer is None:
                blank: list[Any] = [[None] * len(steps) for _ in Layer.__struct_fields__[2:]]
                layer = layers[name] = Layer(name, 0, *blank)
            if rank is not None or len(shards) == shards[0].shards:
                _fill(layer, column, shards[0] if len(shards) == 1 else _joined(shards))
            if any(shard.gradient_norm is not None for shard in shards):
                norms.append(layer.gradient_norm[column])
        result.total_norm.append(_joint_norm(norms))
        result.skipped.append(any(reading.skipped for reading in readings))
    result.layers = list(layers.values())
    return result


def first_fault(reader: RunReader) -> Fault | None:
    """The first step with non-finite layers, a scaler's routine overflows apart. It reads only that step's samples."""
    return _first_fault(reader, list_samples(reader, SAMPLE_KIND, EVERYTHING, name=FAULT))


def _first_fault(reader: RunReader, infos: Sequence[SampleInfo]) -> Fault | None:
    faults = [info for info in infos if info.name == FAULT]
    if not faults:
        return None
    step = faults[0].step
    readings = _load(reader, [info for info in faults if info.step == step])
    layers = [layer for reading in readings for layer in reading.layers]
    gradients = dict.fromkeys(layer.name for layer in layers if layer.non_finite)
    weights = dict.fromkeys(layer.name for layer in layers if layer.non_finite_weights)
    return Fault(step, list(gradients), list(weights))


def _load(reader: RunReader, infos: Sequence[SampleInfo]) -> list[GradientReading]:
    by_rank = sorted(infos, key=lambda info: info.rank)
    return [reading for _, reading in load_samples(reader, SAMPLE_KIND, by_rank, GradientReading)]


def _chosen_steps(
    reader: RunReader, by_step: dict[int, list[SampleInfo]], max_points: int, fault: Fault | None
) -> list[int]:
    """From each stretch: the first fault, the last step, or else the largest norm among the steps with most ranks."""
    steps = list(by_step)
    if len(steps) <= max_points:
        return steps
    lowest = [min(infos, key=lambda info: info.rank) for infos in by_step.values()]
    norms = {
        info.step: norm for info, norm in _total_norms(reader, lowest) if not math.isnan(norm) and info.name != OVERFLOW
    }

    def interest(step: int) -> tuple[bool, int, float]:
        ranks = {info.rank for info in by_step[step]}
        return fault is not None and step == fault.step, len(ranks), norms.get(step, -1.0)

    if max_points == 1:
        return steps[-1:]
    stretches = np.array_split(np.array(steps[:-1], np.int64), max_points - 1)
    return [*(max(stretch.tolist(), key=interest) for stretch in stretches), steps[-1]]


def _total_norms(reader: RunReader, infos: Sequence[SampleInfo]) -> Iterator[tuple[SampleInfo, float]]:
    """Read `total_norm` from the prefix of each body. A body with another encoding is decoded in full."""
    # Decompressing every body makes a request for 2,000 readings of 200 layers take 1.9 times the CPU time.
    others = []
    for info, opening in load_openings(reader, SAMPLE_KIND, infos, len(_NORM_KEY) + 9):
        if opening[1:-8] == _NORM_KEY:
            yield info, struct.unpack(">d", opening[-8:])[0]
        else:
            others.append(info)
    yield from ((info, body.total_norm) for info, body in load_samples(reader, SAMPLE_KIND, others, _TotalNorm))


def _shards_by_layer(readings: Iterable[GradientReading]) -> dict[str, list[LayerReading]]:
    """Of replicas the first counts, unless a later one has a gradient and it has none."""
    found: dict[str, dict[int, LayerReading]] = defaultdict(dict)
    for reading in readings:
        for layer in reading.layers:
            shards = found[layer.name]
            earlier = shards.get(layer.shard)
            if earlier is None or (earlier.gradient_norm is None and layer.gradient_norm is not None):
                shards[layer.shard] = layer
    return {name: list(shards.values()) for name, shards in found.items()}


def _joined(shards: list[LayerReading]) -> LayerReading:
    return msgspec.structs.replace(
        shards[0],
        size=sum(shard.size for shard in shards),
        gradient_norm=_joint_norm([shard.gradient_norm for shard in shards]),
        weight_norm=_joint_norm([shard.weight_norm for shard in shards]),
        update_norm=_joint_norm([shard.update_norm for shard in shards]),
        zeros=_joint_count([shard.zeros for shard in shards]),
        non_finite=_joint_count([shard.non_finite for shard in shards]),
        non_finite_weights=_joint_count([shard.non_finite_weights for shard in shards]),
    )


def _fill(layer: Layer, column: int, whole: LayerReading) -> None:
    layer.size = whole.size
    layer.gradient_norm[column] = whole.gradient_norm
    layer.weight_norm[column] = whole.weight_norm
    if whole.weight_norm and whole.update_norm is not None:
        layer.update_ratio[column] = whole.update_norm / whole.weight_norm
    layer.zeros[column] = whole.zeros
    layer.non_finite[column] = whole.non_finite
    layer.non_finite_weights[column] = whole.non_finite_weights


def _joint_norm(norms: list[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    return math.hypot(*known) if known and len(known) == len(norms) else None


def _joint_count(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
