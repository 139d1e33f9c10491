"""A run that fell silent without ending."""

from observer.results.findings import Finding
from observer.summary import format_duration
from observer_server.analysis.findings.vitals import Vitals


def check(vitals: Vitals) -> Finding | None:
    run = vitals.run
    if run.status(vitals.now) != "lost":
        return None
    silent_s = vitals.now - run.last_seen
    return Finding(
        "lost",
        "critical",
        f"Nothing has been heard from the run for {format_duration(silent_s)}, and it did not say that it ended.",
        "Look for a kill in the scheduler's and the kernel's logs; if only the network failed, the data will follow.",
        {"last_seen": run.last_seen, "silent_seconds": silent_s},
        run.steps - 1 if run.steps else None,
    )
