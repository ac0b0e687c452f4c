"""Watches on any output slot: in functions, in sessions, and through the public rewriter."""

import numpy as np
import pytest
import tensorflow as tf

import opscope
from opscope import Watch

v1 = tf.compat.v1
both_backends = pytest.mark.parametrize("jit", [False, True], ids=["graph", "xla"])
both_variables = pytest.mark.parametrize("is_resource", [False, True], ids=["reference", "resource"])


@pytest.fixture
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.fixture
def v1_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def variable(value, is_resource, name="v"):
    return v1.Variable(value, name=name, use_resource=is_resource)


def run_rewritten(graph, watches, steps, dump_to=None):
    """Runs each of `steps`, a list of fetches by name, in a session on the rewritten graph."""
    rewritten = opscope.rewrite_graph(graph.as_graph_def(), watches, dump_to)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(rewritten, name="")
        return [session.run(fetches) for fetches in steps]


def dumped(folder, name):
    recording = opscope.open(folder)
    values = [recording.value(tensor) for tensor in recording.tensors(name=name)]
    return [value.tolist() for value in values if value is not None and value.size]


@both_backends
def test_a_slot_with_many_consumers_is_seen_once(record, jit):
    @tf.function(jit_compile=jit)
    def function(x):
        shared = tf.multiply(x, 2.0, name="shared")
        return shared + 1, shared * shared, -shared

    recording = record(lambda: function(tf.constant([1.0, 2.0])), watch=Watch("shared", 0))
    assert recording.seen == {"shared:0": [[2, 4]]}
    assert recording.value("shared:0").tolist() == [2, 4]


@both_backends
def test_a_slot_that_nothing_reads_can_be_watched(record, jit):
    function = tf.function(lambda x: tf.split(x, 2, name="split")[0], jit_compile=jit)
    assert record(lambda: function(tf.range(4.0)), watch=Watch("split:1")).seen == {"split:1": [[2, 3]]}


@both_backends
def test_a_node_that_runs_only_through_a_control_edge_can_be_watched(record, jit):
    @tf.function(jit_compile=jit)
    def function(x):
        with tf.control_dependencies([tf.square(x, name="aside")]):
            return x + 1

    assert record(lambda: function(tf.constant(3.0)), watch="aside").seen == {"aside:0": [9]}


@both_backends
def test_the_update_of_a_variable_gives_the_new_value_and_reaches_the_real_variable(record, jit):
    weight = tf.Variable([1.0, 2.0])
    update = tf.function(lambda: (weight.assign_sub([0.5, 0.5]), None)[1], jit_compile=jit)
    recording = record(lambda: [update(), update()], watch=Watch(op="AssignSub"))
    assert list(recording.seen.values()) == [[[0.5, 1.5], [0, 1]]]
    assert weight.numpy().tolist() == [0, 1]


def test_the_value_is_that_before_a_consumer_overwrites_the_buffer(record):
    @tf.function
    def function(x):
        made = tf.multiply(x, 2.0, name="made")
        return tf.raw_ops.InplaceAdd(x=made, i=[0], v=[100.0])

    recording = record(lambda: function(tf.constant([1.0, 2.0])), watch=Watch("made"))
    assert (recording.seen, recording.result.numpy().tolist()) == ({"made:0": [[2, 4]]}, [102, 4])


@both_backends
def test_an_op_in_a_loop_is_seen_once_for_each_iteration(record, jit):
    @tf.function(jit_compile=jit)
    def function(x):
        for _ in tf.range(4):
            doubled = tf.multiply(x, 2.0, name="doubled")
            x = doubled + 0 * doubled
        return x

    recording = record(lambda: function(tf.constant(1.0)), watch=Watch("while/doubled"))
    assert recording.seen == {"while/doubled:0": [2, 4, 8, 16]}
    runs = [recording.find("while/doubled:0", number=number) for number in range(4)]
    assert [(run.iteration, recording.value(run)) for run in runs] == [(0, 2), (1, 4), (2, 8), (3, 16)]


@both_backends
def test_an_op_in_a_branch_is_seen_only_when_it_is_taken(record, jit):
    function = tf.function(lambda x: tf.cond(x > 0, lambda: tf.sqrt(x, name="root"), lambda: x), jit_compile=jit)
    recording = record(lambda: [function(tf.constant(x)) for x in (4.0, -1.0, 9.0)], watch=".*root")
    assert recording.seen == {"cond/root:0": [2, 3]}
    assert [tensor.step for tensor in recording.tensors(name=".*root")] == [0, 2]


def test_an_op_in_a_dataset_function_is_seen_for_each_element(record):
    def program():
        return list(tf.data.Dataset.from_tensor_slices([1.0, 2.0, 3.0]).map(lambda x: tf.square(x, name="squared")))

    assert sorted(record(program, watch="squared").seen["squared:0"]) == [1, 4, 9]  # tf.data may map in parallel


def test_an_op_that_would_not_run_runs_only_if_watched_by_name(record):
    def program():
        @tf.function
        def function(x):
            tf.gather(x, [7], name="out_of_range")
            tf.square(x, name="unused")
            return x + 1

        return function(tf.constant([3.0]))

    assert list(record(program, watch=Watch(dtype="float", deny_op="input|Const|Placeholder|Identity")).seen) == [
        "add:0"
    ]
    assert record(program, watch=Watch("unused")).seen == {"unused:0": [[9]]}


def test_an_unused_result_of_a_nested_function_is_not_made_to_run(record):
    inner = tf.function(lambda x: (x + 1, tf.gather(x, [7])))
    outer = tf.function(lambda x: inner(x)[0])
    assert record(lambda: outer(tf.constant([3.0])), detail="stats").result.numpy().tolist() == [4]


def test_a_variable_given_to_a_function_is_seen_before_it_is_written(record):
    weight = tf.Variable(1.0)
    function = tf.function(lambda given: given.assign_add(1.0))
    assert record(lambda: [function(weight), function(weight)], watch=Watch("given")).seen == {"given:0": [1, 2]}


def test_the_users_function_is_not_modified_and_the_rewritten_one_can_be_had(record):
    function = tf.function(lambda x: tf.square(x, name="squared")).get_concrete_function(tf.TensorSpec([2]))
    before = function.graph.as_graph_def(), function.function_def.SerializeToString(deterministic=True)
    recording = record(lambda: function(tf.ones(2)), watch="squared")
    assert (function.graph.as_graph_def(), function.function_def.SerializeToString(deterministic=True)) == before
    rewritten = recording.rewritten[function.name.decode()].library.function[0]
    assert "squared:y:0" in rewritten.ret.values()


def test_seeded_random_streams_are_unchanged_during_and_after_a_recording(record):
    def make():
        tf.random.set_seed(3)
        return tf.function(lambda: tf.random.normal([2], name="drawn") + tf.random.uniform([2], seed=5))

    plain = make()
    expected = [plain().numpy().tolist() for _ in range(5)]
    watched = make()
    drawn = record(lambda: [watched().numpy().tolist() for _ in range(3)], watch="drawn").result
    assert [*drawn, watched().numpy().tolist(), watched().numpy().tolist()] == expected


def test_a_seeded_function_that_has_already_run_keeps_its_stream_and_is_a_gap(record):
    plain, early = (tf.function(lambda: tf.random.uniform([], seed=5)) for _ in range(2))
    expected = [float(plain()) for _ in range(3)]
    first = float(early())
    recording = record(lambda: [float(early()), float(early())])
    assert [first, *recording.result] == expected
    assert recording.why().verdict == "unknown"
    assert "seeded random op" in recording.why().summary


def test_a_watch_can_ask_for_a_summary_or_a_count_alone(record):
    function = tf.function(lambda x: tf.where(x > 0, tf.sqrt(x, name="root"), 0.0))
    for keep in ("summary", "nan_count"):
        recording = record(lambda: function(tf.constant([4.0, -1.0, -2.0, 16.0])), watch=Watch("root", keep=keep))
        (info,), tensor = recording.seen["root:0"], recording.find("root:0")
        assert (info.nan, tensor.nan, tensor.mean) == (2, 2, 3 if keep == "summary" else None)


def test_a_watch_that_matches_nothing_warns_with_near_names(record, capsys):
    function = tf.function(lambda x: tf.square(x, name="squared"))
    record(lambda: function(tf.ones(2)), watch=Watch("sqaured"))
    assert "the watch 'sqaured' matched no tensor; near names: squared:0" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "reason"), [("squared:3", "has 1 output"), ("list:0", "variant")])
def test_a_named_watch_that_cannot_be_built_is_an_error_that_names_the_tensor(record, name, reason):
    @tf.function
    def function(x):
        return tf.square(x, name="squared"), tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=-1, name="list")

    with pytest.raises(opscope.OpscopeError, match=f"cannot watch {name}: .*{reason}"):
        record(lambda: function(tf.ones(2)), watch=Watch(name))
    with pytest.raises(opscope.OpscopeError, match=f"cannot watch {name}: .*{reason}"):
        opscope.rewrite_graph(function.get_concrete_function(tf.ones(2)).graph.as_graph_def(), Watch(name))


@pytest.mark.parametrize("options", [{"keep": "everything"}, {"keep": ()}, {"name": "("}, {"node": "a", "slot": -1}])
def test_a_bad_watch_is_refused_at_once(options):
    with pytest.raises(opscope.OpscopeError):
        Watch(**options)


@both_variables
def test_a_session_reports_the_update_behind_a_training_op(record, graph, is_resource):
    weight = variable([1.0, 2.0], is_resource)
    train = v1.train.GradientDescentOptimizer(0.25).minimize(tf.reduce_sum(weight * weight))
    (update,) = [op.name for op in graph.get_operations() if "ApplyGradientDescent" in op.type]
    with v1.Session() as session:
        session.run(weight.initializer)
        before = graph.as_graph_def()
        recording = record(lambda: [session.run(train), session.run(train)], watch=[Watch(update, 0), Watch("v")])
        assert session.run(weight).tolist() == [0.25, 0.5]
    assert recording.seen == {f"{update}:0": [[0.5, 1], [0.25, 0.5]], "v:0": [[1, 2], [0.5, 1]]}
    assert graph.as_graph_def() == before


@both_variables
def test_a_session_reports_an_uninitialised_variable_as_such(record, graph, is_resource):
    weight = variable(5.0, is_resource)
    with v1.Session() as session:
        recording = record(lambda: [session.run(weight.initializer), session.run(weight)], watch=Watch("v"))
    assert recording.seen == {"v:0": ["uninitialised", 5]}
    assert [recording.tensor(recording.find("v:0", step=step)).uninitialised for step in (0, 1)] == [True, False]


def test_a_watch_on_an_update_does_not_make_a_session_train(record, graph):
    weight = variable(1.0, True)
    loss, _ = weight * weight, weight.assign_add(1.0, name="update")
    with v1.Session() as session:
        session.run(weight.initializer)
        assert record(lambda: [session.run(loss), session.run(loss)], watch=Watch("update")).result == [1, 1]


def test_a_session_shows_unread_slots_overwritten_buffers_and_named_dead_ops(record, graph):
    x = v1.placeholder(tf.float32, [4], name="x")
    first, _ = tf.split(x * 2, 2, name="split")
    result = tf.raw_ops.InplaceAdd(x=first, i=[0], v=[100.0])
    tf.square(x, name="named"), tf.square(x, name="matched")
    with v1.Session() as session:
        watches = ["split:", Watch("named"), "matched", Watch("x")]
        recording = record(lambda: session.run(result, {x: [1, 2, 3, 4]}).tolist(), watch=watches)
    assert recording.result == [102, 4]
    assert recording.seen == {
        "x:0": [[1, 2, 3, 4]],
        "split:0": [[2, 4]],
        "split:1": [[6, 8]],
        "named:0": [[1, 4, 9, 16]],
    }
    assert "DebugIdentity" in {node.op for own in recording.rewritten.values() for node in own.node}


@pytest.mark.parametrize("version", [1, 2])
def test_a_session_shows_each_iteration_of_a_loop(record, graph, request, version):
    if version == 1:
        request.getfixturevalue("v1_control_flow")
    x = v1.placeholder(tf.float32, [])
    result = tf.while_loop(lambda x: x < 10, lambda x: [tf.multiply(x, 2.0, name="doubled")], [x])
    with v1.Session() as session:
        recording = record(lambda: session.run(result, {x: 1}), watch="(while/)?doubled:0")
    assert list(recording.seen.values()) == [[2, 4, 8, 16]]


def test_the_rewriter_gives_a_value_a_summary_and_a_count_and_leaves_its_input_alone(graph):
    tf.split(tf.sqrt([4.0, 9.0, -1.0, 16.0]), 2, name="split")
    before = graph.as_graph_def()
    given = graph.as_graph_def()
    opscope.rewrite_graph(given, Watch("split:1"))
    taps = [f"opscope/split/1/{name}:0" for name in ("value", "summary", "nan_count")]
    ((value, summary, count),) = run_rewritten(graph, Watch("split:1", keep=["value", "summary", "nan_count"]), [taps])
    np.testing.assert_array_equal(value, [np.nan, 4])
    assert (count.tolist(), summary[1], summary[2], summary[9], given) == ([1], 2, 1, 4, before)


@both_variables
def test_the_rewriter_taps_a_variable_before_and_after_its_update(graph, is_resource, tmp_path):
    weight = variable([1.0, 2.0], is_resource)
    train = v1.train.GradientDescentOptimizer(0.25).minimize(tf.reduce_sum(weight * weight))
    (update,) = [op.name for op in graph.get_operations() if "ApplyGradientDescent" in op.type]
    final = tf.identity(weight).name
    steps = [weight.initializer.name, train.name, train.name, final]
    results = run_rewritten(graph, [Watch(update), Watch("v")], steps, tmp_path)
    assert results[-1].tolist() == [0.25, 0.5]
    assert dumped(tmp_path, f"{update}:0") == [[0.5, 1], [0.25, 0.5]]
    assert dumped(tmp_path, "v:0") == [[1, 2], [0.5, 1], [0.25, 0.5]]


@pytest.mark.parametrize("version", [1, 2])
def test_the_rewriter_taps_each_iteration_and_only_the_branch_taken(graph, request, version, tmp_path):
    if version == 1:
        request.getfixturevalue("v1_control_flow")
    start = v1.placeholder_with_default(1.0, [])
    (x,) = tf.nest.flatten(tf.while_loop(lambda x: x < 10, lambda x: [tf.multiply(x, 2.0, name="doubled")], [start]))
    result = tf.cond(x > 0, lambda: tf.sqrt(x, name="root"), lambda: tf.negative(x, name="negated"))
    assert run_rewritten(graph, Watch(op="Mul|Sqrt|Neg"), [result.name], tmp_path) == [4]
    values = [dumped(tmp_path, f"(while/|cond/)?{name}") for name in ("doubled", "root", "negated")]
    assert values == [[2, 4, 8, 16], [4], []]


def test_the_rewriter_copies_before_a_consumer_overwrites_and_keeps_random_streams(graph):
    drawn = tf.random.uniform([2], seed=1, name="drawn")
    result = tf.raw_ops.InplaceAdd(x=drawn, i=[0], v=[100.0])
    with v1.Session() as session:
        expected = [session.run(result) for _ in range(2)]
    runs = run_rewritten(graph, Watch(op="RandomUniform"), [[result.name, f"opscope/{drawn.op.name}/0/value:0"]] * 2)
    np.testing.assert_array_equal([value for value, _ in runs], expected)
    assert all(tapped.max() < 1 for _, tapped in runs)


def test_the_rewriter_warns_of_a_watch_that_matches_nothing(graph):
    tf.square(2.0, name="squared")
    with pytest.warns(UserWarning, match="near names: squared:0"):
        opscope.rewrite_graph(graph.as_graph_def(), Watch("sqaured"))
