"""Listing, ranking and deleting runs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from observer.best import Mode
from observer.results.runs import Leaderboard, ProjectInfo, RunInfo, RunPage, Status
from observer.results.wire import Items
from observer_server.analysis import runs
from observer_server.api.parameters import Name, RunId, service_of
from observer_server.api.responses import documented, respond
from observer_server.store.listing import RunFilter, count_by_project

router = APIRouter(tags=["runs"])


class Scope(BaseModel):
    project: Name | None = None
    group: Name | None = None


class RunQuery(Scope):
    status: Status | None = None
    search: Name | None = Field(None, description="Text in the id, name or group.")
    sort: str = Field(
        "-created", max_length=600, pattern=r"^[^\x00]*$", description="Such as `best` or `-max:accuracy`."
    )
    limit: int = Field(100, ge=1, le=1000)
    cursor: str | None = Field(None, max_length=4096)
    config: bool = Field(True, description="False leaves each run's config empty.")


class LeaderboardQuery(Scope):
    metric: Name | None = Field(None, description="By default, the objective of the newest of these runs.")
    mode: Mode | None = None
    k: int = Field(10, ge=1, le=10_000)


@router.get("/runs", responses=documented(RunPage))
def list_runs(request: Request, query: Annotated[RunQuery, Query()]) -> Response:
    service = service_of(request)
    wanted = RunFilter(query.project, query.group, query.status, query.search)
    warnings = service.catch_up(None)
    with service.database.read() as db:
        page = runs.run_page(
            db, wanted, query.sort, query.limit, query.cursor, service.clock(), with_config=query.config
        )
    page.warnings = warnings
    return respond(request, page)


@router.get("/runs/{id}", responses=documented(RunInfo))
def get_run(request: Request, id: RunId) -> Response:
    service = service_of(request)
    with service.reading_run(id) as reader:
        return respond(request, runs.describe_run(reader.db, reader.run, service.clock()))


@router.delete("/runs/{id}", status_code=204, responses=documented(None, 204))
def delete_run(request: Request, id: RunId) -> Response:
    service_of(request).delete_run(id)
    return Response(status_code=204)


@router.get("/projects", responses=documented(Items[ProjectInfo]))
def list_projects(request: Request) -> Response:
    with service_of(request).reading() as db:
        return respond(request, Items([ProjectInfo(*project) for project in count_by_project(db)]))


@router.get("/leaderboard", responses=documented(Leaderboard))
def leaderboard(request: Request, query: Annotated[LeaderboardQuery, Query()]) -> Response:
    service = service_of(request)
    wanted = RunFilter(query.project, query.group)
    with service.reading() as db:
        return respond(request, runs.leaderboard(db, wanted, query.metric, query.mode, query.k, service.clock()))
