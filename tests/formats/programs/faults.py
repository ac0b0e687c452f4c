"""Programs to run under TensorFlow's debugger. A comment with the case's name marks the line to blame."""

import numpy as np
import tensorflow as tf

CASES = {}


def case(verdict, step=0, **options):
    def register(program):
        CASES[program.__name__] = program, verdict, step, options
        return program

    return register


def recorded(*values):
    """A constant leaves no record, so an op makes the tensor."""
    return tf.constant(values) * 1.0


def every_dtype():
    table = tf.constant([[1.0, -2.0], [0.0, 4.0]])
    tf.unique(tf.reshape(tf.matmul(table, table), [-1]))
    for dtype in (tf.float16, tf.bfloat16, tf.float64, tf.int64, tf.bool):
        tf.cast(table, dtype)
    tf.reshape(tf.range(12.0), [2, 1, 1, 3, 1, 1, 2])
    tf.strings.join(["\x1b[2J", "text"])
    tf.complex(table, table)


def branch_after_loop():
    every_dtype()
    weight = tf.Variable([1.0, 2.0, 3.0])

    @tf.function
    def step(x, count):
        with tf.GradientTape() as tape:
            h = x * weight
            for _ in tf.range(count):
                h -= 1.0
            if tf.reduce_sum(h) > 0.0:  # noqa: SIM108
                h = tf.math.log(h)  # branch_after_loop
            else:
                h = tf.square(h)
            loss = tf.reduce_sum(h)
        return loss, tape.gradient(loss, weight)

    for count in (1, 5, 3):
        step(recorded(2.0, 2.0, 2.0), tf.constant(count))
    recorded(1.0, 0.0) / 0.0  # a later fault


def poisoned_state(steps=6):
    state = tf.Variable([1.0, 2.0])

    @tf.function
    def step(gain):
        scale = tf.sqrt(gain)  # poisoned_state
        state.assign(tf.tanh(state * scale))
        return tf.reduce_sum(state)

    for at in range(steps):
        step(tf.constant(-1.0 if at == 3 else 1.0))


@case("unknown", circular_buffer_size=20)
def small_buffer():
    poisoned_state(30)


@case("unknown", circular_buffer_size=6)
def eager_buffer():
    value = tf.sqrt(recorded(-1.0))
    for _ in range(10):
        value = tf.math.log(value)
        value = value * 2.0


@case("fault", step=None, circular_buffer_size=20)
def late_in_buffer():
    @tf.function
    def step(gain):
        return tf.sqrt(gain) + 1.0  # late_in_buffer

    for at in range(30):
        step(tf.constant(-1.0 if at == 28 else 1.0))


@case("unknown", op_regex="Log|Sum")
def filtered_out():
    tf.function(lambda x: tf.reduce_sum(tf.math.log(tf.sqrt(x))))(recorded(-1.0, 2.0))


@case("fault", tensor_dtypes=[tf.float32])
def only_floats():
    @tf.function
    def pick(x):
        return tf.argmax(x), tf.math.rsqrt(x)  # only_floats

    pick(recorded(0.0, 2.0))


@case("healthy")
def masks():
    best, mask = tf.Variable(np.inf), tf.constant([0.0, -np.inf])

    @tf.function
    def attend(x):
        weights = tf.nn.softmax(x + mask) + tf.where(x > 0, tf.math.log(x), 0.0)
        best.assign(tf.minimum(best, tf.reduce_sum(weights)))
        return weights, tf.where(x > 0, x, -np.inf)

    best.read_value()
    attend(recorded(1.0, -1.0))
    tf.nn.softmax(recorded(1.0, 2.0) + mask)


@case("fault", step=1)
def masked_row():
    @tf.function
    def attend(x):
        scores = tf.where(x > 0, x, -np.inf)
        return tf.nn.softmax(scores)  # masked_row

    attend(recorded(1.0, -1.0))
    attend(recorded(-1.0, -1.0))


@case("fault")
def harmless_first():
    @tf.function
    def loss(x):
        safe = tf.where(x > 0, tf.math.log(x), 0.0)
        return tf.reduce_sum(tf.exp(safe * 200.0))  # harmless_first

    loss(recorded(-1.0, 9.0))


@case("fault")
def before_nested_call():
    @tf.function
    def inner(a):
        return tf.math.log(a)

    @tf.function
    def outer(x):
        return inner(tf.sqrt(x))  # before_nested_call

    outer(recorded(-1.0, 4.0))


@case("fault")
def in_first_of_two_calls():
    @tf.function
    def inner(a):
        return tf.acos(a)  # in_first_of_two_calls

    @tf.function
    def outer(x):
        return tf.math.log(inner(x * 4.0) + inner(x))

    outer(recorded(0.5, 0.1))


@case("fault")
def through_tensor_array():
    @tf.function
    def unroll(x):
        rows = tf.TensorArray(tf.float32, 4)
        for at in tf.range(4):
            x = x - 1.0
            rows = rows.write(at, 1.0 / x)  # through_tensor_array
        return tf.reduce_sum(rows.stack())

    unroll(recorded(2.0))


@case("fault")
def in_iteration_two():
    @tf.function
    def shrink(x):
        for _ in tf.range(5):
            x = tf.math.log(x)  # in_iteration_two
        return x

    shrink(recorded(2.0))


@case("fault", step=1)
def gradient_of_sqrt():
    weight = tf.Variable([1.0, 2.0])

    @tf.function
    def train(x):
        with tf.GradientTape() as tape:
            other = tf.sqrt(weight + 5.0)
            distance = tf.sqrt(tf.reduce_sum(tf.square(weight * x)))  # gradient_of_sqrt
            loss = distance + tf.reduce_sum(other)
        weight.assign_sub(0.1 * tape.gradient(loss, weight))

    train(recorded(1.0, 1.0))
    train(recorded(0.0, 0.0))


@case("fault")
def loss_and_gradient():
    weight = tf.Variable([0.0, 2.0])

    @tf.function
    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.math.log(weight))  # loss_and_gradient
        weight.assign_sub(tape.gradient(loss, weight))
        return loss

    train()


@case("fault", step=2)
def eager_gradient():
    weight = tf.Variable([1.0, 2.0])
    for scale in (2.0, 1.0, 0.0, 1.0):
        with tf.GradientTape() as tape:
            h = weight * scale
            loss = tf.reduce_sum(tf.pow(h, 0.5))  # eager_gradient
        weight.assign_sub(0.1 * tape.gradient(loss, weight))


@case("healthy")
def discarded_gradient():
    weight = tf.Variable([1.0], dtype=tf.float16)
    with tf.GradientTape() as tape:
        loss = tf.cast(weight * 2.0, tf.float32) * 1e6
    gradient = tape.gradient(loss, weight)
    if tf.reduce_all(tf.math.is_finite(gradient)):
        weight.assign_sub(gradient)


@case("fault")
def eager_into_function():
    halved = tf.function(lambda x: tf.math.log(x / 2.0))
    halved(tf.math.log1p(recorded(-3.0)))  # eager_into_function


@case("unknown")
def unrecorded_data():
    tf.function(lambda x: tf.math.log(tf.matmul(x, x)))(tf.constant([[np.nan]]))


@case("fault", step=None)  # the pipeline may run ahead of the steps
def in_the_pipeline():
    batches = tf.data.Dataset.from_tensor_slices([[4.0], [-1.0]])
    batches = batches.map(lambda x: tf.sqrt(x + 0.5))  # in_the_pipeline
    double = tf.function(lambda x: x * 2.0)
    for batch in batches:
        double(batch)


@case("unknown")
def either_branch():
    @tf.function
    def choose(x):
        return tf.where(x > -2.0, tf.sqrt(x), tf.math.log(x))

    choose(recorded(-1.0, 3.0))
