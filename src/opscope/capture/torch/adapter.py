"""Attaches to PyTorch: taps each thread's ops, and watches the ways by which values leave."""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from opscope.capture.patches import patch
from opscope.capture.retry.trial import Trial
from opscope.capture.session import Session, warn
from opscope.capture.stop import Rollback
from opscope.capture.torch import exactness, native, private
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.checking import CheckingHooks
from opscope.capture.torch.features import optional
from opscope.capture.torch.keeper import Keeper
from opscope.capture.torch.links import TracingLink
from opscope.capture.torch.loaders import Loaders
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.mode import RecordingMode
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.native_memory import NativeMemories
from opscope.capture.torch.ops import Op, pseudo_op
from opscope.capture.torch.passes import Passes
from opscope.capture.torch.pipelines import Pipelines
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.restorer import Restorer
from opscope.capture.torch.rollback import roll_back
from opscope.capture.torch.step_files import save_step
from opscope.capture.torch.taps import NativeTap, Tap, load_extension
from opscope.capture.torch.training import Function, TrainingHooks
from opscope.capture.torch.values import dtype_name
from opscope.recording.vocabulary import GapId, Kind

# The dispatcher does not see these.
_NUMPY, _TOLIST, _PRINT = (pseudo_op(name, Kind.READ) for name in ("numpy", "tolist", "print"))


class TorchAdapter:
    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._session = session
        native.extension = load_extension(warn)
        undo.callback(_let_go_of_extension)
        hooks = self._hooks = self._assemble(native.extension)
        session.facts["tap"] = "native" if self._tap.is_native else "python"
        self._thread = self._locator.thread
        private.hide_from_compiler(self._read_out.__code__)
        session.sources.framework_folders.append(os.path.join(os.path.dirname(torch.__file__), ""))
        session.facts["versions"]["torch"] = str(torch.__version__)
        undo.callback(self._let_go)
        hooks.passes = self._choose_passes()
        hooks.passes.install(undo)
        self._checking = CheckingHooks(session, self._modules, self._locator, self._recorder)
        if session.options.checks:
            self._checking.install(undo)  # first, so that its hook on a backward pass runs once the step is counted
            hooks.on_model_called, hooks.on_update = self._checking.model_called, self._checking.update_begins
        hooks.install(undo)
        self._tap.install(undo)
        self._recorder.backlog.install(undo)
        Pipelines(session, self._locator, self._tap).install(undo)
        self._install_features(undo)
        exactness.step_aside_for_jit_trace(undo, self._tap, self._thread)
        private.watch_packing(undo)
        patch(undo, threading.Thread, "_bootstrap_inner", self._run_thread)
        if torch.distributed.is_available():
            patch(undo, torch.distributed.Work, "wait", self._wait)
        for op in (_NUMPY, _TOLIST):
            patch(undo, Tensor, op.base, functools.partial(self._read_out, op))
        _keep_freed_memory_at_hand()
        self._thread.is_ours = True
        self._switch_tap()

    def _choose_passes(self) -> Passes:
        session = self._session
        if Trial.active and Trial.active.session is session:
            return Restorer(Trial.active, self._modules, self.unobserved)
        if session.options.keep_going or not session.options.max_state:
            return Passes()
        keeper = Keeper(session, self._modules)
        session.step_savers.append(functools.partial(save_step, keeper))
        return keeper

    def _install_features(self, undo: ExitStack) -> None:
        feature = functools.partial(optional, self._session, undo)
        if not private.for_kernels.missing:  # else a stop notes the gap
            self._backups.install(undo)
        with feature("the exact results of svdvals and eigvalsh", torch.linalg, "svdvals", "eigvalsh") as hooks:
            exactness.keep_decompositions_whole(hooks)
        with feature("the examples in a batch", torch.utils.data.DataLoader, "__iter__") as hooks:
            Loaders(self._session, self._hooks.loaded, self.unobserved, self._hooks.passes).install(hooks)
        with feature("torch.cond", torch, "cond") as hooks:
            private.receive_higher_order_ops(hooks)
        with feature("what torch.save writes", torch, "save", hides_harm=True) as hooks:
            patch(hooks, *private.saving(), self._save)
        with feature("the printing of a tensor", Tensor, "__repr__") as hooks:
            patch(hooks, *private.tensor_printing(), functools.partial(self._read_out, _PRINT))
        with feature("a collective's callback", torch.distributed, "init_process_group", hides_harm=True) as hooks:
            patch(hooks, *private.future_callback(), self._add_callback)

    def _assemble(self, extension: Any) -> TrainingHooks:
        session = self._session
        modules = self._modules = Modules()
        backups = self._backups = Backups(session, modules)
        locator = self._locator = Locator(session, modules)
        table = extension and extension.Memories()
        recorder = self._recorder = Recorder(session, modules, locator, NativeMemories(table) if table else Memories())
        mode = RecordingMode(session, locator, recorder, backups)
        self._tap = NativeTap(mode, extension) if extension else Tap(mode)
        if extension:
            extension.trace(TracingLink(session, locator, backups, mode, recorder), table)
        return TrainingHooks(session, modules, locator, recorder, backups, self._tap, self.step_marked)

    def step_began(self) -> None:
        with private.unobserved():
            self._recorder.tracker.state.sweep()
            self._hooks.step_ended()
            if self._backups.made:
                self._backups.settle(
                    may_be_spoilt=self._recorder.memories.has_unintended,
                    is_unrepaired=bool(self._recorder.tracker.harm.spoilt_state),
                )

    def step_marked(self) -> None:
        session = self._session
        if session.options.first_step or session.options.end_step is not None:
            self._switch_tap()
        if not self._thread.is_ours:
            self._recorder.has_missed_ops = True
            session.gap(
                GapId.UNRECORDED_THREAD,
                "a thread that started before the recording ran a model, unrecorded",
                hides_harm=True,
            )
        if not session.facts["settings"]:  # the first step
            session.model_ran("torch")
            self._note_settings()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        was_hidden, self._thread.is_hidden = self._thread.is_hidden, True
        try:
            with private.unobserved():
                yield
        finally:
            self._thread.is_hidden = was_hidden

    def roll_back(self) -> Rollback:
        with self._session.feature("torch", "what an assignment to a tensor's data replaces", hides_harm=False):
            private.for_kernels.require()
        try:
            with private.as_within_an_op(), torch.inference_mode(False), torch.no_grad():
                return roll_back(self._backups.made, self._modules, self._recorder.memories)
        finally:
            self._backups.forget()

    def finish(self, failure: BaseException | None) -> None:
        self._note_settings()
        with private.unobserved():
            if self._session.options.checks and not failure:
                self._checking.write_weights(is_final=True)
            if failure:
                self._recorder.lookups.program_failed(failure)
            if not (failure and self._recorder.lookups.has_asserted(failure)):
                self._recorder.tracker.program_ended(failure)

    def _let_go(self) -> None:
        self._tap.step_aside()
        self._recorder.memories.clear()

    def _switch_tap(self) -> None:
        """Outside `--steps` the tap is off. It returns a step early, to see where the first recorded step begins."""
        options, step = self._session.options, self._session.steps.current
        if not (options.covers(step) or options.covers(step + 1)):
            self._tap.step_aside()
        # Pushed over a mode that the program entered later than us, ours would be popped in its place.
        elif self._thread.is_ours and not self._tap.is_on() and not (step and private.mode_count()):
            self._locator.begin_counting_nodes()
            self._tap.turn_on()

    def _note_settings(self) -> None:
        self._session.facts["settings"] = {
            "seed": torch.initial_seed(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "default_dtype": dtype_name(torch.get_default_dtype()),
            "threads": torch.get_num_threads(),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "mkldnn": torch.backends.mkldnn.enabled,
            **_precisions(),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "cudnn_deterministic": torch.backends.cudnn.deterministic,
        }

    def _read_out(self, op: Op, read: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if torch.compiler.is_dynamo_compiling() and op.base != "print":  # which knows these methods only by name
            return getattr(tensor, op.base)(*args, **kwargs)
        if torch.compiler.is_compiling() or thread.is_hidden or not (thread.is_ours and self._session.is_in_window):
            return read(tensor, *args, **kwargs)
        thread.is_hidden = True  # printing calls tolist
        try:
            with private.untapped() if op is _PRINT else nullcontext():  # which hides from modes by itself
                result = read(tensor, *args, **kwargs)
        finally:
            thread.is_hidden = False
        self._was_read(op, tensor)
        self._session.run_pending()
        return result

    def _was_read(self, op: Op, tensor: Tensor) -> None:
        recorder = self._recorder
        with self._session.bookkeeping("a read-out"), private.unobserved():
            if call := recorder.observe(op, [tensor], sys._getframe()):
                recorder.tracker.read_out(call)
                if self._session.options.checks:
                    recorder.mark(op, [tensor])
                if op.base == "numpy":  # which shares the tensor's memory
                    recorder.exposed(call)
                    for memory in filter(None, (operand.memory for operand in call.operands)):
                        memory.is_foreign = True

    def _save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._session.bookkeeping("a saved tensor"), private.unobserved():
            self._recorder.tracker.saving()
        self._session.run_pending()  # harm that has only now come to light must not overwrite a checkpoint
        return save(*args, **kwargs)

    def _run_thread(self, run: Function, argument: Any) -> Any:
        self._thread.is_ours = True
        self._switch_tap()
        try:
            return run(argument)
        finally:
            self._tap.step_aside()

    def _add_callback(self, then: Function, future: Any, callback: Function) -> Any:
        """What follows a collective, as in a DDP comm hook, may run on a thread of the backend's own."""

        def recorded(done: Any) -> Any:
            if self._thread.is_ours:
                return callback(done)
            try:
                return self._run_thread(callback, done)
            finally:
                self._thread.is_ours = False

        return then(future, recorded)

    def _wait(self, wait: Function, /, *args: Any, **kwargs: Any) -> Any:
        """gloo ends a reduce-scatter with ops of its own, which belong to the collective and not to the program."""
        with private.unobserved():
            return wait(*args, **kwargs)


def _let_go_of_extension() -> None:
    if native.extension:
        native.extension.detach()
    native.extension = None


def _precisions() -> dict[str, str]:
    backends: Any = torch.backends
    try:
        found = [own.fp32_precision for own in (backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv)]
    except AttributeError:  # a release with only the older switches, which raise where the two kinds have been mixed
        found = [{"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision(), "none")]
        found += ["tf32" if own.allow_tf32 else "none" for own in (backends.cuda.matmul, backends.cudnn)]
    return dict(zip(("mkldnn_matmul_precision", "cuda_matmul_precision", "cudnn_conv_precision"), found, strict=True))


def _keep_freed_memory_at_hand() -> None:
    """Under a mode PyTorch does less in place, and glibc then returns and refetches pages up to twice as often.

    Once a program has freed one block this large, glibc keeps up to 64 MB for reuse. The block is never touched.
    """
    bytes(31 * 2**20)
