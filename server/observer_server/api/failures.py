"""Every failure leaves as JSON that names the field and the cause."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from observer_server.api.responses import problem
from observer_server.errors import BusyError, InvalidError, ServiceError


def answer_to(error: ServiceError) -> Response:
    headers = {"Retry-After": str(error.retry_after_s)} if isinstance(error, BusyError) else None
    return problem(error.status, str(error), error.field, headers)


def invalid_field(field: str, message: str) -> InvalidError:
    """From what pydantic says of a field."""
    return InvalidError(f"{field}: {message.removeprefix('Value error, ')}", field)


def install(app: FastAPI) -> None:
    @app.exception_handler(ServiceError)
    async def refused(request: Request, error: ServiceError) -> Response:
        return answer_to(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return problem(422, f"body: not JSON: {first['ctx']['error']} at character {first['loc'][-1]}", "body")
        if isinstance(first.get("input"), bytes):
            return problem(422, "body: send JSON, with the header Content-Type: application/json", "body")
        field = ".".join(map(str, first["loc"][1:])) or str(first["loc"][0])
        return answer_to(invalid_field(field, first["msg"]))

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        return problem(error.status_code, str(error.detail), headers=dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def hung_up(request: Request, error: ClientDisconnect) -> Response:
        return problem(400, "the request was cut short", "body")

    @app.exception_handler(Exception)
    async def fault(request: Request, error: Exception) -> Response:
        return problem(500, "the server failed; its log has the details")
