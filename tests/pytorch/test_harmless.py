"""A watched model trains, copies, saves and fails exactly as an unwatched one."""

import copy
import gc
import io
import itertools
import pickle
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import observer
from tests.pytorch.parts import (
    NO_STEPS,
    OPERATOR_STEPS,
    Awkward,
    Checkpointed,
    OwnCall,
    by_name,
    mlp,
    profiles,
    sgd,
    total,
    train,
)

MODELS = {
    "awkward": Awkward,
    "own call": lambda: nn.Sequential(OwnCall(), OwnCall()),
    "reentrant": lambda: Checkpointed(nn.Sequential(mlp(), nn.Dropout()), True),
    "checkpointed": lambda: Checkpointed(nn.Sequential(mlp(), nn.Dropout()), False),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.Tanh()),
}


def fingerprint(model, optimizer):
    """All that a watch could leave behind."""
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    patched = (torch.autograd._engine_run_backward, torch._dynamo.eval_frame._maybe_set_eval_frame)
    return [list(vars(module)) for module in model.modules()], list(map(len, hooks)), patched


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_weights_and_random_state_are_bit_identical(recorded, build):
    results = []
    for watched in (False, True):
        torch.manual_seed(0)
        run, memory = recorded(sampling=OPERATOR_STEPS if watched else NO_STEPS)
        model = build()
        optimizer = torch.optim.AdamW(model.parameters())
        if watched:
            run.watch(model, optimizer)
        train(run, model, optimizer, 5)
        results.append((model.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert ["backward" in sampled.phases for sampled in profiles(run, memory)] == [True] * 5


def test_nothing_is_on_the_model_outside_operator_steps(recorded):
    model = nn.Sequential(mlp(), OwnCall())
    optimizer = sgd(model)
    before = fingerprint(model, optimizer)
    run, _ = recorded(sampling=observer.Sampling(2, operator_ratio=2, seed=1))
    run.watch(model, optimizer)
    kinds = set()
    for _ in range(20):
        with run.step() as step:
            kinds.add(step.kind)
            assert (fingerprint(model, optimizer) == before) == (step.kind != "operator")
    assert kinds == {"none", "net", "operator"}
    assert fingerprint(model, optimizer) == before


def test_a_model_saved_inside_an_operator_step_has_the_same_bytes(recorded):
    def saved():
        file = io.BytesIO()
        torch.save((model, optimizer), file)
        return file.getvalue()

    model = mlp()
    optimizer = sgd(model)
    before = saved()
    run, _ = recorded(sampling=OPERATOR_STEPS)
    run.watch(model, optimizer)
    with run.step():
        assert saved() == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_inside_an_operator_step_is_unwatched_and_its_own(recorded, duplicate):
    model = Awkward().eval()
    if duplicate is not copy.deepcopy:
        model.head = nn.Linear(8, 2)
    run, memory = recorded(sampling=OPERATOR_STEPS)
    run.watch(model)
    with run.step():
        twin = duplicate(model)
        assert b"observer" not in pickle.dumps(model.lstm)
        assert all(module._compiled_call_impl is None for module in twin.modules())
        total(twin(torch.ones(4, 8))).backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not profiles(run, memory)[0].operators


@pytest.mark.parametrize("duplicate", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_or_replica_runs_itself_and_not_the_original(recorded, duplicate):
    class Scale(nn.Module):
        factor = 1

        def __getstate__(self):
            return vars(self)

        def forward(self, inputs):
            return inputs * self.factor

    model = Scale()
    run, _ = recorded(sampling=OPERATOR_STEPS)
    run.watch(model)
    with run.step():
        twin = duplicate(model)
        twin.factor = 2
        assert (model(1), twin(1)) == (1, 2)
    assert "_compiled_call_impl" not in vars(twin)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "optimizer"])
def test_the_users_exception_passes_untouched_and_everything_comes_off(recorded, where, kind):
    error = kind("theirs")

    def fail(*_):
        raise error

    model = mlp()
    optimizer = sgd(model)
    register = {
        "forward": model[1].register_forward_hook,
        "backward": model[0].weight.register_hook,
        "optimizer": optimizer.register_step_post_hook,
    }
    before = fingerprint(model, optimizer)
    run, memory = recorded(sampling=OPERATOR_STEPS)
    run.watch(model, optimizer)
    with register[where](fail), pytest.raises(kind) as raised:
        train(run, model, optimizer, 1)
    assert raised.value is error
    assert (error.__context__, error.__cause__) == (None, None)
    assert fingerprint(model, optimizer) == before
    train(run, model, optimizer, 1)
    assert len(profiles(run, memory)) == 1


@pytest.mark.parametrize("closer", ["signal handler", "thread"])
def test_closing_while_the_optimizer_goes_through_its_hooks_raises_nothing(recorded, closer):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run, _ = recorded(sampling=OPERATOR_STEPS)
    run.watch(model, optimizer)

    def close(*_):
        if closer == "thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(run.close).result()
        else:
            run.close()

    optimizer.register_step_pre_hook(close)
    for _ in run.steps(range(2)):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert list(optimizer._optimizer_step_pre_hooks.values()) == [close]
    assert not optimizer._optimizer_step_post_hooks


def test_two_runs_can_watch_one_model_and_end_in_any_order(recorded):
    model = nn.Sequential(mlp(), OwnCall())
    optimizer = sgd(model)
    before = fingerprint(model, optimizer)
    pairs = [recorded(sampling=OPERATOR_STEPS) for _ in range(2)]
    for run, _ in pairs:
        run.watch(model, optimizer)
    steps = [run.step() for run, _ in pairs]
    for step in steps:
        step.__enter__()
    for step in steps:
        total(model(torch.ones(4, 8))).backward()
        step.__exit__(None, None, None)
    assert [by_name(profiles(*pair)[0])["1.linear", "backward"].calls for pair in pairs] == [1, 2]
    assert fingerprint(model, optimizer) == before


def test_a_graph_that_the_user_drops_is_freed_at_once(recorded):
    class Marker:
        pass

    model = mlp()
    run, _ = recorded(sampling=OPERATOR_STEPS)
    run.watch(model)
    gc.disable()
    try:
        with run.step():
            for backward in (False, True):
                loss = total(model(torch.ones(4, 8)))
                marker = weakref.ref(loss.grad_fn.metadata.setdefault("marker", Marker()))
                if backward:
                    loss.backward(retain_graph=True)
                run.log({"loss": loss})
                del loss
                assert marker() is None
    finally:
        gc.enable()


def test_memory_stays_flat_over_many_operator_steps():
    def traced_after(steps):
        train(run, model, optimizer, steps)
        gc.collect()
        sys._clear_internal_caches()
        return tracemalloc.get_traced_memory()[0]

    model = mlp()
    optimizer = sgd(model)
    with observer.Run(sampling=OPERATOR_STEPS, quiet=True) as run:
        run.watch(model, optimizer)
        train(run, model, optimizer, 20)
        tracemalloc.start()
        try:
            traced = [traced_after(150) for _ in range(4)]
        finally:
            tracemalloc.stop()
    # A leak of one small object a step would show in every stretch; an import on another thread shows in one.
    assert min(later - earlier for earlier, later in itertools.pairwise(traced)) < 150 * 24


def test_function_transforms_tracing_and_export_work_inside_an_operator_step(recorded):
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(4, 8)

    def slopes():
        return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(inputs)

    expected, expected_slopes = model(inputs), slopes()
    run, _ = recorded(sampling=OPERATOR_STEPS)
    run.watch(model)
    with run.step():
        assert torch.equal(slopes(), expected_slopes)
        exported = torch.export.export(model, (inputs,), dynamic_shapes=({0: torch.export.Dim("batch")},))
        made = [torch.fx.symbolic_trace(model), exported.module()]
    assert all(torch.equal(each(inputs), expected) for each in made)
