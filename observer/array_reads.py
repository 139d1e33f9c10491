"""Reads the arrays that users log, as they are at the call, and without waiting for a device."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from observer.deferred import Pending
from observer.stats.arrays import as_numbers

if TYPE_CHECKING:
    from observer.session import Session

Array = NDArray[Any]


class Read[T](NamedTuple):
    """Call `result` once, when ready. Without `ready`, it may share the user's memory and must be used at once."""

    result: Callable[[], T]
    ready: Callable[[], bool] | None = None
    wait: Callable[[], object] = lambda: None


def together[T](reads: Sequence[Read[Any]], result: Callable[[list[Any]], T]) -> Read[T]:
    waiting = [read.ready for read in reads if read.ready is not None]
    ready = (lambda: all(each() for each in waiting)) if waiting else None
    return Read(lambda: result([read.result() for read in reads]), ready, lambda: [read.wait() for read in reads])


def when_read[T](session: "Session", read: Read[T], use: Callable[[T], None]) -> None:
    """Every read must end here, which gives its buffers back. It may be called under the journal's lock."""

    def wait() -> None:
        read.wait()

    if read.ready is None:
        use(read.result())
    else:
        session.deferred.queue.append(Pending(read.ready, wait, lambda: use(read.result())))


def framework_of(values: Any) -> Any:
    """The module that reads a PyTorch or JAX array, or a list of them. None for anything else."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    # A framework that has not been imported cannot have made the value.
    if isinstance(first, getattr(sys.modules.get("torch"), "Tensor", ())):
        from observer.pytorch import tensor_reads

        return tensor_reads
    if isinstance(first, getattr(sys.modules.get("jax"), "Array", ())):
        from observer import jax_reads

        return jax_reads
    return None


def host_array(what: str, values: Any) -> Array:
    """Raises `ValueError` with the cause. Missing entries of a table's column, and masked ones, become NaN."""
    if values is None:
        raise ValueError(f"{what} must be an array of real numbers, not None")
    dtype = getattr(values, "dtype", None)
    if getattr(getattr(dtype, "type", None), "__module__", "") == "ml_dtypes":
        values = values.astype(np.float32)
    return as_numbers(what, values)
