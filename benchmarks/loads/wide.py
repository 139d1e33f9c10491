"""One run with 10,000 series a step."""

import time

import numpy as np

from benchmarks.loads.rig import median_ms, metered_server, seconds_of, show

SERIES, STEPS = 10_000, 5_000


def measure(directory, options):
    names = [f"layer.{index // 10}/statistic.{index % 10}" for index in range(SERIES)]
    random = np.random.default_rng(0)
    with metered_server(directory, options.database_url, *options.serve) as server, server.run() as run:
        started, calls = time.perf_counter(), []
        for _ in range(STEPS):
            values = dict(zip(names, random.random(SERIES, np.float32).tolist(), strict=True))
            calls.append(seconds_of(lambda values=values: run.log(values)))
        assert run.flush(600)
        elapsed_s = time.perf_counter() - started
        print(f"Wide: {SERIES:,} series for {STEPS:,} steps")
        stored = sum(metric.count for metric in server.client.metrics(run.id))
        show("points stored, of those logged", f"{stored:,} of {SERIES * STEPS:,}")
        show("log, median", f"{np.median(calls) * 1e3:.2f} ms")
        show("first log to queryable", f"{STEPS / elapsed_s:.0f} steps/s")
        show("chart", f"{median_ms(lambda: server.client.series(run.id, names[5000], max_points=1000)):.0f} ms")
        show("all summaries", f"{median_ms(lambda: server.client.metrics(run.id), 5):.0f} ms")
        show("server memory, peak", server.meter.memory())
