"""`opscope.dump_graph`, with each framework's graphs."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import execute

import opscope
from opscope.formats import protos

GRAPH = protos.GraphDef(node=[{"name": "x", "op": "Placeholder"}])


@pytest.fixture(autouse=True)
def plain_settings(monkeypatch):
    monkeypatch.delenv("TF_DUMP_GRAPH_PREFIX", raising=False)
    monkeypatch.delenv("TEST_UNDECLARED_OUTPUTS_DIR", raising=False)
    yield
    opscope.set_graph_dumper(None)


def test_tensorflows_graphs_parse_back_to_what_they_were(written):
    facts = written.expected["models"]
    assert facts["same"] == dict.fromkeys(("graph", "graph_def", "function", "costs"), True)
    assert "library {" in (written.folder / facts["paths"]["graph"]).read_text()
    assert [Path(path).suffix for path in facts["custom"].values()] == [".dot", ".pbtxt", ".pbtxt", ".pbtxt"]
    assert 'label="inverse\\nMatrixInverse"' in (written.folder / facts["custom"]["graph"]).read_text()


def test_a_torch_graph(tmp_path):
    import torch

    module = torch.fx.symbolic_trace(lambda x: torch.log(x) + 1)
    for graph in (module, module.graph):
        assert Path(opscope.dump_graph("fx", graph, tmp_path)).read_text() == f"{module.graph}\n"
    assert "n0_0 -> n0_1;" in opscope.graph_to_dot(module)


def test_a_jaxpr_and_that_no_reader_is_imported(tmp_path):
    program = """
import sys, jax, opscope
jaxpr = jax.make_jaxpr(lambda x: jax.lax.cond(x > 0, jax.numpy.log, jax.numpy.exp, x))(1.0)
assert open(opscope.dump_graph("jaxpr", jaxpr, sys.argv[1])).read() == f"{jaxpr}\\n"
assert not {"duckdb", "rich", "textual"} & set(sys.modules) and opscope.DebugInfo
print(opscope.graph_to_dot(jaxpr))
"""
    done = execute(sys.executable, "-c", program, tmp_path)
    assert done.stdout.count("subgraph cluster_") == 2 and 'label="log\\n' in done.stdout, done.stderr


def test_one_step_of_a_recording_as_text_and_coloured(written, tmp_path):
    recording = written.open("torch_recording")
    origin = recording.find(recording.why().origin.seq)
    text = Path(opscope.dump_graph("step", recording.tensors(step=2), tmp_path)).read_text()
    (row,) = [row for row in text.split("\n") if row.startswith(f"%{origin.seq} = {origin.name} ")]
    assert "3 NaN" in row and row.endswith(f"<- %{origin.inputs[0]}")
    assert Path(opscope.dump_graph("step", recording, tmp_path)).read_text() == text

    opscope.set_graph_dumper(opscope.graph_to_dot, ".dot")
    paths = [Path(opscope.dump_graph("step", recording.tensors(step=step), tmp_path)) for step in (1, 2)]
    assert [path.name for path in paths] == ["step.dot", "step_1.dot"]
    healthy, faulty = (next(row for row in path.read_text().split("\n") if "/log:0" in row) for path in paths)
    assert "#b7e4c7" in healthy and "#f4978e" in faulty


def test_names_stay_text_in_dot():
    dot = opscope.graph_to_dot(protos.GraphDef(node=[{"name": 'a"]; b [\\', "op": "\n"}]))
    assert 'n0_0 [label="a\\"]; b [\\\\\\n\\\\n"' in dot


def test_the_argument_comes_before_the_variable_and_each_dump_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TF_DUMP_GRAPH_PREFIX", str(tmp_path / "new" / "folder"))
    with caplog.at_level(logging.INFO, "opscope"):
        paths = [opscope.dump_graph("g", GRAPH), opscope.dump_graph("g", GRAPH, tmp_path)]
    assert paths == [str(tmp_path / "new/folder/g.pbtxt"), str(tmp_path / "g.pbtxt")]
    assert caplog.messages == [f"Dumped the graph g to {path}" for path in paths]


@pytest.mark.parametrize("word", ["sponge", "SPONGE", "Test_Undeclared_Outputs_Dir"])
def test_the_folder_of_a_test_runner(word, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setenv("TF_DUMP_GRAPH_PREFIX", word)
    assert opscope.dump_graph("g", GRAPH) == "(stderr)"
    assert "TEST_UNDECLARED_OUTPUTS_DIR is not set" in caplog.text and 'name: "x"' in capsys.readouterr().err
    monkeypatch.setenv("TEST_UNDECLARED_OUTPUTS_DIR", str(tmp_path))
    assert opscope.dump_graph("g", GRAPH, word) == str(tmp_path / "g.pbtxt")


def test_stderr_and_no_folder_write_no_file(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    assert opscope.dump_graph("g", GRAPH, "-") == "(stderr)" and 'op: "Placeholder"' in capsys.readouterr().err
    assert not caplog.records
    assert "TF_DUMP_GRAPH_PREFIX is not set" in opscope.dump_graph("g", GRAPH)
    assert [record.levelname for record in caplog.records] == ["WARNING"] and not list(tmp_path.iterdir())


def test_a_name_is_made_safe_and_nothing_is_overwritten(tmp_path):
    (tmp_path / ".._a_0___:b_1.pbtxt").write_text("mine")
    names = [Path(opscope.dump_graph("../a[0]*?:b", GRAPH, tmp_path)).name for _ in range(2)]
    assert (
        names == [".._a_0___:b.pbtxt", ".._a_0___:b_2.pbtxt"]
        and (tmp_path / ".._a_0___:b_1.pbtxt").read_text() == "mine"
    )
    assert Path(opscope.dump_graph("a\\" + "é" * 300, GRAPH, tmp_path)).name.startswith("a_éé")


def test_threads_and_processes_each_get_a_file_of_their_own(tmp_path):
    program = """
import sys
from opscope import dump_graph
from opscope.formats.protos import GraphDef
print(flush=True)
input()
for _ in range(40):
    dump_graph("g", GraphDef(node=[{"name": "x"}]), sys.argv[1])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    others = [subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) for _ in range(2)]
    for process in others:
        process.stdout.readline()
    with ThreadPoolExecutor(6) as pool:
        pool.map(lambda process: process.communicate(b"\n"), others)
        paths = list(pool.map(lambda _: opscope.dump_graph("g", GRAPH, tmp_path), range(40)))
    assert len(set(paths)) == 40
    assert {path.name for path in tmp_path.iterdir()} == {"g.pbtxt", *(f"g_{at}.pbtxt" for at in range(1, 120))}


def test_a_failure_is_in_the_result(tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory" in opscope.dump_graph("g", GRAPH, tmp_path / "file" / "folder")
    assert opscope.dump_graph("g", 3, tmp_path) == "(failed to dump g: int is not a kind of graph that opscope knows)"
    opscope.set_graph_dumper(lambda graph: 1 / 0, ".x")
    assert "ZeroDivisionError" in opscope.dump_graph("g", [], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
