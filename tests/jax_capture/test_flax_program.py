"""A model of stock Flax layers, trained with Optax. Keras on JAX is among the cases."""

from pathlib import Path

from harness import line_of, run_preloaded

import opscope

SCRIPT = Path(__file__).parents[1] / "real" / "flax_transformer.py"
QUICK_COMPILING = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


def test_a_flax_model_is_healthy_until_a_batch_meets_the_planted_bug(tmp_path):
    run = run_preloaded(SCRIPT, tmp_path / "recording", framework="jax", env=QUICK_COMPILING)
    recording = opscope.open(run.recording)
    why = recording.why()
    assert (run.status, why.gaps, len(run.stdout.split())) == (3, [], 3)
    assert (why.origin.line, why.origin.step) == (line_of(SCRIPT, "# planted"), 3)
    assert why.origin.module == "Classifier.Pool_0"
    assert {tensor.finite for step in range(3) for tensor in recording.tensors(step=step)} == {True}
    assert {tensor.phase for tensor in recording.tensors(step=1)} == {"input", "forward", "backward", "optimizer"}
