"""Reads back what an integration recorded, and runs training scripts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Reader:
    def __init__(self, client):
        self.client = client

    def only_run(self):
        (run,) = self.client.runs()
        assert run.dropped == {}
        return run

    def curve(self, run_id, name, **filters):
        series = self.client.series(run_id, name, **filters)
        return list(zip(series.step.tolist(), series.value.tolist(), strict=True))

    def curves(self, run_id):
        return {metric.name: self.curve(run_id, metric.name) for metric in self.client.metrics(run_id, rank=0)}

    def get_snapshot(self, run_id):
        """All that another training must leave unchanged."""
        run = self.client.run(run_id)
        return run.status, run.steps, run.best, run.config, self.curves(run_id)

    def timer_counts(self, run_id):
        return {timer.name: timer.count for timer in self.client.timers(run_id)}


def script(*arguments, **env):
    """Runs Python to its end."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **env}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])
