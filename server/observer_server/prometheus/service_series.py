"""The figures of this one process. Unlike the runs', they differ between replicas and add up."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from observer.version import __version__
from observer_server.api import PREFIX
from observer_server.api.prefix import route_path
from observer_server.service import Service

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"))
_BOUNDS_S = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 5.0)


class ServiceSeries(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Info("observer_build", "The service's version.", registry=registry).info({"version": __version__})
        self.requests = Counter(
            "observer_http_requests", "Requests answered.", ("method", "route", "code"), registry=registry
        )
        self.durations = Histogram(
            "observer_http_request_duration_seconds",
            "Time to answer a request.",
            ("method", "route"),
            buckets=_BOUNDS_S,
            registry=registry,
        )
        self.assessment_failures = Counter(
            "observer_assessment_failures", "Assessments that failed; the log has the cause.", registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            # The library's switch for these is process-wide.
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        committed = self._service.ingestor.bytes_committed
        yield CounterMetricFamily("observer_ingested_bytes", "Journal bytes committed.", committed)
        backlog_bytes = self._service.follower.get_backlog_bytes()
        yield GaugeMetricFamily("observer_backlog_bytes", "Local journal bytes not stored yet.", backlog_bytes)


class RequestTiming:
    """Labels come from the route's pattern and never from the request, so no client can add series."""

    def __init__(self, app: ASGIApp, series: ServiceSeries) -> None:
        self._app, self._series = app, series

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 500

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            if scope["type"] == "http":
                method = scope["method"] if scope["method"] in _METHODS else "other"
                route = _pattern(scope)
                self._series.requests.labels(method, route, status).inc()
                self._series.durations.labels(method, route).observe(time.perf_counter() - began)


def _pattern(scope: Scope) -> str:
    """An API route's own path may lack its prefix, and would then pass for the page of the same name."""
    path: str | None = getattr(scope.get("route"), "path", None)
    if path is None:
        return "other"
    return PREFIX + path.removeprefix(PREFIX) if route_path(scope).startswith(PREFIX) else path
