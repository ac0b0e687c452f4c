"""Records each test, with the fixtures that it sets up, and keeps the recording only if the test failed by it."""

import re
import shutil
import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from opscope.capture.options import Options
from opscope.capture.session import Session
from opscope.capture.stop import UNKNOWN, Stop
from opscope.recording.errors import OpscopeError
from opscope.recording.layout import ANSWER_JSON, RUNS, read_json
from opscope.recording.phrases import place
from opscope.recording.printable import printable
from opscope.recording.vocabulary import GapId
from opscope.runner.block import Block
from opscope.runner.job import descriptions
from opscope.runner.verdict import why_command

_LONGEST_LABEL = 80


class _Stopped(Stop, pytest.fail.Exception):  # type: ignore[misc, name-defined]
    """pytest keeps a failure of this kind in a shared fixture, and repeats it for each test that needs the fixture."""

    def __init__(self, status: int) -> None:
        pytest.fail.Exception.__init__(self, "stopped by opscope", pytrace=False)
        self.code = status


class RecordedTests:
    def __init__(self, mode: str, config: pytest.Config) -> None:
        self._options = Options.parse(checks=True) if mode == "check" else Options.parse(mode=mode)
        self._runs = config.invocation_params.dir / RUNS
        self._had_runs, self._is_worker = self._runs.exists(), hasattr(config, "workerinput")
        self._block: Block | None = None
        self._unchecked: dict[str, list[str]] = {}  # the tests, by the gap that could hide their harm
        self._suspected: list[str] = []
        self._is_unhooked = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if Session.active is None:
            label = re.sub(r"[^\w.-]+", "-", item.name).strip("-")[:_LONGEST_LABEL]
            try:
                self._block = Block(None, label, self._options, sys._getframe(), runs=self._runs)
                self._block.session.stopper.kind = _Stopped
            except OpscopeError as error:
                pytest.exit(f"opscope: {error}", pytest.ExitCode.USAGE_ERROR)

    # Within pytest's own wrapper, which then has the last word on a test that is expected to fail.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, pytest.TestReport]:
        error = call.excinfo.value if call.excinfo else None
        if self._block is None or (call.when == "setup" and error is None):
            return (yield)  # type: ignore[no-any-return]
        block, self._block = self._block, None
        answer = block.end(error)
        report: pytest.TestReport = yield
        if answer:
            if isinstance(error, _Stopped):
                error.msg = answer
            is_own_failure = report.failed and not (call.excinfo and call.excinfo.errisinstance(Stop))
            also = f"\n\nThe test also failed by itself:\n{report.longreprtext}" if is_own_failure else ""
            report.outcome = "failed"
            report.longrepr = f"{answer}\nTo see this again: {why_command(block.folder, None)}{also}"
            return report
        processes = descriptions(block.folder).values()
        gaps = [gap for facts in processes for gap in facts.get("gaps", ()) if gap["id"] != GapId.NO_OPS]
        # On the report, so that they also come back from the workers of xdist.
        vars(report)["opscope_gaps"] = [gap["text"] for gap in gaps if gap["hides_harm"]]
        vars(report)["opscope_unhooked"] = any(facts.get("unhooked") for facts in processes)
        findings = (read_json(block.folder / ANSWER_JSON) or {}).get("findings", ())
        vars(report)["opscope_suspected"] = [
            f"{own['id']} at {place(own['file'], own['line'])}: {own['text']}" for own in findings
        ]
        shutil.rmtree(block.folder, ignore_errors=True)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._is_unhooked |= getattr(report, "opscope_unhooked", False)
        self._suspected += [f"{report.nodeid}, {text}" for text in getattr(report, "opscope_suspected", ())]
        for text in getattr(report, "opscope_gaps", ()):
            self._unchecked.setdefault(text, []).append(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._block:  # the run was interrupted
            sys.stderr.write(self._block.end(KeyboardInterrupt()))
        if self._is_unhooked and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = UNKNOWN
        with suppress(OSError):
            if not (self._had_runs or self._is_worker) and not any(path.is_dir() for path in self._runs.iterdir()):
                (self._runs / ".gitignore").unlink()
                self._runs.rmdir()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for text in self._suspected:
            terminalreporter.line(f"opscope suspects in {printable(text)}", yellow=True)
        for text, (first, *others) in self._unchecked.items():
            more = f" and {len(others)} more" if others else ""
            terminalreporter.line(f"opscope could not check {first}{more}: {text}", yellow=True)
