"""Places where a page could show a number that the run never had, or hide one that it had."""

import math
import re
import time

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import observer
from tests.support.scripted import ScriptedJournal
from tests.web.driving import add_run, chart, drawn, hover

STARTED = round(time.time()) - 100_000


def test_smoothing_a_thinned_series_follows_its_mean(sqlite_server, visit):
    journal = ScriptedJournal("skewed", STARTED)
    for step, noise in enumerate(np.random.default_rng(0).exponential(1, 6000).tolist()):
        journal.log(step, STARTED + step, {"loss": noise}).net(step, STARTED + step, noise / 10)
        journal.log(step, STARTED + step, {"cpu_percent": noise}, "system")
    journal.end(STARTED + 6000).deliver(sqlite_server.service)
    page = visit(sqlite_server, "/runs/skewed", width=400)
    drawn(chart(page, "loss"))
    page.get_by_role("slider", name="Smoothing").fill("0.9")
    for title, mean in (("loss", 1), ("Sampled steps", 100)):
        raw, smoothed, *_ = drawn(chart(page, title), "traces[0].opacity < 1")
        assert np.mean(raw["y"]) > 1.5 * mean
        assert np.mean(smoothed["y"]) == pytest.approx(mean, rel=0.05)
    expect(page.locator("figure").filter(has=chart(page, "Process CPU"))).to_contain_text("zoom in to smooth")


def test_means_weigh_steps_by_their_odds_and_leave_out_what_is_not_finite(sqlite_server):
    journal = ScriptedJournal("r", STARTED)
    steps = [-(2**63), -1, 0, 2**63 - 2, 2**63 - 1]
    for step, value, odds in zip(steps, [1.0, 3.0, math.nan, 5.0, 9.0], [1, 3, 1, 1, 0], strict=True):
        journal.log(step, STARTED, {"loss": value}).net(step, STARTED, value, odds)
    journal.deliver(sqlite_server.service)

    def means(**query):
        query |= {"from_step": steps[0], "to_step": steps[-1], "buckets": 2}
        return sqlite_server.http.get(f"{sqlite_server.url}/runs/r/means", params=query).json()

    assert means(name="loss") == {"step": [-(2**63), 0], "mean": [2, 7]}
    assert means()["mean"] == [2.5, 5]


def test_a_gpu_stall_that_only_the_host_timed_is_in_the_chart(sqlite_server, visit):
    journal = ScriptedJournal("gpu", STARTED)
    for step in (0, 10, 20):
        journal.net(step, STARTED + 2 * step, 0.1, odds=10, host_seconds=0.02)
    journal.net(15, STARTED + 30, math.nan, odds=0, host_seconds=12.0).deliver(sqlite_server.service)
    page = visit(sqlite_server, "/runs/gpu?x=time&from=1&to=39")
    assert [(t["x"], t["y"]) for t in drawn(chart(page, "Sampled steps"))] == [([0, 20, 40], [0.1] * 3), ([30], [12])]


def test_zooming_the_gradient_norm_reads_the_steps_that_were_left_out(sqlite_server, visit):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with sqlite_server.run(id="long", sampling=observer.Sampling(1, operator_ratio=1)) as run:
        run.watch(model, optimizer)
        for _ in run.steps(range(130)):
            model(torch.ones(1)).sum().backward()
            optimizer.step()
    measured = sqlite_server.http.get("/runs/long/gradients?from_step=50&to_step=90").json()["step"]
    line = drawn(chart(visit(sqlite_server, "/runs/long?from=50&to=90"), "Total gradient norm"))[0]
    assert len(measured) > 30
    assert set(measured) <= set(line["x"])


def test_the_hover_label_gives_the_point_under_the_pointer_and_dates_the_others(sqlite_server, visit):
    add_run(sqlite_server, "short", [{"loss": 5}] * 3)
    add_run(sqlite_server, "long", [{"loss": "NaN" if step == 290 else 2} for step in range(300)])
    page = visit(sqlite_server, "/compare?run=short&run=long")
    tooltip = hover(page, chart(page, "loss"))
    expect(tooltip.locator("> div")).to_have_text([re.compile(r"^step \d\d$"), "shortat step 25", "long2"])


def test_64_bit_integers_keep_their_digits_in_a_config_and_break_no_axis(sqlite_server, visit):
    seeds = [2**63 + 1, 2**63 + 2]
    for seed in seeds:
        with sqlite_server.run(id=f"r{seed}", config={"seed": seed}) as run:
            for step in (10**18, 2 * 10**18):
                run.log({"loss": 1.0}, step)
    page = visit(sqlite_server, f"/compare?run=r{seeds[0]}&run=r{seeds[1]}")
    expect(page.locator("#config td")).to_have_text(["seed", *map(str, seeds)])
    drawn(chart(page, "loss"))
    page.goto(page.base)
    expect(page.locator("td.setting")).to_have_text([str(seed) for seed in reversed(seeds)])


def test_a_failed_run_is_not_called_clear_and_a_deleted_one_leaves_nothing_behind(sqlite_server, visit):
    sqlite_server.http.post("/runs", json={"id": "doomed", "config": {"lr": 1}}).raise_for_status()
    page = visit(sqlite_server, "/runs/doomed")
    page.clock.install()
    page.reload()
    expect(page.get_by_text("No findings")).to_be_visible()
    sqlite_server.http.post("/runs/doomed/points", json={"points": [], "status": "failed"}).raise_for_status()
    page.clock.fast_forward(3000)
    expect(page.locator(".headline .status")).to_have_text("failed")
    expect(page.get_by_text("No findings")).to_have_count(0)
    expect(page.locator("section:visible, dl")).to_have_count(2)
    sqlite_server.service.delete_run("doomed")
    page.clock.fast_forward(7000)
    expect(page.get_by_role("heading", level=1)).to_have_text("No such run")
    expect(page.locator("section:visible, dl")).to_have_count(0)
    # Away first, since the page goes on asking for the run.
    page.get_by_role("link", name="See all runs").click()
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    page.errors[:] = [error for error in page.errors if "404" not in error]


def test_two_markers_of_a_run_are_compared(sqlite_server, visit):
    journal = ScriptedJournal("tuned", STARTED)
    for step, (marker, seconds) in enumerate([(7, 4.0), (0, 1.5), (-1, 0.004)]):
        journal.net(step, STARTED + step, seconds, marker=marker)
    journal.end(STARTED + 3).deliver(sqlite_server.service)
    page = visit(sqlite_server, "/runs/tuned#markers")
    mean = page.get_by_role("table", name="Step time differences").locator("tbody tr").first.locator("td")
    expect(mean).to_have_text(["Mean", "1.50 s", "4 ms", "-99.7%"])
    page.get_by_label("First marker").select_option(label="Marker 7")
    page.get_by_label("Second marker").select_option(label="Marker 0")
    expect(page).to_have_url(re.compile("a_marker=7&b_marker=0"))
    expect(mean).to_have_text(["Mean", "4 s", "1.50 s", "-63%"])
