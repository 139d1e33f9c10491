"""The limits that the training side keeps and the server enforces."""

import re
from typing import Any

from observer.redaction.text import redact_text
from observer.values import is_missing

MAX_NAME_BYTES = 512
MAX_SERIES = 100_000
MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_DEPTH = 32
MAX_RECORD_BYTES = 8 << 20
MAX_REQUEST_BYTES = 16 << 20
MAX_UNPACKED_BYTES = 64 << 20
MIN_STEP = -(2**63)
MAX_STEP = 2**63 - 1
MAX_RANK = 2**31 - 2
# A marker is stored in a float64 column, which holds integers exactly up to here.
MAX_MARKER = 2**53

ID_PATTERN = r"[A-Za-z0-9._-]{1,128}"

# Text is redacted this far beyond the point where it is cut, so that a secret across that point is recognised.
_REDACTION_MARGIN_CHARS = 1 << 16


def check_id(value: object, what: str = "run id") -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if not re.fullmatch(ID_PATTERN, value) or not value.strip("."):
        raise ValueError(
            f"{what} must be 1 to 128 of A-Z a-z 0-9 . _ - and not dots alone, got {_quote_prefix(value, 140)}"
        )
    return value


def check_name(value: object, what: str = "name") -> str:
    """Return the name as a plain `str`, or raise an error that says what is wrong with it."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    try:
        encoded = value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} {_quote_prefix(value)} is not valid Unicode") from None
    if len(encoded) > MAX_NAME_BYTES:
        raise ValueError(f"{what} {_quote_prefix(value)}... has {len(encoded)} bytes; the limit is {MAX_NAME_BYTES}")
    if b"\0" in encoded:
        raise ValueError(f"{what} {_quote_prefix(value)} contains NUL")
    return encoded.decode()


def check_integer(value: object, what: str, low: int = MIN_STEP, high: int = MAX_STEP) -> int:
    """Return as an `int` a whole number within bounds, of any numeric type or in a one-element array or tensor."""
    number: Any = value
    if is_missing(value):
        raise TypeError(f"{what} must be an integer, not a missing value")
    if hasattr(value, "shape") and hasattr(value, "item"):
        try:
            number = number.item()
        except (RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{what} must be an integer, and this {type(value).__name__} is none: {error}") from None
    if not isinstance(number, bool) and hasattr(number, "__index__"):
        number = number.__index__()
    elif isinstance(number, bool | complex) or not hasattr(number, "as_integer_ratio"):
        raise TypeError(f"{what} must be an integer, not {type(number).__name__}")
    elif _is_nan(number):
        raise TypeError(f"{what} must be an integer, not NaN")
    # Before the conversion, which takes very long for a Decimal with a huge exponent.
    if not low <= number <= high:
        raise ValueError(f"{what} must be between {low} and {high}, got {number}")
    if int(number) != number:
        raise TypeError(f"{what} must be an integer, not {number}")
    return int(number)


def _is_nan(number: Any) -> bool:
    # A signalling Decimal NaN raises when it is compared or converted.
    return bool(number.is_nan() if hasattr(number, "is_nan") else number != number)


def printable(text: str, max_chars: int) -> str:
    """Redact free text, such as an exception's message, and then cut it to something that any database stores."""
    return escape_invalid_characters(_redact_prefix(text, max_chars))


def escape_invalid_characters(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode, and NUL, which PostgreSQL refuses."""
    return text.encode(errors="replace").decode().replace("\0", "\\0")


def _quote_prefix(text: str, max_chars: int = 40) -> str:
    return repr(_redact_prefix(text, max_chars))


def _redact_prefix(text: str, max_chars: int) -> str:
    return redact_text(text[: max_chars + _REDACTION_MARGIN_CHARS])[:max_chars]
