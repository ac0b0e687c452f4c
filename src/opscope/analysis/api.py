"""The Python interface to a recording."""

import functools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import NDArray

from opscope.analysis.info import run_info
from opscope.analysis.inspection import edges, lookup, ops, selection, source, tallies, values
from opscope.analysis.inspection.events import load_values, watch_for
from opscope.analysis.inspection.index import Index, Process, Scope
from opscope.analysis.inspection.results import (
    AnnotatedSource,
    Evaluation,
    Event,
    Feed,
    Graph,
    GraphNode,
    OpCost,
    OpDetail,
    SourceFile,
    StackFrame,
    StepRange,
    TensorDetail,
    Tree,
)
from opscope.analysis.inspection.selection import Selection
from opscope.analysis.results import Finding, RunInfo, Why
from opscope.formats.opening import foreign_source
from opscope.recording.errors import OpscopeError, surprises, without_surprises
from opscope.recording.filters import TensorFilter
from opscope.recording.phrases import suggestion
from opscope.recording.reader import Reader
from opscope.recording.records import Site
from opscope.recording.schema import TABLES

if TYPE_CHECKING:
    import pyarrow

    from opscope.analysis.diff.results import Diff
    from opscope.analysis.locate import Location
    from opscope.analysis.overview.results import Overview
    from opscope.analysis.repro.folder import Repro
    from opscope.formats.debug_info import DebugInfo
    from opscope.formats.tfdbg.export import Exported

# A result of any method that names an event, or the name or `seq` that `find` would take.
Target = Site | str | int


@without_surprises
class Recording:
    """A recording, dump or model on disk. Its methods return what the commands print. See `opscope.open`.

    `**scope` narrows a listing by `step`, `rank` and `phase`, and by the regexes `name`, `exclude`, `op`, `module`
    and `device`, which match from the start. A `target` is a name, a `seq`, or a result that names an event, such as
    `why().origin`. Bad arguments and unreadable files raise `OpscopeError`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with surprises(path):
            self._reader = Reader(path, foreign_source(Path(path)))
        self._index = Index(self._reader)
        self._seen = self._state()

    @property
    def path(self) -> Path | str:
        """The folder, or its URL."""
        return self._reader.path

    @property
    def originals(self) -> list[Path]:
        """The files whose permissions bound those of a report or an export."""
        return self._reader.originals

    def update(self) -> bool:
        """Take in what a running program has written since, reading only the new files. True if there was any."""
        self._reader.refresh()
        if (state := self._state()) == self._seen:
            return False
        self._seen, self._index = state, Index(self._reader)
        return True

    def why(self, *, attempt: int | None = None) -> Why:
        """Where the fault was born, how, and its path to the symptom. By default, in the first attempt that has one."""
        return self._index.why if attempt is None else self._index.why_in(attempt)

    def findings(self, *, attempt: int | None = None) -> list[Finding]:
        """The bugs that make no NaN, if `opscope check` made the recording. `why().checks` says what was looked for."""
        return self.why(attempt=attempt).findings

    def diff(
        self,
        other: "Recording | str | os.PathLike[str]",
        *,
        rtol: float | None = None,
        atol: float | None = None,
        steps: range | None = None,
        rank_a: int | None = None,
        rank_b: int | None = None,
        values: bool = True,
    ) -> "Diff":
        """The first op at which this run, A, and the `other`, B, part.

        Without a tolerance it compares bit for bit, or between two frameworks with the usual one for their dtypes.
        Without `values`, the answer holds no element, range or loss.
        """
        from opscope.analysis.diff.distance import Tolerance
        from opscope.analysis.diff.runs import Run, diff
        from opscope.analysis.overview.redaction import diff_without_values

        if steps is not None and (not steps or steps.step != 1):
            raise OpscopeError(f"steps must be a range of consecutive steps, not {steps!r}")
        tolerance = None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
        other = other if isinstance(other, Recording) else Recording(other)
        compare = functools.partial(diff, Run(self._reader, rank_a), Run(other._reader, rank_b), tolerance, steps)
        return compare() if values else diff_without_values(compare, self._reader, other._reader)

    def run_info(self) -> RunInfo:
        """What ran, and how much of it was recorded."""
        return run_info(self._reader)

    def tensors(
        self,
        *,
        filter: str | TensorFilter | None = None,
        sort_by: str = "timestamp",
        reverse: bool = False,
        **scope: Any,
    ) -> Selection:
        """Every tensor that an op gave. `filter` is a registered name, or a function of (info, value).

        `sort_by` is `timestamp`, `dump_size`, `op_type` or `tensor_name`.
        """
        return selection.select_tensors(self._index, Scope(**scope), filter, sort_by, reverse)

    def events(
        self, begin: int = 0, end: int | None = None, *, rank: int | None = None, attempt: int | None = None
    ) -> Selection:
        """The events of one process with `begin <= seq < end`, including ops that gave no tensor."""
        return selection.select_range(self._index, begin, end, rank, attempt)

    def find(
        self,
        name: str | int,
        *,
        step: int | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        number: int | None = None,
    ) -> Event:
        """The event with a `seq`, or with a name: at `step`, else at the fault's step, else at the last that has it.

        `number` chooses among the runs of one name within a step.
        """
        if isinstance(name, str):
            return lookup.by_name(self._index, name, step, rank, attempt, number)
        return lookup.by_seq(self._index, name, rank, attempt)

    def feeds(self, *, step: int | None = None, rank: int | None = None) -> list[Feed]:
        """The inputs of one step: the root module's arguments, then other tensors that came in from outside."""
        return lookup.feeds(self._index, step, rank)

    def feed(self, name: str, *, step: int | None = None, rank: int | None = None, number: int | None = None) -> Event:
        """One input of a step, by its argument's name or its own."""
        return lookup.feed_named(self._index, name, step, rank, number)

    def value(self, target: Target) -> NDArray[Any] | None:
        """A tensor's values as a read-only array, or None if they were not kept."""
        process, event = self._resolve(target)
        return load_values(process, [event]).get(event.seq)

    def tensor(
        self, target: Target, *, slice: str | None = None, ranges: Sequence[tuple[float, float]] = ()
    ) -> TensorDetail:
        """A tensor with its values and their statistics, after a slice such as `"[0, -2:]"`.

        The elements that lie in one of the `ranges` are marked and counted.
        """
        return values.tensor_detail(*self._resolve(target), slice, ranges)

    def evaluate(self, expression: str, *, step: int | None = None, rank: int | None = None) -> Evaluation:
        """Run a Python expression with `np`, and tensors in backticks. As with `eval`, pass only text you trust."""

        def fetch(text: str) -> tuple[Event, NDArray[Any]]:
            numbered = re.fullmatch(r"(.*:\d+)\[(\d+)\]", text)
            name, number = (numbered[1], int(numbered[2])) if numbered else (text, None)
            event = self.find(name, step=step, rank=rank, number=number)
            if (array := self.value(event)) is None:
                watch = watch_for(self._index.of(event.attempt, event.rank), event.name)
                cure = f"run again with --watch {shlex.quote(watch)}" if watch else "dump in FULL_TENSOR mode"
                raise OpscopeError(f"{event.name} was not kept at step {event.step}; {cure}")
            return event, array.copy()

        return values.evaluate(expression, fetch)

    def op(self, target: Target, *, limit: int | None = 100) -> OpDetail:
        """An op's attributes, outputs and traceback, and up to `limit` each of its neighbours and kept values."""
        return ops.op_info(*self._resolve(target), limit)

    def stack(self, target: Target) -> list[StackFrame]:
        """The stack at which an op was created, from the outermost frame in."""
        return ops.stack(*self._resolve(target))

    def history(self, target: Target, *, points: int | None = None) -> list[StepRange]:
        """A tensor's range and health in each step, or in about `points` spans of steps."""
        process, event = self._resolve(target)
        return ops.history(process, event.name, points)

    def tree(
        self,
        target: Target,
        direction: Literal["inputs", "outputs"],
        *,
        depth: int = 1,
        control: bool = False,
        whole_op: bool = True,
        limit: int | None = None,
    ) -> Tree:
        """What an op was computed from, or what was computed from it. Without `whole_op`, from this output alone.

        `control` adds the control edges of compiled graphs, and `limit` is the most rows.
        """
        if direction not in ("inputs", "outputs"):
            raise OpscopeError(f"the direction must be 'inputs' or 'outputs', not {direction!r}")
        process, event = self._resolve(target)
        roots = lookup.outputs_of(process, event) if whole_op else [event]
        return edges.tree(process, roots, direction, depth, control, limit)

    def names(self) -> list[str]:
        """The name of every tensor, and of every op that gave none, in order of first use."""
        return self._index.names()

    def source_files(self, *, path: str | None = None, **scope: Any) -> list[SourceFile]:
        """The snapshotted files whose path matches the regex `path`, the user's own first."""
        return source.source_files(self._index, path, Scope(**scope))

    def source_lines(self, host: str, path: str) -> list[str]:
        """A file as it was on `host` at run time, without line ends. It is empty if it could not be read then."""
        return source.source_lines(self._index, host, os.fspath(path))

    def source(self, path: str, *, tensors: bool = False, most: int | None = None, **scope: Any) -> AnnotatedSource:
        """A file, by its path or a unique end of it, with up to `most` ops (or `tensors`) on each line."""
        return source.annotate(self._index, os.fspath(path), Scope(**scope), tensors, most)

    def profile(
        self,
        *,
        file: str | None = None,
        lines: range | None = None,
        time: tuple[float, float] | None = None,
        sort_by: str = "start_time",
        reverse: bool = False,
        **scope: Any,
    ) -> list[OpCost]:
        """The total time of each op that was timed. `file` is a regex, and `time` a closed range of nanoseconds.

        `sort_by` is `node`, `op_type`, `start_time`, `op_time`, `exec_time` or `line`.
        """
        within = Scope(**scope)
        return tallies.profile(self._index.processes(within.rank), within, file, lines, time, sort_by, reverse)

    def graphs(self) -> list[Graph]:
        """The compiled graphs. Eager code has none."""
        return [Graph(**row) for row in self._reader.query("SELECT * FROM graphs ORDER BY attempt, rank, id")]

    def graph_nodes(self, graph: Graph, begin: int = 0, end: int | None = None) -> list[GraphNode]:
        """The nodes of a graph with `begin <= position < end`."""
        return ops.graph_nodes(self._index.of(graph.attempt, graph.rank), graph.id, begin, end)

    def debug_info(self) -> "DebugInfo":
        """The stack of each op as GraphDebugInfo. For a model it is what was saved, and may be empty."""
        from opscope.analysis.locate import debug_info

        return debug_info(self._index)

    def locate(self, text: str) -> list["Location"]:
        """Where a node was created, or each node that an error message names."""
        from opscope.analysis.locate import locate

        return locate(self._index, text)

    def export(
        self,
        directory: str | os.PathLike[str],
        *,
        to: Literal["tfdbg2"] = "tfdbg2",
        steps: range | None = None,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> "Exported":
        """Write one process into a new folder, as a dump for TensorBoard. By default it is that of the fault."""
        from opscope.formats.tfdbg.export import export

        if to != "tfdbg2":
            raise OpscopeError(f"cannot export to {to!r}; the only format is 'tfdbg2'")
        if not (processes := self._index.processes(rank, attempt)):
            raise OpscopeError("there is nothing to export: no process has written to the recording")
        return export(self._reader, processes[0].part, Path(directory), steps)

    def repro(self, directory: str | os.PathLike[str]) -> "Repro":
        """Write `repro.py` and its data into a folder: the op that made the fault, alone. See docs/repro.md."""
        from opscope.analysis.repro.folder import write_repro

        return write_repro(self._index, Path(directory))

    def overview(
        self, *, rank: int | None = None, values: bool = True, along: Sequence[Site] | None = None, share: float = 1.0
    ) -> "Overview":
        """What a report draws. The ops `along` replace the fault's path, and `share` scales the limits on its size."""
        from opscope.analysis.overview.survey import overview

        return overview(self._index, rank, along, values, share)

    def sql(self, query: str, *, limit: int | None = None) -> "pyarrow.Table":
        """The result of one DuckDB query. It can read the recording's tables, and can write nothing."""
        return self._reader.users_query(query, limit)

    def table(self, name: str) -> "pyarrow.Table":
        """A whole table of docs/format.md, over all processes."""
        if name not in TABLES:
            raise OpscopeError(f"no table is named {name!r}; {suggestion(name, TABLES, 'try SHOW TABLES in sql')}")
        return self.sql(f"SELECT * FROM {name}")

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r})"

    def _resolve(self, target: Target) -> tuple[Process, Event]:
        if isinstance(target, Event):
            event = target
        elif isinstance(target, Site):
            event = self.find(target.seq, rank=target.rank, attempt=target.attempt)
        else:
            event = self.find(target)
        return self._index.of(event.attempt, event.rank), event

    def _state(self) -> list[object]:
        """All that a reader can see, less the time stamp that an idle writer keeps renewing."""
        parts = self._reader.parts
        return [(part.folder, part.segments, part.facts | {"updated": None}, part.read_value) for part in parts]
