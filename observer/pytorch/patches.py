"""Functions of PyTorch that are wrapped while an operator step is open anywhere in the process."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch

from observer.pytorch import internals
from observer.pytorch.internals import hidden, hidden_with_callees

Leave = Callable[[], None]

# Where a rank blocks for the others, apart from DDP's reduction, which is the end of the backward pass.
_WAITS = {
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): ("_sync_buffers",),
    ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup"): (
        "unshard",
        "wait_for_unshard",
        "post_backward",
        "finalize_backward",
    ),
}


class Listener(Protocol):
    """Called on whichever thread calls PyTorch. No method may raise."""

    def enter_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None: ...

    def enter_wait(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None: ...

    def cross_compiled_boundary(self, frame: FrameType, compiling: bool) -> None: ...


class Patch:
    """Replaces an attribute from `apply` until `undo`."""

    def __init__(self, owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name = owner, name
        self._original = getattr(owner, name)
        self._wrapper = wrap(self._original)

    def apply(self) -> None:
        setattr(self._owner, self._name, self._wrapper)

    def undo(self) -> None:
        # If someone has wrapped ours meanwhile, ours stays under theirs.
        if getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._original)


class Listeners[L]:
    """The patches that `install` makes are in place only while someone listens."""

    def __init__(self, install: Callable[[], Iterator[Patch]]) -> None:
        self.current: tuple[L, ...] = ()
        self.patches: list[Patch] = []
        self._install = install
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def include(self, listener: L, wanted: bool) -> None:
        with self._lock:
            self.current = (*(each for each in self.current if each is not listener), *([listener] if wanted else []))
            # A patch is listed for as long as it may be in place, so that Ctrl-C cannot lose one.
            if self.current and not self.patches:
                self.patches = list(self._install())
                for patch in self.patches:
                    patch.apply()
            while self.patches and not self.current:
                self.patches[-1].undo()
                del self.patches[-1]

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def _install() -> Iterator[Patch]:
    yield Patch(torch.autograd, internals.backward_function_name(), functools.partial(_announced, "enter_backward"))
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if hasattr(dynamo, internals.REGION_SWITCH):
        yield Patch(dynamo, internals.REGION_SWITCH, _announced_switch)
    if is_distributed():
        for (module, class_name), methods in _WAITS.items():
            owner = getattr(sys.modules.get(module), class_name, None)
            for method in methods:
                if hasattr(owner, method):
                    yield Patch(owner, method, functools.partial(_announced, "enter_wait"))


listeners: Listeners[Listener] = Listeners(_install)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _announced(event: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @hidden
    def announced(*args: Any, **kwargs: Any) -> Any:
        leaves = _enter(event, args, kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            _leave(leaves)

    return announced


@hidden_with_callees
def _enter(event: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Leave]:
    return [leave for listener in listeners.current if (leave := getattr(listener, event)(args, kwargs))]


@hidden_with_callees
def _leave(leaves: list[Leave]) -> None:
    for leave in reversed(leaves):
        leave()


def _announced_switch(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # Dynamo is off whenever this is called, so it needs no hiding.
    def switch(callback: Any) -> Any:
        frame = sys._getframe(1)
        # `torch.compiler.disable` comes through here too, but its wrapper closes over no callback.
        if "callback" in frame.f_code.co_freevars:
            for listener in listeners.current:
                listener.cross_compiled_boundary(frame, callback is not None)
        return original(callback)

    return switch
