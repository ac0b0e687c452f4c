"""The Recording that `opscope.open` gives: one that can also write its report, and show itself in a notebook."""

import dataclasses
import html
import os
from typing import TYPE_CHECKING, Any

from opscope.analysis import api, results
from opscope.recording.errors import without_surprises

if TYPE_CHECKING:
    from opscope.views.report.pages import Html, Report


class Why(results.Why):
    """The answer, with a link to its recording that is no field, so that it is neither printed nor pickled."""

    __slots__ = ("_recording",)
    _recording: api.Recording

    def __eq__(self, other: object) -> bool:
        return isinstance(other, results.Why) and vars(self) == vars(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return results.Why, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def _repr_html_(self) -> str | None:
        """None, which leaves plain text, for a changed copy or once the recording has moved on."""
        from opscope.views.report.pages import report_page

        recording = getattr(self, "_recording", None)
        return _framed(report_page(recording, brief=True), "none") if recording and recording.why() == self else None


@without_surprises
class Recording(api.Recording):
    __doc__ = api.Recording.__doc__

    def why(self, *, attempt: int | None = None) -> Why:
        """Where the fault was born, how, and its path to the symptom. By default, in the first attempt that has one."""
        answer = Why(**vars(super().why(attempt=attempt)))
        object.__setattr__(answer, "_recording", self)
        return answer

    def report(self, path: str | os.PathLike[str], *, values: bool = True, rank: int | None = None) -> "Report":
        """Write one self-contained HTML page. It contains source code, and tensor values unless `values` is false.

        It shows the source and the charts of `rank`, by default the origin's. See docs/report.md.
        """
        from opscope.views.report.pages import report_page

        return report_page(self, values=values, rank=rank).write(path)

    def _repr_html_(self) -> str:
        from opscope.views.report.pages import report_page

        return _framed(report_page(self), "760px")


def _framed(page: "Html", tallest: str) -> str:
    """In a frame of its own, a page shares no style, id or variable with the notebook or with another page."""
    style = f"width: 100%; height: 600px; max-height: {tallest}; border: 0"
    return f'<iframe title="opscope report" style="{style}" srcdoc="{html.escape(page.text)}"></iframe>'
