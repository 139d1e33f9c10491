import math
import re
import time

import numpy as np
import torch
from playwright.sync_api import expect
from torch import nn

import observer
from tests.support.scripted import ScriptedJournal
from tests.web.driving import add_run, chart, drawn, hover, run_names

MARKUP = "<a href='x'><b>b</b></a><img src=x>&amp;%{y}$x$"
EVERY_STEP = observer.Sampling(1, operator_ratio=2, seed=0)


def train(server, id, *, name=None, layer="body", metric="loss", steps=12, depth=1, **options):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module(layer, nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)), nn.ReLU(), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    feature = np.linspace(0, 1, 2000)
    with server.run(id=id, name=name, sampling=EVERY_STEP, objective=metric, **options) as run:
        run.watch(model, optimizer)
        run.capture()
        for step in run.steps(range(steps)):
            optimizer.zero_grad()
            loss = model(torch.ones(4, 8)).square().mean()
            loss = loss * (math.nan if step >= steps - 3 else 1)
            loss.backward()
            optimizer.step()
            run.log({metric: loss})
        with run.timer(layer), run.timer("inner"):
            run.log_distribution(metric, np.arange(101.0))
            run.log_slices({layer: feature}, (feature > 0.8) + feature / 100)


def test_a_watched_run_shows_what_the_api_reports(sqlite_server, visit):
    train(sqlite_server, "watched", config={"optimizer": {"lr": 0.1}})
    page = visit(sqlite_server, "/runs/watched", color_scheme="dark")

    def api(route):
        return sqlite_server.http.get(f"/runs/watched/{route}").json()

    expect(page.locator("#step-time .key .clip")).to_contain_text(["forward", "backward", "optimizer"])
    assert drawn(chart(page, "Sampled steps"))[0]["x"] == api("net")["step"]

    tree = page.get_by_role("table", name="Operators", exact=True)
    branch = tree.get_by_role("button", name="body")
    was_open = branch.get_attribute("aria-expanded") == "true"
    expect(tree.get_by_role("cell", name="Linear")).to_have_count(2 * was_open)
    branch.press("Enter")
    expect(tree.get_by_role("cell", name="Linear")).to_have_count(2 * (not was_open))
    expect(branch).to_be_focused()
    assert [url.partition("?")[2] for url in page.asked if "/watched/operators" in url] == ["by=tree"]
    page.get_by_role("button", name="By type").click()
    expect(tree.get_by_role("columnheader").first).to_have_text("Type")
    assert set(tree.locator("td:first-child").all_inner_texts()) == {
        o["name"] for o in api("operators?by=type")["items"]
    }

    expect(page.locator("#captures td").first).to_have_text(api("captures")["items"][0]["operators"][0]["name"])
    expect(page.locator("#timers td:first-child")).to_have_text(["body", "inner"])
    expect(page.locator("#slices .prose")).to_have_text([api("slices")["items"][0]["sentence"]])
    expect(page.locator("#config td")).to_have_text(["optimizer.lr", "0.1"])
    assert drawn(chart(page, "Over time"))[-2]["y"] == [50, 50]

    layers = api("gradients")["layers"]
    norms, non_finite, *_ = drawn(chart(page, "By layer"))
    np.testing.assert_allclose([10 ** row[0] for row in norms["z"]], [layer["gradient_norm"][0] for layer in layers])
    assert [row[-1] for row in non_finite["z"]] == [1] * len(layers)

    plot = chart(page, "loss")
    dark = drawn(plot)[0]["line"]["color"]
    page.get_by_role("button", name="Light theme").click()
    drawn(plot, f"traces[0].line.color !== '{dark}'")
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_names_and_config_stay_text_and_fit_a_phone(sqlite_server, visit):
    config = {MARKUP: MARKUP, "__proto__": {"constructor": "w" * 3000}}
    names = dict.fromkeys(("name", "layer", "metric", "project", "group"), MARKUP)
    train(sqlite_server, "odd", depth=20, config=config, **names)
    add_run(
        sqlite_server, "plain", [{MARKUP: 1, "__proto__": 2}] * 2, name="W" * 500, project=MARKUP, config={MARKUP: 1}
    )

    def expect_text_alone():
        expect(page.locator("main img, [href=x], svg a, svg tspan")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400

    page = visit(sqlite_server, width=400)
    expect(run_names(page)).to_have_text(["W" * 500, MARKUP])
    expect(page.get_by_role("heading", level=2)).to_have_text(f"Lowest {MARKUP}")
    expect_text_alone()

    run_names(page).last.click()
    expect(page).to_have_title(f"{MARKUP} · Observer")
    expect(hover(page, chart(page, MARKUP)).locator(".clip")).to_have_text(MARKUP)
    expect(page.locator("#config td")).to_have_text([MARKUP, MARKUP, "__proto__.constructor", "w" * 3000])
    page.set_viewport_size({"width": 1300, "height": 900})
    page.reload()
    heat_map = chart(page, "By layer")
    drawn(heat_map)
    expect(heat_map.locator(".ytick").first).to_have_text(f"…{f'{MARKUP}.0.weight'[-39:]}")
    page.set_viewport_size({"width": 400, "height": 900})
    expect(page.locator("#slices")).to_contain_text("<img src=x>")
    expect_text_alone()

    page.goto(f"{page.base}/compare?run=odd&run=plain")
    expect(hover(page, chart(page, "__proto__")).locator(".clip")).to_have_text("W" * 500)
    expect(page.locator(".sections .legend li")).to_have_text([MARKUP, "W" * 500])
    expect(page.get_by_role("table", name="Operator differences")).to_contain_text(MARKUP)
    expect_text_alone()


def test_choosing_a_rank_shows_its_own_timings(sqlite_server, visit):
    for rank in range(2):
        with sqlite_server.run(id="pair", rank=rank, world_size=2, sampling=observer.Sampling(1)) as run:
            for _ in run.steps(range(3 + rank)):
                with run.timer(f"only on {rank}"):
                    pass
    page = visit(sqlite_server, "/runs/pair")
    expect(page.locator("#ranks tbody tr")).to_have_count(2)
    expect(page.locator("#timers td").first).to_have_text("only on 0")
    page.get_by_role("button", name="Show timings of rank 1").click()
    expect(page).to_have_url(re.compile("rank=1"))
    expect(page.locator("#timers td").first).to_have_text("only on 1")
    drawn(chart(page, "Sampled steps"), "traces[0].x.length === 4")


def test_system_readings_run_along_time_in_their_own_units(sqlite_server, visit):
    started = round(time.time()) - 100
    journal = ScriptedJournal("machine", started)
    for reading in (1, 2, 3):
        journal.log(0, started + 5 * reading, {"gpu/0/memory_bytes": reading * 2**30}, "system")
    journal.end(started + 20).deliver(sqlite_server.service)
    page = visit(sqlite_server, "/runs/machine")
    (line,) = drawn(chart(page, "GPU 0 memory"), "layout.yaxis.ticksuffix === ' GiB'")
    assert (line["x"], line["y"]) == ([5, 10, 15], [1, 2, 3])
    expect(page.get_by_role("navigation", name="Sections").get_by_role("link")).to_have_text(["System"])
