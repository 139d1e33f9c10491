"""Several metrics in one answer, since a run may have thousands of short ones."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from observer.paging import BATCH_NAMES
from observer.results.series import Series
from observer.results.wire import Items
from observer_server.analysis.series import read_series
from observer_server.api.parameters import Name, RunId, StepFilter, service_of
from observer_server.api.response_budget import get_reservation
from observer_server.api.responses import documented, respond
from observer_server.errors import TooLargeError

router = APIRouter(tags=["series"])

_MAX_POINTS = 1 << 20


class BatchQuery(StepFilter):
    names: list[Name] = Field(min_length=1, max_length=BATCH_NAMES, description="Repeat it for each metric.")


@router.get("/runs/{id}/series/batch", responses=documented(Items[Series]))
def get_series_batch(request: Request, id: RunId, query: Annotated[BatchQuery, Query()]) -> Response:
    """Each series whole, in the order asked for, and about a million points at most in all."""
    items, points, reserve = [], 0, get_reservation(request).add
    with service_of(request).reading_run(id) as reader:
        for name in query.names:
            items.append(read_series(reader, name, query.rank, query.window, None, reserve_bytes=reserve))
            if (points := points + items[-1].total) > _MAX_POINTS:
                raise TooLargeError(
                    f"these metrics have over {_MAX_POINTS:,} points; ask for fewer, or use /series", "names"
                )
    return respond(request, Items(items))
