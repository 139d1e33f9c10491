"""Reads logged tensors. Those on a GPU are copied to pinned memory in stream order, and nobody waits for the copy."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from observer.pytorch import driver
from observer.pytorch.cuda_clock import clock_of
from observer.values import DeviceRead, DeviceReader, check_single, read_now

_SLAB_ELEMENTS = 256
# From here on, gathering on the GPU and copying once is cheaper than a copy for each.
_GATHER_FROM = 4


def read_tensor(tensor: Tensor) -> float | DeviceReader:
    if tensor.is_cuda:
        if tensor.numel() != 1:
            check_single(tensor)
        if tensor.is_complex():
            raise TypeError("is a complex, not a number")
        return _reader(tensor.get_device())
    try:
        return float(tensor.item())
    except (RuntimeError, TypeError):
        return read_now(tensor)


def read_tensor_subclass(tensor: Tensor) -> float | DeviceReader:
    if not all(placement.is_replicate() for placement in getattr(tensor, "placements", ())):
        raise TypeError("is spread over ranks, and reading it takes a collective: log its full_tensor()")
    local = unwrap_tensor(tensor)
    return read_now(local) if hasattr(local, "fake_mode") else read_tensor(local)


def unwrap_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's part of a `DTensor`, or a `MaskedTensor`'s data with NaN for what is masked out."""
    if type(tensor) is Tensor:
        return tensor
    if isinstance(tensor, torch.masked.MaskedTensor) and tensor.layout == torch.strided:
        masked: Any = tensor
        return torch.where(masked.get_mask(), masked.get_data().detach(), math.nan)
    return getattr(tensor, "_local_tensor", tensor)


@functools.cache
def _reader(device_index: int) -> DeviceReader:
    return DeviceReader(PinnedCopies(device_index).start)


class PinnedCopies:
    """Buffers are reused and never freed: that calls into CUDA, which breaks a graph capture or a forked child."""

    def __init__(self, device_index: int) -> None:
        self._clock = clock_of(device_index)
        self._slabs: list[Tensor] = []
        self._idle: dict[tuple[torch.dtype, int], list[Tensor]] = {}

    def start(self, values: list[Any]) -> DeviceRead | None:
        clock = self._clock
        if clock.stream() is None:
            return None
        tensors = [unwrap_tensor(value).detach() for value in values]
        copies = [(positions, self._copy(source)) for positions, source in _sources(tensors)]
        mark, count = clock.mark(), len(values)

        def numbers() -> list[float]:
            read = [0.0] * count
            for positions, buffer in copies:
                for position, number in zip(positions, buffer.tolist(), strict=False):
                    read[position] = float(number)
                self._idle[buffer.dtype, buffer.numel()].append(buffer)
            clock.release([] if mark is None else [mark])
            return read

        return DeviceRead(functools.partial(clock.ready, mark), functools.partial(clock.wait, mark), numbers)

    def _copy(self, source: Tensor) -> Tensor:
        count = source.numel()
        size = 1 << (count - 1).bit_length()
        idle = self._idle.setdefault((source.dtype, size), [])
        try:
            buffer = idle.pop()
        except IndexError:
            with driver.BesideCapture(self._clock.index), torch.inference_mode(False):
                slab = torch.empty(max(size, _SLAB_ELEMENTS), dtype=source.dtype, device="cpu", pin_memory=True)
                buffer, *others = slab.split(size)
            self._slabs.append(slab)
            idle += others
        (buffer if size == count else buffer[:count]).copy_(source, non_blocking=True)
        return buffer


def _sources(tensors: list[Tensor]) -> list[tuple[list[int], Tensor]]:
    """What to copy, each with the positions in `tensors` that it holds. No value changes its dtype."""
    if len(tensors) < _GATHER_FROM:
        return [([at], tensor if tensor.dim() < 2 else tensor.reshape(1)) for at, tensor in enumerate(tensors)]
    by_dtype: dict[torch.dtype, list[int]] = {}
    for at, tensor in enumerate(tensors):
        by_dtype.setdefault(tensor.dtype, []).append(at)
    scalars = [tensor.reshape(()) if tensor.dim() else tensor for tensor in tensors]
    # Autocast would have `stack` promote, and refuses it for the half type that is not its own.
    with torch._C._DisableAutocast():
        return [(positions, torch.stack([scalars[at] for at in positions])) for positions in by_dtype.values()]
