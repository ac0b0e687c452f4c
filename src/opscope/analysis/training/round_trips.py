"""Infers that a value which left the framework came back into the loss. Its way through Python is not recorded."""

from collections import defaultdict

from opscope.analysis.training.passes import Pass
from opscope.analysis.training.run import FEWEST_STEPS
from opscope.analysis.training.values import SUMS, Value, in_order
from opscope.recording.vocabulary import Kind


class RoundTrips:
    def __init__(self, passes: list[Pass]) -> None:
        seen: defaultdict[int, dict[int, object]] = defaultdict(dict)
        for one in passes:
            for value in one.computed:
                if value.op.is_float and (value.kind == Kind.INPUT or (value.kind == Kind.FILL and value.size == 1)):
                    seen[value.op.id][one.step] = value.low, value.high
                elif value.kind in SUMS and value.size == 1 and len(value.inputs) == 1:
                    seen[value.op.id][one.step] = repr(value.attributes)
        self._varying = {site for site, own in seen.items() if len(set(own.values())) == len(own) >= FEWEST_STEPS}

    def is_entry(self, value: Value) -> bool:
        """Whether numbers from Python come into the loss there, which are others in each step."""
        return value.op.id in self._varying

    def crossing(self, one: Pass, results: set[Value], entries: set[Value]) -> Value | None:
        """The read-out by which one of the `results` went to one of the `entries`, or that entry if none is seen."""
        entries = set(filter(self.is_entry, entries))
        for value in in_order(results)[::-1] if entries else ():
            if value.size == 1 and not one.differentiated.isdisjoint(value.sources()):
                continue  # a part of the loss, which is only logged
            later = [own for own in in_order(entries) if own.seq > value.seq]
            reads = [own for own in value.users if own.kind == Kind.READ and not own.op.marks_loss]
            if (
                reads
                and value.op.is_float
                and any(self._may_be_from(one, own, value) for own in later if own.seq > reads[0].seq)
            ):
                return reads[0]
            if not value.users and (copy := next((own for own in later if _holds(own, value)), None)):
                return copy
        return None

    def _may_be_from(self, one: Pass, entry: Value, read: Value) -> bool:
        if read.size == 1:
            return entry.size == 1 or _holds(entry, read)
        return entry in one.terms or (entry.shape or ())[:1] == (read.shape or ())[:1]


def _holds(entry: Value, value: Value) -> bool:
    """Whether a tensor that was made from a list has an end of its range from this value."""
    return value.low is not None and entry.kind == Kind.INPUT and (value.low == entry.low or value.high == entry.high)
