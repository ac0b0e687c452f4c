import keras
import numpy as np
import pandas as pd
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
COLUMNS = ["seats", "spend", "logins"]
accounts = pd.DataFrame(rng.normal(size=(256, 3)), columns=COLUMNS)
lifetime = rng.exponential(24 * np.exp(0.4 * accounts["logins"]))
accounts["months"] = np.minimum(lifetime, 36)
accounts["left"] = (lifetime < 36) * 1.0
accounts = accounts.sort_values("months")
columns = tuple(accounts[c].to_numpy("float32") for c in (COLUMNS, "months", "left"))
batches = tf.data.Dataset.from_tensor_slices(columns).batch(32)

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, activation="tanh"), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(1e-2)

def partial_likelihood(risk, months, left):
    at_risk = tf.cast(months[None, :] >= months[:, None], tf.float32)
    terms = risk - tf.math.log(tf.linalg.matvec(at_risk, tf.exp(risk)))
    return -tf.reduce_sum(terms * left) / tf.reduce_sum(left)

@tf.function
def train_step(x, months, left):
    with tf.GradientTape() as tape:
        loss = partial_likelihood(model(x)[:, 0], months, left)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss

for epoch in range(2):
    print(epoch, [round(float(train_step(*batch)), 3) for batch in batches])
