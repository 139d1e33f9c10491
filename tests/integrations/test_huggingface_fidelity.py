"""Config, best and status equal the Hugging Face Trainer's own, whatever it goes through."""

import math
import signal

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import torch
import transformers

import observer
from observer.integrations.huggingface import ObserverCallback
from tests.integrations.huggingface_job import Halt, build

pytestmark = pytest.mark.frameworks


class ScriptedLoss(torch.nn.Module):
    """The loss of each call is `get_loss(call_index, labels)`."""

    def __init__(self, get_loss):
        super().__init__()
        self.weight, self.get_loss, self.call_count = torch.nn.Parameter(torch.zeros(())), get_loss, 0

    def forward(self, labels):
        self.call_count += 1
        return {"loss": self.weight * 0 + self.get_loss(self.call_count - 1, labels)}


def create_trainer(directory, callbacks, get_loss, **settings):
    defaults = {"max_steps": 12, "logging_steps": 4, "save_steps": 4, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(directory, use_cpu=True, **defaults | settings)
    rows = [{"labels": 1.0}] * 48
    return transformers.Trainer(ScriptedLoss(get_loss), arguments, train_dataset=rows, callbacks=callbacks)


def get_finding_severity(stored, run_id):
    return {finding.kind: finding.severity for finding in stored.client.findings(run_id)}.get("non_finite")


@pytest.mark.parametrize(("first_bad_index", "bad_value"), [(4, math.nan), (5, math.nan), (7, math.inf)])
def test_non_finite_loss_is_never_best(stored, tmp_path, first_bad_index, bad_value):
    callback = ObserverCallback("p")
    create_trainer(tmp_path, [callback], lambda index, _: 2.0 if index < first_bad_index else bad_value).train()
    run = stored.only_run()
    assert (run.best.value, run.best.step, get_finding_severity(stored, run.id)) == (2, 4, "critical")
    assert repr(stored.curve(run.id, "loss")) == repr([(4, 2.0), (8, bad_value), (12, bad_value)])
    assert repr(stored.curve(run.id, "train_loss")) == repr([(12, bad_value)])

    create_trainer(tmp_path, [callback], lambda *_: 1.0).train()
    assert [leader.id for leader in stored.client.leaderboard("p")] == [callback.run.id, run.id]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_one_nan_batch_is_recorded_beside_the_mean_of_the_others(stored, tmp_path, accumulation):
    def get_loss(index, _):
        return math.nan if index == 4 * accumulation else 2.0

    create_trainer(tmp_path, [ObserverCallback()], get_loss, gradient_accumulation_steps=accumulation).train()
    run = stored.only_run()
    assert repr(stored.curve(run.id, "loss")) == repr([(4, 2.0), (5, math.nan), (8, 2.0), (12, 2.0)])
    assert get_finding_severity(stored, run.id) == "warning"


def test_resume_does_not_bring_back_a_filtered_loss(stored, tmp_path):
    create_trainer(tmp_path, [ObserverCallback()], lambda index, _: 2.0 if index < 4 else math.nan).train()
    create_trainer(tmp_path, [ObserverCallback()], lambda *_: 3.0).train(str(tmp_path / "checkpoint-8"))
    assert repr(stored.curve(stored.only_run().id, "loss")) == repr([(4, 2.0), (8, math.nan), (12, 3.0)])


@pytest.fixture
def fast_retries(monkeypatch):
    """Each retry collects garbage, which is slow in a large test process."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.parametrize("first_failing_index", [0, 6])
@pytest.mark.parametrize("is_run_given", [False, True])
def test_batch_size_search_is_one_run(stored, tmp_path, fast_retries, first_failing_index, is_run_given):
    def get_loss(index, labels):
        if len(labels) > 5 and index >= first_failing_index:
            raise RuntimeError("CUDA out of memory.")
        return 1 / len(labels)

    callback = ObserverCallback(observer.Run() if is_run_given else "p")
    trainer = create_trainer(tmp_path, [callback], get_loss, auto_find_batch_size=True, per_device_train_batch_size=8)
    trainer.train()
    callback.run.close()

    run = stored.only_run()
    assert (run.status, run.error, run.steps) == ("finished", None, 12)
    assert run.config["per_device_train_batch_size"] == trainer.state.train_batch_size == 5
    assert stored.curve(run.id, "loss") == [(entry["step"], entry["loss"]) for entry in trainer.state.log_history[:-1]]
    assert run.best.value == callback.run.best.value == pytest.approx(1 / 5)


def test_batch_size_search_that_reaches_zero_is_one_failed_run(stored, tmp_path, fast_retries):
    def get_loss(*_):
        raise RuntimeError("CUDA out of memory.")

    settings = {"auto_find_batch_size": True, "per_device_train_batch_size": 2}
    with pytest.raises(RuntimeError, match="No executable batch size"):
        create_trainer(tmp_path, [ObserverCallback()], get_loss, **settings).train()
    run = stored.only_run()
    assert (run.status, run.error) == ("failed", "RuntimeError: No executable batch size found, reached zero.")


@pytest.mark.parametrize(
    ("hook", "step"), [("on_optimizer_step", 0), ("on_epoch_begin", 8), ("on_optimizer_step", 8), ("on_step_end", 8)]
)
def test_sigterm_with_jit_checkpoint_is_interrupted_and_resumes(stored, tmp_path, monkeypatch, hook, step):
    class ImmediateTimer:
        def __init__(self, delay_s, function):
            self.start = function

    def send_sigterm(args, state, control, **_):
        if state.global_step == step:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(
        "transformers.trainer_jit_checkpoint.threading", type("threading", (), {"Timer": ImmediateTimer})
    )
    sender = transformers.TrainerCallback()
    setattr(sender, hook, send_sigterm)
    result = build(tmp_path, [ObserverCallback(), sender], enable_jit_checkpoint=True, save_steps=100).train()
    assert (stored.only_run().status, stored.only_run().steps) == ("interrupted", result.global_step)

    callback = ObserverCallback()
    trainer = build(tmp_path, [callback], enable_jit_checkpoint=True)
    trainer.train(resume_from_checkpoint=True)
    run = stored.only_run()
    assert (run.status, run.steps) == ("finished", 16)
    assert run.best.value == callback.run.best.value == trainer.state.best_metric == 9


def test_predict_and_evaluate_change_neither_config_best_status_nor_steps(stored, tmp_path):
    callback = ObserverCallback(config={"note": "option"})
    change_config = Halt(1, lambda: callback.run.config.update(note="changed", seed="mine"))
    trainer = build(tmp_path, [callback, change_config], max_steps=8, run_name="baseline")
    trainer.train()
    expected = stored.get_snapshot(callback.run.id)[:4]

    metrics = trainer.predict(trainer.eval_dataset).metrics
    trainer.compute_metrics = lambda _: {"score": 99}
    trainer.evaluate()
    run = stored.only_run()
    assert stored.get_snapshot(run.id)[:4] == expected
    assert (run.name, run.config["note"], run.best.value) == ("baseline", "changed", trainer.state.best_metric)
    assert {name: stored.curve(run.id, name) for name in metrics} == {name: [(8, metrics[name])] for name in metrics}
    assert stored.curve(run.id, "eval_score/after_training") == [(8, 99)]


@pytest.mark.parametrize(
    ("name", "run_name", "expected"), [("mine", "theirs", "mine"), (None, "é" * 300, "é" * 256), (None, None, None)]
)
def test_name_is_the_option_else_run_name(stored, tmp_path, name, run_name, expected):
    create_trainer(tmp_path, [ObserverCallback(name=name)], lambda *_: 1.0, run_name=run_name, max_steps=1).train()
    assert stored.only_run().name == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_settings_are_in_the_config(stored, tmp_path):
    peft = pytest.importorskip("peft")
    base = build(tmp_path, [], max_steps=2, eval_strategy="no")
    model = peft.get_peft_model(base.model, peft.LoraConfig(r=2, lora_alpha=6, task_type="CAUSAL_LM"))
    transformers.Trainer(model, base.args, train_dataset=base.train_dataset, callbacks=[ObserverCallback()]).train()
    config = stored.only_run().config
    adapter = config["peft_config"]["default"]
    assert (adapter["peft_type"], adapter["r"], adapter["lora_alpha"]) == ("LORA", 2, 6)
    assert (adapter["target_modules"], config["model"]["n_embd"]) == (["c_attn"], 8)


def test_evaluation_by_the_next_trainer_leaves_the_finished_run_unchanged(stored, tmp_path):
    callback = ObserverCallback()
    build(tmp_path, [callback], max_steps=4).train()
    run_id, expected = callback.run.id, stored.get_snapshot(callback.run.id)

    trainer = build(tmp_path, [callback], max_steps=4, learning_rate=0.25)
    trainer.evaluate()
    trainer.train()
    assert stored.get_snapshot(run_id) == expected
    assert stored.curve(callback.run.id, "eval_score") == [(0, 0), (4, 2)]
    assert stored.client.run(callback.run.id).config["learning_rate"] == 0.25


def test_evaluations_under_a_trainings_id_are_no_rerun(stored, tmp_path):
    build(tmp_path, [ObserverCallback(id="trained", config={"mode": "train"})], max_steps=8).train()
    _, step_count, best, config, curves = stored.get_snapshot("trained")
    callback = ObserverCallback(id="trained", config={"mode": "evaluate"})
    trainer = build(tmp_path, [callback])
    trainer.evaluate()
    trainer.evaluate(trainer.train_dataset)
    callback.run.close()
    run = stored.only_run()
    assert (run.steps, run.best, run.config) == (step_count, best, config | {"mode": "evaluate"})
    assert stored.curve(run.id, "loss") == curves["loss"]


def test_evaluation_under_a_trainings_id_keeps_objective_and_best(stored, tmp_path):
    build(tmp_path, [ObserverCallback(id="trained")], max_steps=4).train()
    expected = stored.only_run().best
    for metric in ("score", "loss"):
        callback = ObserverCallback(id="trained")
        trainer = build(tmp_path, [callback], metric_for_best_model=metric)
        trainer.compute_metrics = lambda _: {"score": 100}
        trainer.evaluate()
        callback.run.close()
        assert stored.only_run().best == expected


def test_resume_records_the_settings_in_use_and_keeps_the_users(stored, tmp_path):
    first = ObserverCallback(config={"note": "option", "data": "v1"})
    change_config = Halt(1, lambda: first.run.config.update(note="changed", data="v1b", seed="mine"))
    build(tmp_path, [first, change_config], max_steps=4, learning_rate=0.25).train()

    second = ObserverCallback(config={"note": "option", "data": "v2"})
    trainer = build(tmp_path, [second], max_steps=8, learning_rate=0.5, logging_steps=3)
    trainer.train(resume_from_checkpoint=True)
    config = stored.only_run().config
    assert config["learning_rate"] == trainer.optimizer.param_groups[0]["initial_lr"] == 0.25
    assert config["logging_steps"] == trainer.state.logging_steps == 2
    assert [config[key] for key in ("max_steps", "note", "data", "seed")] == [8, "changed", "v2", "mine"]


def test_only_a_saved_checkpoint_ends_the_open_windows(stored, tmp_path, monkeypatch):
    callback, steps = ObserverCallback(), []
    trainer = create_trainer(tmp_path, [callback], lambda *_: 1.0, save_steps=5)
    state_dict = observer.Run.state_dict
    monkeypatch.setattr(
        observer.Run, "state_dict", lambda run: steps.append(trainer.state.global_step) or state_dict(run)
    )
    trainer.train()
    assert steps == [0, 5, 10, 12]


def test_each_trial_of_a_search_has_its_own_config_and_best(stored, tmp_path):
    pytest.importorskip("optuna")
    trainer = build(tmp_path, [ObserverCallback()], max_steps=4, metric_for_best_model="loss")
    trainer.model_init = lambda: build(tmp_path, []).model
    best_trial = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)},
        lambda metrics: metrics["eval_loss"],
        n_trials=2,
        backend="optuna",
        hp_name=lambda trial: f"trial-{trial.number}",
    )
    assert [run.status for run in stored.client.runs()] == ["finished"] * 2
    leader = stored.client.run(stored.client.leaderboard()[0].id)
    assert (leader.name, leader.best.value) == (f"trial-{best_trial.run_id}", best_trial.objective)
    assert leader.config["learning_rate"] == best_trial.hyperparameters["learning_rate"]
