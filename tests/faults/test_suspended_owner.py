"""The process that owns the data directory is suspended, as by Ctrl-Z."""

import contextlib
import subprocess
import sys

import psutil
import pytest

import observer
from observer_server.errors import StartupError
from tests.support.jobs import job, leave_journal
from tests.support.servers import serving, wait_for

STEP_COUNT = 20_000


@contextlib.contextmanager
def suspend(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def test_reads_work_and_writes_name_a_suspended_export(command, data_dir, tmp_path):
    leave_journal(data_dir, "exported", steps=STEP_COUNT)
    source = "import observer.directory as d, observer_server.cli as cli; d.IDLE_S = 600; cli.main()"
    with subprocess.Popen([sys.executable, "-u", "-c", source, "export", "exported"], stdout=subprocess.PIPE) as export:
        # The first row. The rest exceeds the pipe's buffer, so the command is still running.
        assert all(export.stdout.readline() for _ in range(2))
        with suspend(export.pid), observer.Client() as client:
            leave_journal(data_dir, "later")
            assert {run.id: run.steps for run in client.runs()} == {"exported": STEP_COUNT, "later": 100}
            assert "Backed up 2 runs" in command("backup", tmp_path / "backup").out
            assert f"process {export.pid} " in command("delete", "later", "--yes").err
            with pytest.raises(StartupError, match=f"kill -CONT {export.pid}"), serving():
                pass
        assert export.stdout.read().count(b"\n") == STEP_COUNT - 1
    assert export.returncode == 0


def test_an_owner_that_is_suspended_before_it_listens_is_found(data_dir, tmp_path):
    leave_journal(data_dir, "r")
    source = """
        from pathlib import Path
        from observer_server.ownership import owning
        with owning(Path(sys.argv[1])):
            print(flush=True)
            sys.stdin.read()
    """
    with job(tmp_path, source, data_dir) as owner, observer.Client() as client:
        owner.stdout.readline()
        with suspend(owner.pid):
            assert client.run("r").steps == 100
            with pytest.raises(observer.ObserverError, match=f"process {owner.pid} .* is suspended"):
                client.delete("r")
