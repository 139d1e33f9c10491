"""All that `observer show` reads of one run. It is also the shape of its JSON."""

import msgspec

from observer.client import Client
from observer.results.findings import Finding
from observer.results.gradients import Gradients
from observer.results.ranks import RankInfo, SystemSeries
from observer.results.runs import RunInfo
from observer.results.series import MetricSummary, Series
from observer.results.slices import Slices
from observer.results.timing import Net, Operators, RollUp, TimerInfo
from observer_server.errors import NotFoundError

CURVE_POINTS = 200
CURVES = 13
_GRADIENT_STEPS = 20


class Report(msgspec.Struct, kw_only=True):
    run: RunInfo
    findings: list[Finding]
    metrics: list[MetricSummary]
    """The objective first, then those that were not always finite, then the least nested."""
    curves: dict[str, Series]
    """Of the first metrics, thinned."""
    net: Net
    operators: Operators
    timers: list[TimerInfo]
    ranks: list[RankInfo]
    gradients: Gradients
    slices: Slices
    system: list[SystemSeries]


def read_report(
    client: Client, id: str, *, rank: int | None = None, marker: int | None = None, by: RollUp = "operator"
) -> Report:
    run, ranks = client.run(id), client.ranks(id, marker=marker)
    # A rank that only posted points, or has left the job, has metrics and no state.
    if rank is not None and all(info.rank != rank for info in ranks) and not client.metrics(id, rank=rank):
        raise NotFoundError(f"run {id!r} has no rank {rank}")
    net = client.net(id, rank=rank, marker=marker, max_points=CURVE_POINTS)
    operators = client.operators(id, rank=rank, marker=marker, by=by)
    if marker is not None and not net.total and not operators.sampled_steps:
        raise NotFoundError(f"run {id!r} has no sample with marker {marker}")
    metrics = sorted(
        client.metrics(id, rank=rank),
        key=lambda one: (one.name != run.objective.metric, not one.non_finite, one.name.count("/")),
    )
    return Report(
        run=run,
        findings=client.findings(id),
        metrics=metrics,
        curves={
            one.name: client.series(id, one.name, rank=one.rank, max_points=CURVE_POINTS) for one in metrics[:CURVES]
        },
        net=net,
        operators=operators,
        timers=client.timers(id, rank=rank),
        ranks=ranks,
        gradients=client.gradients(id, rank=rank, marker=marker, max_points=_GRADIENT_STEPS),
        slices=client.slices(id, rank=rank, marker=marker),
        system=client.system(id, rank=rank, max_points=CURVE_POINTS),
    )
