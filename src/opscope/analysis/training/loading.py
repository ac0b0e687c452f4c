"""Chooses the steps that the checks read op by op, and reads them. A long run has too many to read them all."""

from collections.abc import Iterable, Iterator

from opscope.analysis.catalog import Catalog, among
from opscope.analysis.training.values import Op, Value, classify
from opscope.recording.reader import Row

_MOST_EVENTS = 120_000
_FEWEST_STEPS = 4  # however large they are
_MOST_EVENTS_OF_A_STEP = 150_000
_STEPS_IN_A_ROW, _LAST_STEPS = 24, 4
_COLUMNS = "seq, site, step, inputs, shape, min, max, finite, tracked, attributes"


def chosen_steps(catalog: Catalog, sampled: list[int], asked_for: Iterable[int]) -> list[int]:
    sizes = {
        row["step"]: row["size"]
        for row in catalog.select("events", "true GROUP BY step", columns="step, count(*) AS size")
    }
    if sum(sizes.values()) <= _MOST_EVENTS:
        return sorted(sizes)
    firsts = f"SELECT min(step) AS step FROM events WHERE {catalog.own} GROUP BY site"
    with_new_ops = [
        row["step"]
        for row in catalog.reader.query(f"FROM ({firsts}) SELECT step GROUP BY step ORDER BY count(*) DESC, step")
    ]
    chosen: dict[int, int] = {}
    for step in _by_worth(sorted(sizes), [own for own in sampled if own and own in sizes], [*asked_for], with_new_ops):
        size = min(sizes.get(step, 0), _MOST_EVENTS_OF_A_STEP)
        if size and (len(chosen) < _FEWEST_STEPS or sum(chosen.values()) + size <= _MOST_EVENTS):
            chosen[step] = size
    return sorted(chosen)


def _by_worth(steps: list[int], sampled: list[int], asked_for: list[int], with_new_ops: list[int]) -> Iterator[int]:
    """A step with ops that no earlier one had is an evaluation, or the start of another phase."""
    yield from sampled[:3] + sampled[-1:] + asked_for[:2] + steps[-1:]
    yield from [step for step in with_new_ops if step][:4] + steps[-_LAST_STEPS:]
    yield from steps[1 : 1 + _STEPS_IN_A_ROW] + asked_for + sampled[::-3] + with_new_ops
    yield from (step + offset for step in sampled[::-3] for offset in (-1, 1))


class Loader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        callers = {
            row["id"]: (row["user_frame"], row["library_frame"])
            for row in catalog.select("stacks", columns="id, user_frame, library_frame")
        }
        self.ops = {row["id"]: Op(row, callers.get(row["stack"], (None, None))) for row in catalog.select("sites")}

    def graph(self, steps: list[int], also: Iterable[int] = ()) -> dict[int, Value]:
        """By `seq`, in order. It has the values that those steps read from others, and those `also` named."""
        first_ones = f"QUALIFY row_number() OVER (PARTITION BY step ORDER BY seq) <= {_MOST_EVENTS_OF_A_STEP}"
        rows = self._catalog.select("events", f"{among('step', steps)} {first_ones}", columns=_COLUMNS)
        inputs = {row["seq"]: row["inputs"] or () for row in rows}
        missing = {seq for own in (*inputs.values(), also) for seq in own if seq is not None} - inputs.keys()
        rows += self._catalog.select("events", among("seq", missing), columns=_COLUMNS)
        rows = sorted((row for row in rows if row["site"] in self.ops), key=lambda row: row["seq"])
        values = {row["seq"]: self._value(row, is_loaded=row["seq"] in inputs) for row in rows}
        for seq, value in values.items():
            value.inputs = [values[own] for own in inputs.get(seq, ()) if own in values]
            for own in value.inputs:
                own.users.append(value)
            classify(value)
        return values

    def earlier(self, value: Value) -> list[Value]:
        """The inputs of a value, even if its step was not read."""
        if value.is_loaded or not (event := self._catalog.event(value.seq)):
            return value.inputs
        rows = (self._catalog.event(seq) for seq in (event["inputs"] or ())[:2] if seq is not None)
        return [self._value(row, is_loaded=False) for row in rows if row and row["site"] in self.ops]

    def _value(self, row: Row, *, is_loaded: bool) -> Value:
        shape = None if row["shape"] is None or None in row["shape"] else tuple(row["shape"])
        figures = shape, row["min"], row["max"], row["finite"] is False
        return Value(
            row["seq"], self.ops[row["site"]], row["step"], *figures, is_loaded, row["tracked"], row["attributes"]
        )
