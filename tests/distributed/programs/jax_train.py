"""One process of a JAX job whose batches are sharded across two. Run as `jax_train.py STYLE TROUBLE`.

The trouble is in the rows of process 1, at step 2. A comment at the end of a line is a marker for the tests.
"""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

STYLE, TROUBLE = sys.argv[1:]
RANK, ADDRESS = int(os.environ["RANK"]), os.environ["COORDINATOR"]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(ADDRESS, 2, RANK, cluster_detection_method="deactivate", coordinator_bind_address=ADDRESS)
mesh = jax.make_mesh((4, 1), ("data", "model"), (AxisType.Explicit if STYLE == "explicit" else AxisType.Auto,) * 2)
by_rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())


def batch(number):
    rows = np.random.default_rng([RANK, number]).uniform(1, 2, (4, 4)).astype("float32")
    if (RANK, number) == (1, 2) and TROUBLE != "none":
        rows[3, 1] = {"data": np.nan, "missing": np.nan, "prepared": -1}.get(TROUBLE, 0)
    if TROUBLE == "prepared":
        rows = jnp.sqrt(rows)  # prepared
    return rows.reshape(2, 2, 4) if STYLE == "pmap" else jax.make_array_from_process_local_data(by_rows, rows)


def loss_of(w, x):
    if TROUBLE == "missing":
        x = jnp.where(jnp.isnan(x), 1, x)
    shares = jax.nn.softmax(jnp.where(np.arange(4) < 3, x * w, -jnp.inf))
    if STYLE == "opaque":  # a `shard_map` over some axes only is one op, which no process can run alone
        x = jax.shard_map(jnp.abs, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})(x)
    logs = jnp.log(x * w)  # log
    return jnp.mean(shares * logs**2)


def train(w, x):
    loss, gradient = jax.value_and_grad(loss_of)(w, x)
    if STYLE in ("manual", "pmap"):
        loss, gradient = jax.lax.pmean((loss, gradient), "data")
    if TROUBLE == "skipped":
        return jnp.where(jnp.isfinite(gradient).all(), w - 0.1 * gradient, w)
    return w - 0.1 * gradient


if STYLE == "manual":
    step = jax.jit(jax.shard_map(train, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False))
elif STYLE == "pmap":
    step = jax.pmap(train, "data")
else:
    step = train if STYLE == "eager" else jax.jit(train)
if STYLE == "explicit":
    jax.set_mesh(mesh)
w = jax.make_array_from_callback((4,), by_rows if STYLE == "split" else everywhere, np.ones(4, "float32").__getitem__)
w = np.ones((2, 4), "float32") if STYLE == "pmap" else w
try:
    for number in range(4):
        w = step(w, batch(number))  # step
        if RANK == 0 and STYLE != "explicit":  # work that the other process does not join
            jax.jit(jnp.sum)(np.ones(number + 1))
finally:
    print(json.dumps({"steps": number, "w": np.asarray(w.addressable_data(0)).tolist()}))
