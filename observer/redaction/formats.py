"""Finds the secrets that have no name, by their format or their position in a URL or a command.

Each pattern has one group for each alternative, which holds the secret. To keep the search linear, an unbounded
repetition either ends the match or cannot pass over another start of its pattern.
"""

from collections.abc import Iterator

from observer.redaction.patterns import Span, compile_pattern

_NOT_A_HASH = r"(?!(?=[a-f]{0,31}\d)[0-9a-f]{32})"
_RANDOM_SUFFIX = r"(?=[\w-]{0,64}[A-Z])(?=[\w-]{0,64}[A-Za-z0-9]{14})[\w-]{20,}"
_VENDOR_TOKENS = (
    rf"(?:hf_|api_org_|gh[opsur]_|npm_|gsk_|r8_){_NOT_A_HASH}([A-Za-z0-9]{{30,}})",
    rf"(?:sk-|xai-|pplx-|nvapi-|tskey-|wandb_v1_|hv[sb]\.)({_RANDOM_SUFFIX})",
    r"(?:github_pat_|dckr_pat_|gl(?:pat|rt|dt)-|xox[abeprs]-|xapp-|GOCSPX-|[sr]k_(?:live|test)_)([\w-]{20,})",
    r"(?:ya29\.|pypi-(?=AgE)|AGE-SECRET-KEY-|SG\.(?=[\w-]{22}\.))([\w.-]{20,}(?<!\.))",
    r"(?:sk-(?:or-v1-)?|dapi)([0-9a-f]{32,})",
    r"A[KS]IA([A-Z0-9]{16})(?![A-Za-z0-9])",
    r"AIza([\w-]{35,})",
    r"(?<![_-])eyJ([\w-]{8,}+\.[\w-]{2,}+\.[\w-]*)",
)
_VENDOR_TOKEN = rf"(?<![A-Za-z0-9])(?:{'|'.join(_VENDOR_TOKENS)})"
_MIN_VENDOR_TOKEN_CHARS = 20

# A key that was cut short has no end line, and is masked to the end of the text.
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z0-9 ]{0,32}PRIVATE KEY(?: BLOCK)?-----(.+?)(?=-----END |\Z)"

_USER = r"[^\s/:\"\[]"
_PASSWORD = r"(?:(?!://)[^\s\"@])"
_URL_SECRETS = (
    # After the first `@` only the host can follow, unless another `@` does: `user:p@ss@host`.
    rf"://(?:(?!@){_USER})*+:(?!\d{{1,5}}[/?#,'])({_PASSWORD}*+(?:@[^\s\"@/?,]*+(?=@))*+)@(?!sha256:)",
    rf"://{_USER}++:([^\s/\"@]++)@(?!sha256:)",
    r"jdbc:oracle:\w++:\w++/([^\s\"@:]++)@",
)
_URL_SECRET = "|".join(_URL_SECRETS)
_WEBHOOK_PREFIXES = (
    r"hooks\.slack\.com/(?:services|workflows|triggers)/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot",
    # The connection errors of requests and urllib3 give the path apart from the host.
    r"/services/(?=T[A-Z0-9]{6,14}/B[A-Z0-9]{6,14}/)|/api/webhooks/(?=\d{15,22}/)|/bot(?=\d{5,16}(?::|%3A)[\w-]{30})",
    r"/webhookb2/|/open-apis/bot/v2/hook/",
)
_WEBHOOK = rf"(?:{'|'.join(_WEBHOOK_PREFIXES)})([\w/:@%-]+)"
_TOKEN_AS_USER = rf"https?://((?=[A-Za-z_-]*+\d)[\w-]{{20,}}+)(?=(?::{_PASSWORD}*+)?@)"
# As in `val:recall@k/macro` and `hf:c4@main/train`, which have the form of `user:password@host/database`.
_NAME_AT_CUTOFF_OR_REVISION = (
    r"(?:[a-z][a-z_-]*+\d?@(?:[kK]|v[\d.]++|main|latest|best|last|refs)|\w++@(?i:top_?(?:k|\d++)|iou[\d.]*+))/"
)
_HOST = r"(?:[A-Za-z][\w.-]*+|\d{1,3}(?:\.\d{1,3}){3})"
_ADDRESS_WITHOUT_SCHEME = (
    rf"(?<![^\s\"'=(/])(?!mailto:)[\w.-]++:(?!{_NAME_AT_CUTOFF_OR_REVISION})([^\s:/\"'=]+)"
    rf"@(?!sha256:)(?=tcp\(|{_HOST}(?::\d{{2,5}}\b|/\w))"
)

# Arguments are separated by spaces, or by the punctuation of a printed list.
_GAP = r"[ \t'\",]{1,8}+"
_ARGUMENT = r"(?<=')[^'\n]+(?=')|(?<=\")[^\"\n]+(?=\")|[^\s'\"]+"
_OTHER_ARGUMENTS = r"[^\n;|&]{0,160}?[ '\"]"
_PROGRAM = r"curl|sshpass|mysql|mariadb|mongo|redis-cli|login"
_COMMAND_SECRETS = (
    rf"curl\b{_OTHER_ARGUMENTS}(?:-[uU]|--(?:proxy-)?user=?)(?:{_GAP})?[^\s:'\"]{{0,128}}+:({_ARGUMENT})",
    rf"(?:mysql|mariadb)(?:dump|admin)?\b{_OTHER_ARGUMENTS}-p({_ARGUMENT})",
    rf"sshpass{_GAP}-p(?:{_GAP})?+({_ARGUMENT})",
    rf"(?:(?:docker|podman|az|registry){_GAP}login|mongo(?:sh|dump|restore))\b{_OTHER_ARGUMENTS}-p{_GAP}({_ARGUMENT})",
    rf"redis-cli\b{_OTHER_ARGUMENTS}-a{_GAP}({_ARGUMENT})",
    rf"wandb{_GAP}login{_GAP}(?:--relogin{_GAP})?(?=[\w-]{{0,40}}\d)(\w[\w-]{{11,}})",
)
_COMMAND_SECRET = rf"\b(?:{'|'.join(_COMMAND_SECRETS)})"

_SQL_KEYWORD = r"(?i:identified|password)"
_SQL_CLAUSES = (
    # In lower case, `identified by` is also prose, so it needs the start of its statement.
    r"(?:IDENTIFIED|(?i:(?:(?:create|alter)\s++(?:user|role)|grant)\s[^;]{0,160}?\sidentified))\s++"
    r"(?i:(?:with\s++[\w']++\s++)?by\s++(?:password\s++|values\s++)?+(?!random\s))",
    r"(?i:set\s++password\s++for\s++[^\s=]{1,160}+\s*+=\s*+|password\s*+\(\s*+(?=')|password\s++(?=[EN]'))",
)
_SQL_SECRET = (
    rf"\b(?:{'|'.join(_SQL_CLAUSES)})"
    r"(?:[EN]?'((?:''|\\.|[^'\n])*+)|\"([^\"\n]*+)|(?!\w++\()([\w$#][^\s;,'\"]*+))"
)


def find_formatted_secrets(text: str) -> Iterator[Span]:
    """Find vendors' tokens, private keys and the credentials in URLs."""
    if len(text) >= _MIN_VENDOR_TOKEN_CHARS:
        yield from _find_groups(_VENDOR_TOKEN, text)
    if "-----BEGIN " in text:
        yield from _find_groups(_PRIVATE_KEY, text)
    if text.count("/") > 1 or "/bot" in text:
        yield from _find_groups(_WEBHOOK, text)
    if "@" in text:
        for pattern in (_URL_SECRET, _TOKEN_AS_USER, _ADDRESS_WITHOUT_SCHEME):
            yield from _find_groups(pattern, text)


def find_command_secrets(text: str) -> Iterator[Span]:
    """Find the passwords that well-known programs take by position or by a one-letter option."""
    if compile_pattern(_PROGRAM).search(text):
        yield from _find_groups(_COMMAND_SECRET, text)


def find_sql_secrets(text: str) -> Iterator[Span]:
    """Find the passwords in SQL statements that do not directly follow the word `PASSWORD`."""
    if compile_pattern(_SQL_KEYWORD).search(text):
        yield from _find_groups(_SQL_SECRET, text)


def _find_groups(pattern: str, text: str) -> Iterator[Span]:
    return (match.span(match.lastindex or 0) for match in compile_pattern(pattern).finditer(text))
