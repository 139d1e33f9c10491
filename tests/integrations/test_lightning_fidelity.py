"""Config, best and status equal Lightning's own, whatever it goes through."""

import pytest

pytest.importorskip("lightning")

import lightning.pytorch as pl
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import observer
from observer.integrations.lightning import ObserverLogger
from tests.integrations.lightning_job import VALIDATION_LOSSES, Halt, Numbers, Regression, fit, keep_all, loader

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]


class Scored(Regression):
    """Logs "score" in one stage, with the given options of `self.log`."""

    def __init__(self, stage, **log_options):
        super().__init__()
        self.stage, self.log_options = stage, log_options

    def log_score(self, stage, batch_index):
        if stage == self.stage:
            self.log("score", VALIDATION_LOSSES[self.global_step] + batch_index / 8, batch_size=3, **self.log_options)

    def training_step(self, batch, batch_idx):
        self.log_score("train", batch_idx)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log_score("validation", batch_idx)


class Renumbered(Regression):
    """Numbers its steps by hundreds."""

    def training_step(self, batch, batch_idx):
        self.log("step", 100.0 * (self.global_step + 1))
        return super().training_step(batch, batch_idx)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=3):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(Numbers(48), batch_size=self.hparams.batch_size)

    val_dataloader = train_dataloader


def create_trainer(directory, logger, **settings):
    defaults = {"max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return pl.Trainer(default_root_dir=directory, logger=logger, **defaults | settings)


def raise_error(*_):
    raise RuntimeError("out of memory")


def get_steps(stored, run_id, name):
    return [step for step, _ in stored.curve(run_id, name)]


FORKED = {"on_step": True, "on_epoch": True}


@pytest.mark.parametrize(
    ("stage", "log_options", "checkpoint_options"),
    [
        ("validation", FORKED, {}),
        ("validation", FORKED, {"save_on_train_epoch_end": False}),
        ("validation", {"logger": False}, {}),
        ("train", FORKED, {}),
        ("train", FORKED, {"every_n_train_steps": 3}),
        ("train", {"on_step": False, "on_epoch": True}, {}),
    ],
)
def test_best_is_the_checkpoints_however_its_metric_is_logged(stored, tmp_path, stage, log_options, checkpoint_options):
    checkpoint = ModelCheckpoint(monitor="score", **checkpoint_options)
    fit(tmp_path, ObserverLogger(), module=Scored(stage, **log_options), callbacks=[checkpoint])
    run = stored.only_run()
    assert (run.best.metric, run.best.value) == ("score", checkpoint.best_model_score)
    assert checkpoint.best_model_path.endswith(f"step={run.best.step + 1}.ckpt")
    steps = get_steps(stored, run.id, "score")
    assert len(steps) == len(set(steps))


def test_forked_objective_stops_where_early_stopping_does(stored, tmp_path):
    stopping, logger = EarlyStopping("score", patience=2), ObserverLogger()
    expected = fit(tmp_path, logger, module=Scored("validation", **FORKED), callbacks=[stopping], max_epochs=20)
    assert stored.only_run().best.value == stopping.best_score

    for callbacks in ([], [ModelCheckpoint(monitor="score")]):
        logger = ObserverLogger(objective=observer.Objective("score", patience=2))
        trainer = fit(tmp_path, logger, module=Scored("validation", **FORKED), callbacks=callbacks, max_epochs=20)
        assert (trainer.global_step, logger.run.best.value) == (expected.global_step, stopping.best_score)


def test_value_logged_before_fit_does_not_cost_the_objective(stored, tmp_path, capsys):
    logger, checkpoint = ObserverLogger(), ModelCheckpoint(monitor="val_loss")
    logger.log_metrics({"parameter_count": 49}, 0)
    fit(tmp_path, logger, callbacks=[checkpoint])
    run = stored.only_run()
    assert (run.best.value, stored.curve(run.id, "parameter_count")) == (checkpoint.best_model_score, [(0, 49)])
    assert capsys.readouterr().err.count(f"run {run.id} (default) finished") == 1


@pytest.mark.parametrize("logs_initial_values", [False, True])
def test_tuned_values_stay_through_test_and_resume(stored, tmp_path, monkeypatch, logs_initial_values):
    monkeypatch.setattr("gc.collect", lambda: 0)
    module, data, logger = Regression(), Data(), ObserverLogger()
    if logs_initial_values:
        logger.log_hyperparams({"lr": 0.05, "batch_size": 3})
    trainer = create_trainer(tmp_path, logger)
    Tuner(trainer).lr_find(module, datamodule=data, num_training=25, early_stop_threshold=None)
    Tuner(trainer).scale_batch_size(module, datamodule=data, max_trials=2, steps_per_trial=1)
    expected = {"lr": module.hparams.lr, "batch_size": data.hparams.batch_size}
    assert expected["lr"] != 0.05
    assert expected["batch_size"] != 3

    trainer.fit(module, data)
    assert expected.items() <= stored.only_run().config.items()
    trainer.test(module, loader(2), verbose=False)
    assert expected.items() <= stored.only_run().config.items()
    resumed = create_trainer(tmp_path, ObserverLogger(), max_epochs=2)
    resumed.fit(Regression(), Data(), ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert resumed.optimizers[0].param_groups[0]["lr"] == expected["lr"]
    run = stored.only_run()
    # The optimizer is restored, but the new data module has its own batch size.
    assert (run.config["lr"], run.config["batch_size"]) == (expected["lr"], resumed.train_dataloader.batch_size)
    assert (run.status, run.steps, run.config["trainer"]["max_epochs"]) == ("finished", resumed.global_step, 2)


def test_logged_hyperparameters_replace_known_keys_and_are_never_reverted(stored, tmp_path):
    logger = ObserverLogger(config={"note": "option"})
    change = Halt(2, lambda: logger.log_hyperparams({"lr": 0.5, "note": "logged"}))
    trainer = fit(tmp_path, logger, callbacks=[change, keep_all(tmp_path)], max_epochs=2)
    trainer.test(trainer.lightning_module, loader(2), verbose=False)
    assert {"lr": 0.5, "note": "logged"}.items() <= stored.only_run().config.items()

    logger = ObserverLogger(config={"note": "option"})
    fit(tmp_path, logger, ckpt_path=tmp_path / "step=8.ckpt")
    assert {"lr": 0.5, "note": "logged"}.items() <= stored.only_run().config.items()
    logger.log_hyperparams({"note": "final"})
    logger.finalize("success")
    assert (stored.only_run().config["note"], stored.only_run().status) == ("final", "finished")


def test_config_option_takes_precedence_over_the_modules_value(stored, tmp_path):
    fit(tmp_path, ObserverLogger(config={"lr": "mine"}), max_epochs=2)
    assert stored.only_run().config["lr"] == "mine"


@pytest.mark.parametrize("passes_callback", [False, True])
def test_next_training_leaves_the_finished_run_unchanged(stored, tmp_path, passes_callback):
    logger = ObserverLogger(objective="val_loss")
    fit(tmp_path, logger, max_epochs=1)
    run_id, expected = logger.run.id, stored.get_snapshot(logger.run.id)

    logger.log_hyperparams({"fold": 2})
    finder = pl.callbacks.LearningRateFinder(num_training_steps=25, early_stop_threshold=None)
    module = Regression(0.25)
    trainer = create_trainer(tmp_path, logger, callbacks=[finder] + [logger.callback] * passes_callback)
    trainer.validate(module, loader(2), verbose=False)
    trainer.fit(module, loader(4), loader(2))
    assert stored.get_snapshot(run_id) == expected
    run = stored.client.run(logger.run.id)
    assert (run.config["fold"], run.config["lr"]) == (2, module.hparams.lr)
    assert (run.status, stored.curve(run.id, "val_loss")) == ("finished", [(0, 5), (3, 4)])


def test_evaluation_of_a_checkpoint_is_at_its_step(stored, tmp_path):
    trainer = fit(tmp_path, ObserverLogger(), callbacks=[keep_all(tmp_path)])
    trainer.test(Regression(), loader(2), ckpt_path=tmp_path / "step=8.ckpt", verbose=False)
    assert (get_steps(stored, stored.only_run().id, "test_loss"), stored.only_run().steps) == ([7], 16)

    module, logger = Regression(), ObserverLogger()
    trainer = create_trainer(tmp_path, logger)
    for step in (4, 12):
        trainer.validate(module, loader(2), ckpt_path=tmp_path / f"step={step}.ckpt", verbose=False)
    logger.run.flush()
    assert get_steps(stored, logger.run.id, "val_loss") == [3, 11]

    # The evaluated weights are where this training starts.
    trainer.fit(module, loader(4), loader(2))
    assert (get_steps(stored, logger.run.id, "val_loss"), stored.client.run(logger.run.id).steps) == ([0, 0, 3], 4)


def test_evaluation_under_a_trainings_id_keeps_its_config_and_curves(stored, tmp_path):
    fit(tmp_path, ObserverLogger(id="trained"), module=Regression(0.25), callbacks=[keep_all(tmp_path)])
    *expected, curves = stored.get_snapshot("trained")
    trainer = create_trainer(tmp_path, ObserverLogger(id="trained"))
    trainer.test(Regression(), loader(2), ckpt_path=tmp_path / "step=8.ckpt", verbose=False)
    trainer.logger.run.close()
    assert list(stored.get_snapshot("trained")[:4]) == expected
    assert stored.curve("trained", "val_loss") == curves["val_loss"]
    assert stored.curve("trained", "test_loss") == [(7, 0.5)]


def test_validations_by_another_logger_keep_curves_and_best(stored, tmp_path):
    logger = ObserverLogger(id="trained", objective="val_loss", config={"mode": "train"})
    fit(tmp_path, logger, callbacks=[keep_all(tmp_path)])
    _, step_count, best, _, curves = stored.get_snapshot("trained")
    trainer, module = create_trainer(tmp_path, ObserverLogger(id="trained", config={"mode": "evaluate"})), Regression()
    module.validation_step = lambda batch, batch_idx: module.log("val_loss", 0.25, batch_size=3)
    for step in (4, 8):
        trainer.validate(module, loader(2), ckpt_path=tmp_path / f"step={step}.ckpt", verbose=False)
    trainer.logger.run.close()
    run = stored.only_run()
    assert (run.steps, run.best, run.config["lr"]) == (step_count, best, 0.05)
    assert sorted(stored.curve(run.id, "val_loss")) == sorted([*curves["val_loss"], (3, 0.25), (7, 0.25)])


@pytest.mark.parametrize("is_run_given", [False, True])
def test_validation_without_checkpoint_keeps_best_and_failure(stored, tmp_path, caplog, is_run_given):
    with pytest.raises(RuntimeError):
        fit(tmp_path, ObserverLogger(id="trained", objective="val_loss"), callbacks=[Halt(9, raise_error)])
    expected = stored.only_run()
    logger = ObserverLogger(observer.Run(id="trained")) if is_run_given else ObserverLogger(id="trained")
    module = Regression()
    module.validation_step = lambda batch, batch_idx: module.log("val_loss", 0.25, batch_size=3)
    trainer = create_trainer(tmp_path, logger, callbacks=[ModelCheckpoint(monitor="other_metric")])
    trainer.validate(module, loader(2), verbose=False)
    logger.run.close()
    run = stored.only_run()
    assert (run.status, run.error, run.best, run.steps) == ("failed", expected.error, expected.best, expected.steps)
    assert "has not been resumed" not in caplog.text


@pytest.mark.parametrize("logs_before_fit", [False, True])
def test_rerun_that_fails_in_its_first_step_supersedes(stored, tmp_path, caplog, logs_before_fit):
    fit(tmp_path, ObserverLogger(id="trained", config={"earlier_key": 1}), callbacks=[keep_all(tmp_path)], max_epochs=1)
    logger = ObserverLogger(id="trained")
    if logs_before_fit:
        logger.log_metrics({"parameter_count": 49}, 0)
    callbacks = [Halt(0, raise_error), ModelCheckpoint(monitor="val_loss")]
    with pytest.raises(RuntimeError):
        fit(tmp_path, logger, module=Regression(0.5), callbacks=callbacks)
    status, _, best, config, curves = stored.get_snapshot("trained")
    assert (status, best, config["lr"], "earlier_key" in config) == ("failed", None, 0.5, False)
    assert curves == ({"parameter_count": [(0, 49)]} if logs_before_fit else {})
    assert caplog.text.count("has not been resumed") == 1


@pytest.mark.parametrize("objective", [None, "val_loss"])
def test_tuning_and_logging_before_a_resume_neither_warn_nor_supersede(stored, tmp_path, caplog, objective):
    fit(tmp_path, ObserverLogger(id="trained", config={"earlier_key": 1}), callbacks=[keep_all(tmp_path)], max_epochs=1)
    logger = ObserverLogger(id="trained", objective=objective)
    trainer = create_trainer(tmp_path, logger, max_epochs=2, log_every_n_steps=1, callbacks=[keep_all(tmp_path)])
    Tuner(trainer).lr_find(Regression(), loader(4), num_training=3, update_attr=False)
    logger.log_metrics({"parameter_count": 49}, 0)
    logger.run.flush()
    trainer.fit(Regression(), loader(4), loader(2), ckpt_path=tmp_path / "step=4.ckpt")
    assert get_steps(stored, "trained", "train_loss_step") == list(range(8))
    assert stored.only_run().config["earlier_key"] == 1
    assert "has not been resumed" not in caplog.text


def test_validations_before_a_resume_keep_the_earlier_steps(stored, tmp_path):
    fit(tmp_path, ObserverLogger(id="trained"), callbacks=[keep_all(tmp_path)], max_epochs=3)
    trainer = create_trainer(tmp_path, ObserverLogger(id="trained"), max_epochs=4, log_every_n_steps=1)
    for step in (4, 8):
        trainer.validate(Regression(), loader(2), ckpt_path=tmp_path / f"step={step}.ckpt", verbose=False)
    trainer.fit(Regression(), loader(4), loader(2), ckpt_path=tmp_path / "step=8.ckpt")
    assert get_steps(stored, "trained", "train_loss_step") == list(range(16))


def test_rerun_with_custom_step_supersedes_the_earlier_attempt(stored, tmp_path):
    for batch_count in (2, 4):
        logger = ObserverLogger(id="trained")
        fit(tmp_path, logger, module=Renumbered(), max_epochs=2, batches=batch_count, log_every_n_steps=batch_count)
    assert get_steps(stored, "trained", "val_loss") == [400, 800]


def test_later_evaluation_changes_neither_best_nor_status(stored, tmp_path):
    checkpoint, logger = ModelCheckpoint(monitor="val_loss"), ObserverLogger()
    trainer = fit(tmp_path, logger, callbacks=[checkpoint])
    module = trainer.lightning_module
    module.validation_step = lambda batch, batch_idx: module.log("val_loss", 0.25, batch_size=3)
    trainer.validate(module, loader(2), verbose=False)
    create_trainer(tmp_path, logger).test(module, loader(2), verbose=False)
    module.test_step = raise_error
    with pytest.raises(RuntimeError):
        trainer.test(module, loader(2))

    run = stored.only_run()
    assert (run.status, run.steps, run.best.value) == ("finished", 16, checkpoint.best_model_score)
    assert stored.curve(run.id, "val_loss/after_training") == [(15, 0.25)]
    assert stored.curve(run.id, "test_loss") == [(15, 0.5)]


@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 6}])
def test_custom_step_is_followed_by_all_metrics_and_by_a_resume(stored, tmp_path, when):
    with pytest.raises(RuntimeError):
        fit(
            tmp_path,
            ObserverLogger(),
            module=Renumbered(),
            callbacks=[keep_all(tmp_path, **when), Halt(11, raise_error)],
        )
    checkpoint_path = tmp_path / f"step={when.get('every_n_train_steps', 8)}00.ckpt"
    callbacks = [pl.callbacks.LearningRateMonitor("epoch")]
    trainer = fit(tmp_path, ObserverLogger(), module=Renumbered(), ckpt_path=checkpoint_path, callbacks=callbacks)
    trainer.test(trainer.lightning_module, loader(2), verbose=False)

    run = stored.only_run()
    assert get_steps(stored, run.id, "train_loss_step") == list(range(100, 1601, 100))
    for name in ("val_loss", "train_loss_epoch"):
        assert get_steps(stored, run.id, name) == [400, 800, 1200, 1600]
    assert (get_steps(stored, run.id, "lr-Adam")[-1], get_steps(stored, run.id, "test_loss")) == (1200, [1600])
    assert (run.status, run.steps) == ("finished", 16)


def test_custom_step_of_a_validation_applies_to_its_values(stored, tmp_path):
    class ByEpoch(Regression):
        def on_validation_epoch_end(self):
            self.log("step", float(self.current_epoch))

    fit(tmp_path, ObserverLogger(), module=ByEpoch(), callbacks=[ModelCheckpoint(monitor="val_loss")])
    run = stored.only_run()
    assert stored.curve(run.id, "val_loss") == [(0, 4), (1, 1), (2, 3), (3, 4)]
    assert get_steps(stored, run.id, "train_loss_step") == list(range(16))


@pytest.mark.parametrize("run_id", [None, "given"])
def test_direct_logs_between_validate_and_fit_are_kept(stored, tmp_path, run_id):
    logger, module = ObserverLogger("p", id=run_id, quiet=True), Regression()
    options = {"default_root_dir": tmp_path, "max_epochs": 1, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = pl.Trainer(logger=logger, callbacks=[ModelCheckpoint(monitor="val_loss")], **options)
    trainer.validate(module, loader(2), verbose=False)
    run = logger.run
    run.log({"parameter_count": 49})
    trainer.callbacks.append(Halt(2, lambda: run.log({"from_handle": 1})))
    trainer.fit(module, loader(4), loader(2))
    steps = {name: stored.client.series(run.id, name).step.tolist() for name in ("parameter_count", "from_handle")}
    assert steps["parameter_count"] == [0]
    assert len(steps["from_handle"]) == 1
    assert stored.client.series(run.id, "val_loss").step.tolist() == [0, 3]
