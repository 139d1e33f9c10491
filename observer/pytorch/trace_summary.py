"""Adds up the profiler's raw events, which is some twenty times quicker than its own `key_averages`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch._C._autograd import DeviceType

from observer.kernels import CapturedKernel, CapturedOperator, KernelProfile
from observer.limits import printable

MAX_ROWS = 500
_MAX_NAME_CHARS = 300


@dataclass(slots=True)
class _Call:
    event: Any
    start_ns: int
    end_ns: int
    self_ns: int
    device_ns: int = 0


def summarise(events: Iterable[Any], seconds: float) -> KernelProfile:
    threads: dict[int, list[_Call]] = {}
    on_device = []
    for event in events:
        if event.device_type() != DeviceType.CPU:
            # The profiler repeats annotations on the device, around the kernels that they cover.
            if not event.is_user_annotation():
                on_device.append(event)
        elif _is_operator(event):
            start, duration = event.start_ns(), event.duration_ns()
            threads.setdefault(event.start_thread_id(), []).append(_Call(event, start, start + duration, duration))
    for calls in threads.values():
        _subtract_children(calls)
    calls = [call for thread in threads.values() for call in thread]
    kernels = _kernels(on_device, {call.event.correlation_id(): call for call in calls})
    operators = _operators(calls)
    notes = [
        f"only the costliest {MAX_ROWS} of {len(rows):,} {what} are kept"
        for what, rows in (("operators", operators), ("kernels", kernels))
        if len(rows) > MAX_ROWS
    ]
    return KernelProfile(seconds, _busy_s(on_device), operators[:MAX_ROWS], kernels[:MAX_ROWS], notes)


def _is_operator(event: Any) -> bool:
    """Calls into CUDA's runtime are not: their time stays with the operator that made them."""
    if event.linked_correlation_id() or event.is_async() or event.start_thread_id() != event.end_thread_id():
        return False
    name: str = event.name()
    is_runtime = name.startswith(("cuda", "cu", "hip")) and name.lstrip("cudahip")[:1].isupper() and name.isidentifier()
    return not is_runtime and not name.startswith("[")


def _subtract_children(calls: list[_Call]) -> None:
    calls.sort(key=lambda call: (call.start_ns, -call.end_ns))
    enclosing: list[_Call] = []
    for call in calls:
        while enclosing and enclosing[-1].end_ns < call.end_ns:
            enclosing.pop()
        if enclosing:
            enclosing[-1].self_ns -= call.end_ns - call.start_ns
        enclosing.append(call)


def _kernels(events: list[Any], launchers: dict[int, _Call]) -> list[CapturedKernel]:
    kernels: dict[str, CapturedKernel] = {}
    for event in events:
        name, duration_ns = event.name(), event.duration_ns()
        kernel = kernels.get(name) or kernels.setdefault(name, CapturedKernel(printable(name, _MAX_NAME_CHARS)))
        kernel.calls += 1
        kernel.seconds += duration_ns / 1e9
        if (link := event.linked_correlation_id()) and link in launchers:
            launchers[link].device_ns += duration_ns
    return sorted(kernels.values(), key=lambda kernel: -kernel.seconds)


def _operators(calls: list[_Call]) -> list[CapturedOperator]:
    operators: dict[str, CapturedOperator] = {}
    for call in sorted(calls, key=lambda call: (-call.device_ns, -call.self_ns)):
        name = call.event.name()
        operator = operators.get(name)
        if operator is None:
            shapes = [shape for shape in call.event.shapes() if shape]
            operator = operators[name] = CapturedOperator(printable(name, _MAX_NAME_CHARS), input_shapes=shapes or None)
        operator.calls += 1
        operator.host_seconds += max(0, call.self_ns) / 1e9
        if call.device_ns:
            operator.device_seconds = (operator.device_seconds or 0.0) + call.device_ns / 1e9
        if flops := call.event.flops():
            operator.flops = (operator.flops or 0.0) + flops
    return sorted(operators.values(), key=lambda each: (-(each.device_seconds or 0.0), -each.host_seconds))


def _busy_s(events: list[Any]) -> float | None:
    busy_ns = reached_ns = 0
    for start_ns, end_ns in sorted((event.start_ns(), event.start_ns() + event.duration_ns()) for event in events):
        busy_ns += max(0, end_ns - max(start_ns, reached_ns))
        reached_ns = max(reached_ns, end_ns)
    return busy_ns / 1e9 if events else None
