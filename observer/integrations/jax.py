"""JAX: `train_step = timed(run, jax.jit(train_step))` makes sampled steps last as long as their computation."""

import functools
from collections.abc import Callable, Iterator

from observer.integrations.libraries import require
from observer.run import Run
from observer.sampling import Sampling

__all__ = ["timed"]

jax = require("jax", "jax")


# Waiting costs at most one step's overlap of host and device, which the automatic budget cannot see.
# At these odds that is at most 1%. The first step compiles.
_RARELY = Sampling(init_rate=100, skip_iters=1)


def timed[**P, T](run: Run, function: Callable[P, T]) -> Callable[P, T]:
    """On a sampled step, wait for earlier work before the call and for its results after it. Otherwise just call."""
    if run.sampling is None:
        run.sampling = _RARELY

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        step = run.open_step
        if step is None or step.kind == "none":
            return function(*args, **kwargs)
        # The device may be many steps behind, and that time is not this step's.
        with run.timer("earlier steps", exclude=True):
            _wait_for((args, kwargs))
        results = function(*args, **kwargs)
        _wait_for(results)
        return results

    return call


def _wait_for(tree: object) -> None:
    # JAX warns of an iterator in a tree, and Keras passes one.
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Iterator))
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    jax.block_until_ready([each for each in arrays if not isinstance(each, jax.core.Tracer) and not each.is_deleted()])
