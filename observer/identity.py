"""Which run and rank a process is."""

import itertools
import os
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

from observer import launch, workers
from observer.guard import Guard
from observer.limits import MAX_RANK, check_id, check_integer

_ID_BYTES = 6


class Identity(NamedTuple):
    id: str
    rank: int
    world_size: int


class _Process:
    """What this process has opened so far."""

    def __init__(self) -> None:
        self.opened_a_run = False
        self.counters: dict[tuple[str, str | None], Iterator[int]] = {}
        self.guard = Guard()


_process = _Process()


def resolve_identity(
    given_id: str | None, project: str, name: str | None, rank: int | None, world_size: int | None
) -> Identity:
    is_standalone = world_size == 1
    # `torch.multiprocessing.spawn` sets no variable, and its workers would all write to a shared id as rank 0.
    process_group = launch.read_process_group() if rank is None and world_size is None else None
    has_shared_id = process_group and (given_id or get_environment_run_id(process_group[1]))
    if process_group and has_shared_id and launch.read_world_size(os.environ) is None:
        rank, world_size = process_group
    if rank is None:
        rank = 0 if is_standalone else launch.read_rank(os.environ)
    if rank is None:
        # A guessed rank would merge its curves with those of the rank that has this number.
        run_id = os.urandom(_ID_BYTES).hex()
        message = (
            f"the rank of this process on node NODE_RANK={os.environ.get('NODE_RANK')} is unknown, so it records "
            f"into its own run {run_id}; set RANK or LOCAL_WORLD_SIZE, or pass `rank`"
        )
        _process.guard.warn_once("rank", message)
        return Identity(run_id, 0, 1)
    rank = check_integer(rank, "rank", 0, MAX_RANK)
    if world_size is None:
        world_size = launch.read_world_size(os.environ)
    world_size = check_integer(rank + 1 if world_size is None else world_size, "world_size", rank + 1, MAX_RANK + 1)
    if given_id is None:
        given_id = get_environment_run_id(world_size)
    if given_id is None and not is_standalone:
        # Counted by name, so that a run which only some ranks open does not shift the ids of the others.
        run_index = next(_process.counters.setdefault((project, name), itertools.count()))
        if world_size > 1:
            given_id = _id_from_launch(project, name, world_size, run_index)
    run_id = os.urandom(_ID_BYTES).hex() if given_id is None else check_id(given_id)
    _process.opened_a_run = True
    if os.environ.get("OBSERVER_RUN_ID"):
        workers.mark_run_id_taken()
    return Identity(run_id, rank, world_size)


def get_environment_run_id(world_size: int = 1) -> str | None:
    """The id that `OBSERVER_RUN_ID` gives this process's next run. It names one run, and no trial of a pool."""
    run_id = os.environ.get("OBSERVER_RUN_ID")
    if not run_id or _process.opened_a_run or workers.is_run_id_taken_by_parent():
        return None
    return None if world_size == 1 and workers.is_in_pool_worker() else run_id


def _id_from_launch(project: str, name: str | None, world_size: int, run_index: int) -> str | None:
    if launch.is_self_launched(os.environ):
        headers = [header for header in launch.find_launcher_runs() if (header.project, header.name) == (project, name)]
        if run_index < len(headers):
            return headers[run_index].run
    key = launch.launch_key(os.environ, world_size, launch.launcher_process)
    if key is None:
        message = (
            f"nothing tells this launch of {world_size} ranks from another, so each rank is a run of its own; "
            "to join them, set OBSERVER_RUN_ID to the same new value on all"
        )
        _process.guard.warn_once("launch", message)
        return None
    return blake2b(ascii([key, project, name, run_index]).encode(), digest_size=_ID_BYTES).hexdigest()
