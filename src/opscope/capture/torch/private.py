"""Every use of a PyTorch name that is not public. Importing this module fails, naming it, if one has gone."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_pre_hooks as _global_step_hooks
from torch.utils import _python_dispatch

from opscope.capture.stacks import Stack


def required(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        raise RuntimeError(f"torch {torch.__version__} has no torch.{path}, which opscope needs") from None


def patch_point(owner: str, name: str) -> tuple[Any, str]:
    required(f"{owner}.{name}")
    return required(owner), name


current_node: Callable[[], Any] = required("_C._current_autograd_node")
next_node_number: Callable[[], int] = required("autograd._get_sequence_nr")
backward_pass_id: Callable[[], int] = required("_C._current_graph_task_id")
mode_count: Callable[[], int] = required("_C._len_torch_dispatch_stack")
push_mode: Callable[[Any], None] = required("_C._push_on_torch_dispatch_stack")
pop_mode: Callable[[None], Any] = required("_C._pop_torch_dispatch_stack")
is_zero_tensor: Callable[[Tensor], bool] = required("Tensor._is_zerotensor")
has_storage: Callable[[Tensor], bool] = required("_C._has_storage")
no_torch_function: Callable[[], Any] = required("_C.DisableTorchFunction")
is_view: Callable[[Tensor], bool] = required("Tensor._is_view")
coo_values: Callable[[Tensor], Tensor] = required("Tensor._values")
identity: Callable[[Tensor], int] = operator.attrgetter("_cdata")
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
below_autograd: Callable[[], Any] = required("_C._AutoDispatchBelowAutograd")
scoped_library: Callable[[str, str], Any] = required("library._scoped_library")
flatten: Callable[[list[Tensor]], Tensor] = required("_C._nn.flatten_dense_tensors")
fetch: Callable[[Tensor], list[float]] = required("_C.TensorBase.tolist")  # which no patch of a read-out reaches
is_wrapper_subclass: Callable[[type], bool] = required("utils._python_dispatch.is_traceable_wrapper_subclass_type")

_mode_at = required("_C._get_dispatch_stack_at")
_infra_mode = required("_C._get_dispatch_mode")
_INFRA_KEYS = list(required("_C._TorchDispatchModeKey").__members__.values())
_functorch = required("_C._functorch")
_GUARDS = [required(f"_C.{name}") for name in ("_DisableTorchDispatch", "DisableTorchFunction", "_DisableFuncTorch")]
_set_grad_enabled = required("_C._set_grad_enabled")
_is_excluded = required("_C._dispatch_tls_is_dispatch_key_excluded")
_preserve_keys = required("_C._PreserveDispatchKeyGuard")
_no_autocast = required("_C._DisableAutocast")
_JIT_TRACER = required("_C._parse_dispatch_key")("Tracer")
_NO_DISPATCH = required("_C._disabled_torch_dispatch_impl")

MODULE_CALL = patch_point("nn.Module", "_call_impl")
RUN_BACKWARD = patch_point("autograd", "_engine_run_backward")
PRINT_TENSOR = patch_point("_tensor_str", "_str")
# Not `torch.save` itself, which TorchScript knows by its id. It calls this before it opens the file.
SAVE_BEGINS = patch_point("serialization", "_check_save_filelike")
FUTURE_THEN = patch_point("_C.Future", "then")
WORK_WAIT = patch_point("_C._distributed_c10d.Work", "wait") if torch.distributed.is_available() else None
ARE_ALIKE = required("ops.aten._has_compatible_shallow_copy_type.default")
JIT_TRACERS = [
    patch_point("_C", "_create_graph_by_tracing"),
    *(patch_point("_C", f"_create_function_from_trace{end}") for end in ("", "_with_dict")),
    *(patch_point("_C.ScriptModule", f"_create_method_from_trace{end}") for end in ("", "_with_dict")),
]
ENGINE_CODE: CodeType = required("autograd.graph._engine_run_backward").__code__
COMPILER_MODULE = "torch._dynamo"

# Frames that tell where an op runs, as (end of the path, function).
MODULE_FRAME = ("torch/nn/modules/module.py", "_call_impl")
OPTIMIZER_FRAME = ("torch/optim/optimizer.py", "wrapper")
ENGINE_FRAME = ("torch/autograd/graph.py", "_engine_run_backward")
CHECKPOINT_FRAME = ("torch/utils/checkpoint.py", None)
CUSTOM_FUNCTION_FRAME = ("torch/autograd/function.py", "apply")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper imports the compiler and slows every op; `hide_from_compiler` is free


@functools.lru_cache(maxsize=256)
def loads_data(stack: Stack) -> bool:
    return stack.last_index("torch/utils/data/dataloader.py") is not None


@functools.lru_cache(maxsize=256)
def is_nested_compiled_call(stack: Stack) -> bool:
    return sum(frame.code.co_name == "compile_wrapper" for frame in stack.frames) > 1


def updates_in_progress(stack: Stack) -> int:
    path, function = OPTIMIZER_FRAME
    return sum(frame.code.co_name == function and frame.file.path.endswith(path) for frame in stack.frames)


def pipeline_rehearsal(schedules: Any) -> tuple[Any, str]:
    return schedules._PipelineSchedule, "_initialize_pp_stages"


def has_mode(mode: DispatchMode) -> bool:
    return any(_mode_at(index) is mode for index in range(mode_count()))


def pop_mode_if_on_top(mode: DispatchMode) -> None:
    if (count := mode_count()) and _mode_at(count - 1) is mode:
        pop_mode(None)


def is_tracing() -> bool:
    """Whether ops only build a graph just now, as under `make_fx` or `torch.export`."""
    return any(_infra_mode(key) is not None for key in _INFRA_KEYS)


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own ops: no mode, subclass, transform or graph sees them.

    A signal handler's exception can leave this generator to be closed at any later time. The dispatcher may have put
    its keys back by then, and to restore those of an op, or to turn gradients off, would end the program's training.
    """
    had_grad, present_keys = torch.is_grad_enabled(), None
    try:
        with _GUARDS[0](), _GUARDS[1](), _GUARDS[2]():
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
    with unobserved(), _no_autocast(), torch._C._SetExcludeDispatchKeyGuard(_JIT_TRACER, True):
        yield


def has_own_dispatch(tensor_type: type[Tensor]) -> bool:
    return tensor_type.__torch_dispatch__ is not _NO_DISPATCH


def unwrapped(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that ops really run on, inside any `torch.func` transform or wrapper subclass."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if is_wrapper_subclass(type(tensor)):
        for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from unwrapped(inner)
    else:
        yield tensor


def schema(func: Any) -> Any:
    return getattr(func, "_schema", None)


def without_wrapper(func: Any) -> Any:
    """What calling an op comes down to, less one Python frame."""
    return func._op if type(func) is torch._ops.OpOverload else func


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_ordinary(tensor: Tensor) -> bool:
    """Not a subclass, and not batched or wrapped by a transform."""
    is_wrapped = _functorch.is_functorch_wrapped_tensor(tensor) or _functorch.is_legacy_batchedtensor(tensor)
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_wrapped


def may_be_differentiated(tensor: Tensor) -> bool:
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or not is_ordinary(tensor) or (torch.is_grad_enabled() and tensor.requires_grad)


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_kernel(func: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


def with_key(key: str) -> Any:
    """Turns back on, for a block, a dispatch key that PyTorch turns off inside a dispatch mode."""
    return torch._C._SetExcludeDispatchKeyGuard(getattr(torch.DispatchKey, key), False)


def caller_has_cpu_autocast() -> bool:
    with torch.overrides.enable_reentrant_dispatch():
        return torch.is_autocast_enabled("cpu")


def is_packed(node: Any, saved: str) -> bool:
    """Whether saved-tensor hooks hold what an autograd node saved under this name."""
    return getattr(node, f"_raw_saved_{saved}").unpack_hook is not None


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


def own_state(module: torch.nn.Module) -> Iterator[tuple[str, str, Tensor | None]]:
    """A module's own parameters and buffers, as (role, name, tensor), read without running any of its code."""
    for role, field in (("parameter", "_parameters"), ("buffer", "_buffers")):
        for name, tensor in list(vars(module).get(field, {}).items()):
            yield role, name, tensor


def is_leaf(tensor: Tensor) -> bool:
    """Of a tensor that requires a gradient. Asking a view would make PyTorch rebuild its history, or raise."""
    base = tensor._base
    return (base is None or not base.requires_grad) and tensor.is_leaf


def state_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [table for field in ("_parameters", "_buffers") if isinstance(table := vars(module).get(field), dict)]


def has_step_hooks(optimizer: Any) -> bool:
    """Besides the one of ours before every update."""
    has_own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(has_own) or len(_global_step_hooks) > 1


def uncompiled(module: torch.nn.Module) -> Any:
    """The module that `torch.compile` was given, if it made this one."""
    children = vars(module).get("_modules")  # no dict under TorchScript
    return children.get("_orig_mod", module) if isinstance(children, dict) else module


def own_children(module: torch.nn.Module) -> list[torch.nn.Module | None]:
    return list(vars(module).get("_modules", {}).values())


def compiled_call(compiler: Any) -> tuple[Any, str]:
    """The function that each call of a compiled function asks whether to compile."""
    return compiler.eval_frame, "_callback_from_stance"


def process_group(given: Any) -> Any:
    """The group of a collective, which its op is given boxed or by name."""
    if isinstance(given, str):
        return required("_C._distributed_c10d._resolve_process_group")(given)
    return torch.distributed.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def sender_of(work: Any) -> int:
    """Who sent what a receive from any source got. Negative until it has been waited for."""
    return int(torch.distributed.Work.unbox(work)._source_rank())


def hide_from_compiler(code: CodeType) -> None:
    frames = required("_C._dynamo.eval_frame")
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))
