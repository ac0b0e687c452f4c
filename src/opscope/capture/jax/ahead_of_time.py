"""Executables made with `lower().compile()`, whose calls pass by the dispatcher. They are led back to it."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import jax

from opscope.capture.jax import private
from opscope.capture.jax.context import Context
from opscope.capture.jax.dispatch import Dispatcher, opaque_op
from opscope.capture.patches import patch

Function = Callable[..., Any]


class AheadOfTime:
    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._context, self._session, self._dispatcher = context, context.session, dispatcher
        self._params: weakref.WeakKeyDictionary[Any, private.Params] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        patch(undo, jax.stages.Traced, "lower", self._lower)
        patch(undo, jax.stages.Lowered, "compile", self._compile)
        patch(undo, jax.stages.Compiled, "__call__", self._call)

    def _lower(self, lower: Function, traced: Any, /, **options: Any) -> Any:
        lowered = lower(traced, **options)
        with self._session.bookkeeping("a lowered function"), self._feature():
            if params := private.traced_params(traced):
                self._params[private.lowering_of(lowered)] = params
        return lowered

    def _compile(self, compile_: Function, lowered: Any, /, *args: Any, **options: Any) -> Any:
        compiled = compile_(lowered, *args, **options)
        with self._session.bookkeeping("a compiled function"), self._feature():
            if params := self._params.get(private.lowering_of(lowered)):
                given = (args[0] if args else options.get("compiler_options")) or {}
                self._params[compiled] = _as_compiled(params, compiled, given)
        return compiled

    def _call(self, call: Function, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        params = self._params.get(compiled)
        if self._context.is_aside():
            return call(compiled, *args, **kwargs)
        if params is None:
            return self._call_unknown(call, compiled, args, kwargs)
        if (arguments := _flat_arguments(compiled, params, args, kwargs)) is None:
            return call(compiled, *args, **kwargs)  # which says what is wrong with them
        with jax.core.eval_context():  # it runs at once, even while a function is being traced
            return jax.tree.unflatten(compiled.out_tree, self._dispatcher.call(arguments, params))

    def _feature(self) -> AbstractContextManager[None]:
        """Without it, a call of such an executable is one op, and says what that hides."""
        return self._session.feature("jax", "the ops of a function that is compiled ahead of time", hides_harm=False)

    def _call_unknown(self, call: Function, compiled: Any, args: Any, kwargs: Any) -> Any:
        context, session = self._context, self._session
        results = call(compiled, *args, **kwargs)
        with context.hidden(), jax.core.eval_context(), session.bookkeeping("a compiled function"):
            if spot := context.locator.here():
                context.model_called(spot, id(compiled))
                arguments = jax.tree.leaves((args, kwargs))
                names = [f"args[{at}]" for at in range(len(arguments))]
                if session.is_in_window:
                    op = opaque_op(context, "executable", names, "it was compiled outside the recording")
                    op.record(spot, arguments, jax.tree.leaves(results))
        self._dispatcher.run_pending_after(jax.tree.leaves((args, kwargs)), trains=False)
        return results


def _as_compiled(params: private.Params, compiled: Any, compiler_options: dict[str, Any]) -> private.Params:
    """`params` with what was settled in compiling: the options, and how values are spread over several devices."""
    params = params | {"compiler_options_kvs": (*params["compiler_options_kvs"], *compiler_options.items())}
    results = compiled.out_tree.flatten_up_to(compiled.output_shardings)
    if all(isinstance(sharding, jax.NamedSharding) for sharding in results) and results:
        given, (unspecified,) = compiled.input_shardings, private.default_params()["out_shardings"]
        named = (
            own if isinstance(own, jax.NamedSharding) else unspecified for own in compiled.in_tree.flatten_up_to(given)
        )
        params |= {"in_shardings": tuple(named), "out_shardings": tuple(results)}
    return params


def _flat_arguments(compiled: Any, params: private.Params, args: Any, kwargs: Any) -> list[Any] | None:
    """None unless they are what the function was compiled for."""
    try:
        leaves: list[Any] = compiled.in_tree.flatten_up_to((args, kwargs))
        pairs = zip(map(jax.typeof, leaves), params["jaxpr"].in_avals, strict=True)
        fits = all((own.shape, own.dtype) == (aval.shape, aval.dtype) for own, aval in pairs)
    except (TypeError, ValueError):
        return None
    return leaves if fits and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else None
