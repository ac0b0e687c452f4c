"""Sums up each site of a process over all its runs, in one scan."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from opscope.analysis.dtypes import LIMITS
from opscope.analysis.inspection.events import BADNESS, HEALTHS
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.results import Health
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind


@dataclass
class Measure:
    """`least` is the smallest magnitude above zero that a whole run of the op had.

    An end that `is_mask` was put there by the program to stand for infinity, and says nothing of overflow. `is_whole`
    says that in each run all elements were one whole number.
    """

    site: Row
    runs: int = 0
    bad_runs: int = 0
    runs_without_range: int = 0
    badness: int | None = None
    first_seq: int | None = None
    min: float | None = None
    min_step: int = 0
    max: float | None = None
    max_step: int = 0
    least: float | None = None
    least_step: int = 0
    is_whole: bool | None = None
    min_is_mask: bool = False
    max_is_mask: bool = False

    @property
    def health(self) -> Health | None:
        has_values = self.site["slot"] is not None and self.site["kind"] != Kind.EMPTY
        return HEALTHS[self.badness] if has_values and self.badness is not None else None

    @property
    def is_computed_float(self) -> bool:
        """A view repeats other ops' values, and a fill is a constant."""
        is_computed = self.site["kind"] not in (Kind.VIEW, Kind.EMPTY, Kind.FILL)
        return self.site["dtype"] in LIMITS and is_computed and not self._is_counter()

    def _is_counter(self) -> bool:
        """Such as an optimizer's count of steps. A float that is large enough is always whole, and so says nothing."""
        if self.site["kind"] != Kind.ADD or not self.is_whole or self.bad_runs or self.min is None or self.max is None:
            return False
        return 0 < self.min <= self.max < 1 / LIMITS[self.site["dtype"]].spacing

    @cached_property
    def peak(self) -> tuple[float, int] | None:
        """The magnitude, and the step that had it. Masks must be marked before it is asked for."""
        ends = ((self.min, self.min_step, self.min_is_mask), (self.max, self.max_step, self.max_is_mask))
        real = [(abs(end), step) for end, step, is_mask in ends if end is not None and not is_mask]
        return max(real, default=None) if self.is_computed_float else None


def ranges(process: Process) -> str:
    """In SQL, the range of every run. Steps that the disk budget dropped were healthy, and their trends remain."""
    ends = "if(isfinite(min), min, NULL) AS min, if(isfinite(max), max, NULL) AS max"
    return f"""(
        SELECT site, seq, step, {ends}, {BADNESS} AS badness, NOT finite AS bad FROM events WHERE {process.own}
        UNION ALL SELECT site, NULL, last_step, {ends}, 0, false FROM trends WHERE {process.own})"""


def lacks_ranges(measures: Collection[Measure]) -> bool:
    """As in compiled code, unless it was recorded with --detail stats."""
    floats = [measure for measure in measures if measure.is_computed_float]
    return 4 * sum(measure.runs_without_range for measure in floats) >= sum(measure.runs for measure in floats)


def measure_sites(process: Process) -> dict[int, Measure]:
    """By site, in order of first use."""
    rows = process.reader.query(f"""
        SELECT site, count(seq) AS runs, count(*) FILTER (bad) AS bad_runs, max(badness) AS badness,
            count(*) FILTER (min IS NULL AND NOT bad) AS runs_without_range,
            bool_and(min = max AND min = round(min)) FILTER (seq IS NOT NULL) AS is_whole,
            min(seq) AS first_seq, min(min) AS min, arg_min(step, min) AS min_step, max(max) AS max,
            arg_max(step, max) AS max_step, min(peak) AS least, arg_min(step, peak) AS least_step
        FROM (SELECT *, nullif(greatest(abs(min), abs(max)), 0) AS peak FROM {ranges(process)}) GROUP BY site""")
    sums = {row.pop("site"): row for row in rows}
    columns = "id, name, op, kind, slot, dtype, phase, module, stack, attributes"
    sites = process.select("sites", "true ORDER BY id", columns=columns)
    return {site["id"]: Measure(site, **sums.get(site["id"], {})) for site in sites}
