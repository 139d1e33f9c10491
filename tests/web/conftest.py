import shutil

import pytest

from tests.support.databases import require

PATIENCE_MS = 60_000
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Not for the session: Playwright keeps an event loop running on this thread, which other tests must not find.
@pytest.fixture(scope="module")
def browser():
    chromium = require(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """`visit(server, path)` signs in and opens a page. Ask for it after the server, so that the page closes first.

    Any error in the console, and any request that leaves `prefix` on that server, fails the test. A test that
    expects an error clears `page.errors`. `page.asked` lists the requests.
    """
    pages = []

    def open_page(server, path="/", *, prefix="", width=1300, height=900, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(PATIENCE_MS)
        page.errors, page.asked, page.base = [], [], server.url + prefix
        page.on("console", lambda message: message.type in ("error", "warning") and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on("request", lambda request: page.asked.append(request.url))
        pages.append(page)
        page.add_init_script(f"localStorage.setItem('observer-key {prefix}', '{server.link.partition('#key=')[2]}')")
        page.goto(f"{page.base}{path}")
        return page

    yield open_page
    troubles = [page.text_content("#trouble") for page in pages]
    for page in pages:
        page.close()
    for page, trouble in zip(pages, troubles, strict=True):
        assert (page.errors, trouble) == ([], "")
        assert [url for url in page.asked if not url.startswith((f"{page.base}/", "data:"))] == []
