import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

real = (rng.normal(size=(512, 3)) * 0.5 + [1, -1, 0]).astype("float32")
gen = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, activation="relu"), keras.layers.Dense(3)])
critic = keras.Sequential([keras.Input((3,)), keras.layers.Dense(16, activation="tanh"),
                           keras.layers.Dense(1, use_bias=False)])
gen_opt, critic_opt = keras.optimizers.Adam(2e-3, 0.5), keras.optimizers.Adam(5e-3, 0.5)


@tf.function
def train_step(batch):
    with tf.GradientTape(persistent=True) as tape:
        fake = gen(tf.random.normal((32, 4)), training=True)
        between = batch + tf.random.uniform((32, 1)) * (fake - batch)
        with tf.GradientTape() as inner:
            inner.watch(between)
            score = critic(between, training=True)
        penalty = tf.reduce_mean((tf.norm(inner.gradient(score, between), axis=1) - 1) ** 2)
        gen_loss = -tf.reduce_mean(critic(fake, training=True))
        critic_loss = -gen_loss - tf.reduce_mean(critic(batch, training=True)) + 5 * penalty
    critic_grads = tape.gradient(critic_loss, critic.trainable_variables)
    gen_grads = tape.gradient(gen_loss, gen.trainable_variables)
    critic_opt.apply_gradients(zip(critic_grads, critic.trainable_variables))
    gen_opt.apply_gradients(zip(gen_grads, gen.trainable_variables))
    return critic_loss


for step in range(60):
    loss = train_step(real[rng.integers(512, size=32)])
print("loss", float(loss))
