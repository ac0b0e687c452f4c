import tempfile

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(26)


class Calibrator(tf.Module):
    def __init__(self):
        self.slope = tf.Variable(0.8)
        self.offset = tf.Variable(-0.1)

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def calibrate(self, p):
        logit = tf.math.log(p / (1.0 - p))
        return tf.sigmoid(self.slope * logit + self.offset)


requests = rng.uniform(0.05, 0.95, size=(4, 5)).astype("float32")
requests[2, 3] = 1.0001
with tempfile.TemporaryDirectory() as folder:
    tf.saved_model.save(Calibrator(), folder)
    served = tf.saved_model.load(folder)
    for i, request in enumerate(requests):
        calibrated = served.calibrate(request)
        print(f"request {i} probabilities {calibrated.numpy().round(3)}")
