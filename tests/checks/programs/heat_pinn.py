"""Recover a conductivity from u'' = -sin(x) / k and a few measurements."""
import keras
import tensorflow as tf

keras.utils.set_random_seed(50)
net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(16, activation="tanh"), keras.layers.Dense(1)])
log_k = tf.Variable(0.3)
optimizer = keras.optimizers.Adam(2e-2)

collocation = tf.Variable(tf.random.uniform((48, 1), -2.0, 2.0))
x_obs = tf.linspace([-2.0], [2.0], 10)
u_obs = tf.sin(x_obs) / 2.0


@tf.function
def train_step():
    with tf.GradientTape() as tape:
        with tf.GradientTape() as second:
            with tf.GradientTape() as first:
                u = net(collocation)
            u_x = first.gradient(u, collocation)
        u_xx = second.gradient(u_x, collocation)
        residual = tf.exp(log_k) * u_xx + tf.sin(collocation)
        loss = tf.reduce_mean(residual ** 2) + tf.reduce_mean((net(x_obs) - u_obs) ** 2)
    net_grads, k_grad = tape.gradient(loss, [net.trainable_variables, log_k])
    optimizer.apply_gradients(zip(net_grads, net.trainable_variables))
    log_k.assign_sub(0.1 * k_grad)
    return loss


for i in range(60):
    loss = train_step()
    if i % 15 == 0:
        print(f"{i}: loss {float(loss):.4f} k {float(tf.exp(log_k)):.3f}")
