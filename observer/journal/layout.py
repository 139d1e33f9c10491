"""How the values records of one declared key set are packed."""

import functools
import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from observer.journal.framing import HEAD, MARKER, OVERHEAD
from observer.journal.records import VALUES_KIND, VALUES_PREFIX_FIELDS, get_values_struct

Names = tuple[str, ...]

# The frame's head and the key set's id, which are the same in every record and so are packed once.
_OPENING = struct.Struct(HEAD.format + VALUES_PREFIX_FIELDS["key_set"])


class Layout:
    __slots__ = ("names", "objective_at", "opening", "pack", "read", "size", "width")

    def __init__(self, key_set: int, names: Names, objective_metric: str) -> None:
        length = get_values_struct(len(names)).size
        self.names, self.width, self.size = names, len(names), length + OVERHEAD
        self.objective_at = names.index(objective_metric) if objective_metric in names else None
        self.opening = _OPENING.pack(MARKER, VALUES_KIND, length, key_set)
        self.pack = _packer(len(names))
        """From `opening`, the step, the time and the values."""
        self.read: Callable[[dict[str, Any]], Sequence[Any]] = itemgetter(*names) if names else tuple
        """Takes the values from a dict, in whatever order it has them. Not for a single name."""


@functools.lru_cache(1024)
def _packer(width: int) -> Callable[..., bytes]:
    # The slice drops the byte order and the key set's id.
    return struct.Struct(f"<{_OPENING.size}s{get_values_struct(width).format[2:]}").pack


NO_LAYOUT = Layout(0, (), "")
