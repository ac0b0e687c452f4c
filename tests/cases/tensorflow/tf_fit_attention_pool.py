import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(35)
rng = np.random.default_rng(35)
tokens = rng.integers(1, 12, size=(16, 5))
tokens[::3, 2:] = 0
labels = (tokens[:, :1] % 2).astype("float32")


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = keras.layers.Embedding(12, 4)
        self.attend = keras.layers.MultiHeadAttention(num_heads=1, key_dim=4)
        self.head = keras.layers.Dense(1)

    def call(self, ids):
        real = ids > 0
        h = self.embed(ids)
        h += self.attend(h, h, attention_mask=real[:, None, :])
        weights = tf.nn.softmax(h[..., 0] + tf.math.log(tf.cast(real, h.dtype)))
        return self.head(tf.einsum("bt,btd->bd", weights, h))


model = Encoder()
model.compile(optimizer="sgd", loss=keras.losses.BinaryCrossentropy(from_logits=True), jit_compile=False)
print("loss", model.fit(tokens, labels, batch_size=8, epochs=2, verbose=0).history["loss"])
