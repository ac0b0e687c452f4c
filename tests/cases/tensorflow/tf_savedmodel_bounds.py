import tempfile

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(18)


class Scorer(tf.Module):
    def __init__(self):
        self.low = tf.Variable([0.0, -np.inf, -2.0], trainable=False)
        self.high = tf.Variable([np.inf, np.inf, 2.0], trainable=False)
        self.w = tf.Variable([0.4, -0.3, 0.8])

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def score(self, x):
        x = tf.where(tf.math.is_nan(x), 0.0, x)
        return tf.sigmoid(tf.linalg.matvec(tf.clip_by_value(x, self.low, self.high), self.w))


with tempfile.TemporaryDirectory() as folder:
    tf.saved_model.save(Scorer(), folder)
    served = tf.saved_model.load(folder)
    for request in range(3):
        x = rng.normal(size=(4, 3)).astype("float32")
        x[request, 1] = np.nan
        print(f"request {request} scores {served.score(x).numpy().round(3)}")
