import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import observer
from observer import Sampling, system
from observer.results.ranks import RankInfo, SystemSeries
from observer.results.wire import Items
from observer_server.analysis.stragglers import Timing, find_stragglers
from tests.support.servers import serving, wait_for

ROOT = Path(__file__).parents[1]
TINY_GPT = ["--layers", "1", "--width", "16", "--context", "8", "--batch", "2", "--eval-batches", "1"]


def torchrun(data_dir, *arguments):
    pytest.importorskip("torch")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OBSERVER_", "SLURM_"))}
    env |= {"OBSERVER_DIR": str(data_dir), "CUDA_VISIBLE_DEVICES": ""}
    env |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    done = subprocess.run([*launcher, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    return done.stderr


def ranks_of(server, run_id, **query):
    return server.client.get(f"/runs/{run_id}/ranks", Items[RankInfo], **query).items


def lockstep(steps, delays, ranks=4, noise=0.1, seed=0):
    """Timings of ranks that meet in each 100 ms step. `delays` gives slow ranks their cause and seconds."""
    rng, waits, inputs = random.Random(seed), [], []
    for step in range(steps):
        parts = [{"input": 0.002, "compute": 0.1, "between_steps": 0.0} for _ in range(ranks)]
        for rank, (cause, seconds) in delays.items():
            parts[rank][cause] += seconds
        parts = [{name: s * rng.lognormvariate(0, noise) for name, s in part.items()} for part in parts]
        meeting_s = max(sum(part.values()) for part in parts) + 0.005
        for rank, part in enumerate(parts):
            wait_s = meeting_s - sum(part.values())
            waits.append(Timing(rank, step, part["compute"] + wait_s, wait_s))
            inputs.append(Timing(rank, step, part["compute"] + wait_s, part["input"]))
    return waits, inputs


@pytest.mark.parametrize("cause", ["input", "compute", "between_steps"])
@pytest.mark.parametrize(("ranks", "steps", "delay_s"), [(2, 2, 0.2), (2, 200, 0.025), (3, 20, 0.08), (64, 40, 0.08)])
def test_the_slow_rank_is_named_with_its_cause_and_delay(ranks, steps, delay_s, cause):
    found = find_stragglers(*lockstep(steps, {1: (cause, delay_s)}, ranks))
    assert found == {1: (pytest.approx(delay_s, rel=0.3), cause)}


def test_every_rank_of_a_slow_node_is_named():
    slow = dict.fromkeys(range(8, 16), ("compute", 0.06))
    assert set(find_stragglers(*lockstep(50, slow, 32))) == set(slow)


@pytest.mark.parametrize(("steps", "noise"), [(1, 0.1), (3, 0.1), (10, 0.3), (100, 1.0)])
def test_noise_names_nobody(steps, noise):
    assert not any(find_stragglers(*lockstep(steps, {}, 2, noise, seed)) for seed in range(100))


def test_a_few_long_stalls_make_no_straggler():
    usual, stalled = lockstep(40, {}), lockstep(8, {2: ("compute", 5.0)})
    assert not find_stragglers(*(first + second for first, second in zip(usual, stalled, strict=True)))


def test_a_slow_loader_is_found_from_net_samples_alone():
    _, inputs = lockstep(30, {3: ("input", 0.05)})
    unmeasured = [Timing(rank, 99, 0.1, math.nan) for rank in range(4)]
    assert find_stragglers([], inputs + unmeasured) == {3: (pytest.approx(0.05, rel=0.1), "input")}


def test_each_rank_has_its_own_status_and_no_figure_that_was_not_measured(server):
    runs = [server.run(id="job", rank=rank, world_size=3, sampling=Sampling(1)) for rank in range(3)]
    for run in runs:
        for _ in run.steps(range(5 + run.rank)):
            pass
    runs[0].close()
    runs[1].close(status="interrupted")
    runs[2].flush()
    items = server.http.get("/runs/job/ranks").json()["items"]
    seen = [(item["rank"], item["status"], item["steps"], item["straggler"]) for item in items]
    assert seen == [(0, "finished", 5, False), (1, "interrupted", 6, False), (2, "running", 7, False)]
    for item in items:
        assert item["host"] == observer.home.host_name()
        assert min(item["step_seconds"], item["input_seconds"]) > 0
        assert (item["wait_seconds"], item["compute_seconds"]) == (None, None)
    assert [(info.rank, info.step_seconds) for info in ranks_of(server, "job", rank=1, from_step=50)] == [(1, None)]
    runs[2].close()


def test_system_readings_reach_the_api_apart_from_metrics(server, monkeypatch):
    monkeypatch.setattr(system, "FIRST_READING_S", 0)
    monkeypatch.setattr(system, "INTERVAL_S", 0.02)

    def readings(**query):
        return server.client.get(f"/runs/{run.id}/system", Items[SystemSeries], **query).items

    with server.run(rank=1, world_size=2, id="job") as run:
        run.resume(40)
        with run.step():
            wait_for(lambda: run.flush() and any(one.total >= 8 for one in readings(from_step=40)))
    names = {"cpu_percent", "host_cpu_percent", "host_memory_percent", "memory_bytes"}
    assert {one.name for one in readings() if not one.name.startswith(("gpu/", "job_"))} == names
    [memory] = readings(name="memory_bytes", max_points=4)
    assert (memory.rank, memory.step[-1]) == (1, 40)
    assert len(memory.value) <= 4 < memory.total
    assert memory.value.min() > 10e6
    assert readings(rank=0) == server.client.metrics(run.id) == []


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    """One real launch of two processes on gloo: each of its runs by name, with that run's ranks."""
    data_dir = tmp_path_factory.mktemp("ddp")
    torchrun(data_dir, ROOT / "tests/scripts/ddp_ranks.py")
    with serving(dir=data_dir, database_url=None) as server:
        wait_for(lambda: len(server.client.runs(status="finished")) >= 4 and not server.client.runs(status="running"))
        return [(run.name, ranks_of(server, run.id)) for run in server.client.runs()]


def test_a_launch_gives_one_run_for_each_that_its_ranks_open(ddp):
    seen = sorted((name, [info.rank for info in ranks]) for name, ranks in ddp)
    assert seen == [("alone", [0]), ("compute", [0, 1]), ("even", [0, 1]), ("input", [0, 1])]
    assert {info.status for _, ranks in ddp for info in ranks} == {"finished"}


def test_with_no_rank_slowed_none_is_named(ddp):
    assert [(info.straggler, info.wait_seconds > 0) for info in dict(ddp)["even"]] == [(False, True)] * 2


def test_the_rank_that_computes_slowly_is_named(ddp):
    fast, slow = dict(ddp)["compute"]
    assert (fast.straggler, slow.straggler, slow.cause) == (False, True, "compute")
    assert slow.compute_seconds > fast.compute_seconds + 0.02
    assert fast.wait_seconds > slow.wait_seconds + 0.02


def test_the_rank_with_a_slow_loader_is_named(ddp):
    slow, fast = dict(ddp)["input"]
    assert (fast.straggler, slow.straggler, slow.cause) == (False, True, "input")
    assert slow.input_seconds >= 0.04 > fast.input_seconds


def test_nanogpt_resumes_one_run_under_torchrun_and_its_ranks_stop_together(data_dir, tmp_path, sqlite_server):
    example = [ROOT / "examples/nanogpt.py", *TINY_GPT, "--eval-every", 5, "--checkpoint", tmp_path / "gpt.pt"]
    torchrun(data_dir, *example, "--steps", 20, "--dtype", "bfloat16")
    client = sqlite_server.client
    [first] = wait_for(lambda: client.runs(status="finished"))
    losses = client.series(first.id, "val_loss").value
    assert (first.steps, first.world_size, first.best.value) == (20, 2, losses.min())
    assert losses[-1] < losses[0]

    # A rate that wrecks the model, so patience runs out long before the last step.
    printed = torchrun(data_dir, *example, "--steps", 1000, "--lr", 1000, "--patience", 2)
    assert "has not been resumed" not in printed
    [run] = client.runs()
    stopped_at = first.best.step + 11
    assert (run.id, run.status, run.best, run.dropped) == (first.id, "finished", first.best, {})
    assert [(info.steps, info.wait_seconds > 0) for info in ranks_of(sqlite_server, run.id)] == [(stopped_at, True)] * 2
    for rank in (0, 1):
        assert client.series(run.id, "loss", rank=rank).step.tolist() == list(range(stopped_at))
