import keras
import numpy as np
import tensorflow as tf
from figures import FIRST_SCALE, STEPS, WEIGHTS, batch, rate, record_all


def scaler(learning_rate, **options):
    inner = keras.optimizers.SGD(learning_rate, **options)
    return keras.optimizers.LossScaleOptimizer(inner, initial_scale=FIRST_SCALE)


def schedule():
    return keras.optimizers.schedules.ExponentialDecay(rate(0), 1, 0.5)


def by_hand(compile_step, **options):
    weights, optimizer = keras.Variable(WEIGHTS), scaler(schedule(), **options)

    @compile_step
    def train(x):
        with tf.GradientTape() as tape:
            scaled = optimizer.scale_loss(loss := tf.reduce_mean(tf.square(x @ weights)))
        optimizer.apply(tape.gradient(scaled, [weights]), [weights])
        return loss

    optimizer.build([weights])
    for step in range(STEPS):
        train(tf.constant(batch(step)))
    return weights.numpy()


def eager():
    return by_hand(lambda train: train)


def xla():
    """Guard mode has the norm here only because the optimizer takes it."""
    return by_hand(tf.function(jit_compile=True), global_clipnorm=1e9)


def fit():
    """Its rate is a variable, which a callback sets."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([WEIGHTS])
    model.compile(optimizer := scaler(1.0), "mse", jit_compile=False)
    setter = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: optimizer.learning_rate.assign(rate(int(optimizer.iterations)))
    )
    x = np.concatenate([batch(step) for step in range(STEPS)])
    model.fit(x, np.zeros((len(x), 1)), batch_size=2, shuffle=False, verbose=0, callbacks=[setter])
    return model.get_weights()[0]


record_all(eager, xla, fit)
