"""A graph in text form, and a recording's path, read alike however they were saved and in any locale."""

import json
import sys

import pytest
from google.protobuf import text_format
from harness import cli, execute

import opscope
from opscope.formats import protos
from opscope.formats.graph_files import meta_graphs
from spoilt import spoilers

ASCII = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
FUNCTION = 'signature { name: "f" }\n# größe\nnode_def {\n  name: "größe"\n  op: "Log"\n}\n'
# By itself, since a child of pytest would be charged with its parent's peak.
PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "opscope", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_a_frozen_graph_is_read_in_little_more_memory_than_its_size(tmp_path):
    size = 1_250_000
    content = r"\001" * 4 * size
    tensor = f'dtype: DT_FLOAT tensor_shape {{ dim {{ size: {size} }} }} tensor_content: "{content}"'
    (tmp_path / "frozen.pbtxt").write_text(
        f'node {{ name: "w" op: "Const" attr {{ key: "value" value {{ tensor {{ {tensor} }} }} }} }}'
    )
    done = execute(sys.executable, "-c", PEAK, "ni", tmp_path / "frozen.pbtxt", "w", "-a")

    assert f"float32[{size}]" in done.stdout, done.stderr
    assert int(done.stdout.split()[-1]) < 256 * 2**10


@pytest.mark.parametrize("quote", "\"'")
def test_a_long_string_keeps_every_byte(tmp_path, quote):
    text = r"\\\"a\'#\1\01\0019\xf\x41é\303\251 " * 5000
    source = f"node {{ name: {quote}{text}{quote}  op: 'A' }} # it's \"open\nnode {{ name: 'b' }}"
    (tmp_path / "long.pbtxt").write_text(source, "utf-8")

    assert meta_graphs(tmp_path / "long.pbtxt")[0].graph_def == text_format.Parse(source, protos.GraphDef())


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("F.PBTXT", FUNCTION.encode()),
        ("f.pbtxt", FUNCTION.encode("utf-8-sig")),
        ("f.pbtxt", FUNCTION.replace("\n", "\r\n").encode()),
        ("F.PB", text_format.Parse(FUNCTION, protos.FunctionDef()).SerializeToString()),
    ],
    ids=["upper case", "byte order mark", "CRLF", "binary"],
)
def test_a_graph_reads_as_the_clean_one(tmp_path, name, data):
    (tmp_path / "clean.pbtxt").write_text(FUNCTION, "utf-8")
    (tmp_path / name).write_bytes(data)

    assert opscope.open(tmp_path / name).names() == opscope.open(tmp_path / "clean.pbtxt").names() != []


def test_an_ascii_locale_changes_nothing(tmp_path):
    (graph := tmp_path / "größe.pbtxt").write_text(FUNCTION, "utf-8")
    recording = spoilers.copy("torch", tmp_path / "größe")
    program = "import opscope, sys; print(opscope.open(sys.argv[1]).sql('FROM harms').num_rows)"

    assert json.loads(cli("ni", graph, "größe", "--json", env=ASCII).stdout)["name"] == "größe:0"
    assert str(recording) in cli("ri", recording, env=ASCII).stdout
    assert execute(sys.executable, "-c", program, recording, env=ASCII).stdout == "1\n"
