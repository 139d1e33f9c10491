"""Removes one level of escaping, so that a secret inside a repr, a JSON string or an encoded URL is found too."""

from bisect import bisect_left

from observer.redaction.patterns import Span, compile_pattern

_ESCAPE = r"\\[nrt\\'\"/]|\\xa0|%[2-7][0-9A-Fa-f]"
_WHITESPACE = {"n": "\n", "r": "\r", "t": "\t", "xa0": "\xa0"}


class UnescapedText:
    """`text` without backslash and percent escapes, and the way back to the indices of the original."""

    def __init__(self, original: str) -> None:
        self._indices: list[int] = []
        self._removed_counts = [0]
        parts, position = [], 0
        for match in compile_pattern(_ESCAPE).finditer(original):
            prefix, code = match[0][0], match[0][1:]
            character = chr(int(code, 16)) if prefix == "%" else _WHITESPACE.get(code, code)
            parts += [original[position : match.start()], character]
            position = match.end()
            self._indices.append(match.start() - self._removed_counts[-1])
            self._removed_counts.append(self._removed_counts[-1] + len(code))
        self.text = "".join(parts) + original[position:]

    def to_original_span(self, span: Span) -> Span:
        start, end = (index + self._removed_counts[bisect_left(self._indices, index)] for index in span)
        return start, end
