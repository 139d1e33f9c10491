import gc
import statistics
import threading
import time
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import observer
from observer import timeline
from observer.events import NetSample
from observer.pytorch import internals
from tests.pytorch.parts import (
    OPERATOR_STEPS,
    Awkward,
    Checkpointed,
    Slow,
    by_name,
    costliest,
    median_s,
    mlp,
    profiles,
    sgd,
    total,
    train,
)


@pytest.fixture
def profile(recorded):
    """Trains a watched model on operator steps, and returns their profiles."""

    def train_watched(model, steps=1, **options):
        run, memory = recorded(sampling=OPERATOR_STEPS)
        optimizer = sgd(model)
        run.watch(model, optimizer)
        train(run, model, optimizer, steps, **options)
        return profiles(run, memory)

    return train_watched


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_slow_module_comes_first_with_its_own_time(profile, phase):
    slow = Slow(phase)
    sampled = profile(nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(True), slow), nn.Linear(8, 8)), steps=7)
    assert costliest(sampled) == ("1.1", phase)
    assert median_s(sampled, "1.1", phase) == pytest.approx(statistics.median(slow.slept_s), rel=0.1)
    assert median_s(sampled, "1", "forward") < slow.seconds / 2


def test_self_times_and_phases_fit_in_the_step(recorded):
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model = Awkward()
    optimizer = sgd(model)
    run.watch(model, optimizer)
    began = time.perf_counter()
    train(run, model, optimizer, 1)
    elapsed_s = time.perf_counter() - began
    (sampled,) = profiles(run, memory)
    assert 0 < sum(operator.seconds for operator in sampled.operators) <= sampled.seconds <= elapsed_s
    assert set(sampled.phases) == {"forward", "backward", "optimizer", "other"}
    assert sum(sampled.phases.values()) == pytest.approx(sampled.seconds)
    assert (sampled.clock, sampled.host_seconds) == ("host", None)
    assert not memory.of_type(NetSample)


def test_shared_and_recurrent_modules_count_each_call_under_one_name(profile):
    operators = by_name(profile(Awkward())[0])
    for phase in ("forward", "backward"):
        calls = {name: operators[name, phase].calls for name in ("shared", "act", "cell", "lstm", "head")}
        assert calls == {"shared": 2, "act": 2, "cell": 3, "lstm": 1, "head": 1}
    assert ("again", "forward") not in operators
    assert operators["cell", "forward"].type == "GRUCell"
    assert operators["cell", "forward"].input_shapes == [[4, 8], [4, 8]]
    assert operators["optimizer", "optimizer"].type == "SGD"


class Branches(nn.Module):
    """Each child adds to the output of an earlier one, so autograd interleaves the parent's nodes with theirs."""

    def __init__(self, sources, ran):
        super().__init__()
        self.sources = sources
        self.layers = nn.ModuleList(Reporting(ran) for _ in sources)

    def forward(self, inputs):
        outputs = [inputs]
        for layer, source in zip(self.layers, self.sources, strict=True):
            outputs.append(layer(outputs[source % len(outputs)]) + outputs[-1])
        return outputs[-1]


class Reporting(nn.Linear):
    def __init__(self, ran):
        super().__init__(2, 2)
        self.ran = ran

    def forward(self, inputs):
        inner = super().forward(inputs)
        outer = inner.tanh()
        for node in (inner.grad_fn, outer.grad_fn):
            node.register_hook(lambda *_: self.ran(self))
        return outer


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.booleans())
def test_every_node_runs_under_the_module_that_made_it(sources, only_first):
    with observer.Run(sampling=OPERATOR_STEPS, quiet=True) as run:
        seen = []
        model = Branches(sources, lambda layer: seen.append((layer, run._stepper.timeline.current)))
        run.watch(model)
        with run.step():
            model(torch.ones(1, 2)).sum().backward(inputs=[model.layers[0].weight] if only_first else None)
    paths = {module: path for path, module in model.named_modules()}
    assert seen
    assert [activity for _, activity in seen] == [(paths[layer], "Reporting", "backward") for layer, _ in seen]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(8, 5), (3, 4, 8)),
        (nn.Conv2d(4, 6, 3, stride=2), (2, 4, 9, 9)),
        (nn.Conv1d(4, 6, 3, groups=2), (2, 4, 9)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
        (nn.GRU(8, 5, num_layers=2, bidirectional=True), (3, 4, 8)),
        (nn.LSTMCell(8, 5), (4, 8)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_forward_flops_match_pytorchs_counter(recorded, layer, shape):
    with FlopCounterMode(display=False) as counter:
        layer(torch.ones(shape))
    run, memory = recorded(sampling=OPERATOR_STEPS)
    run.watch(layer)
    with run.step():
        layer(torch.ones(shape))
    (operator,) = profiles(run, memory)[0].operators
    assert (operator.flops, operator.input_shapes) == (counter.get_total_flops(), [list(shape)])


def test_backward_flops_leave_out_gradients_that_nobody_needs(profile):
    model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4).requires_grad_(False), nn.Linear(4, 3))
    with FlopCounterMode(display=False) as counter:
        total(model(torch.ones(4, 8))).backward()
    (sampled,) = profile(model)
    assert sum(operator.flops or 0 for operator in sampled.operators) == counter.get_total_flops()
    assert by_name(sampled)["1", "forward"].flops is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_charges_the_repeated_forward_to_backward(profile, reentrant):
    slow = Slow("forward", 0.02)
    (sampled,) = profile(Checkpointed(nn.Sequential(slow, nn.Linear(8, 8), nn.Tanh()), reentrant))
    operators = by_name(sampled)
    assert operators["inner.0", "forward"].seconds >= slow.slept_s[0]
    assert operators["inner.0", "backward"].seconds >= slow.slept_s[1]
    assert [operators["inner.1", phase].calls for phase in ("forward", "backward")] == [1, 1]
    assert any("checkpointing" in note for note in sampled.notes)


def test_accumulation_adds_up_within_a_step(recorded):
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model = mlp()
    optimizer = sgd(model)
    run.watch(model, optimizer)
    with run.step():
        for _ in range(3):
            total(model(torch.ones(4, 8))).backward()
        optimizer.step()
    operators = by_name(profiles(run, memory)[0])
    assert [operators[key].calls for key in [("0", "forward"), ("0", "backward")]] == [3, 3]
    assert operators["optimizer", "optimizer"].calls == 1
    assert operators["0", "forward"].flops == 3 * 2 * 4 * 8 * 8


def test_a_backward_pass_through_several_models_is_split_between_them(recorded):
    run, memory = recorded(sampling=OPERATOR_STEPS)
    slow = Slow("backward")
    first, second, third = mlp(), nn.Sequential(nn.Linear(8, 8), slow), mlp()
    optimizers = [sgd(second), torch.optim.Adam(second.parameters())]
    run.watch(first)
    run.watch(second, optimizers, name="critic")
    run.watch(third)
    with run.step():
        total(third(second(first(torch.ones(4, 8))))).backward()
        for optimizer in optimizers:
            optimizer.step()
    (sampled,) = profiles(run, memory)
    assert {("0", "backward"), ("critic.0", "backward"), ("Sequential.0", "backward")} <= set(by_name(sampled))
    assert by_name(sampled)["critic.1", "backward"].seconds >= slow.slept_s[0]
    assert {each.type for each in sampled.operators if each.phase == "optimizer"} == {"SGD", "Adam"}


def test_watching_again_replaces_the_watch(recorded):
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model = nn.Linear(8, 8)
    run.watch(model, name="old")
    run.watch(model, name="new")
    with run.step():
        model(torch.ones(8))
    assert [(each.name, each.calls) for each in profiles(run, memory)[0].operators] == [("new", 1)]


def test_a_closure_and_a_gradient_penalty_are_timed(recorded):
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    run.watch(model, optimizer)
    evaluations = []

    def closure():
        inputs = torch.ones(4, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(total(model(inputs)), inputs, create_graph=True)
        evaluations.append(total(slope))
        evaluations[-1].backward()
        return evaluations[-1].detach()

    with run.step():
        optimizer.step(closure)
    operators = by_name(profiles(run, memory)[0])
    assert operators["0", "forward"].calls == len(evaluations)
    assert operators["0", "backward"].calls == 2 * len(evaluations)
    assert operators["optimizer", "optimizer"].calls == 1


def test_an_excluded_evaluation_is_no_part_of_the_step(recorded):
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model = mlp()
    run.watch(model)
    with run.step():
        loss = total(model(torch.ones(4, 8)))
        with run.timer("evaluation", exclude=True):
            total(model(torch.ones(9, 8))).backward()
        loss.backward()
    operators = by_name(profiles(run, memory)[0])
    assert [operators["0", phase].calls for phase in ("forward", "backward")] == [1, 1]


def test_calls_from_other_threads_work_and_are_not_timed(recorded):
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model, outputs = mlp(), []
    run.watch(model)
    with run.step():
        thread = threading.Thread(target=lambda: outputs.append(model(torch.ones(4, 8))))
        thread.start()
        outputs.append(model(torch.ones(4, 8)))
        thread.join()
        total(outputs[0] + outputs[1]).backward()
    (sampled,) = profiles(run, memory)
    assert torch.equal(*outputs)
    assert by_name(sampled)["0", "forward"].calls == 1
    assert any("other threads" in note for note in sampled.notes)


def test_data_parallel_is_timed_whole(profile):
    if torch.cuda.is_available():
        pytest.skip("DataParallel would move the model")
    (sampled,) = profile(nn.DataParallel(mlp()))
    assert {operator.name for operator in sampled.operators} == {"DataParallel", "optimizer"}
    assert any("DataParallel" in note for note in sampled.notes)


@pytest.mark.parametrize("engine", ["_engine_run_backward", "backward"])
def test_without_the_private_names_phases_are_still_timed(profile, monkeypatch, engine):
    monkeypatch.setattr(internals, "CALL_SLOT", "_renamed_in_a_later_version")
    monkeypatch.setattr(internals, "backward_function_name", lambda: engine)
    forward, backward = Slow("forward", 0.01), Slow("backward", 0.01)
    (sampled,) = profile(nn.Sequential(nn.Linear(8, 8), forward, backward))
    assert [operator.name for operator in sampled.operators] == ["optimizer"]
    assert sampled.phases["forward"] >= forward.slept_s[0]
    assert sampled.phases["backward"] >= backward.slept_s[0]
    assert any("lacks" in note for note in sampled.notes)


def test_a_step_with_endless_calls_keeps_a_bounded_timeline(recorded, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SWITCHES", 50)
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model = mlp()
    run.watch(model)
    with run.step():
        sum(total(model(torch.ones(8))) for _ in range(200)).backward()
        assert len(run._stepper.timeline._activities) < 60
    assert any("the rest of it counts as other" in note for note in profiles(run, memory)[0].notes)


@pytest.mark.parametrize(
    ("devices", "note"), [(["mps"], "times are the host's: work on mps"), (["cuda:1", "cuda:0"], "those of cuda:1")]
)
def test_a_device_without_a_clock_is_named_in_a_note(recorded, monkeypatch, devices, note):
    monkeypatch.setattr("observer.pytorch.models.WatchedModel.devices", lambda _: list(map(torch.device, devices)))
    monkeypatch.setattr("observer.pytorch.watching.prefer_device", lambda _: None)
    run, memory = recorded(sampling=OPERATOR_STEPS)
    model = mlp()
    run.watch(model)
    with run.step():
        model(torch.ones(8))
    assert any(note in each for each in profiles(run, memory)[0].notes)


def test_a_watch_keeps_neither_model_nor_optimizer_alive(recorded):
    run, _ = recorded(sampling=OPERATOR_STEPS)
    model = mlp()
    optimizer = sgd(model)
    run.watch(model, optimizer)
    train(run, model, optimizer, 1)
    references = [weakref.ref(each) for each in (model, optimizer, model[0].weight)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    with run.step() as step:
        assert step.kind == "operator"


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"model": "resnet"}, TypeError, "torch.nn.Module, not str"),
        ({"model": nn.Linear}, TypeError, "torch.nn.Module"),
        ({"optimizer": 1e-3}, TypeError, "optimizer must be .* not float"),
        ({"optimizer": [None]}, TypeError, "optimizer must be"),
        ({"scaler": 1024}, TypeError, "scaler must be .* not int"),
        ({"name": 7}, TypeError, "name must be a string"),
        ({"name": "a\0"}, ValueError, "NUL"),
    ],
)
def test_wrong_arguments_are_refused_at_once(recorded, arguments, error, cause):
    with pytest.raises(error, match=cause):
        recorded()[0].watch(**{"model": mlp(), **arguments})
