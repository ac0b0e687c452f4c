"""Parses a SavedModel, MetaGraphDef, GraphDef or FunctionDef, in binary or in text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from opscope.formats import limits, protos
from opscope.formats.opening import MODEL_FILES
from opscope.recording.errors import OpscopeError

# The first field of a text file says which message it is. Anything else is taken for a GraphDef.
_BY_FIRST_FIELD = {
    **dict.fromkeys(("signature", "node_def"), protos.FunctionDef),
    **dict.fromkeys(("saved_model_schema_version", "meta_graphs"), protos.SavedModel),
    **dict.fromkeys(("meta_info_def", "graph_def"), protos.MetaGraphDef),
}
_FIRST_FIELD = re.compile(r"^[ \t]*+(\w+)", re.MULTILINE)
_LINE = re.compile(r"[^\n]*+\n?")
_LONG_LINE = 2**14
_TOKEN = re.compile(r"""\s++|#.*+|"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?""")
_PIECE = re.compile(r"[^\\]*+(?:\\.?[^\\]*+){0,4096}+")


def model_file(folder: Path) -> Path | None:
    files = folder.iterdir() if folder.is_dir() else ()
    return min(
        (file for file in files if file.name.lower() in MODEL_FILES), key=lambda file: len(file.name), default=None
    )


def meta_graphs(file: Path) -> list[Any]:
    """Whatever the file holds, as MetaGraphDefs."""
    try:
        return _meta_graphs(_parse(file))
    except OpscopeError as error:
        raise limits.naming(file, error) from None


def _parse(file: Path) -> Any:
    if file.suffix.lower() != ".pbtxt":
        data = limits.read_whole(file)
        kinds = (protos.GraphDef, protos.MetaGraphDef, protos.SavedModel, protos.FunctionDef)
        for kind in (protos.SavedModel,) if file.name.lower() in MODEL_FILES else kinds:
            try:
                if _has_ops(message := kind.FromString(data)):
                    return message
            except DecodeError:
                continue
        raise OpscopeError(f"it is not a graph, is corrupt, or is nested more than {limits.NESTING} deep")
    text = limits.read_whole(file, limits.TEXT_BYTES).decode("utf-8-sig", errors="replace")
    first = _FIRST_FIELD.search(text)
    try:
        return text_format.ParseLines(
            _lines(text), _BY_FIRST_FIELD.get(first and first[1], protos.GraphDef)(), allow_unknown_field=True
        )
    except RecursionError:
        raise OpscopeError(f"it is nested more than {limits.NESTING} deep, which is the limit") from None
    except (text_format.ParseError, ValueError) as error:
        raise OpscopeError(f"it is not a graph in text form ({str(error)[:200]})") from None


def _lines(text: str) -> Iterator[str]:
    """Protobuf's tokenizer takes hundreds of bytes for each escape in a string, and for each space in a row."""
    for match in _LINE.finditer(text):
        line = match[0].removesuffix("\n")
        yield line if len(line) < _LONG_LINE else _TOKEN.sub(_lighter, line)


def _lighter(token: re.Match[str]) -> str:
    """A string becomes several short ones side by side, which the text format joins."""
    if (quote := token[0][0]) not in "\"'":
        return " "
    return f"{quote} {quote}".join(filter(None, _PIECE.findall(token[0])))


def _has_ops(message: Any) -> bool:
    """The bytes of one message often parse as another, but then hold no node with both a name and an op."""
    graphs = [meta.graph_def for meta in _meta_graphs(message)]
    lists = [own for graph in graphs for own in (graph.node, *(each.node_def for each in graph.library.function))]
    return any(lists) and all(node.name and node.op.isidentifier() for nodes in lists for node in nodes[:1])


def _meta_graphs(message: Any) -> list[Any]:
    if isinstance(message, protos.SavedModel):
        return list(message.meta_graphs)
    if isinstance(message, protos.FunctionDef):
        message = protos.GraphDef(library={"function": [message]})
    return [message if isinstance(message, protos.MetaGraphDef) else protos.MetaGraphDef(graph_def=message)]
