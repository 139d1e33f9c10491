"""Runs and their rankings."""

from typing import Any, Literal

import msgspec

from observer.best import Mode, Objective
from observer.results.wire import Number
from observer.sampling import Sampling

Status = Literal["running", "finished", "failed", "interrupted", "pruned", "lost"]


class RunBest(msgspec.Struct):
    metric: str
    value: float
    step: int


class RunInfo(msgspec.Struct, kw_only=True):
    id: str
    project: str
    name: str | None
    group: str | None
    status: Status
    error: str | None
    steps: int
    world_size: int
    created: float
    last_seen: float
    objective: Objective
    best: RunBest | None
    config: dict[str, Any]
    dropped: dict[str, int]
    step_seconds: Number | None
    """The mean over all net samples."""
    sampling: Sampling | None
    """None means automatic."""
    overhead: Number | None
    """The share of wall time that observing cost, as the run measured it."""
    sort_value: Number | None = None
    """In a list sorted by a metric, this run's figure."""


class RunPage(msgspec.Struct):
    items: list[RunInfo]
    next: str | None
    warnings: list[str] = []
    """One for each local journal that cannot be read, whose run is therefore missing or out of date."""


class ProjectInfo(msgspec.Struct):
    name: str
    runs: int


class Leader(msgspec.Struct):
    id: str
    name: str | None
    value: float
    step: int


class Leaderboard(msgspec.Struct):
    metric: str
    mode: Mode
    items: list[Leader]


class Rejection(msgspec.Struct):
    field: str
    error: str


class Written(msgspec.Struct):
    accepted: int
    rejected: list[Rejection]
    """The first hundred; `dropped` on the run counts them all."""
    duplicate: bool = False
