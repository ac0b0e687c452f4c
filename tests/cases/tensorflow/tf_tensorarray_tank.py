import numpy as np
import tensorflow as tf

rng = np.random.default_rng(4)


@tf.function
def simulate(inflow):
    level = tf.constant([1.0, 2.0, 3.0])
    flows = tf.TensorArray(tf.float32, size=tf.shape(inflow)[0])
    for t in tf.range(tf.shape(inflow)[0]):
        outflow = 0.5 * tf.sqrt(level)
        level = level + inflow[t] - outflow
        flows = flows.write(t, outflow)
    return tf.reduce_mean(flows.stack())


for scenario, rain in enumerate([0.8, 0.5, 0.01, 0.6]):
    inflow = (rain * rng.uniform(0.8, 1.2, size=(10, 3))).astype("float32")
    print(f"scenario {scenario} mean outflow {float(simulate(inflow)):.4f}")
