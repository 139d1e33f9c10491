"""Runs' configurations, kept apart from the row that every batch rewrites."""

import contextlib
import zlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import bindparam, select

from observer.config import plain_config
from observer.journal.records import Config
from observer_server.store import schema
from observer_server.store.database import Transaction, in_lists, upsert
from observer_server.store.journals import StoredJournal
from observer_server.store.lookups import Lookup
from observer_server.store.runs import StoredRun

# Each journal's own latest config is a sample of this kind at position 0, which no record takes.
_SAMPLE_KIND = "config"
# Stands for all journals that release 0.1.0 stored, which kept only the merged config.
_MERGED_JOURNAL = 0

_c, _s = schema.configs.c, schema.samples.c
_OF_KIND = (_s.run_id == bindparam("run")) & (_s.kind == bindparam("kind"))
_PROCESS_CONFIGS = Lookup(select(_s.body).where(_OF_KIND), _s.journal, _s.position)


def store_config(db: Transaction, run: StoredRun, journal: StoredJournal, config: Config) -> None:
    """Store a journal's config, and merge it into the run's. Raises `ValueError` if either is over a limit."""
    config = msgspec.structs.replace(config, values=plain_config(config.values))
    if not run.digest.has_process_configs:
        run.digest.has_process_configs = True
        if run.digest.journals > 1 and (merged := load_configs(db, [run.id]).get(run.id)):
            _save_process_config(db, run.id, _MERGED_JOURNAL, 0, Config(0.0, merged))
    _save_process_config(db, run.id, journal.number, journal.rank, config)
    if config.time >= run.digest.rerun_start:
        _merge_config(db, run.id, config)


def load_process_config(db: Transaction, run: StoredRun, journal: StoredJournal) -> dict[str, Any]:
    is_merged = journal.digest.point_counts is None
    if is_merged and not run.digest.has_process_configs:
        return load_configs(db, [run.id]).get(run.id, {})
    found = _load_process_configs(db, run.id, [_MERGED_JOURNAL if is_merged else journal.number])
    return found[0].values if found else {}


def restore_process_configs(db: Transaction, run_id: str, journals: Sequence[StoredJournal], *, replace: bool) -> None:
    """Merge these journals' configs into the run's, or with `replace` into an empty one."""
    if replace:
        upsert(db, schema.configs, {"run_id": run_id, "time": 0.0, "data": msgspec.msgpack.encode({})})
    found = _load_process_configs(db, run_id, [journal.number for journal in journals])
    for config in sorted(found, key=attrgetter("time")):
        # Ingest has already counted a config that takes the run's over a limit.
        with contextlib.suppress(ValueError):
            _merge_config(db, run_id, config)


def _save_process_config(db: Transaction, run_id: str, journal: int, rank: int, config: Config) -> None:
    key = {"run_id": run_id, "kind": _SAMPLE_KIND, "journal": journal, "position": 0}
    unused = {"name": "", "epoch": 0, "step": 0, "time_ms": 0, "marker": 0, "odds": 0.0}
    upsert(
        db, schema.samples, {**key, **unused, "rank": rank, "body": zlib.compress(msgspec.msgpack.encode(config), 3)}
    )


def _load_process_configs(db: Transaction, run_id: str, journals: Sequence[int]) -> list[Config]:
    rows = _PROCESS_CONFIGS.rows(db, {"run": run_id, "kind": _SAMPLE_KIND}, [(journal, 0) for journal in journals])
    return [msgspec.msgpack.decode(zlib.decompress(body), type=Config) for (body,) in rows]


def _merge_config(db: Transaction, run_id: str, config: Config) -> None:
    """Processes add to each other's keys, and the later setting of a key wins whichever arrives first.

    Raises `ValueError` if the result is over a limit.
    """
    row = db.execute(select(_c.time, _c.data).where(_c.run_id == run_id)).first()
    time, stored = (row.time, msgspec.msgpack.decode(row.data)) if row else (0.0, {})
    if config.time >= time:
        removed = set(config.removed)
        merged = {key: value for key, value in stored.items() if key not in removed} | config.values
    else:
        merged = config.values | stored
    data = msgspec.msgpack.encode(plain_config(merged))
    if row is None or data != row.data or config.time > time:
        upsert(db, schema.configs, {"run_id": run_id, "time": max(time, config.time), "data": data})


def load_configs(db: Transaction, run_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    rows = (
        row for some in in_lists(run_ids) for row in db.execute(select(_c.run_id, _c.data).where(_c.run_id.in_(some)))
    )
    return {run_id: msgspec.msgpack.decode(data) for run_id, data in rows}
