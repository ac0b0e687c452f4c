"""Keeps rewritten functions, and opscope's own frames, out of what the program writes."""

import functools
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from opscope.capture.patches import patch
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.tensorflow import ops, private

Function = Callable[..., Any]

_PLAIN = "_opscope_plain"
_OUR_NAME = re.compile(r"opscope(/[A-Z]\w*|_result|_argument|_report)_\d+")
_COPY_SUFFIX = re.compile(r"_watched_\d+")


def keep_plain_form(dataset: Any, make: Function, arguments: dict[str, Any]) -> None:
    """`dataset` holds a rewritten function, and `make(**arguments)` gives it as the program asked for it."""
    _remember(dataset, make, (), arguments)


def plain(value: Any) -> Any:
    """A dataset, or a list with some, as it would be without opscope. Anything else is returned as it is."""
    if type(value) in (list, tuple) and _has_plain_form(value):
        return type(value)(map(plain, value))
    return getattr(value, _PLAIN)() if _has_plain_form(value) else value


def _has_plain_form(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_has_plain_form, value))
    return type(value) is private.EagerTensor and hasattr(value, _PLAIN)


def _remember(dataset: Any, make: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    device = dataset.device

    @functools.cache  # a shuffle or a cache has state, which a second use goes on from
    def make_plain() -> Any:
        with tf.device(device):
            return _call_plain(make, *args, **kwargs)

    setattr(dataset, _PLAIN, make_plain)


def _call_plain(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*plain(args), **{name: plain(value) for name, value in kwargs.items()})


@functools.cache
def follow_datasets() -> None:
    """For good, since a dataset can outlive the recording."""

    def derive(make: Function, /, *args: Any, **kwargs: Any) -> Any:
        dataset = make(*args, **kwargs)
        if type(dataset) is private.EagerTensor and _has_plain_form([*args, *kwargs.values()]):
            _remember(dataset, make, args, kwargs)
        return dataset

    def export(run: Function, /, *args: Any, **kwargs: Any) -> Any:
        return _call_plain(run, *args, **kwargs) if tf.executing_eagerly() else run(*args, **kwargs)

    for module, name, op_type in list(private.dataset_functions()):  # all are found before any is patched
        if ops.exports_dataset(op_type):
            patch(ExitStack(), module, name, export)
        elif ops.makes_dataset(op_type):
            patch(ExitStack(), module, name, derive)


def install(undo: ExitStack) -> None:
    private.hook(undo, private.BUILD_DEBUG_INFO, _debug_info)
    private.hook(undo, private.EXPORT_RUN_METADATA, _run_metadata)


def _debug_info(build: Function, builder: Any) -> Any:
    info = build(builder)
    files = {name: at for at, name in enumerate(name for name in info.files if not name.startswith(OWN_FOLDER))}
    for key, frame in list(info.frames_by_id.items()):
        if (name := info.files[frame.file_index]) in files:
            frame.file_index = files[name]
        else:
            del info.frames_by_id[key]
    for trace in info.traces_by_id.values():
        trace.frame_id[:] = [key for key in trace.frame_id if key in info.frames_by_id]
    info.files[:] = files
    return info


def _run_metadata(export: Function, context: Any) -> Any:
    """The graphs that ran, which `tf.summary.trace_export` writes for TensorBoard."""
    metadata = export(context)
    for function in metadata.function_graphs if metadata else ():
        for graph in (function.pre_optimization_graph, function.post_optimization_graph, *function.partition_graphs):
            _strip(graph)
    for graph in metadata.partition_graphs if metadata else ():
        _strip(graph)
    return metadata


def _strip(graph: Any) -> None:
    _strip_nodes(graph.node)
    names = {function.signature.name for function in graph.library.function}
    for function in list(graph.library.function):
        name, original = function.signature.name, _COPY_SUFFIX.sub("", function.signature.name)
        if _OUR_NAME.search(name) or (original != name and original in names):
            graph.library.function.remove(function)
        elif original != name:
            names.add(original)
            function.signature.name = original
            _strip_nodes(function.node_def)
            for arguments in (function.signature.input_arg, function.signature.output_arg):
                for argument in [own for own in arguments if _OUR_NAME.search(own.name)]:
                    function.ret.pop(argument.name, None)
                    arguments.remove(argument)
            for output in [own for own in function.signature.control_output if _OUR_NAME.search(own)]:
                function.signature.control_output.remove(output)
                del function.control_ret[output]


def _strip_nodes(nodes: Any) -> None:
    """Ours go, and so do those that TensorFlow added only to pass their values on."""
    gone: set[str] = set()

    def is_ours(reference: str) -> bool:
        return bool(_OUR_NAME.search(reference)) or reference.lstrip("^").partition(":")[0] in gone

    def only_serves_ours(node: Any) -> bool:
        data = [reference for reference in node.input if not reference.startswith("^")]
        return is_ours(node.name) or (bool(data) and all(map(is_ours, data)))

    while found := [at for at, node in enumerate(nodes) if only_serves_ours(node)]:
        for at in reversed(found):
            gone.add(nodes.pop(at).name)
    for node in nodes:
        node.input[:] = [reference for reference in node.input if not is_ours(reference)]
        node.ClearField("experimental_debug_info")
        for value in node.attr.values():
            for function in [value.func] if value.HasField("func") else value.list.func:
                function.name = _COPY_SUFFIX.sub("", function.name)
