import io

import keras
import numpy as np

keras.utils.set_random_seed(31)
rng = np.random.default_rng(31)
rows = [[f"{value:.3f}" for value in row] for row in rng.normal(size=(32, 4))]
rows[19][1] = ""
export = io.StringIO("\n".join(",".join(row) for row in rows))

table = np.genfromtxt(export, dtype="float32", delimiter=",")
model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
model.compile(optimizer="sgd", loss="mae")
for step, batch in enumerate(np.split(table, 4)):
    loss = model.train_on_batch(batch[:, :3], batch[:, 3:])
    print(f"step {step} loss {float(loss):.4f}")
