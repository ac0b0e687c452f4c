"""GraphDebugInfo, and the commands on SavedModels and graph files."""

import re

import pytest
from harness import cli, strict_json
from hypothesis import given
from hypothesis import strategies as st

import opscope
from formats import conftest
from formats.written import marked
from opscope import DebugInfo
from opscope.formats import protos
from opscope.formats.debug_info import DEBUG_FILE, saved_model_traces


@pytest.fixture
def facts(written):
    return written.expected["models"]


def key_of(node, info):
    (key,) = [key for key in info if key.startswith(f"{node}@")]
    return key


def places(recording, text):
    return [(place.node, place.file, place.line) for place in recording.locate(text)]


def test_what_tensorflow_saved_is_read_as_its_loader_reads_it(written, facts):
    info = DebugInfo.load(written.folder / "model")
    assert not facts["theirs"]["traces"] and len(info) > 50
    assert {key: list(map(list, stack)) for key, stack in info.items()} == facts["theirs"]["ids"]
    assert written.open("model").debug_info() == info
    node, function = key_of("inverse", info).split("@")
    assert saved_model_traces(written.folder / "model")[function, node][-1][:2] == marked("inverse", "models.py")


def test_tensorflows_loader_reads_both_layouts_of_ours(facts):
    ours = facts["ours"]
    assert {key: frames[::-1] for key, frames in ours["traces"].items()} == ours["ids"]
    assert len(set(ours["files"])) == len(ours["files"]) and max(map(len, ours["ids"].values())) == 10
    assert f"project@{facts['loaded_function']}" in facts["renamed_by_tensorflow"]
    # Twenty levels deep, the user's innermost frame is kept with the two that it called.
    *callers, centre, _, _ = ours["ids"][key_of("doubled", ours["ids"])]
    assert centre[:3] == [*marked("doubled", "models.py"), "deep"] and centre[3].endswith("# doubled")
    assert len(callers) == 7 and "deep" in [frame[2] for frame in callers]


def test_saved_keys_name_the_models_own_functions(written):
    ours, theirs = written.open("model_ours"), written.open("model")
    for node in ("project", "inverse", "cond/squash"):
        assert places(ours, node) == places(theirs, node) and ours.find(node).line == theirs.find(node).line


def test_keys_from_a_graph_and_from_ops(facts):
    assert (facts["top"], facts["pairs"]) == (["first@", "second@", "log@"], ["first@f"])


def test_from_a_recording(written):
    info = written.open("torch_recording").debug_info()
    (stack,) = [stack for key, stack in info.items() if key.endswith("/log@")]
    (frame,) = [frame for frame in stack if frame.function == "train_until_nan"]
    assert frame.file == conftest.__file__ and frame.text.endswith("# torch origin") and len(stack) == 10
    assert DebugInfo.from_bytes(info.to_bytes()) == info
    assert all(key.count("@") == 1 for key in protos.GraphDebugInfo.FromString(info.to_bytes()).traces)
    compiled = written.open("tensorflow_recording").debug_info()
    assert re.fullmatch("Log@.*step.*", key_of("Log", compiled))


TEXTS = st.text("aé \n", max_size=3)
NAMES = st.text("ab/_", min_size=1, max_size=4)
FRAMES = st.lists(st.tuples(NAMES, st.integers(0, 999), TEXTS, TEXTS), max_size=4)


@given(
    st.dictionaries(st.one_of(NAMES, st.builds("{}@{}".format, NAMES, NAMES)), FRAMES),
    st.sampled_from(["both", "ids", "traces"]),
)
def test_each_layout_round_trips(stacks, layout):
    info = DebugInfo(stacks)
    proto = protos.GraphDebugInfo.FromString(info.to_bytes(layout))
    assert DebugInfo.from_bytes(info.to_bytes(layout)) == info
    assert (len(proto.traces), len(proto.name_to_trace_id)) == (
        len(info) * (layout != "ids"),
        len(info) * (layout != "traces"),
    )


def test_the_old_layout_is_innermost_first_and_may_have_bare_keys():
    frames = [{"file_index": 0, "line": 9}, {"file_index": 1, "line": 2}]
    old = protos.GraphDebugInfo(files=["inner.py", "outer.py"], traces={"add": {"file_line_cols": frames}})
    info = DebugInfo.from_bytes(old.SerializeToString())
    assert list(info) == ["add@"] and [frame.file for frame in info["add"]] == ["outer.py", "inner.py"]


def test_renaming(facts):
    assert f"project@{facts['loaded_function']}" in facts["renamed"]
    for node in ("inverse", "cond/squash"):
        assert key_of(node, facts["renamed"]) == key_of(node, facts["renamed_by_tensorflow"])
    info = DebugInfo({"a@old": [("x.py", 1)], "b@gone": [("x.py", 2)], "c@gone": [("x.py", 3)], "c": [("x.py", 4)]})
    assert {key: stack[0].line for key, stack in info.renamed({"old": "new"}).items()} == {"a@new": 1, "b@": 2, "c@": 4}


@pytest.mark.parametrize(("saved", "lines"), [((20, 30), [1, 2]), ((20, 30, 40, 50), [1, 2, 1, 2]), ((20,), [None])])
def test_twin_functions_are_paired_in_order_or_not_at_all(tmp_path, saved, lines):
    functions = [{"signature": {"name": f"cond_true_{at}"}, "node_def": [{"name": "a", "op": "Neg"}]} for at in saved]
    model = protos.SavedModel(meta_graphs=[{"graph_def": {"library": {"function": functions}}}])
    (tmp_path / "saved_model.pb").write_bytes(model.SerializeToString())
    DebugInfo({"a@cond_true_11": [("x.py", 2)], "a@cond_true_9": [("x.py", 1)]}).save(tmp_path)
    assert [opscope.open(tmp_path).find(f"a@cond_true_{at}").line for at in saved] == lines


def test_a_subset(facts):
    assert facts["subset"] == ["log@", "second@"]
    info = DebugInfo({"a@f": [("x.py", 1)], "b": [("y.py", 2)], "c@f": [("z.py", 3)]})
    assert list(info.subset([("f", "a"), "b", "absent"])) == ["a@f", "b@"]
    assert list(protos.GraphDebugInfo.FromString(info.subset(["b"]).to_bytes()).files) == ["y.py"]
    assert (info.subset([]), DebugInfo().subset(["a"])) == ({}, None)


def test_a_missing_debug_file_is_fine_and_a_corrupt_one_is_named(written, tmp_path):
    bare = written.open("model_bare")
    assert (len(bare.debug_info()), places(bare, "project")) == (0, [("project", None, None)])
    unplaced = written.prompt("model_bare").text("locate project")
    assert ("save_debug_info=True" in unplaced, "nothing ran" in unplaced) == (True, False)
    path = written.copy("model", tmp_path) / DEBUG_FILE
    dangling = protos.GraphDebugInfo(name_to_trace_id={"a@": 1}).SerializeToString()
    for content in (path.read_bytes()[:-3], dangling):
        path.write_bytes(content)
        for load in (opscope.open, saved_model_traces):
            with pytest.raises(opscope.OpscopeError, match=f"{re.escape(str(path))}: .*corrupt"):
                load(tmp_path / "model")


def test_locate_takes_a_real_error_from_a_loaded_model(written, facts):
    (place,) = strict_json(cli("locate", written.folder / "model", "-", "--json", input=facts["error"]).stdout)
    assert (place["node"], place["file"], place["line"]) == ("inverse", *marked("inverse", "models.py"))
    assert place["function"].startswith("__inference_invert_")


@pytest.mark.parametrize(
    "text",
    [
        "cond/squash:0",
        "Detected at node 'cond/squash' defined at (most recent call last):",
        "failed\n\t [[{{node StatefulPartitionedCall/cond/then/_0/cond/squash}}]] [Op:__inference_f_9]",
        "failed\n\t [[node cond/squash (defined at a.py:1) ]]\n\t [[cond/squash/_12]]",
        "[[Node: cond/squash = Tanh[T=DT_FLOAT](h)]]",
    ],
)
def test_locate_knows_each_way_to_name_a_node(written, text):
    assert places(written.open("model"), text) == [("cond/squash", *marked("squash", "models.py"))]


def test_locate_never_guesses(written):
    model = written.open("model")
    everywhere = model.locate("Identity")
    function = key_of("inverse", model.debug_info()).partition("@")[2]
    assert len(everywhere) > 3 and len({place.function for place in everywhere}) == len(everywhere)
    for text in (f"Identity@{function}", "{{function_node __inference_invert_999}}{{node Identity}}"):
        assert [place.function for place in model.locate(text)] == [function]
    assert places(model, "{{node project}} and {{node other/project}}")[1:] == [("other/project", None, None)]
    for text, words in (("projekt", "did you mean project"), ("it went wrong", "names no node")):
        with pytest.raises(opscope.OpscopeError, match=words):
            model.locate(text)


def test_the_commands_on_a_saved_model(written):
    prompt, (file, line) = written.prompt("model"), marked("project", "models.py")
    node = prompt.json("ni project")
    assert (node["op"], node["file"], node["line"], node["shape"]) == ("MatMul", file, line, [2, 2])
    assert node["attributes"]["T"] == "float32" and node["traceback"][-1]["line"] == line
    assert [row["name"] for row in prompt.json("li project")["branches"]] == ["x:0", "project/ReadVariableOp:0"]
    assert [row["name"] for row in prompt.json("lo project")["branches"]] == ["doubled:0"]
    assert [row["name"] for row in prompt.json("li ranks")["branches"]] == ["top:1"]
    assert "project:0" in next(row["ops"] for row in prompt.json("ps models.py")["lines"] if row["line"] == line)
    assert file in [entry["file"] for entry in prompt.json("ls") if entry["owner"] == "user"]
    assert prompt.json("why")["verdict"] == "unknown"
    with pytest.raises(opscope.OpscopeError, match=r"choose one, such as Identity@"):
        prompt.json("ni Identity")
    ours = written.prompt("model_ours").json("ps models.py")["lines"][line - 1]
    assert ours["text"].endswith("# project") and "project:0" in ours["ops"]


@pytest.mark.parametrize("name", ["graphs/graph.pbtxt", "graphs/function.pbtxt", "model_text"])
def test_a_graph_in_text_has_edges_but_no_lines(written, name):
    prompt = written.prompt(name)
    assert [row["name"] for row in prompt.json("li ranks -d 2")["branches"]][:2] == ["top:1", "doubled:0"]
    assert (prompt.json("ls"), prompt.json("ni project")["file"]) == ([], None)
    assert "No stack" in prompt.text("ni project -t")


def test_a_folder_of_graphs_asks_for_one(written):
    with pytest.raises(opscope.OpscopeError, match=r"name one of them, such as .*\.pbtxt"):
        written.open("graphs")


def test_a_binary_graph_with_debug_info_of_its_own(written):
    prompt = written.prompt("graphs/top.pb")
    rows = [(row["name"], row["control"]) for row in prompt.json("li log -c")["branches"]]
    assert rows[0] == ("second:0", False) and ("first:0", True) in [
        (row["name"], row["control"]) for row in prompt.json("li second -c")["branches"]
    ]
    assert places(written.open("graphs/top.pb"), "log") == [("log", *marked("top graph", "models.py"))]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.pb", b"\xff\xff\xff", "not a graph"),
        ("a.pbtxt", b"node {", "not a graph in text form"),
        ("a.pbtxt", b"colour: 3", "holds no graph"),
        ("a.pbtxt", b"a {" * 5000, "nested more than 100 deep"),
        ("a.pbtxt", b'node {name: "a" op: "A" input: "b:99999999"}', "past the limit"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_graph_is_refused_by_name(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(opscope.OpscopeError, match=f"{name}: .*{words}"):
        opscope.open(tmp_path / name)
