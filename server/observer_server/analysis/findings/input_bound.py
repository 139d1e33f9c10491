"""A loop that spends much of its time waiting for data."""

import numpy as np

from observer.results.findings import Finding
from observer.summary import format_duration
from observer_server.analysis.findings.history import History, Steps

_LEAST_SAMPLES = 16
_RECENT_SAMPLES = 1000
_SHARE = 0.3
# Workers could not hand over a batch much faster than this.
_LEAST_WAIT_S = 0.002


def check(history: History) -> Finding | None:
    steps = history.steps
    recent = steps.take(np.isfinite(steps.input_seconds)).take(slice(-_RECENT_SAMPLES, None))
    count = len(recent.step)
    if count < _LEAST_SAMPLES:
        return None
    if not all(_waits_much(recent.take(half)) for half in (slice(count // 2, None), slice(count // 2))):
        return None
    wait_s, step_s = (float(np.average(s, weights=recent.weight)) for s in (recent.input_seconds, recent.seconds))
    share = wait_s / (wait_s + step_s)
    return Finding(
        "input_bound",
        "warning",
        f"{share:.0%} of the time goes to waiting for data: "
        f"{format_duration(wait_s)} for a step of {format_duration(step_s)}.",
        "Give the loader more workers and prefetching, or move decoding and augmentation out of the loop.",
        {"share": share, "input_seconds": wait_s, "step_seconds": step_s, "samples": count},
    )


def _waits_much(steps: Steps) -> bool:
    """By means, since a loader with n workers makes only every nth step wait; but without the rare longest waits."""
    usual = steps.take(steps.input_seconds.argsort()[: -max(1, len(steps.step) // 50)])
    wait_s, step_s = (np.average(s, weights=usual.weight) for s in (usual.input_seconds, usual.seconds))
    return bool(wait_s >= _LEAST_WAIT_S and wait_s >= _SHARE * (wait_s + step_s))
