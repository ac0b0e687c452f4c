"""Fills the templates, and writes the page."""

import base64
import functools
import hashlib
import itertools
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from rich.text import Text

from opscope.analysis.api import Recording
from opscope.analysis.diff.results import Diff
from opscope.analysis.overview.comparison import compare
from opscope.analysis.overview.margins import NEAR
from opscope.analysis.overview.results import Overview
from opscope.recording.access import create, mode_for
from opscope.recording.errors import file_errors
from opscope.recording.phrases import bad_counts, count, file_name, tensor_type
from opscope.recording.version import __version__
from opscope.views import cells
from opscope.views.findings import coverage_sentences
from opscope.views.info import ENDINGS
from opscope.views.report import highlight, words
from opscope.views.report.plots import plotting
from opscope.views.text import plain
from opscope.views.why import more_elements

MOST_BYTES = 5_000_000
_SHARES = (1, 1 / 2, 1 / 4, 1 / 16, 1 / 64)
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Report:
    """A page that was written. `values` says whether it holds any, and `left_out` what did not fit."""

    file: str
    bytes: int
    verdict: str
    values: bool
    left_out: list[str]


@dataclass(frozen=True)
class Html:
    text: str
    verdict: str
    values: bool
    left_out: list[str]
    originals: list[Path]

    def write(self, path: str | os.PathLike[str]) -> Report:
        file = os.path.expanduser(path)
        with file_errors("write", file), create(file, mode_for(Path(file), self.originals)) as page:
            size = page.write(self.text.encode())
        return Report(file, size, self.verdict, self.values, self.left_out)


def report_page(recording: Recording, *, values: bool = True, rank: int | None = None, brief: bool = False) -> Html:
    """A `brief` page has only what concerns the answer."""

    def draw(share: float) -> Html:
        run = recording.overview(rank=rank, values=values, share=share)
        text = _render("report.html", [run], run=run, brief=brief, left_out=run.left_out)
        return Html(text, run.why.verdict, values, run.left_out, recording.originals)

    return _fitted(draw)


def diff_page(a: Recording, b: Recording, *, values: bool = True, known: Diff | None = None, **options: Any) -> Html:
    """The `known` answer for these `options` saves comparing again, unless its sentences must lose their values."""
    diff = known if known and values else a.diff(b, values=values, **options)

    def draw(share: float) -> Html:
        both = compare(diff, a, b, values, share)
        left_out = list(dict.fromkeys([*both.a.left_out, *both.b.left_out]))
        text = _render("diff.html", [both.a, both.b], both=both, diff=both.diff, brief=False, left_out=left_out)
        return Html(text, diff.verdict, values, left_out, a.originals + b.originals)

    return _fitted(draw)


def draw_report(done: Report) -> Text:
    holds = "source code and tensor values (--no-values leaves them out)" if done.values else "source code"
    return plain(f"Wrote {done.file} ({cells.size(done.bytes)}). It contains {holds}.")


def _fitted(draw: Callable[[float], Html]) -> Html:
    for share in _SHARES:
        if len((page := draw(share)).text.encode()) < MOST_BYTES:
            break
    return page


def _render(template: str, runs: list[Overview], **context: Any) -> str:
    style, script = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    # Nothing may be fetched, and no script but this one may run. The drawings have style attributes.
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "style-src-attr 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    context |= {"style": Markup(style), "script": Markup(script), "policy": policy, "version": __version__}
    shorten = words.path_shortener(runs)
    context |= {"data": [_for_script(run, shorten) for run in runs], "shorten": shorten}
    context |= {"has_values": runs[0].has_values}
    with plotting() as plotter:
        text = _templates().get_template(template).render(context, plotter=plotter)
    return text.encode(errors="backslashreplace").decode()  # a name that was not UTF-8 holds lone surrogates


def _for_script(run: Overview, shorten: Callable[[str], str]) -> dict[str, Any]:
    """What a click opens, as rows of text."""
    short = functools.partial(words.clipped, most=_LONGEST_NAME)
    files = {file: at for at, file in enumerate(dict.fromkeys(call.file for call in run.calls))}
    return {
        "ops": [
            [short(op.name), op.phase, op.dtype, op.health, op.runs, op.bad_runs, words.span(op.min, op.max), op.stack]
            for op in run.ops
        ],
        "stacks": run.stacks,
        "calls": [
            [files[call.file], call.line, short(call.function or ""), call.owner, short(call.text or "")]
            for call in run.calls
        ],
        "files": [short(shorten(file)) for file in files],
    }


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _as_text(value: object) -> object:
    if value is None or isinstance(value, Markup):
        return value or ""
    return words.clipped(str(value))


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals |= {"words": words, "highlight": highlight, "count": count, "groupby": itertools.groupby}
    templates.globals |= {"tensor_type": tensor_type, "bad_counts": bad_counts, "ENDINGS": ENDINGS}
    templates.globals |= {"NEAR": NEAR, "more_elements": more_elements, "coverage_sentences": coverage_sentences}
    templates.filters |= {"figure": words.figure, "place": words.place, "breakable": words.breakable}
    templates.filters |= {"file_name": file_name, "command": shlex.join, "clipped": words.clipped}
    return templates
