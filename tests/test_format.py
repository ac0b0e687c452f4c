"""Properties of the format, with no framework."""

import math
import re
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from opscope.recording import vocabulary
from opscope.recording.layout import Segment, claim_part, covering_segments
from opscope.recording.reader import Reader
from opscope.recording.schema import TABLES
from opscope.recording.summary import Summary
from opscope.recording.writer import Writer

finite = st.floats(allow_nan=False, allow_infinity=False)
counts = st.integers(0, 2**40)
summaries = st.one_of(st.just(Summary()), st.builds(Summary, counts, counts, counts, finite, finite))
shapes = st.none() | st.lists(st.integers(0, 2**33), max_size=4).map(tuple)
batches = st.lists(st.lists(st.tuples(shapes, summaries), max_size=4), max_size=20)


def start_writer(folder, budget=2**30, pinned=frozenset()):
    facts = {"gaps": [], "ending": "finished"}
    writer = Writer(claim_part(Path(folder), 0, joins=False), budget, facts.copy, lambda: (set(pinned), set()), print)
    writer.start()
    return writer


@given(batches)
def test_events_come_back_as_written_under_a_live_reader_however_segments_merge(batches):
    with tempfile.TemporaryDirectory() as folder:
        writer, written = start_writer(folder), []
        reader = None
        for batch in batches:
            with writer.lock:
                for shape, summary in batch:
                    edges = tuple(range(len(written)))[-2:]
                    seq = writer.add_event(0, 0, 0, None, edges, shape, summary, None)
                    written.append((seq, list(edges), shape and list(shape), *summary))
            writer.flush()
            reader = reader or (Reader(folder) if written else None)
        writer.close()
        if reader:
            query = "SELECT seq, inputs, shape, nan, pos_inf, neg_inf, min, max FROM events ORDER BY seq"
            stale = reader.query(query)
            reader.refresh()
            rows = [
                tuple(tuple(cell) if name == "shape" and cell == [] else cell for name, cell in row.items())
                for row in reader.query(query)
            ]
            assert rows == written
            assert stale == reader.query(query)[: len(stale)]
            assert reader.parts[0].damage == []


@given(
    st.lists(st.sampled_from(["event", "call", "flush"]), min_size=1, max_size=30),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_events_and_compiled_calls_share_one_sequence_and_nodes_that_did_not_run_are_left_out(actions, ran):
    with tempfile.TemporaryDirectory() as folder:
        writer, expected = start_writer(folder), []
        with writer.lock:
            for position in range(3):
                writer.add("nodes", graph=0, position=position, site=0, inputs=list(range(position)))
            for action in actions:
                if action == "event":
                    expected.append((writer.add_event(0, 0, 0, None, (), None, Summary(), None), []))
                elif action == "call":
                    writer.add("calls", seq=(seq := writer.reserve(3)), graph=0, step=0, finite=[True] * 3, ran=ran)
                    seqs = [seq + position for position in range(3) if ran[position]]
                    expected += [(own, seqs[:at]) for at, own in enumerate(seqs)]
                else:
                    writer.flush()
        writer.close()
        reader = Reader(folder)
        assert [tuple(row.values()) for row in reader.query("SELECT seq, inputs FROM events ORDER BY seq")] == expected
        assert (len({seq for seq, _ in expected}), reader.parts[0].damage) == (len(expected), [])


@given(st.sets(st.integers(0, 5999), max_size=20))
def test_the_budget_spares_pinned_events_and_folds_the_rest_into_trends(pinned):
    with tempfile.TemporaryDirectory() as folder:
        writer = start_writer(folder, 40_000, pinned)
        with writer.lock:
            for seq in range(6000):
                writer.add_event(
                    seq % 3, seq // 3, seq, 1, (), (), Summary(0, 0, 0, -math.sqrt(seq), math.sqrt(seq)), None
                )
        writer.close()

        reader = Reader(folder)
        kept = {row["seq"] for row in reader.query("SELECT seq FROM events")}
        assert pinned | {5999} <= kept
        assert sum(path.stat().st_size for path in Path(folder).rglob("*.parquet")) <= 40_000
        trends = reader.query("SELECT * FROM trends")
        for seq in sorted(set(range(6000)) - kept)[::97]:
            covering = (
                row for row in trends if row["site"] == seq % 3 and row["first_step"] <= seq // 3 <= row["last_step"]
            )
            assert any(row["max"] >= math.sqrt(seq) for row in covering)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=12), st.data())
def test_a_merge_caught_halfway_is_read_once(lengths, data):
    ends = [sum(lengths[: at + 1]) for at in range(len(lengths))]
    pieces = [Segment(end - length, end, 1) for end, length in zip(ends, lengths, strict=True)]
    first = data.draw(st.integers(0, len(pieces) - 1))
    last = data.draw(st.integers(first, len(pieces) - 1))
    deleted = data.draw(st.sets(st.sampled_from(pieces[first : last + 1])))
    present = [Segment(pieces[first].start, pieces[last].end, 2), *(piece for piece in pieces if piece not in deleted)]

    chosen = covering_segments(data.draw(st.permutations([".partial.tmp", *(segment.name for segment in present)])))

    assert [row for segment in chosen for row in range(segment.start, segment.end)] == list(range(ends[-1]))


def test_a_call_of_a_compiled_graph_reads_as_one_event_a_node(tmp_path):
    writer = start_writer(tmp_path)
    with writer.lock:
        writer.add("nodes", graph=0, position=0, site=5, inputs=[-2], shape=[2])
        writer.add("nodes", graph=0, position=1, site=6, inputs=[0, -1], shape=[])
        writer.add("calls", seq=10, graph=0, step=4, arguments=[7, 8], finite=[True, False], iteration=[None, 3])
    writer.close()

    rows = Reader(tmp_path).query(
        "SELECT seq, site, step, inputs, finite, nan, call, iteration FROM events ORDER BY seq"
    )

    assert [tuple(row.values()) for row in rows] == [
        (10, 5, 4, [8], True, None, 10, None),
        (11, 6, 4, [10, 7], False, None, 10, 3),
    ]


def test_the_format_page_names_every_table_column_and_word():
    page = (Path(__file__).parents[1] / "docs" / "format.md").read_text()
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^##|\Z)", page, re.M | re.S))
    for table, columns in TABLES.items():
        assert [column for column in columns if f"`{column}`" not in sections[table]] == []
    for words in (
        vocabulary.Phase,
        vocabulary.Owner,
        vocabulary.Kind,
        vocabulary.Cause,
        vocabulary.Harm,
        vocabulary.Ending,
    ):
        assert [word for word in words if f"`{word}`" not in page] == []
