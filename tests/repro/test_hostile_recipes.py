"""Nothing that a recording says becomes code in the script, and a bad one gets one line."""

import ast
import copy
import json
import shutil
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import cli
from stored import FOLDER

import opscope
from opscope.analysis.repro.failing import FailingOp
from opscope.analysis.repro.script import Script
from opscope.recording.records import Site

pytestmark = pytest.mark.no_framework

MARK = "pwned"
PAYLOADS = [f"\n{MARK}()", f'"""\n{MARK}()\n"""', f'"+{MARK}()+"', f"({MARK}())", f"\r{MARK}()", f";{MARK}", f"={MARK}"]
ORIGIN = Site("log", "log:0", "train.py", 1, 3, 0, "forward", None, None, None, 0, 7)
TENSOR = {"name": "input", "dtype": "float32", "shape": [2, 2], "strides": [1, 2], "device": "cuda"}
TENSOR |= {"provenance": "cut", "data": np.zeros(4, "<f4").tobytes()}
COMMON = {"mode": "mean", "equation": "ij->i", "sizes": {"tuple": [1, [2.5]]}, "z": {"complex": [{"float": "inf"}, 0]}}
GATHER = {"record": "lax.GatherDimensionNumbers", "fields": {"offset_dims": {"tuple": []}}}
OPS = {
    "torch": ("aten.log.default", {"dtype": {"constant": "torch.float16"}, "device": {"device": "cuda"}}),
    "tensorflow": ("Log", {"DstT": {"constant": "tf.float16"}}),
    "jax": ("lax.gather_p", {"a": GATHER, "b": {"dtype": "int8"}, "c": {"scalar": 1, "dtype": "int8"}}),
}


def recipe_of(op, kwargs):
    steps = [{"op": op, "args": [{"tensor": 0}], "kwargs": kwargs}]
    return {"steps": steps, "result": {"step": 0, "slot": 0}, "xla": True, "pointwise": True, "differentiated": [0]}


def fields_of(framework, is_gradient):
    op, kwargs = OPS[framework]
    return {
        "facts": {"framework": framework, "versions": {framework: "2.1", "python": "3.11"}},
        "recipe": recipe_of(op, kwargs | COMMON),
        "tensors": {0: dict(TENSOR)},
        "incoming": dict(TENSOR) if is_gradient else None,
        "forward_kernel": "sqrt",
    }


def script_of(fields):
    return Script(FailingOp(ORIGIN, makes_nan=True, **fields)).text


def spoilt(value, payload):
    """Copies of `value`, each with the payload in the place of one key or item, or after it."""
    yield payload
    if isinstance(value, str):
        yield value + payload
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for item in spoilt(value[key], payload):
            (changed := copy.copy(value))[key] = item
            yield changed
        if isinstance(key, str):
            yield {own + payload * (own == key): item for own, item in value.items()}


@pytest.mark.parametrize("is_gradient", [False, True])
@pytest.mark.parametrize("framework", OPS)
def test_no_text_anywhere_in_a_recipe_reaches_the_script(framework, is_gradient):
    fields, scripts = fields_of(framework, is_gradient), 0
    assert OPS[framework][0] in script_of(fields)
    for changed in (own for payload in PAYLOADS for own in spoilt(fields, payload)):
        try:
            text = script_of(changed)
        except (opscope.OpscopeError, LookupError, TypeError, AttributeError):  # each is one line from `Recording`
            continue
        scripts += 1
        assert MARK not in text
        ast.parse(text)
    assert scripts > 20  # a name or a version that is not plain is only left out


@pytest.mark.parametrize(
    ("framework", "op", "kwargs"),
    [
        ("torch", "aten.from_file.default", {}),
        ("torch", "aten.save.default", {}),
        ("torch", "aten.__class__.mro", {}),
        ("torch", "aten.log.__call__", {}),
        ("torch", "load_library.a.b", {}),
        ("torch", "aten.log.default", {"name": "notes"}),
        ("torch", "aten.log.default", {"name": "../a->b"}),
        ("torch", "aten.log.default", {"a": {"constant": "torch.load"}}),
        ("tensorflow", "WriteFile", {}),
        ("tensorflow", "PyFunc", {}),
        ("tensorflow", "Log", {"a": {"constant": "tf.io"}}),
        ("jax", "lax.map", {}),
        ("jax", "primitives.pure_callback_p", {}),
        ("jax", "lax.log_p", {"a": {"record": "lax.map", "fields": {}}}),
    ],
)
def test_a_well_formed_name_of_something_else_is_refused(framework, op, kwargs):
    with pytest.raises(opscope.OpscopeError, match="cannot write a script"):
        script_of(fields_of(framework, False) | {"recipe": recipe_of(op, kwargs)})


@pytest.mark.parametrize("name", ["torch", "print", "lambda", "report", "data", "SystemExit", "__file__"])
def test_an_operand_does_not_take_a_name_that_the_script_needs(name):
    text = script_of(fields_of("torch", False) | {"tensors": {0: TENSOR | {"name": name}}})
    assert f"\n{name} = torch." not in text and "def op(" in text


def with_recipe(folder, recipe):
    """A stored recording of a fault, to which a recipe is added."""
    shutil.copytree(FOLDER / "reported" / "fault", folder)
    flow = opscope.open(folder).sql("SELECT id FROM flows WHERE cause = 'computed'")["id"][0].as_py()
    rows = {"recipes": {"op": recipe}, "ingredients": TENSOR | {"role": "op", "position": 0}}
    for table, row in rows.items():
        shutil.rmtree(own := folder / "attempt-0.rank-0" / table, ignore_errors=True)
        own.mkdir()
        pq.write_table(pa.Table.from_pylist([row | {"flow": flow}]), path := own / "new")
        path.rename(own / f"{0:012}-{1:012}.{zlib.crc32(path.read_bytes()):08x}.parquet")
    return folder


def test_the_command_writes_a_script_with_no_framework_and_overwrites_none(tmp_path):
    recording = with_recipe(tmp_path / "rec", json.dumps(recipe_of("aten.log.default", {})))
    done = cli("repro", recording, "-o", tmp_path / "bug", "--json")
    script = tmp_path / "bug" / "repro.py"
    assert json.loads(done.stdout)["script"] == str(script), done.stderr
    assert "torch.ops.aten.log.default(x)" in script.read_text()
    script.write_text("edited")
    with pytest.raises(opscope.OpscopeError, match="exists"):
        opscope.open(recording).repro(tmp_path / "bug")
    assert script.read_text() == "edited"


def test_the_command_refuses_in_one_line_and_writes_nothing(tmp_path):
    recording = with_recipe(tmp_path / "rec", json.dumps(recipe_of(f"aten.log.default\n\x1b[2J{MARK}()", {})))
    done = cli("repro", recording, "-o", tmp_path / "bug")
    assert (done.returncode, done.stderr.count("\n"), "\x1b" in done.stderr) == (2, 1, False)
    assert "an op's name" in done.stderr and not (tmp_path / "bug").exists()


@pytest.mark.parametrize("recipe", ["{", "[]", "[" * 50_000], ids=["cut", "list", "deep"])
def test_a_damaged_recipe_is_an_error_of_ours(recipe, tmp_path):
    with pytest.raises(opscope.OpscopeError, match="damaged"):
        opscope.open(with_recipe(tmp_path / "rec", recipe)).repro(tmp_path / "bug")


@pytest.mark.parametrize(
    ("recording", "reason"),
    [
        (FOLDER / "reported" / "sound", "the run is healthy"),
        (FOLDER.parent / "format_1" / "torch", "record the run again"),
    ],
    ids=["healthy", "older"],
)
def test_a_recording_with_no_recipe_says_why(recording, reason, tmp_path):
    with pytest.raises(opscope.OpscopeError, match=reason):
        opscope.open(recording).repro(tmp_path)
