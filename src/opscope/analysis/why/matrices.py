"""Mechanisms of linear algebra. What is said of a matrix is computed from its kept values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.dtypes import LIMITS
from opscope.analysis.why.birth import Birth
from opscope.analysis.why.explanation import Explanation
from opscope.analysis.wording import number
from opscope.recording.vocabulary import Kind

_JITTER = "Add a little jitter to the diagonal, or use float64."
_LONGEST_SIDE = 1024


def explain_matrix(birth: Birth) -> Explanation | None:
    if birth.kind != Kind.LINALG or birth.limits is None:
        return None
    for value in birth.inputs:
        shape = value.row["shape"] or []
        if len(shape) > 1 and 0 < shape[-1] == shape[-2] <= _LONGEST_SIDE and value.row["dtype"] in LIMITS:
            matrices = birth.array(value)
            if matrices is not None and np.isfinite(matrices).all() and (flaw := _flaw(birth, matrices)):
                text = f"{birth.op} met a matrix that {flaw}: {birth.equation()}."
                return Explanation("singular_matrix", text, _JITTER)
    smallest = min((own for own in birth.inputs if own.magnitude), key=lambda own: own.magnitude, default=None)
    if smallest and smallest.magnitude < birth.limits.spacing**1.5:
        text = (
            f"{birth.op} made a non-finite value from finite inputs, and what happens inside it is not recorded. One "
            f"input is tiny, {smallest}, so products of its elements may underflow in {birth.dtype} ({birth.share()})."
        )
        return Explanation("unknown", text, "Try it with that input scaled up, or in float64.")
    return None


def _flaw(birth: Birth, matrices: NDArray[Any]) -> str | None:
    assert birth.limits is not None
    wide = matrices.astype(np.result_type(matrices.dtype, np.float64))
    with np.errstate(all="ignore"):
        if (
            "cholesky" in birth.op.lower()
            and "solve" not in birth.op.lower()
            and (least := np.linalg.eigvalsh(wide).min()) <= 0
        ):
            return f"is not positive definite (its least eigenvalue is {number(least)})"
        if not (condition := np.linalg.cond(wide).max()) < 0.1 / birth.limits.spacing:
            return f"is singular in {birth.dtype} (its condition number is {number(condition)})"
    return None
