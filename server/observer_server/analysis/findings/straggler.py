"""A rank that the others wait for."""

from observer.results.findings import Finding
from observer.results.ranks import Cause
from observer.summary import format_duration
from observer_server.analysis.findings.history import History
from observer_server.analysis.findings.wording import listing
from observer_server.analysis.ranks import read_ranks
from observer_server.store.reader import EVERYTHING

_MAX_RANKS = 64
_CAUSES: dict[Cause, tuple[str, str]] = {
    "input": ("waiting for data", "Look at that rank's loader, its shard of the data and its host's storage."),
    "compute": ("computing", "Check that device for throttling or another job, and that batches are equally large."),
    "between_steps": ("between steps", "Move work that only this rank does, such as saving, off the loop."),
}


def check(history: History) -> Finding | None:
    if history.run.digest.world_size < 2:
        return None
    slow = [info for info in read_ranks(history.reader, EVERYTHING, None, history.now) if info.straggler]
    if not slow:
        return None
    worst, *others = slow = sorted(slow, key=lambda info: -(info.delay_seconds or 0.0))
    delay_s, cause = worst.delay_seconds or 0.0, worst.cause or "compute"
    spent, advice = _CAUSES[cause]
    host = f" on {worst.host}" if worst.host else ""
    also = f" Also slow: rank {listing([info.rank for info in others])}." if others else ""
    ranks = [info.rank for info in slow[:_MAX_RANKS]]
    return Finding(
        "straggler",
        "warning",
        f"Rank {worst.rank}{host} holds the others up by {format_duration(delay_s)} a step, "
        f"which it spends {spent}.{also}",
        advice,
        {"rank": worst.rank, "host": worst.host, "delay_seconds": delay_s, "cause": cause, "ranks": ranks},
    )
