"""The HTML shells. They hold no data of any run."""

from functools import cache

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import Environment, PackageLoader, Template

from observer_server.api.access import get_grant
from observer_server.api.parameters import RunId
from observer_server.web.assets import bundle

router = APIRouter()

_POLICY = {
    "default-src": "'none'",
    "script-src": "'self'",
    "style-src": "'self'",
    "connect-src": "'self'",
    # Plotly paints a heat map into a data: image.
    "img-src": "'self' data:",
    "base-uri": "'none'",
    "form-action": "'none'",
    "frame-ancestors": "'none'",
}
_HEADERS = {
    "Content-Security-Policy": "; ".join(f"{directive} {sources}" for directive, sources in _POLICY.items()),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@router.get("/")
def runs_page(request: Request) -> Response:
    return _page(request, "runs")


@router.get("/runs/{id}")
def run_page(request: Request, id: RunId) -> Response:
    return _page(request, "run", id)


@router.get("/compare")
def compare_page(request: Request) -> Response:
    return _page(request, "compare")


@router.get("/sign-in")
def get_browser_key(request: Request) -> Response:
    """The key that the browser keeps in place of the token that it sent."""
    return JSONResponse({"key": get_grant(request).browser_key or ""}, headers={"Cache-Control": "no-store"})


def _page(request: Request, page: str, run_id: str = "") -> Response:
    root, files = request.scope.get("root_path", ""), bundle()
    html = _template().render(
        page=page, run_id=run_id, root=root, static=f"{root}/static/{files.digest}", taken_ids=files.unwanted_style_ids
    )
    return HTMLResponse(html, headers=_HEADERS)


@cache
def _template() -> Template:
    return Environment(loader=PackageLoader("observer_server.web"), autoescape=True).get_template("page.html")
