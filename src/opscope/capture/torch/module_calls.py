"""Hooks the calls of modules. A large model makes thousands a step, so the native tap makes the usual ones itself."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import wrapt
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from opscope.capture.patches import Function, overlay, patch, substitute
from opscope.capture.session import Session
from opscope.capture.torch import native, private
from opscope.capture.torch.modules import Modules

Hook = Callable[[Function, Module, tuple[Any, ...], dict[str, Any]], Any]


def hook_module_calls(undo: ExitStack, session: Session, modules: Modules, thread: threading.local, hook: Hook) -> None:
    """Under the native tap, `hook` gets only the calls whose scope `modules` does not know."""
    owner, name = private.MODULE_CALL
    original = getattr(owner, name)

    def call_unknown(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not session.is_open or torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        return hook(original, module, args, kwargs)

    def call_any(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(module, *args, **kwargs)
        return quick(module, *args, **kwargs)

    for function in (call_unknown, call_any):
        private.leave_uncompiled(function.__code__)
    if not native.extension:
        return substitute(undo, owner, name, lambda _: call_unknown)
    quick = native.extension.quick_call(call_unknown, original, modules.scopes.entries, thread)
    undo.callback(modules.scopes.clear)
    substitute(undo, owner, name, lambda _: call_any)
    if caller := private.module_caller():
        overlaid = undo.enter_context(ExitStack())
        overlay(overlaid, owner, name, native.extension.module_call(call_any, caller, quick))
        wrapt.register_post_import_hook(
            partial(_end_before_compiling, session, undo, overlaid), private.COMPILER_MODULE
        )


def _end_before_compiling(session: Session, undo: ExitStack, overlaid: ExitStack, compiler: Any) -> None:
    """The compiler looks into the class itself, and can trace only a Python function."""

    def begin(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        overlaid.close()
        return original(*args, **kwargs)

    try:
        if session.is_open:
            patch(undo, *private.compiler_beginning(compiler), begin)
    except AttributeError:
        overlaid.close()
