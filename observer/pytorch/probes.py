"""What stands in a module's call slot for one operator step."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from observer.pytorch.internals import CALL_SLOT, hidden, hidden_with_callees


class Listener(Protocol):
    def enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns what `leave_module` needs, or None to skip it."""

    def leave_module(self, entered: Any, module: nn.Module, args: tuple[Any, ...], output: Any) -> None: ...


class Probe:
    """Unlike a hook, it changes no code path of the module, and copies and pickles as what it replaced."""

    __slots__ = ("_listener", "_module_id", "_replaced")

    def __init__(self, module: nn.Module, listener: Listener, placed: "list[tuple[nn.Module, Probe]]") -> None:
        """It joins `placed` before it goes on the module, so that Ctrl-C cannot lose it."""
        self._listener: Listener | None = listener
        self._module_id = id(module)
        self._replaced: Callable[..., Any] | None = module.__dict__.get(CALL_SLOT)
        placed.append((module, self))
        module.__dict__[CALL_SLOT] = self

    def remove(self, module: nn.Module) -> None:
        """Two runs may have probes on one module, and take them off in any order."""
        self._listener = None
        top = module.__dict__.get(CALL_SLOT)
        while isinstance(top, Probe) and top._listener is None:
            top = top._replaced
        _fill_slot(module, top)

    @hidden
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Shallow copies and DataParallel's replicas share this object, so only the caller knows whose call it is.
        return self._call(sys._getframe(1).f_locals["self"], args, kwargs)

    @hidden
    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        listener, replaced = self._listener, self._replaced
        if id(module) != self._module_id:
            listener = None
            _fill_slot(module, self._original())
        entered = None if listener is None else listener.enter_module(module, args, kwargs)
        output = None
        try:
            if replaced is None:
                output = module._call_impl(*args, **kwargs)
            elif type(replaced) is Probe:
                output = replaced._call(module, args, kwargs)
            else:
                output = replaced(*args, **kwargs)
            return output
        finally:
            if listener is not None and entered is not None:
                listener.leave_module(entered, module, args, output)

    @hidden_with_callees
    def _original(self) -> Callable[..., Any] | None:
        return self._replaced._original() if isinstance(self._replaced, Probe) else self._replaced

    # Most modules leave the slot out of their state, but recurrent and parametrized ones do not.
    def __deepcopy__(self, memo: object) -> Callable[..., Any] | None:
        return self._original()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@hidden_with_callees
def _fill_slot(module: nn.Module, call: Callable[..., Any] | None) -> None:
    if call is None:
        module.__dict__.pop(CALL_SLOT, None)
    else:
        module.__dict__[CALL_SLOT] = call
