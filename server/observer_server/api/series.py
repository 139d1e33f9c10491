"""A run's logged values."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from observer.results.series import BestEvents, MetricSummary, Series
from observer.results.wire import Items
from observer_server.analysis import series
from observer_server.api.parameters import MaxPoints, Name, OptionalRank, Rank, RunId, StepFilter, service_of
from observer_server.api.response_budget import get_reservation
from observer_server.api.responses import documented, respond
from observer_server.store import catalog

router = APIRouter(tags=["series"])


class SeriesQuery(StepFilter):
    name: Name
    max_points: MaxPoints | None = Field(None, description="Thin to this many real points, keeping every spike.")
    x: Name | None = Field(None, description="Another metric, to use as the x axis.")


@router.get("/runs/{id}/metrics", responses=documented(Items[MetricSummary]))
def list_metrics(request: Request, id: RunId, rank: OptionalRank = None) -> Response:
    with service_of(request).reading_run(id) as reader:
        return respond(request, Items(series.metric_summaries(reader, rank)))


@router.get("/runs/{id}/series/names", responses=documented(Items[str]))
def list_series_names(request: Request, id: RunId, rank: Annotated[Rank, Query()] = 0) -> Response:
    """Every metric that the rank has logged, also if a resume hid all of its points."""
    with service_of(request).reading_run(id) as reader:
        return respond(request, Items(catalog.list_names(reader.db, id, "metric", rank)))


@router.get("/runs/{id}/series", responses=documented(Series))
def get_series(request: Request, id: RunId, query: Annotated[SeriesQuery, Query()]) -> Response:
    with service_of(request).reading_run(id) as reader:
        result = series.read_series(
            reader,
            query.name,
            query.rank,
            query.window,
            query.max_points,
            x=query.x,
            reserve_bytes=get_reservation(request).add,
        )
    return respond(request, result)


@router.get("/runs/{id}/best", responses=documented(BestEvents))
def best_events(request: Request, id: RunId, max_points: Annotated[MaxPoints | None, Query()] = None) -> Response:
    with service_of(request).reading_run(id) as reader:
        return respond(request, series.best_events(reader, max_points))
