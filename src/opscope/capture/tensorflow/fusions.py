"""Computes a value as XLA does, in one kernel with the elementwise ops before it, which then round less."""

from typing import Any, NamedTuple

import tensorflow as tf

from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.editing import Editor
from opscope.capture.tensorflow.kernels import add_node, run_under_xla

_DEPTH = 5


class Fusion(NamedTuple):
    """A value of a replay. With a `node`, that made it from the `inputs`."""

    tensor: Any
    node: Any = None
    inputs: tuple["Fusion", ...] = ()

    def cut(self, depth: int = _DEPTH) -> "Fusion":
        """Or it would keep every value of the call alive."""
        if not depth:
            return Fusion(self.tensor)
        return self._replace(inputs=tuple(own.cut(depth - 1) for own in self.inputs))

    def fused(self) -> Any:
        if self.node is None:
            return self.tensor
        editor, arguments, names = Editor(private.FunctionDef()), list[Any](), dict[int, str]()

        def add(value: Fusion) -> str:
            if id(value.tensor) not in names and value.node is None:
                arguments.append(value.tensor)
                names[id(value.tensor)] = editor.add_argument(value.tensor.dtype)
            elif id(value.tensor) not in names:
                inputs = list(map(add, value.inputs))
                names[id(value.tensor)] = add_node(editor, value.node, inputs, f"op{len(names)}")[0][0]
            return names[id(value.tensor)]

        editor.add_result(add(self), tf.as_dtype(self.tensor.dtype))
        return run_under_xla(editor, 1, arguments)[0]
