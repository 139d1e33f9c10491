"""The corpus goes through each path from a job to the journal or the store, whose raw bytes are then searched."""

import argparse
import contextlib
import logging

import msgspec
import numpy as np
import pytest

import observer
from observer.journal import records
from observer.journal.redaction import redact_record
from observer.redaction.names import NameTable
from tests.redaction import corpus
from tests.redaction.corpus import CANARY, PASSWORD


def read_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def open_run(**options):
    return observer.Run(sampling=observer.Sampling(1, operator_ratio=1), **options)


def record_errors(texts):
    for text in texts:
        with contextlib.suppress(RuntimeError), open_run():
            raise RuntimeError(text)


def record_labels(texts):
    for text in texts:
        with observer.Run(text, name=text, group=text, objective=text) as run:
            run.log({text: 1.0})


def record_config_values(texts):
    open_run(config={"texts": [{"text": text} for text in texts]}).close()


def record_config_keys(texts):
    with open_run() as run:
        run.config = argparse.Namespace(**dict.fromkeys(texts))
        run.config = {}


def record_metrics(texts):
    with open_run() as run:
        run.log(dict.fromkeys(texts, 1.0))


def record_timers(texts):
    with open_run() as run:
        for text in texts:
            with run.timer(text):
                run.flush()


def record_operators(texts):
    with open_run() as run, run.step():
        for text in texts:
            with run.operator(text, type=text, phase=text):
                pass


def record_distributions(texts):
    with open_run() as run:
        for text in texts:
            run.log_distribution(text, [1.0, 2.0])


def record_slices(texts):
    with open_run() as run:
        run.log_slices(dict.fromkeys(texts, np.arange(4)), np.arange(4))


def record_notes(texts):
    with open_run() as run:
        run._session.samples.record("custom", {"notes": texts}, step=0, now=1.0, marker=0)


def record_modules(texts):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential()
    model._modules.update({text: torch.nn.Linear(1, 1) for text in texts if "\n" not in text})
    with open_run() as run:
        run.watch(model)
        with run.step():
            model(torch.ones(1)).backward()
        run.capture()
        with run.step():
            for text in texts:
                with torch.profiler.record_function(text):
                    pass


PATHS = [
    record_errors,
    record_labels,
    record_config_values,
    record_config_keys,
    record_metrics,
    record_timers,
    record_operators,
    record_distributions,
    record_slices,
    record_notes,
    pytest.param(record_modules, marks=pytest.mark.frameworks),
]


@pytest.mark.parametrize("record", PATHS)
def test_journal_and_summary_hold_no_secret(record, data_dir, capsys, caplog):
    record(corpus.SECRET_TEXTS + corpus.ORDINARY_TEXTS)
    stored = read_files(data_dir)
    assert CANARY.encode() not in stored
    assert CANARY not in capsys.readouterr().err + caplog.text
    assert [text for text in corpus.ORDINARY_TEXTS if text.encode() not in stored] == []


def test_secret_in_structured_config_is_not_journalled(data_dir):
    open_run(config={"values": corpus.SECRET_VALUES}).close()
    assert CANARY.encode() not in read_files(data_dir)


def test_secret_at_end_of_long_error_is_not_journalled(data_dir):
    record_errors([f"{'x' * length} postgresql://app:{PASSWORD}@db" for length in range(1950, 1975, 4)])
    assert CANARY.encode() not in read_files(data_dir)


def test_warnings_hold_no_secret(caplog):
    with caplog.at_level(logging.WARNING), open_run(quiet=True) as run:
        run.log(dict.fromkeys(corpus.SECRET_TEXTS[:90], "text"))
    assert len(caplog.records) == 90
    assert CANARY not in caplog.text


def test_destination_is_redacted():
    header = records.Header(run="r", journal="j", project="p", started=1.0, destination=f"http://h/token={PASSWORD}")
    assert b"http://h/token=***" in records.encode(header)


def test_new_record_kind_is_redacted():
    class Environment(msgspec.Struct):
        command: list[str]
        variables: dict[str, str]

    record = Environment(["train.py", "--token", PASSWORD], {"HF_TOKEN": PASSWORD, "LANG": "C"})
    expected = Environment(["train.py", "--token", "***"], {"HF_TOKEN": "***", "LANG": "C"})
    assert redact_record(record, NameTable()) == expected


def test_metrics_that_differ_only_in_secrets_stay_separate(sqlite_server):
    first, second = (f"latency redis://:{PASSWORD}{index}@cache" for index in range(2))
    with sqlite_server.run(id="r", objective=second) as run:
        run.log({first: 1.0, "password": 3.0})
        run.log({second: 2.0})
    client = sqlite_server.client
    stored = {metric.name: client.series("r", metric.name).value.tolist() for metric in client.metrics("r")}
    assert stored == {"latency redis://:***@cache #2": [1.0], "latency redis://:***@cache": [2.0], "password": [3.0]}
    assert client.run("r").best.value == 2.0


def test_json_writes_store_no_secret(sqlite_server, data_dir):
    texts = corpus.SECRET_TEXTS + corpus.ORDINARY_TEXTS
    for index, text in enumerate(texts):
        labels = dict.fromkeys(["project", "name", "group", "objective"], text)
        sqlite_server.http.post(
            "/runs", json={"id": f"r{index}", "config": {text: [text]}, **labels}
        ).raise_for_status()
        body = {"points": [{"values": {text: 1.0}}], "status": "failed", "error": text}
        sqlite_server.http.post(f"/runs/r{index}/points", json=body).raise_for_status()
    runs = list(sqlite_server.client.runs())
    assert {run.best.value for run in runs} == {1.0}
    assert {run.error for run in runs} & {run.name for run in runs} >= set(corpus.ORDINARY_TEXTS)
    assert CANARY.encode() not in read_files(data_dir)


def test_tensorboard_import_stores_no_secret(sqlite_server, data_dir, tmp_path, command, monkeypatch):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    texts = corpus.SECRET_TEXTS + corpus.ORDINARY_TEXTS
    config = {f"setting_{index}": text for index, text in enumerate(texts)}
    scalars = {"value": [{"tag": text, "simple_value": 1.0} for text in texts]}
    directory = tmp_path / "logs" / f"lr=1,token={PASSWORD}"
    directory.mkdir(parents=True)
    with open(directory / "events.out.tfevents.1.host", "wb") as file:
        for summary in (hparams_pb(config), scalars):
            RecordWriter(file).write(Event(wall_time=1e9, summary=summary).SerializeToString())
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    for _ in range(2):
        outcome = command("import", "tensorboard", tmp_path / "logs", "--url", sqlite_server.url)
        assert outcome.code == 0
        assert CANARY not in outcome.out + outcome.err
    [run] = sqlite_server.client.runs()
    assert [metric.count for metric in sqlite_server.client.metrics(run.id)] == [1] * len(texts)
    assert set(sqlite_server.client.run(run.id).config.values()) >= set(corpus.ORDINARY_TEXTS)
    assert CANARY.encode() not in read_files(data_dir)
