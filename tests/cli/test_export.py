import csv
import io
import json
import math
import os
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import observer
from observer import paging
from observer.results.series import Series
from observer_server.cli.formats.points import csv_blocks, jsonl_blocks
from tests.support.servers import server_process

VALUES = [0.1 + 0.2, -1.5, 5e-324, 1.7976931348623157e308, -0.0, math.nan, math.inf, -math.inf]
NAMES = ["=1+1", "+x", "-x", "@x", "\tx", "\rx", " =x", "'x", 'a,"b"\nc', "損失", "\x1b[2J\x9b", "\u2028"]


def log(run_id, rows, **options):
    with observer.Run(id=run_id, quiet=True, **options) as run:
        for row in rows:
            run.log(row)


def bits(values):
    return ["NaN" if math.isnan(value) else struct.pack("d", value) for value in map(float, values)]


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@given(st.text(), st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats()), min_size=1))
def test_any_name_step_and_value_reads_back(name, points):
    steps, values = map(list, zip(*points, strict=True))
    series = Series(np.array(steps), np.array(values), np.zeros(len(steps)), len(steps))
    pages = {"a": [paging.Page(name, 0, series)]}
    from_csv = csv_rows(b"".join(csv_blocks(pages, on_terminal=False)).decode())
    assert not from_csv[0]["name"].lstrip(" ").startswith(tuple("=+-@\t\r"))
    assert {row["name"].removeprefix("'") for row in from_csv} == {name}
    from_jsonl = [json.loads(line) for line in b"".join(jsonl_blocks(pages)).decode().splitlines()]
    assert {row["name"] for row in from_jsonl} == {name}
    for rows in (from_csv, from_jsonl):
        assert [int(row["step"]) for row in rows] == steps
        assert bits(row["value"] for row in rows) == bits(values)


def test_both_formats_hold_what_was_logged_and_spell_non_finite_values_alike(sqlite_server, out, tmp_path):
    log("a", [dict.fromkeys(NAMES, value) for value in VALUES])
    out("export", "a", "-o", tmp_path / "a.JSONL")
    lines = [json.loads(line) for line in (tmp_path / "a.JSONL").read_text("utf-8").splitlines()]
    rows = csv_rows(out("export", "a"))
    assert [line["name"] for line in lines[:: len(VALUES)]] == sorted(NAMES)
    assert {"'=1+1", "'+x", "'-x", "'@x", "'\tx", "損失"} < {row["name"] for row in rows}
    for table in (rows, lines):
        assert bits(row["value"] for row in table) == bits(VALUES) * len(NAMES)
        assert [row["value"] for row in table[5:8]] == ["NaN", "Infinity", "-Infinity"]
    assert rows[1]["value"] == "-1.5"
    assert [line["time"] for line in lines[:8]] == sqlite_server.client.series("a", min(NAMES)).time.tolist()


def test_every_rank_and_run_is_exported_unless_filtered(sqlite_server, out):
    for rank in (0, 1):
        log("a", [{"loss": 10 * rank + step, "lr": 1} for step in range(3)], rank=rank, world_size=2)
    with observer.Run(id="b", quiet=True) as run:
        run.log({"loss": 7, "val_loss": 9}, step=5)
        run.resume(5)
        run.log({"loss": 8}, step=5)

    def values(*arguments):
        return [float(row["value"]) for row in csv_rows(out("export", *arguments))]

    assert values("a", "b", "a", "-m", "loss") == [0, 1, 2, 10, 11, 12, 8]
    assert values("a", "--rank", 1, "--from-step", 1, "--to-step", 1) == [11, 1]
    assert values("b", "--superseded") == [7, 8, 9]
    assert values("b", "--superseded", "-m", "val_loss") == [9]


def test_ranks_that_only_posted_points_or_have_left_the_job_are_exported(sqlite_server, out):
    for rank in (0, 1):
        log("a", [{"loss": rank}], rank=rank, world_size=2)
    with observer.Run(id="a", quiet=True) as alone:
        alone.resume(1)
        alone.log({"loss": 0.5})
    sqlite_server.http.post("/runs/a/points", json={"rank": 3, "points": [{"values": {"loss": 3}}]})
    assert [float(row["value"]) for row in csv_rows(out("export", "a"))] == [0, 0.5, 1, 3]


def test_a_failed_export_names_the_cause_and_keeps_the_earlier_file(sqlite_server, refused, tmp_path, monkeypatch):
    log("a", [{"loss": 1}])
    folder = tmp_path / "exports"
    folder.mkdir()
    file = folder / "a.csv"
    file.write_text("earlier")
    assert "no run 'b'" in refused("export", "a", "b")
    assert "no metric 'los'" in refused("export", "a", "-m", "los", "-o", file)
    assert "at rank 3" in refused("export", "a", "--rank", 3)
    assert "No such file" in refused("export", "a", "-o", folder / "absent" / "a.csv")
    assert "Is a directory" in refused("export", "a", "-o", folder)
    assert "no operator step" in refused("export", "a", "-f", "trace")
    series = observer.Client.series

    def deleted_meanwhile(client, *arguments, **options):
        client.delete("a")
        return series(client, *arguments, **options)

    monkeypatch.setattr(observer.Client, "series", deleted_meanwhile)
    assert "no run 'a'" in refused("export", "a", "-o", file)
    assert [path.read_text() for path in folder.iterdir()] == ["earlier"]


def test_a_file_never_gets_another_format_than_its_name_says(sqlite_server, out, refused, tmp_path, monkeypatch):
    log("a", [{"loss": 1}])
    (folder := tmp_path / "exports").mkdir()
    monkeypatch.chdir(folder)
    for name in ("metrics.json", "a.parquet", "a.csv.gz", "a.tsv"):
        assert "pass --format" in refused("export", "a", "-o", name, code=2)
    assert "no directory 'absent/'" in refused("export", "a", "-o", "absent/")
    out("export", "a", "-o", "plain")
    out("export", "a", "-o", "a.txt", "-f", "jsonl")
    assert {path.name: path.read_text()[:4] for path in folder.iterdir()} == {"plain": "run,", "a.txt": '{"ru'}


def test_a_closed_pipe_is_quiet_and_output_is_utf8_in_any_locale(sqlite_server, process):
    log("a", [{"損失": 1 / step} for step in range(1, 20_000)], name="名前")
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    export, listing = process("export", "a", env=env), process("runs", env=env)
    unread = process("show", "a")
    unread.stdout.close()
    assert "損失" in export.stdout.read(100).decode(errors="ignore")
    export.stdout.close()
    assert "名前" in listing.stdout.read().decode()
    assert [(one.wait(), one.stderr.read()) for one in (export, listing, unread)] == [(0, b"")] * 3


def test_memory_does_not_grow_with_the_run(out, tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_POINTS", 1000)
    sizes = {"short": 4000, "long": 32_000}
    peaks = {}
    with server_process() as server:
        for run_id, size in sizes.items():
            with server.run(id=run_id) as run:
                for step in range(size):
                    run.log({"loss": step / 7})
                assert run.flush(60)
        out("export", "short")
        for run_id, size in sizes.items():
            tracemalloc.start()
            out("export", run_id, "-o", tmp_path / "out.csv")
            peaks[run_id] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert [float(row["value"]) for row in csv_rows((tmp_path / "out.csv").read_text())] == [
                step / 7 for step in range(size)
            ]
    assert peaks["long"] < 1.5 * peaks["short"]


def test_a_trace_nests_and_its_lengths_are_the_measured_ones(sqlite_server, out, tmp_path):
    for rank in (0, 1):
        sampling = observer.Sampling(1, operator_ratio=1)
        with observer.Run(id="a", rank=rank, world_size=2, sampling=sampling, quiet=True) as run:
            for _ in run.steps(range(120)):
                with run.operator("outer", type="Block"):
                    for _ in range(2):
                        with run.operator('in"ner', type="Linear"):
                            sum(range(100 + 1000 * rank))
    out("export", "a", "-o", tmp_path / "a.trace.json")
    events = json.loads((tmp_path / "a.trace.json").read_text())["traceEvents"]
    pids = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    starts = []
    for rank in (0, 1):
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == pids[f"a rank {rank}"]]
        steps = [span for span in spans if span["cat"] == "step"]
        assert [span["name"] for span in steps] == [f"step {number}" for number in range(120)]
        starts.append([span["ts"] for span in steps])
        ends = []
        for span in spans:
            start, end = round(span["ts"] * 1000), round(span["ts"] * 1000) + round(span["dur"] * 1000)
            ends = [open_end for open_end in ends if open_end > start]
            assert len(ends) == ("step", "phase", "operator").index(span["cat"])
            assert all(end <= open_end for open_end in ends)
            ends.append(end)
        operators = [span for span in spans if span["cat"] == "operator"]
        assert [(span["name"], span["args"]["calls"]) for span in operators[:2]] == [("outer", 1), ('in"ner', 2)]
        for item in sqlite_server.client.operators("a", rank=rank).items:
            mean_us = np.mean([span["dur"] for span in operators if span["name"] == item.name])
            assert mean_us == pytest.approx(item.seconds * 1e6, abs=0.01)
    assert starts[0] == starts[1]
