"""Plain JSON writes, for curl and other languages."""

import os
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from observer.best import Mode, Objective
from observer.config import plain_config
from observer.journal.records import Header
from observer.results.runs import RunInfo, Written
from observer_server.analysis.runs import describe_run
from observer_server.api.access import may
from observer_server.api.json_bodies import answer_body, elements, split_object, validated
from observer_server.api.parameters import Id, Name, Rank, RunId, Step, service_of
from observer_server.api.responses import documented, documented_body, respond, schema_of
from observer_server.errors import InvalidError
from observer_server.ingest import plain
from observer_server.store.runs import State, get_run

router = APIRouter(tags=["writes"])

_POINT_SCHEMA = {
    "type": "object",
    "required": ["values"],
    "additionalProperties": False,
    "properties": {
        "step": {"type": "integer", "description": "By default, one past the highest so far."},
        "time": {"type": "number", "description": "Unix seconds; by default, now."},
        "values": {"type": "object", "description": "Numbers by name. Nested objects flatten with /."},
    },
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ObjectiveBody(Strict):
    metric: Name = "loss"
    mode: Mode = "min"
    decay: float = Field(0.0, ge=0, lt=1)


def _named_objective(given: object) -> object:
    return {"metric": given} if isinstance(given, str) else given


class NewRun(Strict):
    id: Id | None = Field(None, description="Random by default. An id that exists updates that run.")
    project: Name = "default"
    name: Name | None = None
    group: Name | None = None
    config: Annotated[dict[str, Any], AfterValidator(plain_config)] | None = None
    objective: Annotated[
        ObjectiveBody | None, BeforeValidator(_named_objective, json_schema_input_type=ObjectiveBody | Name | None)
    ] = None


class NewPoints(Strict):
    points: list[Annotated[Any, WithJsonSchema(_POINT_SCHEMA)]] = []
    batch_id: Name | None = Field(None, description="A batch with an id that was seen before is ignored.")
    rank: Rank = 0
    resume: Step | None = Field(None, description="First hide what this rank recorded at this step or later.")
    status: State | None = None
    error: str | None = None


class RunReference(msgspec.Struct):
    """All that a token which may not read is told about a run."""

    id: str


_RUN_ANSWER = {
    "description": "The run. A write token gets its id alone.",
    "content": {"application/json": {"schema": {"anyOf": [schema_of(RunInfo), schema_of(RunReference)]}}},
}


@router.post(
    "/runs",
    status_code=201,
    responses=documented(RunInfo, 201) | {200: _RUN_ANSWER, 201: _RUN_ANSWER},
    openapi_extra=documented_body(NewRun),
)
async def create_run(request: Request) -> Response:
    return await answer_body(request, lambda body: _create_run(request, validated(split_object(body, NewRun), NewRun)))


@router.post("/runs/{id}/points", responses=documented(Written), openapi_extra=documented_body(NewPoints))
async def add_points(request: Request, id: RunId) -> Response:
    return await answer_body(request, lambda body: _add_points(request, id, body))


def _create_run(request: Request, body: NewRun) -> Response:
    service = service_of(request)
    now, given = service.clock(), body.objective
    try:
        objective = None if given is None else Objective(**given.model_dump())
    except ValueError as error:
        raise InvalidError(f"objective: {error}", "objective") from None
    header = Header(
        run=body.id or os.urandom(6).hex(),
        journal=plain.journal_id(0),
        project=body.project,
        name=body.name,
        group=body.group,
        started=now,
        objective=objective,
    )
    # Before the write, because a 503 must have stored nothing.
    service.catch_up(header.run)
    status = 201 if service.database.write(lambda db: plain.open_run(db, header, body.config, now)) else 200
    if not may(request, "read"):
        return respond(request, RunReference(header.run), status)
    with service.database.read() as db:
        return respond(request, describe_run(db, get_run(db, header.run), now), status)


def _add_points(request: Request, run_id: str, data: bytes) -> Response:
    service = service_of(request)
    now, parts = service.clock(), split_object(data, NewPoints)
    given = elements(parts.pop("points"), "points") if "points" in parts else iter(())
    body = validated(parts, NewPoints)
    points = plain.PlainPoints(given, now)
    if points.rejected and not points.accepted and body.status is None and body.resume is None:
        first = points.rejected[0]
        raise InvalidError(f"{first.field}: {first.error}", first.field)
    write = plain.PointsRequest(points, body.rank, body.batch_id, body.resume, body.status, body.error)
    service.catch_up(run_id)
    written = service.database.write(lambda db: plain.add_points(db, run_id, write, now))
    return respond(request, written)
