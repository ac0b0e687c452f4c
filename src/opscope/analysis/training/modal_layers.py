"""Recognises dropout, and a batch norm in training mode, by what their ops do."""

from opscope.analysis.training.values import BROADCASTS, SUMS, Value, downstream, reachable
from opscope.recording.vocabulary import Kind

_CARRYING = (Kind.VIEW, Kind.MOVE, Kind.CAST, Kind.MUL, Kind.DIV)


def dropped_by(value: Value) -> Value | None:
    """The activation, if the op zeroes some of its elements at random."""
    if _drops_within(value):
        return value.inputs[0] if value.inputs and not value.op.slot else None
    if value.kind not in (Kind.MUL, Kind.WHERE) or not value.op.is_float:
        return None
    operands = [own for own in value.inputs if not _is_number(own)]
    masks = [own for own in operands if own.is_drawn and _is_mask(own)]
    return next((own for own in operands if own.is_activation), None) if (len(masks), len(operands)) == (1, 2) else None


def _drops_within(value: Value) -> bool:
    """As a fused kernel does, and any op that inference mode leaves whole."""
    given = value.attributes
    if value.primitive.endswith("dropout"):
        return bool(given.get("p") and given.get("train"))
    has_inner_layers = given.get("num_layers", 0) > 1
    return value.is_forward and bool(
        given.get("dropout_p") or (has_inner_layers and given.get("dropout") and given.get("train"))
    )


def _is_number(value: Value) -> bool:
    is_filled = value.primitive in BROADCASTS and all(own.size == 1 for own in value.inputs)
    return value.is_constant or value.size == 1 or is_filled


def _is_mask(drawn: Value) -> bool:
    made_from = reachable([drawn], lambda own: () if own.is_draw else (each for each in own.inputs if each.is_drawn))
    return any(own.dtype == "bool" or own.primitive == "bernoulli" for own in made_from)


def averaged_by(value: Value) -> Value | None:
    """The activation, if the op takes statistics of its batch that normalise it and go into a running average."""
    if not value.inputs or not (given := value.inputs[0]).is_activation:
        return None
    if "batchnorm" in value.primitive:
        has_averages = any(own.op.is_running_statistic and own.op.stack == value.op.stack for own in given.users)
        is_training = value.attributes.get("training") or value.attributes.get("is_training")
        return given if has_averages and is_training and not value.op.slot else None
    if value.kind not in (Kind.MEAN, Kind.SUM) or value.size == 1 or value.size not in (given.shape or ())[1:]:
        return None
    near = downstream(value, lambda own: own.size == value.size and own.kind in (*_CARRYING, *SUMS)) | {value}
    terms = (each for own in near if own.kind in SUMS for each in own.inputs if each not in near)
    normalises = any(user.size == given.size for own in near for user in own.users)
    return given if normalises and any(_is_state(own, value.size) for own in terms) else None


def _is_state(value: Value, size: int | None) -> bool:
    behind = reachable([value], lambda own: own.inputs if own.kind in _CARRYING else ())
    return not value.is_activation and any(own.size == size and not own.is_constant for own in behind)
