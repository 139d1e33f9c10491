"""The web page: three shells, whose scripts read the REST API."""

import re

from fastapi import FastAPI

from observer_server.api.origins import Headers
from observer_server.service import Service
from observer_server.web import assets, pages, readings

_SHELL_PATH = re.compile(r"/|/compare|/runs/[^/]+")


def is_public(path: str, headers: Headers) -> bool:
    """A browser loads the shells and their files before it can send its key. They hold no data."""
    is_shell = b"text/html" in headers.get(b"accept", b"") and _SHELL_PATH.fullmatch(path) is not None
    return is_shell or path.startswith("/static/")


def install(app: FastAPI, service: Service) -> None:
    for router in (pages.router, assets.router, readings.router):
        app.include_router(router, include_in_schema=False)
