"""The least adapter that the rules need, for NumPy. It is also the example in docs/adapters.md."""

import contextlib
from dataclasses import dataclass

import numpy as np

from opscope.capture.arrays import values
from opscope.capture.following import follower_for
from opscope.capture.moment import Clock
from opscope.capture.rules.runs import Operand, OpRun, Result, Taint, Traits
from opscope.capture.sites import OpType
from opscope.capture.stop import Rollback
from opscope.recording.vocabulary import Kind, Phase


@dataclass
class Value:
    array: np.ndarray
    seq: int | None = None
    taint: Taint | None = None


class NumpyAdapter:
    def __init__(self, session, undo):
        self.session = session
        self.follower = follower_for(session, Clock(session.steps), values)
        self.harm = self.follower.harm

    def step_began(self):
        self.harm.step_ended()

    def step_marked(self):
        pass

    def unobserved(self):
        return contextlib.nullcontext()

    def roll_back(self):
        return Rollback([], [])

    def finish(self, failure):
        self.harm.program_ended(failure)

    def event(self, op_type, inputs, array):
        session, stack = self.session, self.session.stacks.here()
        where = {"scope": None, "module": None, "local_frames": (), "run_stack": stack, "forward": None}
        place = session.sites.place(op_type, Phase.FORWARD, stack, **where)
        node, _ = session.sites.next_node(place, session.steps.name_epoch)
        site, summary = session.sites.add(place, node, 0, array.dtype.name, "cpu", ()), values.summarize(array)
        edges = tuple(value.seq for value in inputs if value.seq is not None)
        seq = session.writer.add_event(site.id, session.steps.current, 0, None, edges, array.shape, summary, None)
        session.op_count += 1
        return Result(array, seq, site, summary)

    def data(self, numbers, dtype="float32"):
        with self.session.lock:
            result = self.event(OpType("input", "input", Kind.INPUT), (), np.asarray(numbers, dtype))
            return Value(result.array, result.seq, self.follower.entered(result) if result.summary.bad else None)

    def op(self, kind, function, *inputs, **traits):
        def run(arrays):
            with np.errstate(all="ignore"):
                return [np.asarray(function(*arrays))]

        op_type = OpType(function.__name__, function.__name__, kind)
        with self.session.lock:
            result, taint = self.event(op_type, inputs, run([value.array for value in inputs])[0]), None
            if result.summary.bad or any(value.taint for value in inputs):
                operands = [Operand("input", value.array, value.taint, value.seq) for value in inputs]
                described = OpRun(Traits(op_type, **traits), (result.seq, result.site), operands, [result], run)
                (taint,) = self.follower.follow(described)
        self.session.run_pending()
        return Value(result.array, result.seq, taint)

    def pointwise(self, kind, function, *inputs):
        return self.op(kind, function, *inputs, is_pointwise=True)

    def isnan(self, value):
        return self.read(self.op(Kind.OTHER, np.isnan, value, is_pointwise=True, is_test=True)).any()

    def read(self, value):
        with self.session.lock:
            result = self.event(OpType("item", "item", Kind.READ), [value], value.array)
            if value.taint:
                stack = result.site.place.stack
                self.harm.read_out(value.taint, value.array, stack, (result.seq, result.site), "item")
        return value.array

    def backward(self, loss):
        with self.session.lock:
            self.session.steps.backward_began(self.session.stacks.here())
            result = self.event(OpType("backward", "backward", Kind.READ), [loss], loss.array)
            if loss.taint:
                self.harm.loss(loss.taint, loss.array.size, (result.seq, result.site))

    def assign(self, name, value):
        with self.session.lock:
            self.harm.state(value.taint, None, None, name, is_copy=True)
