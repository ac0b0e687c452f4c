"""What a report needs to know of each site beyond its tally: its peaks, and when they came."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from opscope.analysis.dtypes import LIMITS
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.tallies import Tally, has_values, site_sums
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind

_PEAK = "nullif(greatest(abs(min), abs(max)), 0)"
_SUMS = f"""
    count(seq) AS runs, count(*) FILTER (bad) AS bad_runs, min(seq) AS first_seq,
    count(*) FILTER (min IS NULL AND NOT bad) AS runs_without_range,
    bool_and(min = max AND min = round(min)) FILTER (seq IS NOT NULL) AS is_whole,
    arg_min(step, min) AS min_step, arg_max(step, max) AS max_step,
    min({_PEAK}) AS least, arg_min(step, {_PEAK}) AS least_step"""


@dataclass(kw_only=True)
class Measure(Tally):
    """`least` is the smallest magnitude above zero that a whole run of the op had.

    An end that `is_mask` was put there by the program to stand for infinity, and says nothing of overflow. `is_whole`
    says that in each run all elements were one whole number.
    """

    site: Row
    runs: int = 0
    bad_runs: int = 0
    runs_without_range: int = 0
    first_seq: int | None = None
    min_step: int = 0
    max_step: int = 0
    least: float | None = None
    least_step: int = 0
    is_whole: bool | None = None
    min_is_mask: bool = False
    max_is_mask: bool = False

    def __post_init__(self) -> None:
        self.badness = self.badness if has_values(self.site, self.badness) else -1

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


def lacks_ranges(measures: Collection[Measure]) -> bool:
    """As in compiled code, unless it was recorded with --detail stats."""
    floats = [measure for measure in measures if measure.is_computed_float]
    return 4 * sum(measure.runs_without_range for measure in floats) >= sum(measure.runs for measure in floats)


def measure_sites(process: Process) -> dict[int, Measure]:
    """By site, in order of first use."""
    sums = site_sums(process, _SUMS)
    columns = "id, name, op, kind, slot, dtype, phase, module, stack, attributes"
    sites = process.select("sites", "true ORDER BY id", columns=columns)
    return {site["id"]: Measure(site=site, **sums.get(site["id"], {})) for site in sites}
