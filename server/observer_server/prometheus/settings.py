"""What /metrics exports. Each is an environment variable: OBSERVER_METRICS_ and its name in capitals."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from observer_server.api.parameters import Name
from observer_server.store.runs import LOST_AFTER_S


def _split(names: Any) -> Any:
    if not isinstance(names, str):
        return names
    if names.lstrip().startswith("["):
        return json.loads(names)
    return [name.strip() for name in names.split(",") if name.strip()]


class MetricsSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OBSERVER_METRICS_", env_ignore_empty=True, allow_inf_nan=False)

    names: Annotated[list[Name], NoDecode, BeforeValidator(_split)] = Field(default=["loss"], max_length=100)
    """The logged metrics to export: separated by commas, or a JSON list."""
    grace_s: float = Field(default=900.0, ge=2 * LOST_AFTER_S)
    """How long a run is exported after it was last heard from. It must outlast the wait for `lost`."""
    max_series: int = Field(default=100_000, ge=20)
    refresh_s: float = Field(default=15.0, gt=0)
    """The least time between two assessments of a run."""
