"""A dense or convolutional layer: a product, and the bias that is added to it."""

import math
from typing import Any

from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.function import Function, Option
from opscope.recording.vocabulary import Kind


def product(terms: Expressions, key: int) -> Function | None:
    if terms.kind(key) != Kind.MATMUL:
        return None
    events, operands, result = terms.events, terms.operands(key), key
    if terms.name(key) in ("addmm", "baddbmm") and len(operands) == 3:
        operands = [*operands[1:], operands[0]]
    for user in terms.users(key) if len(operands) == 2 else ():
        others = [own for own in terms.operands(user) if terms.moves_behind(own)[-1] != key]
        if terms.kind(user) == Kind.ADD and len(others) == 1:
            bias = terms.moves_behind(others[0])[-1]
            if events.size[bias] < events.size[key] or not events.has_input[bias]:
                operands, result = operands + others, user
                break
    is_convolution = "conv" in terms.name(key)
    options = _window(terms, key) if is_convolution and len(operands) >= 2 else {}
    name = "convolution" if is_convolution else "matmul"
    return Function(name, key, frozenset([key, result]), result, operands, options)


def _window(terms: Expressions, key: int) -> dict[str, Option]:
    events, given = terms.events, terms.events.attributes(key)
    image, kernel = terms.operands(key)[:2]
    strides = given.get("stride", given.get("window_strides"))
    dilations, padding = given.get("dilation", given.get("rhs_dilation")), given.get("padding")
    if _are_whole(given.get("strides")) and given.get("data_format", "").endswith("C"):  # TensorFlow's
        strides, dilations = given["strides"][1:-1], given.get("dilations", [])[1:-1]
        if padding == "SAME" and _are_whole(dilations):
            axes = zip(events.dimensions(image)[1:], events.dimensions(kernel), strides, dilations, strict=False)
            padding = [_same_padding(*axis) for axis in axes]
        else:
            padding = [0] * len(strides) if padding == "VALID" else None
    if not _are_whole(strides) or given.get("transposed") or "backprop" in terms.name(key):
        return {}
    found = {"stride": Option("The stride", strides, key)}
    if _are_whole(dilations):
        found["dilation"] = Option("The dilation", dilations, key)
    is_padded_before = any("pad" in terms.name(op) for op in terms.moves_behind(image))
    if isinstance(padding, list) and not is_padded_before:
        ends = [each if isinstance(each, list) else [each, each] for each in padding]
        found["padding"] = Option("The padding before and after each axis", ends, key)
    return found


def _same_padding(extent: int, kernel: int, stride: int, dilation: int) -> list[int]:
    total = max((math.ceil(extent / stride) - 1) * stride + (kernel - 1) * dilation + 1 - extent, 0)
    return [total // 2, total - total // 2]


def _are_whole(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, int) and value > 0 for value in values)
