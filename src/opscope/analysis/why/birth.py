"""The facts about the op to blame, in the form that mechanisms ask for them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from opscope.analysis import wording
from opscope.analysis.catalog import Catalog
from opscope.analysis.dtypes import LIMITS
from opscope.analysis.results import Element
from opscope.analysis.why.causes.leads import Clues, Lead, Offence
from opscope.analysis.why.causes.python_numbers import python_number
from opscope.analysis.why.upstream import Tensor, Upstream
from opscope.recording.arrays import decode
from opscope.recording.phrases import bad_counts, count
from opscope.recording.reader import Row
from opscope.recording.schema import RESULT, TABLES

_MOST_SHOWN = 4


@dataclass(frozen=True)
class Value:
    """An input or the result of the op, from a row of the operands table."""

    row: Row

    @property
    def name(self) -> str:
        return str(self.row["name"])

    @property
    def is_tensor(self) -> bool:
        return self.row["dtype"] is not None

    @property
    def is_bad(self) -> bool:
        return any(self.row[column] for column in ("nan", "pos_inf", "neg_inf"))

    @property
    def is_integer(self) -> bool:
        return "int" in (self.row["dtype"] or "")

    @property
    def size(self) -> int | None:
        return None if self.row["shape"] is None else math.prod(self.row["shape"])

    @property
    def first(self) -> float | None:
        """Its value at the first offending element."""
        return self.row["sample"][0] if self.row["sample"] else None

    @property
    def magnitude(self) -> float:
        ends = (self.row["min"], self.row["max"]) if self.is_tensor else (self.first,)
        return max((abs(end) for end in ends if end is not None and math.isfinite(end)), default=0.0)

    def index(self, sample: int = 0) -> list[int]:
        if not self.row["sample_at"]:
            return []
        position, index = self.row["sample_at"][sample], []
        for length in reversed(self.row["shape"]):
            position, rest = divmod(position, length)
            index.append(rest)
        return index[::-1]

    def __str__(self) -> str:
        if self.first is not None:
            value = wording.number(self.first, ".0f" if self.is_integer else None)
            return f"{wording.element(self.name, self.index())} = {value}"
        if self.size == 0:
            return f"{self.name} of shape {self.row['shape']}"
        if self.row["min"] is None:
            return f"{self.name} (overwritten in place)" if self.size is None else self.name
        low, high = wording.number(self.row["min"]), wording.number(self.row["max"])
        return f"{self.name} = {low}" if low == high != wording.BLANK else f"{self.name} from {low} to {high}"


class Birth:
    """`flow` is a row of the flows table, or of the harms table where the harm itself is to blame.

    `history` has the flows that lead to the harm, whose scenes name the batch and the state.
    """

    def __init__(self, catalog: Catalog, flow: Row, history: Sequence[Row] = ()) -> None:
        self.catalog, self.flow, self.history = catalog, flow, history
        own = (each for each in (*history, flow) if each.get("cause") and catalog.of(each) is catalog)
        self.upstream = Upstream(catalog, [each["id"] for each in own])
        self.site = catalog.row("sites", flow["site"])
        self.op, self.kind, self.dtype = self.site["op"], self.site["kind"], self.site["dtype"]
        self.forward = None if self.site["forward_site"] is None else catalog.row("sites", self.site["forward_site"])
        self.limits = LIMITS.get(self.dtype)
        rows = []
        if flow.get("cause"):
            columns = ", ".join(f'"{name}"' for name in TABLES["operands"] if name != "data")
            rows = catalog.select("operands", "flow = ? ORDER BY position", flow["id"], columns=columns)
        self.result = next((Value(row) for row in rows if row["position"] == RESULT), None)
        self.arguments = [Value(row) for row in rows if row["position"] != RESULT]
        # Of the Python numbers, only those that stand where a tensor could are operands; the rest are settings.
        self.inputs = [
            value for value in self.arguments if value.is_tensor or value.name in ("input", "other", "exponent")
        ]

    @property
    def value(self) -> float | None:
        return self.result.first if self.result else None

    @property
    def bad_count(self) -> int:
        return sum(self.flow.get(column) or 0 for column in ("nan", "pos_inf", "neg_inf"))

    @functools.cached_property
    def tensor(self) -> Tensor | None:
        """The op's own event, or as much of it as the flow has if guard mode did not write it."""
        if (found := self.upstream.tensor(self.flow["seq"])) or self.result is None:
            return found
        return Tensor(self.upstream, self.result.row | self.flow | {"inputs": [], "finite": False, "attributes": None})

    def array(self, value: Value) -> NDArray[Any] | None:
        """All of its elements, if they were kept."""
        where = "flow = ? AND position = ? AND name = ? AND data IS NOT NULL"
        kept = self.catalog.select(
            "operands", where, self.flow["id"], value.row["position"], value.name, columns="data"
        )
        return decode(value.row["dtype"], value.row["shape"], kept[0]["data"]) if kept else None

    def follow(self, given: Value, offence: Offence, value: float | None = None, *, is_whole: bool = False) -> Clues:
        """Where to look for what is wrong with an input."""
        if self.tensor is None:
            return []
        if (source := self.upstream.tensor(given.row["seq"])) is None or (
            source.constant is not None and source.kind != "input"
        ):
            is_number = not given.is_tensor or given.row["shape"] == []
            return python_number(self.tensor, given.first) if is_number and given.first is not None else []
        lead = Lead(source, offence, value, is_whole)
        if given.row["whole"]:
            return [lead]
        others = {own.row["seq"] for own in self.inputs} - {source.seq}
        pieces = [own for own in self.tensor.inputs if own.seq not in others]
        return [lead.carried(piece)] if (piece := lead.likeliest(pieces)) else []

    def input(self, at: int) -> Value | None:
        return self.inputs[at] if -len(self.inputs) <= at < len(self.inputs) else None

    def setting(self, name: str) -> float | None:
        return next((value.first for value in self.arguments if value.name == name), None)

    def share(self, *, with_first: bool = False) -> str:
        if not self.result or not self.result.size:
            return count(self.bad_count, "element")
        first = f", the first at {self.result.index()}" if with_first and self.result.index() else ""
        kinds = self.flow.get("nan"), self.flow.get("pos_inf"), self.flow.get("neg_inf")
        if sum(map(bool, kinds)) > 1:
            listed = " and ".join(bad_counts(*kinds).rsplit(", ", 1))
            return f"{listed} in {count(self.result.size, 'element')}{first}"
        return f"{self.bad_count:,} of {count(self.result.size, 'element')}{first}"

    def equation(self, inputs: list[Value] | None = None) -> str:
        """Such as `input[17, 2] = 0.0 gave -inf (1 of 256 elements)`."""
        values = self.inputs if inputs is None else inputs
        known = [value for value in values if not value.is_tensor or value.size is not None]
        given = [str(value) for value in (known or values[:1])[:_MOST_SHOWN]]
        given += [count(len(known) - _MOST_SHOWN, "other input")] * (len(known) > _MOST_SHOWN)
        subject = " and ".join(filter(None, [", ".join(given[:-1]), *given[-1:]])) or "it"
        if self.result is None or self.value is None:
            return f"{subject} gave a non-finite result"
        is_located = any(value.row["sample_at"] and value.index() == self.result.index() for value in self.inputs)
        where = "" if is_located or not self.result.index() else f" at {self.result.index()}"
        return f"{subject} gave {wording.number(self.value)}{where} ({self.share()})"

    def elements(self) -> list[Element]:
        if self.result is None:
            return []
        values = self.result.row["sample"] or []
        aligned = [value for value in self.inputs if self._lines_up(value)]
        return [
            Element(self.result.index(at), value, {given.name: given.row["sample"][at] for given in aligned})
            for at, value in enumerate(values)
        ]

    def _lines_up(self, value: Value) -> bool:
        """Whether the samples of an input are its values at the result's offending elements."""
        assert self.result is not None
        samples = range(len(self.result.row["sample"] or ()))
        if len(value.row["sample"] or ()) != len(samples):
            return False
        lengths = (value.row["shape"] or [])[::-1]
        return len(lengths) <= len(self.result.row["shape"] or ()) and all(
            length == 1 or own == wanted
            for at in samples
            for length, own, wanted in zip(lengths, value.index(at)[::-1], self.result.index(at)[::-1], strict=False)
        )
