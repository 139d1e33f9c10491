import os
import time

import pytest

import observer
from observer.journal import shipper
from observer.journal.outage import OutageLog
from observer.journal.segments import journals_root
from tests.support.jobs import journals_in, leave_journal, run_job, stored_steps
from tests.support.relay import Exchange, refusing_url, relaying
from tests.support.servers import TOKEN, wait_for

# Longer than pytest's timeout, so a close that waits for it fails the test.
ENDLESS_S = 3600
FAILURES = {
    "hangs up": Exchange.hang_up,
    "is silent": Exchange.stay_silent,
    "asks for a later retry": lambda exchange: exchange.answer(503, b"", {"Retry-After": 300}),
}


@pytest.fixture(autouse=True)
def scale_timeouts(monkeypatch):
    monkeypatch.setattr(shipper, "_OUTAGE_AFTER_S", 0)
    monkeypatch.setattr(shipper, "EXIT_TIMEOUT_S", ENDLESS_S)


def start_trial(server, url, **options):
    run = server.run(url=url, **options)
    run.log({"x": 0.5}, 1)
    return run


def record_outage(server, relay):
    """Return a trial that has waited its whole timeout for `relay`."""
    run = start_trial(server, relay.url)
    wait_for(lambda: relay.seen)
    assert not run.close(0.2)
    return run


@pytest.mark.parametrize("failure", FAILURES)
def test_only_the_first_trial_waits_and_a_later_one_delivers_all(elsewhere, data_dir, caplog, monkeypatch, failure):
    with relaying(elsewhere.url, FAILURES[failure]) as relay:
        trials = [record_outage(elsewhere, relay)]
        for _ in range(3):
            trials.append(start_trial(elsewhere, relay.url))
            assert not trials[-1].close(ENDLESS_S)
        assert [f"{relay.url} {journal}" in caplog.text for journal in journals_in(data_dir)] == [True] * 4

        relay.heal()
        monkeypatch.setattr(shipper, "_PROMPT_RESPONSE_S", 60)
        trials.append(start_trial(elsewhere, relay.url))
        assert trials[-1].close(ENDLESS_S)
    assert [stored_steps(elsewhere, trial.id) for trial in trials] == [[1]] * 5
    assert len(elsewhere.client.runs(status="finished")) == 5
    assert journals_in(data_dir) == []
    assert [path for path in (data_dir / "outages").rglob("*") if path.is_file()] == []


def test_pool_workers_share_the_outage(tmp_path, data_dir):
    source = f"""
        import multiprocessing
        from observer.journal import shipper

        shipper._OUTAGE_AFTER_S, shipper.EXIT_TIMEOUT_S = 0, {ENDLESS_S}

        def run_trial(timeout_s):
            return observer.Run(url=sys.argv[1], quiet=True).close(timeout_s)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                print(pool.map(run_trial, [1, {ENDLESS_S}, {ENDLESS_S}], chunksize=1))
    """
    with refusing_url() as url:
        result = run_job(tmp_path, source, url)
    assert result.stdout == "[False, False, False]\n", result.stderr
    assert [str(journal) in result.stderr for journal in journals_in(data_dir)] == [True] * 3


def test_a_run_with_the_right_token_delivers_what_a_wrong_token_left(elsewhere):
    trials = [start_trial(elsewhere, elsewhere.url, token=token) for token in ("wrong", "wrong", TOKEN)]
    assert [trial.close(ENDLESS_S) for trial in trials] == [False, False, True]
    assert [stored_steps(elsewhere, trial.id) for trial in trials] == [[1]] * 3


@pytest.mark.usefixtures("brisk")
@pytest.mark.parametrize("reason", ["longer timeout", "expired outage"])
def test_close_retries_despite_a_recorded_outage(elsewhere, data_dir, monkeypatch, reason):
    with relaying(elsewhere.url, Exchange.hang_up) as relay:
        record_outage(elsewhere, relay)
        if reason == "longer timeout":
            monkeypatch.setattr(shipper, "EXIT_TIMEOUT_S", 5)
        else:
            for path in (data_dir / "outages").glob("*/*"):
                os.utime(path, (time.time() - 600,) * 2)
        recovery_count = len(relay.seen) + 5
        relay.behaviour = lambda exchange: (
            exchange.pass_on() if len(relay.seen) > recovery_count else exchange.hang_up()
        )
        assert start_trial(elsewhere, relay.url).close(ENDLESS_S)


def test_only_the_users_own_journals_for_that_server_are_sent(elsewhere, data_dir):
    outages = OutageLog(journals_root(str(data_dir)), elsewhere.url)
    local, writable = leave_journal(data_dir, "local"), leave_journal(data_dir, "writable", elsewhere.url)
    writable.chmod(0o777)
    for directory in (local, writable, "deleted", leave_journal(data_dir, "own", elsewhere.url)):
        outages.add_journal(str(directory))
    assert observer.Run(id="later", url=elsewhere.url, token=TOKEN, quiet=True).close(ENDLESS_S)
    assert {run.id for run in elsewhere.client.runs()} == {"own", "later"}
    assert set(journals_in(data_dir)) == {local, writable}
    assert outages.list_journals() == []
