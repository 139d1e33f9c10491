"""Redacts every field of a record before it is encoded. A new field or record kind is covered without being listed."""

from collections.abc import Callable
from typing import Any

import msgspec

from observer.redaction.names import NameTable, redact_name
from observer.redaction.structures import redact_value

# Requests and directories are addressed by these, and they hold only ASCII letters, digits and `._-`.
_ID_FIELDS = frozenset({"run", "journal", "kind"})
# These hold names, which say nothing of their neighbours: a metric called `password` keeps its value.
_LABEL_FIELDS = frozenset({"project", "name", "group", "host", "metric", "removed", "open_timers", "dropped"})
# These hold names that data is grouped by, which must also stay distinct.
_KEY_FIELDS = frozenset({"names", "path", "body"})
_NUMBER_TYPES = frozenset({int, float, bool, bytes, type(None)})


def redact_record[S: msgspec.Struct](record: S, names: NameTable) -> S:
    """Return `record` without secrets. `names` is the table of the journal that it is for."""
    changes = {}
    for field in record.__struct_fields__:
        value = getattr(record, field)
        if type(value) in _NUMBER_TYPES or field in _ID_FIELDS:
            continue
        if field in _KEY_FIELDS or (field == "name" and hasattr(record, "body")):
            redacted = _map_strings(value, names.redact)
        elif field in _LABEL_FIELDS:
            redacted = _map_strings(value, redact_name)
        else:
            redacted = _redact_field(value, names)
        if redacted != value:
            changes[field] = redacted
    return msgspec.structs.replace(record, **changes) if changes else record


def _redact_field(value: Any, names: NameTable) -> Any:
    if isinstance(value, msgspec.Struct):
        return redact_record(value, names)
    if isinstance(value, list | tuple) and value and isinstance(value[0], msgspec.Struct):
        return [redact_record(item, names) for item in value]
    return redact_value(msgspec.to_builtins(value, builtin_types=(bytes,), str_keys=True))


def _map_strings(value: Any, redact: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        return type(value)([item if type(item) in _NUMBER_TYPES else _map_strings(item, redact) for item in value])
    if isinstance(value, dict):
        return {_map_strings(key, redact): _map_strings(item, redact) for key, item in value.items()}
    if isinstance(value, msgspec.Raw):
        return msgspec.Raw(msgspec.msgpack.encode(_map_strings(msgspec.msgpack.decode(value), redact)))
    return value
