"""HTTP to an Observer server, shared by the shipper, the client and the command line."""

import contextlib
import encodings.idna  # noqa: F401 - else the shipper's thread loads it, and a worker forked meanwhile can hang.
import io
import os
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import msgspec
import urllib3

from observer.home import local_server
from observer.routing import describe_tls_error, open_pool
from observer.summary import terminal_text

_CONNECT_TIMEOUT_S = 10.0
_LONGEST_RETRY_AFTER_S = 300.0
_BLOCK_BYTES = 256 << 10
_MAX_REFUSAL_BYTES = 64 << 10
_MAX_CAUSE_CHARS = 1000
# A shorter token may be an ordinary word of the message.
_MIN_MASKED_CHARS = 8


class ObserverError(Exception):
    """A request failed. `status` is the HTTP status, or None if there was no usable answer."""

    def __init__(self, message: str, status: int | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


class _Problem(msgspec.Struct):
    error: str


def check_url(url: object) -> str:
    if not isinstance(url, str):
        raise TypeError(f"url must be a string, not {type(url).__name__}")
    # Before any message can quote it.
    if "@" in url or "?" in url:
        raise ValueError("url must not carry credentials or a query; pass the token as `token` or OBSERVER_TOKEN")
    with contextlib.suppress(ValueError):
        parts = urllib3.util.parse_url(url.strip())
        if parts.scheme in ("http", "https") and parts.host:
            return parts._replace(fragment=None).url.rstrip("/")
    raise ValueError(f"url must look like http://host:port or https://host, got {url!r}")


class Transport:
    """Whatever goes wrong after the URL is accepted is an `ObserverError`, and none of those holds the token."""

    def __init__(self, url: str, token: str | None, data_dir: str, timeout_s: float = 60.0) -> None:
        self.url = check_url(url)
        self._token = (token or os.environ.get("OBSERVER_TOKEN") or "").removeprefix("\ufeff").strip()
        self._data_dir = data_dir
        self._timeout = urllib3.Timeout(connect=min(_CONNECT_TIMEOUT_S, timeout_s), read=timeout_s)
        self._environ = dict(os.environ)
        self._pool: urllib3.PoolManager | None = None

    def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        accept: str = "application/json",
        max_bytes: int | None = None,
    ) -> bytes:
        """Call `path` under /api/v1. A `body` that is not bytes goes as JSON, and None values leave the query.

        An answer is cut off after `max_bytes`.
        """
        url, token = self.url, self._token
        # Looked up for each request: the port may have passed to another program since the last one.
        if not token and (server := local_server(self._data_dir)) and server.answers_at(url):
            url, token = server.url, server.token or ""
        if not token.isprintable() or max(token, default="") > "\xff":
            raise ObserverError("the token has a line break or another character that HTTP cannot carry", 401)
        headers = {"Accept": accept} | ({"Authorization": f"Bearer {token}"} if token else {})
        stream = None
        if body is not None:
            data = body if isinstance(body, bytes) else msgspec.json.encode(body)
            headers["Content-Type"] = "application/octet-stream" if data is body else "application/json"
            headers["Content-Length"] = str(len(data))
            # Sent in blocks, so that the timeout is for one block and a slow link still gets a large body through.
            stream = io.BytesIO(data)
        fields = urlencode({key: value for key, value in (query or {}).items() if value is not None}, doseq=True)
        target = f"{url}/api/v1{path}?{fields}".rstrip("?")
        pool = self._pool = self._pool or self._open_pool()
        try:
            response = pool.urlopen(method, target, body=stream, headers=headers, redirect=False, preload_content=False)
            with contextlib.closing(response):
                answer = response.read(max_bytes if response.status < 300 else _MAX_REFUSAL_BYTES)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ObserverError(f"cannot reach {self.url}: {_quoted(_cause(error, self._environ), token)}") from None
        if response.status >= 300:
            raise self._refusal(response, answer, token)
        return answer

    def call[T](
        self,
        method: str,
        path: str,
        result: type[T],
        *,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        max_bytes: int | None = None,
    ) -> T:
        data = self.request(method, path, query=query, body=body, max_bytes=max_bytes)
        try:
            # Not strict, so that "NaN" and "Infinity" become floats.
            return msgspec.json.decode(data, type=result, strict=False)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            cause = _quoted(str(error), self._token)
            raise ObserverError(f"{self.url} did not answer like an Observer server: {cause}") from None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.clear()

    def _open_pool(self) -> urllib3.PoolManager:
        """On first use, so that a job neither waits for certificates to load nor stops over a bad variable."""
        try:
            return open_pool(
                self.url, self._environ, retries=False, maxsize=4, timeout=self._timeout, blocksize=_BLOCK_BYTES
            )
        except ValueError as error:
            raise ObserverError(f"cannot reach {self.url}: {error}") from None

    def _refusal(self, response: urllib3.BaseHTTPResponse, answer: bytes, token: str) -> ObserverError:
        cause, retry_after_s = response.reason or "", None
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            cause = msgspec.json.decode(answer, type=_Problem).error
        if location := response.get_redirect_location():
            cause = f"it redirects to {location.partition('?')[0]}, and redirects are not followed"
        with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            retry_after_s = urllib3.Retry().get_retry_after(response)
        return ObserverError(
            f"{self.url} answered {response.status}: {_quoted(cause, token)}",
            response.status,
            retry_after_s and min(retry_after_s, _LONGEST_RETRY_AFTER_S),
        )


def _cause(error: Exception, environ: Mapping[str, str]) -> str:
    if isinstance(error, urllib3.exceptions.ProxyError):
        return f"the proxy failed: {_cause(error.original_error, environ)}"
    if isinstance(error, urllib3.exceptions.ReadTimeoutError):
        return "it did not answer in time"
    # urllib3 passes the error that it wraps as an argument.
    if tls_error := next((each for each in (error, *error.args) if isinstance(each, ssl.SSLError)), None):
        return describe_tls_error(tls_error, environ)
    return str(error.__cause__ or error)


def _quoted(text: str, token: str) -> str:
    """Another program's words, which may echo the request, made fit for a log."""
    if len(token) >= _MIN_MASKED_CHARS:
        for spelling in (token, repr(token)[1:-1]):
            text = text.replace(spelling, "***")
    return terminal_text(text[:_MAX_CAUSE_CHARS])
