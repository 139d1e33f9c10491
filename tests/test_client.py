import json
import math
import re
import subprocess
import sys

import numpy as np
import pandas
import pytest

import observer
from observer import directory, paging
from observer.results.strict_json import strict_json
from observer_server.ownership import is_owned
from observer_server.private_files import DATABASE_FILE
from tests.support.servers import server_process, wait_for


def log(run_id, values=(3.0, 2.0, 1.0), **options):
    with observer.Run(id=run_id, quiet=True, **options) as run:
        for value in values:
            run.log({"loss": value})


def test_every_get_route_has_a_method_that_gives_its_answer(sqlite_server):
    with observer.Run(id="a", marker=1, sampling=observer.Sampling(1, operator_ratio=2, seed=0), quiet=True) as run:
        for step in run.steps(range(20)):
            with run.timer("all"), run.operator("layer", type="Linear"):
                run.log({"loss": 1 / (step + 1)})
            run.log({"other": step})
            run.log_distribution("errors", np.arange(10.0) * step)
    client, http = sqlite_server.client, sqlite_server.http
    calls = {
        "/projects": client.projects,
        "/runs?search=a": lambda: client.runs(search="a"),
        "/leaderboard": client.leaderboard,
        "/compare?a=a&b_marker=1&by=type": lambda: client.compare("a", b_marker=1, by="type"),
        "/runs/a": lambda: client.run("a"),
        "/runs/a/series?name=loss&from_step=3": lambda: client.series("a", "loss", from_step=3),
        "/runs/a/series/names": lambda: client.series_names("a"),
        "/runs/a/series/batch?names=loss&names=other": lambda: [page.points for page in client.pages("a")],
        "/runs/a/best?max_points=5": lambda: client.best("a", max_points=5),
        "/runs/a/distributions/history?name=errors&bins=3": lambda: client.distribution_history("a", "errors", bins=3),
        "/runs/a/trace?to_step=9": lambda: list(client.trace("a", to_step=9)),
    }
    plain = "metrics net operators timers findings ranks system captures distributions gradients slices holdings"
    calls |= {f"/runs/a/{name}": lambda name=name: getattr(client, name)("a") for name in plain.split()}
    for path, call in calls.items():
        result, answer = call(), http.get(path).json()
        if path.endswith("/holdings"):
            # The server's time of each response.
            assert result.clock <= answer["clock"]
            answer["clock"] = result.clock
        assert json.loads(strict_json(result)) == (answer["items"] if isinstance(result, list) else answer), path

    document = http.get(f"{sqlite_server.url}/openapi.json").json()["paths"]
    routes = {path.removeprefix("/api/v1") for path, verbs in document.items() if "get" in verbs and "/api/" in path}
    assert routes == {re.sub(r"^/runs/a", "/runs/{id}", path.partition("?")[0]) for path in calls}


def test_filters_reach_the_server_and_a_misspelt_one_is_refused(sqlite_server):
    with observer.Run(id="a", sampling=observer.Sampling(1, operator_ratio=2, seed=0), quiet=True) as run:
        for _ in range(2):
            run.resume(0)
            list(run.steps(range(10)))
    client = sqlite_server.client
    for superseded, total in ((False, 10), (True, 20)):
        sampled = client.operators("a", superseded=superseded).sampled_steps
        assert client.net("a", superseded=superseded).total + sampled == total
        assert len(list(client.trace("a", superseded=superseded))) == sampled > 0
    with pytest.raises(TypeError, match="no filter 'form_step'; there are rank, from_step"):
        client.gradients("a", form_step=3)


def test_pages_hold_every_point_once_however_the_steps_lie(server, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_POINTS", 100)
    steps = [-(2**63), 2**63 - 1, *range(300), *[7] * 150, *np.random.default_rng(0).integers(0, 10**12, 200).tolist()]
    with observer.Run(id="a", quiet=True) as run:
        for index, step in enumerate(steps):
            run.log({"loss": index}, step=step)
    pages = [page.points for page in server.client.pages("a", "loss")]
    found = [pair for page in pages for pair in zip(page.step.tolist(), page.value.tolist(), strict=True)]
    assert found == sorted((step, index) for index, step in enumerate(steps))
    assert [set(page.step) for page in pages if page.total > 100] == [{7}]


def test_many_short_series_come_in_few_requests(sqlite_server, monkeypatch):
    names = sorted([f"m{number}" for number in range(450)] + [f"{'長' * 160}&{number}" for number in range(20)])
    with observer.Run(id="a", quiet=True) as run:
        run.log({name: index for index, name in enumerate(names)})
    client, paths = sqlite_server.client, []
    get = client.get
    monkeypatch.setattr(client, "get", lambda path, *rest, **query: paths.append(path) or get(path, *rest, **query))
    assert [(page.name, *page.points.value) for page in client.pages("a")] == [(n, i) for i, n in enumerate(names)]
    assert len(paths) < 15
    assert not list(client.pages("a", from_step=1))


def test_frames_hold_runs_and_points(sqlite_server):
    client = sqlite_server.client
    assert client.runs_frame().empty
    log("a", (2.0, math.nan, 0.1), name="first", config={"opt": {"lr": 0.5}, "seed": 2**62 + 1})
    log("b", ())
    runs = client.runs_frame(sort="id")
    assert runs.loc["a", ["name", "best", "best_step", "config.opt.lr"]].tolist() == ["first", 0.1, 2, 0.5]
    assert runs.loc["a", "config.seed"] == 2**62 + 1
    assert runs.loc["b", ["name", "best", "best_step", "config.seed"]].isna().all()
    assert runs.loc["a", "created"].timestamp() == pytest.approx(client.run("a").created, abs=1e-3)
    points = client.series_frame("a")
    assert points[["name", "rank", "step"]].values.tolist() == [["loss", 0, step] for step in range(3)]
    np.testing.assert_array_equal(points["value"], [2.0, math.nan, 0.1])
    assert [moment.timestamp() for moment in points["time"]] == client.series("a", "loss").time.tolist()
    pandas.testing.assert_index_equal(client.series_frame("b").columns, points.columns)


def test_without_pandas_the_error_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.delitem(sys.modules, "observer.frames", raising=False)
    with pytest.raises(ImportError, match=re.escape("pip install 'training-observer[pandas]'")):
        observer.Client().runs_frame()


def test_a_script_reads_its_run_in_one_line_and_leaves_the_directory_free(data_dir):
    log("a")
    script = "import observer; print(observer.Client().series('a', 'loss').value.tolist())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[3.0, 2.0, 1.0]\n", "")
    assert not list(data_dir.glob("server.[jh]*"))


def test_a_forked_child_uses_the_client_after_its_parent_has_closed_it():
    log("a")
    script = """
import os, observer
client = observer.Client()
client.runs()
closed, tell = os.pipe()
if os.fork() == 0:
    os.read(closed, 1)
    print(client.series("a", "loss").total)
else:
    client.close()
    os.write(tell, b"x")
    os.wait()
"""
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout == b"3\n"


def test_a_client_left_open_stays_fresh_and_gives_way_to_a_server(recorded, monkeypatch):
    monkeypatch.setattr(directory, "IDLE_S", 600)
    with observer.Client() as client:
        assert client.runs() == []
        run, _ = recorded(id="a")
        run.log({"loss": 1})
        assert client.series("a", "loss").total == 1
        with server_process() as server:
            server.http.post("/runs", json={"id": "b"})
            run.log({"loss": 2})
            assert (len(client.runs()), client.series("a", "loss").total) == (2, 2)
        run.log({"loss": 3})
        assert client.series("a", "loss").total == 3


def test_an_idle_client_lets_go_of_the_directory_and_comes_back(data_dir, monkeypatch):
    monkeypatch.setattr(directory, "IDLE_S", 0.05)
    with observer.Client() as client:
        for count, run_id in enumerate("ab", 1):
            log(run_id)
            assert len(client.runs()) == count
            wait_for(lambda: not is_owned(data_dir))


def test_a_named_directory_wins_over_the_url_in_the_environment(sqlite_server, tmp_path, monkeypatch):
    sqlite_server.run(id="theirs").close()
    observer.Run(id="mine", dir=tmp_path / "mine", quiet=True).close()
    monkeypatch.setenv("OBSERVER_URL", sqlite_server.url)
    with observer.Client(dir=tmp_path / "mine") as client:
        assert [run.id for run in client.runs()] == ["mine"]
    with observer.Client(token=sqlite_server.token, dir=tmp_path / "mine") as client:
        assert [run.id for run in client.runs()] == ["theirs"]


def test_empty_url_selects_data_directory_for_run_and_client(sqlite_server, tmp_path, monkeypatch):
    monkeypatch.setenv("OBSERVER_DIR", str(tmp_path / "local"))
    monkeypatch.setenv("OBSERVER_URL", sqlite_server.url)
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    observer.Run(id="local", url="", quiet=True).close()
    with observer.Client("") as client:
        assert [run.id for run in client.runs()] == ["local"]
    assert sqlite_server.client.runs() == []


def test_reading_makes_no_store_in_a_directory_that_is_not_observers(tmp_path):
    with pytest.raises(observer.ObserverError, match="not an Observer data directory"):
        observer.Client(dir=tmp_path).runs()
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="a token needs a url"):
        observer.Client(token="secret")


def test_a_store_that_cannot_be_opened_is_an_observer_error(data_dir):
    log("a")
    (data_dir / DATABASE_FILE).write_bytes(b"not a database" * 100)
    with observer.Client() as client, pytest.raises(observer.ObserverError, match="database"):
        client.runs()
