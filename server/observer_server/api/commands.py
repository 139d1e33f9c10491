"""Commands to a live run."""

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from observer.commands import Command
from observer.limits import MAX_STEP, MIN_STEP
from observer_server.analysis.net import NetSamples
from observer_server.api.parameters import RunId, service_of
from observer_server.api.responses import documented, respond, schema_of
from observer_server.errors import InvalidError, ServiceError
from observer_server.store.commands import add_command
from observer_server.store.database import Transaction
from observer_server.store.journals import speakers
from observer_server.store.reader import RunReader, Window
from observer_server.store.runs import StoredRun, get_run, save_run

router = APIRouter(tags=["control"])

_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema_of(Command)}}}}
_decode = msgspec.json.Decoder(Command).decode

# A rank's step count is up to a second old when it is sent, and the rank asks for commands once a second.
_LEAD_S = 3.5
_PACE_WINDOW_MS = 10_000
_PACE_WINDOW_STEPS = 100_000


class _EndedError(ServiceError):
    status = 409


@router.post("/runs/{id}/commands", status_code=202, responses=documented(Command, 202), openapi_extra=_BODY)
async def send_command(request: Request, id: RunId) -> Response:
    """Without a `step`, a lone rank acts at once, and several act together at a step a few seconds ahead."""
    try:
        command = _decode(await request.body())
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidError(str(error), "body") from error
    service = service_of(request)

    def store(db: Transaction) -> Command:
        run = get_run(db, id, lock=True)
        if run.state != "running":
            raise _EndedError(f"run {id!r} has ended ({run.state}), so nothing would receive a command", "id")
        before = run.columns()
        step = _step_ahead(db, run) if command.step is None else command.step
        numbered = add_command(db, run, msgspec.structs.replace(command, step=step))
        save_run(db, run, before)
        return numbered

    await run_in_threadpool(service.catch_up, id)
    return respond(request, await run_in_threadpool(service.database.write, store), 202)


def _step_ahead(db: Transaction, run: StoredRun) -> int | None:
    """A step that no rank will have reached before it hears of the command."""
    journals = speakers(db, run.id)
    if len(journals) < 2:
        return None
    leader = journals[min(journals)]
    beat = leader.digest.heartbeat
    if beat is None or beat.next_step is None:
        return None
    recent = Window(first=max(MIN_STEP, beat.next_step - _PACE_WINDOW_STEPS))
    points = NetSamples(RunReader(db, run), leader.rank, recent).points
    points = points.take(points.time_ms >= points.time_ms.max(initial=0) - _PACE_WINDOW_MS)
    if points.size and (span_ms := int(np.ptp(points.time_ms))) >= 500:
        steps_per_s = int(np.ptp(points.step)) * 1000 / span_ms
    else:
        steps_per_s = beat.iterations / max(beat.time - leader.started, 1.0)
    return min(beat.next_step + int(steps_per_s * _LEAD_S), MAX_STEP)
