import heapq

import pytest

from observer_server.ingest.pacing import Pacer
from tests.support.servers import wait_for


def settled_pause_s(writers, *, cpu_s=0.0, other_cpu_share=0.0, wait_s=lambda requests_per_s: 0.0):
    """Writers that keep the pause, against a server whose requests each cost `cpu_s`."""
    due, requests, pause_s = [index / writers for index in range(writers)], 0, 1.0
    pacer = Pacer(0.0, lambda: requests * cpu_s + due[0] * other_cpu_share)
    while due[0] < 60:
        requests += 1
        pause_s = pacer.pause_s(due[0] - wait_s(writers / pause_s), due[0])
        heapq.heapreplace(due, due[0] + pause_s)
    return pause_s


@pytest.mark.parametrize(("writers", "expected_s"), [(10, 1), (800, 1), (1800, 2), (6000, 5)])
def test_the_pause_settles_where_the_writers_leave_time_for_queries(writers, expected_s):
    assert settled_pause_s(writers, cpu_s=0.001) == pytest.approx(expected_s, rel=0.15)


def test_the_pause_settles_where_a_slow_database_keeps_up():
    assert settled_pause_s(1000, wait_s=lambda rate: 0.25 * rate / 400) == pytest.approx(2.5, rel=0.15)


def test_a_few_writers_are_not_slowed_for_a_server_that_is_busy_with_other_things():
    assert settled_pause_s(100, other_cpu_share=1.0, wait_s=lambda rate: 1.0) == 1


def test_a_run_keeps_the_pause_that_it_is_given_up_to_a_heartbeat_and_still_flushes(sqlite_server, monkeypatch):
    monkeypatch.setattr(sqlite_server.service.pacer, "pause_s", lambda began, now: 1e6)
    with sqlite_server.run() as run:
        wait_for(lambda: run._session._delivery._shipper._interval_s == 5)
        run.log({"loss": 1})
        assert run.flush()
        assert sqlite_server.client.series(run.id, "loss").total == 1
