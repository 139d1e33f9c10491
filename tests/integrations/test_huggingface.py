import math
import signal

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import torch

import observer
from observer.integrations.huggingface import ObserverCallback
from tests.integrations import huggingface_job
from tests.integrations.huggingface_job import Halt, build
from tests.integrations.reading import free_port, script

pytestmark = pytest.mark.frameworks


def history(trainer):
    curves = {}
    for entry in trainer.state.log_history:
        for name in entry.keys() - {"step"}:
            curves.setdefault(name, []).append((entry["step"], entry[name]))
    return curves


def test_values_equal_the_log_history_and_a_step_is_an_optimizer_step(stored, tmp_path):
    trainer = build(tmp_path, [ObserverCallback("p", sampling=observer.Sampling(1))], hub_token="hf_private")
    trainer.train()

    run = stored.only_run()
    assert stored.curves(run.id) == history(trainer)
    assert (run.status, run.steps) == ("finished", 16)
    assert (run.best.value, run.best.step) == (trainer.state.best_metric, trainer.state.best_global_step)
    assert (run.config["gradient_accumulation_steps"], run.config["model"]["n_embd"]) == (2, 8)
    assert "hf_private" not in str(run.config)
    assert stored.timer_counts(run.id) == {"validation": 4, "checkpoint": 4}
    net = stored.client.net(run.id)
    assert net.step.tolist() == list(range(16))
    # Two epochs of 30 examples, whose last steps are short.
    assert net.items_per_second * (net.mean + net.input_seconds) * 16 == pytest.approx(60)
    assert not {"evaluate", "_run_epoch", "get_batch_samples"} & vars(trainer).keys()


def test_results_are_identical_with_every_step_instrumented(stored, tmp_path):
    def weights(callbacks):
        trainer = build(tmp_path, callbacks)
        trainer.train()
        return [*trainer.model.parameters(), torch.get_rng_state()]

    callback = ObserverCallback(sampling=observer.Sampling(1, operator_ratio=1))
    assert all(map(torch.equal, weights([]), weights([callback])))
    calls = {(each.name, each.phase): each.calls for each in stored.client.operators(callback.run.id).items}
    assert calls["optimizer", "optimizer"] == 1
    assert calls["transformer.h.0.mlp.c_fc", "forward"] == calls["lm_head", "backward"] == 30 / 16


def test_a_killed_job_resumes_as_one_run_with_one_curve(stored, tmp_path):
    killed = script(huggingface_job.__file__, "killed", tmp_path)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert stored.curve(stored.only_run().id, "loss")[-1][0] == 14

    callback = ObserverCallback("job")
    trainer = build(tmp_path, [callback])
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))

    run = stored.only_run()
    curves = stored.curves(run.id)
    assert curves == history(trainer)
    assert [step for step, _ in curves["loss"]] == list(range(2, 17, 2))
    assert curves["eval_score"] == [(4, 2), (8, 9), (12, 5), (16, 4)]
    assert (run.status, run.steps, run.best.value, run.best.step) == ("finished", 16, 9, 8)
    assert callback.run.best == observer.Best(9, 8)


@pytest.mark.parametrize("restore", [False, True])
def test_patience_stops_the_trainer_and_counts_a_checkpoints_evaluation_once(stored, tmp_path, restore):
    def steps_trained(checkpoint):
        callback = ObserverCallback(objective=observer.Objective("eval_score", "max", patience=3))
        trainer = build(tmp_path, [callback], max_steps=100, restore_callback_states_from_checkpoint=restore)
        return trainer.train(checkpoint).global_step

    assert steps_trained(None) == steps_trained(str(tmp_path / "checkpoint-12")) == 20
    assert stored.only_run().steps == 20


def test_two_ranks_are_one_run_and_stop_together(stored, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    job = [huggingface_job.__file__, "ranks", tmp_path]
    done = script(*launcher, f"--master-port={free_port()}", *job, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr

    run = stored.only_run()
    assert (run.world_size, run.status, run.steps) == (2, "finished", 16)
    assert stored.curve(run.id, "eval_score", rank=0) == [(4, 2), (8, 9), (12, 5), (16, 4)]
    assert stored.curve(run.id, "eval_score", rank=1) == [(4, 4), (8, 8), (12, 12), (16, 16)]
    assert [step for step, loss in stored.curve(run.id, "loss", rank=1) if math.isnan(loss)] == [6]
    assert "non_finite" in [finding.kind for finding in stored.client.findings(run.id)]


def test_evaluations_before_and_after_training_stay_in_its_run(stored, tmp_path, caplog):
    trainer = build(tmp_path, [ObserverCallback()], datasets=["a", "b"], metric_for_best_model=None, max_steps=4)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()

    run = stored.only_run()
    assert stored.curve(run.id, "eval_b_score") == [(0, 0), (4, 2), (4, 2)]
    assert (run.status, run.best.metric) == ("finished", "eval_a_loss")
    assert stored.timer_counts(run.id) == {"validation": 1, "checkpoint": 1}
    assert not [record for record in caplog.records if record.name == "observer"]


def test_a_failure_ends_the_run_and_training_again_is_another(stored, tmp_path):
    callback = ObserverCallback()
    trainer = build(tmp_path, [callback], max_steps=4)
    trainer.add_callback(Halt(2, lambda: setattr(trainer, "compute_loss", lambda *_, **__: 1 / 0)))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    failed = stored.only_run()
    assert (failed.status, failed.error) == ("failed", "ZeroDivisionError: division by zero")

    build(tmp_path, [callback], max_steps=4).train()
    assert callback.run.id != failed.id
    assert stored.client.run(callback.run.id).status == "finished"


def test_ctrl_c_outside_the_training_step_ends_the_run_and_takes_everything_off(stored, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    callback = ObserverCallback(sampling=observer.Sampling(1, operator_ratio=1))
    trainer = build(tmp_path, [callback, Halt(1, interrupt)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert stored.only_run().status == "interrupted"
    assert "_compiled_call_impl" not in vars(trainer.model)


def test_a_trial_that_the_search_prunes_is_a_pruned_run(stored, tmp_path):
    optuna = pytest.importorskip("optuna")
    trainer = build(tmp_path, [ObserverCallback()])
    trainer.model_init = lambda: trainer.model
    with pytest.raises(ValueError, match="No trials are completed"):
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)},
            lambda metrics: metrics["eval_score"],
            n_trials=1,
            backend="optuna",
            pruner=optuna.pruners.ThresholdPruner(upper=0),
        )
    run = stored.only_run()
    assert (run.status, run.steps) == ("pruned", 4)
