"""Random programs, in which a fault is planted among harmless masks."""

import numpy as np
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

VISIBLE = np.array([[True, True, False]] * 2)


def masked_softmax(x):
    return tf.nn.softmax(tf.where(VISIBLE, x, -np.inf))


def guarded_log(x):
    return x + tf.where(x > 9, tf.math.log(x - 9), 0.0)


def planted(x):
    return tf.math.rsqrt(tf.tanh(x) - 2)


STAGES = [tf.tanh, masked_softmax, guarded_log, lambda x: x @ tf.ones([3, 3]) / 9, lambda x: x[::-1] * 0.5]
WRAPPERS = [
    lambda stage: stage,
    lambda stage: tf.function(stage, autograph=False),
    lambda stage: (
        lambda x: tf.cond(tf.size(x) + tf.random.uniform([], 0, 1, tf.int32) > 0, lambda: stage(x), lambda: x)
    ),
    lambda stage: lambda x: tf.while_loop(lambda x: True, lambda x: [stage(x)], [x], maximum_iterations=2)[0],
]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.sampled_from(STAGES), st.lists(st.sampled_from(WRAPPERS), max_size=2)), min_size=1, max_size=4
    ),
    st.data(),
)
def test_a_graph_gives_the_values_and_the_origin_that_eager_execution_does(record, stages, data):
    has_fault = data.draw(st.booleans())
    if has_fault:
        at = data.draw(st.integers(0, len(stages) - 1))
        stages = [*stages[:at], (planted, stages[at][1]), *stages[at + 1 :]]

    def program(x):
        for stage, wrappers in stages:
            for wrapper in wrappers:
                stage = wrapper(stage)
            x = stage(x)
        return x

    start = tf.reshape(tf.range(6.0), [2, 3]) / 6
    expected = program(start).numpy()
    modes = "trace", data.draw(st.sampled_from(["trace", "guard"]))
    for function, mode in zip((program, tf.function(program, autograph=False)), modes, strict=True):
        recording = record(lambda function=function: function(start).numpy(), mode=mode)
        why = recording.why()
        np.testing.assert_allclose(recording.result, expected, rtol=1e-5)
        assert (why.verdict, why.origin and why.origin.op) == (("fault", "Rsqrt") if has_fault else ("healthy", None))
