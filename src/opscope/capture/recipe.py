"""What it takes to run the op of a birth again, alone. It waits in memory with the birth until that does harm."""

import json
from dataclasses import dataclass, field
from typing import Any

_LONGEST_TEXT = 2**16  # that a reader takes

IngredientRow = dict[str, Any]  # a row of the ingredients table


@dataclass(eq=False, slots=True)
class Recipe:
    """`op` and `forward` are as in docs/format.md. An `obstacle` completes "it cannot be run alone, because"."""

    op: dict[str, Any] | None = None
    forward: dict[str, Any] | None = None
    obstacle: str | None = None
    ingredients: list[IngredientRow] = field(default_factory=list)
    ops_to_search: int = 0  # of the same gradient, that may yet read the incoming one

    def columns(self) -> dict[str, str | None]:
        op, forward = (own and json.dumps(own, allow_nan=False) for own in (self.op, self.forward))
        if len(op or "") + len(forward or "") > _LONGEST_TEXT:
            return {"obstacle": "its arguments are too long"}
        return {"op": op or None, "forward": forward or None, "obstacle": self.obstacle}
