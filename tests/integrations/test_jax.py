import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
import numpy as np

import observer
from observer.integrations.jax import timed

pytestmark = pytest.mark.frameworks


def descend(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch @ w - batch.sum(1)) ** 2))(weights)
    return weights - 0.1 * gradient, loss


def test_values_and_results_are_identical_with_donated_arguments(stored):
    batches, step = np.random.default_rng(0).normal(size=(20, 8, 4)), jax.jit(descend, donate_argnums=0)
    bare, weights, losses = jnp.zeros(4), jnp.zeros(4), []
    with observer.Run(sampling=observer.Sampling(2), quiet=True) as run:
        timed_step = timed(run, step)
        for batch in run.steps(batches):
            weights, loss = timed_step(weights, batch)
            run.log({"loss": loss})
    for batch in batches:
        bare, loss = step(bare, batch)
        losses.append(float(loss))

    assert np.array_equal(weights, bare)
    assert stored.curve(stored.only_run().id, "loss") == list(enumerate(losses))


@jax.jit
def heavy(x):
    return jax.lax.fori_loop(0, 40, lambda _, y: jnp.tanh(y @ x), x)


def test_a_sampled_step_holds_its_own_computation_and_no_other(recorded):
    run, _ = recorded(sampling=observer.Sampling(1))
    start, was_ready = jnp.eye(400), []
    heavy(start).block_until_ready()

    def step(x):
        was_ready.append(x.is_ready())
        return heavy(x)

    with run.step():
        result = timed(run, step)(heavy(start))
        assert was_ready == [True]
        assert result.is_ready()


def test_other_steps_never_wait_and_sampling_is_rare_unless_given(recorded, monkeypatch):
    waits = []
    monkeypatch.setattr(jax, "block_until_ready", waits.append)
    run, _ = recorded(id="fixed")
    step, sampled = timed(run, jax.jit(lambda x: x + 1)), 0
    for _ in range(1000):
        with run.step() as current:
            run.log({"x": step(jnp.ones(()))})
            sampled += current.kind != "none"
    assert 2 <= sampled <= 25
    assert len(waits) == 2 * sampled


@pytest.mark.filterwarnings("error")
def test_an_iterator_among_the_arguments_brings_no_warning(recorded):
    run, _ = recorded(sampling=observer.Sampling(1))
    with run.step():
        assert timed(run, next)(each for each in [3]) == 3
