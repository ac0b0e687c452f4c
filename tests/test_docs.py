"""The commands in the manual run, and print what it shows."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import fork

from opscope.views.command_table import BY_NAME

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(block):
    """Each command's words, and the text that follows it."""
    for found in re.split(r"^(?:\$ )?(?=(?:opscope|python) (?![A-Z]))", block, flags=re.M)[1:]:
        line, shown = re.match(r'((?:[^"\n]|"[^"]*")*)\n(.*)', found, re.S).groups()
        yield shlex.split(line, comments=True), shown


def as_pattern(shown):
    """Figures after the point differ between processors."""
    pieces = re.split(r"(…\n?|-?\d+\.\d+| {2,})", shown)
    special = {0: ".*", 1: r"-?[\d.e+-]+", 2: " +"}
    kinds = [0 if "…" in piece else 2 if piece.isspace() else 1 for piece in pieces]
    return "".join(
        special[kind] if at % 2 else re.escape(piece)
        for at, (piece, kind) in enumerate(zip(pieces, kinds, strict=True))
    )


def execute(words, folder):
    status, stdout, stderr = fork("torch", words[1:] if words[0] == "python" else words, folder, {"COLUMNS": "200"})
    assert status in (0, 3), f"{shlex.join(words)}\n{stderr}"
    return stdout + stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "console" in dict(blocks(page))], ids=lambda page: page.name
)
def test_a_session_prints_what_the_page_shows(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for language, block in blocks(page):
        if language == "diff":
            name, old, new = re.fullmatch(r"--- (.*)\n-(.*)\n\+(.*)\n", block).groups()
            text = (tmp_path / name).read_text()
            assert old in text
            (tmp_path / name).write_text(text.replace(old, new))
        for words, shown in commands(block) if language == "console" else ():
            printed = execute(words, tmp_path)
            assert re.fullmatch(as_pattern(shown), printed, re.S), f"{shlex.join(words)} printed:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_other_command_is_well_formed(page):
    for language, block in blocks(page):
        for (program, name, *rest), _ in commands(block) if not language else ():
            if program == "opscope" and name not in ("run", "inspect", "completion") and "[OPTIONS]" not in rest:
                BY_NAME[name].parse(rest, one_shot=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.M | re.S)
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], path
