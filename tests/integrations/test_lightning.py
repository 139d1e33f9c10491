import pickle
import signal

import pytest

pytest.importorskip("lightning")

import lightning.pytorch as pl
import torch

import observer
from observer.integrations.lightning import ObserverLogger
from tests.integrations import lightning_job
from tests.integrations.lightning_job import Halt, Regression, fit, keep_all, loader
from tests.integrations.reading import free_port, script

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]


class History(pl.loggers.Logger):
    """All that Lightning tells a logger."""

    name = version = "history"

    def __init__(self):
        self.curves = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.curves.setdefault(name, []).append((step, value))


def crash():
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("accumulate", [1, 3])
def test_values_equal_those_of_other_loggers_and_a_step_is_an_optimizer_step(stored, tmp_path, accumulate):
    history, logger = History(), ObserverLogger("p", config={"note": "mine"})
    callbacks = [pl.callbacks.LearningRateMonitor(), pl.callbacks.ModelCheckpoint(monitor="val_loss")]
    trainer = fit(tmp_path, [logger, history], callbacks=callbacks, accumulate_grad_batches=accumulate)

    run = stored.only_run()
    assert stored.curves(run.id) == history.curves
    assert (run.status, run.steps) == ("finished", trainer.global_step)
    assert (run.best.metric, run.best.value) == ("val_loss", trainer.checkpoint_callback.best_model_score)
    assert (run.config["lr"], run.config["note"], run.config["trainer"]["max_epochs"]) == (0.05, "mine", 4)
    assert run.id in trainer.checkpoint_callback.best_model_path


def test_results_are_identical_with_every_step_instrumented(stored, tmp_path):
    def weights(logger):
        module = Regression()
        module.body[1].p = 0.5
        fit(tmp_path, logger, module=module)
        return [*module.parameters(), torch.get_rng_state()]

    logger = ObserverLogger(sampling=observer.Sampling(1, operator_ratio=1))
    assert all(map(torch.equal, weights(False), weights(logger)))
    operators = stored.client.operators(logger.run.id)
    assert operators.sampled_steps == 16
    found = {(each.name, each.phase) for each in operators.items}
    assert {("body.0", "forward"), ("body.2", "backward"), ("optimizer", "optimizer")} <= found


def test_input_wait_validation_and_checkpoints_are_timed_apart_from_steps(stored, tmp_path, monkeypatch):
    # Time passes only where this test says so.
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    for module in ("stepping", "stopwatch", "clock"):
        monkeypatch.setattr(f"observer.{module}.perf_counter", lambda: now[0])
    monkeypatch.setattr(lightning_job.time, "sleep", spend)

    class Slow(Regression):
        def on_before_backward(self, loss):
            spend(10)

        def on_validation_epoch_end(self):
            spend(1000)

        def on_save_checkpoint(self, checkpoint):
            spend(5000)

    logger = ObserverLogger(sampling=observer.Sampling(1))
    saving = keep_all(tmp_path, every_n_train_steps=3)
    settings = {"accumulate_grad_batches": 2, "val_check_interval": 3, "callbacks": [saving]}
    fit(tmp_path, logger, module=Slow(), batches=12, delay_s=1, max_epochs=1, **settings)
    monkeypatch.undo()

    net = stored.client.net(logger.run.id)
    assert net.seconds.tolist() == [20] * 6
    assert net.input_seconds == pytest.approx(6)
    assert net.items_per_second == pytest.approx(6 / 26)
    totals = {timer.name: timer.total for timer in stored.client.timers(logger.run.id)}
    assert totals == {"sanity check": 1000, "validation": 4000, "checkpoint": 10000}


def test_a_killed_job_resumes_as_one_run_with_one_curve(stored, tmp_path):
    killed = script(lightning_job.__file__, "killed", tmp_path)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(stored.curve(stored.only_run().id, "train_loss_step")) == 14

    logger = ObserverLogger("job", objective="val_loss")
    fit(tmp_path, logger, ckpt_path=tmp_path / "step=8.ckpt")
    unbroken = History()
    fit(tmp_path, unbroken)

    run = stored.only_run()
    assert stored.curves(run.id) == unbroken.curves
    assert (run.status, run.steps, run.best.value, run.best.step) == ("finished", 16, 1, 7)
    assert logger.run.best == observer.Best(1, 7)


@pytest.mark.parametrize(
    ("when", "settings", "step"),
    [
        ({"every_n_train_steps": 2}, {}, 6),
        ({"every_n_train_steps": 4}, {}, 8),
        ({"every_n_train_steps": 2}, {"val_check_interval": 2}, 6),
        ({"save_on_train_epoch_end": False}, {}, 8),
        ({}, {"val_check_interval": 2}, 6),
        ({}, {"accumulate_grad_batches": 2, "batches": 8}, 8),
        ({"every_n_train_steps": 3}, {"accumulate_grad_batches": 2, "batches": 8}, 6),
    ],
)
def test_every_kind_of_checkpoint_gives_the_unbroken_curves(stored, tmp_path, when, settings, step):
    with pytest.raises(RuntimeError):
        fit(tmp_path, ObserverLogger(), callbacks=[keep_all(tmp_path, **when), Halt(13, crash)], **settings)
    failed = stored.only_run()
    assert (failed.status, failed.error) == ("failed", "RuntimeError: out of memory")

    fit(tmp_path, ObserverLogger(), ckpt_path=tmp_path / f"step={step}.ckpt", **settings)
    unbroken = History()
    fit(tmp_path, unbroken, **settings)

    curves = stored.curves(stored.only_run().id)
    for name in ("train_loss_step", "val_loss"):
        assert curves[name] == unbroken.curves[name]
    assert [step for step, _ in curves["train_loss_epoch"]] == [3, 7, 11, 15]


def test_patience_stops_the_trainer_and_survives_a_resume(stored, tmp_path):
    def logger():
        return ObserverLogger(objective=observer.Objective("val_loss", patience=3))

    assert fit(tmp_path, logger(), max_epochs=20, callbacks=[keep_all(tmp_path)]).global_step == 20
    assert fit(tmp_path, logger(), max_epochs=20, ckpt_path=tmp_path / "step=16.ckpt").global_step == 20


@pytest.mark.parametrize("start_method", ["popen", "spawn"])
def test_two_ranks_are_one_run_and_stop_together(stored, tmp_path, start_method):
    done = script(lightning_job.__file__, start_method, tmp_path, MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert "never logged" not in done.stderr

    run = stored.only_run()
    assert (run.world_size, run.status, run.steps) == (2, "finished", 16)
    assert stored.curve(run.id, "val_loss", rank=0) == [(3, 4), (7, 1), (11, 3), (15, 4)]
    assert stored.curve(run.id, "val_loss", rank=1) == [(3, -4), (7, -8), (11, -12), (15, -16)]


def test_validating_before_testing_after_and_fitting_on_stay_in_one_run(stored, tmp_path, caplog):
    module, logger = Regression(), ObserverLogger()
    trainer = pl.Trainer(default_root_dir=tmp_path, logger=logger, max_epochs=2, enable_progress_bar=False)
    trainer.validate(module, loader(2), verbose=False)
    trainer.fit(module, loader(4), loader(2))
    trainer.test(module, loader(2), verbose=False)
    assert (stored.only_run().status, stored.only_run().steps) == ("finished", 8)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, loader(4), loader(2))

    run = stored.only_run()
    assert stored.curve(run.id, "val_loss") == [(0, 5), (3, 4), (7, 1), (11, 3)]
    assert stored.curve(run.id, "test_loss") == [(7, 0.5)]
    assert (run.status, run.steps) == ("finished", 12)
    assert not [record for record in caplog.records if record.name == "observer"]
    assert "save_checkpoint" not in vars(trainer)
    assert pickle.loads(pickle.dumps(logger)).name == "default"


def test_testing_an_old_checkpoint_hides_nothing_of_its_run(stored, tmp_path):
    logger = ObserverLogger()
    fit(tmp_path, logger, callbacks=[keep_all(tmp_path)])
    before = stored.curves(logger.run.id)
    tester = pl.Trainer(logger=ObserverLogger(), enable_progress_bar=False)
    tester.test(Regression(), loader(2), ckpt_path=tmp_path / "step=4.ckpt", verbose=False)
    tester.logger.run.close()

    assert stored.curves(logger.run.id) == before
    assert stored.curve(tester.logger.run.id, "test_loss")[0][1] == 0.5


def test_manual_optimization_with_two_optimizers_has_a_step_for_each_batch(stored, tmp_path):
    class Pair(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.body[index].parameters(), 0.01) for index in (0, 2)]

    history = History()
    fit(tmp_path, ObserverLogger(), module=Pair(), callbacks=[keep_all(tmp_path)])
    fit(tmp_path, ObserverLogger(), module=Pair(), ckpt_path=tmp_path / "step=16.ckpt")
    fit(tmp_path, history, module=Pair())

    run = stored.only_run()
    assert (stored.curves(run.id), run.steps) == (history.curves, 16)


def test_sigterm_is_an_interruption_and_a_given_run_stays_open(stored, tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, ObserverLogger(), callbacks=[Halt(2, lambda: signal.raise_signal(signal.SIGTERM))])
    assert stored.only_run().status == "interrupted"

    with observer.Run() as run:
        fit(tmp_path, ObserverLogger(run))
        run.log({"afterwards": 1})
    assert stored.curve(run.id, "afterwards") == [(15, 1)]


def test_the_callback_can_be_given_where_lightning_logs_no_hyperparameters(stored, tmp_path):
    for checkpoint in (None, tmp_path / "step=8.ckpt"):
        logger = ObserverLogger()
        callbacks = [logger.callback] + [keep_all(tmp_path)] * (checkpoint is None)
        fit(tmp_path, logger, callbacks=callbacks, ckpt_path=checkpoint, enable_autolog_hparams=False)
    assert [step for step, _ in stored.curve(stored.only_run().id, "train_loss_step")] == list(range(16))


def test_the_trainer_of_the_package_pytorch_lightning_works_too(stored, tmp_path):
    older = pytest.importorskip("pytorch_lightning")
    from pytorch_lightning.demos.boring_classes import BoringModel

    trainer = older.Trainer(default_root_dir=tmp_path, logger=ObserverLogger(), max_steps=3, enable_progress_bar=False)
    trainer.fit(BoringModel())
    assert (stored.only_run().status, stored.only_run().steps) == ("finished", 3)


def test_the_trainer_has_a_log_directory_beside_its_checkpoints(stored, tmp_path):
    # LightningCLI and the profilers write there.
    trainer = fit(tmp_path, ObserverLogger("p"), max_epochs=1)
    assert trainer.log_dir == str(tmp_path / "p" / stored.only_run().id)
    assert trainer.checkpoint_callback.dirpath == f"{trainer.log_dir}/checkpoints"


def test_an_objective_given_by_name_has_the_direction_of_its_monitor(stored, tmp_path):
    callbacks = [pl.callbacks.EarlyStopping("val_loss", mode="max")]
    fit(tmp_path, ObserverLogger(objective="val_loss"), callbacks=callbacks, max_epochs=2)
    assert stored.only_run().best.value == 4
