"""Has TensorFlow write dumps and models into the current folder, and read them. It ends by killing itself."""

import json
import os
import signal
from pathlib import Path

import faults
import models
import tensorflow as tf
from readers import v1_as_read, v2_as_read
from tensorflow.python.debug.lib import debug_utils
from tensorflow.python.debug.wrappers import dumping_wrapper

MODES = ("NO_TENSOR", "CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "SHAPE", "FULL_TENSOR")
v1 = tf.compat.v1


def dump(name, program, tensor_debug_mode="FULL_HEALTH", circular_buffer_size=-1, **options):
    tf.debugging.experimental.enable_dump_debug_info(name, tensor_debug_mode, circular_buffer_size, **options)
    program()
    tf.debugging.experimental.disable_dump_debug_info()


def sessions():
    config = v1.ConfigProto(device_count={"CPU": 2})
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True

    def watched(name, fetches, feeds, debug_ops):
        options = v1.RunOptions()
        urls = f"file://{os.path.abspath(name)}"
        debug_utils.watch_graph(options, session.graph, debug_ops, urls, tolerate_debug_op_creation_failures=True)
        session.run(fetches, feeds, options=options)

    with tf.Graph().as_default(), v1.Session(config=config) as session:
        x = v1.placeholder(tf.float32, [2], name="x")
        weight = v1.Variable([1.0, -1.0], name="weight", use_resource=False)
        with tf.name_scope("layer_1"):
            log = tf.math.log(tf.multiply(x, weight, name="scaled_2"), name="log")
        with tf.device("/cpu:1"):
            loss = tf.reduce_sum(log, name="loss")
        values, _ = tf.unique(tf.constant([3.0, 1.0, 3.0]), name="unique")
        train = tf.group(v1.assign_add(weight, [0.0, 0.0], name="bump"), name="train")
        fetches = [loss, values, train, tf.strings.join(["a", "b"], name="label")]
        every_op = ["DebugIdentity", "DebugNumericSummary", "DebugNanCount"]
        watched("v1_uninitialised", v1.global_variables_initializer(), {}, every_op)
        watched("v1_session", fetches, {x: [1.0, 2.0]}, every_op)
        watched("v1_summaries", fetches, {x: [1.0, 2.0]}, ["DebugNumericSummary"])
        watched("v1_nan_counts", fetches, {x: [1.0, -0.0]}, ["DebugNanCount"])

    v1.disable_control_flow_v2()
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        start = v1.placeholder(tf.float32, [], name="start")
        _, out = v1.while_loop(lambda i, _: i < 4, lambda i, v: (i + 1, tf.math.log(v, name="shrink")), [0, start * 1])
        os.mkdir("v1_runs")
        wrapper = dumping_wrapper.DumpingDebugWrapperSession(session, "v1_runs")
        for value in (1e30, 2.0):
            wrapper.run(out, {start: value})
    v1.enable_control_flow_v2()


def session_under_tfdbg2():
    with v1.Session() as session:
        x = v1.placeholder(tf.float32, [2])
        loss = tf.reduce_sum(tf.math.rsqrt(x - 1.0))  # session_under_tfdbg2
        for values in ([2.0, 3.0], [5.0, 3.0], [0.0, 3.0]):
            session.run(loss, {x: values})


expected = {}
for mode in MODES:
    dump(mode, faults.branch_after_loop, mode)
    expected[mode] = v2_as_read(mode)
for name, (program, verdict, step, options) in faults.CASES.items():
    dump(name, program, **options)
    expected[name] = {"verdict": verdict, "step": step}
dump("masked_row_values", faults.masked_row, "FULL_TENSOR")
dump("poisoned_state", faults.poisoned_state)
with tf.Graph().as_default():
    dump("session_under_tfdbg2", session_under_tfdbg2)
sessions()
expected |= {name: v1_as_read(name) for name in ("v1_session", "v1_uninitialised")}
expected["models"] = models.write()
expected["torch_export"] = v2_as_read("torch_export", monitored=True)
Path("expected.json").write_text(json.dumps(expected))

tf.debugging.experimental.enable_dump_debug_info("killed", "FULL_HEALTH", -1)
faults.poisoned_state(60)
os.kill(os.getpid(), signal.SIGKILL)
