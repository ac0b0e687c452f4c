"""A port made of Keras's layers on TensorFlow, with one slip or none."""

import keras
import numpy as np
import tensorflow as tf
from weights import CHECKPOINT, DEPTH, HEADS, LAYERS, LENGTH, TOKENS, WIDTH, WORDS, of_layer


class Block(keras.layers.Layer):
    def __init__(self, slip):
        super().__init__()
        self.slip = slip
        epsilon = {} if slip == "epsilon" else {"epsilon": 1e-5}
        self.norm1, self.norm2 = (keras.layers.LayerNormalization(**epsilon) for _ in range(2))
        self.attention = keras.layers.MultiHeadAttention(HEADS, DEPTH)
        self.up, self.down = keras.layers.Dense(4 * WIDTH), keras.layers.Dense(WIDTH)

    def build(self, shape):
        for layer in (self.norm1, self.norm2, self.up):
            layer.build(shape)
        self.attention.build(shape, shape)
        self.down.build((*shape[:-1], 4 * WIDTH))

    def call(self, x):
        h = self.norm1(x)  # epsilon
        x = x + self.attention(h, h, use_causal_mask=self.slip != "mask")  # mask transposed
        h = self.up(self.norm2(x))
        h = keras.activations.gelu(h, approximate=self.slip == "gelu")  # gelu
        return x + self.down(h)

    def load(self, w):
        parts = {"attention": ("query", "key", "value", "out")} | {
            own: [own] for own in ("norm1", "norm2", "up", "down")
        }
        for part, names in parts.items():
            values = [w[f"{name}.{kind}"] for name in names for kind in ("weight", "bias")]
            values = [own if self.slip == "transposed" and own is w["out.weight"] else own.T for own in values]
            for variable, value in zip(getattr(self, part).weights, values, strict=True):
                variable.assign(value.reshape(variable.shape))


def main(slip, wrap=tf.function):
    words, places = keras.layers.Embedding(WORDS, WIDTH), keras.layers.Embedding(LENGTH, WIDTH)
    blocks, head = [Block(slip) for _ in range(LAYERS)], keras.layers.Dense(WORDS, use_bias=False)
    for layer in (words, places, *blocks, head):
        layer.build((None, LENGTH, WIDTH))
    words.set_weights([CHECKPOINT["words.weight"]])
    places.set_weights([CHECKPOINT["places.weight"]])
    head.set_weights([CHECKPOINT["head.weight"].T])
    for layer, block in enumerate(blocks):
        block.load(of_layer(layer))

    def transformer(tokens):
        x = words(tokens) + places(np.arange(LENGTH))
        for block in blocks:
            x = block(x)
        return head(x)

    return wrap(transformer)(tf.constant(TOKENS)).numpy()
