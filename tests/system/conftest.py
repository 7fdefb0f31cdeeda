"""Chromium, and the server that the dashboard's tests share."""

import shutil
from urllib.parse import urlsplit

import pytest

from support.browsers import FLAGS, FOREIGN_NAME
from support.sites import Site


def _browser_scope(fixture_name, config):
    """Playwright keeps an event loop running, beside which other suites' `asyncio.run` fails."""
    return "session" if config.option.markexpr == "system" else "module"


@pytest.fixture(scope=_browser_scope)
def window():
    """A window costs Chromium more than a tab does. The dashboard stores nothing beyond its tab."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        window = browser.new_context(
            viewport={"width": 1280, "height": 600}, reduced_motion="reduce"
        )
        # It would close with its last tab.
        window.new_page()
        yield window


@pytest.fixture
def page(window):
    """Fails its test on any console error that the test does not take from `page.errors`."""
    with window.new_page() as page:
        page.errors, page.urls = [], []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
        assert page.errors == []
        port = urlsplit(page.url).port
        own = {("http", f"{host}:{port}") for host in ("127.0.0.1", FOREIGN_NAME)}
        assert {urlsplit(url)[:2] for url in page.urls} <= own


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A `Site` for tests that break nothing. It has other tests' jobs and totals too."""
    with Site(tmp_path_factory.mktemp("site")) as shared:
        yield shared
        assert "Traceback" not in shared.log, shared.log
