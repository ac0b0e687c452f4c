"""Properties of the alignment and of the sketch."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from opscope.analysis.diff.alignment import Labels, align, doubtful
from opscope.analysis.diff.events import NONE
from opscope.recording.sketch import sketch

words = st.lists(st.integers(0, 5), max_size=40)


def aligned(sure, likely, count_a, group=None):
    sure, likely = np.array(sure, np.int64), np.array(likely, np.int64)
    group = np.zeros(len(sure), np.int64) if group is None else np.array(group, np.int64)
    return align(group, count_a, Labels([sure], [likely], np.full(len(sure), NONE)))


@given(words, words, st.randoms(use_true_random=False))
def test_pairs_are_mutual_alike_and_within_a_step(a, b, random):
    steps_a, steps_b = ([random.randrange(3) for _ in side] for side in (a, b))
    labels, steps = np.array(a + b, np.int64), np.array(steps_a + steps_b, np.int64)
    partner = aligned(labels, labels // 2, len(a), steps)
    paired = np.flatnonzero(partner != NONE)
    assert (partner[partner[paired]] == paired).all()
    assert ((paired < len(a)) != (partner[paired] < len(a))).all()
    assert (labels[paired] // 2 == labels[partner[paired]] // 2).all()
    assert (steps[paired] == steps[partner[paired]]).all()


@given(words, st.data())
def test_ops_are_found_again_after_insertions_removals_and_rewritten_lines(ops, data):
    """An op is (its identity, its source text, its type). Types 6 and 7 stand for casts and views."""

    def with_extras(side, kind):
        side = list(side)
        for at in data.draw(st.lists(st.integers(0, len(side)), max_size=10)):
            side.insert(at, (None, 1000 * kind + len(side), kind))
        return side

    rewritten = data.draw(st.sets(st.integers(0, 40)))
    a = with_extras([(at, at, op) for at, op in enumerate(ops)], 6)
    b = with_extras([(at, at + 100 * (at in rewritten), op) for at, op in enumerate(ops)], 7)
    both = a + b
    partner = aligned([op[1] for op in both], [op[2] for op in both], len(a))
    assert [None if other == NONE else both[other][0] for other in partner] == [op[0] for op in both]


@given(st.permutations(range(12)))
def test_moved_lines_are_paired_in_any_order(order):
    partner = aligned([*range(12), *order], [0] * 24, 12)
    assert [order[other - 12] for other in partner[:12]] == list(range(12))


def test_one_chance_likeness_does_not_outweigh_many_ops_in_order():
    """All is rewritten. A ends with a constant that B makes first, and only the more telling label knows of it."""
    kinds = np.array([1, 2, 3, 9, 9, 1, 2, 3])
    labels = Labels([np.arange(8)], [np.where(kinds == 9, 0, NONE), kinds], np.full(8, NONE))
    assert align(np.zeros(8, np.int64), 4, labels).tolist() == [5, 6, 7, NONE, NONE, 0, 1, 2]


def test_an_ambiguous_op_is_left_unmatched_and_counted():
    kinds = np.array([1, 2, 3, 1, 2, 2, 3])
    partner = aligned([10, 11, 12, 10, 21, 22, 12], kinds, 3)
    assert partner.tolist() == [3, NONE, 6, 0, NONE, NONE, 2]
    assert doubtful(np.zeros(7, np.int64), 3, kinds, np.flatnonzero(partner == NONE)) == 3


@given(st.integers(2, 20_000), st.sampled_from(["noise", "shift", "one", "reverse"]), st.integers(0, 100))
def test_the_distance_between_sketches_is_near_that_between_tensors(size, change, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=size)
    changes = {"noise": random.normal(size=size) / 100, "shift": 0.01, "one": np.arange(size) == seed % size}
    y = x[::-1] if change == "reverse" else x + changes[change]
    assert 0.2 < np.linalg.norm(np.subtract(sketch(x), sketch(y))) / np.linalg.norm(x - y) < 3
