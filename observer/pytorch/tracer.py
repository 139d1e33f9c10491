"""Follows one operator step through every watched model, and tells the timeline what is running."""

import threading
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from observer.guard import Guard
from observer.pytorch import internals, patches
from observer.pytorch.backward import BackwardPass
from observer.pytorch.flops import count_flops, input_shapes
from observer.pytorch.graph import Call, Origins
from observer.pytorch.internals import hidden_with_callees
from observer.pytorch.models import WatchedModel, type_name
from observer.pytorch.probes import Probe
from observer.pytorch.regions import compiled_in, update_count
from observer.pytorch.update_hooks import UpdateHooks
from observer.timeline import BACKWARD, EXCLUDED, FORWARD, OTHER, WAIT, Activity, Detail, Timeline

_PHASES_ONLY = "this PyTorch lacks what timing modules needs; forward is all that ran before a backward pass"
_OTHER_THREADS = "modules that were called from other threads are not timed"
_RECOMPUTED = "backward times include the forward calls that activation checkpointing repeats"
_COMPILED_AUTOGRAD = "compiled autograd is on, so the backward pass is timed whole"


class Entered(NamedTuple):
    """An operator that is running, and what to go back to after it."""

    call: Call
    detail: Detail
    origins: Origins
    outer_call: Call | None
    outer: Activity


class Region(NamedTuple):
    frame: FrameType
    entered: Entered | None
    updates: list[int]


class Tracer:
    """It follows the thread that opened the step, and autograd's threads while that one is in a backward pass."""

    def __init__(self, timeline: Timeline, guard: Guard) -> None:
        self.timeline, self._guard = timeline, guard
        self._thread = threading.get_ident()
        self._times_modules = internals.can_time_modules()
        self._names: dict[int, tuple[str, str]] = {}
        self._probes: list[tuple[nn.Module, Probe]] = []
        self._optimizers: list[Optimizer] = []
        self._before_updates: list[Activity] = []
        # Dynamo would trace these, and so compile again: they come off while compiled code runs.
        self._custom_calls: list[nn.Module] = []
        self._custom_probes: list[tuple[nn.Module, Probe]] = []
        self._optimizer_hooks = UpdateHooks()
        self._origins: dict[int, Origins] = {}
        self._foreign_numbers: dict[int, range] = {}
        self._backward_depth = 0
        self._region: Region | None = None
        if not self._times_modules:
            timeline.notes.add(_PHASES_ONLY)

    def add(self, watched: WatchedModel) -> None:
        if self._times_modules:
            for path, module in watched.modules(whole=(nn.DataParallel,)):
                if id(module) in self._names:
                    continue
                self._names[id(module)] = (path, type_name(module))
                if type(module).__call__ is nn.Module.__call__:
                    Probe(module, self, self._probes)
                else:
                    self._custom_calls.append(module)
                if isinstance(module, nn.DataParallel):
                    self.timeline.notes.add(f"{path} is a DataParallel, and is timed whole")
        self._optimizers += [each for each in watched.optimizers if each not in self._optimizers]
        self._hide_from_dynamo()
        self._show()

    def close(self) -> None:
        self._before_updates.clear()
        self._hide_from_dynamo()
        _remove(self._probes)
        self._custom_calls, self._optimizers, self._region = [], [], None

    @hidden_with_callees
    def enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | None:
        with self._guard:
            if not self._following():
                self._note_foreign_call()
            elif self._region is None and not torch._C._is_tracing():
                entered = self._enter(*self._names[id(module)])
                if entered.detail.input_shapes is None:
                    entered.detail.input_shapes = input_shapes((*args, *kwargs.values()))
                return entered
        return None

    @hidden_with_callees
    def leave_module(self, entered: Entered, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        with self._guard:
            self._leave(entered)
            if output is not None and (flops := count_flops(module, args, output)):
                entered.detail.add_flops(flops.forward)
                entered.call.backward_flops = flops.backward

    def enter_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> patches.Leave | None:
        if not self._following() or internals.is_tracing():
            return None
        timeline, backward = self.timeline, BackwardPass(self.timeline, self._guard)
        if timeline.current is OTHER and not self._times_modules:
            timeline.relabel(FORWARD)
        outer = OTHER if timeline.current is FORWARD else timeline.current
        self._backward_depth += 1
        with self._guard:
            timeline.switch(EXCLUDED)
            if internals.autograd_is_compiled():
                timeline.notes.add(_COMPILED_AUTOGRAD)
            elif self._times_modules and args:
                # The engine's fifth argument lists the inputs to differentiate by; none means all.
                backward.hook(args[0], self._maker_of, every_node_runs=len(args) > 4 and not args[4])
            for call in backward.calls:
                timeline.count_call(call.backward).add_flops(call.backward_flops)
        self._switch(BACKWARD)

        def leave() -> None:
            self._backward_depth -= 1
            self._switch(EXCLUDED)
            backward.unhook()
            self._switch(outer)

        return leave

    def enter_wait(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> patches.Leave | None:
        if not self._following():
            return None
        outer = self.timeline.current
        self._switch(WAIT)
        return lambda: self._switch(outer)

    def cross_compiled_boundary(self, frame: FrameType, compiling: bool) -> None:
        with self._guard:
            if self._region is not None:
                if self._region.frame is frame:
                    self._leave_region(self._region)
            elif compiling and self._is_our_thread():
                self._hide_from_dynamo()
                self._region = Region(frame, None, [])
                if self._following() and self._times_modules:
                    self._enter_region(frame)

    def _enter_region(self, frame: FrameType) -> None:
        timeline, compiled = self.timeline, compiled_in(frame)
        running = timeline.current
        if running.phase == "optimizer" and self._before_updates:
            return
        phase = "optimizer" if isinstance(compiled.owner, Optimizer) else "forward"
        if isinstance(compiled.owner, Optimizer):
            name, kind, _ = _update_activity(compiled.owner)
        elif id(compiled.owner) in self._names:
            name, kind = self._names[id(compiled.owner)]
        else:
            name, kind = f"{running.name}.{compiled.name}" if running.name else compiled.name, "compiled"
        timeline.notes.add(f"{name} is compiled, and is timed whole")
        # After `module.compile()` the module's own probe is outside the region, and has entered it already.
        if running[:2] != (name, kind):
            entered = self._enter(name, kind, phase)
            if entered.detail.input_shapes is None:
                entered.detail.input_shapes = input_shapes(frame.f_locals.get("args", ()))
            self._region = Region(frame, entered, [update_count(optimizer) for optimizer in self._optimizers])

    def _leave_region(self, region: Region) -> None:
        self._region = None
        self._show()
        if region.entered is None:
            return
        # A compiled function that stepped an optimizer did so after its backward pass, if it ran one.
        for optimizer, updates in zip(self._optimizers, region.updates, strict=False):
            if self.timeline.current.type == "compiled" and update_count(optimizer) != updates:
                self.timeline.relabel(self.timeline.current._replace(phase="optimizer"))
        self._leave(region.entered)

    def _enter(self, name: str, kind: str, phase: str = "forward") -> Entered:
        timeline, call = self.timeline, Call(Activity(name, kind, "backward"))
        if self._backward_depth:
            timeline.notes.add(_RECOMPUTED)
            activity = call.backward
            detail = timeline.details.setdefault(activity, Detail())
        else:
            activity = Activity(name, kind, phase)
            detail = timeline.count_call(activity)
        thread = threading.get_ident()
        origins = self._origins.get(thread) or self._origins.setdefault(thread, Origins())
        return Entered(call, detail, origins, origins.switch(call), timeline.switch(activity))

    def _leave(self, entered: Entered) -> None:
        self.timeline.switch(entered.outer)
        entered.origins.switch(entered.outer_call)

    @hidden_with_callees
    def _before_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        with self._guard:
            if self._following():
                activity = _update_activity(optimizer)
                # A subclass that calls its parent's `step` runs the hooks twice.
                if activity != self.timeline.current:
                    self.timeline.count_call(activity)
                self._before_updates.append(self.timeline.switch(activity))

    @hidden_with_callees
    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._before_updates and self._is_our_thread():
            self._switch(self._before_updates.pop())

    def _switch(self, activity: Activity) -> None:
        with self._guard:
            self.timeline.switch(activity)

    def _show(self) -> None:
        for module in self._custom_calls:
            Probe(module, self, self._custom_probes)
        if not self._optimizer_hooks:
            self._optimizer_hooks.put_on(self._optimizers, self._before_update, self._after_update)

    def _hide_from_dynamo(self) -> None:
        _remove(self._custom_probes)
        # Inside an eager `step`, Dynamo cannot see the hooks, and PyTorch may be iterating over them.
        if not self._before_updates:
            self._optimizer_hooks.take_off()

    def _is_our_thread(self) -> bool:
        return threading.get_ident() == self._thread or (self._backward_depth > 0 and internals.inside_backward())

    def _following(self) -> bool:
        return self.timeline.recording and self._is_our_thread()

    def _note_foreign_call(self) -> None:
        if self.timeline.recording:
            self.timeline.notes.add(_OTHER_THREADS)
            # Each thread numbers its nodes by itself, so these numbers may be ours or theirs.
            thread, number = threading.get_ident(), internals.next_node_number()
            self._foreign_numbers[thread] = range(self._foreign_numbers.get(thread, range(number, 0)).start, number + 1)

    def _maker_of(self, number: int) -> Call | None:
        origins = self._origins.get(threading.get_ident())
        if origins is None or (self._foreign_numbers and any(number in each for each in self._foreign_ranges())):
            return None
        return origins.maker_of(number)

    def _foreign_ranges(self) -> list[range]:
        return [each for each in self._foreign_numbers.copy().values() if len(each) > 1]


def _update_activity(optimizer: Optimizer) -> Activity:
    return Activity("optimizer", type(optimizer).__name__, "optimizer")


def _remove(probes: list[tuple[nn.Module, Probe]]) -> None:
    while probes:
        module, probe = probes[-1]
        probe.remove(module)
        del probes[-1]
