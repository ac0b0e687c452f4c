"""A port made of Flax's layers, with one slip or none. Its checkpoint is converted in NumPy."""

import flax.linen as nn
import jax
import numpy as np
from weights import CHECKPOINT, DEPTH, HEADS, LAYERS, LENGTH, TOKENS, WIDTH, WORDS, of_layer


class Block(nn.Module):
    slip: str | None

    @nn.compact
    def __call__(self, x, mask):
        epsilon = {} if self.slip == "epsilon" else {"epsilon": 1e-5}
        h = nn.LayerNorm(**epsilon, name="norm1")(x)  # epsilon
        attention = nn.MultiHeadDotProductAttention(HEADS, name="attention")
        x = x + attention(h, mask=None if self.slip == "mask" else mask)  # mask transposed swapped
        h = nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm(**epsilon, name="norm2")(x))
        h = nn.gelu(h) if self.slip == "gelu" else nn.gelu(h, approximate=False)  # gelu
        return x + nn.Dense(WIDTH, name="down")(h)


class Transformer(nn.Module):
    slip: str | None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(WORDS, WIDTH, name="words")(tokens) + nn.Embed(LENGTH, WIDTH, name="places")(np.arange(LENGTH))
        for layer in range(LAYERS):
            x = Block(self.slip, name=f"block{layer}")(x, nn.make_causal_mask(tokens))
        return nn.Dense(WORDS, use_bias=False, name="head")(x)


def converted(slip, w):
    def dense(name, kernel=None, bias=-1):
        weight = w[f"{name}.weight"] if (slip, name) == ("transposed", "out") else w[f"{name}.weight"].T
        return {"kernel": weight.reshape(kernel or weight.shape), "bias": w[f"{name}.bias"].reshape(bias)}

    names = ("query", "key", "value")
    given = ("key", "query", "value") if slip == "swapped" else names
    attention = {
        name: dense(own, (WIDTH, HEADS, DEPTH), (HEADS, DEPTH)) for name, own in zip(names, given, strict=True)
    }
    attention["out"] = dense("out", (HEADS, DEPTH, WIDTH))
    norms = {name: {"scale": w[f"{name}.weight"], "bias": w[f"{name}.bias"]} for name in ("norm1", "norm2")}
    return {"attention": attention, "up": dense("up"), "down": dense("down"), **norms}


def main(slip, wrap=jax.jit):
    params = {name: {"embedding": CHECKPOINT[f"{name}.weight"]} for name in ("words", "places")}
    params["head"] = {"kernel": CHECKPOINT["head.weight"].T}
    params |= {f"block{layer}": converted(slip, of_layer(layer)) for layer in range(LAYERS)}
    return np.asarray(wrap(Transformer(slip).apply)({"params": params}, TOKENS))
