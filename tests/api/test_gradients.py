import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from observer import gradients
from observer.gradients import FAULT, OVERFLOW, GradientReading, LayerReading
from observer.results.distributions import DistributionHistory, Distributions
from observer.results.gradients import Fault, Gradients
from observer_server.analysis.gradients import first_fault


def record(run, step, *layers, verdict=""):
    total_norm = math.hypot(*(layer.gradient_norm for layer in layers))
    reading = GradientReading(total_norm, verdict == OVERFLOW, list(layers))
    run._session.samples.record(gradients.SAMPLE_KIND, reading, step=step, now=1e9, marker=0, name=verdict)


def layer(name, norm, shard=0, shards=1):
    return LayerReading(name, shard, shards, 10, norm, 1.0, 0.1, 0, int(not math.isfinite(norm)), 0)


def test_two_real_ranks_give_pytorchs_own_figures_under_ddp_and_fsdp(sqlite_server, tmp_path):
    command = [sys.executable, "-m", "tests.pytorch.sharded_gradients", str(tmp_path / "rendezvous")]
    options = {"env": {**os.environ, "CUDA_VISIBLE_DEVICES": ""}, "cwd": Path(__file__).parents[2]}
    processes = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, **options) for rank in "01"]
    try:
        printed = [json.loads(process.communicate(timeout=200)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    client = sqlite_server.client
    assert sorted(printed[0]) == ["ddp", "fsdp"]
    for kind, expected in printed[0].items():
        assert client.run(kind).dropped == {}
        found = client.get(f"/runs/{kind}/gradients", Gradients)
        assert found.total_norm == pytest.approx([expected["total_norm"]], rel=1e-5)
        assert [each.name for each in found.layers] == list(expected["layers"])
        for each in found.layers:
            figures = [each.size, *each.gradient_norm, *each.weight_norm, *each.update_ratio, *each.zeros]
            assert figures == pytest.approx(expected["layers"][each.name], rel=1e-4)
        counts = {each.name: each.count for each in client.get(f"/runs/{kind}/distributions", Distributions).items}
        assert counts["gradients/0.weight"] == counts["weights/0.weight"] == 8 * 15
        history = client.get(f"/runs/{kind}/distributions/history", DistributionHistory, name="weights/0.weight")
        assert history.quantiles[0][[0, 4, 8]] == pytest.approx([-(8**-0.5), 0, 8**-0.5], abs=0.08)


def test_a_layer_with_a_shard_missing_is_absent_and_still_named_in_a_fault(sqlite_server):
    with sqlite_server.run(id="r", rank=0, world_size=2) as run:
        record(run, 0, layer("w", 3.0, 0, 2))
        record(run, 1, layer("w", 3.0, 0, 2))
    with sqlite_server.run(id="r", rank=1, world_size=2) as run:
        record(run, 0, layer("w", 4.0, 1, 2))
        record(run, 2, layer("w", math.nan, 1, 2), verdict=FAULT)
    found = sqlite_server.client.get("/runs/r/gradients", Gradients)
    assert found.layers[0].gradient_norm == found.total_norm == [5.0, None, None]
    assert found.fault == Fault(2, ["w"], [])
    assert sqlite_server.client.get("/runs/r/gradients", Gradients, rank=0).total_norm == [3.0, 3.0]


def test_thinning_keeps_spikes_and_the_first_fault_and_an_overflow_is_none(server):
    unusual = {20: (math.inf, OVERFLOW), 77: (50.0, ""), 130: (math.nan, FAULT), 131: (math.nan, FAULT)}
    with server.run(id="r") as run:
        for step in range(200):
            norm, verdict = unusual.get(step, (1.0, ""))
            record(run, step, layer("a", 1.0), layer("b", norm), verdict=verdict)
    found = server.client.get("/runs/r/gradients", Gradients, max_points=8)
    assert len(found.step) == len(found.layers[1].gradient_norm) == 8
    assert {77, 130, 199} <= set(found.step.tolist())
    assert (found.total, found.overflows, found.fault) == (200, 1, Fault(130, ["b"], []))
    assert server.http.get("/runs/r/gradients?from_step=130&to_step=130").json()["total_norm"] == ["NaN"]
    with server.service.reading_run("r") as reader:
        assert first_fault(reader) == found.fault
    with server.run(id="r") as run:
        run.resume(100)
    assert server.client.get("/runs/r/gradients", Gradients).fault is None
