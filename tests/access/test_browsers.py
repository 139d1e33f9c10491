import contextlib
import http.server
import shutil
import threading

import httpx
import pytest

from observer_server.api.keys import browser_key
from tests.support.databases import require
from tests.support.servers import serving

HTML = {"Accept": "text/html"}


def test_pages_without_a_key_hold_no_data(guarded):
    existing, missing = (guarded.anyone.get(f"/runs/{run_id}", headers=HTML).text for run_id in "ab")
    assert existing == missing.replace('data-run="b"', 'data-run="a"')
    assert guarded.anyone.get("/api/v1/runs", headers=HTML).json()["field"] == "token"


@pytest.mark.parametrize(("who", "status"), [("full", 200), ("read", 200), ("write", 403), ("wrong", 401)])
def test_signing_in_never_yields_more_than_reading(guarded, who, status):
    token = guarded.tokens.get(who, "some-other-token")
    response = guarded.anyone.get("/sign-in", headers={"Observer-Key": token})
    assert response.status_code == status
    assert token not in f"{response.text}{response.headers}"
    key = response.json().get("key", "none")
    for headers in ({"Observer-Key": key}, {"Authorization": f"Bearer {key}"}):
        assert guarded.anyone.get("/api/v1/runs/a", headers=headers).status_code == (200 if status == 200 else 401)
        assert guarded.anyone.delete("/api/v1/runs/a", headers=headers).status_code in (401, 403)


def test_key_expires_with_its_token():
    with serving(read_token="first") as server:
        key = server.http.get(f"{server.url}/sign-in", headers={"Authorization": "Bearer first"}).json()["key"]
    for token, status in (("first", 200), ("second", 401)):
        with serving(read_token=token) as server:
            response = httpx.get(f"{server.url}/api/v1/runs", headers={"Observer-Key": key}, trust_env=False)
            assert response.status_code == status


def test_other_origins_and_foreign_hosts_are_refused_by_their_headers():
    with serving(no_auth=True) as server:
        for headers, status in [
            ({}, 201),
            ({"Origin": server.url}, 201),
            ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 201),
            ({"Host": "[::1]:9000"}, 201),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
            ({"Host": "other.invalid", "Origin": "http://other.invalid"}, 403),
            ({"Host": "127.0.0.1.other.invalid"}, 403),
            ({"Host": "[broken"}, 403),
        ]:
            assert server.http.post("/runs", json={}, headers=headers).status_code == status, headers
        assert len(server.client.runs()) == 4


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    program = require(shutil.which("chromium"), "Chromium")
    # No name resolves but the one that stands for a page's own name pointed at this host.
    rules = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[rules, "--no-proxy-server"])
        yield browser
        browser.close()


@contextlib.contextmanager
def another_site(received_headers=None):
    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if received_headers is not None:
                received_headers.append(str(self.headers))
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<!doctype html><body>")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


READ_AND_WRITE = """async api => {
    const headers = localStorage.length ? {"Observer-Key": localStorage.getItem("observer-key ")} : {};
    const attempt = (path, options) => fetch(api + path, {credentials: "include", headers, ...options})
        .then(answer => answer.text(), () => "");
    await attempt("/runs", {method: "POST", mode: "no-cors", body: '{"id": "planted"}'});
    await attempt("/runs/a", {method: "DELETE"});
    return await attempt("/runs/a") + await attempt("/runs/a", {mode: "no-cors"});
}"""


def test_in_chromium_the_form_signs_in_and_another_port_gains_nothing(chromium, guarded):
    received_headers = []
    with chromium.new_context() as context, another_site(received_headers) as site:
        page = context.new_page()
        page.goto(f"{guarded.url}/runs/a?rank=0#config")
        for token, error in (("wröng", "is wrong"), ("other", "is wrong"), (guarded.tokens["write"], "only write")):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()
            page.get_by_text(error).wait_for()
        page.get_by_label("Token").fill(f" {guarded.token} ")
        page.get_by_role("button", name="Sign in").click()
        page.get_by_text("hidden-plan").wait_for()
        assert page.url == f"{guarded.url}/runs/a?rank=0#config"
        assert page.evaluate("Object.values(localStorage)") == [browser_key(guarded.token)]
        assert "hidden-plan" in page.evaluate(READ_AND_WRITE, f"{guarded.url}/api/v1")
        page.goto(site)
        assert page.evaluate(READ_AND_WRITE, f"{guarded.url}/api/v1") == ""
        assert context.cookies() == []
    assert browser_key(guarded.token) not in received_headers[0]
    assert [run.id for run in guarded.client.runs()] == ["a"]


def test_in_chromium_a_link_signs_in_without_its_key_in_any_request_url(chromium, guarded, tmp_path):
    with serving(dir=tmp_path / "other", token="another-token") as other, chromium.new_context() as context:
        other.http.post("/runs", json={"name": "other-name"})
        page, request_urls = context.new_page(), []
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto(f"{guarded.url}/#key=expired")
        page.get_by_text("That link is no longer valid.").wait_for()
        # In the open tab, then on another server, and then again with the stored key and an expired link.
        for url, name in (
            (guarded.link, "hidden-name"),
            (other.link, "other-name"),
            (f"{guarded.url}/#key=x", "hidden-name"),
        ):
            page.goto(url)
            page.get_by_role("link", name=name).first.wait_for()
            assert "key" not in page.url
    assert [url for url in request_urls if "key=" in url] == []


def test_in_chromium_another_sites_page_gains_nothing_from_a_server_without_tokens(chromium):
    with serving(no_auth=True) as server, chromium.new_context() as context, another_site() as site:
        server.http.post("/runs", json={"id": "a", "config": {"plan": "hidden-plan"}})
        page, rebound = context.new_page(), server.url.replace("127.0.0.1", "rebound.test")
        for origin, target in ((site, server.url), (rebound, rebound)):
            page.goto(origin)
            assert "hidden-plan" not in page.evaluate(READ_AND_WRITE, f"{target}/api/v1")
        assert [run.id for run in server.client.runs()] == ["a"]
        # The same script does write from the server's own origin.
        page.goto(f"{server.url}/healthz")
        page.evaluate(READ_AND_WRITE, f"{server.url}/api/v1")
        assert [run.id for run in server.client.runs()] == ["planted"]
