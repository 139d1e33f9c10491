"""Tells whoever keeps journals which of them can go."""

from fastapi import APIRouter, Request, Response

from observer.results.holdings import Holdings
from observer_server.api.parameters import RunId, service_of
from observer_server.api.responses import documented, respond
from observer_server.store.journals import journals_of
from observer_server.store.runs import find_deletion

router = APIRouter(tags=["runs"])


@router.get("/runs/{id}/holdings", responses=documented(Holdings))
def get_holdings(request: Request, id: RunId) -> Response:
    """Also answers for a run that was deleted or never arrived."""
    with service_of(request).reading(id) as db:
        journals = journals_of(db, id)
        deletion = find_deletion(db, id)
    deleted, refused, project = deletion or (None, [], None)
    committed = {journal.id: journal.committed for journal in journals}
    ranks = sorted({journal.rank for journal in journals})
    return respond(request, Holdings(committed, deleted, refused, ranks, project, service_of(request).clock()))
