import pandas as pd
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
sales = pd.DataFrame({"store": rng.integers(0, 5, 96), "units": rng.gamma(3, 4, 96), "price": rng.random(96)})
sales.loc[57, "store"] = 9
per_store = sales.groupby("store")["units"]
sales["units_z"] = (sales["units"] - per_store.transform("mean")) / per_store.transform("std")
sales["discounted"] = (sales["price"] < 0.3).astype(float)
x = sales[["price", "units_z", "discounted"]].to_numpy("float32")
y = rng.random(96).astype("f4")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, y, batch_size=16, epochs=1, validation_split=0.1, verbose=0)
