"""A run's configuration: whatever the user has, as plain JSON types with secrets masked."""

import contextlib
import enum
import math
import os
import re
import sys
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import msgspec

from observer.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, escape_invalid_characters
from observer.redaction.structures import redact_value
from observer.values import is_missing

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def plain_config(config: object) -> dict[str, Any]:
    """Raises `TypeError` or `ValueError` if it is no mapping of any kind, or is over a limit."""
    plain: dict[str, Any] = redact_value(_Converter().convert(_as_settings(config), 0))
    if len(msgspec.json.encode(plain)) > MAX_CONFIG_BYTES:
        raise _too_large()
    return plain


def _too_large() -> ValueError:
    return ValueError(f"config is over the limit of {MAX_CONFIG_BYTES:,} bytes as JSON")


class _Converter:
    def __init__(self) -> None:
        self._remaining_bytes = MAX_CONFIG_BYTES

    def _reserve_bytes(self, byte_count: int) -> None:
        """Count a lower bound of the size as JSON, so that a huge config is refused before it has all been walked."""
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise _too_large()

    def convert(self, value: Any, depth: int) -> Any:
        self._reserve_bytes(2)
        if isinstance(value, enum.Enum):
            return self.convert(value.value if isinstance(value.value, str) else value.name, depth)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if -(2**63) <= value < 2**64 else str(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, str | os.PathLike):
            text = os.fsdecode(value)
            self._reserve_bytes(len(text))
            return escape_invalid_characters(text)
        if is_missing(value) and not getattr(value, "shape", ()):
            return None
        if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
            return f"{value.__module__}.{value.__qualname__}"
        shape = getattr(value, "shape", ()) if hasattr(type(value), "__array__") else ()
        if math.prod(size or 1 for size in shape) > MAX_CONFIG_BYTES // 2:
            raise _too_large()
        if hasattr(type(value), "tolist"):
            listed = value.tolist()
            return str(value) if hasattr(listed, "shape") else self.convert(listed, depth)
        container = _as_container(value)
        if container is None:
            # An address differs in every process, and would show as a change between runs.
            return self.convert(_ADDRESS.sub("", str(value)), depth)
        if depth >= MAX_CONFIG_DEPTH:
            raise ValueError(f"config nests deeper than {MAX_CONFIG_DEPTH} levels, or contains itself")
        if not isinstance(container, Mapping):
            return [self.convert(item, depth + 1) for item in container]
        return {str(self.convert(key, depth + 1)): self.convert(item, depth + 1) for key, item in container.items()}


def _as_settings(config: Any) -> Mapping[Any, Any]:
    """As a whole config, but not inside one, any object, class or module stands for its public attributes."""
    container = {} if config is None else None if isinstance(config, type) else _as_container(config)
    if isinstance(container, Mapping):
        return container
    if container is None and hasattr(config, "__dict__") and not hasattr(config, "shape"):
        holders = (*reversed((config if isinstance(config, type) else type(config)).__mro__[:-1]), config)
        found = {name: value for holder in holders for name, value in vars(holder).items()}
        if settings := {name: value for name, value in found.items() if _is_setting(name, value)}:
            return settings
    raise TypeError(f"config must be a dict, a namespace, a dataclass or the like, not {type(config).__name__}")


def _is_setting(name: str, value: object) -> bool:
    # Functions and properties have `__get__`. A module's imports are no settings, least of all the environment.
    is_import = isinstance(value, ModuleType) or value is os.environ
    return not name.startswith("_") and not hasattr(type(value), "__get__") and not is_import


def _as_container(value: Any) -> Mapping[Any, Any] | list[Any] | None:
    kind = type(value)
    if kind.__module__.startswith("omegaconf."):
        return _omegaconf_entries(value)
    if isinstance(value, Mapping):
        return value
    for method in ("to_dict", "flag_values_dict"):
        if callable(getattr(kind, method, None)):
            return dict(getattr(value, method)())
    if hasattr(kind, "model_fields") and hasattr(kind, "__iter__"):
        # A pydantic model yields its extra fields too.
        return _as_container(value.root) if getattr(kind, "__pydantic_root_model__", False) else dict(value)
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name, None) for field in kind.__attrs_attrs__}
    for attribute in ("__dataclass_fields__", "__fields__", "__struct_fields__", "_fields"):
        if hasattr(kind, attribute):
            return {name: getattr(value, name) for name in getattr(kind, attribute) if hasattr(value, name)}
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if any(base.__name__ in ("Namespace", "SimpleNamespace") for base in kind.__mro__):
        return dict(vars(value))
    return None


def _omegaconf_entries(config: Any) -> dict[Any, Any] | list[Any]:
    """Interpolations are resolved. One that cannot be, like a value that is still missing, stays as it is written."""
    omegaconf = sys.modules["omegaconf"]
    entries: dict[Any, Any] | list[Any] = omegaconf.OmegaConf.to_container(config)
    for key in list(entries) if isinstance(entries, dict) else range(len(entries)):
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            entries[key] = config[key]
    return entries


class RunConfig(MutableMapping[str, Any]):
    """`run.config`: a dict whose changes are recorded. It reads back what was given; only the record is masked."""

    def __init__(self, record: Callable[[dict[str, Any], list[str]], None]) -> None:
        self._record = record
        self._values: dict[str, Any] = {}
        self._recorded: dict[str, Any] = {}
        self._removed: set[str] = set()

    def replace(self, config: object) -> None:
        values = dict(_as_settings(config))
        plain = plain_config(values)
        self._values = values
        if msgspec.msgpack.encode(plain) != msgspec.msgpack.encode(self._recorded):
            self._removed = (self._removed | self._recorded.keys()) - plain.keys()
            self._recorded = plain
            self._record(plain, sorted(self._removed))

    def record_nested_changes(self) -> None:
        self.replace(self._values)

    def update(self, other: Any = (), /, **more: Any) -> None:
        is_pairs = type(other) in (list, tuple) or isinstance(other, Iterator | ItemsView)
        self.replace({**self._values, **(dict(other) if is_pairs else _as_settings(other)), **more})

    def __setitem__(self, key: str, value: Any) -> None:
        self.replace({**self._values, key: value})

    def __delitem__(self, key: str) -> None:
        remaining = dict(self._values)
        del remaining[key]
        self.replace(remaining)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._recorded)
