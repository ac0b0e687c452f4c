"""Tells a port from a changed copy of one program, whose ops can be paired by their code."""

from functools import cached_property

import numpy as np

from opscope.analysis.diff.distance import Tolerance
from opscope.analysis.diff.events import NONE
from opscope.analysis.diff.matching import Matching
from opscope.analysis.diff.sites import SiteFacts
from opscope.recording.parts import Part
from opscope.recording.reader import Reader
from opscope.recording.vocabulary import COMPILED, Kind

_MOST_LINES_KEPT = 0.5
_FEWEST_OPS_KEPT = 0.8
_USUAL_RTOL = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4}


def is_port(a: Part, b: Part) -> bool:
    frameworks = {part.facts.get("framework") for part in (a, b)}
    return len(frameworks) == 2 and None not in frameworks


def usual_tolerance(*readers: Reader) -> Tolerance:
    """For the narrowest dtype in which either run multiplies. Two frameworks never agree bit for bit."""
    query = f"SELECT DISTINCT dtype FROM sites WHERE kind = '{Kind.MATMUL}'"
    dtypes = {row["dtype"] for reader in readers for row in reader.query(query)}
    return Tolerance(max(_USUAL_RTOL.get(dtype, 0) for dtype in (*dtypes, "float32")), 0.0)


class Kinship:
    """What two runs of one framework have in common."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._events = matching, (events := matching.events)
        computes = events.are(_computes) & events.has_input
        self._sides = computes & ~events.in_b, computes & events.in_b
        # What is inside a region of `torch.compile` has no values, and only its code tells what it stands for.
        self.has_values = all(np.isfinite(events.sketch[0][side]).any() for side in self._sides)
        self.has_values &= not any(site.op == COMPILED for site in events.sites)

    @cached_property
    def is_rewritten(self) -> bool:
        """Each run computes mostly in lines that the other does not have."""
        line = self._events.sites.labels(lambda site: site.inner_texts[-1:])
        ours, theirs = (line[np.flatnonzero(np.bincount(self._events.site[side]))] for side in self._sides)
        return bool(max(np.isin(ours, theirs).mean(), np.isin(theirs, ours).mean()) < _MOST_LINES_KEPT)

    @cached_property
    def keeps_its_ops(self) -> list[bool]:
        """For each run, whether nearly all the ops of its model are paired with ops of their own type."""
        events, partner = self._events, self._matching.partner
        op = events.sites.labels(lambda site: (site.family, site.is_part and site.kernel))[events.site]
        is_kept = (partner != NONE) & (op == op[partner])
        sides = (is_kept[side & self._matching.in_both & ~events.is_aside] for side in self._sides)
        return [bool(kept.sum() >= _FEWEST_OPS_KEPT * len(kept)) for kept in sides]


def _computes(site: SiteFacts) -> bool:
    return bool(site.roundoff) and not (site.only_moves or site.trains or site.builds or site.slot)
