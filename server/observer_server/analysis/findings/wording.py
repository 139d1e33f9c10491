"""Formats lists of names for findings."""

from collections.abc import Sequence

_NAMED = 3


def listing(names: Sequence[object]) -> str:
    """The first few, as "a, b and c" or "a, b, c and 4 more"."""
    words = [str(name) for name in names[:_NAMED]]
    if len(names) > _NAMED:
        words.append(f"{len(names) - _NAMED:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
