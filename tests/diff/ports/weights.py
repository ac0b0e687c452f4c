"""The weights and the batch of a small transformer, laid out as PyTorch keeps them."""

import numpy as np

WIDTH, HEADS, LAYERS, WORDS, LENGTH = 16, 2, 2, 24, 6
DEPTH = WIDTH // HEADS
_random = np.random.default_rng(0)
TOKENS = _random.integers(0, WORDS, (3, LENGTH)).astype("int32")


def _draw(*shape, scale=0.3, mean=0.0):
    return _random.normal(mean, scale, shape).astype("float32")


def _checkpoint():
    found = {"words.weight": _draw(WORDS, WIDTH, scale=0.05), "places.weight": _draw(LENGTH, WIDTH, scale=0.05)}
    found["head.weight"] = _draw(WORDS, WIDTH)
    sizes = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    sizes |= {"up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    for layer in range(LAYERS):
        for name, shape in sizes.items():
            found[f"blocks.{layer}.{name}.weight"] = _draw(*shape, mean=float("norm" in name))
            found[f"blocks.{layer}.{name}.bias"] = _draw(shape[0], scale=0.1)
    return found


CHECKPOINT = _checkpoint()


def of_layer(layer):
    prefix = f"blocks.{layer}."
    return {name.removeprefix(prefix): value for name, value in CHECKPOINT.items() if name.startswith(prefix)}


# For the single functions.
X, W1, W2 = _draw(2, 6, 16, scale=1), _draw(16, 16), _draw(16, 16)
IMAGES, KERNEL, LABELS = _draw(2, 3, 8, 8, scale=1), _draw(3, 3, 3, 3), _random.integers(0, 16, 12)
WIDE = _draw(96, 5)
OUTLIER = X.copy()
OUTLIER[0, 0, 0] = 3000
TARGETS, GAINS = _draw(2, 6, 16, scale=1), _draw(2, 16, scale=0.1, mean=1)
IS_WORD = np.arange(6) < np.array([[6], [4]])
