"""The full-screen UI, driven by Textual's pilot."""

import asyncio
import contextlib
import functools

import pytest

import opscope
from opscope.views.ui.app import Inspector


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def wait(self):
        for _ in range(2):
            await self.pilot.pause()
            while any(not worker.is_finished for worker in self.app.workers):
                await asyncio.sleep(0.01)
        await self.pilot.pause()

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.wait()

    async def enter(self, line):
        self.app.action_to_prompt()
        self.app.prompt.value = line
        await self.press("enter")

    async def click(self, pane, text):
        """Scroll to the first place where `text` is, and click it."""
        pane.place_cursor(next(at for at, line in enumerate(pane.lines) if text in line.plain))
        await self.wait()
        y, line = next((y, line) for y, line in enumerate(rows(pane)) if text in line)
        await self.pilot.click(pane, offset=(line.index(text) + pane.gutter.left, y + pane.gutter.top))
        await self.wait()


def rows(pane):
    return [pane.render_line(y).text for y in range(pane.size.height)]


def visible(pane):
    return "\n".join(rows(pane))


def whole(pane):
    return "\n".join(line.plain for line in pane.lines)


def drive(scenario, path, size):
    async def run():
        async with Inspector(opscope.open(path)).run_test(size=size) as pilot:
            await (user := User(pilot)).wait()
            await scenario(user, pilot.app)

    asyncio.run(run())


@pytest.fixture
def inspecting(detector):
    """Runs the function that it decorates, in the UI at 80x24."""
    return functools.partial(drive, path=detector.path, size=(80, 24))


@pytest.mark.parametrize("size", [(80, 24), (160, 50)])
def test_it_opens_on_the_answer_with_every_pane_in_view(detector, size):
    async def scenario(user, app):
        assert "log of zero" in visible(app.page)
        assert "return torch.log(ratio)" in visible(app.source)
        assert "Inf encode@" in visible(app.tensors)
        assert "1 -Inf" in visible(app.detail) and "▄▄▄!▄" in visible(app.detail)
        parts = (app.page, app.source, app.tensors, app.detail, app.prompt)
        assert all(app.screen.region.contains_region(part.region) for part in parts)

    drive(scenario, detector.path, size)


def test_links_by_mouse_and_the_way_back(fresh_detector):
    async def scenario(user, app):
        await user.enter("ni body/addmm -t")
        await user.click(app.page, "torch/nn/modules/linear.py:")
        assert "return F.linear(" in app.page.lines[app.page.row].plain and "F.linear(" in visible(app.page)
        await user.click(app.page, "head/addmm/grad/mm")
        assert all(part in whole(app.page) for part in ("Attributes", "Dumps", "Traceback"))
        assert app.selected.name == "head/addmm/grad/mm:0"
        await user.click(app.tensors, "body/addmm:0")
        assert "Numeric summary" in whole(app.page)
        await user.press("alt+left", "alt+left")
        assert "F.linear(" in visible(app.page)
        await user.press("alt+right")
        assert visible(app.page).startswith("head/addmm")

    drive(scenario, fresh_detector.path, (80, 24))


def test_links_by_keyboard(detector, inspecting):
    @inspecting
    async def _(user, app):
        await user.enter("/train.py:")
        await user.press("enter")
        assert "torch.log(ratio)" in app.page.lines[app.page.row].plain
        assert r"[bold red]Not markup[/] \x1b]0;title\x07" in visible(app.page)
        await user.press("down", "enter")
        assert visible(app.page).startswith(detector.name("torch.log", "log", "encode"))
        await user.press("tab", "up")
        assert app.focused is app.tensors and app.selected.op == "div"
        await user.press("[")
        assert (app.selected.op, app.selected.step) == ("div", 2)
        await user.press("f4")
        assert " ok " not in whole(app.tensors) and "/log:0" in visible(app.tensors)
        await user.press("f2")
        assert app.tensors.size.height > 15
        await user.press("l", "t")
        assert app.prompt.value == "lt" and app.page.size.height > 5


def test_the_prompt_completes_recalls_and_survives_mistakes(inspecting):
    @inspecting
    async def _(user, app):
        await user.pilot.press(*"node", "tab", *" tanh:", "tab", "enter")
        await user.wait()
        assert app.selected.name == "Net/tanh:0"
        await user.enter("pt [/bold]")
        assert "no tensor or op is named '[/bold]'" in str(app.status.content) and app.selected.op == "tanh"
        await user.press("up", "up")
        assert app.prompt.value == "node_info Net/tanh:0"
        await user.enter("run")
        assert "needs a live program" in str(app.status.content)


def test_it_follows_a_run_that_is_still_going(tmp_path):
    import torch

    running = contextlib.ExitStack()
    running.enter_context(opscope.record(tmp_path / "live", keep_going=True))

    async def scenario(user, app):
        with running:
            assert "following" in str(app.top_line.content)
            torch.zeros(2, requires_grad=True).log().sum().backward()
        async with asyncio.timeout(120):
            while "log of zero" not in whole(app.page) or app.selected is None:
                await user.wait()
        await user.wait()
        assert app.selected.op == "log" and "FAULT" in str(app.top_line.content)

    with running:
        drive(scenario, tmp_path / "live", (80, 24))
