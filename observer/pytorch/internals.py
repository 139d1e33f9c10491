"""The private PyTorch names that timing modules rests on. Each is probed, and `watch` does less without it."""

import sys
from collections.abc import Callable
from typing import Any

import torch

CALL_SLOT = "_compiled_call_impl"
"""`Module.__call__` calls what is in this attribute, and Dynamo does not look at it."""
REGION_SWITCH = "_maybe_set_eval_frame"
"""Dynamo calls this function of `torch._dynamo.eval_frame` on entering and leaving compiled code."""

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
_CAN_HIDE = all(hasattr(_frames, name) for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction"))


def hidden[F: Callable[..., Any]](function: F) -> F:
    """Dynamo never compiles this function, and treats what it calls as if it were not there."""
    return _hide(function, "DEFAULT")


def hidden_with_callees[F: Callable[..., Any]](function: F) -> F:
    """Dynamo compiles neither this function nor anything that it calls."""
    return _hide(function, "SKIP")


def _hide[F: Callable[..., Any]](function: F, callees: str) -> F:
    if _CAN_HIDE:
        actions = _frames._FrameAction
        _frames.set_code_exec_strategy(
            function.__code__, _frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
        )
    return function


def can_time_modules() -> bool:
    module = torch.nn.Module
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    call = getattr(getattr(module, "_wrapped_call_impl", None), "__code__", None)
    return (
        _CAN_HIDE
        and call is not None
        and CALL_SLOT in call.co_names
        and hasattr(module, "_call_impl")
        and (dynamo is None or hasattr(dynamo, REGION_SWITCH))
        and hasattr(torch.autograd, "_get_sequence_nr")
        and hasattr(torch._C, "_current_graph_task_id")
    )


def backward_function_name() -> str:
    """The function of `torch.autograd` that backward passes go through. Only the private one sees `grad` too."""
    return "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"


def next_node_number() -> int:
    """The sequence number of the next autograd node that this thread makes."""
    number: int = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return number


def inside_backward() -> bool:
    return hasattr(torch._C, "_current_graph_task_id") and torch._C._current_graph_task_id() != -1


def after_last_node(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call this when all nodes have run, before callbacks that are queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def autograd_is_compiled() -> bool:
    """Compiled autograd traces hooks into its graph, so ours would make it compile again."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def is_tracing() -> bool:
    """Whether the compiler is running the code on this thread to trace it."""
    context = getattr(sys.modules.get("torch._guards"), "TracingContext", None)
    return context is not None and context.try_get() is not None
