"""Redacts the names of metrics, timers and the like, which must stay valid and distinct."""

import functools

from observer.limits import MAX_NAME_BYTES
from observer.redaction.patterns import MASK
from observer.redaction.text import redact_text

_MAX_SUFFIX_BYTES = 12


# A model's layers are named again in each of its samples.
@functools.lru_cache(8192)
def redact_name(name: str) -> str:
    """Redact `name`, and keep it within the limit for names: the mask can be longer than the secret."""
    redacted = redact_text(name)
    return name if redacted == name else _truncate(redacted, MAX_NAME_BYTES)


class NameTable:
    """Numbers the names that differ only in their secrets, in order of first use: `token=***`, `token=*** #2`.

    A hash of the secret would need no state, but would let a reader test guesses of a password.
    """

    def __init__(self) -> None:
        self._stored_names: dict[str, str] = {}
        self._originals: dict[str, str] = {}
        self._last_numbers: dict[str, int] = {}

    def redact(self, name: str) -> str:
        """Return the name to store: always the same for `name`, and never that of another name."""
        redacted = redact_name(name)
        if redacted == name and MASK not in name:
            return name
        if (stored := self._stored_names.get(name)) is not None:
            return stored
        stored = redacted
        # `setdefault` is atomic, so threads and signal handlers need no lock.
        while self._originals.setdefault(stored, name) != name:
            number = self._last_numbers[redacted] = self._last_numbers.get(redacted, 1) + 1
            stored = f"{_truncate(redacted, MAX_NAME_BYTES - _MAX_SUFFIX_BYTES)} #{number}"
        return self._stored_names.setdefault(name, stored)


def _truncate(name: str, max_bytes: int) -> str:
    return name.encode(errors="replace")[:max_bytes].decode(errors="ignore")
