"""What TensorFlow programs are made of, each with a fault that must be named or results that must not change."""

import contextlib
import inspect
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import cli, strict_json

import opscope

v1 = tf.compat.v1
both_backends = pytest.mark.parametrize("jit", [False, True], ids=["graph", "xla"])
all_modes = pytest.mark.parametrize("jit", [None, False, True], ids=["eager", "graph", "xla"])


def compiled(function, jit):
    return function if jit is None else tf.function(function, jit_compile=jit)


def blamed(recording):
    """The underlined expression."""
    why = recording.why()
    assert why.verdict == "fault", why.summary
    excerpt = why.source[0]
    return excerpt.lines[0][excerpt.start : excerpt.end if len(excerpt.lines) == 1 else None].strip()


def descend(loss, start, jit):
    weight = tf.Variable(start)

    def step():
        with tf.GradientTape() as tape:
            value = loss(weight * 1)
        weight.assign_sub(0.1 * tape.gradient(value, weight))
        return value

    return compiled(step, jit)


@all_modes
@pytest.mark.parametrize("wrapper", ["plain", "nested", "cond", "loop", "case"])
def test_a_gradient_is_blamed_at_its_forward_line(record, jit, wrapper):
    def root(x):
        return tf.sqrt(x * x)

    wrapped = {
        "plain": root,
        "nested": tf.function(root),
        "cond": lambda x: tf.cond(x < 1, lambda: root(x), lambda: x),
        "loop": lambda x: tf.while_loop(lambda x: True, lambda x: [root(x)], [x], maximum_iterations=2)[0],
        "case": lambda x: tf.switch_case(tf.cast(x, tf.int32) + 1, [lambda: x, lambda: root(x), lambda: -x]),
    }[wrapper]
    recording = record(descend(wrapped, 0.0, jit))
    assert (blamed(recording), recording.why().origin.phase) == ("tf.sqrt(x * x)", "backward")


@all_modes
def test_a_custom_gradient_is_blamed_at_its_own_line(record, jit):
    @tf.custom_gradient
    def square(x):
        return x * x, lambda upstream: upstream / x

    recording = record(descend(square, 0.0, jit))
    assert (blamed(recording), recording.why().origin.phase) == ("upstream / x", "backward")


def test_a_fault_that_only_xla_has_is_replayed_with_xla(record):
    def loss(x):
        return tf.sqrt(x) ** 2

    assert record(descend(loss, [0.0, 1.0], False)).why().verdict == "healthy"
    assert blamed(record(descend(loss, [0.0, 1.0], True))) == "tf.sqrt(x)"


def test_a_rewrite_that_makes_a_graph_stable_is_left_to_work(record):
    function = tf.function(lambda x: tf.math.log(tf.nn.softmax(x)))
    recording = record(lambda: function(tf.constant([[0.0, 200.0]])).numpy().tolist())
    assert (recording.result, recording.why().verdict) == ([[-200, 0]], "healthy")


def test_autograph_gives_the_users_own_line_within_a_long_statement(record):
    @tf.function
    def function(x):
        for _ in tf.range(3):
            if x > 0:
                x = tf.add(
                    tf.math.log(x),
                    tf.sqrt(x - 2),
                )
        return x

    recording = record(lambda: float(function(tf.constant(3.0))))
    lines, first = inspect.getsourcelines(function.python_function)
    assert blamed(recording) == "tf.sqrt(x - 2)"
    assert recording.why().origin.line == first + next(at for at, line in enumerate(lines) if "sqrt" in line)
    assert not [file for file in recording.source_files() if "autograph_generated" in file.file]


@both_backends
def test_a_fault_in_a_loop_names_the_iteration(record, jit):
    @tf.function(jit_compile=jit)
    def function(x):
        for _ in tf.range(9):
            x = x - 1 + 0 * tf.math.log(x)
        return x

    recording = record(lambda: float(function(tf.constant(5.0))))
    assert (blamed(recording), recording.why().iteration) == ("tf.math.log(x)", 5)


def test_a_loop_that_cannot_be_replayed_gives_an_honest_unknown(record):
    @tf.function(jit_compile=True)
    def function(x):
        for _ in tf.range(3):
            x = tf.sqrt(x - 5 - tf.random.uniform([]))
        return x

    why = record(lambda: float(function(tf.constant(1.0)))).why()
    assert (why.verdict, why.origin) == ("unknown", None)
    assert "random numbers of a loop under XLA" in why.summary


def test_each_training_call_is_a_step_in_whichever_loop_it_is(record):
    step = descend(tf.square, 1.0, False)

    def program():
        step()
        for _ in range(2):
            step()
        for _ in range(3):
            step()

    assert [tensor.step for tensor in record(program).tensors(op="Square$")] == list(range(6))


@all_modes
def test_an_epsilon_that_float16_cannot_hold_is_named(record, jit):
    function = compiled(lambda x: x / (x * x + 1e-8), jit)
    why = record(lambda: function(tf.constant([0.0, 1.0], tf.float16)).numpy()).why()
    assert (why.mechanism_id, "1e-08 rounds to 0 in float16" in why.mechanism) == ("epsilon_underflow", True)


def test_a_compiled_run_that_diverges_is_explained_by_its_loss(record):
    step = descend(lambda x: 1000 * x * x, 1.0, False)
    why = record(lambda: [step() for _ in range(20)]).why()
    assert (why.mechanism_id, why.trend[-1].step) == ("growth", why.origin.step - 1)
    assert why.mechanism.startswith("growth over steps: the loss rose from")


def test_variables_made_inside_a_function_and_shapes_that_lie_do_no_harm(record):
    made = []

    @tf.function
    def function():
        if not made:
            made.append(tf.Variable(tf.ones([3, 1]) * 2))
        made[0].assign_add(tf.ones([3, 1]))
        values = tf.numpy_function(lambda: np.ones([2, 2], "float32"), [], tf.float32)
        values.set_shape([None])
        return tf.reduce_sum(tf.reshape(values * 2, [-1])) + made[0][0, 0]

    recording = record(lambda: [float(function()), float(function())])
    assert (recording.result, recording.why().verdict) == ([11, 12], "healthy")


def test_an_op_under_vectorized_map_keeps_its_own_line(record):
    def root(row):
        return tf.sqrt(row) + 1

    assert blamed(record(lambda: tf.vectorized_map(root, -tf.ones([2, 3])).numpy())) == "tf.sqrt(row)"


def test_a_function_that_calls_a_legacy_function_is_entered(record):
    def loss(logits):
        return tf.reduce_sum(tf.nn.ctc_loss([[1]], logits, [1], [2], logits_time_major=False, blank_index=0))

    assert record(descend(loss, np.zeros([1, 2, 3], "float32"), False)).why().verdict == "healthy"


def test_acting_before_the_first_update_does_not_shift_the_steps(record):
    def program():
        weight, optimizer, act = tf.Variable(3.0), keras.optimizers.SGD(0.0), tf.function(tf.exp)
        for episode in range(4):
            for _ in range(3):
                act(weight)
            with tf.GradientTape() as tape:
                loss = weight * tf.math.log(2.0 - episode)
            optimizer.apply([tape.gradient(loss, weight)], [weight])

    assert record(program).why().origin.step == 2


def test_a_label_out_of_range_under_xla_is_named(record):
    function = tf.function(tf.nn.sparse_softmax_cross_entropy_with_logits, jit_compile=True)
    why = record(lambda: function(tf.constant([0, 3]), tf.ones([2, 3])).numpy()).why()
    assert why.mechanism == "label out of range: the labels go from 0 to 3, but there are 3 classes."


def test_a_write_in_either_branch_keeps_its_origin(record):
    scores = tf.Variable([0.0, 0.0])

    @tf.function
    def store(x, is_raw):
        tf.cond(is_raw, lambda: scores.assign(tf.math.log(x)), lambda: scores.assign(x))
        tf.cond(is_raw, lambda: scores, lambda: scores.assign(x * 2))

    recording = record(
        lambda: [store(tf.constant([0.0, 1.0]), tf.constant(True)), float(tf.reduce_sum(scores - scores))]
    )
    assert blamed(recording) == "tf.math.log(x)"


def test_a_variable_whose_sum_overflows_first_is_still_caught_when_it_does(record):
    total = tf.Variable(tf.fill([1000], 1e35))
    grow = tf.function(lambda: (total.assign(total * 8), None)[1])
    why = record(lambda: [grow() for _ in range(6)]).why()
    assert (why.origin.op, why.origin.step) == ("Mul", 3)


def test_a_replay_repeats_no_side_effect(record, capfd):
    counter, calls = tf.Variable(0.0), []

    @tf.function
    def function(iterator):
        x = next(iterator)
        counter.assign_add(1.0)
        tf.py_function(lambda: calls.append(1), [], [])
        tf.print("printed")
        return tf.sqrt(-x)

    def program():
        iterator = iter(tf.data.Dataset.from_tensor_slices([1.0, 2.0]))
        return float(function(iterator)), float(next(iterator))

    recording = record(program)
    assert (blamed(recording), recording.result[1]) == ("tf.sqrt(-x)", 2)
    assert (counter.numpy(), calls, capfd.readouterr().err.count("printed\n")) == (1, [1], 1)


def test_a_count_of_bad_batches_does_not_have_every_later_step_replayed(record):
    count = tf.Variable(0)

    @tf.function
    def step(x):
        count.assign_add(tf.cast(tf.math.is_nan(tf.sqrt(x)), tf.int32))

    recording = record(lambda: [step(tf.constant(x)) for x in (-1.0, 1.0, 4.0, 9.0)])
    assert [tensor.step for tensor in recording.tensors(op="Sqrt") if tensor.max is not None or tensor.nan] == [0]


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_metric_that_holds_a_nan_does_not_have_every_later_step_replayed(record, mode):
    metric = keras.metrics.Mean()
    update = tf.function(lambda x: metric.update_state(tf.sqrt(x)))

    def program():
        for x in (-1.0, 1.0, 4.0, 9.0):
            update(tf.constant(x))
        return float(metric.result())

    recording = record(program, mode=mode)
    assert (blamed(recording), recording.why().origin.step) == ("tf.sqrt(x)", 0)
    assert not [tensor for tensor in recording.tensors(op="Sqrt") if tensor.step > 1 and tensor.max is not None]


def test_edges_cross_functions_and_variables_and_control_edges_are_kept(record):
    total = tf.Variable(1.0)
    add = tf.function(lambda x: total.assign_add(tf.square(x, name="squared")))
    inner = tf.function(lambda: tf.sqrt(total, name="root"))

    @tf.function
    def outer(x):
        with tf.device("/cpu:0"), tf.control_dependencies([tf.negative(x, name="aside")]):
            return tf.reduce_sum(inner() + tf.negative(x, name="negated"), keepdims=True, name="summed")

    recording = record(lambda: [add(tf.constant(2.0)), outer(tf.ones(2))])
    summed = recording.op("summed")
    assert "squared:0" in [branch.name for branch in recording.tree("summed", "inputs", depth=12).branches]
    assert (summed.attributes["keep_dims"], summed.device.lower().endswith("cpu:0")) == (True, True)
    assert "aside:0" in [branch.name for branch in recording.op("negated").producers.branches if branch.control]
    assert "negated:0" in [branch.name for branch in recording.op("aside").recipients.branches if branch.control]


def test_a_value_keeps_its_origin_through_a_variable_and_a_later_call(record):
    scores = tf.Variable([0.0, 0.0])
    store = tf.function(lambda x: scores.assign(tf.math.log(x)))
    use = tf.function(lambda: tf.reduce_sum(scores * 0.0 + scores - scores))
    recording = record(lambda: [store(tf.constant([0.0, 1.0])), opscope.step(), float(use())])
    assert (blamed(recording), recording.why().origin.step, recording.why().harm.site.step) == ("tf.math.log(x)", 0, 1)


def test_a_variable_given_straight_to_an_eager_op_keeps_its_origin(record):
    def program():
        scores = tf.Variable([0.0, 0.0])
        scores.assign(tf.math.log([0.0, 1.0]))
        return float(tf.reduce_sum(tf.raw_ops.Sub(x=scores, y=scores)))

    assert blamed(record(program)) == "tf.math.log([0.0, 1.0])"


def test_a_function_traced_before_the_recording_is_still_entered(record):
    forward, gradient = descend(lambda x: tf.math.log(x - 1), 1.0, False), descend(lambda x: tf.acos(x + 1), 0.0, False)
    for function in (forward, gradient):
        function.get_concrete_function()
    assert "tf.math.log(x - 1)" in blamed(record(forward))
    assert "traced before the recording began" in record(gradient).why().summary


@pytest.mark.parametrize("jit", [None, False], ids=["eager", "graph"])
def test_a_run_that_check_numerics_ends_is_explained(tmp_path, answer_unasked, jit):
    function = compiled(lambda x: tf.debugging.check_numerics(2 * tf.math.log(x), "mine"), jit)
    with pytest.raises(tf.errors.InvalidArgumentError) as raised, opscope.record(tmp_path):
        function(tf.constant([0.0, 1.0]))
    assert "_watched" not in raised.value.message
    assert (blamed(opscope.open(tmp_path)), opscope.open(tmp_path).why().harm.kind) == ("tf.math.log(x)", "error")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("read", [np.array, np.mean, str, float, "{:.3f}".format, lambda tensor: np.sum([tensor])])
def test_each_way_of_reading_a_value_out_is_seen(record, read):
    recording = record(
        lambda: (read(tf.sqrt(tf.constant(-1.0))), np.array(tf.constant(["text"])), np.array(tf.ones(2, tf.bfloat16)))
    )
    assert (blamed(recording), recording.why().harm.kind) == ("tf.sqrt(tf.constant(-1.0))", "read_out")
    assert [array.tolist() for array in recording.result[1:]] == [[b"text"], [1, 1]]


def test_a_program_that_catches_the_error_and_ends_is_explained_too(record):
    def program():
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            tf.function(lambda x: tf.debugging.check_numerics(tf.sqrt(x), "mine"))(tf.constant(-1.0))

    assert blamed(record(program)) == "tf.sqrt(x)"


def test_every_hook_is_taken_out_again(record):
    def hooks():
        return keras.layers.Layer.__call__, keras.optimizers.LossScaleOptimizer.scale_loss, tf.Graph._create_op_internal

    before = hooks()
    assert record(hooks).result != before
    assert hooks() == before


def test_ops_of_other_threads_are_recorded(record):
    def program():
        thread = threading.Thread(target=lambda: float(tf.sqrt(tf.constant(-1.0))))
        thread.start()
        thread.join()

    assert blamed(record(program)) == "tf.sqrt(tf.constant(-1.0))"


@pytest.mark.parametrize("parallel", [None, 2])
def test_a_fault_in_a_map_function_is_followed_through_shuffling_and_batching(record, parallel):
    def program():
        rows = np.arange(-1, 23, dtype="float32").reshape(8, 3)
        dataset = tf.data.Dataset.from_tensor_slices(rows).map(lambda x: tf.sqrt(x), num_parallel_calls=parallel)
        dataset = dataset.shuffle(8, seed=0).batch(4).map(lambda x: x * 2).prefetch(1)
        return [float(tf.reduce_sum(batch)) for batch in dataset]

    assert blamed(record(program)) == "tf.sqrt(x)"


def test_a_mapped_dataset_can_be_checkpointed_and_outlives_the_recording(record, tmp_path):
    def program():
        iterator = iter(tf.data.Dataset.from_tensor_slices([4.0, 9.0, -1.0]).map(tf.sqrt))
        next(iterator)
        tf.train.Checkpoint(iterator=iterator).save(tmp_path / "checkpoint")
        return iterator

    np.testing.assert_array_equal(list(record(program).result), [3, np.nan])


def test_a_loop_over_a_dataset_inside_a_function_counts_its_steps(record):
    weight = tf.Variable(1.0)

    @tf.function
    def epoch(dataset):
        for x in dataset:
            with tf.GradientTape() as tape:
                loss = weight * tf.math.log(x)
            weight.assign_sub(0.1 * tape.gradient(loss, weight))

    recording = record(lambda: epoch(tf.data.Dataset.from_tensor_slices([1.0, 2.0, 3.0, 0.0, 5.0])))
    assert (blamed(recording), recording.why().origin.step) == ("tf.math.log(x)", 3)


class Root(keras.layers.Layer):
    def call(self, x):
        return tf.sqrt(x)


def keras_model(policy="float32", **options):
    keras.utils.set_random_seed(0)
    layers = [Root(name="root", dtype=policy), keras.layers.Dense(4, dtype=policy), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(1)], name="model")
    model.compile(options.pop("optimizer", "adam"), "mse", **options)
    return model


def keras_data(spoiled_row=None):
    x = np.random.default_rng(0).random((16, 3), "float32")
    if spoiled_row is not None:
        x[spoiled_row] = -1
    return x, x[:, :1].copy()


KERAS_OPTIONS = [{"steps_per_execution": 3}, {"steps_per_execution": 3, "jit_compile": True}, {"run_eagerly": True}]


@pytest.mark.parametrize("options", KERAS_OPTIONS, ids=str)
def test_fit_names_the_layer_and_the_batch(record, options):
    model = keras_model(**options)
    recording = record(lambda: model.fit(*keras_data(9), batch_size=2, shuffle=False, verbose=0))
    origin = recording.why().origin
    assert (blamed(recording), origin.module, origin.step) == ("tf.sqrt(x)", "model/root", 4)
    assert [
        tensor.finite for step in (3, 4) for tensor in recording.tensors(step=step, op="Sqrt$", module="model")
    ] == [True, False]


@pytest.mark.parametrize("options", [{}, *KERAS_OPTIONS[1:]], ids=str)
def test_fit_gives_the_weights_of_the_plain_run(record, options):
    def program():
        model = keras_model(**options)
        model.fit(*keras_data(), batch_size=4, epochs=2, validation_data=keras_data(), verbose=0)
        return np.concatenate([weights.ravel() for weights in model.get_weights()])

    recording = record(program)
    np.testing.assert_allclose(recording.result, program(), rtol=0, atol=0 if "run_eagerly" in options else 1e-5)
    assert (recording.why().verdict, recording.run_info().steps) == ("healthy", 8)
    assert {tuple(tensor.shape or ()) for tensor in recording.tensors(step=0, op="Sqrt$", module="model")} <= {
        (4, 3),
        (),
    }


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_evaluate_and_predict_are_reported_but_not_stopped(record, method):
    model, data = keras_model(), keras_data(5)[: 2 if method == "evaluate" else 1]
    recording = record(lambda: getattr(model, method)(*data, batch_size=2, verbose=0))
    assert (blamed(recording), recording.why().origin.step, recording.why().harm.kind) == ("tf.sqrt(x)", 2, "read_out")
    assert recording.result is not None


def test_a_loss_scaler_may_skip_updates_until_its_scale_is_down_to_one(record):
    def fit(scale, x):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=scale)
        layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="mixed_float16"), Root()]
        model = keras.Sequential([keras.Input([3]), *layers])
        model.compile(optimizer, "mse")
        model.fit(x, keras_data()[1], batch_size=2, verbose=0)

    healthy = record(lambda: fit(2.0**20, keras_data()[0])).why()
    stuck = record(lambda: fit(4.0, np.zeros((16, 3), "float32"))).why()
    assert (healthy.verdict, "The loss scaler skipped" in healthy.details[0]) == ("healthy", True)
    assert (stuck.harm.kind, stuck.harm.site.step, stuck.mechanism_id) == ("scaler", 2, "singular_gradient")


@pytest.mark.parametrize("has_debug_info", [False, True])
def test_an_op_of_a_loaded_model_is_blamed_where_it_was_first_made(record, tmp_path, has_debug_info):
    module = tf.Module()
    module.shift = tf.Variable(1.0)
    module.run = tf.function(lambda x: tf.math.log(x - module.shift), input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, tmp_path / "model", options=tf.saved_model.SaveOptions(save_debug_info=has_debug_info))

    def program():
        loaded = tf.saved_model.load(tmp_path / "model")
        return loaded.run(tf.ones(2)).numpy()

    recording = record(program)
    assert ("tf.math.log(x - module.shift)" if has_debug_info else "loaded.run(tf.ones(2))") in blamed(recording)
    assert recording.why().origin.op == "Log"


def test_each_run_of_a_session_is_a_step_with_its_feeds_and_fetches(record):
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, [2], name="x"), v1.Variable(1.0)
        loss = tf.reduce_sum(weight * x, name="loss")
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss, name="train")
        recording = record(
            lambda: [
                session.make_callable(weight.initializer)(),
                *(session.run([loss, train], {x: [1, step]}) for step in (1, 2)),
            ]
        )
    assert [loss for loss, _ in recording.result[1:]] == pytest.approx([2, 2.4])
    info = strict_json(cli("ri", recording.path, "--json").stdout)
    assert (info["steps"], info["feeds"], info["fetches"]) == (3, ["x:0"], ["loss:0", "train"])
    assert [(feed.feed, feed.max) for feed in recording.feeds(step=2) if feed.feed] == [("x:0", 2)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_fault_inside_a_sessions_loop_is_named(record, version):
    (v1.disable_control_flow_v2 if version == 1 else v1.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [])

            def body(count, x):
                root = tf.sqrt(x)
                return count + 1, root - 2

            result = tf.while_loop(lambda count, x: count < 4, body, [0, x])
            recording = record(lambda: session.run(result, {x: 25}))
    finally:
        v1.enable_control_flow_v2()
    assert "tf.sqrt(x)" in blamed(recording)


def test_an_imported_graph_with_version_1_control_flow_runs_as_it_did(record):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as made:
            x = v1.placeholder(tf.float32, [], name="x")
            (looped,) = tf.while_loop(lambda y: y < 9, lambda y: [tf.cond(y > 2, lambda: y * 2, lambda: y + 1)], [x])
            tf.exp(tf.cond(x > 0, lambda: -looped, lambda: tf.sqrt(x)), name="result")
    finally:
        v1.enable_control_flow_v2()
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(made.as_graph_def(), name="")
        recording = record(lambda: [session.run("result:0", {"x:0": value}) for value in (1, -1)])
    np.testing.assert_allclose(recording.result, [np.exp(-12), np.nan], rtol=1e-6)
    assert (recording.why().origin.name, recording.why().origin.step) == ("cond/Sqrt:0", 1)


def test_graphs_are_dumped_before_and_after_they_are_rewritten(record, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_DUMP_GRAPH_PREFIX", str(tmp_path / "dumps"))
    record(lambda: tf.function(lambda x: tf.square(x))(tf.ones(2)))
    before, after = (next((tmp_path / "dumps").glob(f"*.{when}_opscope*")).read_text() for when in ("before", "after"))
    assert ("Square" in before, "opscope/Sum" in before, "opscope/Sum" in after) == (True, False, True)


def test_compiled_calls_stay_within_the_disk_budget_and_keep_the_fault(record):
    function = tf.function(lambda x: tf.math.log(tf.reduce_sum(tf.stack([x * factor for factor in range(1, 20)]))))

    def program():
        for left in range(700, -1, -1):
            float(function(tf.fill([2], float(left))))

    recording = record(program, detail="stats", max_disk="100kB")
    assert recording.sql("SELECT count(*) AS calls FROM calls")["calls"][0].as_py() < 700
    assert (recording.why().origin.op, recording.why().origin.step) == ("Log", 700)
    assert "were dropped" in " ".join(recording.run_info().gaps)
