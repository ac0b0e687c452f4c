import numpy as np
import tensorflow as tf

rng = np.random.default_rng(16)
transitions = tf.constant([[0.6, 0.4, 0.0], [0.0, 0.7, 0.3], [0.2, 0.0, 0.8]])
start = tf.constant([1.0, 0.0, 0.0])


@tf.function
def best_path(emissions):
    log_transitions = tf.math.log(transitions)
    score = tf.math.log(start) + emissions[0]
    for t in tf.range(1, tf.shape(emissions)[0]):
        score = tf.reduce_max(score[:, None] + log_transitions, axis=0) + emissions[t]
    return tf.argmax(score), tf.reduce_max(score)


for utterance in range(3):
    emissions = tf.nn.log_softmax(rng.normal(size=(7, 3)).astype("float32"))
    state, score = best_path(emissions)
    print(f"utterance {utterance} ends in {int(state)} score {float(score):.4f}")
