"""Decides from its name whether a value is a secret. Where the name is ambiguous, the value's form decides."""

import itertools

from observer.redaction.patterns import compile_pattern

MAX_CLASSIFIED_CHARS = 200
"""Only this many characters of a name or a value are classified, so that each decision takes constant time."""

KEYWORD = r"(?i:pass|pw|secret|cred|key|token|auth|bearer|cookie|jwt|webhook|signature|(?:pat|api)(?![a-z]))"
"""Every name of a secret contains one of these."""


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_SECRET_WORD = (
    r"[a-z]*(?:passw(?:or)?d|passphrase|passcode|secret|credential|apikey)s?|(?:access|secret|private)key|creds"
    r"|(?:api|auth|access|refresh|session|hf)token|sshpass"
)
_FILE_OR_EXCEPTION_NAME = (
    r"\.(?:py|json|ya?ml|toml|txt|ini|cfg|csv|pem)\Z|(?:\A|\.)(?:Invalid|Bad|Missing|No|Expired|Wrong)[A-Z][a-z]"
)
_SECRET_LAST_WORDS = _split_words("authorization auth bearer cookie cookies jwt webhook")
# As the last word, these describe a secret or say where it is: `token_file`, `password_length`.
_METADATA_WORDS = _split_words("""
    file filename path dir directory location name names env var ref arn provider source helper
    size length len dim bits count weight scale ratio rate prob loss ids index idx embedding
    type format mode method policy version prefix field column ttl expiry timeout error exception warning
""")
# After `secret`, these name a part of a model, as in watermarking: `secret_decoder`.
_COMPONENT_WORDS = _split_words("encoder decoder extractor classifier model net network head layer layers")
_COUNT_WORDS = _split_words("num n max min")
# Before `key` or `token`, these make it a credential.
_CREDENTIAL_QUALIFIERS = _split_words("""
    api access private auth authorization authentication oauth bearer jwt refresh session security csrf sas
    license account signing encryption subscription ssh deploy master admin app client consumer service tracking
    wandb openai anthropic gemini google azure aws comet neptune kaggle cohere mistral groq databricks mlflow
    hf hub huggingface github gh gitlab slack discord telegram bot vault pypi npm observer
""")
_LOGIN_QUALIFIERS = _split_words("""
    db database sql mysql pg postgres mongo redis rabbitmq smtp mail email ftp ssh proxy http auth docker registry
    admin root user login key keystore
""")
# Before `token`, or as its value, these make it an item of a language model's vocabulary.
_VOCABULARY_QUALIFIERS = _split_words("""
    bos eos pad unk sep cls mask start end stop special image audio video per class placeholder initializer instance
    padding pooling blank delimiter next lang language task trigger modifier register
""")
_LOOKUP_QUALIFIERS = _split_words("cache sort public object partition primary idempotency hash row")
# Before `key`, these make hexadecimal digits a hash or an id.
_HASH_QUALIFIERS = _split_words("dataset data config run experiment trial job task checkpoint artifact split rng")
# Before `key`, these name a column as often as a credential: `session_key="session_id"`.
_COLUMN_QUALIFIERS = _split_words("session client consumer app service tracking")
# As the first of two words, these are as often a class or a column: `["pass", "fail"]`.
_LABEL_WORDS = _split_words("token pass auth secret")
# A smaller integer is a count or a class index, as in `{"B-PASSWORD": 3}`.
_MIN_SECRET_INTEGER = 100

_MARKUP = r"(?s)<.*>|\[[^'\",]*\]|\{\w*\}"
# Short text, a word or a number, text with spaces or in another script, punctuation, or words joined by underscores.
_VOCABULARY_ITEM = (
    r"(?s).{0,3}|\W*+(?:[A-Z]?[a-z]{1,20}|[A-Z]{1,12}|[\d.]{1,6})\W*|.*[^!-~].*|[\W_]+"
    r"|[a-z]+(?:_[a-z]+)+|[A-Z]+(?:_[A-Z]+)+"
)
# Twelve letters or digits that are not one word, as `reconstruction2` is.
_RANDOM_RUN = r"(?<![A-Za-z0-9])(?![A-Z]?[a-z]++\d{0,3}+(?![A-Za-z0-9]))[A-Za-z0-9]{12}"
_RANDOM_TEXT = rf"(?=.*\d)(?=.*[A-Za-z])(?=.*{_RANDOM_RUN})[\w+/=.~%-]{{16,}}"
_HEXADECIMAL_KEY = r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12,}"
_PASSWORD_TEXT = r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[^\s/.]{8,}"
_COLUMN_NAME = r"(?:[A-Z]?[a-z]++[_/]?){1,3}+(?:ID)?"
_MIXED_CASE_KEY = r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])(?=.*[A-Za-z0-9]{20})[\w+=-]+"
_CAPITALIZED_WORD = r"[A-Z](?=[a-z]{0,2}[aeiouy]|(?<=[AEIOU]))[a-z]{3,}"
_MIN_WORD_FRACTION = 2 / 3
_IDENTIFIER = r"[a-z_]+"
_LABEL = r"[A-Z]?[a-z_]+|[A-Z_]+"
_LITERALS = _split_words("true false yes no none null nan")
_NEXT_OPTION = r"(?s)--.*|-[A-Za-z]"


def is_secret(name: str, value: object) -> bool:
    """Return whether `value`, of a plain JSON type, is a secret when it is stored under `name`."""
    if value is None or isinstance(value, bool) or value in ("", [], {}):
        return False
    if isinstance(value, int) and abs(value) < _MIN_SECRET_INTEGER:
        return False
    if isinstance(value, str) and value[:MAX_CLASSIFIED_CHARS].lower() in _LITERALS:
        return False
    name = name[-MAX_CLASSIFIED_CHARS:]
    if not compile_pattern(KEYWORD).search(name) or compile_pattern(_FILE_OR_EXCEPTION_NAME).search(name):
        return False
    words = [word.lower() for word in compile_pattern(_WORD).findall(name)]
    if not words or words[-1] in _METADATA_WORDS or (words[0] in _COUNT_WORDS and isinstance(value, int)):
        return False
    text = value[:MAX_CLASSIFIED_CHARS] if isinstance(value, str) else None
    if not (text and looks_random(text)):
        words = _remove_secret_adjective(words)
    if isinstance(value, float):
        return bool(compile_pattern(_SECRET_WORD).fullmatch(words[-1]))
    if any(map(compile_pattern(_SECRET_WORD).fullmatch, words)):
        return True
    if words in (["keys"], ["tokens"]) and isinstance(value, dict):
        return any(isinstance(item, str) and _looks_like_key(item) for item in value.values())
    if len(words) > 1 and (words[-1] in ("id", "value", "string", "header") or words[-2:] == ["webhook", "url"]):
        words.pop()
    if words[-1] in ("pass", "pwd", "pw"):
        return _is_password(words, text)
    if isinstance(value, int):
        return False
    return words[-1] in _SECRET_LAST_WORDS or _is_key_or_token(words, text, is_variable=name.isupper())


def is_secret_text(name: str, text: str) -> bool:
    """Like `is_secret`, for a value that may be a number written as text."""
    if compile_pattern(r"-?[0-9]{1,6}\.[0-9]+(?:e[-+]?[0-9]+)?|[0-9]e-[0-9]+").fullmatch(text):
        return is_secret(name, float(text))
    return is_secret(name, int(text) if compile_pattern(r"-?[0-9]{1,6}").fullmatch(text) else text)


def is_secret_argument(option: str, argument: str) -> bool:
    """Return whether the command-line `argument` that follows `option` is a secret."""
    is_flag = option.startswith(("--no-", "--no_")) or compile_pattern(_NEXT_OPTION).fullmatch(argument)
    return not is_flag and is_secret_text(option, argument)


def is_secret_pair(first: str, second: str) -> bool:
    """Return whether two items are a name and its secret, and not two names such as the columns `token` and `label`."""
    if compile_pattern(_IDENTIFIER).fullmatch(second) and "_" in second:
        return False
    if first.lower() in _LABEL_WORDS and compile_pattern(_LABEL).fullmatch(second):
        return False
    return bool(compile_pattern(r"[\w.-]+").fullmatch(first)) and is_secret_text(first, second)


def looks_random(text: str) -> bool:
    """Return whether `text` has the form of a generated credential. A hash has it too."""
    return bool(compile_pattern(_RANDOM_TEXT).fullmatch(text[:MAX_CLASSIFIED_CHARS]))


def looks_like_password(text: str) -> bool:
    """Return whether `text` mixes digits and both cases, as password policies demand."""
    return bool(compile_pattern(_PASSWORD_TEXT).fullmatch(text[:MAX_CLASSIFIED_CHARS]))


def _looks_like_key(text: str) -> bool:
    """An object's key in a bucket can look random too, but it has a file extension."""
    return looks_random(text) and "." not in text


def _is_camel_case_name(text: str) -> bool:
    """`Llama3Instruct8BChatHF` mixes cases and digits as a key does, but consists mostly of words."""
    return sum(map(len, compile_pattern(_CAPITALIZED_WORD).findall(text))) >= _MIN_WORD_FRACTION * len(text)


def _remove_secret_adjective(words: list[str]) -> list[str]:
    pairs = itertools.pairwise([*words, ""])
    return [word for word, following in pairs if word != "secret" or following not in _COMPONENT_WORDS]


def _is_password(words: list[str], text: str | None) -> bool:
    if len(words) > 1 and words[-2] in _LOGIN_QUALIFIERS:
        return True
    if len(words) > 1 and words[-1] != "pwd":
        return text is not None and (looks_random(text) or looks_like_password(text))
    # `PWD` is the working directory in an environment, and the password in an ODBC connection string.
    return text is not None and not (words[-1] == "pwd" and compile_pattern(r"[/~.]|[A-Za-z]:[\\/]").match(text))


def _is_key_or_token(words: list[str], text: str | None, *, is_variable: bool) -> bool:
    if text is not None and compile_pattern(_MARKUP).fullmatch(text):
        return False
    noun, qualifier = words[-1], words[-2] if len(words) > 1 else ""
    if noun == "key" and qualifier in _COLUMN_QUALIFIERS and not is_variable and text is not None:
        return not compile_pattern(_COLUMN_NAME).fullmatch(text)
    if noun in ("key", "keys", "token", "tokens", "pat") and qualifier in _CREDENTIAL_QUALIFIERS:
        return True
    if text is None:
        return False
    if noun == "token" and qualifier not in _VOCABULARY_QUALIFIERS:
        if not qualifier:
            return text.lower() not in _VOCABULARY_QUALIFIERS
        return not compile_pattern(_VOCABULARY_ITEM).fullmatch(text)
    if noun == "key" and qualifier not in _LOOKUP_QUALIFIERS:
        if is_variable or qualifier in ("", "x"):
            return _looks_like_key(text)
        pattern = _MIXED_CASE_KEY if qualifier in _HASH_QUALIFIERS else f"{_MIXED_CASE_KEY}|{_HEXADECIMAL_KEY}"
        return bool(compile_pattern(pattern).fullmatch(text)) and not _is_camel_case_name(text)
    # A dotted name such as `keras.MobileNetV3Large` does not begin with a key.
    if noun == "api" and looks_random(text.partition(".")[0]):
        return True
    if noun == "signature":
        return qualifier in ("amz", "goog", "access")
    # A suffix after the noun, as in `OPENAI_API_KEY_PROD`.
    has_credential_noun = any(
        before in _CREDENTIAL_QUALIFIERS and word in ("key", "token") for before, word in itertools.pairwise(words)
    )
    return has_credential_noun and not compile_pattern(_VOCABULARY_ITEM).fullmatch(text)
