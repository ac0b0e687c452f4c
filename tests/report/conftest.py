import contextlib
import functools
import os
import shutil
import threading
from pathlib import Path

import psutil
import pytest
from harness import once
from stored import restore

import opscope

PROGRAMS = Path(__file__).with_name("reported_runs.py")
STORIES = Path(__file__).with_name("stories.py")
# The name of a module in those programs, which cannot be imported without PyTorch.
HOSTILE = """</script><img src=x onerror="alert('run')">{{ 7 * 7 }}&amp;<!--"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PROGRAM_NAMES = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox-esr", "firefox")}
# The channel has Playwright drive an ordinary Firefox, through WebDriver BiDi, and not a build of its own.
LAUNCH = {"chromium": {"args": QUIET}, "firefox": {"channel": "moz-firefox"}}
OWN_SCHEMES = ("data:", "about:")
MOST_SECONDS = 120


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return restore("reported", PROGRAMS, tmp_path_factory.mktemp("report") / "runs")


@pytest.fixture(scope="session")
def fault(runs):
    return opscope.open(runs / "fault")


@pytest.fixture(scope="session")
def fault_page(fault, tmp_path_factory):
    return Path(fault.report(tmp_path_factory.mktemp("page") / "a page.html").file)


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    return once(tmp_path_factory, "torch", STORIES)


@pytest.fixture(scope="session")
def page_of(stories):
    @functools.cache
    def written(name):
        return Path(opscope.open(stories / name).report(stories / f"{name}.{os.getpid()}.html").file)

    return written


@contextlib.contextmanager
def deadline(driver):
    """Some of Playwright's calls have no timeout. Once the browser is killed they fail, and so does the test."""

    def kill_browser():
        for process in driver.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    timer = threading.Timer(MOST_SECONDS, kill_browser)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@pytest.fixture(scope="module", params=PROGRAM_NAMES)
def browser(request):
    """With Playwright's process. Not for the session: that holds the thread's event loop, which the UI's tests need."""
    from playwright.sync_api import sync_playwright

    if not (path := next(filter(None, map(shutil.which, PROGRAM_NAMES[request.param])), None)):
        (pytest.fail if os.environ.get("OPSCOPE_REQUIRE_BROWSER") else pytest.skip)(f"there is no {request.param}")
    earlier = set(psutil.Process().children())
    with sync_playwright() as playwright:
        (driver,) = set(psutil.Process().children()) - earlier
        with deadline(driver):
            launched = getattr(playwright, request.param).launch(executable_path=path, **LAUNCH[request.param])
        yield launched, driver
        with deadline(driver):
            launched.close()


@pytest.fixture
def visit(browser):
    """Opens a file, at an address within it. The test fails if the page logs anything, or asks for anything else."""
    (launched, driver), opened, complaints = browser, [], []

    def visit_file(path, fragment=""):
        opened.append(path.as_uri())
        page.goto("about:blank")
        page.goto(path.as_uri() + fragment)
        return page

    with deadline(driver):
        page = launched.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda asked: asked.url.startswith((*OWN_SCHEMES, *opened)) or complaints.append(asked.url))
        yield visit_file
        page.close()
    assert not complaints
