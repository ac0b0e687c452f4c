"""The parts of TensorFlow's protocol buffers that opscope uses.

They live in a pool of their own, so they cannot clash with TensorFlow's in a process that has imported it.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# The `DataType` enum in order, as its name in text files and then ours where that differs.
_DATA_TYPES = """invalid float=float32 double=float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8
    qint32 bfloat16 qint16 quint16 uint16 complex128 half=float16 resource variant uint32 uint64 float8_e5m2
    float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn"""
_REFERENCE = 100
DTYPES = [entry.rpartition("=")[2] for entry in _DATA_TYPES.split()]

# `number name type`. A type is repeated with `[]`, a map as `key:value`, and part of the message's oneof with `?`.
# A code location is declared as bytes, which are the same on the wire, so that a reader decodes each stack once.
_MESSAGES = {
    "Dim": "1 size int64, 2 name string",
    "TensorShapeProto": "2 dim Dim[], 3 unknown_rank bool",
    "TensorProto": """1 dtype DataType, 2 tensor_shape TensorShapeProto, 4 tensor_content bytes, 5 float_val float[],
        6 double_val double[], 7 int_val int32[], 8 string_val bytes[], 9 scomplex_val float[], 10 int64_val int64[],
        11 bool_val bool[], 12 dcomplex_val double[], 13 half_val int32[], 16 uint32_val uint32[],
        17 uint64_val uint64[], 18 float8_val bytes""",
    "FileLineCol": "1 file_index int32, 2 line int32, 3 col int32, 4 func string, 5 code string",
    "StackTrace": "1 file_line_cols FileLineCol[], 2 frame_id fixed64[]",
    "GraphDebugInfo": """1 files string[], 2 traces string:StackTrace, 4 frames_by_id fixed64:FileLineCol,
        5 name_to_trace_id string:fixed64, 6 traces_by_id fixed64:StackTrace""",
    "NameAttrList": "1 name string",
    "ListValue": """2 s bytes[], 3 i int64[], 4 f float[], 5 b bool[], 6 type DataType[], 7 shape TensorShapeProto[],
        8 tensor TensorProto[], 9 func NameAttrList[]""",
    "AttrValue": """1 list ListValue?, 2 s bytes?, 3 i int64?, 4 f float?, 5 b bool?, 6 type DataType?,
        7 shape TensorShapeProto?, 8 tensor TensorProto?, 9 placeholder string?, 10 func NameAttrList?""",
    "NodeOrigins": "1 original_node_names string[], 2 original_func_names string[]",
    "NodeDef": """1 name string, 2 op string, 3 input string[], 4 device string, 5 attr string:AttrValue,
        6 experimental_debug_info NodeOrigins""",
    "ArgDef": "1 name string, 3 type DataType, 5 number_attr string, 6 type_list_attr string",
    "OpDef": "1 name string, 2 input_arg ArgDef[], 3 output_arg ArgDef[]",
    "OpList": "1 op OpDef[]",
    "FunctionDef": "1 signature OpDef, 3 node_def NodeDef[]",
    "FunctionDefLibrary": "1 function FunctionDef[]",
    "GraphDef": "1 node NodeDef[], 2 library FunctionDefLibrary, 5 debug_info GraphDebugInfo",
    "MetaInfoDef": "2 stripped_op_list OpList, 5 tensorflow_version string",
    "MetaGraphDef": "1 meta_info_def MetaInfoDef, 2 graph_def GraphDef",
    "SavedModel": "1 saved_model_schema_version int64, 2 meta_graphs MetaGraphDef[]",
    "SummaryValue": "1 tag string, 7 node_name string, 8 tensor TensorProto",
    "Summary": "1 value SummaryValue[]",
    "LogMessage": "2 message string",
    "Event": "1 wall_time double, 4 graph_def bytes, 5 summary Summary, 6 log_message LogMessage",
    "DebugMetadata": "1 tensorflow_version string, 2 file_version string, 3 tfdbg_run_id string",
    "SourceFile": "1 file_path string, 2 host_name string, 3 lines string[]",
    "StackFrameWithId": "1 id string, 2 file_line_col FileLineCol",
    "CodeLocation": "1 host_name string, 2 stack_frame_ids string[]",
    "DebuggedGraph": "1 graph_id string, 2 graph_name string, 6 outer_context_id string",
    "DebuggedDevice": "1 device_name string, 2 device_id int32",
    "GraphOpCreation": """1 op_type string, 2 op_name string, 3 graph_name string, 4 graph_id string,
        6 input_names string[], 7 num_outputs int32, 8 code_location bytes, 9 output_tensor_ids int32[]""",
    "Execution": """1 op_type string, 2 num_outputs int32, 3 graph_id string, 4 input_tensor_ids int64[],
        5 output_tensor_ids int64[], 6 tensor_debug_mode int32, 7 tensor_protos TensorProto[], 8 code_location bytes,
        9 output_tensor_device_ids int32[]""",
    "GraphExecutionTrace": """1 tfdbg_context_id string, 2 op_name string, 3 output_slot int32,
        4 tensor_debug_mode int32, 5 tensor_proto TensorProto, 6 device_name string""",
    "DebugEvent": """1 wall_time double, 2 step int64, 3 debug_metadata DebugMetadata?, 4 source_file SourceFile?,
        6 stack_frame_with_id StackFrameWithId?, 7 graph_op_creation GraphOpCreation?, 8 debugged_graph DebuggedGraph?,
        9 execution Execution?, 10 graph_execution_trace GraphExecutionTrace?, 12 debugged_device DebuggedDevice?""",
}
ONEOF = "what"
_PACKAGE = "opscope.tensorflow"
_Field = descriptor_pb2.FieldDescriptorProto


def dtype_name(number: int) -> str | None:
    number -= _REFERENCE if number > _REFERENCE else 0
    return DTYPES[number] if 0 < number < len(DTYPES) else None


def _add_field(message: Any, path: str, number: int, name: str, kind: str) -> None:
    if ":" in kind:
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry", options={"map_entry": True})
        key, value = kind.split(":")
        _add_field(entry, path, 1, "key", key)
        _add_field(entry, path, 2, "value", value)
        kind = f"{path}.{entry.name}[]"
    label = _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if kind.endswith("?"):
        field.oneof_index = 0
    kind = kind.rstrip("[]?")
    if kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if kind == "DataType" else _Field.TYPE_MESSAGE
        field.type_name = f".{_PACKAGE}.{kind}"


def _schema() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="opscope/tensorflow.proto", package=_PACKAGE, syntax="proto3")
    data_type = file.enum_type.add(name="DataType")
    for number, entry in enumerate(_DATA_TYPES.upper().split()):
        data_type.value.add(name=f"DT_{entry.partition('=')[0]}", number=number)
        if number:
            data_type.value.add(name=f"DT_{entry.partition('=')[0]}_REF", number=number + _REFERENCE)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name, oneof_decl=[{"name": ONEOF}] if "?" in fields else [])
        for tag, field, kind in map(str.split, fields.split(",")):
            _add_field(message, name, int(tag), field, kind)
    return file


_pool = descriptor_pool.DescriptorPool()
_pool.Add(_schema())


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


CodeLocation = _message("CodeLocation")
DebugEvent = _message("DebugEvent")
Event = _message("Event")
FileLineCol = _message("FileLineCol")
FunctionDef = _message("FunctionDef")
GraphDebugInfo = _message("GraphDebugInfo")
GraphDef = _message("GraphDef")
MetaGraphDef = _message("MetaGraphDef")
SavedModel = _message("SavedModel")
StackTrace = _message("StackTrace")
