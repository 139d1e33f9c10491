"""JAX arrays, shard by shard: an operation on a whole sharded array would be a collective."""

from collections.abc import Callable
from typing import Any

import numpy as np

from observer.array_reads import Array, Read, host_array, together
from observer.jax_arrays import jax
from observer.stats.thinning import SAMPLE_SIZE, Sampled, host_positions

jnp = jax.numpy


def read_whole(what: str, values: Any) -> Read[Array]:
    """This process's part, for an array that is split along its first axis at most."""
    with jax.ensure_compile_time_eval():
        reads = [_copy(what, shard) for shard in _shards(what, values)]
    return together(reads, lambda parts: np.concatenate([np.atleast_1d(part) for part in parts]))


def read_sampled(what: str, values: Any) -> Read[list[Array | Sampled]]:
    with jax.ensure_compile_time_eval():
        shards = _shards(what, values)
        return together([_copy(what, shard) if shard.size <= SAMPLE_SIZE else _sample(shard) for shard in shards], list)


def _shards(what: str, values: Any) -> list[Any]:
    if isinstance(values, list | tuple):
        return [shard for value in values for shard in _shards(what, value)]
    if not isinstance(values, jax.Array):
        raise ValueError(f"{what} mixes JAX arrays with a {type(values).__name__}")
    if isinstance(values, jax.core.Tracer):
        raise ValueError(f"{what} is being traced: return it from the jitted function and log it there")
    if values.is_deleted():
        raise ValueError(f"{what} has been donated or deleted")
    if not any(jax.dtypes.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{what} must hold real numbers, not {values.dtype}")
    distinct = {tuple(axis.start or 0 for axis in shard.index): shard.data for shard in values.addressable_shards}
    return [distinct[start] for start in sorted(distinct)]


def _copy(what: str, shard: Any) -> Read[Array]:
    # Our own copy, since the user may donate the array to the next step.
    return _fetch([jax.device_put(shard, may_alias=False)], lambda array: host_array(what, array))


def _sample(shard: Any) -> Read[Sampled]:
    size = shard.size

    def sampled(non_finite: Array, low: Array, high: Array, values: Array) -> Sampled:
        return Sampled(size, int(non_finite), float(low), float(high), values)

    # Under the user's mesh, a computation on one device is refused.
    with jax.set_mesh(None):
        return _fetch(_reduce(shard), sampled)


@jax.jit  # type: ignore[untyped-decorator]
def _reduce(array: Any) -> list[Any]:
    array = array.astype(array.dtype if array.dtype == np.float64 else np.float32)
    finite = jnp.isfinite(array)
    positions = np.unravel_index(host_positions(array.size), array.shape)
    extremes = jnp.where(finite, array, np.inf).min(), jnp.where(finite, array, -np.inf).max()
    return [jnp.sum(~finite, dtype=np.uint32), *extremes, array[positions]]


def _fetch[T](arrays: list[Any], result: Callable[..., T]) -> Read[T]:
    with jax.transfer_guard_device_to_host("allow"):
        for array in arrays:
            array.copy_to_host_async()

    def fetched() -> T:
        with jax.transfer_guard_device_to_host("allow"):
            return result(*map(np.asarray, arrays))

    return Read(fetched, lambda: all(array.is_ready() for array in arrays), lambda: jax.block_until_ready(arrays))
