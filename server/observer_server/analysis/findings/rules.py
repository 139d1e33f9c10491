"""The list of rules, and how their findings are put together."""

from collections.abc import Callable, Iterable
from typing import get_args

import numpy as np

from observer.results.findings import Finding, Severity
from observer_server.analysis.findings import (
    divergence,
    dropped,
    exploding_gradients,
    input_bound,
    lost,
    non_finite,
    plateau,
    slowdown,
    stalled,
    straggler,
    vanishing_gradients,
)
from observer_server.analysis.findings.history import History
from observer_server.analysis.findings.vitals import FindingSettings, Vitals
from observer_server.store.reader import RunReader

QUICK_RULES: tuple[Callable[[Vitals], Finding | None], ...] = (
    non_finite.check,
    lost.check,
    stalled.check,
    dropped.check,
)
"""These read no series, and run at every scrape."""

HISTORY_RULES: tuple[Callable[[History], Finding | None], ...] = (
    divergence.check,
    exploding_gradients.check,
    vanishing_gradients.check,
    straggler.check,
    slowdown.check,
    input_bound.check,
    plateau.check,
)

# What the history can add to a quick rule's finding.
_EXPLANATIONS = {"non_finite": non_finite.explain, "stalled": stalled.explain}
# A kind, and the critical kinds beside which it says nothing new.
_IMPLIED_BY = {"plateau": {"divergence", "non_finite"}}
_SEVERITIES = get_args(Severity)


def quick_findings(vitals: Vitals) -> list[Finding]:
    return [finding for rule in QUICK_RULES if (finding := rule(vitals))]


def history_findings(history: History) -> list[Finding]:
    # A diverging loss may overflow any sum, and a comparison with the result is then simply false.
    with np.errstate(all="ignore"):
        return [finding for rule in HISTORY_RULES if (finding := rule(history))]


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """The gravest first."""
    ordered = sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))
    critical = {finding.kind for finding in ordered if finding.severity == "critical"}
    return [finding for finding in ordered if critical.isdisjoint(_IMPLIED_BY.get(finding.kind, ()))]


def diagnose(reader: RunReader, now: float, settings: FindingSettings) -> list[Finding]:
    history = History(reader, now)
    losses = {name: entry.summary for name, entry in history.losses.items()}
    quick = quick_findings(Vitals(reader.run, losses, history.rhythm, now, settings, history.other_non_finite_losses))
    for finding in quick:
        if explain := _EXPLANATIONS.get(finding.kind):
            explain(finding, history)
    return ranked([*quick, *history_findings(history)])
