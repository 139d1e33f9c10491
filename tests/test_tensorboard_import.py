import itertools
import math
import shutil
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from observer_server.connecting import connect
from observer_server.errors import InvalidError, StartupError
from tests.support.event_files import START, curves, run_import, write

needs_trainers = pytest.mark.frameworks


@pytest.fixture
def logdir(tmp_path):
    pytest.importorskip("tensorboard")
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def check_equals_tensorboard(client, logdir):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    for run in client.runs():
        theirs = EventAccumulator(str(logdir / run.name), {"tensors": 0}).Reload()
        expected = {
            tag: [
                (event.step, make_ndarray(event.tensor_proto).item(), event.wall_time) for event in theirs.Tensors(tag)
            ]
            for tag in theirs.PluginTagToContent("scalars")
        }
        assert curves(client, run.id) == {tag: [point[:2] for point in points] for tag, points in expected.items()}
        for tag, points in expected.items():
            assert client.series(run.id, tag).time == pytest.approx([point[2] for point in points], abs=0.001, rel=0)
        assert (run.status, run.dropped) == ("finished", {})


@needs_trainers
@pytest.mark.parametrize("package", ["torch.utils.tensorboard", "tensorboardX"])
def test_values_equal_what_tensorboard_reads(logdir, sqlite_server, package):
    writers = pytest.importorskip(package)
    for suffix, steps, purge_step in (("a", range(30), 0), ("b", range(20, 25), 20)):
        with writers.SummaryWriter(str(logdir / "sgd"), filename_suffix=suffix, purge_step=purge_step) as writer:
            for step in steps:
                writer.add_scalar("loss", 1 / (step + 1) + (suffix == "b"), step)
                if package != "tensorboardX":
                    writer.add_scalar("exact/损失", step / 3, step, new_style=True, double_precision=True)
            writer.add_text("notes", "no scalar", 0)
    run_import(logdir, server=sqlite_server)

    client = sqlite_server.client
    check_equals_tensorboard(client, logdir)
    (run,) = (run for run in client.runs("logs") if run.name == "sgd")
    assert (len(client.runs()), run.steps, run.best.step) == (1, 25, 19)
    assert client.series(run.id, "loss", superseded=True).total == 35


@needs_trainers
def test_lightning_logs_come_with_their_hyperparameters(logdir, sqlite_server):
    pl = pytest.importorskip("lightning.pytorch")
    from tests.integrations.lightning_job import fit

    fit(logdir, pl.loggers.TensorBoardLogger(logdir), enable_checkpointing=False)
    run_import(logdir, "--project", "old", "--group", "first", server=sqlite_server)

    check_equals_tensorboard(sqlite_server.client, logdir)
    (run,) = sqlite_server.client.runs("old", group="first")
    assert (run.name, run.config) == ("lightning_logs/version_0", {"lr": 0.05})
    assert (run.best.metric, run.best.value, run.best.step) == ("val_loss", 1, 7)


def test_a_new_file_restarts_each_tag_on_its_own_scale(logdir, server):
    first = [("loss", step, 1, step) for step in range(0, 50, 10)] + [("accuracy", epoch, 1, 50) for epoch in range(3)]
    write(logdir / "events.out.tfevents.9", *first)
    write(logdir / "events.out.tfevents.10", ("accuracy", 1, 2, 60), ("loss", 30, 2, 61), ("loss", 30, 3, 62))
    run_import(logdir, "--objective", "accuracy", "--maximize", server=server)

    (run,) = server.client.runs()
    expected = {"loss": [(0, 1), (10, 1), (20, 1), (30, 2), (30, 3)], "accuracy": [(0, 1), (1, 2)]}
    assert curves(server.client, run.id) == expected
    assert (run.created, run.last_seen, run.status, run.best.value) == (START, START + 62, "finished", 2)


def test_importing_again_adds_only_what_is_new_with_no_server_running(logdir):
    file = logdir / "a" / "events.out.tfevents.1"
    write(file, ("loss", 0, math.nan, 0), ("loss", 1, math.inf, 1))
    assert "a: 2 points, 2 new" in run_import(logdir).stdout
    assert "a: 2 points, 0 new" in run_import(logdir / "a").stdout
    write(file, ("loss", 2, 0.5, 2))
    assert "a: 3 points, 1 new" in run_import(logdir).stdout

    with connect() as client:
        (run,) = client.runs()
        assert str(curves(client, run.id, superseded=True)) == "{'loss': [(0, nan), (1, inf), (2, 0.5)]}"
        assert (run.status, run.steps) == ("finished", 3)


def test_importing_files_as_they_grow_equals_a_simple_replay(logdir, sqlite_server):
    examples = itertools.count()
    event = st.tuples(st.sampled_from(["loss", "other"]), st.integers(-2, 6))

    @settings(max_examples=12)
    @given(st.lists(event | st.sampled_from(["new file", "import"]), min_size=6, max_size=14))
    def check(actions):
        directory, file, expected, in_file = logdir / str(next(examples)), 0, {}, set()
        for seconds, action in enumerate([("loss", 0), *actions, "import"]):
            if action == "new file":
                file, in_file = file + 1, set()
            elif action == "import":
                run_id = run_import(directory, server=sqlite_server).stdout.split()[0]
                assert curves(sqlite_server.client, run_id) == {tag: sorted(points) for tag, points in expected.items()}
            else:
                tag, step = action
                write(directory / f"events.out.tfevents.{file}", (tag, step, seconds, seconds))
                kept = [point for point in expected.get(tag, []) if tag in in_file or point[0] < step]
                expected[tag] = [*kept, (step, seconds)]
                in_file.add(tag)

    check()


def test_an_interrupted_import_is_completed_by_the_next(logdir, sqlite_server, monkeypatch):
    from observer_server.importing import upload

    write(logdir / "events.out.tfevents.1", *[("loss", step, 1, step) for step in range(40)])
    write(logdir / "events.out.tfevents.2", *[("loss", step, 2, 50 + step) for step in range(20, 30)])
    monkeypatch.setattr(upload, "PIECE_BYTES", 500)
    send, calls = upload._Journal._send, itertools.count(1)
    with monkeypatch.context() as patch:
        patch.setattr(upload._Journal, "_send", lambda *arguments: [send(*arguments), 1 / (next(calls) % 2)])
        with pytest.raises(ZeroDivisionError):
            run_import(logdir, server=sqlite_server)
    run_import(logdir, server=sqlite_server)

    (run,) = sqlite_server.client.runs()
    assert curves(sqlite_server.client, run.id) == {"loss": [(step, 1 + (step >= 20)) for step in range(30)]}
    assert run.status == "finished"


def test_a_deleted_run_can_be_imported_again_and_a_new_one_in_its_place_is_another(logdir, sqlite_server):
    client = sqlite_server.client
    write(logdir / "a" / "events.out.tfevents.1", ("loss", 0, 1, 0))
    run_id = run_import(logdir, server=sqlite_server).stdout.split()[0]
    client.delete(run_id)
    for new in (1, 0):
        assert run_import(logdir, server=sqlite_server).stdout == f"{run_id}-2  a: 1 point, {new} new\n"
    assert curves(client, f"{run_id}-2") == {"loss": [(0, 1)]}

    shutil.rmtree(logdir / "a")
    write(logdir / "a" / "events.out.tfevents.1", ("loss", 0, 2, 5))
    run_import(logdir, server=sqlite_server)
    assert sorted(run.best.value for run in client.runs()) == [1, 2]


def test_damage_and_bad_values_cost_only_themselves(logdir, sqlite_server):
    cut = logdir / "cut" / "events.out.tfevents.1"
    write(cut, *[("loss", step, 1, step) for step in range(3)])
    cut.write_bytes(cut.read_bytes()[:-5])
    write(logdir / "odd" / "events.out.tfevents.1", ("loss", 0, 1, 0), ("x" * 600, 0, 1, 1), ("loss", 1, 1, math.nan))
    (logdir / "odd" / "events.out.tfevents.2").write_text("not an event file at all")
    (logdir / "odd" / "events.out.tfevents.3").touch()
    (logdir / "odd" / "events.out.tfevents.4").symlink_to("gone")
    (logdir / "odd" / "loop").symlink_to(logdir)
    messages = run_import(logdir, server=sqlite_server, code=3).stderr

    client = sqlite_server.client
    assert {run.name: curves(client, run.id) for run in client.runs()} == {
        "cut": {"loss": [(0, 1), (1, 1)]},
        "odd": {"loss": [(0, 1)]},
    }
    for cause in (f"{cut} is cut short", "tfevents.2 is cut short", "4 cannot be read", "600 bytes", "no valid time"):
        assert messages.count(cause) == 1


def test_a_flipped_bit_gives_no_wrong_value_and_costs_one_record_unless_it_hits_a_length(logdir):
    from observer_server.importing.event_files import read_directory

    file = logdir / "events.out.tfevents.1"
    write(file, ("loss", 1, 1.5, 1))
    size = file.stat().st_size
    write(file, ("loss", 2, 2.5, 2), ("loss", 3, 3.5, 3))
    intact = file.read_bytes()
    for place in range(size):
        damaged, messages = bytearray(intact), []
        damaged[size + place] ^= 1 << place % 8
        file.write_bytes(damaged)
        track = read_directory([file], messages.append, lambda _: None).scalars["loss"]
        assert list(zip(track.steps, track.values, strict=True)) == [(1, 1.5)] + [(3, 3.5)] * (place >= 12)
        assert [f"at byte {size}" in message for message in messages] == [True]


def test_images_are_counted_and_hidden_files_are_passed_over(logdir, sqlite_server):
    from tensorboard.compat.proto.event_pb2 import Event

    image = Event(wall_time=START, summary={"value": [{"tag": "x", "image": {"encoded_image_string": b"pixel" * 999}}]})
    write(logdir / "events.out.tfevents.1", ("loss", 0, 1, 0), image, ("loss", 1, 2, 1))
    write(logdir / ".events.out.tfevents.1.Xa81bC", ("loss", 0, 9, 5))
    output = run_import(logdir, server=sqlite_server).stdout
    assert output.endswith("2 points, 2 new; skipped 1 image\n")
    assert curves(sqlite_server.client, output.split()[0]) == {"loss": [(0, 1), (1, 2)]}


def test_a_mistyped_objective_is_refused_before_any_run_has_it(logdir, sqlite_server):
    write(logdir / "a" / "events.out.tfevents.1", ("loss", 0, 1, 0))
    write(logdir / "b" / "events.out.tfevents.1", ("accuracy", 0, 1, 0))
    with pytest.raises(InvalidError, match="'acuracy' is no tag"):
        run_import(logdir, "--objective", "acuracy", server=sqlite_server)
    assert sqlite_server.client.runs() == []
    run_import(logdir, "--objective", "accuracy", server=sqlite_server)


def test_nothing_to_import_is_an_error(logdir, sqlite_server):
    with pytest.raises(StartupError, match="no event files"):
        run_import(logdir, server=sqlite_server)
    (logdir / "events.out.tfevents.1").touch()
    with pytest.raises(StartupError, match="hold no scalars"):
        run_import(logdir, server=sqlite_server)


def test_without_tensorboard_it_names_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    monkeypatch.delitem(sys.modules, "observer_server.importing.event_files", raising=False)
    with pytest.raises(StartupError, match=r"training-observer\[tensorboard\]"):
        run_import(tmp_path)
