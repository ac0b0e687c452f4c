import numpy as np
import tensorflow as tf

rng = np.random.default_rng(12)
table = rng.normal(size=(20, 8)).astype("float32")
table[0] = 0
documents = tf.math.l2_normalize(rng.normal(size=(6, 8)).astype("float32"), axis=1)
blocked = tf.constant([False, True, False, False, True, False])


@tf.function
def rank(word_ids):
    query = tf.reduce_mean(tf.gather(table, word_ids), axis=0)
    unit = query / tf.norm(query)
    scores = tf.where(blocked, -np.inf, tf.linalg.matvec(documents, unit))
    return tf.argmax(scores), scores


queries = tf.constant([[3, 7, 0], [12, 5, 9], [0, 0, 0], [4, 4, 18]])
for i, word_ids in enumerate(queries):
    choice, _ = rank(word_ids)
    print(f"query {i} document {int(choice)}")
