import tensorflow as tf

tf.random.set_seed(28)
embedding = tf.random.normal((10, 6))
projection = tf.random.normal((6, 10))
playlist = [3]


def next_logits(history):
    context = tf.reduce_mean(tf.gather(embedding, history), axis=0, keepdims=True)
    logits = tf.tanh(context) @ projection
    if len(history) > 2:
        seen = tf.reduce_max(tf.one_hot(history, 10), axis=0)
        logits += seen * float("-inf")
    return logits


for _ in range(3):
    logits = next_logits(playlist)
    playlist.append(int(tf.random.categorical(logits, 1)[0, 0]))
print("playlist", playlist)
