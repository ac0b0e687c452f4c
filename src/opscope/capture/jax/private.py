"""Every use of a JAX name that is not public, and of what differs between releases. It never asks for the version.

Importing this module fails only for a name without which nothing can be recorded. For any other that has gone, or takes
other parameters, the function that needs it raises AttributeError.
"""

import copy
import functools
import importlib
import inspect
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

import jax
import jax.extend.core
import jax.interpreters.mlir
import numpy as np
from jax.extend import source_info_util
from jax.interpreters import ad, partial_eval

from opscope.capture.failures import pass_on_signal
from opscope.capture.patches import disguise

Params = dict[str, Any]  # of the `jit` primitive
Executable = Callable[..., Sequence[Any]]
PatchPoint = tuple[Any, str]


# All that is used below `jax._src`, with the parameters on which we rely. A star takes all further operands.
NAMES = {
    "api:_vjp": "fun *primals",
    "array:ArrayImpl": "",
    "array:ArrayImpl._replace_with": "",
    "array:ArrayImpl._value": "",
    "core:trace_ctx": "",
    "core:trace_state_clean": "",
    "dispatch:_batched_device_put_impl": "*xs",
    "dispatch:check_special": "name bufs",
    "distributed:global_state": "",
    "interpreters.ad:fancy_transposes": "",
    "interpreters.ad:primitive_linearizations": "",
    "interpreters.partial_eval:DynamicJaxprTrace": "",
    "interpreters.partial_eval:custom_staging_rules": "",
    "interpreters.partial_eval:has_effects": "eqn",
    "interpreters.pxla:JitGlobalCppCacheKeys": "",
    "interpreters.pxla:cc_shard_arg": "",
    "lib:_jax.PjitFunctionCache": "",
    "lib:_jax.pjit": "",
    "pjit:_cpp_pjit_cache_explicit_attributes": "",
    "pjit:_cpp_pjit_cache_fun_only": "",
    "pjit:_get_fastpath_data": "",
    "pjit:_infer_input_type": "fun dbg_fn explicit_args",
    "pjit:_pjit_call_impl_python": "*args jaxpr name donated_invars out_shardings out_layouts",
    "pjit:_run_python_pjit": "p args_flat",
    "source_info_util:Traceback.get_traceback": "",
    "source_info_util:_source_info_context": "",
    "stages:DeviceAssignmentMismatchError": "",
    "tree_util:dispatch_registry": "",
}


def _look_up(name: str) -> Any:
    module, path = name.split(":")
    with suppress(ImportError, AttributeError):
        found = operator.attrgetter(path)(importlib.import_module(f"jax._src.{module}"))
        return _taking(found, NAMES[name]) if NAMES[name] else found
    return None


def _taking(function: Any, parameters: str) -> Any:
    """They must be its first. Those after a star may come in any order."""
    try:
        own = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise AttributeError(f"{function} does not tell its parameters") from None
    names = [f"*{each.name}" if each.kind == each.VAR_POSITIONAL else each.name for each in own]
    wanted = parameters.split()
    in_order = next((at + 1 for at, name in enumerate(wanted) if name.startswith("*")), len(wanted))
    if names[:in_order] != wanted[:in_order] or not set(wanted) <= set(names):
        raise AttributeError(f"{function.__module__}.{function.__name__} takes other parameters than it used to")
    return function


_FOUND = {name: _look_up(name) for name in NAMES}


def _find(name: str) -> Any:
    if (found := _FOUND[name]) is None:
        wanted = name.replace(":", ".") + (f"({', '.join(NAMES[name].split())})" if NAMES[name] else "")
        raise AttributeError(f"jax {jax.__version__} has no jax._src.{wanted}")
    return found


def _patch_point(name: str) -> PatchPoint:
    _find(name)
    module, attribute = name.split(":")
    return importlib.import_module(f"jax._src.{module}"), attribute


FOLDER = os.path.join(os.path.dirname(jax.__file__), "")
ArrayImpl: Any = _find("array:ArrayImpl")
has_effects: Callable[[Any], bool] = _find("interpreters.partial_eval:has_effects")
traceback_here: Callable[[], Any] = _find("source_info_util:Traceback.get_traceback")
_source = _find("source_info_util:_source_info_context")
_Transform = type(source_info_util.new_name_stack().transform("").stack[0])

# Every call of a jitted function and every eager primitive comes here, unless the C++ dispatcher has cached it.
CALL = _patch_point("pjit:_pjit_call_impl_python")
_call = _find("pjit:_pjit_call_impl_python")
_beside_results: list[None] = []  # one for each further thing that `_call` was seen to return

# Files and folders that tell what a frame of JAX's is doing.
_SOURCE = os.path.join(FOLDER, "_src", "")
LIBRARY = tuple(_SOURCE + name for name in ("numpy", "nn", "scipy", "random", "prng", "image", "ops", "third_party"))
DENSITIES = os.path.join(_SOURCE, "scipy", "stats")
BOUNDARY = _SOURCE + "traceback_util.py"
_CALLBACKS = (_SOURCE + "callback.py", _SOURCE + "debugging.py")
READERS = (
    *(
        _SOURCE + f"{name}.py"
        for name in ("array", "api", "core", "profiler", "traceback_util", "tree_util", "tree", "checkify")
    ),
    os.path.join(_SOURCE, "numpy", "array_methods.py"),
)
RECOMPUTED = "rematted_computation"
_KERAS_TRAINER = os.path.join("keras", "src", "backend", "jax", "trainer.py")
_KERAS_STATE = {  # the parts of a step's state, by their number
    2: ("trainable", "non_trainable"),
    3: ("trainable", "non_trainable", "metrics"),
    4: ("trainable", "non_trainable", "optimizer", "metrics"),
}


def device_put() -> PatchPoint:
    return _patch_point("dispatch:_batched_device_put_impl")


def vjp() -> PatchPoint:
    """Where `grad` and `vjp` both come."""
    if "vjp" not in _names_used(inspect.unwrap(jax.value_and_grad).__code__):
        return _patch_point("api:_vjp")
    _taking(jax.vjp, "fun *primals")
    return jax, "vjp"


def _names_used(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_used(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def lowering() -> PatchPoint:
    _taking(jax.interpreters.mlir.jaxpr_subcomp, "ctx jaxpr")
    return jax.interpreters.mlir, "jaxpr_subcomp"


def expansion() -> PatchPoint:
    """Where the compound ops of a jaxpr that `is_high` become primitives."""
    return partial_eval, "lower_jaxpr"


def host_value() -> PatchPoint:
    """The property behind `float`, `tolist`, printing and `__array__`."""
    _find("array:ArrayImpl._value")
    return ArrayImpl, "_value"


def linearization_rules() -> Any:
    return _find("interpreters.ad:primitive_linearizations")


def transpose_rules(primitive: Any) -> Any:
    """The table that has its rule."""
    is_plain = primitive in ad.primitive_transposes
    return ad.primitive_transposes if is_plain else _find("interpreters.ad:fancy_transposes")


def staging_rules() -> Any:
    return _find("interpreters.partial_eval:custom_staging_rules")


def special_value_check() -> Any:
    """What raises for `jax_debug_nans`. It takes a name and the results."""
    return _find("dispatch:check_special")


def needs_special_value_check() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def call_plainly(arguments: Sequence[Any], params: Params) -> Any:
    """What JAX would have got from `CALL`: the results, and then what its dispatcher needs to cache the call."""
    returned = _call(*arguments, **params)
    _beside_results[:] = [None] * (len(returned) - 1)
    return returned


def as_uncached(results: Sequence[Any]) -> tuple[Any, ...]:
    """What `CALL` returns. With no executable in it, the dispatcher has nothing to cache."""
    return list(results), *_beside_results


def executable(params: Params, original: Callable[[], Any] | None = None) -> Executable:
    """Runs a jaxpr through a C++ dispatcher of its own, so that JAX's shared ones stay empty and keep calling us.

    `original` is a weak reference to a jaxpr to run in its place, for which JAX may have compiled code already.
    Where no such dispatcher can be made or filled, only speed is lost.
    """

    def on_miss(*args: Any) -> Any:
        jaxpr = (original and original()) or params["jaxpr"]
        results, *rest = call_plainly(args, params | {"jaxpr": jaxpr})
        return results, _for_the_cache(jaxpr, args, results, rest), False

    try:
        keys, registry = _find("interpreters.pxla:JitGlobalCppCacheKeys")(), _find("tree_util:dispatch_registry")
        function, shard = jax.extend.core.jaxpr_as_fun(params["jaxpr"]), _find("interpreters.pxla:cc_shard_arg")
        made: Executable = _find("lib:_jax.pjit")(params["name"], function, on_miss, [], [], keys, registry, shard)
    except (AttributeError, TypeError) as error:
        pass_on_signal(error)
        return lambda *args: on_miss(*args)[0]
    return made


def _for_the_cache(jaxpr: Any, arguments: Sequence[Any], results: Sequence[Any], rest: Sequence[Any]) -> Any:
    known = {"out_tree": jax.tree.structure(results), "args_flat": arguments, "out_flat": results}
    known |= {"effects": jaxpr.effects, "consts_for_constvars": jaxpr.consts, "abstracted_axes": None}
    try:
        known.update(zip(("executable", "pgle_profiler", "const_args"), rest, strict=True))
        describe = _find("pjit:_get_fastpath_data")
        return describe(**{name: known[name] for name in inspect.signature(describe).parameters})
    except (AttributeError, KeyError, ValueError) as error:
        pass_on_signal(error)
        return None


def with_own_jaxpr(params: Params) -> Params:
    """`params` that do not keep alive the jaxpr by which JAX holds the function."""
    return params | {"jaxpr": copy.copy(params["jaxpr"])}


def shorten_python_path(undo: ExitStack, call: Callable[[Sequence[Any], Params], Sequence[Any]]) -> None:
    """Every call now takes JAX's Python path, which checks each argument several times. Plain arrays need no check."""
    pjit, single = CALL[0], jax.sharding.SingleDeviceSharding
    types_of, run = (getattr(*_patch_point(name)) for name in ("pjit:_infer_input_type", "pjit:_run_python_pjit"))
    is_top_level, mismatch = _find("core:trace_state_clean"), _find("stages:DeviceAssignmentMismatchError")
    is_understood = False  # JAX's own path was seen to return what this one does

    def types_of_arguments(function: Any, describe: Any, arguments: Sequence[Any], *rest: Any, **more: Any) -> Any:
        if not (rest or more):
            known = [own.aval if type(own) is ArrayImpl and type(own.sharding) is single else None for own in arguments]
            if not (others := [at for at, aval in enumerate(known) if aval is None]):
                return tuple(known)
            try:
                for at, aval in zip(
                    others, types_of(function, describe, [arguments[at] for at in others]), strict=True
                ):
                    known[at] = aval
                return tuple(known)
            except Exception as error:  # JAX needs all the arguments to name the one that it refuses
                pass_on_signal(error)
        return types_of(function, describe, arguments, *rest, **more)

    def run_traced(traced: Any, arguments: Sequence[Any], *rest: Any, **more: Any) -> Any:
        nonlocal is_understood
        if is_understood and all(map(_needs_no_check, set(map(type, arguments)))) and is_top_level():
            jaxpr, tree = traced.params["jaxpr"], traced.out_tree
            if not (jaxpr.is_high or needs_special_value_check() or jax.config.jax_debug_key_reuse):
                with suppress(mismatch):  # nothing has run yet, and JAX's own path words this for the user
                    results = call(arguments, traced.params)
                    return tree.unflatten(results), results, tree, arguments, jaxpr, None, None, []
        returned = run(traced, arguments, *rest, **more)
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            _, _, tree, _, jaxpr, _, _, _ = returned
            is_understood |= tree is traced.out_tree and jaxpr is traced.params["jaxpr"] and not jaxpr.is_high
        return returned

    # Not through `patch`, whose wrapper would cost much of what this saves.
    disguise(types_of_arguments, types_of)
    disguise(run_traced, run)
    pjit._infer_input_type, pjit._run_python_pjit = types_of_arguments, run_traced
    undo.callback(setattr, pjit, "_infer_input_type", types_of)
    undo.callback(setattr, pjit, "_run_python_pjit", run)


@functools.cache
def _needs_no_check(kind: type) -> bool:
    """Whether JAX takes any argument of this class for which it has found a type."""
    return kind in (ArrayImpl, np.ndarray, float, int, bool) or kind.__name__ == "PRNGKeyArray"


def forget_cached_calls() -> None:
    """Functions that ran before the recording come back to `CALL`. Nothing is compiled again, if that can be helped."""
    try:
        _find("pjit:_cpp_pjit_cache_fun_only").clear()
        _find("pjit:_cpp_pjit_cache_explicit_attributes").clear()
        _find("lib:_jax.PjitFunctionCache").clear_all()
    except AttributeError:
        jax.clear_caches()


@functools.cache
def default_params() -> Params:
    """Those of a `jit` with one result that was given no options."""
    return dict(jax.make_jaxpr(jax.jit(lambda: jax.lax.iota(np.int32, 1)))().eqns[0].params)


def is_inlined_when_traced(params: Params) -> bool:
    return (inline := params.get("inline")) is True or getattr(inline, "name", None) == "JAX_EARLY"


def with_more_results(params: Params, jaxpr: Any) -> Params:
    """`params` for a jaxpr that has the same arguments and further results. It donates nothing."""
    extra = len(jaxpr.out_avals) - len(params["out_shardings"])
    more = {name: (*params[name], *default_params()[name] * extra) for name in ("out_shardings", "out_layouts")}
    return params | more | {"jaxpr": jaxpr, "donated_invars": (False,) * len(jaxpr.in_avals)}


def bind(primitive: Any, params: Params, operands: Sequence[Any]) -> list[Any]:
    """`params` are those of an equation."""
    given = primitive.get_bind_params(params)
    functions, params = given if isinstance(given, tuple) else ((), given)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def opened(jaxpr: Any) -> Any:
    """Its variables and equations. Older releases wrap those in another object, which has the constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def jaxprs_in(params: Params) -> Iterator[Any]:
    values = (each for value in params.values() for each in (value if isinstance(value, tuple) else [value]))
    return (jaxpr for jaxpr in map(opened, values) if isinstance(jaxpr, jax.extend.core.Jaxpr))


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def manual_axes(shard_map: Any) -> Any:
    return shard_map.params.get("newly_manual_axes", shard_map.params.get("manual_axes"))


def as_numpy(value: Any) -> Any:
    """In the dtype that JAX gives it, which may be narrower than NumPy's or Python's."""
    return np.asarray(value).astype(jax.typeof(value).dtype, copy=False)


def unwrapped(value: Any) -> Any:
    """Older releases wrap a NumPy array that they have given a dtype in a class that is not NumPy's."""
    return np.asarray(value) if type(value).__name__ == "TypedNdArray" and not isinstance(value, np.ndarray) else value


def storage(value: Any) -> Any:
    """The array that holds a value: for random keys, the one with their bits."""
    return getattr(value, "_base_array", value)


def overwrite(array: Any, contents: Any) -> None:
    """In place, as JAX itself does for a mutable array. The two must be alike in all but their elements."""
    _find("array:ArrayImpl._replace_with")(array, contents)


def with_weak_type_of(model: Any, value: Any) -> Any:
    """A weak type decides how a value is promoted later."""
    if getattr(jax.typeof(value), "weak_type", None) == getattr(model, "weak_type", None):
        return value
    return jax.lax.convert_element_type_p.bind(value, new_dtype=model.dtype, weak_type=model.weak_type, sharding=None)


def reattach_keras_variables(frame: FrameType | None) -> None:
    """Keras empties a model's variables while it runs batches. Their latest values are only in its frames."""
    state = None
    while frame is not None:
        if frame.f_code.co_filename.endswith(_KERAS_TRAINER):
            state, model = state or frame.f_locals.get("state"), frame.f_locals.get("self")
            if frame.f_code.co_name in ("fit", "evaluate", "predict") and model is not None:
                if state and not getattr(model, "_jax_state_synced", True):
                    names = (f"{name}_variables" for name in _KERAS_STATE[len(state)])
                    model._jax_state = dict(zip(names, state, strict=True))
                    model.state_sync()
                state = None
        frame = frame.f_back


def source_context() -> tuple[Any, Any]:
    """The name stack in force, after the traceback that ops are credited to if a transformation has set one."""
    context = _source.context
    return context.traceback, context.name_stack


@contextmanager
def own_traceback() -> Iterator[None]:
    """Within it, ops are credited to the code that runs them."""
    before = _source.context
    _source.context = source_info_util.SourceInfo(None, before.name_stack)
    try:
        yield
    finally:
        _source.context = before


def raw_frames(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """From the innermost out."""
    return zip(*traceback.raw_frames(), strict=True) if traceback is not None else iter(())


def names_in(name_stack: Any) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is that of a transformation rather than a scope."""
    return ((entry.name, isinstance(entry, _Transform)) for entry in name_stack.stack)


def staging_test() -> Callable[[], bool]:
    """It tells whether ops only build a jaxpr just now. Under `vmap` or `grad` alone they still run."""
    traces, staging = _find("core:trace_ctx"), _find("interpreters.partial_eval:DynamicJaxprTrace")
    with jax.core.eval_context():
        running = traces.trace

    def is_staging() -> bool:
        trace = traces.trace
        while trace is not None and trace is not running and not isinstance(trace, staging):
            trace = getattr(trace, "parent_trace", None)
        return trace is not running

    return is_staging


def is_in_scope(equation: Any, scope: str) -> bool:
    return (scope, False) in names_in(equation.source_info.name_stack)


def without_scope(jaxpr: Any, scope: str) -> Any:
    """Less the equations under that scope whose results nothing reads."""
    marked = {id(own): own for own in jaxpr.eqns if is_in_scope(own, scope)}
    if not marked:
        return jaxpr
    read = {id(atom) for atoms in (jaxpr.outvars, *(own.invars for own in jaxpr.eqns)) for atom in atoms}
    unread = {key for key, own in marked.items() if read.isdisjoint(map(id, own.outvars))}
    return jaxpr.replace(eqns=[own for own in jaxpr.eqns if id(own) not in unread])


def only_first_results(jaxpr: Any, count: int) -> Any:
    return partial_eval.dce_jaxpr(jaxpr, [at < count for at in range(len(jaxpr.outvars))])[0]


def is_being_differentiated(value: Any) -> bool:
    return hasattr(type(value), "tangent")


def source_file(function: Any) -> str:
    """Where a jaxpr's function, or a wrapped rule, was defined."""
    return opened(function).debug_info.func_filename or ""


def is_one_primitive(jaxpr: Any) -> bool:
    """Whether it is what JAX jits to run a primitive eagerly."""
    return source_file(jaxpr) == _SOURCE + "dispatch.py"


def used_arguments(jaxpr: Any) -> list[bool]:
    return list(partial_eval.dce_jaxpr(opened(jaxpr), [True] * len(opened(jaxpr).outvars))[1])


def argument_names(jaxpr: Any) -> list[str]:
    names = opened(jaxpr).debug_info.arg_names or [""] * len(opened(jaxpr).invars)
    return [name or f"args[{at}]" for at, name in enumerate(names)]


def traced_params(traced: Any) -> Params | None:
    """Those of a function that was traced ahead of time, unless it has arguments that its caller does not pass."""
    jaxpr = traced.jaxpr
    if traced._num_consts or any(getattr(aval, "is_high", False) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)):
        return None
    return dict(traced._params) | ({"jaxpr": partial_eval.lower_jaxpr2(jaxpr)} if jaxpr.is_high else {})


def lowering_of(lowered: Any) -> Any:
    return lowered._lowering


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Any:
    """The closed jaxpr of a function of flat arguments."""
    with own_traceback():
        return jax.make_jaxpr(function)(*avals)


def is_in_callback(traceback: Any) -> bool:
    names = ("_wrapped_callback", "_callback", "pure_callback_impl", "io_callback_impl", "debug_callback_impl")
    return any(code.co_name in names and code.co_filename.startswith(_CALLBACKS) for code, _ in raw_frames(traceback))


def platform() -> str:
    return str(jax.default_backend())


def distributed_place() -> tuple[int, int]:
    """This process's number, and how many there are. `jax.process_index` would start the back ends."""
    state = _find("distributed:global_state")
    return state.process_id, state.num_processes
