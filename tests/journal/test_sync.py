import os
import pty
import shutil
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

import observer
from observer.journal import segments
from observer.journal.liveness import pid_space
from observer_server.cli import build_app
from tests.support.jobs import journals_in, leave_journal, log_steps, open_journal, stored_steps, use_small_segments
from tests.support.relay import Exchange, refusing_url, relaying
from tests.support.servers import TOKEN, serving, wait_for

ALL = list(range(100))


@pytest.fixture
def sync(monkeypatch, brisk):
    monkeypatch.setenv("OBSERVER_TOKEN", TOKEN)
    app = build_app()

    def call(*arguments, code=0):
        result = CliRunner().invoke(app, ["sync", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return call


def test_a_journal_a_folder_or_a_data_directory_is_delivered_and_deleted(sync, elsewhere, data_dir):
    for index, path_of in enumerate([lambda _: [], lambda at: [at, at], lambda at: [at.parent], lambda _: [data_dir]]):
        sync(*path_of(leave_journal(data_dir, f"r{index}", elsewhere.url)))
        assert stored_steps(elsewhere, f"r{index}") == ALL
        assert journals_in(data_dir) == []
    assert "nothing waits" in sync()


def test_wrong_arguments_are_named(sync, tmp_path):
    assert "nothing waits" in sync()
    sync(tmp_path / "absent", code=2)
    assert "--url" in sync("--url", "ftp://x", code=2)


def test_a_local_run_goes_only_where_url_says_and_stays_usable(sync, elsewhere, data_dir, monkeypatch):
    leave_journal(data_dir, "local")
    monkeypatch.setenv("OBSERVER_URL", elsewhere.url)
    assert "local journals left alone: 1" in sync()
    assert elsewhere.client.runs() == []
    sync("--url", elsewhere.url)
    assert "already on" in sync("--url", elsewhere.url)
    with serving() as local:
        assert stored_steps(local, "local") == stored_steps(elsewhere, "local") == ALL


def test_a_redirected_journal_is_kept_for_its_own_server(sync, elsewhere, data_dir, monkeypatch):
    use_small_segments(monkeypatch, 1024)
    with refusing_url() as own:
        journal = leave_journal(data_dir, "r", own)
        min(journal.iterdir()).unlink()
        monkeypatch.setenv("OBSERVER_URL", elsewhere.url)
        sync(code=1)
        assert elsewhere.client.runs() == []
        output = sync("--url", elsewhere.url, code=3)
    assert "missing_bytes" in output
    assert f"kept for {own}" in output
    steps = stored_steps(elsewhere, "r")
    assert steps == list(range(steps[0], 100))
    assert journal.exists()
    sync("--url", elsewhere.url, "--delete")
    assert not journal.exists()


def test_the_local_server_leaves_another_servers_journal_alone(sqlite_server, data_dir):
    with refusing_url() as own:
        leave_journal(data_dir, "theirs", own)
    leave_journal(data_dir, "ours")
    assert [run.id for run in sqlite_server.client.runs()] == ["ours"]


@pytest.mark.parametrize("doubt", ["another owner", "writable by all", "copied in", "token is another server's"])
def test_the_token_does_not_go_where_only_a_journal_says(sync, data_dir, tmp_path, monkeypatch, doubt):
    with relaying(None, Exchange.hang_up) as stranger, refusing_url() as usual:
        journal = leave_journal(tmp_path / "downloads" if doubt == "copied in" else data_dir, "r", stranger.url)
        if doubt == "another owner":
            monkeypatch.setattr(os, "geteuid", lambda: journal.stat().st_uid + 1)
        elif doubt == "writable by all":
            journal.chmod(0o777)
        elif doubt != "copied in":
            monkeypatch.setenv("OBSERVER_URL", usual)
        assert f"observer sync --url {stranger.url} {journal}" in sync(journal, code=1)
        assert stranger.seen == []


def test_the_directorys_own_server_needs_no_token(sync, sqlite_server, data_dir, monkeypatch):
    monkeypatch.delenv("OBSERVER_TOKEN")
    leave_journal(data_dir, "r", sqlite_server.url)
    sync()
    assert stored_steps(sqlite_server, "r") == ALL


def test_a_journal_cut_short_by_a_crash_delivers_its_intact_records(sync, elsewhere, data_dir):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        pass
    (segment,) = leave_journal(data_dir, "r", elsewhere.url, ended=False, pid=dead.pid, pid_space=pid_space()).iterdir()
    # A record of one value has 38 bytes.
    os.truncate(segment, segment.stat().st_size - 8)
    assert "lost 30 damaged_bytes" in sync(code=3)
    assert stored_steps(elsewhere, "r") == ALL[:-1]
    assert elsewhere.client.run("r").dropped == {"damaged_bytes": 30}
    assert journals_in(data_dir) == []


def test_what_is_beyond_repair_blocks_nothing(sync, elsewhere, data_dir, monkeypatch):
    use_small_segments(monkeypatch, 1024)
    for segment in leave_journal(data_dir, "zeros", elsewhere.url).iterdir():
        segment.write_bytes(bytes(segment.stat().st_size))
    first = min(leave_journal(data_dir, "headless", elsewhere.url).iterdir())
    first.write_bytes(first.read_bytes().replace(b"OBSJ", b"----"))
    output = sync(code=3)
    assert "too damaged" in output
    assert "missing_bytes" in output
    assert stored_steps(elsewhere, "headless")[-1] == 99


@pytest.mark.parametrize("silent_s", [0, 3600])
def test_a_writer_on_another_host_is_not_harmed_even_in_mid_record(sync, elsewhere, data_dir, monkeypatch, silent_s):
    use_small_segments(monkeypatch, 1024)
    writer = open_journal(data_dir, "r", elsewhere.url)
    log_steps(writer, ALL)
    writer.close()
    segments = sorted(journals_in(data_dir)[0].iterdir())
    whole = segments[-1].read_bytes()
    segments[-1].write_bytes(whole[:-8])
    os.utime(segments[-1], (time.time() - silent_s,) * 2)
    assert ("30 damaged_bytes" if silent_s else "30 bytes from another host") in sync(code=3 if silent_s else 1)
    assert sorted(journals_in(data_dir)[0].iterdir()) == segments
    segments[-1].write_bytes(whole)
    assert "journal is kept" in sync()
    assert stored_steps(elsewhere, "r") == ALL
    assert elsewhere.client.run("r").dropped == {}


@pytest.mark.parametrize("read", [segments.read_header, segments.read_extent])
def test_a_journal_is_read_even_if_the_shipper_deletes_all_that_was_just_listed(data_dir, monkeypatch, read):
    observer.Run(quiet=True).close()
    (directory,) = map(str, (data_dir / "journals").iterdir())
    expected, listings = read(directory), iter([[1 << 40]])
    monkeypatch.setattr(segments, "list_segments", lambda _: next(listings, [0]))
    assert read(directory) == expected


def test_syncing_beside_a_live_shipper_doubles_nothing(sync, elsewhere, monkeypatch):
    use_small_segments(monkeypatch)
    run = elsewhere.run()
    for step in range(2000):
        run.log({"x": step / 2}, step)
        if step % 300 == 0:
            sync()
    assert run.close(60)
    assert stored_steps(elsewhere, run.id) == list(range(2000))
    assert elsewhere.client.run(run.id).dropped == {}


def test_a_failing_server_is_retried_and_a_refusal_keeps_the_journal(sync, elsewhere, data_dir, monkeypatch):
    with relaying(elsewhere.url, Exchange.hang_up) as relay:
        journals = sorted(leave_journal(data_dir, name, relay.url) for name in "ab")
        assert sync("--timeout", 0.2, code=1).count("the rest waits") == 2
        relay.heal()
        with monkeypatch.context() as patch:
            patch.setenv("OBSERVER_TOKEN", "not-the-token")
            assert "401" in sync("--timeout", 3600, code=1)
        assert journals_in(data_dir) == journals
        script = [Exchange.pass_on, Exchange.drop_reply, lambda exchange: exchange.answer(503)]
        relay.behaviour = lambda exchange: (script.pop(0) if script else Exchange.pass_on)(exchange)
        sync()
    assert stored_steps(elsewhere, "a") == stored_steps(elsewhere, "b") == ALL


def test_a_deleted_run_does_not_come_back(sync, elsewhere, data_dir, tmp_path):
    shutil.copytree(leave_journal(data_dir, "r", elsewhere.url), tmp_path / "copy")
    sync()
    elsewhere.client.delete("r")
    assert "was deleted" in sync("--url", elsewhere.url, tmp_path / "copy")
    assert elsewhere.client.runs() == []


def test_a_terminal_gets_a_progress_bar(elsewhere, data_dir):
    leave_journal(data_dir, "r", elsewhere.url)
    ours, terminal = pty.openpty()
    env = {**os.environ, "OBSERVER_TOKEN": TOKEN, "TERM": "xterm"}
    subprocess.run([sys.executable, "-m", "observer_server", "sync"], stdout=terminal, env=env, check=True)
    shown = bytearray()
    wait_for(lambda: shown.extend(os.read(ours, 1 << 16)) or b"100%" in shown)
    os.close(ours), os.close(terminal)
    assert b"run r: sent" in shown
