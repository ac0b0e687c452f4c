"""What TensorFlow's own readers return for a dump, as JSON."""

import numpy as np
from tensorflow.python.debug.lib import debug_data, debug_events_monitors, debug_events_reader

FULL_TENSOR = 7


def plain(value):
    if not isinstance(value, np.ndarray):
        return None
    if value.dtype.kind == "O":
        return {"shape": value.shape, "strings": [each.decode() for each in value.flat]}
    return {
        "shape": value.shape,
        "numbers": np.abs(value).ravel().tolist() if value.dtype.kind == "c" else value.astype(float).ravel().tolist(),
    }


def v2_as_read(root, *, monitored=False):
    """With `monitored` it is read as TensorBoard reads it, which hangs on a FULL_TENSOR dump."""
    with debug_events_reader.DebugDataReader(str(root)) as reader:
        monitor = debug_events_monitors.InfNanMonitor(reader) if monitored else None
        reader.update()
        executions, traces = [], []
        for ran in reader.executions():
            row = {"op": ran.op_type, "stack": reader.read_execution_stack_trace(ran)[1]}
            row |= {
                "vectors": ran.debug_tensor_values,
                "inputs": ran.input_tensor_ids,
                "outputs": ran.output_tensor_ids,
            }
            row["devices"] = [reader.device_name_by_id(key) for key in ran.output_tensor_device_ids or ()]
            if ran.tensor_debug_mode == FULL_TENSOR:
                row["values"] = list(map(plain, reader.execution_to_tensor_values(ran)))
            executions.append(row)
        for trace in reader.graph_execution_traces():
            made = reader.graph_by_id(trace.graph_id).get_op_creation_digest(trace.op_name)
            row = {"op": trace.op_type, "name": f"{trace.op_name}:{trace.output_slot}", "inputs": made.input_names}
            row |= {"stack": reader.read_graph_op_creation_stack_trace(made)[1], "vector": trace.debug_tensor_value}
            row["id"] = reader.graph_execution_trace_to_tensor_id(trace)
            if trace.tensor_debug_mode == FULL_TENSOR:
                row["value"] = plain(reader.graph_execution_trace_to_tensor_value(trace))
            traces.append(row)
        alerts = sorted(monitor.alerts(), key=lambda alert: alert.wall_time) if monitor else []
        return {
            "executions": executions,
            "traces": traces,
            "run_id": reader.tfdbg_run_id(),
            "alerts": [[alert.op_type, alert.num_nan, alert.num_pos_inf, alert.num_neg_inf] for alert in alerts],
            "sources": [
                [*key, reader.source_lines(*key)] for key in reader.source_file_list() if "site-packages" not in key[1]
            ],
        }


def v1_as_read(root):
    dump = debug_data.DebugDumpDir(root, validate=False)
    nodes = {}
    for device in dump.devices():
        for node in dump.nodes(device):
            edges = {"inputs": dump.node_inputs(node, False, device), "controls": dump.node_inputs(node, True, device)}
            nodes[node] = {
                "op": dump.node_op_type(node, device),
                "recipients": dump.node_recipients(node, False, device),
                **edges,
            }
    tensors = {
        datum.tensor_name: {"device": datum.device_name, "value": plain(datum.get_tensor())}
        for datum in dump.dumped_tensor_data
        if datum.debug_op == "DebugIdentity"
    }
    return {"nodes": nodes, "tensors": tensors}
