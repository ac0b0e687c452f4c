import tensorflow as tf

tf.random.set_seed(17)
bigram = tf.Variable(tf.random.normal((12, 12)))


@tf.function
def generate(token, temperature):
    out = tf.TensorArray(tf.int64, size=6)
    for i in tf.range(6):
        logits = tf.gather(bigram, token)
        cutoff = tf.math.top_k(logits, k=3).values[:, -1:]
        logits = tf.where(logits < cutoff, float("-inf"), logits) / temperature
        token = tf.reshape(tf.random.categorical(logits, 1), [2])
        out = out.write(i, token)
    return tf.transpose(out.stack())


for temperature in [0.5, 1.0, 1.5]:
    print(temperature, generate(tf.constant([1, 4], tf.int64), tf.constant(temperature)).numpy().tolist())
