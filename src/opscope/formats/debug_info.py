"""GraphDebugInfo: the stack at which each node of a graph was created, in a form that travels with a model."""

import linecache
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from google.protobuf.message import DecodeError

from opscope.formats import graph_files, limits, live_graphs, protos
from opscope.formats.owners import owner_of
from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.layout import write_atomically
from opscope.recording.masking.masks import masked_source
from opscope.recording.vocabulary import Owner

DEBUG_FILE = Path("debug", "saved_model_debug_info.pb")
_MOST_FRAMES = 10
_FRAMES_INSIDE = 2

Layout = Literal["both", "ids", "traces"]


class SourceFrame(NamedTuple):
    """One entry of a stack. `function` and `text` are empty where they were not saved."""

    file: str
    line: int
    function: str = ""
    text: str = ""


Stack = tuple[SourceFrame, ...]


class DebugInfo(Mapping[str, Stack]):
    """Maps `node@function` to frames from the outermost in. The top graph's function is empty, and may be left out."""

    def __init__(self, stacks: Mapping[str, Iterable[Sequence[Any]]] | None = None) -> None:
        self._stacks = {_full_key(key): _as_stack(stack) for key, stack in (stacks or {}).items()}

    def __getitem__(self, key: str) -> Stack:
        return self._stacks[_full_key(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stacks)

    def __len__(self) -> int:
        return len(self._stacks)

    def __repr__(self) -> str:
        return f"<DebugInfo of {len(self):,} nodes>"

    @classmethod
    def from_graph(cls, graph: Any) -> "DebugInfo":
        """From a `tf.Graph` or a concrete function, with the functions that it calls, or from (function, op) pairs."""
        stacks = {}
        for function, op in live_graphs.named_ops(graph):
            if op.traceback:
                frames = useful_frames(list(op.traceback), defining_frame([frame.filename for frame in op.traceback]))
                stacks[f"{op.name}@{function}"] = [
                    (frame.filename, frame.lineno, frame.name, linecache.getline(frame.filename, frame.lineno).strip())
                    for frame in frames
                ]
        return cls(stacks)

    @classmethod
    def from_bytes(cls, data: bytes) -> "DebugInfo":
        """From a serialized GraphDebugInfo in either layout."""
        try:
            return from_proto(protos.GraphDebugInfo.FromString(data))
        except DecodeError:
            raise OpscopeError("it is not a GraphDebugInfo, or is corrupt") from None

    @classmethod
    def load(cls, export_dir: str | os.PathLike[str]) -> "DebugInfo":
        """That of a SavedModel. It is empty if the model was saved without any."""
        path = Path(export_dir, DEBUG_FILE)
        if not os.path.lexists(path):
            return cls()
        data = limits.read_whole(path)
        try:
            return cls.from_bytes(data)
        except OpscopeError as error:
            raise limits.naming(path, error) from None

    def to_bytes(self, layout: Layout = "both") -> bytes:
        """A serialized GraphDebugInfo. TensorFlow now writes `ids`, but its Python loader reads only `traces`."""
        if layout not in ("both", "ids", "traces"):
            raise OpscopeError(f"the layout must be 'both', 'ids' or 'traces', not {layout!r}")
        stacks = dict(sorted(self._stacks.items()))
        stack_ids = {stack: at for at, stack in enumerate(dict.fromkeys(stacks.values()), 1)}
        frames = dict.fromkeys(frame for stack in stack_ids for frame in stack)
        files = {file: at for at, file in enumerate(dict.fromkeys(frame.file for frame in frames))}
        fields = {
            frame: protos.FileLineCol(
                file_index=files[frame.file], line=frame.line, func=frame.function, code=masked_source(frame.text)
            )
            for frame in frames
        }
        info: dict[str, Any] = {"files": list(files)}
        if layout != "traces":
            frame_ids = {frame: at for at, frame in enumerate(frames, 1)}
            info["frames_by_id"] = {at: fields[frame] for frame, at in frame_ids.items()}
            info["traces_by_id"] = {
                at: protos.StackTrace(frame_id=map(frame_ids.get, stack)) for stack, at in stack_ids.items()
            }
            info["name_to_trace_id"] = {key: stack_ids[stack] for key, stack in stacks.items()}
        if layout != "ids":
            # TensorFlow's loader fails on a key with a second @, which no node of its own can have.
            info["traces"] = {
                key: protos.StackTrace(file_line_cols=[fields[frame] for frame in reversed(stack)])
                for key, stack in stacks.items()
                if layout == "traces" or key.count("@") == 1
            }
        return bytes(protos.GraphDebugInfo(**info).SerializeToString(deterministic=True))

    def save(self, export_dir: str | os.PathLike[str], layout: Layout = "both") -> Path:
        """Write it where TensorFlow's loader looks in a SavedModel, in place of what is there.

        Saving a model traces its functions anew, so they take the names that they have in it.
        """
        path, info = Path(export_dir, DEBUG_FILE), self
        if file := graph_files.model_file(Path(export_dir)):
            saved = [function for meta in graph_files.meta_graphs(file) for function in meta.graph_def.library.function]
            nodes = {function.signature.name: {node.name for node in function.node_def} for function in saved}
            info = self._renamed(self._counterparts(nodes), keeps_others=True)
        with file_errors("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, info.to_bytes(layout))
        return path

    def renamed(self, functions: Any) -> "DebugInfo":
        """With the function names of the result of `tf.saved_model.load`, or of a mapping from saved to new names.

        A function that it does not have becomes empty.
        """
        if isinstance(functions, Mapping):
            return self._renamed({saved: [new] for saved, new in functions.items()}, keeps_others=False)
        return self._renamed(self._counterparts(live_graphs.loaded_functions(functions)), keeps_others=False)

    def subset(self, nodes: Any) -> "DebugInfo | None":
        """Only what these nodes need, or None if there is no debug info.

        `nodes` is a GraphDef, or holds keys, (function, node) pairs or NodeDefs. A NodeDef that was made from others
        stands for those.
        """
        if not self:
            return None
        listed = [nodes] if isinstance(nodes, str) else getattr(nodes, "node", nodes)
        return DebugInfo({key: self[key] for node in listed for key in keys_of(node) if key in self})

    def _renamed(self, new_names: Mapping[str, list[str]], keeps_others: bool) -> "DebugInfo":
        stacks: dict[str, Stack] = {}
        # The top graph first, so that a node of an unknown function never displaces one of its own.
        for key in sorted(self, key=lambda key: not key.endswith("@")):
            node, function = split_key(key)
            for name in new_names.get(function, [function if keeps_others else ""]):
                stacks.setdefault(f"{node}@{name}", self[key])
        return DebugInfo(stacks)

    def _counterparts(self, theirs: Mapping[str, set[str]]) -> dict[str, list[str]]:
        """For each function, those of a saved or loaded model that are the same code.

        Saving and loading both renumber functions, so one is known by the rest of its name and by its nodes.
        """
        ours: dict[str, dict[str, Stack]] = {}
        for key, stack in self.items():
            node, function = split_key(key)
            ours.setdefault(function, {})[node] = stack
        by_stem: dict[str, list[str]] = {}
        for function in sorted(ours, key=_numbers):
            by_stem.setdefault(_unnumbered(function), []).append(function)
        alike: dict[tuple[str, ...], list[str]] = {}
        for name in sorted(theirs, key=_numbers):
            if candidates := [own for own in (name, function_stem(name)) if own in ours][:1]:
                alike.setdefault(tuple(candidates), []).append(name)
                continue
            candidates = by_stem.get(_unnumbered(name), [])
            missing = {own: len(theirs[name] - ours[own].keys()) for own in candidates}
            closest = tuple(own for own in candidates if missing[own] == min(missing.values()) < len(theirs[name]) / 2)
            alike.setdefault(closest, []).append(name)
        found: dict[str, list[str]] = {}
        for candidates_of, names in alike.items():
            # Twins, such as the branches of two conditionals, are paired in order, and only if that comes out even.
            distinct = {frozenset(_lines(ours[own]).items()): own for own in candidates_of}
            twins = list(candidates_of) if len(distinct) > 1 else list(distinct.values())
            for at, name in enumerate(names) if twins and not len(names) % len(twins) else ():
                found.setdefault(twins[at % len(twins)], []).append(name)
        return found


def _numbers(function: str) -> list[int]:
    return [int(number) for number in re.findall(r"_([0-9]{1,18})", function)]


def _unnumbered(function: str) -> str:
    return re.sub(r"_\d+(?=(_grad)?(_\d+)*$)", "", function.removeprefix("__inference_"))


def _lines(stacks: Mapping[str, Stack]) -> dict[str, SourceFrame | None]:
    centres = {node: defining_frame([frame.file for frame in stack]) for node, stack in stacks.items()}
    return {node: None if at is None else stacks[node][at] for node, at in centres.items()}


def saved_model_traces(export_dir: str | os.PathLike[str]) -> dict[tuple[str, str], list[tuple[str, int, str, str]]]:
    """By (function as saved, node), the frames from the outermost in."""
    return {split_key(key)[::-1]: list(stack) for key, stack in DebugInfo.load(export_dir).items()}


def split_key(key: str) -> tuple[str, str]:
    """The node and the function."""
    node, _, function = _full_key(key).rpartition("@")
    return node, function


def function_stem(name: str) -> str:
    """What a function's name keeps through saving and loading: `f` for `__inference_f_12`."""
    numbered = re.fullmatch(r"__inference_(.*)_\d+", name)
    return numbered[1] if numbered else name


def keys_of(node: Any, function: str = "") -> list[str]:
    """The keys under which a node's stacks are found."""
    if isinstance(node, str):
        return [_full_key(node)]
    if isinstance(node, tuple | list):
        return [f"{node[1]}@{node[0]}"]
    origins = node.experimental_debug_info
    functions = dict(enumerate(origins.original_func_names))
    keys = [f"{name}@{functions.get(at, function)}" for at, name in enumerate(origins.original_node_names)]
    return [*keys, f"{node.name}@{function}"]


def defining_frame(paths: Sequence[str]) -> int | None:
    """The position of the innermost frame of the user's own code, else of a library's."""
    owners = [owner_of(path) for path in paths]
    for owner in (Owner.USER, Owner.LIBRARY):
        if owner in owners:
            return len(owners) - 1 - owners[::-1].index(owner)
    return None


def useful_frames(frames: list[Any], centre: int | None) -> list[Any]:
    """At most ten: the one at `centre`, the two that it called, and then its callers."""
    end = len(frames) if centre is None else min(centre + 1 + _FRAMES_INSIDE, len(frames))
    return frames[max(end - _MOST_FRAMES, 0) : end]


def from_proto(info: Any) -> DebugInfo:
    files, total = list(info.files), 0

    def frame(entry: Any) -> SourceFrame:
        if entry is None or not 0 <= entry.file_index < len(files):
            raise OpscopeError("its debug info is corrupt: a stack names a frame or a file that is not there")
        return SourceFrame(files[entry.file_index], entry.line, entry.func, entry.code)

    def stack(trace: Any) -> Stack:
        nonlocal total
        total += (length := len(trace.frame_id) + len(trace.file_line_cols))
        limits.check(length, limits.STACK_FRAMES, "the number of frames in a stack")
        limits.check(total, limits.TOTAL_FRAMES, "the number of frames in all stacks")
        return tuple(map(frame, list(map(info.frames_by_id.get, trace.frame_id)) or trace.file_line_cols))

    stacks = {key: stack(trace)[::-1] for key, trace in info.traces.items()}  # this layout is innermost first
    by_id = {key: stack(trace) for key, trace in info.traces_by_id.items()}
    if not by_id.keys() >= set(info.name_to_trace_id.values()):
        raise OpscopeError("its debug info is corrupt: a node names a stack that is not there")
    return DebugInfo(dict(sorted((stacks | {key: by_id[at] for key, at in info.name_to_trace_id.items()}).items())))


def _full_key(key: str) -> str:
    return key if "@" in key else f"{key}@"


def _as_stack(frames: Iterable[Sequence[Any]]) -> Stack:
    if isinstance(frames, tuple) and frames and isinstance(frames[0], SourceFrame):
        return frames  # many nodes share one
    return tuple(SourceFrame(*frame) for frame in frames)
