"""The mask, and lazy compilation of the package's regular expressions."""

import functools
import re

MASK = "***"

Span = tuple[int, int]
"""The start and end index of a secret in a text."""


@functools.cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile on first use: all patterns together take milliseconds, and most runs need few of them."""
    return re.compile(pattern)
