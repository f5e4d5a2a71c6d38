import contextlib

import pytest

from profiling_daemon.analysis.report import summarize
from profiling_daemon.exports.page import render
from tests.viewers import chromium, tab


@pytest.fixture(scope="module")
def browser():
    """It ends with its module, since Playwright's event loop would be in the way of async tests."""
    with chromium() as started:
        yield started


@pytest.fixture
def open_page(browser, home):
    """Opens a capture's page. The test fails if the page has an error, or asks for anything."""
    with contextlib.ExitStack() as stack:

        def opened(capture, selection=None, **options):
            path = home / "page.html"
            path.write_text(render(summarize(capture, selection=selection), capture.name), encoding="utf-8")
            return stack.enter_context(tab(browser, path, **options))

        yield opened
