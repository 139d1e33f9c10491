"""Readers that stall on large responses hold bounded memory, and delay no small read."""

import contextlib
import select
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from observer.results.splicing import LONG_ARRAY
from observer.results.wire import MSGPACK
from observer_server.analysis import series
from observer_server.api import intake, response_budget
from tests.support.servers import wait_for

POINT_COUNT = 3 * LONG_ARRAY


@pytest.fixture
def server(sqlite_server, monkeypatch):
    """Has a long series, and a budget for two responses with it."""
    with sqlite_server.run(id="long") as run:
        for value in np.random.default_rng(0).normal(size=POINT_COUNT).tolist():
            run.log({"x": value})
        assert run.flush(60)
    monkeypatch.setattr(response_budget, "MAX_RESERVED_BYTES", 2 * POINT_COUNT * series._BYTES_PER_POINT)
    return sqlite_server


def open_stalled_request(server, accept):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    headers = f"Host: x\r\nAuthorization: Bearer {server.token}\r\nAccept: {accept}"
    connection.sendall(f"GET /api/v1/runs/long/series?name=x HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    return connection


def peek_statuses(connections):
    readable = select.select(connections, [], [], 0)[0]
    return sorted(int(connection.recv(12, socket.MSG_PEEK)[9:]) for connection in readable)


@pytest.mark.parametrize("accept", ["application/json", MSGPACK])
def test_stalled_readers_hold_a_bounded_number_of_series(server, monkeypatch, accept):
    monkeypatch.setitem(intake.MAX_IN_FLIGHT, "reads", 8)
    monkeypatch.setattr(response_budget, "MAX_WAITING_REQUESTS", 3)
    columns, series_type = [], series.Series

    def track_series(*fields):
        columns.append(weakref.ref(fields[2]))
        return series_type(*fields)

    monkeypatch.setattr(series, "Series", track_series)
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(open_stalled_request(server, accept)) for _ in range(20)]
        wait_for(lambda: len(peek_statuses(stalled)) >= 17)
        assert peek_statuses(stalled) == [200] * 2 + [503] * 15
        assert len(columns) == 2
        for path in ("/runs", "/runs/long/series?name=x&max_points=1000", f"{server.url}/metrics"):
            assert server.http.get(path).status_code == 200
    assert server.client.series("long", "x").total == POINT_COUNT
    wait_for(lambda: not any(column() is not None for column in columns))


def test_readers_beyond_the_budget_wait_and_get_complete_responses(server, monkeypatch):
    monkeypatch.setattr(response_budget, "MAX_RESERVED_BYTES", 1)
    with ThreadPoolExecutor(4) as pool:
        sizes = pool.map(lambda _: len(server.client.series("long", "x").value), range(8))
        assert list(sizes) == [POINT_COUNT] * 8
