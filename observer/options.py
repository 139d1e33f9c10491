"""Validates the options that `Run` and the integrations share."""

from typing import Any

from observer.best import Objective
from observer.config import plain_config
from observer.limits import MAX_MARKER, check_id, check_integer, check_name
from observer.pruning import Pruning
from observer.sampling import Sampling

_OPTION_TYPES: dict[str, type] = {"objective": Objective, "sampling": Sampling, "pruning": Pruning, "token": str}


def check_option(name: str, value: Any) -> Any:
    """Return the normalized value of option `name`. Raise `TypeError` or `ValueError` if it is invalid."""
    match name:
        case "name" | "group" if value is not None:
            return check_name(value, name)
        case "id" if value is not None:
            return check_id(value)
        case "marker":
            return check_integer(value, name, -MAX_MARKER, MAX_MARKER)
        case "config":
            return plain_config(value)
        case "objective" if isinstance(value, str):
            return Objective(value)
        case "reporters":
            value = list(value)
            for reporter in value:
                if isinstance(reporter, type) or not callable(getattr(reporter, "report", None)):
                    raise TypeError(f"a reporter must be an object with report(events), got {reporter!r}")
    if value is not None and not isinstance(value, _OPTION_TYPES.get(name, object)):
        raise TypeError(f"{name} must be {_OPTION_TYPES[name].__name__} or None, not {type(value).__name__}")
    return value
