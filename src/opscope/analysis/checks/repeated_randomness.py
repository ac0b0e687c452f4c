"""Random numbers that go into the training loss are the same in step after step."""

import itertools
import math
import statistics
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.run import FEWEST_STEPS, Run
from opscope.analysis.training.values import Value, downstream
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Gauge, Phase

_FEWEST_DRAWS = 6
_LEAST_SHARE_REPEATED = 0.45
_SHORT_CYCLE, _LONGEST_CYCLE = 4, 128
_WIDEST_SPACING = 4  # in steps. A rarer draw sets an experiment up
_STILL_LEARNING = 0.9  # of the first loss, where the draws begin again


def repeated_randomness(run: Run) -> Iterator[Finding]:
    run.require_passes(FEWEST_STEPS)
    for op, rows in run.readings(Gauge.DRAW).items():
        drawn = dict(sorted({row["step"]: row["fingerprint"] for row in rows[::-1]}.items()))
        used = [own for own in run.by_op.get(op, ()) if own in run.feeds_training]
        if used and _repeats(run, used[-1], drawn):
            distinct = len(set(drawn.values()))
            text = (
                f"This draws {'the same numbers' if distinct == 1 else f'only {distinct} sets of numbers'} in the "
                f"{count(len(drawn), 'step')} that were compared. They go into the training loss, so the model can "
                "learn them by heart."
            )
            remedy = "Seed once, before the loop. With keys, split a new one off in each step and keep the other half."
            yield run.finding(used[-1], "certain", text, remedy)


def _repeats(run: Run, draw: Value, drawn: dict[int, int]) -> bool:
    steps, prints = list(drawn), list(drawn.values())
    if len(steps) < _FEWEST_DRAWS or 1 - len(set(prints)) / len(prints) < _LEAST_SHARE_REPEATED:
        return False
    again = next(at for at, own in enumerate(prints) if own in prints[:at])
    cycle = again - prints.index(prints[again])
    if statistics.median(later - step for step, later in itertools.pairwise(steps)) > _WIDEST_SPACING:
        # Of a compiled loop over steps, only the first is measured.
        in_every_pass = run.has_loops and all(any(own.op is draw.op for own in one.cone) for one in run.passes)
        return in_every_pass and cycle == 1 and _is_noise(draw) and not _begins_anew(run, steps[again])
    return cycle <= _SHORT_CYCLE or (
        cycle <= _LONGEST_CYCLE and _is_noise(draw) and _goes_on(run, steps[0], steps[again])
    )


def _is_noise(draw: Value) -> bool:
    """Unlike examples that are made from a seed, and so come again in each epoch."""
    made = downstream(draw, lambda own: own.is_drawn) | {draw}
    users = (user for own in made for user in own.users if user not in made and user.is_pointwise and user.is_forward)
    others = (own for user in users for own in user.inputs if not (own.is_drawn or own.is_constant or own.size == 1))
    return any(
        own.is_activation or not any(each.is_drawn and each.op.is_float for each in own.inputs) for own in others
    )


def _goes_on(run: Run, first: int, again: int) -> bool:
    """Unlike a new experiment with the same seed, whose loss begins where the first one's did."""

    def loss_from(step: int) -> float:
        return sum(abs(run.losses.get(own, math.nan)) for own in range(step, step + FEWEST_STEPS))

    at_first, before, after = map(loss_from, (first, again - FEWEST_STEPS, again))
    return after < min(_STILL_LEARNING * at_first, (at_first + before) / 2) and not _begins_anew(run, again)


def _begins_anew(run: Run, step: int) -> bool:
    """Whether the step was read, and its loss comes from no weight that was updated."""
    given = [own for one in run.all_passes if one.step == step for own in one.cone]
    return bool(given) and not any(own.is_from_gradient or own.op.phase == Phase.OPTIMIZER for own in given)
