"""How long the web page takes in Chromium, on a small store and on a large one: `python -m benchmarks.web_page`."""

import contextlib
import shutil
import statistics
import tempfile
import time

from playwright.sync_api import sync_playwright

from tests.support.scripted import ScriptedJournal
from tests.support.servers import serving
from tests.web.conftest import OFFLINE

SIZES = {"small": (100, 50), "large": (10_000, 5_000)}
STEPS = 100
REPEATS = 5
# Playwright's own waits back off to half a second, which would show in the figures.
UNTIL_THERE = """async (wanted) => {
    for (const end = Date.now() + 60000; !document.querySelector(wanted); await new Promise(requestAnimationFrame))
        if (Date.now() > end) throw new Error(`${wanted} never appeared`);
}"""


@contextlib.contextmanager
def signed_in_pages(*links):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        pages = [browser.new_page(viewport={"width": 1400, "height": 900}) for _ in links]
        for page, link in zip(pages, links, strict=True):
            page.goto(link)
            page.wait_for_function("() => localStorage.length")
            page.goto("about:blank")
        yield pages


def fill(server, runs, series):
    now = time.time()
    wide = ScriptedJournal("wide", now - 2 * runs, project="wide")
    for step in range(STEPS):
        wide.log(step, now, {f"layer/{number}": number + 1 / (1 + step) for number in range(series)})
    wide.end(now).deliver(server.service)
    for number in range(runs):
        journal = ScriptedJournal(f"run-{number}", now - runs + number)
        journal.log(0, now, {"loss": 1.0 + number}).end(now).deliver(server.service)


def actions(page, server, runs):
    """Each ends when its result is on screen. They run in this order."""

    def appears(run):
        page.evaluate(UNTIL_THERE, f'td a[href$="/{run}"]')

    def list_runs():
        page.goto(server.url)
        appears(f"run-{runs - 1}")

    def sort_runs():
        page.get_by_role("button", name="Best").click()
        appears("run-0")

    def search_runs():
        page.get_by_label("Search runs").fill(f"run-{runs - 2}")
        appears(f"run-{runs - 2}")

    def first_chart():
        page.goto(f"{server.url}/runs/wide")
        page.evaluate(UNTIL_THERE, '[aria-label="Chart of layer/0"] .trace')

    def filter_metrics():
        page.get_by_label("Filter metrics").fill("layer/49")
        page.evaluate(UNTIL_THERE, '[aria-label="Chart of layer/49"] .trace')

    return list_runs, sort_runs, search_runs, first_chart, filter_metrics


def main():
    seconds = {}
    with (
        tempfile.TemporaryDirectory() as directory,
        serving(dir=f"{directory}/small") as small,
        serving(dir=f"{directory}/large") as large,
        signed_in_pages(small.link, large.link) as pages,
    ):
        plans = {}
        for (size, (runs, series)), server, page in zip(SIZES.items(), (small, large), pages, strict=True):
            fill(server, runs, series)
            plans[size] = page, actions(page, server, runs)
        # The sizes take turns, so that a busy machine slows both alike. The first round fills the browser's cache.
        for _ in range(1 + REPEATS):
            for size, (page, plan) in plans.items():
                for action in plan:
                    started = time.perf_counter()
                    action()
                    seconds.setdefault(action.__name__, {}).setdefault(size, []).append(time.perf_counter() - started)
                page.goto("about:blank")
    print(f"{'':16}{'small':>9}{'large':>9}{'ratio':>7}")
    for name, by_size in seconds.items():
        small_s, large_s = (statistics.median(by_size[size][1:]) for size in SIZES)
        print(f"{name:16}{small_s:8.2f}s{large_s:8.2f}s{large_s / small_s:7.2f}")


if __name__ == "__main__":
    main()
