"""Reads hyperparameters from the hparams plugin, and from the text summaries that trainers write them to."""

import ast
import json
from typing import Any

_TABLE_HEADER = "|param|value|\n|-|-|\n"


def parse_session_start(session_start_info: Any) -> dict[str, Any]:
    config = {}
    for name, setting in sorted(session_start_info.hparams.items()):
        value = getattr(setting, kind) if (kind := setting.WhichOneof("kind")) else None
        # The format has no integers.
        config[name] = int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
    return config


def parse_text_summary(tag: str, text: str) -> dict[str, Any] | None:
    """Return the config in CleanRL's table or in Hugging Face's training arguments, or None for any other text."""
    if tag == "hyperparameters/text_summary" and text.startswith(_TABLE_HEADER):
        rows = (line[1:-1].partition("|") for line in text.removeprefix(_TABLE_HEADER).splitlines())
        return {name: _parse_literal(value) for name, separator, value in rows if separator}
    if tag == "args/text_summary":
        try:
            config = json.loads(text)
        except (ValueError, RecursionError):
            return None
        return config if isinstance(config, dict) else None
    return None


def _parse_literal(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    # Otherwise a device list such as `0,1` would become a tuple, and a date such as `2026_01_08` a number.
    return value if str(value) == text else text
