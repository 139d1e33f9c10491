"""Journal bytes in, the committed offset out."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from msgspec.structs import replace
from pydantic import BaseModel, Field, ValidationError

from observer.journal.courier import Piece, Receipt
from observer.journal.records import MAX_TIME
from observer.limits import MAX_STEP
from observer_server.api.failures import invalid_field
from observer_server.api.parameters import Id, service_of
from observer_server.api.responses import documented, respond

router = APIRouter(tags=["writes"])

# Up to here, parsing takes less time than handing the bytes to another thread.
_PARSE_INLINE_BYTES = 32 << 10
_BODY = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}}

Offset = Annotated[int, Field(ge=0, le=MAX_STEP)]


class PieceQuery(BaseModel):
    run: Id
    journal: Id
    segment: Offset = Field(description="The offset at which the segment starts.")
    offset: Offset = Field(description="What the sender believes is committed.")
    complete: bool = Field(False, description="The bytes do not stop inside a record.")
    clock: float | None = Field(None, ge=0, le=MAX_TIME, description="What the writer's clock reads now.")
    clock_offset: float | None = Field(
        None, ge=-MAX_TIME, le=MAX_TIME, description="The server's clock minus the writer's, if it was measured."
    )
    check_clock: bool = Field(False, description="Open no journal if `clock` contradicts `clock_offset`.")
    last_command: Offset = 0


_PARAMETERS = [
    {"name": name, "in": "query", "required": PieceQuery.model_fields[name].is_required(), "schema": schema}
    for name, schema in PieceQuery.model_json_schema()["properties"].items()
]


@router.post("/ingest", responses=documented(Receipt), openapi_extra={**_BODY, "parameters": _PARAMETERS})
async def ingest(request: Request) -> Response:
    # `create_app` serves this as a Starlette route, for which FastAPI omits the key that labels request metrics.
    request.scope["route"] = router.routes[0]
    piece = Piece(data=await request.body(), **vars(_query_of(request)))
    service = service_of(request)
    submit, began = service.ingestor.submit, time.monotonic()
    stored = submit(piece) if len(piece.data) <= _PARSE_INLINE_BYTES else await run_in_threadpool(submit, piece)
    receipt = await asyncio.wrap_future(stored)
    pause_s = service.pacer.pause_s(began, time.monotonic())
    return respond(request, replace(receipt, pause_s=pause_s, clock=service.clock()))


def _query_of(request: Request) -> PieceQuery:
    try:
        return PieceQuery.model_validate(dict(request.query_params))
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid_field(str(first["loc"][0]), first["msg"]) from None
