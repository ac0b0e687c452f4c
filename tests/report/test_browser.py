"""The pages in headless Chromium and Firefox."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from checks.manual import example
from harness import execute, line_of, run_preloaded, write_script
from reading.programs import Recorded

import opscope
from opscope.views.report.pages import diff_page
from report.conftest import HOSTILE, PROGRAMS, STORIES, deadline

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
# The ops that look unlike all the others, those that say they are chosen, and those whose details are shown.
CHOSEN = """() => {
    const nodes = [...document.querySelectorAll(".node")], colour = (node) => getComputedStyle(node).backgroundColor;
    const filled = getComputedStyle(document.querySelector(".stop:not([hidden])")).borderLeftColor;
    return [
        nodes.filter((node) => colour(node) === filled),
        nodes.filter((node) => node.ariaPressed === "true"),
        nodes.filter((node) => !document.getElementById(node.getAttribute("aria-controls")).hidden),
    ].map((found) => found.map((node) => node.querySelector("code").textContent).join());
}"""
IN_VIEW = "element => { const { top } = element.getBoundingClientRect(); return top > 0 && top < innerHeight }"
# Text that is cut off, can only be reached by scrolling sideways, or is too small.
UNREADABLE = """() => {
    const texts = [...document.querySelectorAll("main *")].filter((element) => element.checkVisibility()
        && [...element.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim()));
    return texts.filter((element) => {
        const { left, right } = element.getBoundingClientRect(), scale = element.getScreenCTM?.().a ?? 1;
        const isTiny = parseFloat(getComputedStyle(element).fontSize) * scale < 10 && !element.ariaHidden;
        return left < 0 || right > innerWidth || isTiny;
    }).map((element) => element.outerHTML.slice(0, 100));
}"""


def chosen(page):
    (op,) = set(page.evaluate(CHOSEN))
    return op


def travel(page, steps, fragment):
    """Playwright's own `go_back` waits in vain in Firefox, as no document is loaded."""
    page.evaluate("steps => history.go(steps)", steps)
    page.wait_for_function("fragment => location.hash === fragment", arg=fragment)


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

    assert "1 -Inf at [1, 2]" in page.inner_text(".heat")
    labels = page.locator(".chart .wide >> nth=0").text_content()
    assert "float16 max 65504" in labels and "float32 max 3.4e38" in labels

    # Names and source are text wherever they appear.
    assert HOSTILE in page.inner_text(".lead") and HOSTILE in page.inner_text(".ops")
    assert '<script>document.title = "run"</script> \\x1b[2J é 漢' in page.inner_text(".file")
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == ("fault · opscope", 0, 2)


def test_a_fault_by_keyboard_in_light_and_dark(visit, fault_page):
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
    tab_to("#theme")
    if page.context.browser.browser_type.name == "chromium":  # Firefox cannot be told the system's theme
        page.emulate_media(color_scheme="dark")
    else:
        page.keyboard.press("Enter")
    assert all(one != other for one, other in zip(light, colours(), strict=True))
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


def test_back_reload_and_a_sent_address_all_lead_to_what_was_chosen(visit, fault_page):
    page, line = visit(fault_page), f"{PROGRAMS.name}:{ORIGIN}"
    assert chosen(page) == "log"
    page.click(".node:has-text('pow')")
    page.locator(".stop:visible a").evaluate("link => link.scrollIntoView({ block: 'center' })")
    at_pow, height = page.evaluate("[location.hash, scrollY]")
    page.click(".stop:visible a")
    page.click(f".line[data-n='{ORIGIN}']")
    page.click(".line.origin + .ops summary:has-text('/log:0')")
    address = page.evaluate("location.hash")
    assert f"{line}&stack=" in address

    def has_all_open():
        opened = page.locator(".ops").count(), page.locator(".op[open]:has-text('/log:0') .stack").count()
        return (chosen(page), *opened) == ("pow", 2, 1) and page.locator(".line.origin").evaluate(IN_VIEW)

    travel(page, -3, at_pow)
    page.wait_for_function("height => Math.abs(scrollY - height) < 2", arg=height)
    assert (chosen(page), page.locator(".ops").count()) == ("pow", 0)
    travel(page, -1, "")
    assert chosen(page) == "log"
    travel(page, 4, address)
    page.wait_for_function("() => scrollY > 1000")
    assert has_all_open()
    page.reload()
    page.wait_for_function("() => scrollY > 1000")
    assert has_all_open()
    visit(fault_page, address)
    assert has_all_open()

    visit(fault_page, "#op=99&line=gone.py:1&stack=%&at=constructor")
    assert (chosen(page), page.locator(".ops").count()) == ("log", 0)


@pytest.mark.parametrize("width", [1200, 360])
def test_the_chosen_op_is_always_marked(width, visit, fault_page):
    page = visit(fault_page)
    page.set_viewport_size({"width": width, "height": 640})
    for node in page.locator(".node").all():
        node.click()
        assert chosen(page) == node.locator("code").inner_text() and node.evaluate(IN_VIEW)
    for key, op in (("ArrowLeft", "mean"), ("Home", "div"), ("ArrowRight", "log")):
        page.keyboard.press(key)
        assert chosen(page) == op
    travel(page, -1, "#op=5&at=op")
    assert chosen(page) == "backward"


def test_every_section_can_be_read_on_a_phone(visit, runs, page_of, tmp_path):
    job = shutil.copytree(runs / "sound", tmp_path / "job")
    shutil.copytree(runs / "fault/attempt-0.rank-0", job / "attempt-0.rank-1")
    ranks, diff = tmp_path / "ranks.html", tmp_path / "diff.html"
    opscope.open(job).report(ranks)
    diff_page(opscope.open(runs / "sound"), opscope.open(runs / "fault")).write(diff)
    seen = set()
    for path in (ranks, diff, page_of("bad_example_guarded")):
        page = visit(path)
        page.set_viewport_size({"width": 360, "height": 640})
        page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
        page.locator("button.line.origin").first.click()
        page.locator(".op summary").first.click()
        assert page.evaluate(UNREADABLE) == [] and page.evaluate("document.documentElement.scrollWidth") <= 360
        seen.update(page.locator("nav a").all_inner_texts())
    assert seen >= {"Answer", "Training", "Path", "Ranks", "Tensors", "Magnitude", "Limits", "Source", "Gaps", "Run"}


def test_the_block_that_grows_leads_the_charts(visit, page_of):
    page = visit(page_of("growth"))
    for chart in (page.locator("#magnitude .chart").first, page.locator("#magnitude .module").first):
        assert chart.locator("code").inner_text() == "encoder_layers_with_a_long_name.3"
        assert chart.locator("text:visible", has_text="grows from step 60").count() == 1
    assert "name.3 is the first to grow, from step 60" in page.inner_text(".rise")


@pytest.mark.parametrize(("story", "marker"), [("mixed_precision", "# energy"), ("large_value_or_mask", "# big")])
def test_limits_lists_what_float16_could_not_hold(story, marker, visit, page_of):
    page = visit(page_of(story))
    row = page.locator("[aria-label=Overflow] tr", has_text=f"stories.py:{line_of(STORIES, marker)}")
    assert "float32" in row.inner_text() and row.locator("td").last.inner_text() == "too large"
    assert "Too large for float16" in page.inner_text("#answer")


def test_each_kind_of_element_has_its_count_and_its_indices(visit, page_of):
    page = visit(page_of("mixed_elements"))
    answer = page.inner_text("#answer")
    assert "(1 NaN and 2 -Inf in 12,000 elements)" in answer
    assert all(index in answer for index in ("[2, 20, 3]", "[1, 7, 55]", "[3, 29, 98]"))
    kinds = [" ".join(text.split()[1:]) for text in page.locator(".heat .kind").all_inner_texts()]
    assert kinds == ["1 NaN at [2, 20, 3]", "2 -Inf at [1, 7, 55], [3, 29, 98]"]


@pytest.mark.parametrize("story", ["bad_example", "bad_example_guarded"])
def test_the_story_has_the_curves_the_cause_and_the_example(story, visit, page_of):
    page = visit(page_of(story))
    titles = page.locator("#training figcaption b").all_inner_texts()
    assert titles == ["Loss", "Gradient norm", "Learning rate", "Loss scale"]
    assert page.locator("#training text:visible", has_text="fault at step 9").count() == 4
    assert page.locator("#training figcaption span").first.inner_text().endswith("→ ✕")
    assert "The update was skipped at steps 0, 1." in page.inner_text("#training")
    assert "example 37 of the data set" in page.inner_text(".story .examples")
    assert "DataLoader(TensorDataset(sizes), 4)):  # cause\n\nThe zero is in the data" in page.inner_text(
        ".story .cause"
    )
    page.click(".story .cause a")
    assert page.evaluate("+document.activeElement.dataset.n") == line_of(STORIES, "# cause")


@pytest.mark.torch
def test_a_finding_leads_the_story_and_is_marked_in_the_source(visit, tmp_path):
    done = run_preloaded(
        write_script(tmp_path, example("dead_units")), tmp_path / "rec", framework="torch", verb="check"
    )
    recording = opscope.open(done.recording)
    (finding,) = recording.findings()
    page = visit(Path(recording.report(tmp_path / "page.html").file))
    page.set_viewport_size({"width": 360, "height": 640})

    assert "1 finding" in page.inner_text(".verdict") and "Healthy" not in page.inner_text("#answer")
    assert finding.text in page.inner_text("article.finding") and finding.remedy in page.inner_text("article.finding")
    assert "Also checked: gradient_cut" in page.inner_text("#answer") and page.evaluate(UNREADABLE) == []
    page.click("article.finding figcaption a")
    assert page.evaluate("+document.activeElement.dataset.n") == finding.line
    assert page.get_attribute("button.line.finding", "data-n") == str(finding.line)

    page = visit(Path(recording.report(tmp_path / "bare.html", values=False).file))
    (least,) = re.findall(r"lay between (\S+)", finding.text)
    assert "is flat at" in page.inner_text("article.finding") and least not in page.inner_text("article.finding")


def test_the_path_has_the_line_of_a_library_and_the_users_call_once(visit, page_of):
    page, call = visit(page_of("library")), f"stories.py:{line_of(STORIES, '# calls')}"
    headings = [text for text in page.locator(".hop p").all_inner_texts() if text]
    assert headings == [f"{call} \u203a information.py:2", "information.py:3", "information.py:4", call]
    page.click(".stop:visible a:has-text('information.py:2')")
    assert "logs = p.log()" in page.evaluate("document.activeElement.innerText")
    page.click(".node.input")
    assert "In library" not in page.inner_text(".stop:visible")
    assert "information.py" not in page.inner_text(".stop:visible .stack")  # which only called back
    page.click(".stop:visible .stack button")
    assert "information.py:8 in call" in page.inner_text(".stop:visible .stack")


@pytest.mark.thorough
def test_a_browser_that_hangs_fails_in_time(browser, monkeypatch):
    """It is the last of its module, as it ends the browser."""
    from playwright.sync_api import Error

    launched, driver = browser
    page = launched.new_page()
    monkeypatch.setattr("report.conftest.MOST_SECONDS", 1)
    with pytest.raises(Error), deadline(driver):
        page.evaluate("() => { for (;;); }")
