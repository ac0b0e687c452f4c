"""A NaN that only XLA's fused arithmetic makes."""

import math

import pytest
import tensorflow as tf


def sine(third, gain):
    return tf.reduce_sum(tf.sqrt(1 - tf.cast(third * gain, tf.float32)))


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float32])
@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_trace_mode_names_its_line_and_guard_mode_leaves_it_open(record, dtype, mode):
    given = tf.constant([1 / 3] * 16, dtype), tf.constant([3.0] * 16, dtype)
    assert float(sine(*given)) == 0
    if not math.isnan(tf.function(sine, jit_compile=True)(*given)):
        pytest.skip("XLA rounds the product here")
    why = record(lambda: float(tf.function(sine, jit_compile=True)(*given)), mode=mode).why()
    if mode == "guard":
        assert (why.verdict, why.origin) == ("unknown", None)
    else:
        assert (why.origin.op, why.origin.line) == ("Sqrt", sine.__code__.co_firstlineno + 1)
        assert all(words in why.mechanism for words in ("sqrt of a negative number", "only when compiled"))
