"""Every use of a JAX name that is not public. Importing this module fails, naming it, if one has gone."""

import importlib
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

import jax

from opscope.capture.patches import disguise

Params = dict[str, Any]  # of the `jit` primitive
Executable = Callable[..., Sequence[Any]]


def _need(module: str, path: str) -> Any:
    try:
        return operator.attrgetter(path)(importlib.import_module(f"jax._src.{module}"))
    except (ImportError, AttributeError):
        raise RuntimeError(f"jax {jax.__version__} has no jax._src.{module}.{path}, which opscope needs") from None


def _patch_point(module: str, name: str) -> tuple[Any, str]:
    _need(module, name)
    return importlib.import_module(f"jax._src.{module}"), name


FOLDER = os.path.join(os.path.dirname(jax.__file__), "")
ArrayImpl: Any = _need("array", "ArrayImpl")
KeyArray: Any = _need("random.prng", "PRNGKeyArray")
Literal: Any = _need("core", "Literal")
ShapedArray: Any = _need("core", "ShapedArray")
UNSPECIFIED = _need("sharding_impls", "UNSPECIFIED")

jaxprs_in: Callable[[dict[str, Any]], Iterator[Any]] = _need("core", "jaxprs_in_params")
has_effects: Callable[[Any], bool] = _need("interpreters.partial_eval", "has_effects")
canonical: Callable[[Any], Any] = _need("dtypes", "canonicalize_value")
convert: Callable[..., Any] = _need("lax.lax", "_convert_element_type")
check_special: Callable[[str, Sequence[Any]], None] = _need("dispatch", "check_special")
needs_check_special: Callable[[], bool] = _need("dispatch", "needs_check_special")
is_top_level: Callable[[], bool] = _need("core", "trace_state_clean")
eval_context: Callable[[], Any] = _need("core", "eval_context")
# JAX's errors name the innermost line outside the folders given to this.
exclude_from_messages: Callable[[str], None] = _need("source_info_util", "register_exclusion")
traceback_here: Callable[[], Any] = _need("source_info_util", "Traceback.get_traceback")

# Every call of a jitted function and every eager primitive comes here, unless the C++ dispatcher has cached it.
CALL = _patch_point("pjit", "_pjit_call_impl_python")
DEVICE_PUT = _patch_point("dispatch", "_batched_device_put_impl")
LOWER = _patch_point("interpreters.mlir", "jaxpr_subcomp")
LINEARIZE = _patch_point("interpreters.ad", "linearize")
LINEARIZE_RULES: dict[Any, Callable[..., Any]] = _need("interpreters.ad", "primitive_linearizations")
TRANSPOSE_RULES: dict[Any, Callable[..., Any]] = _need("interpreters.ad", "primitive_transposes")
STAGING_RULES: dict[Any, Callable[..., Any]] = _need("interpreters.partial_eval", "custom_staging_rules")
JIT = _need("pjit", "jit_p")
CUSTOM_BACKWARD = _need("interpreters.ad", "custom_lin_p")
HOST_VALUE = "_value"  # the property behind `float`, `tolist`, printing and `__array__`
_need("array", f"ArrayImpl.{HOST_VALUE}")
_need("array", "ArrayImpl._replace_with")

_call = _need("pjit", "_pjit_call_impl_python")
_fastpath_data = _need("pjit", "_get_fastpath_data")
_dispatcher = _need("lib", "_jax.pjit")
_clear_dispatchers = _need("lib", "_jax.PjitFunctionCache.clear_all")
_SHARED_CACHES = [_need("pjit", f"_cpp_pjit_cache_{name}") for name in ("fun_only", "explicit_attributes")]
_CacheKeys = _need("interpreters.pxla", "JitGlobalCppCacheKeys")
_shard_argument = _need("interpreters.pxla", "cc_shard_arg")
_registry = _need("tree_util", "dispatch_registry")
_tracing_registry = _need("tree_util", "tracing_registry")
_as_function = _need("core", "jaxpr_as_fun")
_trace = _need("interpreters.partial_eval", "trace_to_jaxpr_dynamic")
_wrap = _need("linear_util", "wrap_init")
_debug_info = _need("api_util", "debug_info")
_ClosedJaxpr = _need("core", "ClosedJaxpr")
_pjit, _ = _patch_point("pjit", "_infer_input_type")
_need("pjit", "_run_python_pjit")
_DeviceMismatch = _need("stages", "DeviceAssignmentMismatchError")
_SingleDeviceSharding = _need("sharding_impls", "SingleDeviceSharding")
_AbstractRef = _need("state.types", "AbstractRef")
_remove_dead = _need("interpreters.partial_eval", "dce_jaxpr")
_traces = _need("core", "trace_ctx")
_EvalTrace = _need("core", "EvalTrace")
_StagingTrace = _need("interpreters.partial_eval", "DynamicJaxprTrace")
_source = _need("source_info_util", "_source_info_context")
_SourceInfo = _need("source_info_util", "SourceInfo")
_Transform = _need("source_info_util", "Transform")
_DIFFERENTIATING = tuple(_need("interpreters.ad", name) for name in ("LinearizeTracer", "JVPTracer"))

# The primitives whose linearization returns residuals after the results, and the jaxpr that counts the results.
LINEARIZED_CALLS: dict[Any, Callable[[Params], Any]] = {
    JIT: operator.itemgetter("jaxpr"),
    _need("lax.control_flow.loops", "scan_p"): operator.itemgetter("jaxpr"),
    _need("lax.control_flow.conditionals", "cond_p"): lambda params: params["branches"][0],
}

# Files and folders that tell what a frame of JAX's is doing.
_SOURCE = os.path.join(FOLDER, "_src", "")
LIBRARY = tuple(_SOURCE + name for name in ("numpy", "nn", "scipy", "random", "image", "ops", "third_party"))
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


def executable(params: Params, original: Callable[[], Any] | None = None) -> Executable:
    """Runs a jaxpr through a C++ dispatcher of its own, so that JAX's shared ones stay empty and keep calling us.

    `original` is a weak reference to a jaxpr to run in its place, for which JAX may have compiled code already.
    """

    def on_miss(*args: Any) -> Any:
        jaxpr = (original and original()) or params["jaxpr"]
        results, compiled, profiler, constants = _call(*args, **params | {"jaxpr": jaxpr})
        tree, effects = jax.tree.structure(results), jaxpr.effects
        return results, _fastpath_data(compiled, tree, args, results, effects, jaxpr.consts, profiler, constants), False

    dispatcher: Executable = _dispatcher(
        params["name"], _as_function(params["jaxpr"]), on_miss, [], [], _CacheKeys(), _registry, _shard_argument
    )
    return dispatcher


def with_own_jaxpr(params: Params) -> Params:
    """`params` that do not keep alive the jaxpr by which JAX holds the function."""
    return params | {"jaxpr": _ClosedJaxpr(params["jaxpr"].jaxpr, params["jaxpr"].consts)}


def as_uncached(results: Sequence[Any]) -> tuple[Any, ...]:
    """What `CALL` returns. With no executable in it, the dispatcher has nothing to cache."""
    return list(results), None, None, []


def shorten_python_path(undo: ExitStack, call: Callable[[Sequence[Any], Params], Sequence[Any]]) -> None:
    """Every call now takes JAX's Python path, which checks each argument several times. Plain arrays need no check."""
    types_of, run = _pjit._infer_input_type, _pjit._run_python_pjit

    def types_of_arguments(function: Any, describe: Any, arguments: Sequence[Any]) -> Any:
        known = [
            value.aval
            for value in arguments
            if type(value) is ArrayImpl and type(value._sharding) is _SingleDeviceSharding
        ]
        return tuple(known) if len(known) == len(arguments) else types_of(function, describe, arguments)

    def run_traced(traced: Any, arguments: Sequence[Any], *rest: Any) -> Any:
        jaxpr = traced.params["jaxpr"]
        is_plain = set(map(type, arguments)) == {ArrayImpl} and is_top_level() and not jaxpr.is_high
        if is_plain and not needs_check_special() and not jax.config.jax_debug_key_reuse:
            with suppress(_DeviceMismatch):  # nothing has run yet, and JAX's own path words this for the user
                results = call(arguments, traced.params)
                return traced.out_tree.unflatten(results), results, traced.out_tree, arguments, jaxpr, None, None, []
        return run(traced, arguments, *rest)

    # Not through `patch`, whose wrapper would cost much of what this saves.
    disguise(types_of_arguments, types_of)
    disguise(run_traced, run)
    _pjit._infer_input_type, _pjit._run_python_pjit = types_of_arguments, run_traced
    undo.callback(setattr, _pjit, "_infer_input_type", types_of)
    undo.callback(setattr, _pjit, "_run_python_pjit", run)


def forget_cached_calls() -> None:
    """Functions that ran before the recording come back to `CALL`. Nothing is traced or compiled again."""
    for cache in _SHARED_CACHES:
        cache.clear()
    _clear_dispatchers()


def with_more_results(params: Params, jaxpr: Any) -> Params:
    """`params` for a jaxpr that has the same arguments and further results. It donates nothing."""
    extra = len(jaxpr.out_avals) - len(params["out_shardings"])
    return params | {
        "jaxpr": jaxpr,
        "out_shardings": (*params["out_shardings"], *[UNSPECIFIED] * extra),
        "out_layouts": (*params["out_layouts"], *[None] * extra),
        "donated_invars": (False,) * len(jaxpr.in_avals),
    }


def bind(equation: Any, *operands: Any) -> list[Any]:
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return list(results) if equation.primitive.multiple_results else [results]


def storage(value: Any) -> Any:
    """The array that holds a value: for random keys, the one with their bits."""
    return value._base_array if type(value) is KeyArray else value


def overwrite(array: Any, contents: Any) -> None:
    """In place, as JAX itself does for a mutable array. It takes a copy, so that neither can delete the other."""
    with eval_context():
        array._replace_with(jax.device_put(contents, array.sharding, may_alias=False))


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
    _source.context = _SourceInfo(None, before.name_stack)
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


def is_staging() -> bool:
    """Whether ops only build a jaxpr just now. Under `vmap` or `grad` alone they still run."""
    trace = _traces.trace
    while trace is not None and not isinstance(trace, _StagingTrace | _EvalTrace):
        trace = getattr(trace, "parent_trace", None)
    return not isinstance(trace, _EvalTrace)


def without_scope(jaxpr: Any, scope: str) -> Any:
    """Less the equations under that scope whose results nothing reads."""
    marked = {id(own): own for own in jaxpr.eqns if (scope, False) in names_in(own.source_info.name_stack)}
    if not marked:
        return jaxpr
    read = {id(atom) for atoms in (jaxpr.outvars, *(own.invars for own in jaxpr.eqns)) for atom in atoms}
    unread = {key for key, own in marked.items() if read.isdisjoint(map(id, own.outvars))}
    return jaxpr.replace(eqns=[own for own in jaxpr.eqns if id(own) not in unread])


def only_first_results(jaxpr: Any, count: int) -> Any:
    return _remove_dead(jaxpr, [at < count for at in range(len(jaxpr.outvars))])[0]


def is_being_differentiated(value: Any) -> bool:
    return isinstance(value, _DIFFERENTIATING)


def source_file(function: Any) -> str:
    """Where a jaxpr's function, or a wrapped rule, was defined."""
    return function.debug_info.func_filename or ""


def is_one_primitive(jaxpr: Any) -> bool:
    """Whether it is what JAX jits to run a primitive eagerly."""
    return source_file(jaxpr) == _SOURCE + "dispatch.py"


def is_mutable(aval: Any) -> bool:
    return isinstance(aval, _AbstractRef)


def used_arguments(jaxpr: Any) -> list[bool]:
    return list(_remove_dead(jaxpr, True)[1])


def argument_names(jaxpr: Any) -> list[str]:
    names = jaxpr.debug_info.arg_names or [""] * len(jaxpr.invars)
    return [name or f"args[{at}]" for at, name in enumerate(names)]


def traced_params(traced: Any) -> Params | None:
    """Those of a function that was traced ahead of time, unless it has arguments that its caller does not pass."""
    return None if traced._consts or traced.jaxpr.is_high else dict(traced._params)


def lowering_of(lowered: Any) -> Any:
    return lowered._lowering


def as_compiled(params: Params, compiled: Any, compiler_options: dict[str, Any]) -> Params:
    """`params` with what was settled in compiling: the options, and how values are spread over several devices."""
    params = params | {"compiler_options_kvs": (*params["compiler_options_kvs"], *compiler_options.items())}
    given, results = compiled._input_shardings_flat(), compiled._executable._out_shardings
    if all(isinstance(sharding, jax.NamedSharding) for sharding in results) and results:
        named = [sharding if isinstance(sharding, jax.NamedSharding) else UNSPECIFIED for sharding in given]
        params |= {"in_shardings": tuple(named), "out_shardings": tuple(results)}
    return params


def flat_arguments(compiled: Any, params: Params, args: Any, kwargs: Any) -> list[Any] | None:
    """None unless they are what the function was compiled for."""
    leaves, tree = _tracing_registry.flatten((args, kwargs))
    if tree != compiled._params.in_tree:
        return None
    try:
        pairs = zip(map(jax.typeof, leaves), params["jaxpr"].in_avals, strict=True)
        return leaves if all((own.shape, own.dtype) == (aval.shape, aval.dtype) for own, aval in pairs) else None
    except TypeError:
        return None


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Any:
    """The closed jaxpr of a function of flat arguments."""
    described = _debug_info("jit", function, tuple(avals), {})
    with own_traceback():
        jaxpr, _, constants = _trace(_wrap(function, debug_info=described), avals)
    return _ClosedJaxpr(jaxpr, constants)


def is_in_callback(traceback: Any) -> bool:
    names = ("_wrapped_callback", "_callback", "pure_callback_impl", "io_callback_impl", "debug_callback_impl")
    return any(code.co_name in names and code.co_filename.startswith(_CALLBACKS) for code, _ in raw_frames(traceback))


def platform() -> str:
    return str(jax.default_backend())
