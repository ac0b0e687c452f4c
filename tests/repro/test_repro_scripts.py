"""Real faults are recorded, and the scripts that `repro` writes of them are run."""

import ast
import json
import zlib

import numpy as np
import pytest
import safetensors.numpy
from harness import CASES, fork, run_preloaded, write_script

import opscope

MODES = ["trace", "guard"]
thorough = pytest.mark.thorough
ANSWERS = {name: case for file in CASES.glob("*/expected.json") for name, case in json.loads(file.read_text()).items()}
# The op of each case, and whether the script takes its gradient.
REPRODUCED = {
    "jax_custom_vjp.py": ("lax.div", False),
    "jax_label_range.py": ("lax.gather_p", False),
    "jax_scan_euler.py": ("lax.integer_pow", False),
    "jax_vmap_norm.py": ("lax.sqrt", True),
    "jax_where_sqrt.py": ("lax.sqrt", False),
    "tf_cond_squash.py": ("raw_ops.Log", False),
    "tf_fit_log_loss.py": ("raw_ops.Log", False),
    "tf_std_gradient.py": ("raw_ops.Sqrt", True),
    "tf_while_sinkhorn.py": ("raw_ops.RealDiv", False),
    "tf_xla_vae.py": ("raw_ops.Exp", False),
    "torch_adam_half.py": ("aten.addcdiv_", False),
    "torch_batchnorm_buffer.py": ("aten.addmm", False),
    "torch_box_log.py": ("aten.log", False),
    "torch_compile_acos.py": ("aten.acos", True),
    "torch_custom_function.py": ("aten.exp", False),
    "torch_func_kernel.py": ("aten.div", False),
    "torch_inplace_view.py": ("aten.div_", False),
    "torch_learning_rate.py": ("aten.pow", False),
    "torch_masked_row.py": ("aten._softmax", False),
    "torch_pairwise_sqrt.py": ("aten.sqrt", True),
    "torch_pinn_sinc.py": ("aten.div", False),  # the first derivative masks the value, so it would not recur in that
    "torch_single_sample_std.py": ("aten.std", False),
    "torch_where_exp.py": ("aten.exp", False),
}
IN_CI = ["jax_label_range.py", "jax_vmap_norm.py", "tf_std_gradient.py", "torch_adam_half.py", "torch_pairwise_sqrt.py"]


class Written:
    def __init__(self, recording, framework):
        self.framework, self.done = framework, opscope.open(recording).repro(recording.parent / "bug")
        self.path = recording.parent / "bug" / "repro.py"
        self.text, self.data = self.path.read_text(), safetensors.numpy.load_file(self.done.data)

    def run(self):
        status, stdout, stderr = fork(self.framework, [self.path], "/")
        assert "Traceback" not in stderr, f"{self.text}\n{stderr}"
        return status, stdout

    def recurs(self):
        status, stdout = self.run()
        return status == 1 and "\n  at [" in stdout

    def imports(self):
        nodes = [node for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Import | ast.ImportFrom)]
        return {getattr(node, "module", node.names[0].name).partition(".")[0] for node in nodes}


def written(script, folder, framework, mode="trace"):
    run = run_preloaded(script, folder / "rec", "--mode", mode, framework=framework)
    assert run.status == 3, run.stderr
    return Written(run.recording, framework)


def of_source(source, folder, framework):
    return written(write_script(folder, source), folder, framework)


def case(name, mode):
    is_due = name in IN_CI and mode == MODES[zlib.crc32(name.encode()) % 2]
    return pytest.param(name, ANSWERS[name]["framework"], mode, marks=[] if is_due else [thorough])


@pytest.mark.parametrize(
    ("name", "framework", "mode"),
    [case(name, mode) for name in REPRODUCED for mode in ANSWERS[name].get("modes", MODES)],
)
def test_a_case_recurs(name, framework, mode, tmp_path):
    repro, (op, is_gradient) = written(CASES / framework / name, tmp_path, framework, mode), REPRODUCED[name]
    assert repro.recurs()
    assert (op in repro.text, repro.done.is_gradient) == (True, is_gradient), repro.text
    assert repro.imports() == {framework, "numpy", "safetensors"}
    assert len(repro.text.splitlines()) < 60 and name not in repro.text


@pytest.mark.parametrize(
    ("name", "framework", "reason"),
    [
        ("torch_empty_param.py", "torch", "uninitialised memory"),
        pytest.param("torch_late_batch.py", "torch", "came in with the data", marks=thorough),
        pytest.param("tf_fit_features.py", "tensorflow", "came in with the data", marks=thorough),
    ],
)
def test_what_no_op_made_is_refused(name, framework, reason, tmp_path):
    with pytest.raises(opscope.OpscopeError, match=f"no single op made the value: .*{reason}"):
        written(CASES / framework / name, tmp_path, framework)
    assert not (tmp_path / "bug").exists()


def program(name, framework, source, *shown, is_due=False):
    return pytest.param(framework, source, shown, id=f"{framework}-{name}", marks=[] if is_due else [thorough])


def in_torch(name, setup, loss, *shown, **options):
    source = f"""
        import torch
        {setup}
        optimizer = torch.optim.SGD([w.requires_grad_()], lr=0.1)
        ({loss}).sum().backward()
        optimizer.step()
    """
    return program(name, "torch", source, *shown, **options)


def in_tensorflow(name, values, loss, *shown, decorator="", **options):
    source = f"""
        import tensorflow as tf
        w = tf.Variable({values})
        {decorator}
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum({loss})
            w.assign_sub(tape.gradient(loss, w))
            return loss
        step()
    """
    return program(name, "tensorflow", source, *shown, **options)


def in_jax(name, values, loss, *shown, wrapper="", **options):
    source = f"""
        import jax
        import jax.numpy as jnp
        w = {values}
        w = w - {wrapper}(jax.grad(lambda w: ({loss}).sum()))(w)
    """
    return program(name, "jax", source, *shown, **options)


FOREACH = """
    import torch
    a, b = torch.ones(3, requires_grad=True), torch.tensor([1.0, 0.0], requires_grad=True)
    optimizer = torch.optim.Adam([a, b], eps=0.0, foreach=True)
    (a.sum() + b.square().sum()).backward()
    optimizer.step()
"""
PROGRAMS = [
    in_torch(
        "bfloat16-transposed",
        "w = torch.arange(6.0).view(2, 3).bfloat16()",
        "w.T.log()",
        "empty_strided([3, 2], [1, 3], dtype=torch.bfloat16)",
        is_due=True,
    ),
    in_torch("expanded", "w = torch.zeros(3)", "torch.ones(2, 3) / w.expand(2, 3)", "[:1, :]", ".expand([2, 3])"),
    in_torch("complex", "w = torch.zeros(2)", "(1 / torch.complex(w, w)).abs()", "np.complex64"),
    in_torch("string", "w = torch.ones(2)", "w.div(0, rounding_mode='floor')", 'rounding_mode="floor"'),
    in_torch("cast", "w = torch.full((2,), 1e6)", "w.half()", "dtype=torch.float16"),
    in_torch("one-result-of-several", "w = torch.ones(1, 1)", "torch.var_mean(w, -1)[0]", "return out[0]"),
    in_torch("gradient-with-a-number", "w = torch.arange(3.0)", "3 * w**0.5", "aten.pow", "=0.5", "autograd.grad"),
    in_torch("gradient-with-a-negative-axis", "w = torch.zeros(2, 3)", "2 * w.norm(0.5, -1) ** 0.5", "gradient of"),
    in_torch(
        "gradient-under-checkpointing",
        "import torch.utils.checkpoint as saving; w = torch.zeros(2)",
        "saving.checkpoint(torch.sqrt, w, use_reentrant=False)",
        "as a part of the gradient of aten.sqrt",
        is_due=True,
    ),
    in_torch("large", "w = torch.ones(1100, 1000); w[700, 3] = 0", "w.log()", "cut down", "shape [1, 1000]"),
    in_torch(
        "large-product",
        "w = torch.ones(1100, 1100); x = torch.ones(4, 1100); x[2, 5] = w[9, 5] = 1e30",
        "torch.nn.functional.linear(x, w, torch.ones(1100))",
        "shape [1, 1100]",
        "shape [1100, 1]",
        is_due=True,
    ),
    in_torch(
        "large-softmax",
        "w = torch.ones(1100, 1000); hidden = torch.arange(1100)[:, None] == 8",
        "w.masked_fill(hidden, float('-inf')).softmax(-1)",
        "shape [1, 1000]",
        "np.isnan",
    ),
    program("fused", "torch", FOREACH.replace("foreach", "fused"), "_fused_adam_", "stand-in"),
    program("foreach", "torch", FOREACH, "_foreach_addcdiv_", "stand-in", "shape [2]", is_due=True),
    in_tensorflow("eager-gradient", "[0.0, 1.0]", "tf.sqrt(w)", "raw_ops.Sqrt(", "worked out", is_due=True),
    in_tensorflow("eager-gradient-of-two", "[0.0, 1.0]", "w**0.5", "raw_ops.Pow(", "tape.gradient"),
    in_tensorflow("renamed-input", "[[3e38, 3e38]]", "tf.reduce_sum(w, 1, keepdims=True)", "axis=", "keep_dims=True"),
    in_tensorflow("list", "[[1e30]]", "tf.einsum('ij,jk->ik', w, w)", "inputs=[", decorator="@tf.function"),
    in_tensorflow("bfloat16", "[0.0]", "tf.math.log(tf.cast(w, tf.bfloat16))", "tf.bfloat16"),
    in_tensorflow("cast", "[1e6]", "tf.cast(w, tf.float16)", "DstT=tf.float16", decorator="@tf.function"),
    in_tensorflow(
        "xla-spoils-a-zero-gradient",
        "[0.0, 1.0]",
        "tf.sqrt(w) * tf.stop_gradient(w)",
        "jit_compile=True)\ndef gradients",
        decorator="@tf.function(jit_compile=True)",
    ),
    in_jax("eager-gradient", "jnp.arange(2.0)", "3 * jnp.sqrt(w)", "lax.sqrt(", "jax.vjp", is_due=True),
    in_jax("eager-function", "jnp.zeros((2, 3))", "jnp.linalg.norm(w, axis=1)", "lax.reduce_sum_p", "jax.vjp"),
    in_jax("product", "jnp.full((2, 2), 1e30)", "w @ w", "dot_general_p", wrapper="jax.jit"),
    in_jax("bfloat16", "jnp.zeros(2, jnp.bfloat16)", "jnp.log(w)", "jnp.bfloat16", wrapper="jax.jit"),
    in_jax("gradient-of-two", "jnp.arange(2.0)", "2 * w**0.5", "lax.pow(", "jax.vjp(lambda", wrapper="jax.jit"),
]


@pytest.mark.parametrize(("framework", "source", "shown"), PROGRAMS)
def test_an_op_recurs(framework, source, shown, tmp_path):
    repro = of_source(source, tmp_path, framework)
    assert repro.recurs(), repro.text
    assert [text for text in shown if text not in repro.text] == [], repro.text


@pytest.mark.torch
def test_a_gradient_has_the_real_operands_and_does_not_recur_on_others(tmp_path):
    source = """
        import torch
        w = torch.tensor([0.5, 1.0], requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        (w.acos() * torch.tensor([2.0, 3.0])).sum().backward()
        optimizer.step()
    """
    repro = of_source(source, tmp_path, "torch")
    assert {name: array.tolist() for name, array in repro.data.items()} == {"x": [0.5, 1.0], "incoming": [2.0, 3.0]}
    status, stdout = repro.run()
    assert (status, stdout.splitlines()[-1]) == (1, "  at [1]: -inf, x = 1.0, incoming = 3.0")

    safetensors.numpy.save_file(repro.data | {"x": np.float32([0.5, 0.9])}, repro.done.data)
    status, stdout = repro.run()
    assert (status, stdout.splitlines()[-1]) == (0, "gradient of x: 0 of 2 elements are not finite")


@pytest.mark.torch
@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        ("torch.full((1100 * 1000,), 1e35).sum() * w", "too large to keep"),
        ("torch.full((70_000,), -1.0).log_().sum() * w", "overwrote its operand"),
        pytest.param("(-torch.eye(1)).logdet() * w", "only writes the constant", marks=thorough),
    ],
)
def test_what_would_not_be_the_real_fault_is_refused(loss, reason, tmp_path):
    with pytest.raises(opscope.OpscopeError, match=f"cannot be run alone, because .*{reason}"):
        of_source(f"import torch\nw = torch.ones((), requires_grad=True)\n({loss}).backward()", tmp_path, "torch")
