"""Pins a release's stored keys and pickles: `python -m tests.formats.pin VERSION`, with all trainers installed.

Run it once for each release, and never over a released version's directory.
"""

import importlib
import json
import pickle
import sys
from pathlib import Path

import msgspec
from msgspec import inspect

import observer
from observer import commands, distributions, gradients, kernels, operators, state
from observer.journal import records
from observer.stats import slice_windows
from observer_server.prometheus import assessor
from observer_server.store import catalog, journals, runs, summary

PINNED_DIRECTORY = Path(__file__).parent / "pinned"

# The labels are keys of the pinned files, so they stay when a class is renamed.
STORED_TYPES = {
    "record/header": records.Header,
    "record/keys": records.Keys,
    "record/config": records.Config,
    "record/sample": records.Sample,
    "record/heartbeat": records.Heartbeat,
    "record/timers": records.Timers,
    "record/resume": records.Resume,
    "record/end": records.End,
    "sample/distribution": distributions.DistributionWindow,
    "sample/gradients": gradients.GradientReading,
    "sample/layer_sketches": gradients.LayerSketch,
    "sample/kernels": kernels.KernelProfile,
    "sample/operators": operators.OperatorProfile,
    "sample/slices": slice_windows.SliceWindow,
    "command/sampling": commands.SetSampling,
    "command/capture": commands.Capture,
    "command/prune": commands.Prune,
    "column/assessment": assessor.Assessment,
    "column/journal_digest": journals.JournalDigest,
    "column/run_digest": runs.RunDigest,
    "column/series_summary": summary.Summary,
    "column/settled_summary": catalog.Settled,
    "checkpoint/run_state": state.RunState,
}

TRAINER_CALLBACKS = {
    "huggingface": "ObserverCallback",
    "keras": "ObserverCallback",
    "lightgbm": "ObserverCallback",
    "lightning": "ObserverLogger",
    "xgboost": "ObserverCallback",
}

OBJECTIVE = observer.Objective("score", mode="max", tolerance=0.25, patience=3, decay=0.5)
SAMPLING = observer.Sampling(3, 2, 1, operator_ratio=5, skip_iters=1, seed=7)
PRUNING = observer.Pruning(100)
RUN_OPTIONS = {"group": "sweep", "objective": OBJECTIVE, "sampling": SAMPLING, "pruning": PRUNING, "quiet": True}


def describe_stored_keys(stored_type):
    """Map the path of each struct within `stored_type` to its encoding and its keys, in order, with their defaults."""
    descriptions = {}

    def visit(node, path):
        if isinstance(node, inspect.StructType | inspect.NamedTupleType):
            descriptions[path] = {
                "positional": getattr(node, "array_like", True),
                "tag": [getattr(node, "tag_field", None), getattr(node, "tag", None)],
                "keys": [[field.encode_name, *get_default(field)] for field in node.fields],
            }
            for field in node.fields:
                visit(field.type, f"{path}.{field.encode_name}")
            return
        children = [getattr(node, name, None) for name in ("type", "item_type", "value_type")]
        for child in (*children, *getattr(node, "types", ()), *getattr(node, "item_types", ())):
            if child is not None:
                visit(child, path)

    visit(inspect.type_info(stored_type), "$")
    return descriptions


def get_default(field):
    """An empty list for a required field. Defaults are stored data too, because an omitted key stands for one."""
    if field.required:
        return []
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return [None if isinstance(default, msgspec.Struct) else json.loads(msgspec.json.encode(default))]


def pin_release(directory):
    directory.mkdir(parents=True, exist_ok=True)
    lines = [
        f"{json.dumps(f'{label} {path}')}: {json.dumps(description)}"
        for label, stored_type in STORED_TYPES.items()
        for path, description in describe_stored_keys(stored_type).items()
    ]
    (directory / "stored_keys.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    run = observer.Run("pinned", id="pickled", **RUN_OPTIONS)
    for _ in run.steps(range(3)):
        run.log({"score": 0.75})
    candidates = observer.Candidates(decay=0.5)
    candidates.update("first", 2.0)
    candidates.update("second", 1.0)
    checkpoint = {"run": run, "state": run.state_dict(), "best": run.best, "options": RUN_OPTIONS}
    (directory / "checkpoint.pickle").write_bytes(pickle.dumps({**checkpoint, "candidates": candidates}))
    for trainer, class_name in TRAINER_CALLBACKS.items():
        callback_class = getattr(importlib.import_module(f"observer.integrations.{trainer}"), class_name)
        (directory / f"{trainer}.pickle").write_bytes(pickle.dumps(callback_class("pinned", **RUN_OPTIONS)))


if __name__ == "__main__":
    from unittest import mock

    # A pickled run holds its header, which must say nothing about this machine.
    with (
        mock.patch.dict("os.environ", OBSERVER_DISABLED="1", KERAS_BACKEND="torch"),
        mock.patch("observer.run.home.host_name", return_value="host"),
        mock.patch("observer.run.pid_space", return_value=""),
    ):
        pin_release(PINNED_DIRECTORY / sys.argv[1])
