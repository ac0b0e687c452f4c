"""SavedModels, debug info, graph dumps and exports, made and read back in a process that has imported TensorFlow."""

import contextlib
import types
from pathlib import Path

import tensorflow as tf
from google.protobuf import text_format
from readers import v2_as_read
from tensorflow.core.framework import cost_graph_pb2
from tensorflow.python.saved_model import loader_impl

import opscope


@tf.function
def invert(matrix):
    return tf.linalg.inv(matrix, name="inverse")  # inverse


def deep(x, levels):
    return deep(x, levels - 1) if levels else tf.multiply(x, 2.0, name="doubled")  # doubled


class Model(tf.Module):
    def __init__(self):
        self.weight = tf.Variable([[1.0, 2.0], [3.0, 4.0]])

    @tf.function(input_signature=[tf.TensorSpec([2, 2])])
    def __call__(self, x):
        h = deep(tf.matmul(x, self.weight, name="project"), 20)  # project
        _, order = tf.math.top_k(h, name="top")
        h += tf.cast(order, tf.float32, name="ranks") * 0.0
        return tf.cond(h[0, 0] > 100.0, lambda: tf.tanh(h, name="squash"), lambda: invert(h))  # squash


def as_loaded(folder):
    """The lines of each key as TensorFlow's loader finds them, in the order that it finds them."""
    _, info = loader_impl.parse_saved_model_with_debug_info(folder)

    def lines(frames):
        return [[info.files[frame.file_index], frame.line, frame.func, frame.code] for frame in frames]

    return {
        "files": list(info.files),
        "traces": {key: lines(trace.file_line_cols) for key, trace in info.traces.items()},
        "ids": {
            key: lines(info.frames_by_id[frame] for frame in info.traces_by_id[trace].frame_id)
            for key, trace in info.name_to_trace_id.items()
        },
    }


def saved_models():
    model = Model()
    tf.saved_model.save(model, "model", options=tf.saved_model.SaveOptions(save_debug_info=True))
    for name in ("model_bare", "model_ours"):
        tf.saved_model.save(model, name)
    opscope.DebugInfo.from_graph(model.__call__.get_concrete_function()).save("model_ours")
    Path("model_text").mkdir()
    Path("model_text/saved_model.pbtxt").write_text(text_format.MessageToString(loader_impl.parse_saved_model("model")))

    loaded = tf.saved_model.load("model_ours")
    try:
        loaded(tf.zeros([2, 2]))
    except tf.errors.InvalidArgumentError as error:
        message = str(error)
    function = loaded.__call__.concrete_functions[0]
    return {
        "theirs": as_loaded("model"),
        "ours": as_loaded("model_ours"),
        "error": message,
        "renamed": list(opscope.DebugInfo.load("model_ours").renamed(loaded)),
        "renamed_by_tensorflow": list(loaded.graph_debug_info.traces),
        "loaded_function": function.name.decode(),
    }


def graphs():
    model = Model()
    function = model.__call__.get_concrete_function()
    graph_def = function.graph.as_graph_def()
    costs = cost_graph_pb2.CostGraphDef(node=[{"name": "costly", "compute_cost": 7}])
    things = {"graph": function.graph, "graph_def": graph_def, "function": function.function_def, "costs": costs}
    paths = {name: opscope.dump_graph(name, thing, "graphs") for name, thing in things.items()}
    protos = things | {"graph": graph_def}
    same = {
        name: text_format.Parse(Path(paths[name]).read_text(), type(protos[name])()) == protos[name] for name in things
    }
    opscope.set_graph_dumper(opscope.graph_to_dot, ".dot")
    custom = {name: opscope.dump_graph(name, thing, "custom") for name, thing in things.items()}
    opscope.set_graph_dumper(None)

    with tf.Graph().as_default() as graph:
        first = tf.constant(1.0, name="first")
        with tf.control_dependencies([first]):
            tf.math.log(tf.constant(2.0, name="second"), name="log")  # top graph
    info = opscope.DebugInfo.from_graph(graph)
    with_info = graph.as_graph_def()
    with_info.debug_info.ParseFromString(info.to_bytes())
    Path("graphs/top.pb").write_bytes(with_info.SerializeToString())
    optimised = graph.as_graph_def()
    del optimised.node[:2]
    optimised.node[0].name = "fused"
    optimised.node[0].experimental_debug_info.original_node_names.extend(["log", "second"])
    without_traceback = types.SimpleNamespace(name="synthetic", traceback=None)
    return {
        "paths": paths,
        "same": same,
        "custom": custom,
        "top": list(info),
        "subset": list(info.subset(optimised)),
        "pairs": list(opscope.DebugInfo.from_graph([("f", first.op), ("f", without_traceback)])),
    }


def recorded_and_exported():
    weight = tf.Variable([1.0, 2.0])

    @tf.function
    def step(x):
        values, _ = tf.math.top_k(x * weight, 2)
        return tf.reduce_sum(tf.math.log(values))  # exported

    with contextlib.suppress(opscope.Fault), opscope.record("tensorflow_recording"):
        for shift in (0.0, 1.0, 3.0):
            float(step(tf.constant([2.0, 4.0]) - shift))
    opscope.open("tensorflow_recording").export("tensorflow_export")
    return v2_as_read("tensorflow_export", monitored=True)


def write():
    origin = opscope.open("FULL_HEALTH").why().origin
    return {**saved_models(), **graphs(), "export": recorded_and_exported(), "origin_beside_tensorflow": origin.name}
