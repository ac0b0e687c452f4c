"""Records a call as one op: an eager primitive, a function of JAX's library, or a function that cannot be entered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscope.capture.arrays.values import Array, is_float, summarize
from opscope.capture.jax import invocations, primitives, private, spanning, wide
from opscope.capture.jax.checking import read_eager_op
from opscope.capture.jax.context import Context
from opscope.capture.jax.locator import Spot
from opscope.capture.jax.value_records import ValueRecord, to_host
from opscope.capture.observers import Seen
from opscope.capture.rules.follower import doubt_births
from opscope.capture.rules.runs import Operand, OpRun, Result, Taint, Traits
from opscope.capture.sites import Attributes, OpType, Site
from opscope.recording.summary import FINITE, UNMEASURED, Summary
from opscope.recording.vocabulary import DERIVATIVE, GapId, Kind, Phase

_AXES = ("axes", "axis", "dimension", "permutation", "window_strides", "padding", "rhs_dilation")
_DERIVATIVE = OpType(DERIVATIVE, DERIVATIVE, Kind.OTHER)
_PARTLY_SEEN = "it arose in an op that also read the parts of an array which other processes hold"


class EagerOp:
    """Results after the first `primal_count` are factors of its derivative. `doubt` is for a NaN born inside it."""

    def __init__(
        self,
        context: Context,
        traits: Traits,
        names: Sequence[str],
        rerun: Callable[..., Sequence[Any]] | None,
        *,
        function: str | None = None,
        primal_count: int | None = None,
        settings: Attributes = (),
        static: Attributes = (),
        doubt: str | None = None,
        jaxpr: Any = None,
    ) -> None:
        self._context, self._traits, self._names, self._rerun = context, traits, names, rerun
        self._function, self._primal_count, self._settings, self._doubt = function, primal_count, settings, doubt
        self._static, self._jaxpr = static, jaxpr
        self._is_in_optimizer: dict[Spot, bool] = {}

    def record(self, spot: Spot, arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
        context = self._context
        if context.scaling.is_undecided and spot.where.is_transposed and outputs:
            context.scaling.gradient_op_ran(self._traits.type.kind, np.shape(outputs[0]), lambda: to_host(outputs[0]))
        if not context.backlog.is_needed:
            return self._record(spot, arguments, outputs)
        plain = map(private.unwrapped, arguments)
        given = [value.copy() if isinstance(value, np.ndarray) else value for value in plain]  # which may be reused
        with context.session.lock:
            context.watch_read_outs()
            for output in (output for output in outputs if not any(output is value for value in arguments)):
                context.records.mark_pending(output)
            floats = [output for output in outputs if is_float(_dtype(output))]
            context.backlog.add(functools.partial(self._record, spot, given, outputs), floats)

    def _record(self, spot: Spot, arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
        context, session, finite = self._context, self._context.session, self._context.backlog.finite
        # This waits, so no lock yet.
        arrays = [to_host(own) if is_float(_dtype(own)) and id(own) not in finite else None for own in outputs]
        with session.lock:
            records = [context.records.find(value) or self._entered(value, spot) for value in arguments]
            edges = tuple(record.seq for record in records if record and record.seq is not None)
            phase, parameter = self._phase(spot, records, arguments, outputs)
            numbers, is_tainted = self._numbers(arguments, records), any(record and record.taint for record in records)
            results, seen, sites = [], list[Seen](), self._sites(spot, phase, outputs, numbers)
            for (site, iteration), output, array in zip(sites, outputs, arrays, strict=True):
                summary = FINITE if id(output) in finite else self._summary(site, array)
                if array is None and (is_tainted or site.wants or site.wants_statistics or session.observers):
                    array = to_host(output)
                columns: dict[str, Any] = {} if iteration is None else {"iteration": iteration}
                columns |= {} if numbers == site.attributes else {"attributes": numbers}
                shape = getattr(output if array is None or not spanning.is_partial(output) else array, "shape", None)
                seq = context.events.add(site, edges, shape, array, summary, seen, **columns)
                results.append(Result(array, seq, site, summary))
            if session.options.checks and results:
                read_eager_op(context, arguments, outputs[0], results[0])
            results = results or [self._without_output(spot, phase, edges, seen)]
            session.op_count += 1
            context.events.tell(seen)
            is_followed = is_tainted or any(result.summary.bad for result in results)
            taints = self._follow(arguments, records, outputs, results) if is_followed else [None] * len(results)
            for output, result, taint in zip(outputs, results, taints, strict=False):
                record = context.records.keep(output, result.seq, taint)
                record.parameter, record.is_gradient = parameter, phase != Phase.FORWARD and parameter is None
                if taint and taint.parts and phase == Phase.OPTIMIZER and (parameter or self._is_in_optimizer[spot]):
                    context.updates.add(private.storage(output), taint, parameter)
                if context.journal.is_armed and phase != Phase.BACKWARD and not spot.where.is_differentiated:
                    context.journal.op_ran(
                        self._traits.type.kind, arguments, output, record, is_update=phase != Phase.FORWARD
                    )

    def _summary(self, site: Site, array: Array | None) -> Summary:
        if array is None and is_float(site.dtype):
            text = "mutable arrays were not checked"
            self._context.session.gap(GapId.UNREADABLE_VALUES, text, hides_harm=True)
            return UNMEASURED
        return FINITE if array is None else summarize(array)

    def _entered(self, value: Any, spot: Spot) -> ValueRecord | None:
        """A number is a setting of the op, rather than an input. Only a NaN may have a history."""
        plain = private.unwrapped(value)
        is_number = isinstance(plain, int | float | np.generic) or (isinstance(plain, np.ndarray) and not plain.ndim)
        return None if is_number and plain == plain else self._context.records.enter(value, spot)

    def _numbers(self, arguments: Sequence[Any], records: list[ValueRecord | None]) -> Attributes:
        given = zip(self._names, arguments, records, strict=True)
        numbers = ((name, np.asarray(value).item()) for name, value, record in given if record is None)
        return (*self._settings, *self._static, *numbers)

    def _phase(
        self, spot: Spot, records: list[ValueRecord | None], arguments: Sequence[Any], outputs: Sequence[Any]
    ) -> tuple[Phase, str | None]:
        """Also the parameter whose next value it computes, by meeting a gradient element by element."""
        if spot not in self._is_in_optimizer:
            self._is_in_optimizer[spot] = spot.where.is_in_optimizer
            self._context.has_optimizer |= spot.where.is_in_optimizer
        if spot.where.is_transposed:
            return Phase.BACKWARD, None
        if spot.where.is_differentiated or self._traits.type.kind == Kind.MATMUL:
            return Phase.OPTIMIZER if self._is_in_optimizer[spot] else Phase.FORWARD, None
        has_gradient = any(record and record.is_gradient for record in records)
        phase = Phase.OPTIMIZER if has_gradient or self._is_in_optimizer[spot] else Phase.FORWARD
        if not (self._traits.is_pointwise and outputs):
            return phase, None
        # A scaled parameter is a term of the update, as in weight decay. Only a sum or a choice is its next value.
        is_update = phase == Phase.OPTIMIZER and self._traits.type.kind in (Kind.ADD, Kind.SUB, Kind.WHERE)
        if not is_update and self._traits.type.kind not in (Kind.CAST, Kind.VIEW):
            return phase, None
        given = zip(records, arguments, strict=True)
        names = (record.parameter for record, value in given if record and np.shape(value) == outputs[0].shape)
        return phase, next(filter(None, names), None)

    def _sites(
        self, spot: Spot, phase: Phase, outputs: Sequence[Any], numbers: Attributes
    ) -> list[tuple[Site, int | None]]:
        locator, session, where = self._context.locator, self._context.session, spot.where
        forward = locator.forward_ops.behind(where) if where.is_transposed else None
        place = locator.place(spot, where, self._traits.type, phase, forward, is_whole=where.function == self._function)
        sites: list[tuple[Site, int | None]] = []
        start, (node, iteration) = 0, session.sites.next_node(place, session.steps.name_epoch)
        for slot, output in enumerate(outputs):
            if slot and slot == self._primal_count:
                place = locator.place(spot, where, _DERIVATIVE, Phase.BACKWARD, sites[0][0])
                start, (node, iteration) = slot, session.sites.next_node(place, session.steps.name_epoch)
            sites.append((locator.site(place, node, slot - start, _dtype(output), numbers), iteration))
        if sites and where.is_differentiated and not where.is_transposed:
            locator.forward_ops.ran(where, sites[0][0])
        return sites

    def _without_output(self, spot: Spot, phase: Phase, edges: tuple[int, ...], seen: list[Seen]) -> Result:
        site = self._context.locator.only_site(spot, self._traits.type, phase, None)
        return Result(None, self._context.events.add(site, edges, None, None, UNMEASURED, seen), site, UNMEASURED)

    def _follow(
        self, arguments: Sequence[Any], records: list[ValueRecord | None], outputs: Sequence[Any], results: list[Result]
    ) -> list[Taint | None]:
        operands = [
            Operand(name, to_host(value), record.taint if record else None, record.seq if record else None)
            for name, value, record in zip(self._names, arguments, records, strict=True)
        ]
        operands += [Operand(name, np.asarray(value), None, None) for name, value in self._settings]

        def rerun(arrays: list[Array | None]) -> list[Array | None]:
            assert self._rerun is not None
            if wide.is_widened(arrays, [operand.array for operand in operands]):
                return wide.of_function(self._jaxpr, arrays)
            # Only what was altered is passed anew, as a Python number must stay one.
            given = zip(arguments, operands, arrays, strict=False)
            return [*map(to_host, self._rerun(*(old if new is operand.array else new for old, operand, new in given)))]

        follow, count = self._context.follower.follow, self._primal_count or len(results)
        event, factors = (results[0].seq, results[0].site), results[count:]
        values = [*arguments, *outputs]
        can_rerun = self._rerun and not any(map(spanning.spans, values))  # the other processes would have to join in
        is_seen = not any(map(spanning.is_partial, values)) or (self._traits.is_pointwise and spanning.line_up(values))
        run = OpRun(self._traits, event, operands, results[:count], rerun if can_rerun else None, lines_up=is_seen)
        run.invocation = spell = functools.partial(invocations.of_function, self._jaxpr, self._names, arguments)
        taints = follow(run)
        if any(factor.summary.bad for factor in factors):
            # A derivative is often computed from the result, so what is wrong with that comes first.
            operands += [
                Operand("result", result.array, taint, result.seq)
                for result, taint in zip(results, taints, strict=False)
                if taint and any(flow.birth is flow for flow in taint.flows)
            ]
            traits = primitives.as_factor(self._traits._replace(type=_DERIVATIVE))
            run = OpRun(traits, (factors[0].seq, factors[0].site), operands, factors, lines_up=is_seen)
            run.invocation = lambda slot: spell(count + slot)
            variables = [at for at, record in enumerate(records) if record]
            run.forward = (lambda: invocations.as_forward(spell(0), variables)) if count == 1 and can_rerun else None
            taints += follow(run)
        doubt_births(taints, self._doubt if is_seen else _PARTLY_SEEN)
        return taints + [None] * (len(results) - len(taints))


def library_op(context: Context, params: private.Params, rerun: private.Executable | None, spot: Spot) -> EagerOp:
    jaxpr, name, count = private.opened(params["jaxpr"]), params["name"].strip("_"), context.thread.primal_count
    own = jaxpr if count is None else private.only_first_results(jaxpr, count)
    is_derived = spot.where.is_transposed and private.source_context()[0] is not None  # unlike a hand-written rule
    traits = primitives.traits_of_function(f"{name}_grad" if is_derived else name, own)
    kernel, size = traits.type.kernel, len(jaxpr.invars)
    names = private.argument_names(jaxpr)
    if any("[" in given for given in names):
        names = [primitives.operand_name(kernel, at, size) for at in range(size)]
    settings = next(
        (primitives.settings_of(part) for part in primitives.leaves(own) if part.primitive.name == kernel), ()
    )
    doubt = None
    if any(primitives.is_mutable(variable.aval) for variable in jaxpr.invars):
        doubt, rerun = "it was read from a mutable array, whose contents are not followed", None
    elif private.is_one_primitive(jaxpr) and any(map(primitives.hides_code, jaxpr.eqns)):
        doubt = f"it arose inside {name}, which opscope cannot enter"
    rerun = None if any(map(primitives.runs_once, jaxpr.eqns)) else rerun
    options = {"settings": settings, "static": _axes_in(own), "jaxpr": params["jaxpr"]}
    return EagerOp(context, traits, names, rerun, function=name, primal_count=count, doubt=doubt, **options)


def _axes_in(jaxpr: Any) -> Attributes:
    """Static arguments are gone from a traced function, but its equations still say along which axes it works."""
    found = {key: part.params[key] for part in primitives.leaves(jaxpr) for key in _AXES if key in part.params}
    return tuple((key, value) for key, value in found.items() if value is not None)


def _dtype(output: Any) -> str | None:
    return _dtype_name(output.dtype) if hasattr(output, "dtype") else None


_dtype_name = functools.cache(str)
