import contextlib
import gc
import json
import math
import socket
import weakref

import msgspec
import numpy as np
import pytest

import observer
from observer.results.splicing import LONG_ARRAY
from observer.results.strict_json import json_pieces, strict_json
from observer.results.wire import MSGPACK, packed_pieces
from observer_server.api import intake, protocol, responses
from tests.support.servers import wait_for


def spelled(values):
    return json.loads(json.dumps(values), parse_constant=str)


@pytest.mark.parametrize("size", [LONG_ARRAY, LONG_ARRAY + 1, 2 * LONG_ARRAY])
def test_the_pieces_of_an_answer_are_the_bytes_of_the_whole(size):
    steps, values = np.arange(size, dtype=np.int32), np.random.default_rng(0).normal(size=2 * size)[::2]
    values[[0, 1 << 14, -1]] = math.nan, math.inf, -math.inf

    def result(steps, values, last):
        return {"items": [{"step": steps, "name": "é\0", "value": values}, values], "last": last}

    plain = result(steps.tolist(), spelled(values.tolist()), "NaN")
    assert strict_json(result(steps, values, math.nan)) == msgspec.json.encode(plain)
    extensions = msgspec.msgpack.Ext(1, steps.astype("<i8").tobytes()), msgspec.msgpack.Ext(2, values.tobytes())
    assert b"".join(packed_pieces(result(steps, values, 1.0))) == msgspec.msgpack.encode(result(*extensions, 1.0))
    assert (len(list(json_pieces(values))) > 1) == (size > LONG_ARRAY)


def test_a_long_series_arrives_whole_in_both_forms(sqlite_server):
    values = [math.nan, *np.random.default_rng(0).normal(size=LONG_ARRAY).tolist(), math.inf]
    with sqlite_server.run(id="long", objective=observer.Objective("other")) as run:
        for value in values:
            run.log({"loss": value})
        run.log({"other": 1.0})
        assert run.flush(60)
    http, path = sqlite_server.http, "/runs/long/series?name=loss"
    assert sqlite_server.client.series("long", "loss").value.tobytes() == np.array(values).tobytes()
    packed = http.get(path, headers={"Accept": MSGPACK})
    assert int(packed.headers["content-length"]) == len(packed.content)

    with http.stream("GET", path) as abandoned:
        next(abandoned.iter_bytes())
    answer = http.get(path)
    assert answer.headers["content-type"] == "application/json"
    assert (answer.json()["value"], answer.json()["step"]) == (spelled(values), list(range(len(values))))
    assert "content-length" in http.get(f"{path}&max_points=100").headers


@pytest.fixture
def ask(sqlite_server):
    """Asks for far more JSON than a connection's buffers hold."""
    with sqlite_server.run(id="long") as run:
        for value in np.random.default_rng(0).normal(size=3 * LONG_ARRAY).tolist():
            run.log({"x": value})
        assert run.flush(60)

    def open_request(version="1.1"):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.connect(("127.0.0.1", int(sqlite_server.url.rpartition(":")[2])))
        headers = f"Host: x\r\nAuthorization: Bearer {sqlite_server.token}\r\nConnection: close"
        connection.sendall(f"GET /api/v1/runs/long/series?name=x HTTP/{version}\r\n{headers}\r\n\r\n".encode())
        connection.recv(1, socket.MSG_PEEK)
        return connection

    return open_request


def test_a_reader_that_stalls_is_cut_off_and_frees_its_place(sqlite_server, ask, monkeypatch):
    monkeypatch.setitem(intake.MAX_IN_FLIGHT, "reads", 1)
    monkeypatch.setattr(protocol, "STALL_S", 0.2)
    with ask() as stalled, stalled.makefile("rb") as answer:
        wait_for(lambda: sqlite_server.http.get("/runs").status_code == 200)
        with contextlib.suppress(ConnectionResetError):
            assert not answer.read().endswith(b"\r\n0\r\n\r\n")


def test_a_reader_that_hangs_up_leaves_nothing_for_the_collector(ask, monkeypatch):
    columns, encode = [], responses.json_pieces
    monkeypatch.setattr(
        responses, "json_pieces", lambda found: columns.append(weakref.ref(found.time)) or encode(found)
    )
    gc.disable()
    try:
        ask().close()
        wait_for(lambda: columns[0]() is None)
    finally:
        gc.enable()


def test_an_old_client_gets_a_plain_body(ask):
    with ask("1.0") as connection, connection.makefile("rb") as answer:
        assert json.loads(answer.read().partition(b"\r\n\r\n")[2])["total"] == 3 * LONG_ARRAY
