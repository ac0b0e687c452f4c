"""An evaluation runs dropout or batch norm in training mode, or a training step runs them in evaluation mode."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.modal_layers import averaged_by, dropped_by
from opscope.analysis.training.run import FEWEST_STEPS, Run
from opscope.analysis.training.values import BROADCASTS, Value, downstream, reachable
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Owner

_FEWEST_DRAWS = 3  # of one input, for Monte Carlo dropout
_TILING = (*BROADCASTS, "repeat", "tile", "repeatinterleave", "cat", "concat", "concatenate", "stack", "pack")
_SAMPLING = ("multinomial", "statelessmultinomial", "categorical")
_FROM_PYTHON = ("input", "liftfresh")
_PASSING_ON = ("argument", "identity", "copy")
_MOST_LAYERS = 16


def wrong_mode(run: Run) -> Iterator[Finding]:
    yield from _training_in_evaluation_mode(run)
    yield from _evaluation_in_training_mode(run)


def _training_in_evaluation_mode(run: Run) -> Iterator[Finding]:
    rows = run.catalog.select("modes", "true ORDER BY step")
    in_training = [row for row in rows if row["training"]]
    by_call: defaultdict[int, list[Row]] = defaultdict(list)
    for row in (own for own in rows if not (own["training"] or _is_switched(run, own, in_training))):
        by_call[row["stack"]].append(row)
    for stack, (first, *later) in by_call.items():
        marks = [one.mark for one in run.all_passes if one.step >= first["step"]]
        if marks and (first["traced"] or len(later) + 1 >= FEWEST_STEPS) and _is_updated(run, first):
            text = (
                f"{first['model']} is trained in evaluation mode from step {first['step']} on, by the call at "
                f"{run.line(stack)}. So its layer {first['layer']} drops no units, or keeps its old statistics."
            )
            was_in_training = any(row["training"] and row["stack"] == stack for row in rows)
            if was_in_training and first["set_stack"] is not None:
                remedy = "Put it back in training mode after this."
                yield run.finding(marks[0], "suspected", text, remedy, stack=first["set_stack"])
            else:
                yield run.finding(marks[0], "suspected", text, "Call it in training mode.", stack=stack)


def _is_switched(run: Run, call: Row, in_training: list[Row]) -> bool:
    """Whether the model also runs in training mode, and so is switched on purpose, as a GAN's critic is."""
    others = [own for own in in_training if own["model"] == call["model"]]
    if any(own["step"] == call["step"] or (own["traced"] and own["stack"] != call["stack"]) for own in others):
        return True
    # A function that was traced again may still be called in its first form.
    later = (own for own in run.feeds_training if own.step > call["step"])
    return any(own["traced"] for own in others) and any(dropped_by(own) or averaged_by(own) for own in later)


def _is_updated(run: Run, call: Row) -> bool:
    if call["weights"] is None:
        return bool(run.updates)
    histories = (run.weights[key].rows for key in call["weights"] if key in run.weights)
    return any(len({row["seq"] for row in rows if row["step"] >= call["step"]}) >= FEWEST_STEPS for rows in histories)


def _evaluation_in_training_mode(run: Run) -> Iterator[Finding]:
    began = run.all_passes[0].mark.seq if run.all_passes else -1  # before that, a call only builds the model
    training = {value.op.stack for value in run.feeds_training}
    layers: defaultdict[int, list[tuple[Value, Value]]] = defaultdict(list)
    for value in run.values_of(lambda op: op.stack not in training):
        if value.seq > began and (given := dropped_by(value) or averaged_by(value)):
            layers[value.op.stack].append((value, given))
    contents = _contents(run) if layers else {}
    sampled: set[Value] = set()  # by Monte Carlo dropout, whose later layers get other inputs in each draw
    for runs in list(layers.values())[:_MOST_LAYERS]:
        value, given = runs[-1]
        draws = max(Counter(contents[own] for _, own in runs).values())
        if value in sampled or (dropped_by(value) and (draws >= _FEWEST_DRAWS or _is_tiled(value, given))):
            sampled |= _later_in_step(value)
        elif _is_evaluation(run, value, given, len(runs)):
            does = "Dropout drops units" if dropped_by(value) else "Batch norm takes the statistics of each batch"
            text = (
                f"{does} in a pass that feeds no gradient{_begun_at(run, value)}, so what you measure there is not "
                "the model that you would deploy."
            )
            remedy = "Put the model in evaluation mode first, and have this layer follow that mode."
            yield run.finding(value, "suspected", text, remedy)


def _contents(run: Run) -> dict[Value, int]:
    """Two values have one number if they were computed alike from the same things."""
    contents: dict[Value, int] = {}
    for value in run.values.values():
        if value.primitive in _FROM_PYTHON:
            contents[value] = hash((value.shape, value.low, value.high))
        elif value.primitive in _PASSING_ON and value.source in contents:
            contents[value] = contents[value.source]
        elif value.is_draw or value.kind == Kind.INPUT or value.is_backward or not value.is_loaded:
            contents[value] = value.seq
        else:
            attributes = value.own_attributes or repr(value.op.attributes)
            contents[value] = hash((value.primitive, value.shape, attributes, *map(contents.get, value.inputs)))
    return contents


def _earlier_in_step(value: Value) -> set[Value]:
    return reachable([value], lambda own: own.inputs if own.step == value.step and not own.is_from_gradient else ())


def _later_in_step(value: Value) -> set[Value]:
    return downstream(value, lambda own: own.step == value.step)


def _is_tiled(value: Value, given: Value) -> bool:
    """Whether one call draws many times for each input, along an axis or in a loop over keys."""
    is_in_loop = any(own.primitive in ("xs", "carry") and not own.op.is_float for own in _earlier_in_step(value))
    return is_in_loop or (value.size or 0) > (given.size or 0) or any(map(_repeats_rows, _earlier_in_step(given)))


def _repeats_rows(value: Value) -> bool:
    origins = {own.origin for own in value.inputs if own.op.is_float}
    if value.primitive not in _TILING or len(origins) != 1:
        return False
    before, after = (origin := origins.pop()).shape or (), value.shape or ()
    has_grown = len(before) > 1 and before[0] > 1 and (value.size or 0) >= _FEWEST_DRAWS * (origin.size or 0)
    return has_grown and (after[0] != before[0] or after[2:] == before[1:])


def _is_evaluation(run: Run, value: Value, given: Value, runs: int) -> bool:
    """Unlike a rollout, whose results come back into training through Python."""
    if run.is_pytorch and not any(own.kind == Kind.READ for own in downstream(value)):
        return False
    if _is_scored(value, given):
        return True
    is_after_training = value.seq > run.all_passes[-1].mark.seq if run.all_passes else run.is_pytorch
    # Draws of one input cannot be told from others if they were not read, or came from an iterator.
    is_iterated = any(own.kind == Kind.INPUT and own.primitive not in _FROM_PYTHON for own in _earlier_in_step(given))
    return is_after_training and not is_iterated and (runs >= _FEWEST_DRAWS or len(run.steps) >= run.step_count)


def _is_scored(value: Value, given: Value) -> bool:
    """Whether the model's result meets labels."""
    later = _later_in_step(value)
    last = max((own for own in later if own.kind == Kind.MATMUL), key=lambda own: own.seq, default=value)
    rows = {(own.shape or ())[:1] for own in (given, last)} - {(1,), ()}
    operands = (each for own in later if own.seq > last.seq for each in own.inputs)
    data = (own for own in operands if not (own.is_activation or own.is_constant or own.is_from_gradient))
    return any((own.shape or ())[:1] in rows for own in data) and not any(own.primitive in _SAMPLING for own in later)


def _begun_at(run: Run, value: Value) -> str:
    catalog = run.catalog
    frames = (catalog.row("frames", key) for key in catalog.row("stacks", value.op.stack)["frames"])
    lines = [own["line"] for own in frames if catalog.row("files", own["file"])["owner"] == Owner.USER]
    return f" (begun at line {lines[0]})" if len(set(lines)) > 1 else ""
