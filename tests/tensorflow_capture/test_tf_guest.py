"""A healthy program writes the files, and gets the signals, that it would without opscope."""

import copy
import mmap
import pickle
import signal
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from opscope.capture.arrays import held_rows
from opscope.capture.arrays.values import summarize
from opscope.capture.session import Session
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.tensorflow.replay import Replay

MARKS = (b"PyFunc", b"_watched_", b"opscope/Sum", b"opscope_re", OWN_FOLDER.encode())


def scaled(x):
    return x * 1.5


def mapped():
    return tf.data.Dataset.from_tensor_slices([1.0, np.nan, 2.0]).map(scaled)


def rows():
    return tf.data.Dataset.zip(mapped(), mapped().map(scaled, num_parallel_calls=2)).batch(2)


def marks_in(data):
    return [mark for mark in MARKS if mark in data]


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_nothing_of_ours_reaches_a_file(record, tmp_path, mode):
    folder = tmp_path / "written"

    def program():
        module = tf.Module()
        module.rows = rows()
        count = tf.function(lambda: module.rows.reduce(0, lambda total, _: total + 1), input_signature=[])
        module.count, module.scaled = count, tf.function(scaled, input_signature=[tf.TensorSpec([])])
        with tf.summary.create_file_writer(str(folder / "board")).as_default():
            tf.summary.trace_on()
            count(), module.scaled(1.0)
            tf.summary.trace_export("graphs", step=0)
        tf.saved_model.save(module, folder / "model", options=tf.saved_model.SaveOptions(save_debug_info=True))
        module.rows.save(str(folder / "saved"))
        assert len(list(module.rows.snapshot(str(folder / "snapshot")).cache(str(folder / "cache")))) == 2
        next(iterator := iter(module.rows))
        tf.train.Checkpoint(iterator=iterator).save(folder / "iterator")
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        model.predict(np.ones((1, 2)), verbose=0)
        model.save(folder / "model.keras")
        model.export(str(folder / "exported"))
        graph = count.get_concrete_function().graph
        with graph.as_default():
            tf.compat.v1.train.export_meta_graph(str(folder / "meta"), graph=graph, save_debug_info=True)
        made_inside = tf.function(lambda given: given.map(lambda x, _: scaled(x)))(module.rows)
        pickled = pickle.dumps([tf.constant(1.0) + 1, copy.deepcopy(model.weights[0].value)])
        (folder / "bytes").write_bytes(made_inside._as_serialized_graph().numpy() + pickled)
        return mapped(), int(mapped().batch(2).fingerprint())

    dataset, fingerprint = record(program, mode=mode).result
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 15
    assert {path: marks for path in files if (marks := marks_in(path.read_bytes()))} == {}
    assert fingerprint == int(mapped().batch(2).fingerprint())
    assert int(dataset.take(1).fingerprint()) == int(mapped().take(1).fingerprint())  # after the recording
    assert int(tf.saved_model.load(str(folder / "model")).count()) == 2


class Preempted(Exception):
    pass


def signal_within(function):
    """Has a signal arrive when `function` is next called in this thread."""

    def handler(*_):
        raise Preempted

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, handler)
    sys.setprofile(profile)


def test_what_a_signal_handler_raises_reaches_the_program_and_nothing_runs_twice(record):
    calls, before = tf.Variable(0), signal.getsignal(signal.SIGUSR1)

    def root(x):
        calls.assign_add(1)
        return tf.sqrt(x)

    def in_a_pipeline():
        for _ in tf.data.Dataset.from_tensor_slices([-1.0, 1.0]).map(tf.sqrt):
            pass

    places = [
        (summarize.__name__, lambda: tf.sqrt(tf.constant(2.0))),
        (Replay.run.__name__, lambda: tf.function(root)(tf.constant(-1.0))),
        ("_was_read", lambda: np.asarray(tf.sqrt(tf.constant([-1.0, 1.0])))),
        ("_old_values", lambda: calls.assign_add(0)),
        ("_review", in_a_pipeline),
    ]

    def program():
        reached = []
        for function, run in places:
            try:
                signal_within(function)
                run()
                reached.append(sys.getprofile() is not None)  # it ran in a thread of TensorFlow's, which gets none
            except Preempted:
                reached.append(True)
            sys.setprofile(None)
        return reached

    try:
        assert record(program).result == [True] * len(places)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert int(calls) == 1


@pytest.mark.parametrize("options", [{"mode": "guard", "detail": "stats"}, {}])
def test_memory_that_the_program_has_unmapped_is_not_read(record, monkeypatch, options):
    monkeypatch.setenv("OPSCOPE_CPU_AS_ACCELERATOR", "1")

    def program():
        memory = mmap.mmap(-1, 2**20)
        total = tf.reduce_sum(tf.convert_to_tensor(np.ndarray(2**18, "float32", memory)))
        memory.close()
        return float(total / total)

    assert record(program, **options).why().origin.op == "RealDiv"


def test_guard_mode_holds_a_bounded_part_of_a_step_that_does_not_end(record, monkeypatch):
    monkeypatch.setattr(held_rows, "_MOST_HELD_BYTES", 40_000)

    def program():
        for _ in range(100):
            tf.exp(tf.ones(1000))
        (held,) = Session.active.adapters[-1]._context.events.held_rows._held.values()
        return len(held)

    assert 0 < record(program, mode="guard", detail="stats").result <= 30
