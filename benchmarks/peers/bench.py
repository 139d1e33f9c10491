"""Sets a tracker up, and runs its tasks beside whatever server they need."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.peers import inputs

ROOT = Path(__file__).parents[2]
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
# Long enough for a server's deferred work, such as sealing and shrinking the file, which counts as its cost.
AFTERMATH_S = 7


def python_for(kind, work):
    if not kind.requirements:
        return sys.executable
    environment = work / "environments" / kind.requirements[0]
    python = environment / "bin/python"
    if not (environment / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *kind.requirements], check=True)
        (environment / "ready").touch()
    return python


def version_of(kind, work):
    script = f"import importlib.metadata as m; print(m.version({(*kind.requirements, 'training-observer')[0]!r}))"
    return subprocess.check_output([python_for(kind, work), "-c", script], text=True).strip()


class Bench:
    def __init__(self, kind, work):
        self._kind, self._work, self._python = kind, work, python_for(kind, work)

    def warm_up(self):
        self._in_new_store("start_up")

    def write_once(self):
        """One round's figures, as `(name, value)`."""
        start_ups = [self._in_new_store("start_up") for _ in range(2)]
        ingest = self._in_new_store("ingest", self._work / "curves.f32")
        return [figure for figures in (*start_ups, ingest) for figure in figures.items()]

    def reading(self):
        figures = {}
        for loader, tasks in (("load_long", ("chart", "whole")), ("load_sweep", ("top_ten",))):
            for task in tasks if hasattr(self._kind, loader) else ():
                figures |= self._run(task, self.loaded_store(loader))
        return figures

    def loaded_store(self, loader):
        """Filling a peer's store takes minutes and is not timed, so it is kept for the next time."""
        directory = self._work / "stores" / f"{self._kind.__name__}-{loader}"
        ready = directory.with_suffix(".ready")
        if not ready.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            self._run(loader, directory)
            ready.touch()
        return directory

    def _in_new_store(self, task, *arguments):
        with tempfile.TemporaryDirectory(dir=self._work) as directory:
            figures = self._run(task, Path(directory), *arguments)
            if task == "ingest":
                files = (path for path in Path(directory).rglob("*") if path.is_file() and not path.is_symlink())
                stored = sum(path.stat().st_size for path in files if path.suffix != ".log")
                figures["bytes_per_point"] = stored / self._kind.steps / len(inputs.NAMES)
        return figures

    def _run(self, task, directory, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # What an earlier task left for the disk must not be charged to this one.
        os.sync()
        tracker = self._kind(str(directory), port)
        # Every tracker gets to cache its bytecode.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OBSERVER_", "PYTHON"))}
        env = {**inherited, **NO_TELEMETRY, **tracker.environment(), "HOME": str(self._work), "PYTHONPATH": str(ROOT)}
        result = self._work / f"result-{os.getpid()}.json"
        where = [self._kind.__module__, self._kind.__name__, task, directory, port, result, *arguments]
        with open(self._work / "output.log", "a") as log:
            launch = {"env": env, "cwd": self._work, "stdout": log, "stderr": log}
            with self._serving(tracker.server_arguments(task), port, launch) as server_cpu_s:
                before = server_cpu_s()
                subprocess.run([self._python, "-m", "benchmarks.peers.task", *map(str, where)], check=True, **launch)
                figures = json.loads(result.read_text())
                if before and task in ("ingest", "load_long", "load_sweep"):
                    time.sleep(AFTERMATH_S)
                if task == "ingest":
                    figures["cpu_s"] += (server_cpu_s() - before) / tracker.steps
        return figures

    @contextlib.contextmanager
    def _serving(self, arguments, port, launch):
        if arguments is None:
            yield lambda: 0.0
            return
        with subprocess.Popen([self._python, *arguments], start_new_session=True, **launch) as server:
            process = psutil.Process(server.pid)

            def cpu_s():
                return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))

            try:
                _await_start(server, port, cpu_s)
                yield cpu_s
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGTERM)


def _await_start(server, port, cpu_s):
    """Until it listens and has gone quiet, so that starting is not charged to the task."""
    while True:
        before = cpu_s()
        time.sleep(0.5)
        assert server.poll() is None, "the server stopped; see output.log in the work directory"
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0 and cpu_s() - before < 0.05:
                return
