"""`pytest --opscope`: a fault fails the test that made it. pytest always loads this, so it imports little."""

from __future__ import annotations  # older releases of pytest lack these types

import pytest

_FLAG, _MODES = "--opscope", ("trace", "guard")


def pytest_addoption(parser: pytest.Parser) -> None:
    # Whole words, since an option with an optional value would take the path that follows it.
    group = parser.getgroup("opscope")
    text = "record each test, and fail it if a NaN or Inf does harm; --opscope=guard does so in guard mode"
    group.addoption(_FLAG, action="store_const", const=_MODES[0], dest="opscope", help=text)
    texts = {mode: f"in {mode} mode" for mode in _MODES} | {"check": "also fail it on a certain finding of the checks"}
    for mode, text in texts.items():
        group.addoption(f"{_FLAG}={mode}", action="store_const", const=mode, dest="opscope", help=text)


def pytest_configure(config: pytest.Config) -> None:
    if mode := config.getoption("opscope"):
        from opscope.runner.recorded_tests import RecordedTests

        config.pluginmanager.register(RecordedTests(mode, config), "opscope-recorded-tests")
