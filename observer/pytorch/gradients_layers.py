"""A watched model's trainable parameters, and one reading of some of them, from the device to the journal."""

import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from observer import gradients
from observer.array_reads import Read, together, when_read
from observer.gradients import GradientReading, LayerReading, LayerSketch
from observer.pytorch.gradients_survey import Figures, Survey, Tensors, WeightChange
from observer.pytorch.models import WatchedModel
from observer.pytorch.tensor_reads import to_host
from observer.sample_size import split_rows

if TYPE_CHECKING:
    from observer.session import Session

_NOTHING: Read[Any] = Read(lambda: None)
_EMPTY = Figures(0.0, 0, 0, None)


class Layer(NamedTuple):
    name: str
    parameter: Tensor

    @property
    def weights(self) -> Tensor:
        return _local(self.parameter)

    @property
    def gradient(self) -> Tensor | None:
        """None too while it is a partial sum, which only a collective could finish."""
        gradient = self.parameter.grad
        if gradient is None or getattr(gradient, "placements", None) != getattr(self.parameter, "placements", None):
            return None
        return _local(gradient)

    def blank_reading(self) -> LayerReading:
        parameter: Any = self.parameter
        shard, shards = 0, 1
        for axis, placement in enumerate(getattr(parameter, "placements", ())):
            if not placement.is_replicate():
                mesh = parameter.device_mesh
                shard, shards = shard * mesh.size(axis) + mesh.get_local_rank(axis), shards * mesh.size(axis)
        return LayerReading(self.name, shard, shards, self.weights.numel() * (1 + parameter.is_complex()))


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def layers_of(watched: WatchedModel) -> list[Layer]:
    found: dict[int, Layer] = {}
    for index, (path, module) in enumerate(watched.modules()):
        prefix = f"{path}." if index or watched.name else ""
        for key, parameter in module._parameters.items():
            if parameter is not None and _is_readable(parameter):
                found.setdefault(id(parameter), Layer(prefix + key, parameter))
    return list(found.values())


def _is_readable(parameter: Tensor) -> bool:
    local = _local(parameter)
    # The first FSDP's flat shards do not say which part of the whole they are.
    return (
        parameter.requires_grad
        and parameter.is_leaf
        and type(local) in (Tensor, nn.Parameter)
        and (local.is_cuda or local.is_cpu)
        and local.layout == torch.strided
        and not hasattr(parameter, "_fsdp_flattened")
    )


def survey_gradients(layers: Iterable[Layer]) -> dict[str, Survey]:
    """The one survey, under the name of each layer that has a gradient."""
    present = {layer.name: gradient for layer in layers if (gradient := layer.gradient) is not None}
    return dict.fromkeys(present, Survey(present, count_non_zero=True))


def rehearse(session: "Session", layers: list[Layer]) -> None:
    """Launch a reading's kernels and discard the result. CUDA waits for the GPU when it first loads a kernel."""
    weights = {layer.name: layer.weights for layer in layers}
    reads: list[Read[Any]] = [Survey(weights, count_non_zero=True).read(), WeightChange(weights).read(weights)]
    when_read(session, together(reads, list), lambda results: None)


class Reading:
    """Some layers around one update. Its scales and flags are our own copies, still on the device."""

    def __init__(self, layers: list[Layer], *, updating: bool) -> None:
        self.layers = layers
        self.gradients: dict[str, Survey] = {}
        self.divisor: Tensor | None = None
        """The loss scale, if the gradients still carry it."""
        self.loss_scale: Tensor | None = None
        self.skipped: Tensor | bool | None = False
        """None where a scaler is at work unseen: it skips whenever a gradient is not finite."""
        self.counts_only = False
        """Nothing is known of the gradients' scale, and the reading is kept only if it finds a fault."""
        self._weights = Survey(self._current_weights(), count_non_zero=False)
        self._change = WeightChange(self._current_weights()) if updating else None

    def take_gradients(self, earlier: dict[str, Survey]) -> None:
        """Those in `earlier` were surveyed before they were clipped."""
        self.gradients = {layer.name: earlier.pop(layer.name) for layer in self.layers if layer.name in earlier}
        self.gradients |= survey_gradients(layer for layer in self.layers if layer.name not in self.gradients)

    def record(self, session: "Session", step: int, *, loss_is_finite: bool) -> None:
        """Call once the update is launched."""
        blanks, now, marker = (
            [layer.blank_reading() for layer in self.layers],
            session.journal.clock.read_time(),
            session.samples.marker,
        )
        surveys = list(dict.fromkeys(self.gradients.values()))
        sources = {name: surveys.index(survey) for name, survey in self.gradients.items()}
        counts_only = self.counts_only
        change = _NOTHING if self._change is None else self._change.read(self._current_weights())
        scalars = [_scalar(value) for value in (self.divisor, self.loss_scale, self.skipped)]

        def write(results: list[Any]) -> None:
            divisor, loss_scale, skipped, weights, changes, *surveyed = results
            found = {name: surveyed[at].get(name, _EMPTY) for name, at in sources.items()}
            if skipped is None:
                skipped = any(figures.non_finite for figures in found.values())
            sketches: list[LayerSketch] = []
            for layer in blanks:
                _fill_weights(layer, weights.get(layer.name, _EMPTY), sketches)
                if changes is not None and not skipped:
                    layer.update_norm = changes.get(layer.name, 0.0)
                if (figures := found.get(layer.name)) is not None:
                    layer.non_finite = figures.non_finite
                    if not counts_only:
                        _fill_gradient(layer, figures, 1.0 if divisor is None else divisor or math.nan, sketches)
            reading = GradientReading(math.hypot(*(each.gradient_norm or 0 for each in blanks)), bool(skipped), blanks)
            verdict = gradients.verdict(reading, loss_scale, loss_is_finite=loss_is_finite)
            if not counts_only or verdict == gradients.FAULT:
                for layers in split_rows(blanks):
                    part = GradientReading(reading.total_norm, reading.skipped, layers)
                    session.samples.record(gradients.SAMPLE_KIND, part, step=step, now=now, marker=marker, name=verdict)
            if not counts_only:
                for rows in split_rows(sketches):
                    session.samples.record(gradients.SKETCH_KIND, rows, step=step, now=now, marker=marker)

        def write_and_charge(results: list[Any]) -> None:
            began = time.perf_counter()
            write(results)
            session.samples.costs.operator_s += time.perf_counter() - began

        read = together([*scalars, self._weights.read(), change, *(survey.read() for survey in surveys)], list)
        when_read(session, read, write if read.ready is None else write_and_charge)

    def _current_weights(self) -> Tensors:
        return {layer.name: layer.weights for layer in self.layers}


def _scalar(value: Tensor | bool | None) -> Read[Any]:
    if isinstance(value, Tensor):
        return together([to_host(_local(value))], lambda arrays: float(arrays[0].sum()))
    return Read(lambda: value)


def _fill_weights(layer: LayerReading, figures: Figures, sketches: list[LayerSketch]) -> None:
    layer.weight_norm, layer.non_finite_weights = figures.norm, figures.non_finite
    sketches += _sketch("weights", layer, figures, 1.0)


def _fill_gradient(layer: LayerReading, figures: Figures, divisor: float, sketches: list[LayerSketch]) -> None:
    layer.gradient_norm, layer.zeros = figures.norm / divisor, layer.size - figures.non_zero
    sketches += _sketch("gradients", layer, figures, divisor)


def _sketch(kind: str, layer: LayerReading, figures: Figures, divisor: float) -> list[LayerSketch]:
    if figures.sample is None:
        return []
    finite = np.sort(figures.sample[np.isfinite(figures.sample)])
    positions = (gradients.SKETCH_FRACTIONS * (len(finite) - 1) + 0.5).astype(np.intp)
    points = finite[positions].astype(np.float64) if len(finite) else np.full(len(positions), np.nan)
    with np.errstate(all="ignore"):
        packed = (points / divisor).astype("<f4").tobytes()
    return [
        LayerSketch(f"{kind}/{layer.name}", layer.shard, layer.size - figures.non_finite, figures.non_finite, packed)
    ]
