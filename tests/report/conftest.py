import os
import shutil
from pathlib import Path

import pytest
from stored import restore

import opscope

PROGRAMS = Path(__file__).with_name("reported_runs.py")
# The name of a module in those programs, which cannot be imported without PyTorch.
HOSTILE = """</script><img src=x onerror="alert('run')">{{ 7 * 7 }}&amp;<!--"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return restore("reported", PROGRAMS, tmp_path_factory.mktemp("report") / "runs")


@pytest.fixture(scope="session")
def fault(runs):
    return opscope.open(runs / "fault")


@pytest.fixture(scope="session")
def fault_page(fault, tmp_path_factory):
    return Path(fault.report(tmp_path_factory.mktemp("page") / "a page.html").file)


@pytest.fixture(scope="module")
def chromium():
    """Not for the session: while it lasts, Playwright holds the thread's event loop, which the UI's tests need."""
    from playwright.sync_api import sync_playwright

    if not (path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        (pytest.fail if os.environ.get("OPSCOPE_REQUIRE_BROWSER") else pytest.skip)("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(chromium):
    """Opens a file. The test fails if the page logs anything, or asks for anything but itself."""
    page, opened, complaints = chromium.new_page(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: request.url.startswith(("data:", *opened)) or complaints.append(request.url))

    def visit_file(path):
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield visit_file
    page.close()
    assert not complaints
