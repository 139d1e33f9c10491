"""The tokens, and what each allows."""

import hashlib
import hmac
from typing import Literal, NamedTuple

Right = Literal["read", "write", "admin"]
Rights = frozenset[Right]

EVERY_RIGHT: Rights = frozenset({"read", "write", "admin"})
READING: Rights = frozenset({"read"})


def browser_key(token: str) -> str:
    """What a sign-in link and a browser hold in place of the token. It only reads, and it ends with the token."""
    return hmac.digest(token.encode(), b"browser key", "sha256").hex()


class Grant(NamedTuple):
    rights: Rights = frozenset()
    browser_key: str | None = None


class Keys:
    def __init__(self, token: str, write_token: str | None = None, read_token: str | None = None) -> None:
        self.browser_key = browser_key(token)
        grants = {write_token: Grant(frozenset({"write"}))}
        for secret, rights in ((token, EVERY_RIGHT), (read_token, READING)):
            if secret:
                key = browser_key(secret)
                grants |= {secret: Grant(rights, key), key: Grant(READING, key)}
        self._grants = [(_digest(secret), grant) for secret, grant in grants.items() if secret]

    def grant_of(self, presented: str) -> Grant:
        """Digests of one length are compared, and all of them, so the time taken says nothing of any token."""
        given = _digest(presented.strip())
        matches = [grant for digest, grant in self._grants if hmac.compare_digest(digest, given)]
        return matches[0] if matches else Grant()


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
