"""What the quick rules see: a run's row and a few summaries. A scrape has these for every live run."""

from typing import NamedTuple

import msgspec
from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from observer_server.store.catalog import Entry
from observer_server.store.runs import StoredRun
from observer_server.store.summary import Summary


class FindingSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OBSERVER_", env_ignore_empty=True)

    stall_after_s: float = Field(default=300.0, gt=0, allow_inf_nan=False)
    """No shorter pause is a stall."""


class Rhythm(msgspec.Struct, omit_defaults=True):
    """The pauses that are normal for a run."""

    longest_pause_s: float = 0.0
    longest_timers_s: dict[str, float] = {}
    last_logged: float | None = None
    """When any metric last got a value, by the server's clock."""
    skew_s: float | None = None
    """The server's clock less the writer's."""


class Vitals(NamedTuple):
    run: StoredRun
    losses: dict[str, Summary]
    """The objective, and the metrics that are named like a loss."""
    rhythm: Rhythm
    now: float
    settings: FindingSettings
    other_non_finite_losses: list[Entry]
    """Those that `losses` omits, such as the losses of other ranks."""
