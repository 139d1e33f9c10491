"""`redact_text`, the one function that all text from the job passes through."""

from observer.redaction.assignments import find_assigned_secrets
from observer.redaction.escapes import UnescapedText
from observer.redaction.formats import find_command_secrets, find_formatted_secrets, find_sql_secrets
from observer.redaction.patterns import MASK, Span, compile_pattern

_SEPARATOR = r"[\s:=,>]"
_LONE_CARRIAGE_RETURN = r"\r(?!\n)"
_UNICODE_SPACE = r"[^\S\x00-\x7f]"
_MAX_ESCAPE_LEVELS = 3
_MAX_PASSES = 4


def redact_text(text: str) -> str:
    """Return `text` with each secret replaced by `***`. It is idempotent, and takes linear time."""
    # A mask changes what is next to the remaining text, which can expose another name and value.
    for _ in range(_MAX_PASSES):
        spans = _find_secrets(text, _MAX_ESCAPE_LEVELS)
        if not spans or (masked := _mask_spans(text, spans)) == text:
            break
        text = masked
    return text


def _mask_spans(text: str, spans: list[Span]) -> str:
    parts: list[str] = []
    position = 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start > position or not parts:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join(parts) + text[position:]


def _normalize_whitespace(text: str) -> str:
    """Replace character for character, so that the patterns need only ASCII spaces and LF, and spans stay valid."""
    if "\r" in text:
        text = compile_pattern(_LONE_CARRIAGE_RETURN).sub("\n", text)
    return text if text.isascii() else compile_pattern(_UNICODE_SPACE).sub(" ", text)


def _find_secrets(text: str, escape_levels: int) -> list[Span]:
    text = _normalize_whitespace(text)
    spans = list(find_formatted_secrets(text))
    if compile_pattern(_SEPARATOR).search(text):
        spans += [*find_assigned_secrets(text), *find_command_secrets(text), *find_sql_secrets(text)]
    if escape_levels and ("\\" in text or "%" in text) and (unescaped := UnescapedText(text)).text != text:
        spans += map(unescaped.to_original_span, _find_secrets(unescaped.text, escape_levels - 1))
    return spans
