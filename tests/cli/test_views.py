import math
import os
import re
import subprocess
import sys
import termios
import time
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import observer
from observer.results.runs import Status
from observer_server.cli import runs
from observer_server.cli.views.screen import Column, Screen
from observer_server.cli.views.wording import sparkline
from tests.support.servers import serving

HOSTILE = "[red]:smile:\x1b]0;title\x07\x9b2J"
SPELT = r"[red]:smile:\x1b]0;title\x07\x9b2J"


def train(run_id, losses=(3, 2, 1), *, label="layer", pause_s=0, **options):
    sampling = observer.Sampling(1, operator_ratio=2, seed=0)
    with observer.Run(id=run_id, sampling=sampling, quiet=True, **options) as run:
        for loss in run.steps(list(losses) * 4):
            with run.timer(label), run.operator(label, type=label):
                time.sleep(pause_s)
            run.log({"loss": loss, label: 1})


def row(text, first):
    return next(cells for line in text.splitlines() if (cells := re.split(r"\s{2,}", line.strip()))[0] == first)


def test_runs_are_listed_with_the_settings_that_tell_them_apart(sqlite_server, out, as_json):
    assert "observer.Run(" in out("runs")
    train("a", (3, 0.5), name="first", config={"opt": {"lr": 0.1}, "same": 1})
    train("b", (3, 0.25), project="other", config={"opt": {"lr": 0.2}, "same": 1})
    listing = out("runs")
    assert row(listing, "id")[-1] == "opt.lr"
    assert row(listing, "a")[:6] == ["a", "default", "first", "finished", "8", "0.5"]
    assert row(listing, "b")[-1] == "0.2"
    assert "first 1;" in out("runs", "-n", 1)
    assert out("runs", "--status", "failed") == "No run matches.\n"
    assert as_json("runs") == sqlite_server.http.get("/runs").json()["items"]
    for options, ids in {
        "--sort -best": "ab",
        "--sort best": "ba",
        "--search FIR": "a",
        "--project other": "b",
    }.items():
        assert [run["id"] for run in as_json("runs", *options.split())] == list(ids)
    assert tuple(runs.Status) == get_args(Status)


def test_the_command_that_a_summary_names_shows_findings_first_with_no_server(tmp_path, capsys, process):
    with observer.Run(id="a", dir=tmp_path / "elsewhere", sampling=observer.Sampling(1)) as run:
        for loss in run.steps([2.0, 1.0] + [math.nan] * 20):
            run.log({"loss": loss})
    shown = process(*re.search(r"observer (show .*?), or", capsys.readouterr().err)[1].split())
    text = shown.stdout.read().decode()
    assert (shown.wait(), shown.stderr.read()) == (0, b"")
    assert text.splitlines()[2] == "Findings"
    assert text.splitlines()[3].split()[0] == "critical"
    assert row(text, "loss")[:6] == ["loss", "NaN", "1", "2", "22", "20"]


def test_show_gives_the_apis_figures(sqlite_server, out, as_json):
    for rank in (0, 1):
        train("a", (rank, math.inf), config={"lr": math.nan}, rank=rank, world_size=2)
    report = as_json("show", "a", "--rank", 1)
    assert report["run"]["config"] == {"lr": "NaN"}
    assert report["curves"]["loss"]["value"] == [1, "Infinity"] * 4
    assert report["operators"] == sqlite_server.http.get("/runs/a/operators?rank=1").json()
    headings = [line.split("  ")[0] for line in out("show", "a").splitlines()[1:] if line[:1].strip()]
    assert {"Findings", "Run", "Metrics", "Step time", "Operators", "Timers", "Ranks", "Config"} <= set(headings)


def test_long_tables_are_cut_unless_all_is_asked(sqlite_server, out):
    sqlite_server.http.post("/runs", json={"id": "a"})
    assert "No step was timed" in out("show", "a")
    sqlite_server.http.post("/runs/a/points", json={"points": [{"values": {f"m{n:02}": n for n in range(50)}}]})
    assert "and 38 more" in out("show", "a")
    assert row(out("show", "a", "--all"), "m49")[1] == "49"


def test_compare_names_the_setting_and_the_operator_that_differ(sqlite_server, out, as_json):
    train("a", config={"lr": 1, "old": True})
    train("b", config={"lr": "1"}, label="slow", pause_s=0.005)
    text = out("compare", "a", "b")
    assert (row(text, "lr"), row(text, "old")) == (["lr", "1", '"1"'], ["old", "true", "-"])
    assert row(text, "slow")[2] == "-"
    assert row(text, "slow")[4].startswith("+")
    assert as_json("compare", "a", "b") == sqlite_server.http.get("/compare?a=a&b=b").json()


@pytest.mark.parametrize("columns", [80, 160])
def test_users_text_stays_text_and_fits(sqlite_server, out, monkeypatch, recorded, columns):
    train("a", label=HOSTILE, name=HOSTILE, config={HOSTILE: HOSTILE, "long": "長" * 500})
    train("b", label="very." * 50, name="名前" * 50, group="g" * 100, config={HOSTILE: 2})
    run, _ = recorded(id="c", name=HOSTILE, objective=HOSTILE)
    run.log({HOSTILE: math.nan})
    for arguments in (["runs"], ["show", "a"], ["compare", "a", "b"], ["top"], ["top", "a"]):
        assert SPELT in out(*arguments)
        with monkeypatch.context() as narrow:
            narrow.setenv("COLUMNS", str(columns))
            lines = out(*arguments).split("\n")
        assert max(map(cell_len, lines)) <= columns
        assert all(line.isprintable() for line in lines + out(*arguments, "--json").split("\n"))


def test_a_terminal_gets_no_escape_from_a_name(sqlite_server, terminal):
    train("a", label=HOSTILE, name=HOSTILE)
    for opened in [terminal("show", "a"), terminal("export", "a")]:
        text = re.sub(r"\x1b\[[\d;]*m|\r\n", "", opened.finish().decode())
        assert SPELT in text
        assert text.isprintable()


def test_top_follows_runs_outlives_its_server_and_restores_the_terminal(terminal, recorded, monkeypatch):
    with serving() as server:
        monkeypatch.setenv("OBSERVER_TOKEN", server.token)
        top = terminal("top", "--interval", 0.1, "--url", server.url)
        top.wait_for("No run is live")
        run, _ = recorded(id="newcomer")
        run.log({"loss": 0.4321})
        top.wait_for("0.4321")
        run.close()
        top.wait_for("1 finished")
    top.wait_for("cannot reach")
    os.write(top.keyboard, b"q")
    assert b"\x1b[?1049l" in top.finish()
    assert (top.process.returncode, termios.tcgetattr(top.device)) == (0, top.settings)


def test_sorting_by_a_metric_that_no_run_has_says_so(sqlite_server, out):
    train("a")
    assert "'los' to sort by" in out("runs", "--sort", "min:los")
    assert "to sort by" not in out("runs", "--sort", "min:loss")


def test_mistakes_get_one_line_that_names_the_cause(sqlite_server, refused, tmp_path):
    train("a")
    assert "no run 'b'" in refused("show", "b")
    assert "run id must be" in refused("show", "a/b", code=2)
    assert "no rank 4" in refused("show", "a", "--rank", 4)
    assert "marker 9" in refused("show", "a", "--marker", 9)
    assert "sort must be" in refused("runs", "--sort", "colour", code=2)
    assert "not valid UTF-8" in refused("runs", "--search", "\udcff", code=2)
    assert "url must look like" in refused("runs", "--url", "nonsense", code=2)
    assert "--a-marker" in refused("compare", "a", code=2)
    assert "two markers" in refused("compare", "a", "--a-marker", 0, code=2)
    assert "not valid UTF-8" in refused("prune", "--older-than", "1d", "--project", "\udcff", code=2)
    assert "not an Observer data directory" in refused("runs", "--dir", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_reading_from_a_server_loads_none_of_the_servers_libraries(sqlite_server):
    train("a")
    command = [sys.executable, "-X", "importtime", "-m", "observer_server", "show", "a"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.split("|")[-1].strip() for line in lines}
    assert "numpy" in loaded
    assert not loaded & {"fastapi", "sqlalchemy", "alembic", "uvicorn", "pandas"}


@given(st.lists(st.tuples(st.text(), st.text(), st.text()), max_size=4), st.integers(20, 100))
def test_a_table_never_outgrows_the_screen(rows, width):
    screen = Screen()
    screen.width = width
    screen.table([Column("a", shrinks_to=6), Column("b", spare=1), Column("c", right=True, shrinks_to=6)], rows)
    assert all(line.cell_len <= width and line.plain.isprintable() for line in screen.lines)


@given(st.lists(st.floats(), min_size=2, max_size=60))
def test_a_sparkline_marks_non_finite_values(values):
    line = sparkline(np.arange(len(values)), np.array(values))
    assert len(line) == min(len(values), 20)
    assert ("!" in line) == (not all(map(math.isfinite, values)))


def test_a_sparkline_keeps_a_spike():
    assert sparkline(np.arange(1000), np.where(np.arange(1000) == 520, 9.0, 1.0)) == "▁" * 10 + "█" + "▁" * 9


def test_a_sparkline_makes_no_cliff_out_of_noise():
    noisy_slope = np.linspace(1, 0, 200) + np.tile([-1, 1], 100)
    levels = [ord(mark) for mark in sparkline(np.arange(200), noisy_slope)]
    assert set(np.diff(levels)) == {0, -1}


def test_a_rank_that_only_posted_points_can_be_shown(sqlite_server, as_json):
    sqlite_server.http.post("/runs", json={"id": "a"})
    sqlite_server.http.post("/runs/a/points", json={"rank": 3, "points": [{"values": {"loss": 7}}]})
    assert [one["last"] for one in as_json("show", "a", "--rank", 3)["metrics"]] == [7]


def test_a_missing_token_is_told_in_the_commands_own_terms(sqlite_server, refused, tmp_path):
    assert "set OBSERVER_TOKEN" in refused("runs", "--url", sqlite_server.url, "--dir", tmp_path)
