"""Buffers one process's rows, and writes them from a background thread."""

import _thread
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opscope.recording.access import mode_of
from opscope.recording.buffer import EventBuffer
from opscope.recording.layout import write_description
from opscope.recording.locks import RLock
from opscope.recording.masking.masks import masked_facts
from opscope.recording.schema import TABLES
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import GapId

if TYPE_CHECKING:
    from opscope.recording.store import Store

_FLUSH_SECONDS = 0.9
# A batch takes many times its own size to write, so a quick program's are cut short.
_LOOKS_BETWEEN_FLUSHES, _EVENTS_WORTH_A_FLUSH = 9, 22_000
_TYPICAL_EVENT_BYTES = 24
_MOST_BUFFERED_EVENTS, _MOST_UNWRITTEN_ROWS = 56_000, 100_000
_MOST_BUFFERED_BYTES = 32 * 2**20
_RESERVE, _RESERVE_BYTES = ".reserve", 48 * 2**10
_BULKY = ("events", "calls", "tensors")


class _Batch(NamedTuple):
    rows: dict[str, Any]
    facts: dict[str, Any]
    pinned_seqs: set[int]
    pinned_steps: set[int]


class Writer:
    """Callers hold `lock` while they add rows, so that a flush sees each op whole.

    `facts` gives the process's description as of now, and `pins` the events and steps that the budget must spare.
    `on_failure` is told of each error in writing, before `failure` is set. Only what it raises gets out.
    Without a `part`, the rows are held until `write_into` gives one.
    """

    # The native tap reads these where they lie.
    __slots__ = ("__dict__", "__weakref__", "due_from", "event_limit", "events")

    def __init__(
        self,
        part: Path | None,
        budget: int,
        facts: Callable[[], dict[str, Any]],
        pins: Callable[[], tuple[set[int], set[int]]],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.lock = RLock()
        self.io_lock = RLock()
        self._part, self._budget, self._facts, self._pins, self._on_failure = part, budget, facts, pins, on_failure
        self._store: Store | None = None
        self.events = EventBuffer(0)
        self.due_from: int | None = None  # the events from this one on may yet be given their summaries
        self._rows: defaultdict[str, list[Any]] = defaultdict(list)
        self._buffered_bytes = 0
        self.event_limit = max(256, min(_MOST_BUFFERED_EVENTS, budget // (8 * _TYPICAL_EVENT_BYTES)))
        self._sealed: deque[_Batch] = deque()
        self._unwritten: dict[str, list[Any]] = {}
        self._row_counts = dict.fromkeys(TABLES, 0)
        self.failure: str | None = None
        self._closed = threading.Event()
        self._is_started = False
        # Called in the place of a flush while there is no part, and may give one.
        self.when_held_back: Callable[[], None] = lambda: None

    def write_into(self, part: Path) -> None:
        self._part = part
        if self._is_started:
            self.start()

    def start(self) -> None:
        """Begin to write. Left until a framework loads, as pyarrow imports NumPy, which reads the environment once."""
        from opscope.recording.store import Store

        self._is_started = True
        if self._part is None:
            return
        self._store = Store(self._part, self._budget)
        with suppress(OSError):
            # Given back when the disk is full, which leaves room to say so.
            (self._part / _RESERVE).touch(mode_of(self._part) & 0o666)
            (self._part / _RESERVE).write_bytes(bytes(min(_RESERVE_BYTES, self._budget // 32)))
        with suppress(RuntimeError):  # Python is exiting
            # Unknown to `threading`, so a program that joins or counts its threads does not meet it.
            _thread.start_new_thread(self._flush_regularly, ())

    def add(self, table: str, **row: Any) -> None:
        self._rows[table].append(row)
        if table in ("tensors", "calls"):
            self._buffered_bytes += len(row["finite" if table == "calls" else "data"] or ())
            if self._buffered_bytes > min(_MOST_BUFFERED_BYTES, self._budget // 8):
                self.flush()

    def add_event(
        self,
        site: int,
        step: int,
        time: int,
        duration: int | None,
        inputs: tuple[int, ...],
        shape: Sequence[int] | None,
        summary: Summary,
        extra: dict[str, Any] | None,
    ) -> int:
        """Add a row and return its `seq`. The arguments are spelled out, since passing them on with a star is slow."""
        position = self.events.add(site, step, time, duration, inputs, shape, summary, extra)
        seq = self.events.offset + position
        if position >= self.event_limit and self.due_from is None:
            self.flush()
        return seq

    def hold_back(self) -> None:
        """Write no event from the next on, until it is completed or released."""
        if self.due_from is None:
            self.due_from = self.events.offset + len(self.events)

    def complete(self, seq: int, summary: Summary) -> None:
        """Give an event that is held back its summary. Those before it need no more."""
        if self.due_from is not None and seq >= self.due_from:
            self.events.set_summary(seq, summary)
            self.due_from = seq + 1

    def release(self) -> None:
        self.due_from = None
        if len(self.events) > self.event_limit:
            self.flush()

    def reserve(self, count: int) -> int:
        """Set aside the next values of `seq` for a compiled call or for rows that come later, and return the first."""
        return self.events.reserve(count)

    def add_reserved_event(self, seq: int, *row: Any) -> None:
        """Like `add_event`, under a `seq` that was set aside."""
        behind = self.reserve(0) - seq
        self.reserve(-behind)
        try:
            self.add_event(*row)
        finally:
            self.reserve(behind - 1)

    def flush(self) -> None:
        if self._part is None:
            self.when_held_back()
        if (part := self._part) is None:
            return
        with self.lock:
            events = self.events
            batch = _Batch({**self._rows, "events": events}, self._facts(), *self._pins())
            self.events = events.split(len(events) if self.due_from is None else events.position(self.due_from))
            self._sealed.append(batch)
            self._rows, self._buffered_bytes = defaultdict(list), 0
        # Never wait for `lock` while holding `io_lock`: a caller may hold them in the other order.
        with self.io_lock:
            while self._sealed:
                self._write(part, self._sealed[0])  # which a signal's handler may cut short, and the next flush resume
                self._sealed.popleft()

    def close(self) -> None:
        self._closed.set()
        self.due_from = None
        if self._part is not None:
            self._free_reserve()
            self.flush()

    def from_memory(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The description, and the Arrow tables that an answer needs, for when they could not all be written."""
        facts = masked_facts(self._with_gaps(self._facts()))
        with self.io_lock:
            return facts, self._store.spare.tables() if self._store else {}

    def _flush_regularly(self) -> None:
        looks = 0
        while not self._closed.wait(_FLUSH_SECONDS / _LOOKS_BETWEEN_FLUSHES):
            looks += 1
            if looks >= _LOOKS_BETWEEN_FLUSHES or len(self.events) >= _EVENTS_WORTH_A_FLUSH:
                looks = 0
                self.flush()

    def _write(self, part: Path, batch: _Batch) -> None:
        if self._store is not None:
            self._write_tables(self._store, batch)
        rows = {name: count for name, count in self._row_counts.items() if count}
        try:
            write_description(part, {**self._with_gaps(batch.facts), "rows": rows, "updated": time.time()})
        except OSError as error:
            self._fail(error)

    def _with_gaps(self, facts: dict[str, Any]) -> dict[str, Any]:
        gaps = list(facts["gaps"])
        if self.failure:
            gaps.append({"id": GapId.WRITE_FAILED, "text": self.failure, "hides_harm": True})
        if self._store and (step := self._store.retention.dropped_through) is not None:
            text = f"to stay within --max-disk, healthy ops up to step {step} were dropped; their trends remain"
            gaps.append({"id": GapId.OVER_BUDGET, "text": text, "hides_harm": False})
        return {**facts, "gaps": gaps}

    def _write_tables(self, store: "Store", batch: _Batch) -> None:
        from opscope.recording.retention import Pins

        for name in TABLES:
            if rows := batch.rows.get(name):
                waiting = self._unwritten.setdefault(name, [])
                try:
                    table = store.as_table(name, rows)
                except Exception as error:
                    self._fail(error)
                    self._row_counts[name] += len(rows)
                else:
                    waiting.append(table)
                    store.spare.add(name, table)
                del batch.rows[name]
            if self._unwritten.get(name):
                self._append(store, name)
        try:
            store.tidy(Pins(batch.pinned_seqs, batch.pinned_steps))
        except Exception as error:
            self._fail(error)

    def _append(self, store: "Store", name: str) -> None:
        waiting = self._unwritten[name]
        count = sum(map(len, waiting))
        try:
            store.tables[name].append(waiting, self._row_counts[name])
        except Exception as error:
            self._fail(error)
            # The small tables explain everything else, so they wait for the next flush.
            if name not in _BULKY and count < _MOST_UNWRITTEN_ROWS:
                return
        self._row_counts[name] += count
        del self._unwritten[name]

    def _fail(self, error: Exception) -> None:
        self._on_failure(error)
        if self.failure is None:
            self.failure = could_not_write(error)
            if self._store:
                self._store.spare.keeps_recent = True
            self._free_reserve()

    def _free_reserve(self) -> None:
        if self._part is not None:
            with suppress(OSError):
                (self._part / _RESERVE).unlink(missing_ok=True)


def could_not_write(error: Exception) -> str:
    return f"part of the recording could not be written: {getattr(error, 'strerror', None) or error}"
