"""Stored keys and pickle paths of each release still mean what they meant.

msgspec ignores unknown keys, so a renamed field would lose its stored values with no error.
"""

import json
import pickle

import pytest

import observer
from tests.formats import pin

pytestmark = pytest.mark.parametrize("release", sorted(pin.PINNED_DIRECTORY.iterdir()), ids=lambda path: path.name)


def test_stored_keys_keep_names_order_and_defaults(release):
    pinned_structs = json.loads((release / "stored_keys.json").read_text())
    assert len(pinned_structs) >= 23
    for location, pinned in pinned_structs.items():
        label, path = location.split()
        current = pin.describe_stored_keys(pin.STORED_TYPES[label])[path]
        key_count = len(pinned["keys"])
        assert {**current, "keys": current["keys"][:key_count]} == pinned, location
        assert [key for key, *default in current["keys"][key_count:] if not default] == [], location


def test_pickled_checkpoint_loads_and_resumes(release):
    checkpoint = pickle.loads((release / "checkpoint.pickle").read_bytes())
    assert checkpoint["options"] == pin.RUN_OPTIONS
    assert checkpoint["best"] == observer.Best(0.75, 0)
    assert (checkpoint["run"].id, checkpoint["run"].objective) == ("pickled", pin.OBJECTIVE)
    checkpoint["candidates"].update("third", 1.5)
    assert checkpoint["candidates"].best == ("second", 1.0)

    checkpoint["run"].log({"score": 9.0})
    with observer.Run("pinned", state=checkpoint["state"], **checkpoint["options"]) as run, run.step() as step:
        assert (run.id, step.number, run.best) == ("pickled", 3, checkpoint["best"])
    with observer.Client() as client:
        assert client.metrics("pickled") == []
