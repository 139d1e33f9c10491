"""Workers behave under spawn and forkserver as they do under fork."""

import os
import subprocess
import sys
import textwrap

import pytest

import observer
from tests.support.jobs import run_job

pytestmark = pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])


def list_runs():
    with observer.Client() as client:
        return {run.name: (run.id, run.status, len(client.metrics(run.id))) for run in client.runs()}


def test_environment_run_id_names_one_run(tmp_path, start_method):
    source = """
        import multiprocessing
        def train(name):
            with observer.Run(name=name, quiet=True) as run:
                run.log({name: 1.0})
        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            # The pool and the fork server start before the parent's run.
            with context.Pool(2) as pool, observer.Run(name="parent", quiet=True):
                pool.map(train, ["first", "second"], 1)
                child = context.Process(target=train, args=("child",))
                child.start()
                child.join()
    """
    assert run_job(tmp_path, source, start_method, env=os.environ | {"OBSERVER_RUN_ID": "chosen"}).stderr == ""
    runs = list_runs()
    assert runs.pop("parent") == ("chosen", "finished", 0)
    assert {name: run[1:] for name, run in runs.items()} == dict.fromkeys(("first", "second", "child"), ("finished", 1))


def test_environment_run_id_reaches_ranks_of_a_parent_without_a_run(tmp_path, start_method):
    source = """
        import multiprocessing
        def train(rank):
            observer.Run(rank=rank, world_size=2, quiet=True).close()
        if __name__ == "__main__":
            for rank in range(2):
                multiprocessing.get_context(sys.argv[1]).Process(target=train, args=(rank,)).start()
    """
    assert run_job(tmp_path, source, start_method, env=os.environ | {"OBSERVER_RUN_ID": "chosen"}).stderr == ""
    with observer.Client() as client:
        assert [item.rank for item in client.ranks("chosen")] == [0, 1]


@pytest.mark.parametrize("entry_point", ["script", "package", "preload"])
def test_module_level_run_stays_the_parents_and_workers_warn(tmp_path, start_method, entry_point):
    package = tmp_path / "trainer"
    package.mkdir()
    module_source = """
        import multiprocessing, sys, observer
        run = observer.Run(name="parent", quiet=True)
        def log_value(value):
            run.log({"from_worker": value})
        def main():
            context = multiprocessing.get_context(sys.argv[1])
            if sys.argv[2] == "preload":
                context.set_forkserver_preload(["trainer.train"])
            with context.Pool(1) as pool:
                pool.map(log_value, [1.0, 2.0])
        if __name__ == "__main__":
            main()
    """
    (package / "train.py").write_text(textwrap.dedent(module_source))
    (package / "__main__.py").write_text("from trainer.train import main\nmain()\n")
    target = ["trainer/train.py"] if entry_point == "script" else ["-m", "trainer"]
    command = [sys.executable, *target, start_method, entry_point]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True)
    (warning,) = process.stderr.splitlines()
    assert "belongs to the parent process" in warning
    with observer.Client() as client:
        assert [(run.name, run.status, client.metrics(run.id)) for run in client.runs()] == [("parent", "finished", [])]
