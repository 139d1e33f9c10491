"""Every read through each interface that has it, on two stores ten times apart. No ratio should be above 10."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

from benchmarks import scrape
from benchmarks.loads import read_stores
from benchmarks.loads.read_stores import LARGE, SMALL
from benchmarks.loads.rig import metered_server, seconds_of
from benchmarks.web_page import UNTIL_THERE, signed_in_pages
from observer_server.api.keys import browser_key
from tests.support.databases import throwaway_postgres

MOST_REPEATS = 15
# A cell ends once it has taken this long, which leaves a slow one with two or three repeats.
CELL_S = 1.0
UNITS = {
    "runs": "runs",
    "live": "live runs",
    "series": "series",
    "steps": "steps",
    "resumes": "resumes",
    "net": "net samples",
    "operators": f"samples of {read_stores.OPERATORS} operators",
    "ranks": "ranks",
    "distributions": "distribution windows",
    "slices": "slice windows",
    "gradients": f"readings of {read_stores.LAYERS} layers",
    "timers": "timers",
}


class Read(NamedTuple):
    """`{run}` stands for the axis's run. `page` is an address, and what must appear there."""

    title: str
    python: Callable | None = None
    rest: str | None = None
    cli: str | None = None
    page: tuple[str, str] | None = None


def listing(title, sort):
    return Read(
        title,
        lambda client, _: client.runs(sort=sort, limit=100),
        f"/runs?sort={sort}",
        f"runs --sort={sort}",
        (f"/?sort={sort}", "td a.strong"),
    )


def part(title, method, shown=None, route=None, **query):
    """One of `Client`'s methods that reads a run, with its route and its place on the run's page."""
    return Read(
        title,
        lambda client, run: getattr(client, method)(run, **query),
        f"/runs/{{run}}/{route or method}?{'&'.join(f'{name}={value}' for name, value in query.items())}",
        page=shown and (f"/runs/{{run}}{shown.split()[0]}", shown),
    )


def read_all(items):
    for _ in items:
        pass


CHART = part("chart", "series", "#curves .trace", name="loss", max_points=1000)
METRICS = part("metrics", "metrics")
FINDINGS = part("findings", "findings")
SHOW = Read("`show`", cli="show {run}")
EXPORT = Read("export", lambda client, run: read_all(client.pages(run)), cli="export {run}")
TRACE = Read("whole trace", lambda client, run: read_all(client.trace(run)), cli="export {run} --format trace")
COMPARE = Read(
    "compare",
    lambda client, run: client.compare(run, "operators"),
    "/compare?a={run}&b=operators",
    "compare {run} operators",
    ("/compare?run={run}&run=operators#differences", "#differences td"),
)
READS = {
    "runs": [
        listing("list, newest first", "-created"),
        listing("list by name", "name"),
        listing("list by best", "best"),
        listing("list by a metric", "-max:accuracy"),
        Read("search", lambda client, _: client.runs(search="run-99"), "/runs?search=run-99", "runs --search run-99"),
        Read("list all", lambda client, _: client.runs(), cli="runs --json"),
        Read("leaderboard", lambda client, _: client.leaderboard("sweep"), "/leaderboard?project=sweep"),
        Read(
            "leaderboard by a metric",
            lambda client, _: client.leaderboard("sweep", metric="accuracy", mode="max"),
            "/leaderboard?project=sweep&metric=accuracy&mode=max",
        ),
        Read("one run", lambda client, _: client.run("run-1"), "/runs/run-1", "show run-1"),
    ],
    "series": [METRICS, CHART, FINDINGS, SHOW, EXPORT],
    "steps": [CHART, part("whole series", "series", name="loss"), part("best", "best"), FINDINGS, SHOW, EXPORT],
    "resumes": [CHART, part("best", "best"), SHOW],
    "net": [part("net", "net", "#step-time .trace", max_points=1000), FINDINGS, SHOW],
    "operators": [
        part("operators", "operators", "#operators td", by="tree"),
        Read("trace, first page", lambda client, run: next(client.trace(run)), "/runs/{run}/trace?limit=100"),
        SHOW,
    ],
    "ranks": [METRICS, CHART, part("ranks", "ranks", "#ranks td"), FINDINGS, COMPARE, SHOW, EXPORT, TRACE],
    "distributions": [
        part("distributions", "distributions", "#distributions td"),
        part("history of one", "distribution_history", route="distributions/history", name="values/0"),
    ],
    "slices": [part("slices", "slices", "#slices td")._replace(cli=SHOW.cli)],
    "gradients": [
        part("gradients", "gradients", "#gradients .trace")._replace(cli=SHOW.cli),
        part("layers' distributions", "distributions", "#distributions td"),
    ],
    "timers": [part("timers", "timers", "#timers td")._replace(cli=SHOW.cli)],
    # Last, since the server goes on assessing live runs in the background.
    "live": [Read("Prometheus scrape", rest="{url}/metrics"), Read("`top`", cli="top --once")],
}


def command(server, line):
    environment = {**os.environ, "OBSERVER_URL": server.url, "OBSERVER_TOKEN": server.token}
    arguments = [sys.executable, "-m", "observer_server", *line.split()]
    subprocess.run(arguments, env=environment, stdout=subprocess.DEVNULL, check=True)


def open_page(server, path, wanted):
    try:
        started = time.perf_counter()
        server.page.goto(server.url + path)
        server.page.evaluate(UNTIL_THERE, wanted)
        return time.perf_counter() - started
    finally:
        # The rest of the page must not go on loading under the next figure.
        server.page.wait_for_load_state("networkidle")
        server.page.goto("about:blank")


def timers_of(read, run):
    """For each interface, what takes a server and returns seconds. None where the interface lacks this read."""

    def rest(server):
        return server.http.get(read.rest.format(run=run, url=server.url)).raise_for_status()

    return (
        read.python and (lambda server: seconds_of(lambda: read.python(server.client, run))),
        read.rest and (lambda server: seconds_of(lambda: rest(server))),
        read.cli and (lambda server: seconds_of(lambda: command(server, read.cli.format(run=run)))),
        read.page and (lambda server: open_page(server, read.page[0].format(run=run), read.page[1])),
    )


def cell(timer, servers, most_repeats=MOST_REPEATS):
    """The sizes take turns, so that a busy machine slows both alike."""
    if timer is None:
        return ""
    rounds, deadline = [], time.monotonic() + CELL_S
    while len(rounds) < most_repeats and (len(rounds) < 2 or time.monotonic() < deadline):
        rounds.append([timer(server) for server in servers])
    small_s, large_s = map(statistics.median_low, zip(*rounds, strict=True))
    return f"{large_s * 1e3:,.{1 if large_s < 0.01 else 0}f} ({large_s / small_s:.1f})"


def deletions(servers):
    """One each, of runs that take ten times the space in the large store."""
    timers = (
        lambda server: seconds_of(lambda: server.client.delete("series")),
        lambda server: seconds_of(lambda: server.http.delete("/runs/operators").raise_for_status()),
        lambda server: seconds_of(lambda: command(server, "delete gradients --yes")),
    )
    return [*(cell(timer, servers, 1) for timer in timers), ""]


def add_live_runs(server, count):
    over_http = SimpleNamespace(service=SimpleNamespace(ingestor=server.client))
    for number in range(count):
        scrape.add_run(over_http, f"live-{number}", 50, scrape.METRICS)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def table(servers):
    row("Store", "Read", "Python", "REST", "CLI", "Page")
    row("---", "---", *["---:"] * 4)
    for axis, reads in READS.items():
        if axis == "live":
            row("The runs of series, operators, gradients", "delete", *deletions(servers))
            for server, sizes in zip(servers, (SMALL, LARGE), strict=True):
                add_live_runs(server, sizes[axis])
        labels = itertools.chain([f"{LARGE[axis]:,} {UNITS[axis]}"], itertools.repeat(""))
        for label, read in zip(labels, reads, strict=False):
            row(label, read.title, *(cell(timer, servers) for timer in timers_of(read, axis)))


def measure(directory, options):
    with contextlib.ExitStack() as stack:
        second_url = stack.enter_context(throwaway_postgres()) if options.database_url else None
        stores = {directory / "small": (second_url, SMALL), directory / "large": (options.database_url, LARGE)}
        servers = []
        for place, (url, sizes) in stores.items():
            read_stores.fill(place / "server", url, sizes)
            servers.append(stack.enter_context(metered_server(place, url, *options.serve)))
        links = [f"{server.url}/#key={browser_key(server.token)}" for server in servers]
        for server, page in zip(servers, stack.enter_context(signed_in_pages(*links)), strict=True):
            server.page = page
            open_page(server, "/runs/timers", ".trace")  # fills the browser's cache
        print("Milliseconds on the large store, and in brackets the ratio to a tenth of it\n")
        table(servers)
