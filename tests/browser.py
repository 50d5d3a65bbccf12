"""A headless Chromium that reaches only loopback."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_page(**options):
    """`page.problems` gathers script errors, server errors and requests for other hosts."""
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    assert program, "These tests need Chromium: scripts/ensure-installed chromium"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        page = browser.new_page(reduced_motion="reduce", **options)
        page.problems = problems = []

        def note_request(request):
            if urlsplit(request.url).hostname not in ("127.0.0.1", None):
                problems.append(request.url)

        page.on("request", note_request)
        page.on("response", lambda it: it.status >= 500 and problems.append((it.status, it.url)))
        page.on("pageerror", lambda error: problems.append(error))
        yield page
        browser.close()
