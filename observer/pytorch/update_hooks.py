"""A pair of hooks round the updates of some optimizers."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer

_HOOK_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class UpdateHooks:
    """It keeps the hooks only while they are on, so that it makes no cycle with their owner."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._registering: tuple[Optimizer, object, object] | None = None

    def __bool__(self) -> bool:
        return bool(self._handles)

    def put_on(self, optimizers: Iterable[Optimizer], before: Callable[..., Any], after: Callable[..., Any]) -> None:
        for optimizer in optimizers:
            self._registering = optimizer, before, after
            self._handles.append(optimizer.register_step_pre_hook(before))
            self._handles.append(optimizer.register_step_post_hook(after))
        self._registering = None

    def take_off(self) -> None:
        while self._handles:
            self._handles[-1].remove()
            del self._handles[-1]
        if self._registering is not None:
            # Ctrl-C may have fallen between a hook going on and its handle coming back.
            optimizer, *ours = self._registering
            for table in (getattr(optimizer, name, {}) for name in _HOOK_TABLES):
                for key in [key for key, hook in table.items() if hook in ours]:
                    del table[key]
            self._registering = None
