"""Opening pages in real headless Chromium, with the network off.

A test module gets the `browser` fixture by `from tests.browser import browser`.
"""

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

# What a drawn view holds: a Plotly figure's SVG, a CircuitsVis canvas, or an explorer.
DRAWN = ".main-svg, canvas, .explorer"


def chromium_path():
    """The Chromium on PATH. Without one the test is skipped, or fails if SORTINTERP_REQUIRE_BROWSER=1."""
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    if os.environ.get("SORTINTERP_REQUIRE_BROWSER") == "1":
        pytest.fail("SORTINTERP_REQUIRE_BROWSER=1, but there is no chromium on PATH")
    pytest.skip("there is no chromium on PATH")


@dataclass
class Visit:
    """An open Playwright page, with its console errors and its requests for anything but local files."""

    page: Any
    errors: list = field(default_factory=list)
    outside_requests: list = field(default_factory=list)

    def wait_for_views(self):
        """Wait until every view on the page is drawn, and return how many there are."""
        views = self.page.locator(".sortinterp-view").all()
        for view in views:
            view.locator(DRAWN).first.wait_for(state="attached")
        return len(views)

    def assert_clean(self):
        assert self.errors == []
        assert self.outside_requests == []

    def _on_console(self, message):
        if message.type == "error":
            self.errors.append(message.text)

    def _on_request(self, request):
        if not request.url.startswith(("file:", "data:", "blob:", "about:")):
            self.outside_requests.append(request.url)


class Browser:
    def __init__(self, chromium):
        self._chromium = chromium

    @contextlib.contextmanager
    def open(self, path, *, width=1100, height=800, check=True, **options):
        """Open an HTML file and wait for its views. With `check`, an error or an outside request fails the test."""
        viewport = {"width": width, "height": height}
        with self._chromium.new_context(offline=True, viewport=viewport, **options) as context:
            context.set_default_timeout(120_000)  # a busy machine is no failure
            visit = Visit(context.new_page())
            visit.page.on("console", visit._on_console)
            visit.page.on("pageerror", lambda error: visit.errors.append(str(error)))
            visit.page.on("request", visit._on_request)
            visit.page.goto(Path(path).resolve().as_uri())
            if check:
                visit.assert_clean()  # an error says more than the wait for a view that it broke
            visit.wait_for_views()
            yield visit
            if check:
                visit.assert_clean()


@contextlib.contextmanager
def launch():
    """A `Browser`, for use outside a fixture."""
    path = chromium_path()
    from playwright.sync_api import sync_playwright

    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses to run as root
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-gpu"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, chromium_sandbox=not as_root, args=flags)
        with contextlib.closing(chromium):
            yield Browser(chromium)


@pytest.fixture(scope="module")
def browser():
    with launch() as launched:
        yield launched
