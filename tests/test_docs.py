"""The examples in the manual run, and print what it shows.

The commands of an `sh` block must succeed, and those of a `console` block must also print the text that follows them,
in which `…` stands for anything, and `~1.5` for any number. A block with no language is a synopsis, whose commands are
only parsed.
"""

import math
import re
import runpy
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
from harness import OPSCOPE, execute, fork

import opscope
from opscope import cli
from opscope.views.command_table import BY_NAME

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages share one folder with the recording `rec` in it, and their Python blocks are whole programs.
READ_REC = ("commands", "format", "inspect", "models", "reader-api", "report", "tfdbg", "watches")
NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
DECIMAL = r"-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]\d+)"
# Processors round differently, which can move the last of the four digits that a table shows.
TOLERANCE = 1.5e-3


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(block):
    """Each command's words, and the text that follows it."""
    for found in re.split(r"^(?:\$ )?(?=(?:opscope|python|printf) (?![A-Z]))", block, flags=re.M)[1:]:
        line, shown = re.match(r'((?:[^"\n]|"[^"]*")*)\n(.*)', found, re.S).groups()
        yield shlex.split(line, comments=True), shown


MAKES_REC, _ = next(commands(blocks(ROOT / "docs/commands.md")[0][1]))


def is_runnable(page):
    return page.stem in READ_REC or not {"console", "sh"}.isdisjoint(dict(blocks(page)))


def is_as_shown(shown, printed):
    numbers = set(re.findall(NUMBER, printed))

    def pattern(piece):
        if "…" in piece:
            return ".*"
        if piece.isspace():
            return " +"
        if piece.startswith("~"):
            return NUMBER
        near = [number for number in numbers if math.isclose(float(number), float(piece), rel_tol=TOLERANCE)]
        return rf"(?<![\d-])(?:{'|'.join(map(re.escape, [piece, *near]))})(?!\d|e[-+]?\d)"

    pieces = re.split(rf"(…\n?|~{NUMBER}|{DECIMAL}| {{2,}})", shown)
    whole = "".join(pattern(piece) if at % 2 else re.escape(piece) for at, piece in enumerate(pieces))
    return bool(re.fullmatch(whole, printed, re.S))


@pytest.mark.parametrize(
    ("shown", "right", "wrong"),
    [
        ("loss 0.69", "loss 0.69", "loss 0.96"),
        ("0 .. 2.234", "0 .. 2.235", "0 .. 2.254"),
        ("x = 0.0.", "x = 0.0.", "x = 1e-30."),
        ("x = 1.0", "x = 0.9999", "x = -1.0"),
        ("eps 1e-08", "eps 1.0001e-08", "eps 1e-07"),
        ("at step 1000", "at step 1000", "at step 1001"),
        ("…0.5…", "0.25 0.5001 0.75", "10.5 -0.5 0.55 0.5e-3"),
        ("ran ~1.5 s", "ran 20 s", "ran nan s"),
    ],
)
def test_a_wrong_number_is_not_as_shown(shown, right, wrong):
    assert is_as_shown(shown, right) and not is_as_shown(shown, wrong)


def run_program(words, folder):
    """`opscope run` or a script, in a process of its own."""
    script = next(folder / word for word in words if word.endswith(".py"))
    framework = next((name for name in ("tensorflow", "jax") if f"import {name}" in script.read_text()), "torch")
    environment = {"COLUMNS": "200"}
    status, stdout, stderr = fork(framework, words[1:] if words[0] == "python" else words, folder, environment)
    return status, stdout + stderr


@pytest.fixture
def type_in(monkeypatch, capsys):
    """Runs a command in a folder, and returns what it printed. One that only reads needs no new process."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(words, folder):
        if "|" in words:
            line = " ".join(word if word == "|" else shlex.quote(word) for word in words)
            done = execute("sh", "-c", line.replace("| opscope", f"| {shlex.quote(OPSCOPE)}"), cwd=folder)
            status, printed = done.returncode or len(done.stderr), done.stdout + done.stderr
        elif words[1] == "retry":
            status, *streams = fork("torch", words, folder, {"COLUMNS": "200"})
            printed = "".join(streams)
        elif words[0] == "python" or words[1] in ("run", "check"):
            status, printed = run_program(words, folder)
        else:
            monkeypatch.chdir(folder)
            monkeypatch.setattr("sys.argv", words)
            status, printed = cli.main(), "".join(capsys.readouterr())
        assert status in (0, 3), f"{shlex.join(words)}\n{printed}"
        assert not re.search("^No .* match|was not kept|matched no tensor", printed, re.M), words
        return printed

    return run


@pytest.fixture(scope="module")
def with_rec(tmp_path_factory):
    """A clone's examples, and the recording that the first command of commands.md makes of one."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", folder / "examples")
    status, printed = run_program(MAKES_REC, folder)
    assert status == 3, printed
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if is_runnable(page)], ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path, type_in, request):
    if page.stem in READ_REC:
        folder = request.getfixturevalue("with_rec")
    else:
        folder = shutil.copytree(ROOT / "examples", tmp_path / "examples").parent
    for language, block in blocks(page):
        if language == "diff" and block.startswith("--- "):
            name, old, new = re.fullmatch(r"--- (.*)\n-(.*)\n\+(.*)\n", block).groups()
            text = (folder / name).read_text()
            assert old in text
            (folder / name).write_text(text.replace(old, new))
        elif language == "python" and (named := re.match(r"# (\w+\.py)\n", block)):
            (folder / named[1]).write_text(block)
        elif language == "python" and page.stem in READ_REC:
            (folder / "block.py").write_text(block)
            type_in(["python", str(folder / "block.py")], folder)
        for words, shown in commands(block) if language in ("console", "sh") else ():
            if words != MAKES_REC:
                printed = type_in(words, folder)
                assert language == "sh" or is_as_shown(shown, printed), f"{shlex.join(words)} printed:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_other_command_is_well_formed(page):
    for language, block in blocks(page):
        for (program, name, *rest), _ in commands(block) if not language else ():
            if (
                program == "opscope"
                and name not in ("run", "check", "inspect", "completion", "doctor", "retry")
                and "[OPTIONS]" not in rest
            ):
                BY_NAME[name].parse(rest, one_shot=True)


def test_all_the_examples_can_be_run_in_one_clone():
    """A recording is never overwritten, so a second command with the same folder would be refused."""
    run = [block for page in PAGES for language, block in blocks(page) if language in ("console", "sh")]
    writers = [words for block in run for words, _ in commands(block) if "-o" in words]
    folders = Counter(words[words.index("-o") + 1] for words in writers)
    assert folders["rec"] == 1
    assert [name for name, count in folders.items() if count > 1 and not name.endswith(".html")] == []


def test_the_api_reference_is_what_the_docstrings_give():
    written = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == written, "run `make api`"


def test_the_api_reference_explains_every_public_name():
    entries = re.split(r"^#+ ", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.M)[1:]
    explained = {entry.split()[0] for entry in entries if re.search(r"```\n\n(?!Types:)\S", entry)}
    methods = [f"Recording.{name}" for name in dir(opscope.Recording) if not name.startswith("_")]
    assert {*opscope.__all__, *methods} - explained == {"__version__"}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.M | re.S)
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], path
