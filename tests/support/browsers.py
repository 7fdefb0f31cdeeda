"""Ways to drive and read the dashboard in Chromium. The fixtures are in `system/conftest.py`."""

import re

# A name for loopback that the browser does not take for a secure context.
FOREIGN_NAME = "dashboard.test"
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    f"--host-resolver-rules=MAP {FOREIGN_NAME} 127.0.0.1",
]
MARKUP = "<script>window.ran = true</script><img src=x onerror='window.ran = true'>"


def expect(target):
    # `make test` collects this file, and does not install Playwright.
    from playwright.sync_api import expect

    expect.set_options(timeout=15_000)
    return expect(target)


def excuse(page, pattern):
    """The browser itself logs each request that fails."""
    page.errors[:] = [each for each in page.errors if not re.search(pattern, each)]


def from_afar(server):
    return server.http.replace("127.0.0.1", FOREIGN_NAME)


def overflow(page):
    """The pixels by which the page, or any card, is too wide."""
    return page.evaluate(
        "Math.max(...[...document.querySelectorAll('html, .card')]"
        ".map((each) => each.scrollWidth - each.clientWidth))"
    )


def poll(page):
    """Has each card ask the server now, as it does when its tab comes back into sight."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def sign_in(page, name):
    """Types the token of one of `Site`'s tenants into the page that is open."""
    page.get_by_label("Token").fill(f"{name}-secret")
    page.keyboard.press("Enter")
    expect(page.locator("#caller")).to_contain_text(name)
