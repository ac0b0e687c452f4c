"""The PyTorch names that are not public and that only guard mode uses."""

import dis
import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as _module

from opscope.capture.torch import private
from opscope.capture.torch.private import patch_point, required

transform_in_progress: Callable[[], Any] = required("_C._functorch.peek_interpreter_stack")
compiler_callback: Callable[[], Any] = required("_C._dynamo.eval_frame.get_eval_frame_callback")
any_autocast: Callable[[], bool] = required("_C._is_any_autocast_enabled")
_mode_at = required("_C._get_dispatch_stack_at")
_frames = required("_C._dynamo.eval_frame")
_storage_users = required("_C._storage_Use_Count")
_forward_ad = required("autograd.forward_ad")

CUSTOM_BACKWARD = patch_point("autograd.function.BackwardCFunction", "apply")
MODULE_CONVERSION = patch_point("nn.Module", "_apply")
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(_module, f"_global{name}") for name in _HOOKS]


def is_on_top(mode: Any) -> bool:
    count = private.mode_count()
    return bool(count) and _mode_at(count - 1) is mode


def is_orphan(storage: Any) -> bool:
    """Whether no tensor lies in it any more."""
    return bool(_storage_users(storage._cdata) <= 1)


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
    return (
        private.mode_count() == 1
        and not any(_GLOBAL_HOOKS)
        and transform_in_progress() is None
        and _forward_ad._current_level < 0
    )


def leave_uncompiled(code: CodeType) -> None:
    """The compiler passes over these frames, and still compiles what they call."""
    _frames.set_code_exec_strategy(
        code, _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    )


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


def is_within_compiled_call(stack: Any) -> bool:
    return any(frame.code.co_name == "compile_wrapper" for frame in stack.frames)


def bare_module(kind: type[Module], fields: dict[str, Any]) -> Module:
    module = object.__new__(kind)
    vars(module).update(fields, **{name: {} for name in _HOOKS})
    return module
