"""Follows one operator step to the moment at which each optimizer's gradients are whole and true."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from observer.pytorch import gradients_patches, internals, patches
from observer.pytorch.gradients_layers import Layer, Reading, layers_of, survey_gradients
from observer.pytorch.gradients_survey import Survey
from observer.pytorch.internals import hidden, hidden_with_callees
from observer.pytorch.models import WatchedModel
from observer.pytorch.regions import compiled_in, update_count
from observer.pytorch.tensor_reads import is_capturing, plain_arithmetic
from observer.pytorch.update_hooks import UpdateHooks
from observer.spans import PauseSpan
from observer.timeline import EXCLUDED

if TYPE_CHECKING:
    from observer.session import Session

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextlib.contextmanager
def our_time(session: "Session") -> Iterator[None]:
    """Kept out of the step's figures, charged to the sampling budget, and harmless if it fails."""
    began = perf_counter()
    with session.guard, PauseSpan(session.stepper, session.guard, EXCLUDED), plain_arithmetic():
        yield
    session.samples.costs.operator_s += perf_counter() - began


def readable_now(layers: list[Layer]) -> list[Layer]:
    return [] if any(is_capturing(layer.weights) for layer in layers[:1]) else layers


class GradientStep:
    """Each optimizer is read at its first update in the step. A model without one is read after each backward pass."""

    def __init__(self, session: "Session", models: list[WatchedModel], step: int, *, loss_is_finite: bool) -> None:
        self.ran_backward = self.recorded = False
        self._session, self._models, self._step, self._loss_is_finite = session, models, step, loss_is_finite
        self._thread = threading.get_ident()
        self._due = list(dict.fromkeys(optimizer for watched in models for optimizer in watched.optimizers))
        self._hooks = UpdateHooks()
        self._found: list[list[Layer]] | None = None
        self._before_clipping: dict[str, Survey] = {}
        self._updating: dict[Optimizer, Reading | None] = {}
        self._depth = 0
        self._without_optimizer: Reading | None = None
        self._scaler = next((watched.scaler for watched in models if watched.scaler is not None), None)
        self._unscaled = self._in_scaler_step = False
        self._region: FrameType | None = None
        self._update_counts: dict[Optimizer, int] = {}

    def open(self) -> None:
        """`close` must follow, even if this fails."""
        patches.listeners.include(self, wanted=True)
        self._show(True)

    def close(self) -> None:
        self._show(False)
        patches.listeners.include(self, wanted=False)
        reading, self._without_optimizer = self._without_optimizer, None
        if reading is not None:
            with plain_arithmetic():
                self._record(reading)

    def enter_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> patches.Leave | None:
        # The engine's `accumulate_grad` is false for `torch.autograd.grad`, which leaves `.grad` alone.
        ours = self._is_our_thread() and kwargs.get("accumulate_grad", True)
        return self._after_backward if ours and not (internals.is_tracing() or internals.inside_backward()) else None

    def enter_wait(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return None

    def cross_compiled_boundary(self, frame: FrameType, compiling: bool) -> None:
        """Dynamo would trace our hooks, so an update inside compiled code is read from before and after it."""
        with self._session.guard:
            if self._region is frame:
                self._region = None
                self._show(True)
                self._after_compiled_code()
            elif compiling and self._region is None and not self._depth and self._is_our_thread():
                self._region = frame
                self._show(False)
                if self.ran_backward and not isinstance(compiled_in(frame).owner, nn.Module):
                    self._expect_compiled_update()

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._is_our_thread():
            return
        with self._session.guard:
            match event:
                case "before_clip" if self._due:
                    self._before_clip(args[0][0])
                case "after_scale" if args[0].is_enabled():
                    self._scaler = args[0]
                case "after_unscale" if args[0].is_enabled():
                    self._unscaled = True
                    for layer in self._layers_in(args[1]) if self._before_clipping else ():
                        self._before_clipping.pop(layer.name, None)
                case "before_scaler_step" if args[0].is_enabled():
                    self._scaler, self._in_scaler_step = args[0], True
                case "after_scaler_step" if self._in_scaler_step:
                    self._after_scaler_step(args[1])
                    self._in_scaler_step = False

    def _after_backward(self) -> None:
        self.ran_backward, self._unscaled, self._found = True, False, None
        self._before_clipping.clear()
        with our_time(self._session):
            self._read_without_optimizer()
        if self._region is not None:
            self._expect_compiled_update()

    def _read_without_optimizer(self) -> None:
        optimized = {id(each) for watched in self._models for one in watched.optimizers for each in _held_by(one)}
        alone = [some for some in self._layers_by_model() if not any(id(each.parameter) in optimized for each in some)]
        layers = readable_now([layer for some in alone for layer in some])
        if any(layer.gradient is not None for layer in layers):
            self._without_optimizer = self._read_unseen_update(layers, updating=False)

    def _before_clip(self, gradients: list[Tensor]) -> None:
        with our_time(self._session):
            clipped = set(map(id, gradients))
            layers = [layer for layer in self._layers() if id(layer.parameter.grad) in clipped]
            fresh = readable_now([layer for layer in layers if layer.name not in self._before_clipping])
            self._before_clipping |= survey_gradients(fresh)

    @hidden_with_callees
    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not self._is_our_thread():
            return None
        # A subclass that calls its parent's `step` runs the hooks twice.
        self._depth += 1
        if optimizer not in self._due:
            return None
        self._due.remove(optimizer)
        self._updating[optimizer] = None
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._reading_after(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._reading_after(args[1], optimizer), *args[2:]), kwargs
        self._read_update(optimizer)
        return None

    def _reading_after(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        @hidden
        def closure_then_read(*args: Any, **kwargs: Any) -> Any:
            # Compiled code in the closure must not meet our patches.
            depth, self._depth = self._depth, 0
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._depth = depth
            self._read_update(optimizer)
            return loss

        return closure_then_read

    @hidden_with_callees
    def _read_update(self, optimizer: Optimizer) -> None:
        if self._updating.get(optimizer, False) is not None:
            return
        with our_time(self._session):
            reading = self._read(self._layers_in(optimizer), updating=True)
            # A fused optimizer is handed the scale and the verdict, and unscales or skips inside its kernel.
            reading.divisor = _copy(getattr(optimizer, "grad_scale", None))
            if (found_inf := _copy(getattr(optimizer, "found_inf", None))) is not None:
                reading.skipped = found_inf
            self._updating[optimizer] = reading

    @hidden_with_callees
    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._depth and self._is_our_thread():
            self._depth -= 1
            while self._updating and not self._depth:
                if reading := self._updating.popitem()[1]:
                    with our_time(self._session):
                        self._record(reading)

    def _after_scaler_step(self, given: Any) -> None:
        """An optimizer that is still due was never called: the scaler found gradients that are not finite."""
        for optimizer in [each for each in self._due if each.param_groups is given.param_groups]:
            self._due.remove(optimizer)
            with our_time(self._session):
                reading = self._read(self._layers_in(optimizer), updating=False)
                reading.skipped = True
                self._record(reading)

    def _expect_compiled_update(self) -> None:
        with our_time(self._session):
            for optimizer in self._due:
                self._update_counts[optimizer] = update_count(optimizer)
                self._updating[optimizer] = self._read_unseen_update(self._layers_in(optimizer), updating=True)

    def _after_compiled_code(self) -> None:
        while self._update_counts:
            optimizer, count = self._update_counts.popitem()
            reading = self._updating.pop(optimizer, None)
            if reading is not None and update_count(optimizer) != count:
                self._due.remove(optimizer)
                with our_time(self._session):
                    self._record(reading)

    def _read(self, layers: list[Layer], *, updating: bool) -> Reading:
        reading = Reading(readable_now(layers), updating=updating)
        reading.take_gradients(self._before_clipping)
        reading.loss_scale = _copy(getattr(self._scaler, "_scale", None)) if reading.layers else None
        return reading

    def _read_unseen_update(self, layers: list[Layer], *, updating: bool) -> Reading:
        reading = self._read(layers, updating=updating)
        if reading.loss_scale is not None:
            reading.divisor, reading.skipped = None if self._unscaled else reading.loss_scale, None
        return reading

    def _record(self, reading: Reading) -> None:
        self.recorded = True
        if reading.layers:
            reading.record(self._session, self._step, loss_is_finite=self._loss_is_finite)

    def _layers_by_model(self) -> list[list[Layer]]:
        # Found anew after each backward pass, when FSDP has put its sharded parameters back.
        if self._found is None:
            self._found = [layers_of(watched) for watched in self._models]
        return self._found

    def _layers(self) -> list[Layer]:
        """A parameter that models share goes by its first name."""
        distinct: dict[int, Layer] = {}
        for layers in self._layers_by_model():
            for layer in layers:
                distinct.setdefault(id(layer.parameter), layer)
        return list(distinct.values())

    def _layers_in(self, optimizer: Optimizer) -> list[Layer]:
        held = set(map(id, _held_by(optimizer)))
        return [layer for layer in self._layers() if id(layer.parameter) in held]

    def _show(self, shown: bool) -> None:
        gradients_patches.listeners.include(self, wanted=shown)
        self._hooks.take_off()
        if shown:
            self._hooks.put_on([*self._due, *self._updating], self._before_update, self._after_update)

    def _is_our_thread(self) -> bool:
        return threading.get_ident() == self._thread


def _held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _copy(value: object) -> Tensor | None:
    return value.clone() if isinstance(value, Tensor) and not is_capturing(value) else None
