"""/metrics."""

import contextlib
import gzip

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from observer_server.analysis.findings import FindingSettings
from observer_server.background import Worker
from observer_server.errors import ServiceError
from observer_server.prometheus.assessor import Assessor
from observer_server.prometheus.exposition import render
from observer_server.prometheus.scrape import scrape
from observer_server.prometheus.service_series import RequestTiming, ServiceSeries
from observer_server.prometheus.settings import MetricsSettings
from observer_server.service import Service
from observer_server.settings import parse_settings

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_ASSESS_INTERVAL_S = 0.25


def install(app: FastAPI, service: Service) -> None:
    settings, finding_settings = parse_settings(MetricsSettings), parse_settings(FindingSettings)
    own = ServiceSeries(service)
    assessor = Assessor(service, settings, own.assessment_failures)
    service.workers.append(Worker("assessor", assessor.take_turn, _ASSESS_INTERVAL_S))
    app.add_middleware(RequestTiming, series=own)

    @app.get("/metrics", tags=["health"], response_class=PlainTextResponse)
    def metrics(request: Request) -> Response:
        """Live runs and the service itself, for Prometheus."""
        # A failed scrape would silence every run's alerts, so a backlog is exported instead.
        with contextlib.suppress(ServiceError):
            service.catch_up(None)
        with service.database.read() as db:
            lines = scrape(db, service.clock(), settings, finding_settings)
        assessor.note_scrape()
        body, headers = "".join(render(lines)).encode() + generate_latest(own), {"Vary": "Accept-Encoding"}
        if "gzip" in request.headers.get("accept-encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        return Response(body, headers=headers, media_type=_TEXT_FORMAT)
