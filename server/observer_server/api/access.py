"""Who may do what. It stands in front of every route, so a new route is closed unless it is opened here."""

from collections.abc import Callable

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from observer_server.api import PREFIX, origins
from observer_server.api.keys import EVERY_RIGHT, Grant, Keys, Right
from observer_server.api.prefix import route_path
from observer_server.api.responses import problem

OPEN_PATHS = ("/healthz", "/readyz")

_GRANT = "observer.grant"
_REFUSALS = {
    "read": "this token may only write",
    "write": "this token may only read",
    "admin": "this needs the full token",
}
_GUARD_HEADERS = {
    b"x-content-type-options": b"nosniff",
    b"cross-origin-resource-policy": b"same-origin",
    b"referrer-policy": b"same-origin",
    # Without it, a shared cache may keep a response that a browser's key opened.
    b"cache-control": b"private, no-cache",
}


def may(request: Request, right: Right) -> bool:
    return right in get_grant(request).rights


def get_grant(request: Request) -> Grant:
    grant: Grant = request.scope[_GRANT]
    return grant


def right_needed(method: str, path: str) -> Right:
    if method in ("GET", "HEAD"):
        return "read"
    parts = path.removeprefix(PREFIX).split("/")[1:]
    records = parts in (["ingest"], ["runs"]) or (len(parts) == 3 and parts[::2] == ["runs", "points"])
    return "write" if method == "POST" and records and path.startswith(PREFIX) else "admin"


class AccessControl:
    """With no `keys`, every program on this host may do everything, though no other site's page may."""

    def __init__(self, app: ASGIApp, keys: Keys | None, is_public: Callable[[str, origins.Headers], bool]) -> None:
        self._app, self._keys, self._is_public = app, keys, is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = message.get("headers", [])
                names = {name for name, _ in own}
                message["headers"] = [*own, *(pair for pair in _GUARD_HEADERS.items() if pair[0] not in names)]
            await send(message)

        answer = self._intercept(scope) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send_guarded)

    def _intercept(self, scope: Scope) -> Response | None:
        keys, path, headers = self._keys, route_path(scope), dict(scope["headers"])
        needed = right_needed(scope["method"], path)
        if keys is None and not origins.host_is_loopback(headers):
            return problem(403, "with --no-auth, the Host must be localhost or a loopback address", "host")
        if origins.from_another_site(headers) and not (needed == "read" and origins.is_navigation(headers)):
            return problem(403, "a page of another origin may not use this server", "origin")
        if needed != "read" and origins.origin_is_foreign(headers):
            return problem(403, "a page of another origin may not use this server", "origin")
        if keys is None:
            scope[_GRANT] = Grant(EVERY_RIGHT)
            return None
        if needed == "read" and (path in OPEN_PATHS or self._is_public(path, headers)):
            return None
        scheme, _, token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        if scheme.lower() != "bearer":
            token = headers.get(b"observer-key", b"").decode("latin-1") if needed == "read" else ""
        scope[_GRANT] = grant = keys.grant_of(token)
        if needed in grant.rights:
            return None
        if grant.rights:
            return problem(403, _REFUSALS[needed], "token")
        message = "the token is wrong" if token else "send the token as Authorization: Bearer <token>"
        return problem(401, message, "token", {"WWW-Authenticate": "Bearer"})
