import copy
import importlib
import pickle
import sys

import numpy as np
import pytest

import observer
from observer import identity
from observer.commands import Prune
from observer.integrations.boosting import check_examples
from observer.integrations.libraries import require
from observer.integrations.loop import batch_size
from observer.integrations.options import RunOptions
from observer.integrations.training import Ranks, Training
from tests.integrations.reading import script
from tests.support.servers import wait_for


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("lightning", ["lightning.pytorch", "pytorch_lightning"]),
        ("huggingface", ["transformers"]),
        *((name, [name]) for name in ("keras", "xgboost", "lightgbm", "optuna", "jax")),
    ],
)
def test_a_missing_library_names_what_to_install(monkeypatch, name, modules):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"observer.integrations.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"needs {modules[0].split('.')[0]}.*'training-observer\[{name}\]'"):
        importlib.import_module(f"observer.integrations.{name}")


def test_a_broken_library_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken_library.py").write_text("import its_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="its_dependency"):
        require("extra", "broken_library")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nmae": "x"}, "unknown option 'nmae'"),
        ({"id": "a/b"}, "run id"),
        ({"config": 3}, "config must be"),
        ({"name": 3}, "name must be"),
        ({"sampling": 10}, "sampling must be"),
        ({"objective": 1}, "objective must be"),
        ({"group": "x" * 513}, "the limit is 512"),
        ({"marker": 0.5}, "marker must be"),
        ({"token": 1}, "token must be"),
        ({"reporters": [object()]}, "a reporter must be"),
    ],
)
def test_wrong_options_raise_before_training(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Training("p", options)


def test_option_check_does_not_consume_reporter_iterator():
    reporter = observer.MemoryReporter()
    reporters = iter([reporter])
    Training("p", {"reporters": reporters})
    assert list(reporters) == [reporter]


def test_an_option_of_none_is_its_default():
    training = Training("p", dict.fromkeys(RunOptions.__annotations__))
    assert training.begin().run.marker == 0
    training.end()


def test_options_cannot_be_given_with_an_open_run(recorded):
    with pytest.raises(TypeError, match="name cannot be given"):
        Training(recorded()[0], {"name": "x"})


def test_slices_are_checked_before_training():
    with pytest.raises(TypeError, match="features, labels"):
        check_examples(np.zeros((3, 2)))
    with pytest.raises(ValueError, match="3 rows of features and 2 labels"):
        check_examples((np.zeros((3, 2)), [0, 1]))


def test_copies_have_not_begun_and_are_runs_of_their_own():
    training = Training("p", {"quiet": True})
    training.begin()
    copies = [copy.deepcopy(training), pickle.loads(pickle.dumps(training))]
    assert [each.loop for each in copies] == [None, None]
    assert len({each.id for each in (training, *copies)}) == 3
    training.end()


def test_the_id_is_the_given_one_else_the_checkpoints_else_rank_zeros():
    def id_of(options, saved=None, ranks=None):
        training = Training("p", {"quiet": True, **options})
        training.begin(5 if saved else 0, saved, ranks=ranks or Ranks(0, 1, None))
        training.end()
        return training.run.id

    saved = {"id": "saved", "step": 5}
    assert id_of({"id": "given"}, saved) == "given"
    assert id_of({}, saved) == "saved"
    assert id_of({}, ranks=Ranks(1, 2, lambda _: "first")) == "first"


def test_without_patience_ranks_need_not_talk():
    asked = []
    for objective, count in (("loss", 1), (observer.Objective(patience=1), 3)):
        training = Training("p", {"quiet": True, "objective": objective})
        training.begin(ranks=Ranks(0, 2, lambda value: asked.append(value) or value))
        assert not training.should_stop()
        training.end()
        assert len(asked) == count


def test_a_config_that_cannot_be_recorded_costs_only_itself(absorbed):
    training = Training("p", {"quiet": True, "config": {"lr": 1}})
    training.begin()
    training.add_config(lambda: {"labels": "x" * 2**21, "lr": 2, "depth": 3})
    training.end()
    assert dict(training.run.config) == {"lr": 1, "depth": 3}
    assert "over the limit" in str(absorbed.pop())


@pytest.mark.parametrize(
    ("batch", "size"),
    [(np.zeros((3, 2)), 3), ({"id": "a", "x": [np.float32(1), np.zeros(5)]}, 5), (["text"], None), (None, None)],
)
def test_batch_size_is_that_of_the_first_array(batch, size):
    assert batch_size(batch) == size


def test_a_pruned_run_stops_its_trainer():
    training = Training("p", {"quiet": True})
    training.begin()
    assert not training.should_stop()
    training.run._session.control.receive(Prune(number=1, step=None))
    assert training.should_stop()
    training.end()


def test_a_checkpoint_of_another_project_leaves_its_run_alone():
    first = Training("pretrain", {"quiet": True})
    first.begin()
    saved = first.checkpoint()
    first.end()
    for project, same_run in (("pretrain", True), ("default", True), ("finetune", False)):
        training = Training(project, {"quiet": True})
        training.begin(5, saved)
        training.end()
        assert (training.run.id == first.run.id, training.run.state_dict()["step"]) == (same_run, 5)


def test_the_id_is_known_beforehand_and_a_forked_worker_has_its_own(monkeypatch):
    training = Training("p", {})
    parents = training.id
    with monkeypatch.context() as forked:
        forked.setattr("os.getpid", lambda: 1)
        assert training.id == training.id != parents
    monkeypatch.setenv("OBSERVER_RUN_ID", "job-7")
    monkeypatch.setattr(identity, "_process", identity._Process())
    assert training.id == "job-7"
    training.begin()
    training.end()
    assert training.run.id == "job-7" != Training("p", {}).id


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError("bad"), type("TrialPruned", (Exception,), {})()])
def test_an_evaluation_afterwards_keeps_the_trainings_status(stored, error):
    training = Training("p", {"quiet": True})
    training.begin()
    training.end(error)
    training.for_evaluation()
    training.log({"test_loss": 1}, 0)
    training.end()
    run = stored.only_run()
    expected = {KeyboardInterrupt: ("interrupted", None), ValueError: ("failed", "ValueError: bad")}
    assert (run.status, run.error) == expected.get(type(error), ("pruned", None))


def test_a_process_that_ends_in_the_middle_of_a_training_has_not_finished_it(stored):
    lines = [
        "import sys",
        "from observer.integrations.training import Training",
        "def train(training):",
        "    training.begin()",
        "    training.end_with_call(sys._getframe())",
        "    sys.exit(0)",
        "train(Training('p', {}))",
    ]
    script("-c", "\n".join(lines))
    assert stored.only_run().status == "interrupted"


def test_at_a_prompt_the_run_ends_with_the_error_that_was_shown(stored, monkeypatch):
    monkeypatch.setattr("observer.pulse.TICK_S", 0.01)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    monkeypatch.setattr(sys, "last_value", ValueError("an earlier cell's"), raising=False)
    training = Training("p", {"quiet": True})
    training.begin()
    sys.last_value = KeyboardInterrupt()
    wait_for(lambda: [run.status for run in stored.client.runs()] == ["interrupted"])
    training.end()
