"""A loss or objective that became NaN or infinite."""

import math

import numpy as np

from observer.results.findings import Finding
from observer_server.analysis.findings.history import History
from observer_server.analysis.findings.vitals import Vitals
from observer_server.analysis.findings.wording import listing
from observer_server.analysis.gradients import first_fault
from observer_server.store.reader import EVERYTHING
from observer_server.store.summary import Summary

_CHART_POINTS = 2000
_MAX_LAYERS = 32


def check(vitals: Vitals) -> Finding | None:
    affected: list[tuple[str, int | None, Summary]]
    affected = [(name, None, summary) for name, summary in vitals.losses.items() if summary.non_finite]
    affected += [(entry.name, entry.rank, entry.summary) for entry in vitals.other_non_finite_losses]
    if not affected:
        return None
    name, rank, summary = min(affected, key=lambda item: math.isfinite(item[2].last))
    evidence = {"metric": name, "non_finite": summary.non_finite, "count": summary.count, "last": summary.last}
    if rank is not None:
        evidence["rank"] = rank
        name += f" on rank {rank}" if rank else ""
    counted = f"{summary.non_finite:,} of {summary.count:,} values"
    if math.isfinite(summary.last):
        return Finding(
            "non_finite",
            "warning",
            f"{name} was NaN or infinite in {counted}, and is finite again.",
            "Look at those steps' batches for an empty mask, a log of zero or an overflow in half precision.",
            evidence,
        )
    return Finding(
        "non_finite",
        "critical",
        f"{name} is {'NaN' if math.isnan(summary.last) else 'infinite'} ({counted} are not finite).",
        "Go back to an earlier checkpoint with a lower learning rate or gradient clipping, and check the inputs.",
        evidence,
    )


def explain(finding: Finding, history: History) -> None:
    name, rank = finding.evidence["metric"], finding.evidence.get("rank")
    others = {(entry.name, entry.rank): entry for entry in history.other_non_finite_losses}
    entry = history.losses[name] if rank is None else others[name, rank]
    # However thin a chart is, it keeps the first non-finite point.
    points, _ = history.reader.chart(entry.series, entry.rank, EVERYTHING, _CHART_POINTS)
    steps = points.step[~np.isfinite(points.value)]
    if len(steps):
        finding.step = int(steps[0])
        finding.summary += f" It first happened at step {finding.step:,}."
    if fault := first_fault(history.reader):
        part, layers = ("weights", fault.weights) if fault.weights else ("gradients", fault.gradients)
        finding.evidence |= {"layers": layers[:_MAX_LAYERS], "layers_part": part, "layers_step": fault.step}
        finding.summary += f" At step {fault.step:,} the {part} of {listing(layers)} were not finite."
