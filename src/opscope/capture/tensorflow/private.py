"""Every private name of TensorFlow's and Keras's that capture relies on.

Nothing can be recorded without what is imported here at the top. The rest is looked up as each feature is installed.
"""

import functools
import importlib
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import dtypes, op_def_registry, ops
from tensorflow.python.ops import resource_variable_ops, script_ops

from opscope.capture.arrays.values import Array
from opscope.capture.patches import patch
from opscope.capture.sources import OWN_FOLDER

__all__ = ["AttrValue", "EagerTensor", "FunctionDef", "GraphDef"]

EagerTensor = ops.EagerTensor
has_no_tape = pywrap_tfe.TFE_Py_TapeSetIsEmpty
_read_array = EagerTensor._numpy_internal
_DTYPE_NAMES: dict[int, str] = {number: dtype.name for number, dtype in dtypes._INTERN_TABLE.items()}

# Functions to patch. Each is looked up only by the feature that needs it.
CALL_FUNCTION = "tensorflow.python.eager.context:Context.call_function"
CREATE_GRAPH_OP = "tensorflow.python.framework.ops:Graph._create_op_internal"
CONVERT_TO_TENSOR = "tensorflow.python.framework.constant_op:convert_to_eager_tensor"
COPY_TENSOR = "tensorflow.python.framework.ops:_EagerTensorBase._copy_nograd"
RAISE_OP_ERROR = "tensorflow.python.framework.ops:raise_from_not_ok_status"
READ_TENSOR = "tensorflow.python.framework.ops:_EagerTensorBase._numpy"
TAPE_GRADIENT = "tensorflow.python.eager.imperative_grad:imperative_grad"
GRAPH_GRADIENTS = "tensorflow.python.ops.gradients_util:_GradientsHelper"
GRAPH_OP_GRADIENT = "tensorflow.python.ops.gradients_util:_MaybeCompile"
RECORD_GRAPH_OP = "tensorflow.python.eager.execute:record_gradient"
RECORD_BACKWARD_FUNCTIONS = (
    "tensorflow.python.eager.record:record_operation",
    "tensorflow.python.eager.record:record_operation_backprop_only",
)
DATASETS_WITH_FUNCTIONS = (
    "tensorflow.python.ops.gen_dataset_ops:map_dataset",
    "tensorflow.python.ops.gen_dataset_ops:parallel_map_dataset_v2",
    "tensorflow.python.ops.gen_dataset_ops:reduce_dataset",
    "tensorflow.python.ops.gen_experimental_dataset_ops:scan_dataset",
)
SESSION_RUN = "tensorflow.python.client.session:BaseSession._do_run"
SESSION_CALLABLE = "tensorflow.python.client.session:BaseSession.make_callable"
SESSION_CALL = "tensorflow.python.client.session:BaseSession._call_tf_sessionrun"
SESSION_RAW_CALLABLE = "tensorflow.python.client.session:BaseSession._make_callable_from_options"
LOAD_MODEL = "tensorflow.python.saved_model.load:Loader.__init__"
LOAD_FUNCTIONS = "tensorflow.python.saved_model.function_deserialization:load_function_def_library"
VECTORIZE_OP = "tensorflow.python.ops.parallel_for.pfor:_PforInput.__init__"
START_REPLICA = "tensorflow.python.distribute.mirrored_run:_MirroredReplicaThread.start"
MERGE_REPLICAS = "tensorflow.python.distribute.mirrored_run:_MirroredReplicaContext._merge_call"
READ_VARIABLE = "tensorflow.python.ops.resource_variable_ops:BaseResourceVariable.numpy"
SAVE_CHECKPOINT = "tensorflow.python.checkpoint.checkpoint:TrackableSaver.save"
BUILD_DEBUG_INFO = "tensorflow.python.util.tf_stack:GraphDebugInfoBuilder.Build"
EXPORT_RUN_METADATA = "tensorflow.python.eager.context:Context.export_run_metadata"
KERAS_UPDATE = "keras.src.optimizers.base_optimizer:BaseOptimizer.apply"
KERAS_OPTIMIZER = "keras.src.optimizers.base_optimizer:BaseOptimizer.__init__"
KERAS_RATE = "keras.src.optimizers.base_optimizer:BaseOptimizer._get_current_learning_rate"
KERAS_LAYER = "keras.src.layers.layer:Layer.__call__"
KERAS_SCALER = "keras.src.optimizers.loss_scale_optimizer:LossScaleOptimizer.scale_loss"

# What the functions below call only once the program runs, when it would be too late to find it missing.
ESSENTIALS = (
    "tensorflow.python.eager.context:Context.add_function_def",
    "tensorflow.python.eager.context:Context.get_function_def",
    "tensorflow.python.eager.context:Context.remove_function",
    "tensorflow.python.eager.context:eager_mode",
    "tensorflow.python.eager.context:ensure_initialized",
    "tensorflow.python.eager.execute:quick_execute",
    "tensorflow.python.eager.polymorphic_function.atomic_function:AtomicFunction.call_flat",
    "tensorflow.python.eager.record:could_possibly_record",
    "tensorflow.python.framework.op_def_registry:get",
    "tensorflow.python.framework.ops:EagerTensor._datatype_enum",
    "tensorflow.python.framework.ops:EagerTensor._shape_tuple",
    "tensorflow.python.framework.ops:EagerTensor._summarize_value",
    "tensorflow.python.ops.resource_variable_ops:ResourceVariable",
    "tensorflow.python.ops.script_ops:_py_funcs.insert",
    "tensorflow.python.pywrap_tfe:TFE_Py_Execute",
)
SESSION_ESSENTIALS = (
    "tensorflow.python.client.pywrap_tf_session:TF_DeleteBuffer",
    "tensorflow.python.client.pywrap_tf_session:TF_GetBuffer",
    "tensorflow.python.client.pywrap_tf_session:TF_NewBuffer",
    "tensorflow.python.client.pywrap_tf_session:TF_NewBufferFromString",
    "tensorflow.python.ops.control_flow_util:GetOutputContext",
)

# Frames to recognise, as (end of the path, function).
GRADIENT_ENGINES = ("eager/imperative_grad.py", None), ("ops/gradients_util.py", None)
OPTIMIZER_FRAMES = (
    ("optimizers/base_optimizer.py", "apply"),
    ("optimizers/loss_scale_optimizer.py", "apply"),
    ("optimizer.py", "apply_gradients"),
    ("optimizer_v2.py", "apply_gradients"),
)
VECTORIZER_FRAME = "parallel_for/pfor.py", None
SESSION_FRAME = "client/session.py", None
STRATEGY_FRAME = "distribute/mirrored_run.py", None
KERAS_TRAINER_FRAME = "tensorflow/trainer.py", None
KERAS_SAVING_FRAME = "saving/saving_lib.py", None
# These parts of Keras only pass a call on, so a layer's or a loss's own line says more.
KERAS_PLUMBING = ("backend", "ops", "trainers", "utils")
SCALER_CHECK_FRAME = "loss_scale_optimizer.py", "check_finite"
SCALE_LOSS_FRAME = "loss_scale_optimizer.py", "scale_loss"
RATE_FRAME = "optimizers/base_optimizer.py", "_get_current_learning_rate"
NORM_FRAMES = ("optimizers/base_optimizer.py", "global_norm"), ("ops/clip_ops.py", "global_norm")
METRIC_FRAME = "", "update_state"
# TensorFlow's own look at a value, as when it embeds one in a graph, is no read-out.
READS_FOR_ITSELF = ("framework/tensor_util.py", "framework/constant_op.py", "ops/script_ops.py")
ANONYMOUS = context.anonymous_name()  # a resource of this name is shared with no other
DATASET_FOLDER = "tensorflow/python/data/"
AUTOGRAPH_FILE = "__autograph_generated_file"


def require(*names: str) -> None:
    """Raises ImportError or AttributeError for one that this release lacks."""
    for name in names:
        pkgutil.resolve_name(name)


def hook(undo: ExitStack, name: str, around: Callable[..., Any]) -> None:
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    patch(undo, pkgutil.resolve_name(f"{module}:{owner}"), attribute, around)


def _generated(*families: str) -> list[Any]:
    return [importlib.import_module(f"tensorflow.python.ops.gen_{family}_ops") for family in families]


def eager_context() -> Any:
    return context.context()


def dtype_name(number: int) -> str:
    """A reference type goes by the type that it refers to."""
    return _DTYPE_NAMES[number].removesuffix("_ref")


def dtype_of(tensor: Any) -> str:
    return _DTYPE_NAMES[tensor._datatype_enum()]


def shape_of(tensor: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = tensor._shape_tuple()
    return shape


def array_of(tensor: Any) -> Array:
    """The elements of a numeric tensor. On the CPU they are not copied."""
    return np.asarray(_read_array(tensor))


def tensor_of(array: Array) -> Any:
    context.ensure_initialized()
    return EagerTensor(array.copy(), "", tf.as_dtype(array.dtype).as_datatype_enum)


def handle_text(handle: Any) -> str:
    """Names the resource behind a handle, and is the same for every handle of it."""
    return str(handle._summarize_value())


def op_def(op_type: str) -> Any:
    return op_def_registry.get(op_type)


class TapedOp(NamedTuple):
    """A tape keeps only the inputs and outputs that the op's gradient needs."""

    op_type: str
    attributes: Any
    inputs: Sequence[Any] | None
    outputs: Sequence[Any] | None
    gradients: Sequence[Any]


def taped_op() -> TapedOp | None:
    """The op whose gradient function a tape of this thread is running."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not backprop._gradient_function.__code__:
        frame = frame.f_back
    names = ("op_name", "attr_tuple", "inputs", "outputs", "out_grads")
    return TapedOp(*map(frame.f_locals.__getitem__, names)) if frame and frame.f_locals.keys() >= {*names} else None


def run_op(
    op_type: str, outputs: int, inputs: Sequence[Any], attributes: tuple[Any, ...] | None, device: str | None = None
) -> list[Any]:
    """Runs an op or a function unseen by callbacks and tapes."""
    if device is None:
        return list(execute.quick_execute(op_type, outputs, list(inputs), attributes, context.context()) or ())
    return list(pywrap_tfe.TFE_Py_Execute(context.context()._handle, device, op_type, inputs, attributes, outputs))


@contextmanager
def op_callback(callback: Callable[..., None]) -> Iterator[None]:
    """Calls `callback` after each eager op of this thread."""
    callbacks, execute.execute = context.context().op_callbacks, execute.execute_with_callbacks
    callbacks.append(callback)
    try:
        yield
    finally:
        if callback in callbacks:
            callbacks.remove(callback)


@contextmanager
def around_tape_gradients(around: Callable[..., Any]) -> Iterator[None]:
    """Has tapes call `around(original, op_type, attributes, ...)` for the gradient of each op."""
    original = backprop._gradient_function
    pywrap_tfe.TFE_Py_RegisterGradientFunction(lambda *args: around(original, *args))
    try:
        yield
    finally:
        pywrap_tfe.TFE_Py_RegisterGradientFunction(original)


@contextmanager
def around_variable_ops(around: Callable[..., Any]) -> Iterator[None]:
    """Has the generated modules with ops that write variables call `around(original, context, op_type, ...)`."""
    modules = _generated("resource_variable", "training", "state", "array")
    stand_in = types.SimpleNamespace(**vars(pywrap_tfe))
    stand_in.TFE_Py_FastPathExecute = functools.partial(around, pywrap_tfe.TFE_Py_FastPathExecute)
    for module in modules:
        module.pywrap_tfe = stand_in
    try:
        yield
    finally:
        for module in modules:
            module.pywrap_tfe = pywrap_tfe


def dataset_functions() -> Iterator[tuple[Any, str, str]]:
    """The module, the name and the op type of each function that TensorFlow generates for tf.data."""
    for module in _generated("dataset", "experimental_dataset"):
        names = {name.replace("_", ""): name for name in vars(module) if name.islower()}
        for op_type in [name for name in vars(module) if name[0].isupper() and name.lower() in names and op_def(name)]:
            yield module, names[op_type.lower()], op_type


def is_initialised(handle: Any) -> bool:
    return bool(array_of(run_op("VarIsInitializedOp", 1, [handle], None)[0]))


def op_arguments(frame: Any, op_type: str, count: int) -> list[Any]:
    """What the function that TensorFlow generates for an op was given for its `count` inputs, if `frame` runs it."""
    frame = frame.f_back if frame.f_code.co_filename.startswith(OWN_FOLDER) else frame  # `around_variable_ops`
    given, arguments = frame.f_locals, op_def(op_type).input_arg
    found: list[Any] = []
    for argument, name in zip(arguments, frame.f_code.co_varnames if "tld" in given else (), strict=False):
        is_list = (argument.number_attr or argument.type_list_attr) and isinstance(given[name], list | tuple)
        found += given[name] if is_list else [given[name]]
    return found if len(found) == count else []


def is_resource_variable(value: Any) -> bool:
    return type(value) is resource_variable_ops.ResourceVariable


def is_taping() -> bool:
    return bool(record.could_possibly_record())


def graphs_of(function: Any) -> dict[str, Any]:
    """The Python graphs of an atomic function and of all that it calls, by name, as far as they still exist."""
    found, pending = dict[str, Any](), [function]
    while pending:
        function = pending.pop()
        # One from `Defun` is no atomic function, and has no graph.
        if isinstance(function, atomic_function.AtomicFunction) and (name := function.name.decode()) not in found:
            found[name] = function._cached_graph
            pending += function.children
    return found


def calling_function(frame: Any) -> Any:
    """The atomic function whose call has reached `frame`, if it is one."""
    while frame is not None and frame.f_code is not atomic_function.AtomicFunction.call_flat.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def atomic_function_of(concrete: Any) -> Any:
    return concrete._inference_function


class Callback(script_ops.EagerFunc):  # type: ignore[misc]
    """What an `EagerPyFunc` node with this `token` calls, for as long as this object lives."""

    def __init__(self, function: Callable[[list[Any]], None]) -> None:
        self._function: Callable[[list[Any]], None] | None = function
        self.token: str = script_ops._py_funcs.insert(self)

    def __call__(self, device: str, token: str, tensors: list[Any]) -> None:
        if function := self._function:
            with context.eager_mode():
                function(tensors)

    def mute(self) -> None:
        self._function = None


def given_count(graph: Any) -> int | None:
    """How many of a function's arguments its caller gives. The rest are captured."""
    if graph is None:
        return None
    return len(graph.inputs) - len(graph.internal_captures) - len(graph.deferred_internal_captures)


def settings() -> dict[str, Any]:
    from tensorflow.python.framework import config

    return {
        "seed": context.global_seed(),
        "deterministic": config.is_op_determinism_enabled(),
        "tf32": config.tensor_float_32_execution_enabled(),
        **{name: os.environ.get(name) for name in ("TF_ENABLE_ONEDNN_OPTS", "TF_XLA_FLAGS", "XLA_FLAGS")},
    }


def replica_number(thread: Any) -> tuple[int, int]:
    """Which of this process's replicas a strategy's thread runs, and how many there are."""
    return thread.replica_id, len(thread.devices)


def worker_count() -> int:
    """How many processes take part in collectives."""
    server = context.context()._collective_ops_server_def
    return sum(len(job.tasks) for job in server.cluster.job if job.name in ("chief", "worker")) if server else 1


def eager_mode() -> Any:
    return context.eager_mode()


def rename_in_error(error: Any, names: dict[str, str]) -> None:
    for ours, theirs in names.items():
        error._message = error._message.replace(ours, theirs)


def is_in_v1_control_flow(op: Any) -> bool:
    """Whether the op's outputs may be dead, or belong to a loop, so that they cannot be fetched."""
    from tensorflow.python.ops import control_flow_util

    return control_flow_util.GetOutputContext(op) is not None or op.type.removeprefix("Ref") in ("Switch", "Enter")


def is_session_run(frame: Any) -> bool:
    return bool(frame.f_code.co_name == "_run_fn")


def functions_of(graph: Any) -> dict[str, Any]:
    """The atomic functions in a graph's library, by name."""
    return dict(graph._functions)


@contextmanager
def buffer(data: bytes | None) -> Iterator[Any]:
    """For a session's C interface: one that holds `data`, or an empty one for it to fill."""
    from tensorflow.python.client import pywrap_tf_session as tf_session

    pointer = tf_session.TF_NewBuffer() if data is None else tf_session.TF_NewBufferFromString(data)
    try:
        yield pointer
    finally:
        tf_session.TF_DeleteBuffer(pointer)


def bytes_in(pointer: Any) -> bytes:
    from tensorflow.python.client import pywrap_tf_session as tf_session

    return bytes(tf_session.TF_GetBuffer(pointer)) if pointer else b""


def autograph_origins(code: Any, frame: Any) -> dict[int, Any]:
    """Where each line of a file that AutoGraph generated came from. `frame` is one that runs within it."""
    while frame is not None:
        if frame.f_code.co_name == "converted_call":
            lines = getattr(frame.f_locals.get("converted_f"), "ag_source_map", {})
            if any(line.filename == code.co_filename for line in lines):
                return {line.lineno: origin for line, origin in lines.items()}
        frame = frame.f_back
    return {}


KERAS_TRAINER_MODULE = "keras.src.backend.tensorflow.trainer"


def keras_step_wrapping(module: Any) -> tuple[Any, str]:
    """The method that is given the function for one batch, and returns what `fit` will call in its place."""
    return getattr(module, "TensorFlowTrainer", None) or module.Trainer, "_autoconvert_optionals"


def build_keras_model(model: Any, batch: Any) -> None:
    """Makes the variables that its first step would, and those of its optimizer."""
    model._symbolic_build(data_batch=batch)
