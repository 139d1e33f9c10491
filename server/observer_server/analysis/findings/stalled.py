"""A run that is alive and gets nowhere, as when a rank is stuck in a collective."""

from observer.journal.records import Heartbeat
from observer.results.findings import Finding
from observer.summary import format_duration
from observer_server.analysis.findings.history import History
from observer_server.analysis.findings.vitals import Vitals
from observer_server.analysis.findings.wording import listing
from observer_server.store.runs import status_at

_TIMES_LONGEST = 3
# What the run has not yet been through, such as compiling or its first validation, may take this many times longer.
_TIMES_UNTRIED = 12
_FIRST_STEPS = 3
_MAX_RANKS = 64


def check(vitals: Vitals) -> Finding | None:
    run, heartbeat = vitals.run, vitals.run.digest.heartbeat
    if heartbeat is None or run.status(vitals.now) != "running":
        return None
    progressed = _last_progress(vitals, heartbeat)
    if progressed is None:
        return None
    # Up to the heartbeat rather than to now: a run that has died is lost, not stalled.
    idle_s, allowed_s = heartbeat.time - progressed, _allowed_s(vitals, heartbeat)
    if idle_s <= allowed_s:
        return None
    inside = f", inside the timer {listing(heartbeat.open_timers)}" if heartbeat.open_timers else ""
    return Finding(
        "stalled",
        "critical",
        f"The process is alive but has made no progress for {format_duration(idle_s)}{inside}.",
        "Dump each rank's stack (py-spy dump) to see what it waits for; if the pause is meant, put it in a run.timer.",
        {"idle_seconds": idle_s, "allowed_seconds": allowed_s, "open_timers": heartbeat.open_timers},
        run.steps - 1 if run.steps else None,
    )


def explain(finding: Finding, history: History) -> None:
    """Name the ranks that the others may be waiting for."""
    speakers = history.speakers
    furthest = max((journal.digest.steps for journal in speakers.values()), default=0)
    gone = sorted(
        r for r, j in speakers.items() if status_at(j.state or "running", j.last_seen, history.now) != "running"
    )
    behind = sorted(rank for rank, journal in speakers.items() if journal.digest.steps < furthest)
    for key, ranks, words in (("ranks_gone", gone, "Silent or ended"), ("ranks_behind", behind, "Behind the others")):
        if ranks:
            finding.evidence[key] = ranks[:_MAX_RANKS]
            finding.summary += f" {words}: rank {listing(ranks)}."


def _last_progress(vitals: Vitals, heartbeat: Heartbeat) -> float | None:
    """A step or a logged value, whichever came last. None while a process is starting up."""
    rhythm = vitals.rhythm
    times = [] if rhythm.last_logged is None else [rhythm.last_logged]
    if rhythm.skew_s is not None:
        times += [summary.last_time_ms / 1000 + rhythm.skew_s for summary in vitals.losses.values()]
    if heartbeat.advanced is not None:
        return max([heartbeat.advanced, *times])
    # A loop without steps shows progress only by logging, and must first have shown how often it does.
    started = vitals.run.digest.described + (rhythm.skew_s or 0.0)
    return max(times) if rhythm.longest_pause_s and max(times, default=0.0) > started else None


def _allowed_s(vitals: Vitals, heartbeat: Heartbeat) -> float:
    least_s, rhythm = vitals.settings.stall_after_s, vitals.rhythm
    untried_s = _TIMES_UNTRIED * least_s
    allowances = [least_s, _TIMES_LONGEST * rhythm.longest_pause_s]
    if 0 < heartbeat.iterations <= _FIRST_STEPS:
        allowances.append(untried_s)
    for name in heartbeat.open_timers:
        longest_s = rhythm.longest_timers_s.get(name)
        allowances.append(untried_s if longest_s is None else _TIMES_LONGEST * longest_s)
    return max(allowances)
