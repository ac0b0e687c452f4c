"""One recording in progress: what every adapter writes through, from its start to its ending."""

import functools
import itertools
import os
import platform
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Protocol

from opscope.capture.exchanges import Exchanges
from opscope.capture.failures import absorb, in_one_line, pass_on_signal
from opscope.capture.lineage import Flow, Lineage, TaintSource
from opscope.capture.membership import Membership
from opscope.capture.observers import Observer
from opscope.capture.options import Options
from opscope.capture.scene import Scene
from opscope.capture.scenes import Scenes
from opscope.capture.schedule import Schedule
from opscope.capture.sites import Site, Sites
from opscope.capture.sources import Sources, known_sources
from opscope.capture.stacks import Stacks
from opscope.capture.step_log import StepLog
from opscope.capture.steps import Steps
from opscope.capture.stop import Rollback, Stopper, is_cleaning_up
from opscope.capture.watches import matched_nothing, not_replayed
from opscope.recording.layout import PART_NAME, claim_part
from opscope.recording.printable import printable
from opscope.recording.version import __version__
from opscope.recording.vocabulary import Ending, GapId, Harm
from opscope.recording.writer import Writer, could_not_write

if TYPE_CHECKING:
    from opscope.capture.rules.harm import Incident

_MOST_GAPS = 50
_MOST_HARMS = 50
_LARGEST_WATCHED = 2**29
_WHEN_NOT_HOOKED = "upgrade opscope or use a release that it supports, and check with `opscope doctor`"


class Adapter(Protocol):
    """It is made from the session and an `ExitStack`, on which it puts whatever takes a hook out again."""

    def step_began(self) -> None:
        """A step has ended and the next begins. This may be called from within an op."""

    def step_marked(self) -> None:
        """The program's own code marked a step by hand."""

    def unobserved(self) -> AbstractContextManager[None]:
        """Within it, what this thread does with the framework is not recorded."""

    def roll_back(self) -> Rollback:
        """The program is being stopped: put back the state that the failing step made non-finite."""

    def finish(self, failure: BaseException | None) -> None:
        """Make the last checks. `failure` is what ended the program, if it failed."""


def warn(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # the program may have closed or removed stderr
        sys.stderr.write(f"opscope: {printable(text)}\n")
        sys.stderr.flush()


class Session:
    """`caller` is the frame that starts the recorded code: the runner's (`is_launcher`), or the user's own.

    It writes nothing until it has taken a part of the recording `folder`.
    """

    # The native tap reads these where they lie.
    __slots__ = ("__dict__", "__weakref__", "is_in_window", "is_sampled", "needs_attention", "observers", "op_count")

    active: "Session | None" = None

    def __init__(
        self,
        folder: Path,
        options: Options,
        command: list[str],
        caller: FrameType,
        *,
        is_launcher: bool,
        outer_calls: Sequence[tuple[CodeType, int]] = (),
    ) -> None:
        self.folder, self.options, self.is_launcher = folder, options, is_launcher
        self._known_sources = known_sources(command, caller)
        self.adapters: list[Adapter] = []
        self.observers: list[Observer] = []
        # Entered with `opscope.allow()`, for an adapter that must find the block again in code that runs later.
        self.allowance_marks: list[Callable[[], AbstractContextManager[object]]] = []
        self.attempt = self.rank = 0
        self.job: str | None = None  # until it has a part
        self.needs_part: Callable[[], None] = lambda: None  # there is something to write, and it has none
        self.has_run_model = False
        self.is_under_command = False  # another process was given the options
        self.is_open = True
        self.needs_attention = False
        self.is_in_window = options.covers(0)
        self._samples = Schedule()
        self.is_sampled = self._takes_sample()  # the checks get more facts of this step
        self.when_at_fault: list[Callable[[], None]] = []
        self.when_stopping: list[Callable[[], None]] = []
        self.step_savers: list[Callable[[int], None]] = []  # each is given the step that failed
        self._step_to_save: int | None = None
        self.outside_ending: Ending | None = None  # the rest of its job has decided how it ends
        self.has_ranks = False  # it has started processes that record themselves
        self.harm_count = 0
        self.op_count = 0
        self.check_count = 0  # of guard mode, which records ops only in a replay
        self.graph_ids = itertools.count()
        self.rewritten_graphs: dict[str, Any] = {}
        self.started = time.perf_counter_ns()
        self.thread = threading.main_thread() if is_launcher else threading.current_thread()
        self.stopper = Stopper(self.thread)
        self.facts: dict[str, Any] = {
            "command": command,
            "directory": os.getcwd(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": time.time(),
            "versions": {"opscope": __version__, "python": platform.python_version()},
            "options": {**vars(options), "watch": [str(watch) for watch in options.watch]},
            "framework": None,
            "settings": {},
            "skipped_updates": 0,
            "alarms": [],
            "ending": None,
            "error": None,
        }
        self.hooks = ExitStack()  # takes them out again
        self._gaps: dict[Hashable, dict[str, Any]] = {}
        self._harms_seen: set[tuple[Harm, Hashable, bool]] = set()
        self._fault_steps: set[int] = set()
        self._has_rolled_back = False
        self._thread_to_end: int | None = None  # which has made the steps of --stop-after
        self._news: deque[Callable[[], object]] = deque()
        self.writer = Writer(None, options.max_disk, self._describe, self._pins, self._write_failed)
        self.writer.when_held_back = self._ask_for_part
        self.lock = self.writer.lock
        self.sources = Sources(self.writer, self._note_edit)
        self.stacks = Stacks(self.writer, self.sources, caller if is_launcher else None)
        self.sites = Sites(self.writer, options.watch, is_detailed=options.detail == "stats")
        self.lineage = Lineage(self.writer, options.max_disk)
        self.scenes = Scenes(self.writer, self.stacks, self.lineage, self.thread.ident, options.max_disk)
        self.lineage.take_scene = self._take_scene
        self.exchanges = Exchanges(self.writer, self.lineage)
        self.steps = Steps(outer_calls, self._step_began)
        self.step_log = StepLog(self.writer, self.now)
        _watch_forks()
        Session.active = self

    @property
    def part(self) -> Path:
        return self.folder / f"attempt-{self.attempt}.rank-{self.rank}"

    @property
    def is_rank(self) -> bool:
        return "world_size" in self.facts

    def take_part(self, member: Membership | None) -> None:
        """As a rank, or else in an attempt of its own."""
        rank, _, job = member or (0, 1, os.urandom(8).hex())
        with self.lock:
            part = claim_part(self.folder, rank, joins=True, job=job, sources=self._known_sources)
            self.job, (self.attempt, self.rank) = job, map(int, PART_NAME.findall(part.name)[0])
            self.facts.update({"world_size": member.world_size} if member else {})
            self.sources.copy_into(part)
            self.writer.write_into(part)
        self.writer.flush()

    def _ask_for_part(self) -> None:
        with self.lock:
            if self.job is None and self.is_open:
                self.needs_part()

    def attach(self, framework: str, make_adapter: Callable[["Session", ExitStack], Adapter]) -> None:
        """Start recording a framework that the program has imported. A failure is a gap, and leaves no hook behind."""
        undo = self.hooks.enter_context(ExitStack())  # to which an adapter adds as the program imports more
        try:
            if self.facts["framework"] is None:
                self.writer.start()
                self.facts["framework"] = framework
            self.adapters.append(make_adapter(self, undo))
        except Exception as error:
            undo.close()
            absorb(error)
            named = f"{framework} {getattr(sys.modules.get(framework), '__version__', '')}".strip()
            warn(f"{named} could not be hooked, and runs unrecorded.")
            self.not_hooked(f"{named} could not be hooked ({in_one_line(error)}); {_WHEN_NOT_HOOKED}")

    def not_hooked(self, text: str) -> None:
        self.gap(GapId.NOT_HOOKED, text, hides_harm=True)
        self._ask_for_part()

    @property
    def has_unhooked_framework(self) -> bool:
        return any(gap["id"] == GapId.NOT_HOOKED for gap in self._gaps.values())

    @contextmanager
    def feature(self, framework: str, what: str, *, hides_harm: bool) -> Iterator[None]:
        """Around the use of a private name that only `what` needs. On a release without it, only that is lost."""
        try:
            yield
        except (ImportError, AttributeError) as error:
            pass_on_signal(error)
            text = f"{what} cannot be recorded on {framework} {self.facts['versions'].get(framework)}: {error}"
            self.gap(GapId.MISSING_FEATURE, text, hides_harm=hides_harm, key=(framework, what))

    def uses(self, framework: str) -> None:
        """The program runs a model in this framework. Others may only have been imported, or feed it data."""
        self.facts["framework"] = framework

    def model_ran(self, framework: str) -> None:
        """By its first step the program has made its imports."""
        self.has_run_model = True
        self.uses(framework)
        self.sources.read_imported()
        self._ask_for_part()

    def now(self) -> int:
        return time.perf_counter_ns() - self.started

    def gap(self, id: GapId, text: str, *, hides_harm: bool, warns: bool = False, key: Hashable = None) -> None:
        """Note, once for each `key` or text, something that was not captured."""
        key = key or text
        with self.lock:
            if key in self._gaps or (len(self._gaps) >= _MOST_GAPS and not hides_harm):
                return
            if len(self._gaps) < 2 * _MOST_GAPS:
                self._gaps[key] = {"id": id, "text": text, "hides_harm": hides_harm}
        if warns:
            warn(text)

    @contextmanager
    def bookkeeping(self, doing: str) -> Iterator[None]:
        """Holds the lock, and turns a failure of ours into a gap."""
        try:
            with self.lock:
                yield
        except Exception as error:
            self.failed(doing, error)

    def failed(self, doing: str, error: Exception) -> None:
        """A failure of ours. Only the first is shown."""
        absorb(error)
        is_first = not any(gap["id"] == GapId.INTERNAL_ERROR for gap in self._gaps.values())
        text = f"could not record {doing}, first at step {self.steps.current} ({in_one_line(error)})"
        self.gap(GapId.INTERNAL_ERROR, text, hides_harm=True, warns=is_first, key=("failed", doing))

    def harm(self, incident: "Incident") -> None:
        """Record harm. If it ends the run, the next `run_pending` does so."""
        kind, flow, (seq, site), step, stops, target = incident
        key = kind, flow.source.key, stops
        is_first_fault = stops and not self._fault_steps
        if key in self._harms_seen or (self.harm_count >= _MOST_HARMS and not is_first_fault):
            return
        self._harms_seen.add(key)
        self.write_history(flow)
        self.exchanges.write_held()
        self.step_log.write(before=step)
        self.writer.add(
            "harms", id=self.harm_count, kind=kind, seq=seq, site=site.id, step=step, flow=flow.id, stops=stops,
            target=target,
        )  # fmt: skip
        if is_first_fault or (kind == Harm.LOSS and not self.harm_count):
            self._step_to_save = step
        self.harm_count += 1
        if is_first_fault:
            self._fault_steps = {step, flow.birth.step}
            self.stop_for_harm()
        self.writer.flush()

    def write_history(self, flow: Flow) -> None:
        """With the batch and the state that its births met."""
        self.lineage.write(flow)
        with self.bookkeeping("the failing batch"):
            for member in self.scenes.write(flow):
                text = f"the batch's {member.name} is too large to keep within --max-disk"
                self.gap(GapId.BATCH_NOT_KEPT, text, hides_harm=False)

    def _take_scene(self) -> Scene | None:
        with self.bookkeeping("the batch and the names of the state"):
            return self.scenes.take()
        return None

    def stop_for_harm(self) -> None:
        self._ask_for_part()
        for listener in self.when_at_fault:
            listener()
        if takers := [observer for observer in self.observers if observer.takes_fault()]:
            self.tell(takers[0].fault_found)
        elif not self.options.keep_going:
            self.stop()

    def stop(self) -> None:
        """Unwind the program, and this thread, at their next `run_pending`."""
        was_stopping = self.is_stopping
        self.stopper.request()
        self.needs_attention = True
        for listener in () if was_stopping else self.when_stopping:
            listener()

    @property
    def is_stopping(self) -> bool:
        return self.stopper.is_stopping

    def flush_final(self, ending: Ending) -> None:
        """Write all that there is, as the process may be ended without another chance. Any thread may call this."""
        with self.lock:
            self.exchanges.write_held()
            self.step_log.write()
            self.facts["ending"] = self.facts["ending"] or ending
        self.writer.flush()

    def note_launch(self, *, failed_by_itself: bool = False) -> None:
        self.has_ranks = True
        self.facts["only_launched"] = not (self.steps.has_begun or self.has_harm or failed_by_itself)

    @property
    def has_harm(self) -> bool:
        return bool(self.harm_count or self.facts["alarms"])

    @property
    def has_fault(self) -> bool:
        return bool(self._fault_steps)

    @property
    def fault_step(self) -> int:
        return max(self._fault_steps, default=self.steps.current)

    def has_reported(self, source: TaintSource) -> bool:
        return any(key == source.key for _, key, _ in self._harms_seen)

    def keep(
        self,
        site: Site,
        seq: int,
        shape: Sequence[int],
        size: int,
        raw: Callable[[], tuple[str, bytes]],
        step: int | None = None,
    ) -> None:
        """Store a watched value of `size` bytes, by default of this step. `raw` gives its dtype and data."""
        limit = min(_LARGEST_WATCHED, self.options.max_disk // 2)
        if size > limit:
            return self.not_kept(site, f"is larger than {limit} bytes")
        dtype, data = raw()
        step = self.steps.current if step is None else step
        self.writer.add("tensors", seq=seq, step=step, dtype=dtype, shape=shape, data=data)

    def not_kept(self, site: Site, reason: str) -> None:
        self.gap(
            GapId.WATCH_NOT_KEPT,
            f"the watched tensor {site.name} {reason}, and was not kept",
            hides_harm=False,
            warns=True,
        )

    def log_step(self, loss: float | None) -> None:
        self.step_log.loss(self.steps.current, loss)

    def tell(self, news: Callable[[], object]) -> None:
        """Have the next `run_pending` call an observer, once the lock is released and the op is whole."""
        self._news.append(news)
        self.needs_attention = True

    def run_pending(self, *, trains: bool = False) -> None:
        """Call observers, and unwind the program if that is due. Their exceptions are the program's own.

        A stop waits while the program is cleaning up, unless it `trains` here: a backward pass or an update is next.
        """
        if not self.needs_attention:
            return
        self.needs_attention = self.is_stopping or self._thread_to_end is not None
        self._call_observers()
        if self._thread_to_end == threading.get_ident() and not self.is_stopping:
            self.facts["stopped_after"], self.is_in_window, self._thread_to_end = self.options.stop_after, False, None
            raise SystemExit(0)
        if self.is_stopping and not self._has_rolled_back and threading.get_ident() == self.thread.ident:
            self._roll_back()
        if self.stopper.is_due(trains=trains) and (trains or not is_cleaning_up()):
            self._roll_back()
            stop = self.stopper.take()
            self.is_in_window &= not self.stopper.has_stopped_program
            raise stop

    def program_ended(self) -> None:
        """Its exit handlers come next. They too may write a checkpoint."""
        if self.stopper.is_due(trains=False):
            self._roll_back()
        self.stopper.has_program_ended = True

    def _roll_back(self) -> None:
        self._has_rolled_back = True
        for adapter in self.adapters:
            with self.bookkeeping("the state at the stop"), adapter.unobserved():
                restored, spoilt = adapter.roll_back()
                for fact, names in (("restored", restored), ("spoilt", spoilt)):
                    self.facts[fact] = list(dict.fromkeys([*self.facts.get(fact, ()), *names]))
        self.save_step()

    def save_step(self) -> None:
        """For `opscope retry`, if there has been harm. The state must be as that step found it."""
        step, self._step_to_save = self._step_to_save, None
        if step is not None:
            with ExitStack() as hidden:
                for adapter in self.adapters:
                    hidden.enter_context(adapter.unobserved())
                for save in self.step_savers:
                    save(step)

    def quit(self, reason: str) -> None:
        """Stop the program at the next `run_pending`, though no harm calls for it."""
        self.gap(GapId.QUIT, reason, hides_harm=True)
        self.stopper.status = 1
        self.stop()

    def _call_observers(self) -> None:
        if self._news:
            with ExitStack() as hidden:
                for adapter in self.adapters:
                    hidden.enter_context(adapter.unobserved())
                while self._news:
                    self._news.popleft()()

    def close(self, failure: BaseException | None) -> None:
        """End the recording. `failure` is what the program raised, if anything."""
        if not self.is_open:
            return
        is_clean_exit = isinstance(failure, SystemExit) and failure.code in (0, None)
        imposed = Ending.STOPPED if self.is_stopping else self.outside_ending
        for adapter in self.adapters:
            with self.bookkeeping("the last checks"):
                adapter.finish(None if is_clean_exit or imposed else failure)
        if self.is_stopping and not self._has_rolled_back:  # a notebook goes on with this state
            self._roll_back()
        self.save_step()
        if not self.harm_count:
            self.lineage.write_loose_ends()
        with self.lock:
            self.exchanges.write_held()
        with self.bookkeeping("the last step"):
            self.step_log.write()
        self.detach()
        self._note_what_was_left_out()
        self.facts["only_launched"] = self.facts.get("only_launched", False) and not self.has_harm
        if self.has_unhooked_framework:  # which may have computed, whatever else the process did
            self.facts.update(only_launched=False, unhooked=not self.has_run_model)
        if imposed:
            self.facts["ending"] = imposed
        elif failure is None or isinstance(failure, SystemExit):
            self.facts["ending"] = Ending.FINISHED
        else:
            described = traceback.TracebackException.from_exception(failure, lookup_lines=False)
            described.__notes__ = None  # or the last line would be a note
            error_line = [*described.format_exception_only()][-1].strip().partition("\n")[0]
            self.facts.update(
                ending=Ending.EXCEPTION, error=self.sources.masked(error_line, self.facts["command"])[:300]
            )
        self.writer.close()
        if failure is None and self.steps.count > self.steps.current:
            for observer in self.observers:
                self.tell(functools.partial(observer.step_ended, self.steps.current))
        self._call_observers()

    def detach(self) -> None:
        self.is_open = self.is_in_window = False
        Session.active = None
        self.hooks.close()

    def _note_what_was_left_out(self) -> None:
        options, count = self.options, self.steps.count
        if options.first_step or (options.end_step is not None and count > options.end_step):
            window = f"{options.first_step or ''}:{options.end_step or ''}"
            self.gap(GapId.OUTSIDE_STEPS, f"steps outside --steps {window} were not checked", hides_harm=True)
        elif not (self.op_count or self.check_count or self.has_ranks or self.has_unhooked_framework):
            self.gap(
                GapId.NO_OPS,
                "no PyTorch, TensorFlow or JAX op ran in this process, so nothing was checked",
                hides_harm=True,
            )
        for watch in self.sites.unmatched_watches if self.job else ():
            is_unreplayed = options.guards and not self.has_harm
            warn(not_replayed(watch) if is_unreplayed else matched_nothing(watch, self.sites.names))

    def _write_failed(self, error: Exception) -> None:
        pass_on_signal(error)
        if self.writer.failure is None:
            warn(f"{could_not_write(error)}. The program goes on.")

    def _note_edit(self, path: str) -> None:
        self.gap(
            GapId.SOURCE_EDITED,
            f"{path} was edited after its import, so its lines are not shown",
            hides_harm=False,
        )

    def _step_began(self) -> None:
        has_ended = self.stopper.has_stopped_program or "stopped_after" in self.facts
        self.is_in_window = self.options.covers(self.steps.current) and not has_ended
        if self.steps.current == self.options.stop_after:
            self._thread_to_end, self.needs_attention = threading.get_ident(), True
        self.is_sampled = self._takes_sample()
        for adapter in self.adapters:
            adapter.step_began()
        self.scenes.step_began()
        for observer in self.observers:
            self.tell(functools.partial(observer.step_ended, self.steps.current - 1))

    def _takes_sample(self) -> bool:
        return self.options.checks and self.is_in_window and self._samples.is_due()

    def outcome(self) -> dict[str, Any]:
        """As much of its description as the exit status depends on, which may not have reached the disk."""
        return self.facts | {"rows": {"harms": self.harm_count}}

    def _describe(self) -> dict[str, Any]:
        steps = self.facts.get("stopped_after", self.steps.count)
        counts = {"ops": self.op_count, "steps": steps if self.op_count or self.check_count else 0}
        return {**self.facts, **counts, "exchanges": dict(self.exchanges.counts), "gaps": list(self._gaps.values())}

    def _pins(self) -> tuple[set[int], set[int]]:
        return self.lineage.pinned_seqs(), self._fault_steps


@functools.cache
def _watch_forks() -> None:
    """A forked child is no part of its parent's session. The fork waits for a write in progress."""
    held: list[Session] = []

    def before() -> None:
        if session := Session.active:
            session.writer.io_lock.acquire()
            held.append(session)

    def in_parent() -> None:
        if held:
            held.pop().writer.io_lock.release()

    def in_child() -> None:
        if held:
            held.pop().detach()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
