"""The pages in headless Chromium."""

import json
import sys

from harness import execute, line_of
from reading.programs import Recorded

from report.conftest import HOSTILE, PROGRAMS

ORIGIN = line_of(PROGRAMS, "# origin")
NOTEBOOK = """
import json, sys
import opscope
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.config.IPKernelApp.name = "kernel"  # by which DuckDB knows that it is in a notebook
format = shell.display_formatter.format
recording = opscope.open(sys.argv[1])
print(json.dumps([format(shown)[0] for shown in (recording.why(), opscope.open(sys.argv[2]))]))
"""


def test_a_fault_by_mouse(visit, fault_page):
    page = visit(fault_page)
    assert page.inner_text("h1") == "Inf reached the loss at step 3"
    assert page.inner_text(".excerpt mark") == "torch.log(ratio)"
    assert "source code and tensor values" in page.inner_text(".notice")
    assert page.locator(".node code").all_inner_texts() == ["div", "log", "sub", "pow", "mean", "backward"]

    page.click(".node:has-text('pow')")
    assert "1 +Inf" in page.inner_text(".stop:visible") and ".square().mean()" in page.inner_text(
        ".stop:visible .stack"
    )

    page.click(".excerpt a")
    assert page.evaluate("document.activeElement.dataset.n") == str(ORIGIN)
    page.click(".ops summary:has-text('/log:0')")
    page.wait_for_selector(".ops .stack")
    assert "not finite in 1 of 4 runs" in page.inner_text(".ops details[open]")
    assert "_call_impl" not in page.inner_text(".ops .stack")
    page.click(".ops .stack button")
    assert "_call_impl" in page.inner_text(".ops .stack")

    assert "1 -Inf" in page.inner_text(".heat") and "first at [1, 2]" in page.inner_text(".heat")
    labels = page.locator(".chart .wide >> nth=0").text_content()
    assert "float16 max 65504" in labels and "float32 max 3.4e38" in labels

    # Names and source are text wherever they appear.
    assert HOSTILE in page.inner_text(".lead") and HOSTILE in page.inner_text(".ops")
    assert '<script>document.title = "run"</script> \\x1b[2J é 漢' in page.inner_text(".file")
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == ("fault · opscope", 0, 2)


def test_a_fault_by_keyboard_in_light_and_dark_and_narrow(visit, fault_page):
    page = visit(fault_page)

    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"Tab never reached {selector}")

    def colours():
        return page.evaluate(
            "() => { const style = getComputedStyle(document.body); return [style.color, style.background] }"
        )

    light = colours()
    page.emulate_media(color_scheme="dark")
    assert all(one != other for one, other in zip(light, colours(), strict=True))
    tab_to("#theme")
    page.keyboard.press("Enter")
    assert colours() == light

    tab_to(".node.origin")
    page.keyboard.press("ArrowRight")
    assert page.inner_text(".stop:visible h3").endswith("/sub:0")
    tab_to(".line.origin")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    assert "/div:0" in page.inner_text(".ops")
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    assert "ratio = sizes / 1" in page.inner_text(".ops .stack")
    page.keyboard.press("Escape")
    assert (page.locator(".ops").count(), page.evaluate("+document.activeElement.dataset.n")) == (0, ORIGIN - 1)

    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_of_two_runs(visit, runs, tmp_path):
    assert "Wrote" in Recorded(PROGRAMS, runs / "sound").text(f"diff '{runs / 'fault'}' -o '{tmp_path / 'diff.html'}'")
    page = visit(tmp_path / "diff.html")
    assert "Diverged" in page.inner_text(".verdict") and "step 3" in page.inner_text("h1")
    assert "sizes[1, 2] = last_size" in page.inner_text(".excerpt")
    assert "run A" in page.inner_text("#magnitude") and "run B" in page.inner_text("#magnitude")
    for run, health in (("0", "ok"), ("1", "Inf")):
        listing = page.locator(f".file[data-run='{run}']").first
        listing.evaluate("listing => listing.open = true")
        listing.locator(f"[data-n='{ORIGIN}']").click()
        assert listing.locator(".op:has-text('/log:0') .health").inner_text() == health


def test_two_outputs_in_a_notebook_keep_to_themselves(visit, runs, tmp_path):
    done = execute(sys.executable, "-c", NOTEBOOK, runs / "fault", runs / "masks", env={"IPYTHONDIR": str(tmp_path)})
    outputs = json.loads(done.stdout)
    assert outputs[0]["text/plain"].startswith("Why(verdict='fault'")
    host = "<style>h1, button { display: none }</style><body data-jp-theme-light='false'><p class='node'>mine</p>"
    (tmp_path / "notebook.html").write_text(
        "<meta charset='utf-8'>" + host + "".join(output["text/html"] for output in outputs), "utf-8"
    )
    page = visit(tmp_path / "notebook.html")
    why, recording = page.frames[1:]

    assert page.evaluate("getComputedStyle(document.querySelector('.node')).borderTopWidth") == "0px"
    why.click(".node:has-text('mean')")
    assert why.inner_text(".stop:visible h3").endswith("/mean:0") and why.locator("#source").count() == 0
    why.wait_for_function("() => Math.abs(innerHeight - document.body.offsetHeight) < 2")
    assert why.evaluate("document.documentElement.dataset.theme") == "dark"
    recording.click("nav a:has-text('Source')")
    assert recording.evaluate("scrollY") > 0 and "Healthy" in recording.inner_text(".verdict")
