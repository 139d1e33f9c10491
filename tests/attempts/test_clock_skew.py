"""The order of a run's attempts, and their liveness, on hosts whose clocks disagree."""

import contextlib
import itertools
import shutil
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import observer
from observer import attempts
from observer.journal.clocks import ClockEstimator, JournalClock
from observer.journal.records import ClockReference, Header, Resume
from tests.support.jobs import job, journals_in
from tests.support.scripted import ScriptedJournal
from tests.support.servers import wait_for

SKEWS_S = [-120, 120]


@contextlib.contextmanager
def skew_host(skew_s, *, is_remote=False, sets_file_times=False, age_s=0):
    """Runs that open inside have this clock, and seem to have opened `age_s` ago.

    With `sets_file_times` the file system has the same clock, as a local disk does.
    """
    create_reference, ahead_s = attempts.create_clock_reference, skew_s - age_s
    time_module = SimpleNamespace(**vars(time) | {"time_ns": lambda: time.time_ns() + ahead_s * 10**9})

    def create_skewed_reference(*arguments):
        return replace(create_reference(*arguments), file_system_offset=0.0 if sets_file_times else -skew_s)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("observer.run.JournalClock", lambda: JournalClock(JournalClock().boot_time + ahead_s))
        patch.setattr("observer.journal.segments.time", time_module)
        if is_remote:
            patch.setattr("observer.run.pid_space", lambda: "another-host")
        if age_s or sets_file_times:
            patch.setattr(attempts, "create_clock_reference", create_skewed_reference)
        yield


def record_attempts(open_run, *, use_state):
    """Three attempts. Each goes back to the checkpoint that the one before saved three steps before its end."""
    state = None
    for index, status in enumerate(["failed", "interrupted", "finished"]):
        run = open_run(index, id="r", name=f"attempt {index}", config={"attempt": index}, quiet=True)
        if state is not None:
            run.load_state_dict(state) if use_state else run.resume(state["step"])
        for count in run.steps(range(8)):
            run.log({"loss": float(index)})
            if count == 4:
                state = run.state_dict()
        run.close(status=status)


def assert_attempts_in_order(client):
    run = client.run("r")
    assert (run.status, run.name, run.config, run.steps) == ("finished", "attempt 2", {"attempt": 2}, 18)
    series = client.series("r", "loss")
    assert (series.step.tolist(), series.value.tolist()) == (list(range(18)), [0] * 5 + [1] * 5 + [2] * 8)
    assert [(metric.last, metric.count) for metric in client.metrics("r")] == [(2, 18)]
    assert client.series("r", "loss", superseded=True).total == 24


@pytest.mark.parametrize("skew_s", SKEWS_S)
@pytest.mark.parametrize("use_state", [False, True])
def test_hosts_that_share_only_the_server(server, tmp_path, skew_s, use_state):
    def open_run(index, **options):
        server.clock.ahead_s += 10
        with skew_host(skew_s * (index == 1), sets_file_times=True):
            return server.run(dir=tmp_path / f"host{index}", **options)

    start_time = time.time()
    record_attempts(open_run, use_state=use_state)
    assert_attempts_in_order(server.client)
    assert abs(server.client.series("r", "loss").time - start_time).max() < 100


def test_server_clock_is_set_back_between_attempts(sqlite_server, tmp_path):
    def open_run(index, **options):
        sqlite_server.clock.ahead_s -= 120
        return sqlite_server.run(dir=tmp_path / f"host{index}", **options)

    record_attempts(open_run, use_state=False)
    assert_attempts_in_order(sqlite_server.client)


@pytest.mark.parametrize("skew_s", SKEWS_S)
@pytest.mark.parametrize("use_state", [False, True])
@pytest.mark.parametrize("sets_file_times", [False, True])
def test_hosts_that_share_a_data_directory(skew_s, use_state, sets_file_times):
    def open_run(index, **options):
        with skew_host(skew_s * (index == 1), is_remote=True, sets_file_times=sets_file_times):
            return observer.Run(**options)

    record_attempts(open_run, use_state=use_state)
    with observer.Client() as client:
        assert_attempts_in_order(client)


@pytest.mark.parametrize("skew_s", SKEWS_S)
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("is_copied", [False, True])
def test_journals_synced_in_any_order(sqlite_server, command, tmp_path, monkeypatch, skew_s, order, is_copied):
    """Nothing can measure the clock of a copied journal, so its checkpoint is the only evidence."""

    def open_run(index, **options):
        with skew_host(skew_s * (index == 1), is_remote=True, age_s=30 - 10 * index):
            return observer.Run(dir=tmp_path / f"host{index}", **options)

    record_attempts(open_run, use_state=is_copied)
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    for index in order:
        directory = tmp_path / f"host{index}"
        directory = shutil.copytree(directory, tmp_path / f"copy{index}") if is_copied else directory
        assert command("sync", "--url", sqlite_server.url, directory).code == 0
    assert_attempts_in_order(sqlite_server.client)


@pytest.mark.parametrize("skew_s", SKEWS_S)
def test_ranks_with_different_clocks_report_the_first_error(sqlite_server, tmp_path, skew_s):
    runs = []
    for rank in range(2):
        with skew_host(skew_s * rank):
            runs.append(sqlite_server.run(id="r", rank=rank, world_size=2, dir=tmp_path / f"host{rank}"))
        runs[-1].flush()
    # The one whose clock is ahead fails first.
    for run, message in zip(runs[:: 1 if skew_s < 0 else -1], ["cause", "consequence"], strict=True):
        with contextlib.suppress(RuntimeError), run:
            raise RuntimeError(message)
        sqlite_server.clock.ahead_s += 10
        # The first request measures the new offset.
        runs[0].flush(), runs[1].flush()
    assert sqlite_server.client.run("r").error == "RuntimeError: cause"


LIVE_JOB = """
    import time
    real_time = time.time
    time.time = lambda: real_time() + {skew_s}
    with observer.Run(id="r", quiet=True) as run:
        run.log({{"loss": 1.0}})
        time.time = lambda: real_time() - 3600
        run.log({{"loss": 2.0}})
        run.flush()
        print("ready", flush=True)
        input()
"""


@pytest.mark.parametrize("has_url", [False, True])
def test_live_writer_with_slow_and_stepped_clock_is_running(sqlite_server, tmp_path, monkeypatch, has_url):
    monkeypatch.setenv("OBSERVER_URL", sqlite_server.url if has_url else "")
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    start_time = time.time()
    with job(tmp_path, LIVE_JOB.format(skew_s=-120)) as process:
        assert process.stdout.readline() == "ready\n"
        assert sqlite_server.client.run("r").status == "running"
        assert abs(sqlite_server.client.series("r", "loss").time - start_time).max() < 100


@pytest.mark.parametrize("sets_file_times", [False, True])
def test_live_writer_on_another_host_is_running(sqlite_server, sets_file_times):
    with skew_host(-120, is_remote=True, sets_file_times=sets_file_times):
        run = observer.Run(id="r", quiet=True)
    with run:

        def is_running():
            run.log({"loss": 1.0})
            return sqlite_server.client.run("r").status == "running" or time.sleep(0.3)

        # Where file times say nothing, the follower has to see the journal grow.
        assert wait_for(is_running) if sets_file_times else is_running()


def test_evaluation_beside_a_live_trainer_hides_nothing_later(sqlite_server):
    with observer.Run(id="r", quiet=True) as trainer:
        trainer.log({"loss": 1.0}, 0)
        state = trainer.state_dict()
        with skew_host(-120, is_remote=True, sets_file_times=True):
            evaluation = observer.Run(state=state, quiet=True)
        with evaluation:
            evaluation.log({"accuracy": 0.5})
        # The evaluation is ordered just after the trainer's records, so time must pass beyond its end.
        evaluation_time = sqlite_server.client.series("r", "accuracy").time[0]
        wait_for(lambda: time.time() > evaluation_time)
        trainer.log({"loss": 0.5}, 1)
    assert sqlite_server.client.series("r", "loss").step.tolist() == [0, 1]


def delete_run_earlier(server):
    """30 s ago, since an offset is only as exact as a round trip."""
    server.clock.ahead_s = -30
    server.client.delete("r")
    server.clock.ahead_s = 0


@pytest.mark.parametrize("has_url", [False, True])
def test_id_of_deleted_run_is_reused_on_slow_clock(sqlite_server, has_url):
    open_run = sqlite_server.run if has_url else observer.Run
    open_run(id="r", quiet=True).close()
    delete_run_earlier(sqlite_server)
    with skew_host(-120, is_remote=not has_url):
        run = open_run(id="r", quiet=True)
    with run:
        run.log({"loss": 1.0})
    assert sqlite_server.client.series("r", "loss").total == 1


def test_deleted_run_does_not_return_from_fast_clock(sqlite_server, command, tmp_path, monkeypatch):
    with skew_host(120, is_remote=True, age_s=30):
        run = observer.Run(id="r", quiet=True, dir=tmp_path / "host")
    run.close()
    sqlite_server.run(id="r").close()
    sqlite_server.client.delete("r")
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    assert "deleted" in command("sync", "--url", sqlite_server.url, tmp_path / "host").out
    assert list(sqlite_server.client.runs()) == []


def test_prune_keeps_unsent_journal_from_slow_clock(sqlite_server, command, data_dir, monkeypatch):
    sqlite_server.run(id="r").close()
    delete_run_earlier(sqlite_server)
    monkeypatch.setattr("observer.journal.shipper.Shipper._ship", lambda shipper: None)
    with skew_host(-120):
        run = sqlite_server.run(id="r")
    run.close(timeout=0)
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    assert command("prune", "--older-than", "30d", "--url", sqlite_server.url, "--yes").code == 0
    assert len(journals_in(data_dir)) == 1


@pytest.mark.parametrize("writer", ["run", "json"])
def test_resume_follows_unmeasured_journal_from_the_future(sqlite_server, writer):
    """As release 0.1.0 stored one from a host whose clock is ahead."""
    ahead = time.time() + 3600
    journal = ScriptedJournal("r", ahead).add(Resume(1, 0, ahead))
    journal.log(0, ahead + 1, {"loss": 1}).log(1, ahead + 2, {"loss": 1}).end(ahead + 3, "failed")
    journal.deliver(sqlite_server.service, clock=ahead + 3)
    if writer == "run":
        with sqlite_server.run(id="r") as run:
            run.resume(1)
            run.log({"loss": 2.0})
    else:
        body = {"resume": 1, "points": [{"values": {"loss": 2}}], "status": "finished"}
        sqlite_server.http.post("/runs/r/points", json=body).raise_for_status()
    assert sqlite_server.client.series("r", "loss").value.tolist() == [1, 2]
    assert sqlite_server.client.run("r").status == "finished"


@pytest.mark.parametrize(("skew_s", "request_s"), list(itertools.product([0, -120, 120], [0, 30])))
def test_slow_request_is_not_taken_for_skew(tmp_path, skew_s, request_s):
    reference = ClockReference(0.0, -skew_s, tmp_path.parent.stat().st_ino)
    estimator = ClockEstimator(str(tmp_path), Header(run="r", journal="j", project="p", started=0, clock=reference))
    estimator.record_round_trip(estimator.read_time() - request_s, time.time())
    assert estimator.get_offset() == pytest.approx(-skew_s, abs=10)
