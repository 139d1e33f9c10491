"""The commands on a data directory whose disk, a real tmpfs, is full or read-only."""

import contextlib
import json
import random
import shutil
import subprocess
import tempfile

import pytest

import observer
from observer_server.disk_reserve import RESERVE_FILE
from tests.support.jobs import journals_in, leave_journal
from tests.support.servers import serving, wait_for

STEP_COUNT = 5000


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Holds the data directory, and the temporary directory too."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting is not allowed here")
    monkeypatch.setenv("OBSERVER_DIR", str(disk / "observer"))
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def fill_disk(disk):
    with open(disk / "checkpoint", "ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))
    assert shutil.disk_usage(disk).free == 0


def remount_read_only(disk):
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)


def list_runs(command):
    outcome = command("runs", "--json")
    assert outcome.code == 0, outcome.err
    return {run["id"]: run["steps"] for run in json.loads(outcome.out)}


def post_run(server, run_id):
    """Returns the status of storing incompressible points, which have no local journal."""
    if (created := server.http.post("/runs", json={"id": run_id})).is_error:
        return created.status_code
    points = [{"values": {f"m{index}": random.random() for index in range(10)}} for _ in range(2000)]
    return server.http.post(f"/runs/{run_id}/points", json={"points": points, "status": "finished"}).status_code


@pytest.mark.parametrize("fault", [fill_disk, remount_read_only])
@pytest.mark.parametrize("stored_count", [0, 1, 2])
def test_reads_are_complete_whatever_was_stored_before(command, disk, tmp_path, fault, stored_count):
    for index, run_id in enumerate("ab"):
        leave_journal(disk / "observer", run_id, steps=STEP_COUNT)
        if index < stored_count:
            list_runs(command)
    fault(disk)
    assert list_runs(command) == {"a": STEP_COUNT, "b": STEP_COUNT}
    assert "5,000" in command("show", "b").out
    assert "Backed up 2 runs" in command("backup", tmp_path / "backup").out


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("has_reserve", [False, True])
def test_delete_and_prune_free_a_full_disk(command, disk, is_stored, has_reserve):
    list_runs(command)
    for run_id in "abc":
        leave_journal(disk / "observer", run_id, steps=STEP_COUNT)
    if is_stored:
        list_runs(command)
    if not has_reserve:
        (disk / "observer" / RESERVE_FILE).unlink()
    fill_disk(disk)
    assert command("delete", "a", "--yes").code == 0
    fill_disk(disk)
    assert list_runs(command) == {"b": STEP_COUNT, "c": STEP_COUNT}
    assert "Deleted 2 runs" in command("prune", "--older-than", "0s", "--yes").out
    assert (list_runs(command), journals_in(disk / "observer")) == ({}, [])


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_store_that_filled_its_disk_can_be_pruned(command, disk, is_restarted):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving())
        wait_for((disk / "observer" / RESERVE_FILE).exists)
        statuses = (post_run(server, f"r{index}") for index in range(200))
        assert next(status for status in statuses if status != 200) == 503
        if is_restarted:
            stack.close()
            fill_disk(disk)
            server = stack.enter_context(serving())
        run_ids = list(list_runs(command))
        assert command("delete", *run_ids, "--yes").code == 0
        assert post_run(server, "later") == 200
        assert shutil.disk_usage(disk).free > 2 << 20


def test_a_running_server_that_cannot_ingest_gives_an_error_and_commands_read_a_copy(command, disk, tmp_path):
    leave_journal(tmp_path / "staged", "local", steps=60_000)
    with serving() as server:
        post_run(server, "posted")
        shutil.copytree(tmp_path / "staged" / "journals", disk / "staged")
        fill_disk(disk)
        (disk / "staged").rename(disk / "observer" / "journals")
        assert server.http.get("/runs/local").status_code == 507
        assert server.http.get("/runs/posted").status_code == 200
        assert server.http.get(f"{server.url}/metrics").status_code == 200
        assert list_runs(command) == {"local": 60_000, "posted": 2000}
        assert command("delete", "local", "--yes").code == 0
        assert [run.id for run in server.client.runs()] == ["posted"]


def test_a_deletion_on_a_read_only_disk_fails_and_is_not_applied_to_the_copy(disk):
    leave_journal(disk / "observer", "r")
    remount_read_only(disk)
    with observer.Client() as client:
        assert len(client.runs()) == 1
        with pytest.raises(observer.ObserverError, match="Read-only file system"):
            client.delete("r")
        assert len(client.runs()) == 1
