"""Every use of a PyTorch name that is not public. Where releases differ, it tries the name and never the version.

Importing this module fails if a `required` name has gone, before anything is patched. A name that is `if_present` only
saves time. Any other serves one feature, which alone then fails, with an `AttributeError` as its hooks are installed.
"""

import ctypes
import dis
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from opscope.capture.patches import Function, patch
from opscope.capture.stacks import Frame, Stack
from opscope.capture.torch import native


def required(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        raise AttributeError(f"this release has no torch.{path}") from None


def if_present(path: str, otherwise: Any = None) -> Any:
    try:
        return required(path)
    except AttributeError:
        return otherwise


def patch_point(owner: str, name: str) -> tuple[Any, str]:
    required(f"{owner}.{name}")
    return required(owner), name


class _Names:
    """Those of one feature, which calls `require` before it uses any."""

    def __init__(self) -> None:
        self.missing = ""

    def __call__(self, path: str) -> Any:
        try:
            return required(path)
        except AttributeError as error:
            self.missing = self.missing or str(error)
            return None

    def require(self) -> None:
        if self.missing:
            raise AttributeError(self.missing)


for_guard_mode, for_compiled_graphs, for_kernels = _Names(), _Names(), _Names()

current_node: Callable[[], Any] = required("_C._current_autograd_node")
next_node_number: Callable[[], int] = required("autograd._get_sequence_nr")
backward_pass_id: Callable[[], int] = required("_C._current_graph_task_id")
mode_count: Callable[[], int] = required("_C._len_torch_dispatch_stack")
push_mode: Callable[[Any], None] = required("_C._push_on_torch_dispatch_stack")
pop_mode: Callable[[None], Any] = required("_C._pop_torch_dispatch_stack")
is_zero_tensor: Callable[[Tensor], bool] = required("Tensor._is_zerotensor")
has_storage: Callable[[Tensor], bool] = required("_C._has_storage")
no_torch_function: Callable[[], Any] = required("_C.DisableTorchFunction")
coo_values: Callable[[Tensor], Tensor] = required("Tensor._values")
identity: Callable[[Tensor | UntypedStorage], int] = operator.attrgetter("_cdata")
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
flatten: Callable[[list[Tensor]], Tensor] = if_present(
    "_C._nn.flatten_dense_tensors", lambda tensors: torch.cat([tensor.reshape(-1) for tensor in tensors])
)
norms: Callable[..., list[Tensor]] = if_present(
    "_foreach_norm", lambda tensors, order, dtype: [own.norm(order, dtype=dtype) for own in tensors]
)
TOTAL_NORM = if_present("nn.utils.clip_grad"), "_get_total_norm"
fetch: Callable[[Tensor], list[float]] = Tensor.tolist  # as it is before any patch of a read-out

below_autograd: Callable[[], Any] = for_kernels("_C._AutoDispatchBelowAutograd")
_scoped_library = for_kernels("library._scoped_library")
ARE_ALIKE = for_kernels("ops.aten._has_compatible_shallow_copy_type.default")

transform_in_progress: Callable[[], Any] = for_guard_mode("_C._functorch.peek_interpreter_stack")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [if_present(f"nn.modules.module._global{name}", otherwise=True) for name in _HOOKS]
_GLOBAL_STEP_HOOKS = getattr(sys.modules[Optimizer.__module__], "_global_optimizer_pre_hooks", None)
_storage_users = if_present("_C._storage_Use_Count")
_custom_backward = for_guard_mode("autograd.function.BackwardCFunction")

_frames = for_compiled_graphs("_C._dynamo.eval_frame")
_set_compiler_callback = for_compiled_graphs("_C._dynamo.eval_frame.set_eval_frame")
keeps_graph: Callable[[], bool] = if_present("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_hidden_from_compiler: set[CodeType] = set()

_mode_at = required("_C._get_dispatch_stack_at")
_is_wrapped, _is_batched, _unwrap = (
    required(f"_C._functorch.{name}")
    for name in ("is_functorch_wrapped_tensor", "is_legacy_batchedtensor", "get_unwrapped")
)
_GUARDS = [required(f"_C.{name}") for name in ("_DisableTorchDispatch", "DisableTorchFunction", "_DisableFuncTorch")]
_set_grad_enabled = required("_C._set_grad_enabled")
_is_excluded = required("_C._dispatch_tls_is_dispatch_key_excluded")
_set_excluded = required("_C._SetExcludeDispatchKeyGuard")
_preserve_keys = required("_C._PreserveDispatchKeyGuard")
no_autocast = required("_C._DisableAutocast")
_key_named = required("_C._parse_dispatch_key")
_JIT_TRACER = _key_named("Tracer")
TAP_KEY = _key_named("Fake")  # as in native/calls.h
_is_included = required("_C._dispatch_tls_is_dispatch_key_included")
_TELLS_OF_PACKING = if_present("autograd.SavedTensor.unpack_hook") is not None
_OVERLOAD = type(torch.ops.aten.add.Tensor)

# These are looked up where they are used, which would be too late to fail.
required("Tensor._cdata")
required("UntypedStorage._cdata")
required("Tensor._base")
required("ops.aten.add.Tensor._schema")
required("_C._functions.AccumulateGrad._sequence_nr")
required("autograd.forward_ad._current_level")
required("utils._python_dispatch.TorchDispatchMode.is_infra_mode")
for_kernels("ops.aten.add.Tensor._op_dk")
for_guard_mode("Tensor._version")
for_guard_mode("nn.Module._apply")
for_guard_mode("autograd.function.BackwardCFunction.apply")

FAKE_TENSOR = if_present("_subclasses.FakeTensor")  # which has no values, and only builds a graph
MODULE_CALL = patch_point("nn.Module", "_call_impl")
RUN_BACKWARD = patch_point("autograd", "_engine_run_backward")
MODULE_CONVERSION = Module, "_apply"
CUSTOM_BACKWARD = _custom_backward, "apply"
ENGINE_CODE: CodeType = getattr(*RUN_BACKWARD).__code__
COMPILER_MODULE = "torch._dynamo"
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
COMPILED_CHILD = "_orig_mod"

# Frames that tell where an op runs, as (end of the path, function).
MODULE_FRAME = ("torch/nn/modules/module.py", "_call_impl")
OPTIMIZER_FRAME = ("torch/optim/optimizer.py", Optimizer.profile_hook_step(print).__code__.co_name)
ENGINE_FRAME = ("torch/autograd/graph.py", "_engine_run_backward")
CHECKPOINT_FRAME = ("torch/utils/checkpoint.py", None)
_CUSTOM_FUNCTION_FRAME = ("torch/autograd/function.py", "apply")
_GRAPH_BUILDERS = tuple(
    os.path.join(os.path.dirname(torch.__file__), path)
    for path in ("_dynamo/convert_frame.py", "_subclasses/", "fx/experimental/proxy_tensor.py")
)


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper imports the compiler and slows every op; `hide_from_compiler` is free


def receive_higher_order_ops(undo: ExitStack) -> None:
    """Where a mode cannot say that it takes them all, `torch.cond` and its like raise unless given a rule for it."""

    def dispatch(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        for mode in map(_mode_at, range(mode_count())):
            if isinstance(mode, DispatchMode):
                op.python_key_table.setdefault(type(mode), functools.partial(_hand_to_mode, op))
        return original(op, *args, **kwargs)

    if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
        patch(undo, *higher_order_dispatch(), dispatch)


def higher_order_dispatch() -> tuple[Any, str]:
    return patch_point("_ops.HigherOrderOperator", "dispatch")


def _hand_to_mode(op: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(op, (), args, kwargs)


@functools.lru_cache(maxsize=256)
def loads_data(stack: Stack) -> bool:
    return stack.last_index("torch/utils/data/dataloader.py") is not None


def updates_in_progress(stack: Stack) -> int:
    path, function = OPTIMIZER_FRAME
    return sum(frame.code.co_name == function and frame.file.path.endswith(path) for frame in stack.frames)


def custom_function_begins(forward: Stack, backward: tuple[Frame, ...]) -> int | None:
    """Where in the stack of one of its forward ops, given the frames that the engine has called."""
    if (applied := forward.last_index(*_CUSTOM_FUNCTION_FRAME)) is not None:
        return applied
    # Where `apply` is written in C it has no frame, and the function is known by the name of its class.
    kinds = [frame.code.co_qualname.rpartition(".")[0] for frame in backward if frame.code.co_name == "backward"]
    names = {f"{kind}.forward" for kind in kinds}
    return max((at for at, frame in enumerate(forward.frames) if frame.code.co_qualname in names), default=None)


def has_mode(mode: DispatchMode) -> bool:
    return any(_mode_at(index) is mode for index in range(mode_count()))


def is_tapped() -> bool:
    """By any mode, or by the native tap."""
    return bool(mode_count() or _is_included(TAP_KEY))


def untapped() -> Any:
    """Within it the native tap sees no op."""
    return _set_excluded(TAP_KEY, True)


def slip_under_modes(mode: DispatchMode) -> Callable[[], None]:
    """Unless it is there, or ops only build a graph. Returns what takes it out again."""
    if has_mode(mode) or is_tracing():
        return lambda: None

    def at_bottom(change: Callable[[], object], depth: int) -> None:
        others = [pop_mode(None) for _ in range(mode_count() - depth)]
        change()
        for other in reversed(others):
            push_mode(other)

    at_bottom(lambda: push_mode(mode), 0)
    return lambda: at_bottom(lambda: pop_mode(None), 1)


def only_builds_graph(frame: FrameType | None) -> bool:
    """Whether the compiler, or one of the modes that PyTorch traces with, has called it. They hide from other modes."""
    while frame is not None and not frame.f_code.co_filename.startswith(_GRAPH_BUILDERS):
        frame = frame.f_back
    return frame is not None


def is_tracing() -> bool:
    """Whether ops only build a graph just now, as under `make_fx` or `torch.export`."""
    return bool(mode_count() and _mode_at(0).is_infra_mode())  # such modes lie lowest


def unobserved() -> AbstractContextManager[None]:
    """For our own ops: no tap, mode, subclass, transform or graph sees them."""
    return native.extension.Unobserved() if native.extension else _unobserved()


@contextmanager
def _unobserved() -> Iterator[None]:
    """A signal handler's exception can leave this generator to be closed at any later time.

    The dispatcher may have put its keys back by then, and to restore those of an op, or to turn gradients off, would
    end the program's training.
    """
    had_grad, present_keys = torch.is_grad_enabled(), None
    try:
        with _GUARDS[0](), _GUARDS[1](), _GUARDS[2](), _set_excluded(TAP_KEY, True):
            try:
                _set_grad_enabled(False)
                yield
            except GeneratorExit:
                if not _is_excluded(torch.DispatchKey.FuncTorchDynamicLayerFrontMode):
                    (present_keys := _preserve_keys()).__enter__()
                raise
            finally:
                if had_grad:
                    _set_grad_enabled(True)
    finally:
        if present_keys:
            present_keys.__exit__(None, None, None)


@contextmanager
def as_within_an_op() -> Iterator[None]:
    """`unobserved`, and also out of reach of autocast and `torch.jit.trace`, as code in a dispatch mode is."""
    with unobserved(), no_autocast(), _set_excluded(_JIT_TRACER, True):
        yield


def has_own_dispatch(tensor_type: type[Tensor]) -> bool:
    return tensor_type.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_wrapper_subclass(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def is_view(tensor: Tensor) -> bool:
    return view_base(tensor) is not None


def nodes_of(tensor: Tensor) -> Iterator[Any]:
    """Its autograd node, and those that it has at each level outside a `torch.func` transform. Any may be None."""
    yield tensor.grad_fn
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
        yield tensor.grad_fn


def unwrapped(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that ops really run on, inside any `torch.func` transform or wrapper subclass."""
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    if is_wrapper_subclass(type(tensor)):
        for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from unwrapped(inner)
    else:
        yield tensor


def saved_by(node: Any) -> dict[str, Any]:
    """What an autograd node holds, by argument. To unpack a tensor that has a hook would run the program's code."""
    saved = {}
    for name in (own.removeprefix("_saved_") for own in dir(node) if own.startswith("_saved_")):
        if not hasattr(type(node), f"_raw_saved_{name}"):
            saved[name] = _signed(getattr(node, f"_saved_{name}"))
            continue
        with suppress(AttributeError, RuntimeError):  # it is a list, or has been freed or overwritten
            if getattr(node, f"_raw_saved_{name}").unpack_hook is None:
                saved[name] = getattr(node, f"_saved_{name}")
    return saved


def _signed(value: Any) -> Any:
    """A node gives its integers as unsigned, so a `dim` of -1 is 2**64 - 1."""
    if isinstance(value, tuple):
        return list(map(_signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def schema(func: Any) -> Any:
    return getattr(func, "_schema", None)


def without_wrapper(func: Any) -> Any:
    """What calling an op comes down to, less one Python frame."""
    return func.op if type(func) is _OVERLOAD else func


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_ordinary(tensor: Tensor) -> bool:
    """Not a subclass, and not batched or wrapped by a transform."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (_is_wrapped(tensor) or _is_batched(tensor))


def _in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def may_be_differentiated(tensor: Tensor) -> bool:
    return _in_forward_mode() or not is_ordinary(tensor) or (torch.is_grad_enabled() and tensor.requires_grad)


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_kernel(func: Any, key: str) -> bool:
    return bool(func.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key)))


def autograd_keys() -> list[str]:
    """One for each back end that has values, and that kernels can be registered for."""
    names = (name for name in torch.DispatchKey.__members__ if name not in ("Meta", "NestedTensor"))
    return [f"Autograd{name}" for name in names if _key_named(f"Autograd{name}") is not None]


def with_key(key: str) -> Any:
    """Turns back on, for a block, a dispatch key that PyTorch turns off inside a dispatch mode."""
    return _set_excluded(getattr(torch.DispatchKey, key), False)


def caller_has_cpu_autocast() -> bool:
    with torch.overrides.enable_reentrant_dispatch():
        return torch.is_autocast_enabled("cpu")


def is_packed(node: Any, saved: str) -> bool:
    """Whether saved-tensor hooks may hold what an autograd node saved under this name."""
    if _TELLS_OF_PACKING:
        return getattr(node, f"_raw_saved_{saved}").unpack_hook is not None
    return _packing.depth > 0 or node_number(node) < _packing.ended_at_node


class _Packing(threading.local):
    depth = ended_at_node = 0


_packing = _Packing()


def watch_packing(undo: ExitStack) -> None:
    """Where a saved tensor does not show its hooks, any node from before the last use of such hooks may have them."""

    def count(change: int, original: Function, /, *args: Any) -> Any:
        result = original(*args)
        _packing.depth, _packing.ended_at_node = max(_packing.depth + change, 0), next_node_number()
        return result

    if not _TELLS_OF_PACKING:
        hide_from_compiler(count.__code__)
        for name, change in (("__enter__", 1), ("__exit__", -1)):
            patch(undo, torch.autograd.graph.saved_tensors_hooks, name, functools.partial(count, change))


def constant_factor(tensor: Tensor) -> float | None:
    """The number that `tensor` was multiplied by, if that was the last thing done to it."""
    node: Any = tensor.grad_fn
    if node is None or node.name() != "MulBackward0" or is_packed(node, "other"):
        return None
    if node.next_functions[1][0] is not None:  # the other factor has a gradient, so it is no constant
        return None
    try:
        factor = node._saved_other
    except RuntimeError:  # freed or overwritten, which the backward pass is about to say itself
        return None
    is_number = (
        factor is not None
        and is_ordinary(factor)
        and factor.numel() == 1
        and not (factor.is_complex() or factor.is_meta)
    )
    return float(factor) if is_number else None


def own_state(module: Module) -> Iterator[tuple[str, str, Tensor | None]]:
    """A module's own parameters and buffers, as (role, name, tensor), read without running any of its code."""
    for role, field in (("parameter", PARAMETERS), ("buffer", BUFFERS)):
        for name, tensor in list(vars(module).get(field, {}).items()):
            yield role, name, tensor


def has_state(module: Module, name: str, tensor: Tensor) -> bool:
    for table in (vars(module).get(PARAMETERS, ()), vars(module).get(BUFFERS, ())):
        if name in table:  # TorchScript's have no `get`
            return table[name] is tensor
    return False


def is_leaf(tensor: Tensor) -> bool:
    """Of a tensor that requires a gradient. Asking a view would make PyTorch rebuild its history, or raise."""
    base = view_base(tensor)
    return (base is None or not base.requires_grad) and tensor.is_leaf


def state_tables(module: Module) -> list[dict[str, Any]]:
    return [table for field in (PARAMETERS, BUFFERS) if isinstance(table := vars(module).get(field), dict)]


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Of those that run once its gradient is whole, and so may update it."""
    return bool(getattr(leaf, "_post_accumulate_grad_hooks", None))


def has_step_hooks(optimizer: Any) -> bool:
    """Besides the one of ours before every update."""
    before = getattr(optimizer, "_optimizer_step_pre_hooks", True)
    after = getattr(optimizer, "_optimizer_step_post_hooks", True)
    return bool(before or after) or _GLOBAL_STEP_HOOKS is None or len(_GLOBAL_STEP_HOOKS) > 1


def uncompiled(module: Module) -> Any:
    """The module that `torch.compile` was given, if it made this one."""
    children = vars(module).get(CHILDREN)  # no dict under TorchScript
    return children.get(COMPILED_CHILD, module) if isinstance(children, dict) else module


def own_children(module: Module) -> list[Module | None]:
    return list(vars(module).get(CHILDREN, {}).values())


def process_group(given: Any) -> Any:
    """The group of a collective, which its op is given boxed or by name."""
    if isinstance(given, str):
        return required("_C._distributed_c10d._resolve_process_group")(given)
    return torch.distributed.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def sender_of(work: Any) -> int:
    """Who sent what a receive from any source got. Negative until it has been waited for."""
    return int(torch.distributed.Work.unbox(work)._source_rank())


def is_on_top(mode: Any) -> bool:
    count = mode_count()
    return bool(count) and _mode_at(count - 1) is mode


def is_orphan(storage: Any) -> bool:
    """Whether no tensor lies in it any more."""
    return _use_count(storage) <= 1


def is_alive(storage: Any) -> bool:
    """Up to 2.9 the object of a loader's shared batch outlives its storage, and to use it then corrupts the heap."""
    return _use_count(storage) > 0


def _use_count(storage: Any) -> int:
    if _storage_users:
        return int(_storage_users(storage._cdata))
    # Older releases have that only in builds for CUDA. The count follows the vtable in `c10::intrusive_ptr_target`.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


def version(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.is_inference() else tensor._version


def has_hooks(fields: dict[str, Any]) -> bool:
    """Given a module's `__dict__`."""
    return bool(
        fields["_forward_hooks"]
        or fields["_forward_pre_hooks"]
        or fields["_backward_hooks"]
        or fields["_backward_pre_hooks"]
        or "_compiled_call_impl" in fields
    )


def modules_run_plainly() -> bool:
    """No other mode, global hook, transform or forward-mode derivative is active."""
    return mode_count() == 1 and not any(_GLOBAL_HOOKS) and transform_in_progress() is None and not _in_forward_mode()


def bare_module(kind: type[Module], fields: dict[str, Any]) -> Module:
    module = object.__new__(kind)
    vars(module).update(fields, **{name: {} for name in _HOOKS})
    return module


def tensor_printing() -> tuple[Any, str]:
    return patch_point("_tensor_str", "_str")


def saving() -> tuple[Any, str]:
    """Not `torch.save` itself, which TorchScript knows by its id. It calls this before it opens the file."""
    return patch_point("serialization", "_check_save_filelike")


def future_callback() -> tuple[Any, str]:
    return patch_point("_C.Future", "then")


def jit_tracers() -> list[tuple[Any, str]]:
    """The public functions serve less well: they also run the model to check the trace, and ONNX calls neither."""
    try:
        return [
            patch_point("_C", "_create_graph_by_tracing"),
            *(patch_point("_C", f"_create_function_from_trace{end}") for end in ("", "_with_dict")),
            *(patch_point("_C.ScriptModule", f"_create_method_from_trace{end}") for end in ("", "_with_dict")),
        ]
    except AttributeError:
        return [(torch.jit, name) for name in ("trace", "trace_module") if hasattr(torch.jit, name)]


def pipeline_rehearsals(schedules: Any) -> list[tuple[Any, str]]:
    if hasattr(schedules._PipelineSchedule, "_initialize_pp_stages"):
        return [(schedules._PipelineSchedule, "_initialize_pp_stages")]
    return [
        (schedules.PipelineScheduleSingle, "_initialize_stage"),
        (schedules.PipelineScheduleMulti, "_initialize_stages"),
    ]


def scoped_library(namespace: str, kind: str) -> Any:
    for_kernels.require()
    return _scoped_library(namespace, kind)


# The compiler


def module_caller() -> CodeType | None:
    """Of the function through which a call of a module reaches `MODULE_CALL`."""
    return getattr(getattr(Module, "_wrapped_call_impl", None), "__code__", None)


def without_modes() -> Any:
    return required("utils._python_dispatch._disable_current_modes")()


def is_untransformed() -> bool:
    """No `torch.func` transform or forward-mode derivative is in progress."""
    return transform_in_progress is not None and transform_in_progress() is None and not _in_forward_mode()


def compiler_beginning(compiler: Any) -> tuple[Any, str]:
    """What the compiler calls before it traces any function."""
    return compiler.symbolic_convert.InstructionTranslator, "__init__"


def compiled_call(compiler: Any) -> tuple[Any, str]:
    """The function that each call of a compiled function asks whether to compile."""
    return compiler.eval_frame, "_callback_from_stance"


@functools.lru_cache(maxsize=256)
def _compiled_calls(stack: Stack) -> int:
    """The wrapper's own name differs between releases, and in some it is also that of `torch.compiler.disable`'s."""
    return sum(frame.code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>") for frame in stack.frames)


def is_within_compiled_call(stack: Stack) -> bool:
    return _compiled_calls(stack) > 0


def is_nested_compiled_call(stack: Stack) -> bool:
    return _compiled_calls(stack) > 1


def is_exporting(stack: Stack) -> bool:
    """By the compiler, which for once cannot be left out: the program wants the graph."""
    return any(frame.code.co_qualname == "export.<locals>.inner" for frame in stack.frames)


def compiler_callback() -> Any:
    """Not from `get_eval_frame_callback`, which in older releases loses a reference at each call."""
    if _set_compiler_callback and (callback := _set_compiler_callback(None)) is not None:
        _set_compiler_callback(callback)
        return callback
    return None


def hide_from_compiler(code: CodeType) -> None:
    """The compiler passes over these frames, and all that they call."""
    if not _set_strategy(code, for_callees="SKIP"):
        _hidden_from_compiler.add(code)


def hide_methods_from_compiler(*kinds: type, but: str = "") -> None:
    for name, member in (item for kind in kinds for item in vars(kind).items()):
        if name != but and (code := getattr(member, "__code__", None)):
            hide_from_compiler(code)


def leave_uncompiled(code: CodeType) -> None:
    """The compiler passes over these frames, and still compiles what they call."""
    if not _set_strategy(code, for_callees="DEFAULT") and hasattr(_frames, "skip_code"):
        _frames.skip_code(code)


def _set_strategy(code: CodeType, for_callees: str) -> bool:
    try:
        actions = _frames._FrameAction
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(actions.SKIP, getattr(actions, for_callees)))
    except AttributeError:
        return False
    return True


def keep_hidden_from_compiler(undo: ExitStack, compiler: Any) -> None:
    """Where code cannot be marked beforehand, the compiler's callback can ask for that when it first meets it."""

    def convert(original: Function, callback: Any, frame: Any, /, *args: Any) -> Any:
        return skip_all if frame.f_code in _hidden_from_compiler else original(callback, frame, *args)

    leave_uncompiled(compiler_callback.__code__)
    if _hidden_from_compiler:
        skip_all = _frames.skip_code_recursive_flag
        patch(undo, compiler.convert_frame.CatchErrorsWrapper, "__call__", convert)


def leave_patch_uncompiled(wrapper: Any) -> None:
    """All patches share their code, which is hidden from the compiler with all that it calls."""
    wrapper.__code__ = wrapper.__code__.replace()
    leave_uncompiled(wrapper.__code__)


def backend_call(compiler: Any) -> tuple[Any, str]:
    """The method that hands a captured graph to the backend, and returns what will run in its place."""
    return compiler.output_graph.OutputGraph, "call_user_compiler"


def node_creation(compiler: Any) -> tuple[Any, str]:
    return compiler.output_graph.SubgraphTracer, "create_node"


def frames_being_compiled(tracer: Any) -> Iterator[tuple[CodeType, int, dict[str, Any]]]:
    """The code, offset and globals of each function that the compiler is inside, innermost first."""
    translator = tracer.output_graph.current_tx
    while translator is not None:
        # The compiler rewrites the bytecode, so its offsets are not those of the code object.
        position = tuple(translator.current_instruction.positions or ())
        yield translator.f_code, _offsets(translator.f_code).get(position, 0), translator.f_globals
        translator = getattr(translator, "parent", None)


@functools.lru_cache(maxsize=256)
def _offsets(code: CodeType) -> dict[tuple[int | None, ...], int]:
    return {tuple(item.positions or ()): item.offset for item in dis.get_instructions(code)}


def modules_being_compiled(tracer: Any) -> list[int]:
    """The ids of the modules that the compiler is inside, outermost first."""
    keys = (key.partition("@")[0] for key in tracer.output_graph.current_tx.nn_module_stack or ())
    return [int(key) for key in keys if key.isdecimal()]


for_loaders = _Names()
LOADER_ITERATOR = for_loaders("utils.data.dataloader._BaseDataLoaderIter")
WORKERS_ITERATOR = for_loaders("utils.data.dataloader._MultiProcessingDataLoaderIter")
FETCHER = for_loaders("utils.data._utils.fetch._MapDatasetFetcher")
SUBSET = torch.utils.data.Subset
NEXT_INDEX, BATCH_INDEX, ITEM_INDEX = "_next_index", "possibly_batched_index", "idx"


def gets_item(frame: FrameType) -> bool:
    """Whether it is the code of a loader or a `Subset` that asks a data set for one example."""
    return (
        frame.f_globals.get("__name__") in (FETCHER.__module__, SUBSET.__module__)
        and "self" in frame.f_locals
        and (isinstance(frame.f_locals["self"], FETCHER | SUBSET))
    )


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def number_of_request(iterator: Any) -> int | None:
    """Of the batch whose indices a loader is drawing. None if batches come in another order than they are asked for."""
    return getattr(iterator, "_send_idx", 0) if getattr(iterator, "_in_order", True) else None


def number_of_batch(iterator: Any) -> int:
    """That it has just given."""
    return int(getattr(iterator, "_rcvd_idx", 1)) - 1


def has_indices(iterator: Any) -> bool:
    return not isinstance(dataset_of(iterator), torch.utils.data.IterableDataset)


def has_workers(iterator: Any) -> bool:
    return isinstance(iterator, WORKERS_ITERATOR)


def fetch_again(iterator: Any, index: Any) -> Any:
    """The batch of these indices, made in this process."""
    return FETCHER(dataset_of(iterator), iterator._auto_collation, iterator._collate_fn, False).fetch(index)


def scale_of(scaler: Any) -> Tensor | None:
    """Which `get_scale` would wait for."""
    scale: Tensor | None = getattr(scaler, "_scale", None)
    return scale
