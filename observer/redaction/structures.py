"""Redacts plain JSON values, in which a key or a neighbouring item can say that a value is a secret."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from observer.redaction.classifier import is_secret, is_secret_argument, is_secret_pair, is_secret_text
from observer.redaction.formats import find_command_secrets
from observer.redaction.names import NameTable
from observer.redaction.patterns import MASK, compile_pattern
from observer.redaction.text import redact_text

_OPTION = r"--?[A-Za-z][\w.-]{0,99}"
_ASSIGNED_ARGUMENT = r"(?s)(--?[A-Za-z][\w.-]{0,99}|[A-Z][A-Z0-9_]{0,99}(?!=\S*\s+\S*[-=.]))=(.+)"
_NAME_FIELD = r"(?i)(?:parameter|env|header)?_?(?:name|key)|header|env|variable"
_VALUE_FIELD = r"(?i)(?:parameter|env|header)?_?val(?:ue)?s?|default"


def redact_value(value: Any) -> Any:
    """Return a copy of `value` with the secrets in its strings, keys and containers replaced by `***`."""
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, dict):
        return _redact_dict(value)
    if isinstance(value, list | tuple):
        return _redact_list(value)
    return value


def _redact_dict(entries: dict[str, Any]) -> dict[str, Any]:
    keys = NameTable()
    # A record such as {"name": "API_KEY", "value": ...}.
    record_name = next(
        (item for key, item in entries.items() if _is_field(_NAME_FIELD, key) and isinstance(item, str)), None
    )
    redacted = {}
    for key, item in entries.items():
        name = record_name if record_name is not None and _is_field(_VALUE_FIELD, key) else key
        redacted[keys.redact(key)] = MASK if is_secret(name, item) else redact_value(item)
    return redacted


def _is_field(pattern: str, key: str) -> bool:
    return compile_pattern(pattern).fullmatch(key) is not None


def _redact_list(items: Sequence[Any]) -> list[Any]:
    redacted = [redact_value(item) for item in items]
    if not any(isinstance(item, str) for item in items):
        return redacted
    arguments = [str(item) if isinstance(item, str | int) else "" for item in items]
    if len(items) == 2 and not arguments[0].startswith("-") and is_secret_pair(*arguments):
        redacted[1] = MASK
    offsets = [0, *accumulate(len(argument) + 1 for argument in arguments)]
    for start, _ in find_command_secrets(" ".join(arguments)):
        index = bisect_right(offsets, start) - 1
        # A whole command in one item has been redacted as text.
        if redacted[index] == items[index]:
            redacted[index] = arguments[index][: start - offsets[index]] + MASK
    for index, argument in enumerate(arguments):
        if compile_pattern(_OPTION).fullmatch(argument):
            if index + 1 < len(items) and is_secret_argument(argument, arguments[index + 1]):
                redacted[index + 1] = MASK
        elif (match := compile_pattern(_ASSIGNED_ARGUMENT).fullmatch(argument)) and is_secret_text(*match.groups()):
            redacted[index] = MASK if redacted[index] is MASK else f"{match[1]}={MASK}"
    return redacted
