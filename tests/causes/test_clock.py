"""The step is also given as the program counts it, and a notebook's cell as Jupyter names it."""

import pytest
from harness import run_preloaded, write_script

ACCUMULATING = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(20):
    (model(torch.ones(2)) / (step != 13)).backward()
    if step % {every} == {every} - 1:
        optimizer.step()
"""
RESUMED = """
import torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum() / float(trainer.state.global_step != 5)}
def trainer_for(steps):
    options = {"use_cpu": True, "report_to": [], "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments("out", max_steps=steps, save_steps=4, **options)
    return transformers.Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 32)
import sys
trainer = trainer_for(int(sys.argv[1]))
trainer.train(resume_from_checkpoint=sys.argv[1] == "8" or None)
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, x, number):
        return self.layer(x).sum() / float(number != 7)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=3, logger=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(12, 2)))
"""
OPTAX = """
import jax, jax.numpy as jnp, optax
optimizer = optax.adam(0.1)
@jax.jit
def train(weights, state, x):
    updates, state = optimizer.update(jax.grad(lambda own: (own / x).sum())(weights), state)
    return optax.apply_updates(weights, updates), state
weights = jnp.ones(2)
state = optax.tree.set(optimizer.init(weights), count=jnp.int32(500))
for x in (2.0, 1.0, 0.0):
    weights, state = train(weights, state, jnp.full(2, x))
"""


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize(("every", "words"), [(4, "at step 13 (after 3 optimizer updates)."), (1, "at step 13.")])
def test_updates_are_counted_where_they_are_not_steps(every, words, mode, run):
    answer = run(ACCUMULATING.format(every=every), "--mode", mode).json("why")
    assert words in answer["summary"]
    assert answer["clock"] == {"updates": 13 // every}


@pytest.mark.slow
def test_a_trainers_own_step_holds_after_a_resume(tmp_path):
    script = write_script(tmp_path, RESUMED)
    assert run_preloaded(script, tmp_path / "first", framework="trainers", arguments=["4"]).status == 0
    run = run_preloaded(script, tmp_path / "second", "--mode", "guard", framework="trainers", arguments=["8"])
    assert "at step 3 (after 1 optimizer update, global_step 5)" in run.stderr


@pytest.mark.slow
def test_lightning_gives_its_step(tmp_path):
    run = run_preloaded(write_script(tmp_path, LIGHTNING), tmp_path / "recording", framework="trainers")
    assert "at step 7 (after 2 optimizer updates, global_step 2)" in run.stderr


@pytest.mark.slow
def test_the_count_in_a_jax_optimizers_state_is_given(tmp_path):
    run = run_preloaded(write_script(tmp_path, OPTAX), tmp_path / "recording", framework="jax")
    assert "at step 2 (state[0].count 502)" in run.stderr


@pytest.mark.slow
@pytest.mark.torch
def test_a_cell_is_named_as_in_a_traceback(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    cells = [
        "import torch, opscope",
        "def loss_of(w):\n    return (w - 2).log().sum()",
        "with opscope.record():\n    loss_of(torch.ones(2, requires_grad=True)).backward()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": tmp_path}}).execute()
    assert "Cell In[2]:2 in loss_of" in notebook.cells[-1].outputs[-1].evalue
