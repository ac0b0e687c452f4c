"""What is particular to guard mode in TensorFlow. The conformance suite has what all frameworks share."""

import math

import numpy as np
import pytest
import tensorflow as tf
from harness import line_of


def test_a_replay_leaves_variables_and_random_numbers_as_they_were(record):
    def program():
        tf.random.set_seed(0)
        calls, total = tf.Variable(0), tf.Variable(0.0)

        @tf.function
        def function(x):
            calls.assign_add(1)
            total.assign_add(draw := tf.random.uniform([]))
            return tf.math.log(x * draw)  # log of a draw

        return [str(float(function(tf.constant(x)))) for x in (1.0, 0.0, 1.0)], int(calls), float(total)

    recording = record(program, mode="guard")
    assert recording.result == program()
    assert (recording.why().origin.line, recording.why().origin.step) == (line_of(__file__, "# log of" + " a draw"), 1)


def test_a_gradient_that_is_nan_only_under_xla_is_named_without_a_probe_of_its_own(record):
    weight = tf.Variable([0.0, 1.0])

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.sqrt(weight)))
        weight.assign_sub(tape.gradient(loss, weight))

    origin = record(step, mode="guard").why().origin
    assert (origin.op, origin.phase) == ("SqrtGrad", "backward")


def test_data_that_is_traced_into_a_graph_is_input(record):
    weight, batch = tf.Variable([1.0, 1.0]), np.array([1.0, np.nan], "float32")

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * batch)
        weight.assign_sub(tape.gradient(loss, weight))

    why = record(step, mode="guard").why()
    assert (why.origin.op, why.origin.phase, why.mechanism_id) == ("Const", "input", "bad_data")


def test_a_fault_that_cannot_be_replayed_comes_with_the_command_that_traces_it(record):
    @tf.function(jit_compile=True)
    def function(x):
        for _ in tf.range(3):
            x = tf.sqrt(x - tf.random.uniform([]))
        return x

    why = record(lambda: [float(function(tf.constant(x))) for x in (1e9, 1e9, -1.0)], mode="guard").why()
    assert (why.verdict, why.origin, why.remedy) == ("unknown", None, 'To trace it: opscope.record(steps="2:3")')


@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_computed_infinity_that_joins_a_mask_is_not_taken_for_part_of_it(record, is_fixed):
    @tf.function
    def scores(length, weights):
        return tf.where(tf.range(9) < length, 1.0, -math.inf) + tf.math.log(weights)

    def program():
        for step in range(7):
            weights = tf.constant([[1.0], [float(step < 6)]])
            tf.nn.softmax(scores(tf.constant(8 if is_fixed else step + 1), weights)).numpy()

    why = record(program, mode="guard").why()
    expected = ("fault", "Log") if is_fixed else ("unknown", None)
    assert (why.verdict, why.origin and why.origin.op) == expected
    assert is_fixed or why.remedy == 'To trace it: opscope.record(steps="6:7")'


def test_a_function_sums_only_its_loss_state_and_results(record):
    weight = tf.Variable(tf.ones((3, 3)))

    def step(x):
        with tf.GradientTape() as tape:
            for _ in range(10):
                x = tf.exp(-x @ weight)
            loss = tf.reduce_mean(x)
        weight.assign_sub(tape.gradient(loss, weight))
        return x, loss

    def sums(mode):
        (graph,) = record(lambda: tf.function(step)(tf.ones((2, 3))), mode=mode).rewritten.values()
        return sum(node.name.startswith("opscope/Sum") for node in graph.library.function[0].node_def)

    assert (sums("guard"), sums("trace") >= 20) == (4, True)  # the loss, the weight and two results


@pytest.mark.parametrize("is_xla", [False, True])
def test_variables_that_are_summed_together_are_told_apart_and_each_put_back(record, is_xla):
    weights = [tf.Variable([start, 9.0], name=f"weight{at}") for at, start in enumerate([8.0, 2.0, 5.0])]

    @tf.function(jit_compile=is_xla)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.add_n([tf.reduce_sum(tf.sqrt(weight)) for weight in weights])
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(tf.math.ceil(gradient))

    recording = record(lambda: [step() for _ in range(5)], mode="guard")
    why, (graph,) = recording.why(), recording.rewritten.values()
    assert (why.origin.op, why.origin.step) == ("SqrtGrad", 2)
    assert "the variable weight1" in why.harm.text
    assert [weight.numpy().tolist() for weight in weights] == [[6, 7], [0, 7], [3, 7]]
    sums = [node for node in graph.library.function[0].node_def if node.name.startswith("opscope/Sum")]
    assert len(sums) == 1


def test_variables_that_are_alike_only_at_first_are_not_summed_together(record):
    def program():
        growing = [tf.Variable([1.0], shape=[None]) for _ in range(2)]
        unchecked = [tf.Variable([1.0], validate_shape=False) for _ in range(2)]

        @tf.function(reduce_retracing=True)
        def step(values, first, second):
            for variable in (*growing, first, second):
                variable.assign_add(variable)
            unchecked[0].assign(values)
            unchecked[1].assign([2.0])

        for size in (1, 2, 3, 3):
            growing[0].assign(tf.ones(size))
            step(tf.ones(size), tf.Variable(tf.ones(size)), tf.Variable(tf.ones(2)))
        return [variable.numpy().tolist() for variable in (*growing, *unchecked)]

    recording = record(program, mode="guard")
    assert (recording.result, recording.why().verdict) == (program(), "healthy")
