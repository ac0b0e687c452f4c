"""The names and the contents of the files in a tfdbg v1 dump."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from opscope.formats import limits, protos
from opscope.formats.tensor_protos import Malformed, unpack
from opscope.formats.tfdbg import measures
from opscope.formats.tfdbg.measures import UNMEASURED, Measure

DEVICE_PREFIX = "_tfdbg_device_"
_TENSOR_FILE = re.compile(r"(.+)_([0-9]{1,9})_([A-Za-z0-9]+)_([0-9]{1,16})(?:-([0-9]{1,9}))?", re.DOTALL)
_DEBUG_NODE = ("__copy_", "__dbg_")


class TensorFile(NamedTuple):
    """`time` is in microseconds, and `repeat` orders files of the same time."""

    time: int
    repeat: int
    node: str
    slot: int
    debug_op: str


def parse_name(relative_path: str) -> TensorFile | None:
    """From a path within a device's folder. A node's name may hold anything, so the rest is taken from the right."""
    match = _TENSOR_FILE.fullmatch(as_text(relative_path))
    if match is None or match[1].endswith("/"):
        return None
    return TensorFile(int(match[4]), int(match[5] or 0), match[1], int(match[2]), match[3])


def as_text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def device_name(folder: str) -> str:
    """`/job:a_b/device:CPU:0` for `_tfdbg_device_,job_a_b,device_CPU_0`."""
    pieces = [piece.replace("_", ":", 1) for piece in as_text(folder).removeprefix(DEVICE_PREFIX).split(",")]
    return "/".join(re.sub(r"^(device:.*)_(\d+)$", r"\1:\2", piece) for piece in pieces)


def files_under(folder: Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each regular file, with its path from `folder`. Links to folders are not followed."""
    limits.check(prefix.count("/"), limits.NESTING, "the depth of name scopes")
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from files_under(Path(entry), f"{prefix}{entry.name}/")
        elif entry.is_file():
            yield prefix + entry.name, entry


def read_event(path: Path) -> Any:
    try:
        return protos.Event.FromString(limits.read_whole(path))
    except DecodeError:
        raise Malformed from None


def read_measure(path: Path, debug_op: str) -> Measure:
    """Raises Malformed."""
    proto = _tensor(path)
    if debug_op == "DebugIdentity":
        return measures.of_tensor(proto, partial(_tensor, path))
    if debug_op not in ("DebugNumericSummary", "DebugNanCount"):
        return UNMEASURED
    if (packed := unpack(proto)) is None or packed.values.dtype.kind not in "fi" or packed.repeats:
        raise Malformed
    if debug_op == "DebugNumericSummary":
        return measures.of_numeric_summary(packed.values[: 2 * limits.RANK].tolist())
    if len(packed.values) != 1 or packed.values.dtype.kind != "i":
        raise Malformed
    return Measure(False if packed.values[0] else None, int(packed.values[0]))  # it says nothing of Inf


def read_nodes(path: Path) -> list[Any]:
    """The NodeDefs of a partition, as they were before the debugger added its own. Raises Malformed."""
    try:
        nodes = protos.GraphDef.FromString(read_event(path).graph_def).node
    except DecodeError:
        raise Malformed from None
    copied = {node.name: node.input[0] for node in nodes if node.name.startswith(_DEBUG_NODE[0]) and node.input}
    own = [node for node in nodes if not node.name.startswith(_DEBUG_NODE)]
    if not own:
        raise Malformed
    for node in own:
        inputs = []
        for given in node.input:
            name = given.removeprefix("^").partition(":")[0]
            if name in copied:
                inputs.append("^" + copied[name].partition(":")[0] if given.startswith("^") else copied[name])
            elif not name.startswith(_DEBUG_NODE):
                inputs.append(given)
        node.input[:] = inputs
    return own


def _tensor(path: Path) -> Any:
    values = read_event(path).summary.value
    if not values or not values[0].HasField("tensor"):
        raise Malformed
    return values[0].tensor
