"""Puts the routes together."""

import logging
from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from fastapi.routing import iter_route_contexts
from starlette.types import Receive, Scope, Send

from observer.version import __version__
from observer_server import api, prometheus, web
from observer_server.api import failures
from observer_server.api.access import OPEN_PATHS, AccessControl
from observer_server.api.ingest import ingest
from observer_server.api.intake import Intake
from observer_server.api.keys import Keys
from observer_server.api.prefix import place_under
from observer_server.api.readiness import ReadinessProbe
from observer_server.api.responses import component_schemas, documented
from observer_server.errors import BusyError, StartupError
from observer_server.service import Service

log = logging.getLogger(__name__)


class _App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            place_under(scope, self.state.service.settings.root_path)
        await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            servers = [{"url": self.state.service.settings.root_path or "/"}]
            document = get_openapi(title=self.title, version=self.version, routes=self.routes, servers=servers)
            # Any request can be refused before it reaches its route.
            refusals = {str(status): answer for status, answer in documented(None).items() if status != 200}
            for operations in document["paths"].values():
                for operation in operations.values():
                    operation["responses"].pop("422", None)
                    operation["responses"] |= refusals
            components = document.setdefault("components", {})
            components["schemas"] = components.get("schemas", {}) | component_schemas()
            components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"token": []}]
            for path in OPEN_PATHS:
                document["paths"][path]["get"]["security"] = []
            self.openapi_schema = document
        return self.openapi_schema


def create_app(service: Service, keys: Keys | None) -> FastAPI:
    # The interactive docs would load their script from a CDN, and a redirect would name the host behind the proxy.
    app = _App(
        title="Observer",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # In a notebook that has set OpenTelemetry up, spans would carry run ids and metric names away.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    failures.install(app)
    # Shadows the FastAPI route, which remains for OpenAPI: with 1,000 writers, that takes 1.3 times the CPU time.
    app.add_route(f"{api.PREFIX}/ingest", ingest, ["POST"])
    for router in api.routers():
        app.include_router(router, prefix=api.PREFIX)

    @app.get("/healthz", tags=["health"], responses=documented(dict[str, str]))
    async def alive() -> Response:
        return Response(b'{"status":"ok"}', media_type="application/json")

    readiness = ReadinessProbe(service.database)

    @app.get("/readyz", tags=["health"], responses=documented(dict[str, str]))
    async def ready() -> Response:
        try:
            await readiness.check()
        except BusyError as error:
            # Anyone may ask, so the cause, which names the database's host and user, goes to the log alone.
            log.warning("%s", error)
            raise BusyError("the database is not available") from None
        return Response(b'{"status":"ok"}', media_type="application/json")

    # The later one runs first, so nothing is read from a caller who may not ask.
    app.add_middleware(Intake)
    app.add_middleware(AccessControl, keys=keys, is_public=web.is_public)
    prometheus.install(app, service)
    web.install(app, service)
    _check_prefix(app, service.settings.root_path)
    return app


def _check_prefix(app: FastAPI, prefix: str) -> None:
    """A path that starts with such a prefix would not say whether the proxy has stripped it."""
    if prefix and any(f"{route.path}/".startswith(f"{prefix}/") for route in iter_route_contexts(app.routes)):
        raise StartupError(f"--root-path {prefix} is a path that Observer uses itself: choose another")
