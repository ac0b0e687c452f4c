"""Random numbers that go into the training loss are the same in step after step."""

import statistics
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.run import FEWEST_STEPS, Run
from opscope.analysis.training.values import Value, downstream
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Gauge

_FEWEST_DRAWS = 6
_LEAST_SHARE_REPEATED = 0.45
_SHORT_CYCLE, _LONGEST_CYCLE = 4, 128
_WIDEST_SPACING = 4  # in steps. A rarer draw sets an experiment up
_STILL_LEARNING = 0.9  # of the first loss, where the draws begin again


def repeated_randomness(run: Run) -> Iterator[Finding]:
    run.require_passes(FEWEST_STEPS)
    for op, rows in run.readings(Gauge.DRAW).items():
        by_step = {row["step"]: row["fingerprint"] for row in rows[::-1]}
        steps = sorted(by_step)
        drawn, used = (
            [by_step[step] for step in steps],
            [own for own in run.by_op.get(op, ()) if own in run.feeds_training],
        )
        if (
            len(steps) < _FEWEST_DRAWS
            or not used
            or statistics.median(b - a for a, b in zip(steps, steps[1:], strict=False)) > _WIDEST_SPACING
        ):
            continue
        distinct = len(set(drawn))
        if 1 - distinct / len(drawn) < _LEAST_SHARE_REPEATED:
            continue
        again = next(at for at, own in enumerate(drawn) if own in drawn[:at])
        cycle = again - drawn.index(drawn[again])
        if cycle > _SHORT_CYCLE and not (
            cycle <= _LONGEST_CYCLE and _is_noise(used[-1]) and _goes_on(run, steps[0], steps[again])
        ):
            continue
        what = "the same numbers" if distinct == 1 else f"only {distinct} different sets of numbers"
        text = f"This draws {what} in the {count(len(steps), 'step')} that were compared, and they go into the training loss"
        text += ", so the model can learn them by heart."
        remedy = (
            "Seed once, before the loop. With explicit keys, split a new one off in each step and keep the other half."
        )
        yield run.finding(used[-1], "certain", text, remedy)


def _is_noise(draw: Value) -> bool:
    """Unlike examples that are made from a seed, and so come again in each epoch."""
    made = downstream(draw, lambda own: own.is_drawn) | {draw}
    users = (user for own in made for user in own.users if user not in made and user.is_pointwise and user.is_forward)
    return any(
        own.is_activation or not (own.is_drawn or own.is_constant or own.size == 1 or _is_made_up(own))
        for user in users
        for own in user.inputs
    )


def _is_made_up(value: Value) -> bool:
    return any(own.is_drawn and own.op.is_float for own in value.inputs)


def _goes_on(run: Run, first: int, again: int) -> bool:
    """Unlike a new experiment with the same seed, whose loss begins where the first one's did."""
    before, after = (
        [abs(run.losses[own]) for own in range(step, step + FEWEST_STEPS) if own in run.losses]
        for step in (first, again)
    )
    return bool(before and after) and statistics.mean(after) < _STILL_LEARNING * statistics.mean(before)
