"""Makes today's first step into the saved one, and ends the program after its update.

Today's code runs from the top of the step, so that a fix in the making of the batch counts. What it has made by the
time that it calls the model is held against what was saved there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.retry import trees
from opscope.capture.retry.inventory import Inventory, Slot, is_other_data
from opscope.capture.retry.likeness import are_mostly_same
from opscope.capture.retry.scopes import assign, scope_of, variables_of
from opscope.capture.retry.suspects import Suspects
from opscope.capture.retry.tracing import Lines, Stretch
from opscope.capture.retry.trees import MISSING, Json, Path
from opscope.capture.retry.trial import Trial
from opscope.capture.stacks import Stack
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.named_state import NamedState
from opscope.capture.torch.passes import Passes
from opscope.capture.torch.refetching import Refetcher
from opscope.capture.torch.saved_state import SavedState, other_shape

_MOST_FURTHER_PASSES = 1024  # in wait for the update
_ARGUMENTS = "the model's arguments"


class Restorer(Passes):
    def __init__(self, trial: Trial, modules: Modules, hidden: Callable[[], AbstractContextManager[None]]) -> None:
        self._trial, self._findings, self._modules, self._hidden = trial, trial.findings, modules, hidden
        self._passes: list[Json] = trial.saved["passes"]
        self._state = NamedState(modules)
        self._saved, self._inventory = SavedState(trial, self._state), Inventory(trial.files, self._state)
        self._stale, self._new = Suspects(self._inventory), Suspects(self._inventory)
        self._lines = Lines(trial, self._stale, self._new, self._at_top)
        self._refetcher = Refetcher(trial, self._lines, self._state, self._saved, self._scopes, hidden)
        self._stale_paths: list[Path] = [tuple(path) for path in trial.saved["stale"]]
        self._next, self._step = 0, -1  # the saved pass that is due, and today's step of the last
        self._lead: Stretch | None = None  # from the top of the pass to the call of the model
        self._body, self._paused = Stretch(), None
        self._put_at_top: set[Slot] = set()
        self._draws_at_top: dict[str, bytes] = {}
        self._has_tensors = self._is_scaled = self._is_in_model = False
        self._waiting: set[int] | None = None  # the optimizers that have yet to make the update
        self._exchanges = 0

    def install(self, undo: ExitStack) -> None:
        torch.manual_seed(self._trial.saved["seed"])  # for a program that sets none
        self._lines.edit_ran = self._edit_ran
        self._trial.when_ending.append(self._conclude)
        self._trial.when_step_ended = self._step_ended

    def module_made(self) -> None:
        self._lines.start()

    def fetching(self) -> None:
        self._lines.start()
        self._paused, self._lines.stretch = self._lines.stretch or self._paused, None  # type: ignore[assignment]

    def fetched(self, iterator: Any, batch: Any, index: Any) -> tuple[Any, Any]:
        with self._trial.guarded():
            batch, index = self._refetcher.batch_for(iterator, batch, index, self._prepare)
            with self._hidden():
                self._draws_at_top = self._draws_now()
        self._lines.stretch, self._paused = self._paused, None
        return batch, index

    def model_called(self, stack: Stack, module: Module | None, args: Any, kwargs: Any, *, may_train: bool) -> None:
        trial, step = self._trial, self._trial.session.steps.current
        self._lines.start()
        if not trial.has_begun and not (may_train and torch.is_grad_enabled() == trial.saved["has_grad"]):
            if self._lead is None:
                self._refetcher.given.clear()  # they went to a validation
        elif self._lead is not None or (step != self._step and not self._lines.has_top and self._may_begin()):
            with trial.guarded(), self._hidden():
                if may_train and self._next < len(self._passes):
                    self._begin(self._passes[self._next], module, {"args": args, "kwargs": kwargs})

    def scaling(self, scaler: Any) -> None:
        if self._trial.has_begun and not self._is_scaled and scaler.is_enabled():
            self._is_scaled = True
            with self._trial.guarded(), self._hidden():
                scaler.load_state_dict(scaler.state_dict() | (self._trial.saved["scaler"] or {}))

    def backward_began(self, stack: Stack) -> None:
        session, self._is_in_model = self._trial.session, False
        if not self._trial.has_begun:
            return self._trial.give_up("the program trains before it comes to the place of the saved step")
        if self._trial.is_rank and self._sent() > self._exchanges:
            self._findings.doubts.append("the forward pass exchanges values with the other ranks, which did not run")
        if session.steps.current > self._step + _MOST_FURTHER_PASSES:
            self._trial.give_up("the program made no update")

    def updated(self, optimizer: Optimizer) -> None:
        if self._is_over:
            self._waiting = (self._waiting or set(map(id, self._modules.optimizers))) - {id(optimizer)}
            if not (self._waiting or self._is_scaled):
                self._trial.finish()

    def scale_updated(self) -> None:
        if self._is_over:
            self._waiting = set()
            self._trial.finish()

    @property
    def _is_over(self) -> bool:
        return self._trial.has_begun and self._next >= len(self._passes)

    def _may_begin(self) -> bool:
        """Without a top. Where there is one, a call before it is a trial."""
        top = self._trial.saved["top"]
        return not top or "line" not in top or all(scope_of(own) != top["scope"] for own in self._trial.frames())

    def _step_ended(self) -> None:
        has_moved_on = self._trial.session.steps.current > self._step
        if self._is_over and has_moved_on and (self._waiting is not None or not self._modules.optimizers):
            self._trial.finish()

    def _scopes(self) -> dict[str, Any]:
        return self._trial.files.modules() | variables_of(self._trial.frames()) | self._state.scopes()

    def _draws_now(self) -> dict[str, bytes]:
        return self._state.draws.as_bytes(self._state.draws.now())

    def _sent(self) -> int:
        return sum(self._trial.session.exchanges.counts.values())

    def _prepare(self) -> None:
        """Finds today's generators, and what differs from the saved step. Before that begins, there may be more."""
        if self._trial.has_begun:
            return
        self._state.settle()
        scopes, constants = self._scopes(), {tuple(path): own for path, own in self._trial.saved["constants"]}
        found = [(path, value) for _, path, value in self._inventory.walk(scopes)]
        self._state.add_generators(found)
        digests = ((path, self._inventory.digest(value)) for path, value in found if path in constants)
        differing = {path: own for path, own in digests if own and own != constants[path]}
        others = [path for path, own in differing.items() if is_other_data(constants[path], own)]
        self._new.add(differing, scopes)
        self._stale.add([*self._stale_paths, *others], scopes)
        self._stale_paths = list(dict.fromkeys([*self._stale_paths, *others]))
        holders = (self._inventory.holder_of(path) for path in differing)
        self._findings.has_new_settings |= any(isinstance(holder, Module) for holder in holders)

    def _at_top(self, bound: set[str]) -> None:
        if self._lead is not None:
            self._skipped(self._lead)
        if self._next >= len(self._passes):
            return
        saved, is_fed = self._passes[self._next], bool(self._refetcher.given)
        with self._hidden():
            self._prepare()
            if not self._has_tensors and not self._saved.misfit():
                self._has_tensors = True
                self._saved.put_tensors()
            given = {(self._trial.saved["top"]["scope"], name) for name in bound} if is_fed else set()
            self._put_at_top = self._put_variables(saved, given)
            for name in bound if is_fed else ():
                self._stale.clear(self._trial.frames()[-1], (name,))
            if not is_fed:
                self._state.draws.put(self._saved.draws(saved["draws_before"]))
            self._draws_at_top = self._draws_now()
        self._lines.stretch = self._lead = Stretch()

    def _skipped(self, lead: Stretch) -> None:
        """The pass ended without a call of the model, as under a fix that skips a bad batch."""
        self._lines.stretch, self._lead, self._next, self._trial.has_begun = self._body, None, self._next + 1, True
        self._step = self._trial.session.steps.current
        self._findings.notes.append("Today's code skips the batch.")
        if not (lead.has_edit and self._refetcher.is_direct and self._refetcher.is_exact) or lead.stale:
            self._findings.doubts += [*lead.stale, "the model was not called, so the batch could not be checked"]
        self._findings.has_new_values = True

    def _put_variables(self, saved: Json, given: set[Any]) -> set[Slot]:
        """Of those that a loader has `given`, only the numbers."""
        frames, put = self._trial.frames(), set[Slot]()
        scopes = variables_of(frames)
        for scope in saved["variables"].keys() & scopes.keys():
            for name, tree in saved["variables"][scope].items():
                if (scope, name) not in given or not ("array" in tree or "members" in tree or "lost" in tree):
                    try:
                        assign(
                            frames, scope, name, trees.build(tree, scopes[scope].get(name, MISSING), self._saved.load)
                        )
                        put.add((scope, name))
                    except trees.Unfit:
                        self._stale.add([(scope, name)], scopes)
        return put

    def _begin(self, saved: Json, module: Module | None, arguments: dict[str, Any]) -> None:
        trial, lead, self._lead = self._trial, self._lead, None
        if not self._has_tensors or not trial.has_begun:
            if lead is None:
                self._prepare()
            self._state.settle()
            if reason := self._misfit(module):
                return trial.give_up(reason)
            if not self._has_tensors:
                self._saved.put_tensors()
        if not self._findings.passes:
            self._saved.put_settings()
            if reason := other_shape(saved["arguments"], arguments, trial.saved["first_shapes"], self._saved):
                return trial.give_up(reason)
        self._has_tensors = trial.has_begun = self._is_in_model = True
        self._reconcile(saved, arguments, lead)
        self._state.draws.put(self._saved.draws(saved["draws"]))
        self._lines.stretch, self._next, self._step = self._body, self._next + 1, trial.session.steps.current
        self._findings.passes.append((saved["step"], self._step, trial.session.writer.reserve(0)))
        self._exchanges = self._sent()

    def _misfit(self, module: Module | None) -> str | None:
        wanted, called = self._trial.saved["model"], self._state.name_of(module)
        is_other = wanted and called and wanted != called
        return self._saved.misfit() or (
            f"the saved step begins with {wanted}, and today's with {called}" if is_other else None
        )

    def _reconcile(self, saved: Json, arguments: dict[str, Any], lead: Stretch | None) -> None:
        """Today's values stay only if a change of the user's, and nothing else, can have made them differ."""
        findings, refetcher, scopes = self._findings, self._refetcher, variables_of(self._trial.frames())
        roots = [((_ARGUMENTS, ""), saved["arguments"], arguments)] + [
            ((scope, name), tree, scopes[scope].get(name, MISSING))
            for scope in saved["variables"].keys() & scopes.keys()
            for name, tree in saved["variables"][scope].items()
        ]
        found = [(slot, old, new) for slot, tree, own in roots for _, old, new in self._saved.differences(tree, own)]
        found = [own for own in found if own[0][0] == _ARGUMENTS or lead is None or own[1] is not None]
        now, wanted = self._draws_now(), self._saved.draws(saved["draws"])
        has_same_draws = all(now.get(name) == state for name, state in wanted.items())
        if refetcher.has_drawn and not has_same_draws and refetcher.is_direct:
            findings.doubts.append("today's data set draws other random numbers")
        has_drifted = lead and any(slot in lead.advanced and slot in self._put_at_top for slot, *_ in found)
        is_faithful = (has_same_draws or now == self._draws_at_top) and refetcher.is_exact and not has_drifted
        is_faithful = is_faithful and not (lead.stale if lead else not refetcher.given)
        is_edited = bool(lead and (lead.has_edit or lead.new_settings))
        is_remade = refetcher.is_direct and (is_edited or refetcher.is_repaired)
        if lead is None and refetcher.is_repaired:  # with no top, the variables are still those of the first step
            self._put_variables(saved, set())
            found = [own for own in found if own[0][0] == _ARGUMENTS]
        findings.has_new_settings |= is_edited
        is_kept = is_faithful and (is_edited or refetcher.is_repaired)
        if is_kept and all(
            is_remade or (old is not None and new is not None and are_mostly_same(old, new)) for _, old, new in found
        ):
            if any(old is None or old.ndim for _, old, _ in found):
                findings.has_new_values = True
                findings.notes.append("The model was given what today's code makes of the saved batch.")
            return
        if not is_faithful:
            self._stale.add(self._stale_paths, self._scopes())
        if found:
            is_unfed = bool(self._trial.saved["streams"]) and not refetcher.given  # the data set has another length
            if is_edited or refetcher.is_repaired or (is_unfed and self._trial.edited_lines()):
                findings.masks.append("today's code makes another batch, so the saved one was used, without the edit")
            self._put_variables(saved, set())
            self._put_arguments(saved["arguments"], arguments)

    def _put_arguments(self, tree: Json, arguments: dict[str, Any]) -> None:
        """The call has begun, so each tensor is given the saved one's data."""
        leaves = {path: (leaf, own) for path, leaf, own in trees.leaves(tree, arguments)}
        for path, *_ in list(self._saved.differences(tree, arguments)):
            leaf, own = leaves[path]
            if "array" in leaf and type(own) is Tensor:
                own.data = self._saved.load(leaf).to(own.device, own.dtype)
            elif len(path) == 2 and path[0] == "kwargs" and own is not MISSING and "lost" not in leaf:
                arguments["kwargs"][path[1]] = trees.leaf_value(leaf, self._saved.load)
            else:
                self._findings.doubts.append(f"the model's {trees.spelt(path)} could not be put back")

    def _edit_ran(self) -> None:
        if self._is_in_model and self._findings.edited_at is None:
            self._findings.edited_at = self._trial.session.writer.reserve(0)

    def _conclude(self) -> None:
        findings, session = self._findings, self._trial.session
        findings.doubts += self._body.stale
        findings.has_new_settings |= bool(self._body.new_settings)
        if session.has_harm:  # which ended it
            return
        if not self._is_over:
            findings.doubts.append("the program ended before it had run the saved step")
        elif self._modules.optimizers and self._waiting is None:
            findings.doubts.append("the program ended before the step's update")
        if session.facts["skipped_updates"]:
            findings.doubts.append("the loss scaler skipped the update, so the gradients are still not finite")
