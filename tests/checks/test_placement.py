"""Where the examples are said to lie is where they do, through any reshapes and transposes."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.analysis.training.passes import Pass
from opscope.analysis.training.placement import Placements
from opscope.analysis.training.values import Op, Value

LENGTH = 6


def value(seq, name, shape, inputs, attributes=None):
    row = dict.fromkeys(("module", "slot", "forward_site")) | {"id": seq, "op": name, "kernel": name, "stack": seq}
    row |= {"kind": "view" if inputs else "input", "phase": "forward", "dtype": "float32", "attributes": attributes}
    made = Value(seq, Op(row, (None, None)), 1, shape, None, None, False, True, None, None, inputs)
    made.is_activation = bool(inputs)
    return made


@st.composite
def regrouped(draw, shape):
    """Another shape with as many elements."""
    size, lengths = math.prod(shape), []
    for _ in range(draw(st.integers(0, 2))):
        lengths.append(draw(st.sampled_from([own for own in range(1, size + 1) if not size % own])))
        size //= lengths[-1]
    return (*lengths, size)


@settings(max_examples=300)
@given(st.data(), st.lists(st.sampled_from([2, 3, 4, 12]), min_size=1, max_size=2))
def test_a_placement_that_is_no_guess_is_true(data, others):
    owners = np.broadcast_to(np.arange(LENGTH).reshape(-1, *[1] * len(others)), (LENGTH, *others))
    values = {value(0, "input", owners.shape, []): owners}
    for seq in range(1, data.draw(st.integers(2, 6))):
        if data.draw(st.booleans()):
            owners, name, attributes = owners.reshape(data.draw(regrouped(owners.shape))), "view", None
        else:
            order = data.draw(st.permutations(range(owners.ndim)))
            owners, name, attributes = owners.transpose(order), "permute", f'{{"dims": {list(order)}}}'
        values[value(seq, name, owners.shape, [*values][-1:], attributes)] = owners
    placements = Placements(Pass(value(9, "backward", None, [*values][-1:]), {}), LENGTH)

    assert next(iter(values)) in placements.of
    for own, placement in placements.of.items():
        if placement.stride is not None and not placement.is_guess:
            assert (values[own].ravel() == np.arange(own.size) // placement.stride % LENGTH).all()
