"""Keeps a trainer's settings current in a run's config, without reverting a value that the user set."""

import copy
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from observer.config import plain_config
from observer.guard import Guard
from observer.run import Run


class TrainerSettings:
    """The config values that trainers wrote. Every other value is the user's."""

    def __init__(self) -> None:
        self.known_keys: set[str] = set()
        """The keys of all settings so far, also where the user's value took precedence."""
        self._written: dict[str, tuple[Any, Any]] = {}
        """Each value, and a copy that reveals a change inside it."""

    def is_user_value(self, run: Run, key: str) -> bool:
        """Deleting a trainer's value also counts as setting it."""
        if key not in self._written:
            return key in run.config
        value, snapshot = self._written[key]
        # In lists, a NaN equals itself.
        return key not in run.config or run.config[key] is not value or [value] != [snapshot]

    def release(self, run: Run, key: str) -> None:
        """Let a trainer replace the key's current value."""
        if key in run.config:
            self._written[key] = run.config[key], copy.deepcopy(run.config[key])

    def record(self, run: Run, settings: object, guard: Guard, *, from_user: bool = False) -> None:
        """Replace what trainers wrote earlier. With `from_user`, replace any value."""
        values = _convert_each(settings, guard)
        if not from_user:
            self.known_keys.update(values)
            values = {key: value for key, value in values.items() if not self.is_user_value(run, key)}
        run.config.update(values)
        for key, value in values.items():
            if from_user:
                self._written.pop(key, None)
            else:
                self._written[key] = value, copy.deepcopy(value)


settings_by_run: WeakKeyDictionary[Run, TrainerSettings] = WeakKeyDictionary()
"""Has each run that an integration has used, since several callbacks may share one."""


def _convert_each(settings: object, guard: Guard) -> dict[str, Any]:
    """A setting that cannot be recorded costs only itself."""
    try:
        return plain_config(settings)
    except Exception:
        if not isinstance(settings, Mapping):
            raise
    values = {}
    for key, value in settings.items():
        with guard:
            values.update(plain_config({key: value}))
    return values
