"""tfdbg2 dumps that are cut, corrupt, absurd or still growing."""

import shutil
import struct
from dataclasses import replace

import pytest
from google_crc32c import value as crc32c
from hypothesis import given
from hypothesis import strategies as st

import opscope
from formats.written import append, marked, payloads, stream
from opscope.formats import protos
from opscope.formats.tfdbg.v2 import Dump
from opscope.formats.tfrecord import RecordFile, framed

TRACES = "graph_execution_traces"


@pytest.fixture
def dump(written, tmp_path):
    return written.copy("FULL_HEALTH", tmp_path)


def origin_line(recording):
    origin = recording.why().origin
    return origin and (origin.file, origin.line)


def comparable(recording):
    """An input without a run goes by its site, and sites are numbered as they arrive."""
    return [replace(event, inputs=[max(seq, -1) for seq in event.inputs]) for event in recording.events()]


def test_a_killed_run_still_shows_its_origin(written):
    recording = written.open("killed")
    info = recording.run_info()
    assert (origin_line(recording), recording.why().origin.step) == (marked("poisoned_state"), 3)
    assert not info.complete and "killed" in info.gaps[0]


def test_a_run_killed_with_everything_in_the_buffer(dump):
    for suffix in ("execution", TRACES):
        stream(dump, suffix).write_bytes(b"")
    answer = opscope.open(dump).why()
    assert answer.verdict == "unknown" and "no op that ran" in answer.summary


def test_a_later_fault_is_not_taken_for_one_that_was_cut_off(dump):
    traces = stream(dump, TRACES)
    traces.write_bytes(traces.read_bytes()[: traces.stat().st_size // 2 + 1])
    answer = opscope.open(dump).why()
    assert (answer.verdict, answer.origin) == ("unknown", None)
    assert "traces of that call are missing" in answer.summary and "cut in .graph_execution_traces" in answer.gaps[1]


def test_a_choice_whose_other_input_is_lost_is_not_followed(written, tmp_path):
    traces = stream(written.copy("either_branch", tmp_path), TRACES)
    traces.write_bytes(b"".join(framed(payload) for payload in payloads(traces) if b"Sqrt" not in payload))
    answer = opscope.open(traces.parent).why()
    assert answer.verdict == "unknown" and "may have taken it from the input Sqrt" in answer.summary


def test_two_runs_in_one_folder_are_two_attempts(written, tmp_path):
    for second, name in enumerate(("masks", "poisoned_state")):
        for path in (written.folder / name).iterdir():
            shutil.copy(path, tmp_path / f"tfdbg_events.{second}.host{path.suffix}")
    recording = opscope.open(tmp_path)
    assert (origin_line(recording), recording.why().origin.attempt) == (marked("poisoned_state"), 1)
    assert "2 runs" in recording.run_info().gaps[0]
    assert recording.find("Softmax", attempt=0).finite


def test_file_sets_of_one_run_are_read_together(dump):
    records, traces = payloads(stream(dump, TRACES)), stream(dump, TRACES)
    shutil.copy(stream(dump, "metadata"), dump / "tfdbg_events.9999999999.worker.metadata")
    traces.write_bytes(b"".join(map(framed, records[::2])))
    (dump / f"tfdbg_events.9999999999.worker.{TRACES}").write_bytes(b"".join(map(framed, records[1::2])))
    recording = opscope.open(dump)
    assert (origin_line(recording), recording.run_info().gaps) == (marked("branch_after_loop"), [])


@pytest.mark.parametrize("suffix", ["metadata", "source_files", "stack_frames", "graphs", "execution", TRACES])
def test_a_missing_file_is_named_and_never_gives_another_line(dump, suffix):
    stream(dump, suffix).unlink()
    recording = opscope.open(dump)
    assert f".{suffix}" in recording.run_info().gaps[0] and not recording.run_info().complete
    assert recording.why().verdict != "healthy"
    assert origin_line(recording) in (None, (None, None), marked("branch_after_loop"))


@pytest.mark.parametrize("at", [3, 40], ids=["in a length", "in a payload"])
def test_reading_goes_on_past_a_corrupt_record(dump, at):
    whole = len(opscope.open(dump).events())
    data = bytearray(stream(dump, TRACES).read_bytes())
    data[at] ^= 0x10
    stream(dump, TRACES).write_bytes(data)
    recording = opscope.open(dump)
    assert (len(recording.events()), origin_line(recording)) == (whole - 1, marked("branch_after_loop"))
    assert recording.run_info().gaps == [f".{TRACES} is corrupt in 1 place, the first at byte 0"]


def test_a_growing_dump_is_read_once_and_its_frames_resolve_late(written, dump):
    contents = {path: path.read_bytes() for path in dump.iterdir() if path.suffix != ".metadata"}
    sources = stream(dump, "source_files")
    for path, data in contents.items():
        path.write_bytes(b"" if path == sources else data[: len(data) // 3])
    recording = opscope.open(dump)
    assert recording.why().verdict == "unknown" and not recording.update()

    for path, data in contents.items():
        if path != sources:
            # What was read is spoilt, which only a second reading of it would notice.
            path.write_bytes(bytes(100) + data[100:] if path.suffix == f".{TRACES}" else data)
    assert recording.update()
    assert (recording.why().origin.name, recording.why().origin.line) == ("cond/Log:0", None)

    sources.write_bytes(contents[sources])
    assert recording.update() and not recording.update()
    assert comparable(recording) == comparable(written.open("FULL_HEALTH"))
    assert origin_line(recording) == marked("branch_after_loop") and recording.run_info().complete


def test_a_dump_that_is_written_anew_is_read_anew(written, dump):
    recording = opscope.open(dump)
    for path in (written.folder / "masks").iterdir():
        shutil.copy(path, stream(dump, path.suffix[1:]))
    assert recording.update() and recording.why().verdict == "healthy"


def tensor_trace(*dims, **values):
    tensor = {"dtype": 1, "tensor_shape": {"dim": [{"size": size} for size in dims]}, **values}
    return {"graph_execution_trace": {"op_name": "big", "tensor_debug_mode": 7, "tensor_proto": tensor}}


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [
        (TRACES, tensor_trace(2**40, 2**20, float_val=[1]), "size in bytes of a tensor"),
        (TRACES, tensor_trace(*[1] * 65, float_val=[1]), "rank of a tensor"),
        ("execution", {"execution": {"op_type": "Split", "num_outputs": 2**30}}, "number of outputs"),
        ("graphs", {"graph_op_creation": {"op_type": "Split", "num_outputs": 2**30}}, "number of outputs"),
        ("graphs", {"debugged_graph": {"graph_id": "a", "outer_context_id": "a"}}, "nest"),
    ],
)
def test_absurd_records_are_refused(dump, suffix, content, words):
    append(stream(dump, suffix), **content)
    with pytest.raises(opscope.OpscopeError, match=rf"\.{suffix}: .*{words}.* past the limit of \d"):
        opscope.open(dump)


def test_an_absurd_length_is_refused(dump):
    crc = crc32c(length := struct.pack("<Q", 2**60))
    stream(dump, "execution").write_bytes(length + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32))
    with pytest.raises(opscope.OpscopeError, match=r"record at byte 0 of .*\.execution .* limit of 2,147,483,648"):
        opscope.open(dump)


def test_a_repeated_value_is_counted_without_being_written_out(dump):
    append(stream(dump, TRACES), **tensor_trace(2**14, 2**14, float_val=[1, float("-inf")]))
    append(stream(dump, TRACES), **tensor_trace(3, tensor_content=b"short"))
    recording = opscope.open(dump)
    big = recording.find("big:0")
    assert (big.neg_inf, big.min, big.mean) == (2**28 - 1, 1, 1)
    assert f"1 record of .{TRACES} could not be decoded" in recording.run_info().gaps


@given(st.lists(st.binary(max_size=40), max_size=6), st.data())
def test_framing_gives_only_what_was_written(tmp_path_factory, records, data):
    path, whole = tmp_path_factory.mktemp("records") / "file", b"".join(map(framed, records))
    cut = data.draw(st.integers(0, len(whole)))
    path.write_bytes(whole[:cut])
    file = RecordFile(path)
    found = [payload for _, payload in file.read()]
    assert file.is_cut == (len(b"".join(map(framed, found))) < cut)
    path.write_bytes(whole)
    assert found + [payload for _, payload in file.read()] == records and not file.corrupt_at

    junk = data.draw(st.binary(min_size=1, max_size=30))
    path.write_bytes(whole[:cut] + junk + whole[cut:])
    survivors = payloads(path)
    assert all(payload in records for payload in survivors)
    assert len([payload for payload in survivors if payload]) >= len([payload for payload in records if payload]) - 1


@pytest.fixture(scope="module")
def small_dump(written):
    """By stream, the payloads of a dump that has a loop, without the text of its source files."""
    streams = {path.suffix: payloads(path) for path in (written.folder / "through_tensor_array").iterdir()}
    sources = [protos.DebugEvent.FromString(payload) for payload in streams[".source_files"]]
    for event in sources:
        del event.source_file.lines[:]
    return streams | {".source_files": [event.SerializeToString() for event in sources]}


@given(st.randoms(use_true_random=False))
def test_records_with_sound_checksums_and_any_content_open_or_are_refused(tmp_path_factory, small_dump, random):
    folder, streams = tmp_path_factory.mktemp("fuzzed"), {suffix: list(own) for suffix, own in small_dump.items()}
    for _ in range(8):
        records = streams[
            random.choice([".graphs", ".graphs", f".{TRACES}", f".{TRACES}", ".execution", ".stack_frames"])
        ]
        payload = bytearray(records[at := random.randrange(len(records))])
        payload[random.randrange(min(len(payload), 250))] = random.randrange(256)
        records[at] = random.choice([bytes(payload), bytes(payload), random.choice(records)])
    for suffix, records in streams.items():
        (folder / f"tfdbg_events.1.host{suffix}").write_bytes(b"".join(map(framed, records)))
    try:
        (part,) = Dump(folder).parts()
    except opscope.OpscopeError as error:
        assert "limit" in str(error)
    else:
        assert set(part.tables["events"]["site"].to_pylist()) <= set(part.tables["sites"]["id"].to_pylist())
