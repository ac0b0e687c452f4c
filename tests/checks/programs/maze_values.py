import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)


def network():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(24, activation="relu"), keras.layers.Dense(3)])


online, target = network(), network()
opt = keras.optimizers.Adam(5e-3)


@tf.function
def learn(s, a, r, s2):
    best = tf.argmax(online(s2), axis=1)
    goal = r + 0.9 * tf.gather(target(s2), best, batch_dims=1)
    with tf.GradientTape() as tape:
        q = tf.reduce_sum(online(s, training=True) * tf.one_hot(a, 3), axis=1)
        loss = tf.reduce_mean(tf.square(goal - q))
    opt.apply_gradients(zip(tape.gradient(loss, online.trainable_variables), online.trainable_variables))
    return loss


for step in range(70):
    if step % 10 == 0:
        target.set_weights(online.get_weights())
    s = rng.normal(size=(32, 4)).astype("float32")
    a = rng.integers(3, size=32)
    loss = learn(s, a, s[np.arange(32), a], np.roll(s, 1, axis=1) * 0.8)
print("loss", float(loss))
