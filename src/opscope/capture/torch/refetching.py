"""Gives a retried step the saved batches of its loaders, made anew by today's data set where that is sound."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from opscope.capture.retry import trees
from opscope.capture.retry.inventory import Inventory
from opscope.capture.retry.likeness import are_mostly_same
from opscope.capture.retry.tracing import Lines, Stretch
from opscope.capture.retry.trees import Json
from opscope.capture.retry.trial import Trial
from opscope.capture.torch import private
from opscope.capture.torch.named_state import NamedState
from opscope.capture.torch.passes import stream_of
from opscope.capture.torch.saved_state import SavedState, other_shape


class Refetcher:
    def __init__(
        self,
        trial: Trial,
        lines: Lines,
        state: NamedState,
        saved: SavedState,
        scopes: Callable[[], dict[str, Any]],
        hidden: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.given = Counter[str]()
        self.is_exact = True  # each batch so far is the saved one, or is what a fix has made of it
        self.is_repaired = self.has_drawn = False
        self._trial, self._lines, self._state, self._saved = trial, lines, state, saved
        self._scopes, self._hidden = scopes, hidden

    @property
    def is_direct(self) -> bool:
        """Each pass takes the one batch that was fetched just before it."""
        return bool(self.given) and all(self._trial.saved["streams"][key]["is_direct"] for key in self.given)

    def batch_for(self, iterator: Any, batch: Any, index: Any, prepare: Callable[[], None]) -> tuple[Any, Any]:
        stream = self._trial.saved["streams"].get(key := stream_of(iterator))
        if stream is None or self.given[key] >= len(stream["batches"]):
            return batch, index
        saved = stream["batches"][self.given[key]]
        with self._hidden():
            prepare()
            if not self.given[key] and (why := other_shape(saved["tree"], batch, stream["first_shapes"], self._saved)):
                self._trial.give_up(why)
                return batch, index
            self.given[key] += 1
            self._state.draws.put(before := self._saved.draws(saved["draws"]))
        if saved["index"] is not None and private.has_indices(iterator):
            self._lines.stretch = stretch = Stretch()
            batch = private.fetch_again(iterator, saved["index"])
            self._lines.stretch = None
            with self._hidden():
                is_good = self._is_good(iterator, saved, batch, stretch, before)
                if private.has_workers(iterator):  # whose draws are their own
                    self._state.draws.put(before)
            if is_good:
                return batch, saved["index"]
        else:
            self.is_exact &= all(leaf for _, leaf, _ in trees.leaves(saved["tree"], None))
            if self._trial.edited_lines():
                self._trial.findings.notes.append("The batch is the saved one, so a fix in the data set had no effect.")
        with self._hidden():
            try:
                return trees.build(saved["tree"], batch, self._saved.load), saved["index"]
            except trees.Unfit:
                self.is_exact = False
                return batch, index

    def _is_good(self, iterator: Any, saved: Json, batch: Any, stretch: Stretch, before: dict[str, bytes]) -> bool:
        """A batch that differs is a repair only if it has the same examples, and neither chance nor a count made it."""
        findings, draws = self._trial.findings, self._state.draws
        found = list(self._saved.differences(saved["tree"], batch))
        if all(old is None for _, old, _ in found):  # the same, as far as it was kept
            self.is_exact &= not found
            return True
        after = draws.as_bytes(draws.now())
        has_drawn = any(after.get(name, state) != state for name, state in before.items())
        alike = [old is not None and new is not None and are_mostly_same(old, new) for _, old, new in found]
        arrays = sum("array" in leaf for _, leaf, _ in trees.leaves(saved["tree"], None))
        is_remade = stretch.has_edit and not has_drawn and (any(alike) or arrays > len(found))
        is_sound = not (stretch.stale or (has_drawn and private.has_workers(iterator)))
        if (all(alike) or is_remade) and is_sound and self._is_repeatable(iterator, saved, batch, before):
            self.is_repaired = findings.has_new_values = True
            self.has_drawn |= has_drawn
            findings.notes.append("Today's data set gives other values for the same examples, and those were used.")
            return True
        if stretch.has_edit or (stretch.new_settings and not has_drawn):
            findings.masks.append("today's data set gives another batch, so the saved one was used, without the edit")
        return False

    def _is_repeatable(self, iterator: Any, saved: Json, batch: Any, before: dict[str, bytes]) -> bool:
        inventory = Inventory(self._trial.files, self._state)
        scopes = self._scopes() | {"loader": {"dataset": private.dataset_of(iterator)}}
        iterators = {path for path, value in inventory.take(scopes) if hasattr(type(value), "__next__")}
        self._state.draws.put(before)
        again = private.fetch_again(iterator, saved["index"])
        pairs = zip(trees.leaves(saved["tree"], batch), trees.leaves(saved["tree"], again), strict=True)
        numbers = [[self._state.numbers_of(own) for *_, own in pair] for pair in pairs]
        is_same = all(one is None or one.tobytes() == other.tobytes() for one, other in numbers)
        return is_same and iterators.issuperset(inventory.compare(scopes)[0])
