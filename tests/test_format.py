"""Properties of the format, with no framework."""

import hashlib
import json
import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opscope
from opscope.recording import vocabulary
from opscope.recording.layout import MANIFEST, PROCESS, Mark, Segment, claim_part, covering_segments
from opscope.recording.reader import Reader
from opscope.recording.schema import FACT_ENTRIES, FACTS, TABLES
from opscope.recording.segments import TableFiles
from opscope.recording.sketch import sketch
from opscope.recording.summary import Summary
from opscope.recording.writer import Writer

PAGE = (Path(__file__).parents[1] / "docs" / "format.md").read_text("utf-8")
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


@settings(max_examples=15)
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


@settings(max_examples=15)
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


@pytest.mark.parametrize("pinned", [set(), {0, 255, 256, 257, 3000, 5998}, set(range(7, 6000, 311))])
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


@pytest.mark.parametrize(
    ("name", "cells"), [("tensors", {"data": bytes(3 * 2**20)}), ("calls", {"finite": [True] * 600_000})]
)
def test_wide_rows_that_compress_well_are_merged_a_few_at_a_time(tmp_path, name, cells):
    table = TableFiles(tmp_path, name)
    for seq in range(16):
        table.append([pa.Table.from_pylist([{"seq": seq, "step": 0, **cells}], table.schema)], seq)
        table.merge_small(largest=2**20)

    (merged,) = map(pq.ParquetFile, table.folder.iterdir())

    assert merged.read()["seq"].to_pylist() == list(range(16))
    assert max(len(merged.read_row_group(at)) for at in range(merged.num_row_groups)) <= 5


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


def section(title):
    return re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)[1]


def first_column(text):
    return {name for cell in re.findall(r"^\| (.*?) \|", text, re.M) for name in re.findall("`(.*?)`", cell)}


def test_the_format_page_names_every_table_column_and_word_and_no_other():
    tables = re.search(r"^## Tables\n(.*?)^## ", PAGE, re.M | re.S)[1]
    assert re.findall("^### (.*)", tables, re.M) == list(TABLES), "in the order of writing"
    for table, columns in TABLES.items():
        assert first_column(section(table)) <= set(columns) <= set(re.findall("`(.*?)`", section(table))), table
    assert first_column(section("Causes")) == set(vocabulary.Cause)
    assert set(re.findall("`(.*?)`", section("Kinds"))) == set(vocabulary.Kind)
    for words in (vocabulary.Phase, vocabulary.Owner, vocabulary.Harm, vocabulary.Ending):
        assert [word for word in words if f"`{word}`" not in PAGE] == []
    assert first_column(section("Marks")) >= {mark.path(Path(), "N").name for mark in Mark}


def test_the_format_page_names_every_key_that_a_process_writes(tmp_path):
    with opscope.record(tmp_path / "empty"):
        pass
    facts, manifest = (
        json.loads((tmp_path / "empty" / name).read_text()) for name in (f"attempt-0.rank-0/{PROCESS}", MANIFEST)
    )
    assert set(facts) <= first_column(text := section("process.json")) == set(FACTS)
    assert [key for key in facts["options"] if f"`{key}`" not in text] == []
    assert [key for key in set(manifest).union(*FACT_ENTRIES.values()) if f'"{key}"' not in PAGE] == []


@pytest.mark.parametrize("damage", [{"alarms": [{"step": 1}]}, {"started": "noon"}, {"gaps": ["text"]}, {"ops": None}])
def test_a_description_with_a_wrong_type_is_damage(tmp_path, damage):
    start_writer(tmp_path).close()
    (file,) = tmp_path.glob(f"*/{PROCESS}")
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    answer = opscope.open(tmp_path).why()
    assert answer.verdict == "unknown" and "process.json is missing or damaged" in answer.summary


def test_a_sketch_is_what_the_format_page_says():
    period, elements = 4093, np.sin(np.arange(10_000.0))
    noise = np.array(list(hashlib.shake_128(b"opscope").digest(16 * period))) - 127.5
    a, d = noise.reshape(2, period, 8) / math.sqrt((256**2 - 1) / 12)
    row, column = np.divmod(np.arange(len(elements)), period)
    weights = a[column] / math.sqrt(8) * np.where(row[:, None] < len(elements) // period, d[row % period], 1)
    assert sketch(elements) == pytest.approx(elements @ weights)
    assert sketch(np.array([1 + 2j, np.nan])) == [1, 2, 0, 0, 0, 0, 0, 0]
