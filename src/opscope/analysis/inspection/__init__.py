"""Looking around in a recording: tensors, ops, edges, source and time."""
