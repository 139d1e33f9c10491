"""Results on the wire (strict JSON, or MessagePack on request), and their part of the OpenAPI document."""

import asyncio
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from observer.results.splicing import LONG_ARRAY, Piece
from observer.results.strict_json import json_pieces, strict_json
from observer.results.wire import MSGPACK, packed_pieces
from observer_server.api.response_budget import SMALL_RESPONSE_BYTES, get_reservation

_REF = "#/components/schemas/{name}"
# The least that a result with long columns holds. A route that can return far more reserves it before reading.
_LONG_ARRAYS_BYTES = 3 * 8 * LONG_ARRAY
_documented_types: list[Any] = []
_body_schemas: dict[str, Any] = {}


class Problem(msgspec.Struct):
    error: str
    field: str | None = None


class _InPieces(StreamingResponse):
    """Starlette's own loop is cancelled when the reader hangs up, and a reference cycle then keeps all the columns."""

    def __init__(self, pieces: Iterator[Piece], status: int, headers: dict[str, str] | None, media_type: str) -> None:
        super().__init__((), status, headers, media_type)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hung_up = asyncio.create_task(self.listen_for_disconnect(receive))
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while not hung_up.done() and (piece := await run_in_threadpool(next, self._pieces, None)) is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            hung_up.cancel()


def respond(request: Request, result: object, status: int = 200) -> Response:
    if MSGPACK in request.headers.get("accept", ""):
        return _respond_with_length(request, packed_pieces(result), status, MSGPACK)
    # HTTP/1.0 cannot send a body of unknown length in pieces.
    pieces = iter([strict_json(result)]) if request.scope["http_version"] == "1.0" else json_pieces(result)
    first, second = next(pieces), next(pieces, None)
    if second is None:
        return _respond_with_length(request, [first], status, "application/json")
    get_reservation(request).ensure(len(first) + _LONG_ARRAYS_BYTES)
    return _InPieces(chain((first, second), pieces), status, None, "application/json")


def _respond_with_length(request: Request, pieces: list[Piece], status: int, media_type: str) -> Response:
    size_bytes = sum(map(len, pieces))
    if size_bytes <= SMALL_RESPONSE_BYTES:
        return Response(b"".join(pieces), status, None, media_type)
    get_reservation(request).ensure(size_bytes)
    # Unlike a plain response, it waits for the reader, so its reservation lasts for as long as its memory.
    return _InPieces(iter(pieces), status, {"Content-Length": str(size_bytes)}, media_type)


def problem(status: int, error: str, field: str | None = None, headers: dict[str, str] | None = None) -> Response:
    # A message may quote the request, and JSON lets a request hold halves of surrogate pairs.
    text, where = (part and part.encode(errors="replace").decode() for part in (error, field))
    return Response(msgspec.json.encode(Problem(text or "", where)), status, headers, "application/json")


def schema_of(result_type: Any) -> dict[str, Any]:
    """A reference to the type's schema, which `component_schemas` will include."""
    _documented_types.append(result_type)
    (schema,), _ = msgspec.json.schema_components([result_type], ref_template=_REF)
    return schema


def documented(result_type: Any, *statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that answers with a msgspec type."""

    def answer(description: str, kind: Any) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": schema_of(kind)}}}

    success = {"description": "Done"} if result_type is None else answer("The result", result_type)
    answers: dict[int | str, dict[str, Any]] = dict.fromkeys(statuses or (200,), success)
    return answers | {"4XX": answer("Refused", Problem), 503: answer("Try again after Retry-After", Problem)}


def documented_body(model: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its JSON body itself."""
    schema = model.model_json_schema(ref_template=_REF.replace("name", "model"))
    _body_schemas.update(schema.pop("$defs", {}))
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def component_schemas() -> dict[str, Any]:
    return _body_schemas | msgspec.json.schema_components(_documented_types, ref_template=_REF)[1]
