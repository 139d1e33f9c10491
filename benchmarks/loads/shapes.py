"""Awkward inputs at two sizes, ten times apart. A ratio above 10 would mean that something outgrows its work."""

import random
import time

import numpy as np
import torch

from benchmarks.loads.rig import median_ms, metered_server, seconds_of
from tests.support.scripted import ScriptedJournal

NAMES = ["loss", *(f"m{index}" for index in range(9))]


def logging(calls):
    def scenario(server, run_id, size):
        with server.run(id=run_id) as run:
            calls(run, size)
            assert run.flush(600)

    return scenario


def with_values(value):
    return logging(lambda run, size: [run.log(dict.fromkeys(NAMES, value)) for _ in range(size)])


@logging
def nested_dicts(run, size):
    for _ in range(size):
        run.log({"loss": 0.5, "train": dict.fromkeys(NAMES, 0.5)})


@logging
def changing_key_sets(run, size):
    names = [f"task{index}" for index in range(1000)]
    for _ in range(size):
        run.log(dict.fromkeys(["loss", *random.sample(names, 9)], 0.5))


@logging
def one_key_a_call(run, size):
    for step in range(size):
        for name in NAMES:
            run.log({name: 0.5}, step=step)


@logging
def late_steps(run, size):
    for step in random.sample(range(size), size):
        run.log(dict.fromkeys(NAMES, random.random()), step=step)


@logging
def a_resume_every_100_steps(run, size):
    for count in range(size):
        with run.step() as step:
            run.log(dict.fromkeys(NAMES, random.random()))
        if count % 100 == 99:
            run.resume(step.number - 10)


def many_journals(journals):
    def scenario(server, run_id, size):
        for journal in journals(run_id, size // 100):
            query = {"run": run_id, "journal": journal.id, "segment": 0, "offset": 0}
            server.http.post("/ingest", params=query, content=b"".join(journal.pending)).raise_for_status()

    return scenario


def hundred_steps(journal, first):
    for step in range(first, first + 100):
        journal.log(step, time.time(), dict.fromkeys(NAMES, random.random()))
    return journal.end(time.time())


@many_journals
def a_rank_for_100_steps(run_id, count):
    return (
        hundred_steps(ScriptedJournal(run_id, time.time(), rank=rank, world_size=count), 0) for rank in range(count)
    )


def restarted(run_id, first):
    """With the system reading that a process takes while it loads its checkpoint."""
    journal = ScriptedJournal(run_id, time.time()).log(0, time.time(), {"cpu_percent": 1}, "system")
    return hundred_steps(
        journal.resume(first, time.time()).log(first + 99, time.time(), {"cpu_percent": 1}, "system"), first
    )


@many_journals
def a_restart_every_100_steps(run_id, count):
    return (restarted(run_id, 90 * index) for index in range(count))


@many_journals
def restarts_from_one_checkpoint(run_id, count):
    return (restarted(run_id, 90 if index else 0) for index in range(count))


def plain_json(server, run_id, size):
    server.http.post("/runs", json={"id": run_id})
    for _ in range(size // 100):
        server.http.post(f"/runs/{run_id}/points", json={"points": [{"values": dict.fromkeys(NAMES, 0.5)}] * 100})


SCENARIOS = {
    "Python floats": with_values(0.5),
    "NumPy scalars": with_values(np.float32(0.5)),
    "CPU tensors": with_values(torch.tensor(0.5)),
    "nested dicts": nested_dicts,
    "changing key sets": changing_key_sets,
    "one key a call": one_key_a_call,
    "late steps": late_steps,
    "a resume every 100 steps": a_resume_every_100_steps,
    "a restart every 100 steps": a_restart_every_100_steps,
    "the same, from one checkpoint": restarts_from_one_checkpoint,
    "a rank for every 100 steps": a_rank_for_100_steps,
    "plain JSON, 100 steps a request": plain_json,
}
SIZES = (5_000, 50_000)


def measure(directory, options):
    print(f"Shapes: steps of 10 values, {SIZES[1]:,} of them, and the ratio to {SIZES[0]:,}")
    print(f"  {'':<34}{'to queryable':>22}{'chart':>20}{'summaries':>20}")
    with metered_server(directory, options.database_url, *options.serve) as server:
        for index, (name, scenario) in enumerate(SCENARIOS.items()):
            small, large = (figures(server, scenario, f"run-{index}-{size}", size) for size in SIZES)
            cells = (f"{large[n]:>10.1f} ms ×{large[n] / small[n]:<5.1f}" for n in range(3))
            print(f"  {name:<36}{''.join(cells)}", flush=True)


def figures(server, scenario, run_id, size):
    write_ms = seconds_of(lambda: scenario(server, run_id, size)) * 1e3
    chart_ms = median_ms(lambda: server.client.series(run_id, "loss", max_points=1000))
    return write_ms, chart_ms, median_ms(lambda: server.client.metrics(run_id))
