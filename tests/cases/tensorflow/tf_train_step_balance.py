import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(25)
rng = np.random.default_rng(25)
x = rng.normal(size=(64, 5)).astype("float32")
y = (np.arange(64) % 4 == 0).astype("float32")[:, None]
y[40:48] = 0


class Balanced(keras.Model):
    def train_step(self, data):
        features, labels = data
        share = tf.reduce_mean(labels)
        weight = (1.0 - share) / share
        with tf.GradientTape() as tape:
            logits = self(features, training=True)
            loss = tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(labels, logits, weight))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"objective": loss}


inputs = keras.Input((5,))
hidden = keras.layers.Dropout(0.1)(keras.layers.Dense(8, activation="tanh")(inputs))
model = Balanced(inputs, keras.layers.Dense(1)(hidden))
model.compile(optimizer="adam", steps_per_execution=4, jit_compile=False)
history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
print("objective", history.history["objective"])
