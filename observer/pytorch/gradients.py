"""When a watched model's gradients are read: on operator steps, and when the loss is not finite."""

import threading
from typing import TYPE_CHECKING

from observer.pytorch.gradients_layers import Reading, layers_of, rehearse
from observer.pytorch.gradients_step import GradientStep, our_time, readable_now
from observer.pytorch.tensor_reads import plain_arithmetic
from observer.timeline import Timeline

if TYPE_CHECKING:
    from observer.pytorch.watching import Watcher
    from observer.session import Session

_MAX_ACCUMULATION_STEPS = 256
# Joining a step has a cost, so at most about one in this many is joined.
_STEPS_PER_REQUEST = 32


class GradientWatcher:
    """An instrument for all of a run's watched models."""

    def __init__(self, session: "Session", watcher: "Watcher") -> None:
        self._session, self._watcher = session, watcher
        self._thread = threading.get_ident()
        self._step: GradientStep | None = None
        self._suspect = self._suspect_step = False
        self._next_look, self._look_gap = 0, _STEPS_PER_REQUEST
        self._followed = self._longest_followed = self._follow_from = 0

    def attach(self, timeline: Timeline, step: int) -> None:
        self._suspect_step, self._suspect = self._suspect, False
        self._step = GradientStep(self._session, self._watcher.models, step, loss_is_finite=not self._suspect_step)
        self._step.open()

    def detach(self) -> None:
        if (step := self._step) is not None:
            step.close()
            self._step = None
            self._follow_accumulation(step)

    def note_non_finite(self, name: str, step: int) -> None:
        """Called on any thread, under the journal's lock."""
        session, stepper = self._session, self._session.stepper
        is_loss = "loss" in name.lower() or name == session.metrics.tracker.objective.metric
        switched_off = stepper.sampling is not None and not stepper.sampling.init_rate
        progress = stepper.iterations or step
        if not is_loss or switched_off or not session.recording or progress < self._next_look:
            return
        self._next_look, self._look_gap = progress + self._look_gap, 2 * self._look_gap
        # The loop may stop here, and one more update would spread the fault over all layers.
        if threading.get_ident() in (self._thread, stepper.thread):
            self._look_now()
        if stepper.enabled:
            self._suspect = True
            stepper.join_next_step(self)

    def _look_now(self) -> None:
        session = self._session
        with our_time(session):
            layers = [layer for watched in self._watcher.models for layer in layers_of(watched)]
            reading = Reading(readable_now(layers), updating=False)
            reading.counts_only = True
            reading.take_gradients({})
            reading.record(session, session.metrics.step_for(None) or 0, loss_is_finite=False)

    def _follow_accumulation(self, step: GradientStep) -> None:
        """Where each micro-batch is a step, most operator steps hold no update. Now and then, stay on for it."""
        stepper = self._session.stepper
        wanted = self._suspect_step or (stepper.sampling is None and stepper.iterations >= self._follow_from)
        accumulating = step.ran_backward and not step.recorded and any(each.optimizers for each in self._watcher.models)
        if accumulating and wanted and self._followed < _MAX_ACCUMULATION_STEPS:
            self._followed += 1
            self._suspect |= self._suspect_step
            stepper.join_next_step(self)
        elif step.recorded or self._followed:
            self._longest_followed, self._followed = max(self._longest_followed, self._followed), 0
            self._follow_from = stepper.iterations + _STEPS_PER_REQUEST * (self._longest_followed + 1)


def watch_gradients(session: "Session", watcher: "Watcher") -> None:
    instruments = session.stepper.instruments
    if not any(isinstance(instrument, GradientWatcher) for instrument in instruments):
        gradient_watcher = GradientWatcher(session, watcher)
        instruments.append(gradient_watcher)
        session.metrics.on_non_finite = gradient_watcher.note_non_finite
    if session.recording:
        with session.guard, plain_arithmetic():
            if on_gpus := [layer for layer in layers_of(watcher.models[-1]) if layer.weights.is_cuda]:
                rehearse(session, readable_now(on_gpus))
