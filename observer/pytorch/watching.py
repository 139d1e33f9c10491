"""`Run.watch`."""

from typing import TYPE_CHECKING, Any

import torch

from observer.clock import host_clock_note
from observer.guard import Guard
from observer.pytorch import patches
from observer.pytorch.cuda_clock import prefer_device
from observer.pytorch.gradients import watch_gradients
from observer.pytorch.models import WatchedModel, type_name
from observer.pytorch.tracer import Tracer
from observer.timeline import Timeline

if TYPE_CHECKING:
    from observer.session import Session


class Watcher:
    """A run's one instrument for all its models, since a backward pass may go through several."""

    def __init__(self, guard: Guard) -> None:
        self.models: list[WatchedModel] = []
        self._guard = guard
        self._tracer: Tracer | None = None

    def add(self, watched: WatchedModel) -> None:
        model = watched.model
        earlier = [each for each in self.models if each.model is model]
        others = [each for each in self.models if each.model is not None and each.model is not model]
        taken = {each.name for each in others}
        if watched.name and watched.name in taken:
            # The name has gone to a new model, as when each fold of a cross-validation builds its own.
            others = [each for each in others if each.name != watched.name]
        elif not watched.name and earlier:
            watched.name = earlier[0].name
        elif not watched.name and "" in taken and model is not None:
            names = (type_name(model) + (f"_{count}" if count > 1 else "") for count in range(1, len(taken) + 2))
            watched.name = next(name for name in names if name not in taken)
        self.models = [*others, watched]
        self.follow_devices()

    def follow_devices(self) -> list[torch.device]:
        """Where the models are now. From the next step on, the clock is that of the first one's GPU."""
        devices = [device for watched in self.models for device in watched.devices()]
        prefer_device(next((device for device in devices if device.type == "cuda"), None))
        return devices

    def attach(self, timeline: Timeline, step: int) -> None:
        self._tracer = tracer = Tracer(timeline, self._guard)
        patches.listeners.include(tracer, wanted=True)
        for watched in self.models:
            tracer.add(watched)
        devices = self.follow_devices()
        for kind in {device.type for device in devices} - {"cpu", "meta", timeline.clock.name}:
            timeline.notes.add(host_clock_note(kind))
        gpus = [device for device in devices if device.type == "cuda"]
        if len(set(gpus)) > 1:
            timeline.notes.add(f"times are those of {gpus[0]}: work on other GPUs counts where that one waits for it")

    def detach(self) -> None:
        if (tracer := self._tracer) is not None:
            patches.listeners.include(tracer, wanted=False)
            tracer.close()
            self._tracer = None


def watcher_of(session: "Session") -> Watcher:
    instruments = session.stepper.instruments
    for instrument in instruments:
        if isinstance(instrument, Watcher):
            return instrument
    watcher = Watcher(session.guard)
    instruments.append(watcher)
    return watcher


def watch(
    session: "Session", model: object, optimizer: object = None, *, name: str | None = None, scaler: Any = None
) -> WatchedModel:
    watched = WatchedModel(model, optimizer, name, scaler)
    watcher = watcher_of(session)
    watcher.add(watched)
    watch_gradients(session, watcher)
    return watched
