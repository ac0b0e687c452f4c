"""Short programs on libraries that ship no tests. Each records a digest of its results for `libraries.py`."""

import copy
import hashlib
import pickle

import numpy as np
import pytest

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X.sum(1, keepdims=True)


@pytest.fixture
def keep(record_property, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def keep_results(*arrays):
        assert all(np.isfinite(array).all() for array in map(np.asarray, arrays))
        record_property("digest", hashlib.sha1(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest())

    return keep_results


def torch_parts(workers=0):
    import torch
    from torch import nn

    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    return model, torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=workers)


def test_torch_transformers(keep):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)), torch.randint(3, 50, (2, 8))
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("model")
    model = LlamaForCausalLM.from_pretrained("model")
    sampled = model.generate(tokens, max_new_tokens=4, do_sample=True, top_k=5, top_p=0.9)
    keep(sampled, model.generate(tokens, max_new_tokens=4, num_beams=2), *model.state_dict().values())


def test_torch_lightning(keep):
    import lightning
    import torch

    class Regressor(lightning.LightningModule):
        def training_step(self, batch):
            return (self.net(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Regressor()
    model.net, loader = torch_parts(workers=1)
    options = {"accelerator": "cpu", "precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1}
    trainer = lightning.Trainer(max_epochs=1, logger=False, **options)
    trainer.fit(model, loader)
    trainer.save_checkpoint("last.ckpt")
    lightning.Trainer(max_epochs=2, logger=False, **options).fit(model, loader, ckpt_path="last.ckpt")
    keep(*model.state_dict().values())


def test_torch_accelerate(keep):
    import torch
    from accelerate import Accelerator

    accelerator, (model, loader) = Accelerator(cpu=True, gradient_accumulation_steps=2), torch_parts()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01, 0.9), loader)
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("state")
    accelerator.load_state("state")
    keep(*pickle.loads(pickle.dumps(model)).state_dict().values())


def test_torch_torchmetrics(keep):
    import torch
    import torchmetrics as tm

    torch.manual_seed(0)
    kinds = tm.Accuracy, tm.AUROC, tm.F1Score, tm.AveragePrecision, tm.CalibrationError
    metrics = tm.MetricCollection([kind("multiclass", num_classes=4) for kind in kinds])
    for _ in range(3):
        metrics(torch.randn(16, 4).softmax(1), torch.randint(3, (16,)))  # the absent class makes a 0 / 0
    keep(*copy.deepcopy(metrics).compute().values())


def fit_keras(keep):
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([keras.Input([4]), layers.Dense(8), layers.BatchNormalization(), layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(X, Y, batch_size=8, epochs=2, validation_split=0.25, verbose=0)
    model.save("model.keras")
    keep(keras.saving.load_model("model.keras").predict(X, verbose=0), *pickle.loads(pickle.dumps(model)).get_weights())


def test_tensorflow_keras(keep):
    fit_keras(keep)


def test_tensorflow_data_and_checkpoint(keep):
    import tensorflow as tf

    weight = tf.Variable(tf.zeros([4, 1]))
    for x, y in tf.data.Dataset.from_tensor_slices((X, Y)).map(lambda x, y: (x * 2, y)).batch(8).prefetch(1):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ weight - y))
        weight.assign_sub(0.01 * tape.gradient(loss, weight))
    restored = tf.Variable(tf.zeros([4, 1]))
    tf.train.Checkpoint(weight=restored).restore(tf.train.Checkpoint(weight=weight).save("./checkpoint"))
    keep(restored)


def test_jax_keras(keep):
    fit_keras(keep)


def test_jax_flax(keep):
    import jax
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: ((model(X) - Y) ** 2).mean())(model))

    for _ in range(3):
        step(model, optimizer)
    keep(*pickle.loads(pickle.dumps(jax.tree.leaves(nnx.state(model)))))
