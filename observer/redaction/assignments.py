"""Finds the secrets that follow their name in text: command lines, headers, queries, reprs, JSON, YAML, TOML and XML.

Each name is classified from a bounded prefix of its value. Only a secret is read to its end, and the search goes on
from there, so the time is linear.
"""

import re
from collections.abc import Iterator

from observer.redaction.classifier import (
    KEYWORD,
    MAX_CLASSIFIED_CHARS,
    is_secret,
    is_secret_argument,
    is_secret_pair,
    is_secret_text,
    looks_like_password,
    looks_random,
)
from observer.redaction.patterns import Span, compile_pattern

_QUOTE = r"\\{0,7}[\"']"
_NAME_KEYWORD = rf"{KEYWORD}|(?<=[?&])(?:sig|code)="
_NAME = (
    rf"(?<![\w.\\%-])(?=(?i:api |access |private )?[\w.-]{{0,99}}?(?:{_NAME_KEYWORD}))"
    r"(?P<name>(?i:(?:api|access|private) (?=key|token))?[\w.-]++)"
)
_SEPARATORS = {
    "record": rf"(?:{_QUOTE})?[,\s]{{1,64}}+(?:{_QUOTE})?(?i:value)(?:{_QUOTE})? ?[:=] ?",
    "pydantic": r"\n  [^\n]{1,200}?\[type=\w{1,64}+, input_value=",
    "equals": rf"(?:{_QUOTE}\]?)?[ \t]{{0,32}}+(?::=|=>|=(?!=))(?:(?<= =)[ \t]+|(?<=[\"'\]]=) | (?=[\"'])|(?<=>) )?",
    "colon": rf"(?:{_QUOTE})?[ \t]{{0,32}}+:(?![:/])[ \t]*+",
    "comma": rf"{_QUOTE},\s{{0,64}}+(?=b?{_QUOTE})",
    "tag": r">(?=[^<]{1,4096}+</)",
    "space": r"\s(?:\s|\\(?=\s)){0,64}+(?:(?:is|was|provided|given):? )?",
}
# A lookahead, since the value of one name may be the next name.
_ASSIGNMENT = _NAME + "(?=" + "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _SEPARATORS.items()) + ")"
_VALUE_BEFORE_NAME = (
    rf"(?i:value)(?:{_QUOTE})? ?[:=] ?(?P<quote>{_QUOTE})(?P<value>[^\"'\n]{{1,4096}}?)(?P=quote)"
    rf"[,\s]{{1,64}}+(?:{_QUOTE})?(?i:name|key)(?:{_QUOTE})? ?[:=] ?{_QUOTE}(?P<name>[\w.-]{{1,99}})"
)

_SCHEME = r"(?i:bearer|basic|token|digest|negotiate|apikey) +(?=[^\s=:])"
_OPENING_QUOTE = r"[bru]?(\"\"\"|'''|\\{0,7}[\"'])"
# How a shell, and YAML or SQL, write a quote inside single quotes.
_EMBEDDED_QUOTE = r"'\"'\"'|'\\''|''(?=\w)"
_OPENING_BRACKET = r"[\w.]{0,64}+[(\[{]"
_BRACKET_OR_STRING = r"[(\[{]|[)\]}]|\"(?:[^\"\\\n]|\\.){0,4096}+\"|'(?:[^'\\\n]|\\.){0,4096}+'"
_NEXT_NAME = rf" ?(?:{_QUOTE})?[\w.-]{{1,64}}+(?:{_QUOTE})?[=:]"
_END_OF_STRING = rf"\\[nr]|{_QUOTE}(?:[\s,:)\]}}]|\Z)"
_ANY_DELIMITER = r"[,;&]"
# A name whose own secret may continue after a space. Any other is masked together with the password before it.
_NAME_OF_SPACED_VALUE = (
    rf"(?=[\w.-]{{0,64}}?{KEYWORD})[\w.-]{{1,64}}+[=:](?:\s|{_OPENING_QUOTE}|{_OPENING_BRACKET}|{_SCHEME})"
)
# Ends a password in any context.
_CERTAIN_DELIMITER = rf"[,;&](?= |{_QUOTE}|{_NAME_OF_SPACED_VALUE})"
_PASSWORD_NAME = r"(?i)pass|pw|secret"
_LINE_VALUE = rf"(?:=\"[^\"\n]{{0,256}}+\"|(?! #|{_END_OF_STRING})[^\r\n])*+"
# Also after an exception's type.
_LINE_START = r"(?:\A[\w.]++: |\A|\n)([ \t]*+(?:- )?)\Z"
_BLOCK_START = r"(?:[|>][-+]?)?[ \t]*+\r?\n"
# It qualifies the name in `forward pass:` and `next token:`.
_LAST_WORD = r"\b[A-Za-z]++ \Z"
# After `password:` in a sentence, these start an explanation and not a value.
_PROSE = (
    r"(?i:a|an|the|is|was|no|not|too|must|should|cannot|can|could|please|set|use|pass|run|see|check|give|it|you|your"
    r"|expected|missing|invalid|required|unable|failed|field|file|input|value|permission|access) [A-Za-z`$-]"
)


def find_assigned_secrets(text: str) -> Iterator[Span]:
    """Find the values whose names say that they are secrets."""
    if not compile_pattern(_NAME_KEYWORD).search(text):
        return
    position = 0
    while match := compile_pattern(_ASSIGNMENT).search(text, position):
        span = _find_secret_value(text, match)
        if span is not None:
            yield span
        position = match.end() if span is None else max(span[1], match.end())
    for match in compile_pattern(_VALUE_BEFORE_NAME).finditer(text):
        if is_secret_text(match["name"], match["value"]):
            yield match.span("value")


def _find_secret_value(text: str, match: re.Match[str]) -> Span | None:
    name, separator = match["name"], match.lastgroup or ""
    start = match.end(separator)
    before = text[max(0, match.start() - MAX_CLASSIFIED_CHARS) : match.start()]
    if separator == "tag":
        end = text.index("<", start)
        return (start, end) if before.endswith("<") and is_secret_text(name, text[start:end].strip()) else None
    indent = _get_indent(match, before)
    if separator == "colon" and indent is not None and (block := compile_pattern(_BLOCK_START).match(text, start)):
        is_scalar = block[0][0] in "|>"
        is_secret_block = is_secret(name, "text" if is_scalar else ["text"])
        return _find_indented_block(text, block.end(), indent) if is_secret_block else None
    if separator == "colon" and _is_punctuation(text, match, before):
        return None
    takes_line = _takes_rest_of_line(match, at_line_start=indent is not None)
    # Libraries' error messages quote code as Markdown does: `token=True`.
    code_end = text.find("`", start, start + MAX_CLASSIFIED_CHARS) if before.endswith("`") else -1
    limit = len(text) if code_end < 0 else code_end
    prefix = _find_value(text, start, min(limit, start + MAX_CLASSIFIED_CHARS), None if takes_line else _ANY_DELIMITER)
    if not _is_secret_value(text, match, before, prefix):
        return None
    start, end = _find_value(text, start, limit, None if takes_line else _choose_delimiter(name, before))
    scheme = compile_pattern(_SCHEME).match(text, start, end) if name.lower().endswith("authorization") else None
    return scheme.end() if scheme else start, end


def _get_indent(match: re.Match[str], before: str) -> int | None:
    """Return the name's column if it starts a line, or a text inside quotes or parentheses. Otherwise None."""
    if line_start := compile_pattern(_LINE_START).search(before):
        return len(line_start[1])
    return 0 if (match["colon"] or "").startswith(":") and before.endswith(("'", '"', "(")) else None


def _is_punctuation(text: str, match: re.Match[str], before: str) -> bool:
    """Return whether a colon belongs to a sentence, a path or an identifier such as an ARN."""
    is_inside_identifier = match["colon"] == ":" and before.endswith(("/", ":"))
    is_in_sentence = match["colon"] == ": " and compile_pattern(_PROSE).match(text, match.end("colon")) is not None
    return is_inside_identifier or is_in_sentence


def _takes_rest_of_line(match: re.Match[str], *, at_line_start: bool) -> bool:
    """Return whether an unquoted value may contain spaces, as in a header, YAML or an INI file."""
    if match.lastgroup == "equals":
        return at_line_start and match["equals"].endswith(" ")
    if match.lastgroup == "record":
        return match["record"].endswith("value: ") and "," not in match["record"]
    is_header = match["name"].lower().endswith(("authorization", "cookie"))
    return match.lastgroup == "colon" and (at_line_start or is_header)


def _choose_delimiter(name: str, before: str) -> str:
    """A password may contain `,name=`, so only the delimiter that also precedes its name separates assignments."""
    if not compile_pattern(_PASSWORD_NAME).search(name):
        return _ANY_DELIMITER
    previous = before.rstrip(" ")[-1:].replace("?", "&")
    return f"{previous}|{_CERTAIN_DELIMITER}" if previous in (",", ";", "&") else _CERTAIN_DELIMITER


def _is_secret_value(text: str, match: re.Match[str], before: str, span: Span) -> bool:
    name, separator, value = match["name"], match.lastgroup, text[span[0] : span[1]]
    if value in ("", "|", "|-", ">", ">-"):
        return False
    if separator in ("space", "comma") and name.startswith("-"):
        return is_secret_argument(name, value)
    if separator == "comma":
        opens = compile_pattern(rf"[(\[]b?{_QUOTE}\Z").search(before[-10:])
        has_third_item = compile_pattern(rf"{_QUOTE},").match(text, span[1])
        return bool(opens) and not has_third_item and is_secret_pair(name, value)
    if separator == "space":
        return _is_secret_in_sentence(name, value, before, is_quoted=span[0] > match.end("space"))
    if before.endswith(("?", "&")) and name in ("sig", "code", "key", "signature", "Signature"):
        return name not in ("code", "key") or looks_random(value) or looks_like_password(value)
    if separator == "colon" and name in ("pass", "token") and (word := compile_pattern(_LAST_WORD).search(before)):
        name = word[0] + name
    return is_secret_text(name, value)


def _is_secret_in_sentence(name: str, value: str, before: str, *, is_quoted: bool) -> bool:
    """With only a space after the name, most of what follows is prose."""
    if name.lower() == "bearer":
        return not compile_pattern(r"[A-Za-z][a-z]{0,15}\W?").fullmatch(value)
    if name.lower() in ("password", "passwd", "passphrase"):
        is_netrc = compile_pattern(r"\blogin\s+\S+\s+\Z").search(before) and "machine" in before
        return bool(is_quoted or is_netrc or compile_pattern(r"(?=.*\d)(?=.*[A-Za-z]).{6}").match(value))
    return looks_random(value) and is_secret(name, value)


def _find_value(text: str, start: int, limit: int, delimiter: str | None) -> Span:
    """Return the span of the value at `start`, without its quotes. One that is not closed ends at `limit`.

    An unquoted value ends at a space, or at `delimiter` before a name. With no `delimiter`, it takes the whole line.
    """
    if opening := compile_pattern(_OPENING_QUOTE).match(text, start, limit):
        quote = re.escape(opening[1])
        content = compile_pattern(rf"(?s)(?:{_EMBEDDED_QUOTE}|(?!{quote})(?:\\.|.))*+").match(
            text, opening.end(), limit
        )
        return content.span() if content else (start, start)
    value_start = start
    if opening := compile_pattern(_OPENING_BRACKET).match(text, start, limit):
        start = _find_closing_bracket(text, opening.end(), limit)
    pattern = rf"(?:(?!(?:{delimiter}){_NEXT_NAME}|{_END_OF_STRING})\S)*+" if delimiter else _LINE_VALUE
    rest = compile_pattern(pattern).match(text, start, limit)
    return value_start, start + len(rest[0].rstrip(",;&)]}" if delimiter else " \t") if rest else "")


def _find_closing_bracket(text: str, start: int, limit: int) -> int:
    depth = 1
    for token in compile_pattern(_BRACKET_OR_STRING).finditer(text, start, limit):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if not depth:
            return token.end()
    return min(limit, len(text))


def _find_indented_block(text: str, start: int, indent: int) -> Span | None:
    """Return the span of the YAML lines at `start` that belong to a key at column `indent`."""
    line = rf"[ \t]{{{indent}}}(?:[ \t]++|(?=- ))"
    block = compile_pattern(rf"{line}(\S[^\r\n]*+(?:[\r\n]++{line}[^\r\n]*+)*+)").match(text, start)
    return block.span(1) if block else None
