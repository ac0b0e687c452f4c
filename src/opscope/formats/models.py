"""Presents a SavedModel or a graph file as a recording in which nothing ran."""

import re
from pathlib import Path
from typing import Any

from opscope.formats import graph_defs, limits, protos
from opscope.formats.debug_info import DEBUG_FILE, DebugInfo, Stack, from_proto, keys_of, split_key
from opscope.formats.graph_files import meta_graphs, model_file
from opscope.formats.opening import MODEL_FILES
from opscope.formats.structure import Graph, Structure
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part
from opscope.recording.phrases import NOTHING_RAN


class Model:
    """`debug_info` is as it was saved. `stacks` also covers nodes that an optimiser made from those."""

    def __init__(self, path: Path) -> None:
        self.path = path
        file = model_file(path) or path
        self._structure = Structure()
        self._is_saved_model = file.name.lower() in MODEL_FILES
        self.debug_info = DebugInfo.load(file.parent) if self._is_saved_model else DebugInfo()
        self.stacks: dict[str, Stack] = {}
        try:
            self._part = self._read(file)
        except OpscopeError as error:
            raise limits.naming(file, error) from None

    def parts(self) -> list[Part]:
        return [self._part]

    def _read(self, file: Path) -> Part:
        if file.name == DEBUG_FILE.name:
            raise OpscopeError("it holds only debug info; give the folder of its SavedModel")
        metas = meta_graphs(file)
        for meta in metas:
            self.debug_info = DebugInfo({**from_proto(meta.graph_def.debug_info), **self.debug_info})
        self.stacks = dict(self.debug_info)
        # An argument's stack is saved under its placeholder's name, of which a signature keeps a plainer form.
        plain = {_as_argument(key): stack for key, stack in self.stacks.items()}
        for meta in metas:
            op_defs = {op.name: op for op in meta.meta_info_def.stripped_op_list.op}
            if meta.graph_def.node:
                self._add(self._structure.graph(""), meta.graph_def.node, op_defs)
            known = {graph.name for graph in self._structure.graphs}
            for function in meta.graph_def.library.function:
                if function.signature.name not in known:
                    self._add_function(function, op_defs, plain)
        if not any(graph.nodes for graph in self._structure.graphs):
            raise OpscopeError("it holds no graph")
        gaps = [{"text": NOTHING_RAN, "hides_harm": True}]
        if not self.debug_info:
            how = "; save it with SaveOptions(save_debug_info=True)" if self._is_saved_model else ""
            gaps.append({"text": f"it has no debug info, and so no source lines{how}", "hides_harm": False})
        version = metas[0].meta_info_def.tensorflow_version
        facts = {
            "framework": "tensorflow",
            "versions": {"tensorflow": version} if version else {},
            "gaps": gaps,
            "ops": sum(len(graph.defined) for graph in self._structure.graphs),
            "options": {"format": "SavedModel" if self._is_saved_model else "graph"},
        }
        return Part(self.path, 0, 0, facts, tables=self._structure.tables())

    def _add_function(self, function: Any, op_defs: dict[str, Any], plain: dict[str, Stack]) -> None:
        graph = self._structure.graph(function.signature.name)
        for argument in function.signature.input_arg:
            if (key := f"{argument.name}@{graph.name}") in plain:
                self.stacks.setdefault(key, plain[key])
            self._structure.define(graph, argument.name, "_Arg", 1).sites[0].dtype = protos.dtype_name(argument.type)
        self._add(graph, function.node_def, op_defs)

    def _add(self, graph: Graph, node_defs: Any, op_defs: dict[str, Any]) -> None:
        graph_defs.add_nodes(self._structure, graph, node_defs, op_defs)
        for node_def in node_defs:
            *origins, own = keys_of(node_def, graph.name or "")
            if key := next((key for key in (own, *origins) if key in self.stacks), None):
                self.stacks[own] = self.stacks[key]
        for node in graph.defined:
            node.stack = self._structure.stacks.saved(self.stacks.get(f"{node.name}@{graph.name}", ()))


def _as_argument(key: str) -> str:
    node, function = split_key(key)
    return re.sub(r"\W", "_", node).lower() + f"@{function}"
