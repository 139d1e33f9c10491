"""The REST API. Every module here that has a `router` is served under /api/v1."""

import importlib
import pkgutil
from collections.abc import Iterator

from fastapi import APIRouter

PREFIX = "/api/v1"


def routers() -> Iterator[APIRouter]:
    for module in pkgutil.iter_modules(__path__):
        router = getattr(importlib.import_module(f"{__name__}.{module.name}"), "router", None)
        if router is not None:
            yield router
