"""Whether a program ended because of a non-finite value that it had tested for."""

import dis
from typing import NamedTuple

from opscope.capture.moment import Moment
from opscope.capture.rules.reactions import Reaction
from opscope.capture.rules.runs import NanTest
from opscope.capture.stacks import Stack
from opscope.recording.vocabulary import Phase

_OPS_OF_A_LAST_WORD = 16  # as for printing what it found


class _Found(NamedTuple):
    test: NanTest
    reaction: Reaction
    moment: Moment
    op_count: int


class Endings:
    def __init__(self) -> None:
        self._last: _Found | None = None
        self._outlived: set[Stack] = set()  # tests that found something, after which the program went on

    def found(self, test: NanTest, reaction: Reaction, moment: Moment, op_count: int) -> None:
        """The program has learnt the answer of a test."""
        last = self._last
        if last and (moment.step, moment.backward_passes) > (last.moment.step, last.moment.backward_passes):
            self._outlived.add(last.test.event[1].place.stack)
        elif last and last.reaction is Reaction.LEAVES:
            return  # what it says on its way out does not change why it left
        self._last = _Found(test, reaction, moment, op_count)

    def cause(self, failure: BaseException | None, moment: Moment, op_count: int) -> NanTest | None:
        if self._last is None:
            return None
        test, reaction, then, ops_then = self._last
        flow, place = test.flow, test.event[1].place
        is_same_step = then.step == moment.step
        if flow.source.masked_by or (flow.source.absorbed_by and reaction is not Reaction.LEAVES):
            return None
        if failure is not None:
            is_anomaly_mode = place.phase == Phase.BACKWARD  # whose check raises from inside the engine
            return test if is_same_step and (is_anomaly_mode or _was_deliberate(failure)) else None
        has_trained_since = moment.backward_passes > then.backward_passes
        if flow.is_scaled or flow.source.is_deliberate or has_trained_since or place.stack in self._outlived:
            return None
        if reaction is Reaction.LEAVES:  # after which it may well evaluate what it has
            return test if is_same_step or moment.backward_passes else None
        is_last_word = test.is_scalar or op_count - ops_then <= _OPS_OF_A_LAST_WORD
        goes_on = reaction in (Reaction.SKIPS, Reaction.FILTERS)
        return test if is_same_step and is_last_word and not goes_on else None


def _was_deliberate(failure: BaseException) -> bool:
    """Whether a `raise`, an `assert` or `sys.exit` ended the program, rather than an operation that failed."""
    last = failure.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    is_raised = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised or isinstance(failure, SystemExit)
