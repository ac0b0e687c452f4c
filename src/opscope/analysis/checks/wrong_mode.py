"""An evaluation runs with dropout or batch norm in training mode, or a training step runs them in evaluation mode."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.run import FEWEST_STEPS, Run
from opscope.analysis.training.values import BROADCASTS, SUMS, Value, downstream, in_order, reachable
from opscope.recording.phrases import count
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Owner

_FEWEST_DRAWS = 3  # of one input, for Monte Carlo dropout
_TILING = (*BROADCASTS, "repeat", "tile", "repeatinterleave", "cat", "concat", "concatenate", "stack", "pack")
_CARRYING = (Kind.VIEW, Kind.MOVE, Kind.CAST, Kind.MUL, Kind.DIV)
_SAMPLING = ("multinomial", "statelessmultinomial", "categorical")
_MOST_LAYERS = 64


def wrong_mode(run: Run) -> Iterator[Finding]:
    yield from _training_in_eval_mode(run)
    yield from _evaluation_in_training_mode(run)


def _training_in_eval_mode(run: Run) -> Iterator[Finding]:
    rows = run.catalog.select("modes", "true ORDER BY step")
    in_training = {(row["model"], row["step"]) for row in rows if row["training"]}
    traced_in_training = {row["model"] for row in rows if row["training"] and row["traced"]}
    by_call: defaultdict[int, list[Row]] = defaultdict(list)
    for row in rows:
        # A model that also runs in training mode is switched on purpose, as a GAN's critic is.
        if (row["model"], row["step"]) not in in_training and row["model"] not in traced_in_training:
            by_call[row["stack"]].append(row)
    for stack, own in by_call.items():
        first = own[0]
        is_lasting = first["traced"] or len({row["step"] for row in own}) >= FEWEST_STEPS
        if (
            is_lasting
            and _is_updated(run, first)
            and (one := next((each for each in run.all_passes if each.step >= first["step"]), None))
        ):
            text = f"{first['model']} is trained in evaluation mode from step {first['step']} on (the call is at {run.line(stack)}), so its"
            text += f" {first['layer']} does not drop units or update its statistics."
            remedy = (
                "Put it back in training mode after each evaluation."
                if first["set_stack"] is not None
                else "Call it in training mode."
            )
            was_trained = any(row["training"] and row["stack"] == stack for row in rows)
            yield run.finding(
                one.mark,
                "suspected",
                text,
                remedy,
                stack=first["set_stack"] if was_trained and first["set_stack"] is not None else stack,
            )


def _is_updated(run: Run, call: Row) -> bool:
    if call["weights"] is None:
        return bool(run.updates)
    weights = (run.weights[key] for key in call["weights"] if key in run.weights)
    return any(
        len({row["seq"] for row in weight.rows if row["step"] >= call["step"]} - {None}) > 2 for weight in weights
    )


def _evaluation_in_training_mode(run: Run) -> Iterator[Finding]:
    began = min((one.mark.seq for one in run.all_passes), default=-1)
    ended = max((one.mark.seq for one in run.all_passes), default=-1)
    training = {value.op.stack for value in run.feeds_training}
    layers: defaultdict[int, list[tuple[Value, Value]]] = defaultdict(list)
    for value in run.values.values():
        if (
            value.seq > began
            and value.is_forward
            and value.op.stack not in training
            and (given := _dropped(value) or _tracked(value))
        ):
            layers[value.op.stack].append((value, given))
    contents = _contents(run) if layers else {}
    sampled: set[Value] = set()  # by Monte Carlo dropout
    for runs in list(layers.values())[:_MOST_LAYERS]:
        value, given = runs[-1]
        repeats = Counter(contents[own] for _, own in runs)
        if value in sampled or (
            _dropped(value) and (max(repeats.values()) >= _FEWEST_DRAWS or _is_tiled(value, given))
        ):
            sampled |= downstream(value, lambda own, step=value.step: own.step == step)  # type: ignore[misc]
        elif _is_evaluation(
            run, value, given, is_after_training=value.seq > ended >= 0, is_known=len(runs) >= _FEWEST_DRAWS
        ):
            does = (
                "Dropout drops units"
                if _dropped(value)
                else "Batch norm uses the batch's own statistics, and updates its running ones,"
            )
            text = f"{does} in a pass that feeds no gradient{_called_from(run, value)}. It ran {count(len(runs), 'time')} in the steps that were read"
            text += ", so what you measure is not the model that you would deploy."
            remedy = "Put the model in evaluation mode first, and have this layer follow that mode."
            yield run.finding(value, "suspected", text, remedy)


def _dropped(value: Value) -> Value | None:
    """The activation, if the op zeroes some of its elements at random."""
    if value.primitive == "nativedropout":
        return value.inputs[0] if value.inputs and not value.op.slot and value.attributes.get("train") else None
    if value.kind not in (Kind.MUL, Kind.WHERE) or not value.op.is_float:
        return None
    rest = [own for own in value.inputs if not (own.is_constant or own.origin.size == 1 or _is_filled(own))]
    masks = [own for own in rest if own.is_drawn and _is_mask(own)]
    return next((own for own in rest if own.is_activation), None) if len(masks) == 1 and len(rest) == 2 else None


def _is_filled(value: Value) -> bool:
    return value.primitive in BROADCASTS and all(own.size == 1 for own in value.inputs)


def _is_mask(drawn: Value) -> bool:
    made_from = reachable([drawn], lambda own: [] if own.is_draw else [each for each in own.inputs if each.is_drawn])
    return any(own.dtype == "bool" or own.primitive == "bernoulli" for own in made_from)


def _tracked(value: Value) -> Value | None:
    """The activation, if the op takes statistics of its batch for a running average."""
    if not value.inputs or not (given := value.inputs[0]).is_activation:
        return None
    if "batchnorm" in value.primitive:
        has_averages = len(value.inputs) in (3, 5) and len(given.users) > 3
        return (
            given
            if not value.op.slot
            and has_averages
            and (value.attributes.get("training") or value.attributes.get("is_training"))
            else None
        )
    if value.kind not in (Kind.MEAN, Kind.SUM) or (value.size or 0) < 2 or value.size not in (given.shape or ())[1:]:
        return None
    near = downstream(value, lambda own: own.size == value.size and (own.kind in _CARRYING or own.kind in SUMS))
    averages = (
        own
        for own in near
        if own.kind in SUMS and any(_is_state(each, value) for each in own.inputs if each not in near)
    )
    normalises = any(user.size == given.size for own in near | {value} for user in own.users)
    return given if normalises and any(averages) else None


def _is_state(value: Value, statistic: Value) -> bool:
    behind = reachable([value], lambda own: own.inputs if own.kind in _CARRYING else [])
    return not value.is_activation and any(own.size == statistic.size and not own.is_constant for own in behind)


def _contents(run: Run) -> dict[Value, int]:
    """Two values have one number if they were computed alike from the same things."""
    contents: dict[Value, int] = {}
    for value in run.values.values():
        if value.primitive in ("input", "liftfresh") and value.is_loaded:
            key: object = value.shape, value.low, value.high
        elif value.is_draw or value.kind == Kind.INPUT or not value.is_loaded or value.is_from_gradient:
            key = value.seq
        else:
            key = (
                value.primitive,
                value.shape,
                value.own_attributes or repr(value.op.attributes),
                *(contents.get(own) for own in value.inputs),
            )
        contents[value] = hash(key)
    return contents


def _behind(value: Value) -> set[Value]:
    return reachable([value], lambda own: own.inputs if own.step == value.step and not own.is_from_gradient else [])


def _is_tiled(value: Value, given: Value) -> bool:
    """Whether one call draws many times for each input, along an axis or in a loop."""
    if (value.size or 0) > (given.size or 0) > 0 or any(
        own.primitive in ("xs", "carry") and not own.op.is_float for own in _behind(value)
    ):
        return True
    for own in (own for own in _behind(given) if own.primitive in _TILING and own.inputs and own.op.is_float):
        before, after = own.inputs[0].origin.shape or (), own.shape or ()
        has_grown = len(before) > 1 and before[0] > 1 and (own.size or 0) >= _FEWEST_DRAWS * (own.inputs[0].size or 0)
        if (
            has_grown
            and (after[0] != before[0] or after[2:] == before[1:])
            and len({each.origin for each in own.inputs if each.op.is_float}) == 1
        ):
            return True
    return False


def _is_evaluation(run: Run, value: Value, given: Value, *, is_after_training: bool, is_known: bool) -> bool:
    """Unlike a rollout, whose results come back into training through Python."""
    later = in_order(downstream(value, lambda own: own.step == value.step))
    if run.facts.get("framework") == "torch" and not any(own.kind == Kind.READ for own in downstream(value)):
        return False
    last_layer = max((own.seq for own in later if own.kind == Kind.MATMUL), default=value.seq)
    rows = {(own.shape or ())[:1] for own in (given, *later) if own.kind == Kind.MATMUL or own is given}
    operands = (each for own in later if own.seq > last_layer for each in own.inputs)
    has_labels = any(
        not (own.is_activation or own.is_constant or own.is_drawn)
        and (own.shape or ())[:1] in rows - {(1,), ()}
        and not own.origin.is_from_gradient
        for own in operands
    )
    if has_labels and not any(own.primitive in _SAMPLING for own in later):
        return True
    # What an iterator gives cannot be told from what it gave before.
    is_iterated = any(own.kind == Kind.INPUT and own.primitive not in ("input", "liftfresh") for own in _behind(given))
    is_all_read = is_known or len(run.steps) >= run.facts.get("steps", 0)
    return (
        (is_after_training or (not run.all_passes and run.facts.get("framework") == "torch"))
        and is_all_read
        and not is_iterated
    )


def _called_from(run: Run, value: Value) -> str:
    catalog = run.catalog
    frames = catalog.row("stacks", value.op.stack)["frames"]
    own = [key for key in frames if catalog.row("files", catalog.row("frames", key)["file"])["owner"] == Owner.USER]
    frame = catalog.frame(own[0]) if len(own) > 1 else None
    return f" (begun at line {frame.line})" if frame else ""
