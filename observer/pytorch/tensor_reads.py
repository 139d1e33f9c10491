"""Whole tensors, or samples of large ones, on their way to NumPy. Nobody waits for a GPU."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from observer.array_reads import Array, Read, together
from observer.pytorch.tensors import PinnedCopies, unwrap_tensor
from observer.stats.thinning import SAMPLE_POINTS, SAMPLE_SIZE, Sampled, middles, sample_positions

PIECE_ELEMENTS = 1 << 23
"""Temporaries are of one piece at a time, and float32 counts a piece's elements exactly."""
_COPIED_WHOLE = 1 << 13
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class _PinnedArrays(PinnedCopies):
    def read(self, tensor: Tensor) -> Read[Array]:
        clock, shape = self._clock, tensor.shape
        buffer, mark = self._copy(tensor.reshape(-1)), clock.mark()

        def array() -> Array:
            copy: Array = buffer.numpy()[: shape.numel()].reshape(shape).copy()
            self._idle[buffer.dtype, buffer.numel()].append(buffer)
            clock.release([] if mark is None else [mark])
            return copy

        return Read(array, functools.partial(clock.ready, mark), functools.partial(clock.wait, mark))


_pinned_arrays = functools.cache(_PinnedArrays)


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Outside the user's autograd and autocast."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def is_capturing(tensor: Tensor) -> bool:
    """What is launched during a CUDA graph capture would become part of the user's graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def to_host(tensor: Tensor) -> Read[Array]:
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    if tensor.is_cuda and tensor.numel():
        return _pinned_arrays(tensor.get_device()).read(tensor)
    return Read(lambda: tensor.numpy(force=True))


def read_whole(what: str, values: Any) -> Read[Array]:
    return to_host(_checked(what, values))


def read_sampled(what: str, values: Any) -> Read[list[Array | Sampled]]:
    with plain_arithmetic():
        tensor = _checked(what, values)
        shared_with_numpy = tensor.is_cpu and (tensor.dtype in _NUMPY_FLOATS or not tensor.is_floating_point())
        whole = shared_with_numpy or tensor.numel() <= _COPIED_WHOLE
        return together([to_host(tensor) if whole else _sample(tensor)], list)


def in_memory_order(tensor: Tensor) -> Tensor:
    """One-dimensional where that takes no copy, as with a transposed or channels-last tensor."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.view(-1) if tensor.is_contiguous() else tensor


def pieces(tensor: Tensor) -> list[Tensor]:
    size = tensor.numel()
    if size <= PIECE_ELEMENTS:
        return [tensor]
    rows = PIECE_ELEMENTS * len(tensor) // size
    return list(tensor.split(rows)) if rows else [piece for row in tensor for piece in pieces(row)]


def _checked(what: str, values: Any) -> Tensor:
    if isinstance(values, list | tuple):
        try:
            with plain_arithmetic():
                return torch.cat([_checked(what, value).reshape(-1) for value in values])
        except RuntimeError as error:
            raise ValueError(f"{what} holds tensors that cannot be joined: {error}") from error
    if not isinstance(values, Tensor):
        raise ValueError(f"{what} mixes tensors with a {type(values).__name__}")
    if any(placement.is_partial() for placement in getattr(values, "placements", ())):
        raise ValueError(f"{what} is a partial sum, and reading it takes a collective: log its full_tensor()")
    tensor = unwrap_tensor(values).detach()
    if tensor.is_complex() or tensor.is_quantized:
        raise ValueError(f"{what} must hold real numbers, not {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{what} is sparse or nested: pass its values()")
    if tensor.is_meta or hasattr(tensor, "fake_mode") or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise ValueError(f"{what} has no values to read: it is a meta tensor, or is being traced")
    if is_capturing(tensor):
        raise ValueError(f"{what} cannot be read during a CUDA graph capture: log it after the replay")
    return tensor


def _sample(tensor: Tensor) -> Read[Sampled]:
    tensor, size = in_memory_order(tensor), tensor.numel()
    totals = []
    for piece in map(_as_floats, pieces(tensor)):
        # Zero times a number is zero, unless the number is not finite.
        counted_in = torch.promote_types(piece.dtype, torch.float32)
        totals.append(torch.linalg.vector_norm(piece * 0, 0, dtype=counted_in))
        totals.append(piece.nan_to_num(math.inf, math.inf, math.inf).amin())
        totals.append(piece.nan_to_num(-math.inf, -math.inf, -math.inf).amax())
    if size > SAMPLE_SIZE:
        positions = sample_positions(torch.arange(SAMPLE_SIZE, device=tensor.device), size)
        tensor = tensor[_unravel(positions, tensor.shape)]
    ordered = _as_floats(tensor).reshape(-1).sort().values
    points = ordered[middles(torch.arange(SAMPLE_POINTS, device=tensor.device), len(ordered))]

    def sampled(arrays: list[Array]) -> Sampled:
        non_finite, lows, highs = arrays[0].astype(float).reshape(-1, 3).T
        return Sampled(size, int(non_finite.sum()), float(lows.min()), float(highs.max()), arrays[1])

    return together([to_host(torch.stack(totals)), to_host(points)], sampled)


def _as_floats(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.double() if tensor.element_size() > 2 else tensor.float()
    return tensor if tensor.element_size() > 1 else tensor.float()


def _unravel(positions: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
    # `torch.unravel_index` copies the shape to the device, which waits for it.
    indices = []
    for length in reversed(shape[1:]):
        indices.append(positions % length)
        positions = positions // length
    return (positions, *reversed(indices))
