"""What a run's processes use of their machines."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from observer.results.ranks import SystemSeries
from observer.results.wire import Items
from observer_server.analysis.series import metric_summaries, read_series
from observer_server.api.parameters import MaxPoints, Name, RunId, StepFilter, service_of
from observer_server.api.response_budget import get_reservation
from observer_server.api.responses import documented, respond

router = APIRouter(tags=["ranks"])


class SystemQuery(StepFilter):
    name: Name | None = Field(None, description="Only this reading, such as `cpu_percent` or `gpu/0/power_watts`.")
    max_points: MaxPoints | None = Field(None, description="Thin each series to this many points.")


@router.get("/runs/{id}/system", responses=documented(Items[SystemSeries]))
def get_system(request: Request, id: RunId, query: Annotated[SystemQuery, Query()]) -> Response:
    items, reserve = [], get_reservation(request).add
    with service_of(request).reading_run(id) as reader:
        for found in metric_summaries(reader, query.rank, "system"):
            if query.name in (None, found.name):
                one = read_series(
                    reader,
                    found.name,
                    found.rank,
                    query.window,
                    query.max_points,
                    namespace="system",
                    reserve_bytes=reserve,
                )
                items.append(SystemSeries(found.name, found.rank, one.step, one.value, one.time, one.total))
    return respond(request, Items(items))
