"""Every live run's series, from one snapshot of the database and within the cap."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from observer.results.runs import Status
from observer_server.analysis.findings.rules import quick_findings, ranked
from observer_server.analysis.findings.vitals import FindingSettings, Vitals
from observer_server.prometheus import run_series
from observer_server.prometheus.assessor import stored_assessment
from observer_server.prometheus.exposition import Family, Line, label, line
from observer_server.prometheus.settings import MetricsSettings
from observer_server.store import assessments, catalog
from observer_server.store.database import Transaction, in_lists
from observer_server.store.summary import Summary

RUNS = Family("observer_runs", "gauge", "Exported runs, by status.")
OMITTED_RUNS = Family("observer_omitted_runs", "gauge", "Live runs that the cap on series left out altogether.")
OMITTED_SERIES = Family("observer_omitted_series", "gauge", "Series of exported runs that the cap left out.")
ASSESSED = Family(
    "observer_oldest_assessment_timestamp_seconds", "gauge", "When the least current running run was last assessed."
)

# Room for a run's essentials, with a finding of every kind.
_SERIES_A_RUN = 20


def scrape(db: Transaction, now: float, settings: MetricsSettings, finding_settings: FindingSettings) -> list[Line]:
    since = now - settings.grace_s
    found, total = assessments.live_runs(db, since, settings.max_series // _SERIES_A_RUN)
    live = [(run, stored_assessment(data)) for run, data in found]
    # Until a run's first assessment has found its losses, the usual name stands in.
    losses_of = {run.id: [*(assessment.losses or ["loss"]), run.objective.metric] for run, assessment in live}
    summaries: dict[tuple[str, str], Summary] = {}
    for names in in_lists(sorted(set(settings.names).union(*losses_of.values()))):
        summaries |= catalog.across_runs(db, names, assessments.seen_since(since))

    def of_run(run_id: str, names: list[str]) -> dict[str, Summary]:
        return {name: summaries[run_id, name] for name in names if (run_id, name) in summaries}

    lines: list[Line] = []
    for run, assessment in live:
        losses = of_run(run.id, losses_of[run.id])
        other_losses = assessment.other_non_finite_losses
        quick = quick_findings(Vitals(run, losses, assessment.rhythm, now, finding_settings, other_losses))
        lines += run_series.essentials(run, ranked([*quick, *assessment.findings]), losses, now)
    omitted = 0
    for run, assessment in live:
        # All or none, since part of a histogram is worse than none.
        details = list(run_series.details(run, assessment, of_run(run.id, settings.names)))
        if len(lines) + len(details) <= settings.max_series:
            lines += details
        else:
            omitted += len(details)
    statuses = Counter(run.status(now) for run, _ in live)
    assessed = [assessment.time for run, assessment in live if assessment.time and run.status(now) == "running"]
    return [*lines, *_totals(statuses, total - len(live), omitted, min(assessed, default=None))]


def _totals(statuses: Counter[Status], runs_out: int, series_out: int, assessed: float | None) -> Iterator[Line]:
    for status in get_args(Status):
        yield line(RUNS, label("status", status), statuses[status])
    yield line(OMITTED_RUNS, "", runs_out)
    yield line(OMITTED_SERIES, "", series_out)
    if assessed is not None:
        yield line(ASSESSED, "", assessed)
