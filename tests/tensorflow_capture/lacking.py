"""Records programs once for each private name, which is deleted from TensorFlow while opscope attaches."""

import contextlib
import json
import os
import pkgutil
import sys
from pathlib import Path

import keras
import tensorflow as tf

import opscope
from opscope.capture.tensorflow import private
from opscope.runner import answer, record

# Some of those that `private` uses outside its lists.
UNLISTED = [
    "tensorflow.python.eager.backprop:_gradient_function",
    "tensorflow.python.eager.execute:execute_with_callbacks",
    "tensorflow.python.framework.dtypes:_INTERN_TABLE",
    "tensorflow.python.ops.script_ops:EagerFunc",
    "tensorflow.python.pywrap_tfe:TFE_Py_FastPathExecute",
]
SOME = [private.SESSION_CALL, private.KERAS_LAYER, private.SAVE_CHECKPOINT, private.READ_TENSOR, UNLISTED[2]]


def listed():
    lists = [value if isinstance(value, tuple) else [value] for name, value in vars(private).items() if name.isupper()]
    return [name for names in lists for name in names if isinstance(name, str) and ":" in name]


def holder_of(name):
    """Where to delete it. A class goes as a whole if it would still inherit the name."""
    module, _, path = name.partition(":")
    outer, _, last = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{outer}")
    is_alone = last in vars(owner) and not any(hasattr(base, last) for base in getattr(owner, "__bases__", ()))
    return (owner, last) if is_alone else holder_of(f"{module}:{outer}")


@contextlib.contextmanager
def deleted(name):
    """It comes back for TensorFlow's own use, as if a release had renamed it."""
    holder, last = holder_of(name)
    value = vars(holder)[last]
    delattr(holder, last)
    try:
        yield
    finally:
        setattr(holder, last, value)


def train(last=1.0):
    weight, layer = tf.Variable(2.0), keras.layers.Identity()
    scale = tf.function(lambda x: x * weight, autograph=False)
    for x in (2.0, last):
        with tf.GradientTape() as tape:
            loss = scale(tf.math.log(layer(tf.constant(x))))  # the origin
        weight.assign_sub(tape.gradient(loss, weight))
    return float(weight)


def run_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return float(session.run(tf.constant(2.0) * 3))


def outcome(name, program):
    for module in [own for own in sys.modules if own.startswith("opscope.capture.tensorflow") and name in UNLISTED]:
        del sys.modules[module]
    recorder, result = opscope.record(f"recording-{len(os.listdir())}"), None
    with contextlib.suppress(opscope.Fault), contextlib.ExitStack() as stack:
        with deleted(name):
            stack.enter_context(recorder)
        result = program()
    recording = opscope.open(recorder.path)
    why = recording.why()
    (facts,) = (json.loads(file.read_text()) for file in Path(recorder.path).glob("*/process.json"))
    gaps = sorted({gap["id"] for gap in facts["gaps"]} - {"no_ops"})
    return {"verdict": why.verdict, "line": why.origin and why.origin.line, "gaps": gaps, "result": result}


del os.environ["OPSCOPE_DEBUG"]
record.ask_why = lambda *_, **__: answer.Answer(answer.FAULT, "a fault")
found = {"plain": train(), "session": outcome(private.SESSION_RUN, run_session), "names": {}}
for name in SOME if sys.argv[1] == "some" else [*listed(), *UNLISTED]:
    found["names"][name] = {"healthy": outcome(name, train), "faulty": outcome(name, lambda: train(0.0))}
found["after"] = train()
Path("outcomes.json").write_text(json.dumps(found))
