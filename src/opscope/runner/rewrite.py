"""`opscope.rewrite_graph`, which imports TensorFlow only when it is called."""

import os
from typing import Any

from opscope.capture.watches import Watches


def rewrite_graph(graph_def: Any, watches: Watches, dump_to: str | os.PathLike[str] | None = None) -> Any:
    """Return a copy of a TensorFlow GraphDef in which each watched tensor is tapped before any consumer runs.

    The taps of `node:slot` are named `opscope/node/slot/value`, `.../summary` and `.../nan_count`, and can be fetched.
    With `dump_to` they also write all that they see into that folder, as a tfdbg dump.
    """
    from opscope.capture.tensorflow import graph_watches

    return graph_watches.rewrite_graph(graph_def, watches, dump_to)
