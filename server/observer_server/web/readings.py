"""What the page reads beyond the REST API. These routes change with the page, and are no part of the API."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from observer.journal.records import Namespace
from observer_server.analysis.net import NetSamples
from observer_server.api.parameters import Name, RunId, StepFilter, service_of
from observer_server.api.responses import respond
from observer_server.store import catalog
from observer_server.store.points import Points
from observer_server.store.reader import EVERYTHING, RunReader

router = APIRouter()

_MAX_MARKERS = 200


class MeansQuery(StepFilter):
    name: Name | None = None
    """A metric's. Without one, the step times."""
    buckets: int = Field(ge=2, le=10_000)


@router.get("/runs/{id}/means")
def get_means(request: Request, id: RunId, query: Annotated[MeansQuery, Query()]) -> Response:
    """For smoothing: a thinned chart holds only extremes, whose average is not the series'.

    The window is cut into equal buckets of steps. Those with a finite value give their first step and their mean.
    """
    first, last, _ = query.window
    width = max(last - first, 0) // query.buckets + 1
    sums, weights = np.zeros((2, query.buckets))
    with service_of(request).reading_run(id) as reader, np.errstate(all="ignore"):
        for points, weight in _weighed_spans(reader, query):
            # Unsigned, because two steps may lie further apart than a signed integer reaches.
            bucket = ((points.step - first).view(np.uint64) // np.uint64(width)).view(np.int64)
            sums += np.bincount(bucket, np.where(weight > 0, points.value * weight, 0.0), query.buckets)
            weights += np.bincount(bucket, weight, query.buckets)
    filled = weights.nonzero()[0]
    steps = [first + width * bucket for bucket in filled.tolist()]
    return respond(request, {"step": steps, "mean": sums[filled] / weights[filled]})


def _weighed_spans(reader: RunReader, query: MeansQuery) -> Iterator[tuple[Points, np.ndarray]]:
    namespace: Namespace = "net" if query.name is None else "metric"
    found = catalog.find_series(reader.db, reader.run.id, namespace, query.name or "seconds", query.rank)
    if found is None:
        return
    for span in reader.spans(*found, query.window):
        if query.name is None:
            samples = NetSamples(reader, found[1], span)
            yield samples.points, samples.weights
        else:
            points = reader.arrivals(*found, span)
            yield points, np.isfinite(points.value)


@router.get("/runs/{id}/markers")
def list_markers(request: Request, id: RunId) -> Response:
    """The latest markers under which the lowest rank has timed steps, in the order of their first use."""
    markers: dict[float, None] = {}
    with service_of(request).reading_run(id) as reader:
        entries = catalog.entries(reader.db, id, "net", reader.run.digest.lowest_rank or 0)
        # Most runs keep one marker, and their samples need not be read.
        for entry in (entry for entry in entries if entry.name == "marker" and entry.summary.min < entry.summary.max):
            for span in reader.spans(entry.series, entry.rank, EVERYTHING):
                samples = NetSamples(reader, entry.rank, span)
                values, first_uses = np.unique(samples.column("marker")[samples.weights > 0], return_index=True)
                markers |= dict.fromkeys(values[first_uses.argsort()].tolist())
    return respond(request, {"items": [int(marker) for marker in markers if marker.is_integer()][-_MAX_MARKERS:]})
