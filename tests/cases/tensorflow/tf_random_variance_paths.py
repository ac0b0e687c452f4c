import tensorflow as tf

tf.random.set_seed(6)
dt = 0.05


@tf.function
def call_price(vol_of_vol):
    def advance(i, log_price, variance):
        shocks = tf.random.normal((2, 64))
        scale = tf.sqrt(variance * dt)
        log_price += scale * shocks[0] - 0.5 * variance * dt
        variance += 2.0 * (0.04 - variance) * dt + vol_of_vol * scale * shocks[1]
        return i + 1, log_price, variance

    start = (0, tf.zeros(64), tf.fill([64], 0.04))
    _, log_price, _ = tf.while_loop(lambda i, *_: i < 10, advance, start)
    return tf.reduce_mean(tf.exp(log_price)) - 0.9


for vol_of_vol in [0.02, 0.05, 0.6]:
    print(f"vol of vol {vol_of_vol} price {float(call_price(tf.constant(vol_of_vol))):.4f}")
