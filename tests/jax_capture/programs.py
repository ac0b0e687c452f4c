"""JAX programs, each recorded into a folder of its name. Run as `programs.py GROUP`; what they return is in notes.json.

A comment at the end of a line is a marker that the tests look for.
"""

import contextlib
import gc
import io
import json
import os
import sys
import threading
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental import checkify, io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import opscope
from opscope.capture.jax.sums import sum_of, sums_of
from opscope.capture.session import Session
from opscope.capture.stop import Stop

# Compiling is most of the time here. One group is about what the compiler does, so it has the settings that users have.
QUICK_COMPILING = "--xla_backend_optimization_level=0"
os.environ["XLA_FLAGS"] = "" if sys.argv[1] == "optimised" else QUICK_COMPILING
jax.config.update("jax_num_cpu_devices", 1 if sys.argv[1] == "optimised" else 4)
GROUPS = {}
ROWS = np.arange(1, 13, dtype="float32").reshape(4, 3)
ONES = np.ones(3, "float32")


def program(group, *, compared=False, **options):
    """One that is `compared` then also runs unrecorded."""
    return lambda function: GROUPS.setdefault(group, []).append((function, compared, options)) or function


def with_zero(rows, at):
    rows = rows.copy()
    rows[at] = 0
    return rows


def log_loss(w, x):
    return jnp.mean(jnp.log(x * w) ** 2)  # log loss


def sgd_step(w, x):
    loss, gradient = jax.value_and_grad(log_loss)(w, x)
    return w - 0.01 * gradient, loss


def train(step, rows=ROWS, w=ONES):
    for x in rows:
        w, loss = step(w, x)
    return np.asarray(w).tolist(), float(loss)


@program("control")
def scan_gradient():
    def cell(h, x):
        return jnp.sqrt(h * x), None  # root in scan

    def loss(w):
        return lax.scan(cell, w, with_zero(ROWS, (3, 1)))[0].sum()

    jax.jit(lambda w: w - jax.grad(loss)(w))(ONES)


@program("control")
def second_loop():
    step, w = jax.jit(sgd_step), ONES
    for x in ROWS[:2]:
        w, _ = step(w, x)
    for x in with_zero(ROWS, 1):
        w, _ = step(w, x)


@program("control")
def long_loop():
    def count_down(i, total):
        return total + 1 / (7000.0 - i)  # late division

    print(jax.jit(lambda: lax.fori_loop(0, 9000, count_down, 0.0))())


@program("control")
def nested_loops():
    def inner(state):
        i, x, row = state
        return i + 1, x + jnp.log(row + 2 - i), row  # inner log

    def outer(total, row):
        return total + lax.while_loop(lambda state: state[0] < 3, inner, (0, 0.0, row))[1], None

    print(jax.jit(lambda rows: lax.scan(outer, 0.0, rows)[0])(np.float32([3, 2, 0, 1])))


@program("control")
def finished_lanes():
    def halve(state):
        x, n = state
        return jnp.sqrt(x - 1), n + 1

    solve = jax.jit(jax.vmap(lambda x: lax.while_loop(lambda state: state[0] > 1.5, halve, (x, 0))))
    return [part.tolist() for part in solve(np.float32([0.5, 2, 26]))]


@program("control")
def branches():
    @jax.jit
    def pick(x):
        def positive(x):
            return jnp.log(x)  # untaken log

        return lax.cond(x > 0, positive, lambda x: 1 / (x + 2), x)  # taken division

    for x in (-1.0, -2.0):
        print(pick(x))


@program("control")
def custom_rules():
    @jax.custom_jvp
    def soft(x):
        return jnp.tanh(x)

    @jax.custom_vjp
    def scaled(x):
        return 2 * x

    def backward(x, gradient):
        return (gradient / x,)  # own backward

    soft.defjvp(lambda x, t: (jnp.tanh(x[0]), t[0] / 2))
    scaled.defvjp(lambda x: (2 * x, x), backward)

    def loss(w):
        return lax.scan(jax.checkpoint(lambda h, x: (scaled(soft(h * x)), None)), w, with_zero(ROWS, 2))[0].sum()

    jax.jit(lambda w: w - jax.grad(loss)(w))(ONES)


@program("control")
def custom_derivative():
    @jax.custom_jvp
    def length(x):
        return jnp.abs(x)

    @length.defjvp
    def slope(primals, tangents):
        return jnp.abs(primals[0]), tangents[0] * (primals[0] / jnp.abs(primals[0]))  # own derivative

    jax.jit(lambda w: w - jax.grad(lambda w: length(w).sum())(w))(with_zero(ONES, 1))


@program("control")
def gradient_of_jit():
    @jax.jit
    def radius(w, x):
        return jnp.sqrt(jnp.sum((w * x) ** 2))  # radius

    w = jnp.ones(3)
    for x in with_zero(ROWS, 2):
        w = w - 0.1 * jax.grad(radius)(w, x)


@program("control")
def loop_of_steps():
    def epoch(w, rows):
        return lax.scan(sgd_step, w, rows)[0]

    run, w = jax.jit(epoch), ONES
    for rows in (ROWS, ROWS, with_zero(ROWS, 1)):
        w = run(w, rows)


@program("control")
def rejected_proposals():
    def propose(x, jump):
        density, _ = jax.value_and_grad(lambda x: jnp.log(x) - x)(x + jump)
        return jnp.where(density > -5, x + jump, x), None

    return float(jax.jit(lambda x: lax.scan(propose, x, np.float32([1, -9, 1]))[0])(1.0))


@program("control")
def rejected_trajectories():
    def log_density(x):
        return jnp.log(x) - x

    def move(x, push):
        there = x + push + 0.1 * jax.grad(log_density)(x + push)
        return jnp.where(log_density(there) > -5, there, x), None

    return float(jax.jit(lambda x: lax.scan(move, x, np.float32([1, -9, 1]))[0])(1.0))


@program("control")
def epochs_of_steps():
    def epoch(w, scale):
        rows = ROWS / scale  # before the first batch
        return lax.scan(lambda w, x: sgd_step(w, x), w, rows)[0], None

    jax.jit(lambda w: lax.scan(epoch, w, np.arange(60, -1, -1, dtype="float32"))[0])(ONES)


@program("control")
def inlined():
    def inner(x):
        return jnp.log(x)  # inlined log

    print(jax.jit(lambda x: jax.jit(inner, inline=True)(x).sum())(-ONES))


@program("control")
def undefined_by_jax():
    @jax.jit
    def surprise(x):
        return -jax.scipy.stats.expon.logpdf(x).sum()  # undefined density

    print(surprise(ROWS - 2))


@program("control")
def too_few_samples():
    spread = jax.jit(lambda x, ddof: jnp.var(x, ddof=ddof))  # no degree of freedom
    for ddof in (1, 4):
        print(spread(ROWS[0], ddof))


@program("control")
def median_of_nan():
    @jax.jit
    def middle(x):
        roots = jnp.sqrt(x - 2)  # before the median
        return jnp.median(roots)

    print(middle(ROWS[0]))


@program("control")
def allowed_inside():
    @jax.jit
    def precision(hits, tries):
        with opscope.allow():
            return hits / tries

    return str(float(precision(0.0, 0.0)))


@program("optimised")
def nan_lost_by_max():
    @jax.jit
    def pick(x):
        roots = jnp.sqrt(x)  # hidden from max
        return jnp.argmax(roots), jnp.max(roots)

    pick(np.arange(100003, dtype="float32") - 1)


def rounding_gap(x, square):
    return jnp.sqrt(x * x - square)  # fused root


# Op by op the difference is exactly 0. A fused multiply-add keeps the rounding error, of either sign.
SIDES = np.linspace(1.1, 1.9, 64, dtype="float32")


@program("optimised")
def fused():
    return str(float(jax.jit(lambda *given: rounding_gap(*given).sum())(SIDES, SIDES * SIDES))) == "nan"


@program("optimised")
def fused_in_a_loop():
    def total(*given):
        return lax.scan(lambda total, row: (total + rounding_gap(*row), None), 0.0, given)[0]

    return str(float(jax.jit(total)(SIDES, SIDES * SIDES))) == "nan"


@program("optimised")
def absorbed_overflow():
    @jax.jit
    def squash(x, w):
        hidden = x @ w + 1  # absorbed product
        return jnp.tanh(hidden)

    return squash(ROWS * 1e30, ROWS.T * 1e30).tolist()[0]


@program("optimised")
def lowest_numbers():
    @jax.jit
    def invert(x):
        tiny = x * 1e-20  # smallest product
        return 1e-10 / tiny  # flushed divisor

    return str(float(invert(np.float32(1e-20))))


@program("control")
def masks_each_step():
    @jax.jit
    def attend(x, is_open):
        scores = jnp.where(is_open, x, -jnp.inf)
        return jax.nn.softmax(scores), scores  # closed row

    for step in range(6):
        print(attend(ROWS, (ROWS % 3 > 0) & (step - 2 < ROWS)))


@program("calls")
def parked_in_state():
    optimizer = optax.MultiSteps(optax.sgd(0.1), 3)

    def loss(params, x):
        return jnp.sqrt(jnp.sum((params["dense"]["kernel"] * x) ** 2))  # parked root

    gradient_of, update = jax.jit(jax.grad(loss)), jax.jit(optimizer.update)
    params = {"dense": {"kernel": jnp.ones(3)}}
    state = optimizer.init(params)
    for x in with_zero(ROWS, 1):
        updates, state = update(gradient_of(params, x), state)
        params = optax.apply_updates(params, updates)


@program("calls")
def overflowing_moment():
    optimizer, w = optax.adam(0.1), jnp.ones(3)

    @jax.jit
    def step(w, state, x):
        updates, state = optimizer.update(jax.grad(lambda w: jnp.sum(w * x))(w), state)  # second moment
        return optax.apply_updates(w, updates), state

    state = optimizer.init(w)
    for scale in (1, 1e25, 1):
        w, state = step(w, state, ONES * scale)


@program("calls")
def statistics_in_state():
    @jax.jit
    def step(w, mean, x):
        positive = x > 5
        batch_mean = jnp.sum(x * positive) / jnp.sum(positive)  # empty batch
        return sgd_step(w, x)[0], 0.9 * mean + 0.1 * batch_mean

    w, mean = ONES, jnp.zeros(())
    for x in ROWS[::-1]:
        w, mean = step(w, mean, x)


@program("calls")
def eager_optimizer():
    optimizer, w = optax.adam(0.1), jnp.ones(3)
    state = optimizer.init(w)
    for scale in (1, 1e25, 1):
        updates, state = optimizer.update(jax.grad(jnp.dot)(w, ONES * scale), state)  # eager moment
        w = optax.apply_updates(w, updates)


@program("calls")
def eager_missing_labels():
    def loss(w, labels):
        squares = (w - labels) ** 2  # masked too late
        return jnp.nanmean(squares)

    w = jnp.ones(3)
    w -= jax.grad(loss)(w, np.float32([1, np.nan, 2]))


@program("calls")
def discarded_update():
    optimizer = optax.apply_if_finite(optax.sgd(0.01), 5)

    @jax.jit
    def step(w, state, x):
        loss, gradient = jax.value_and_grad(log_loss)(w, x)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(w, updates), state, loss

    w = jnp.ones(3)
    state = optimizer.init(w)
    for x in with_zero(ROWS, 1):
        w, state, _ = step(w, state, x)
    return bool(jnp.isfinite(w).all())


@program("calls")
def counted_skips():
    @jax.jit
    def step(w, skips, x):
        gradient = jax.grad(lambda w: jnp.sqrt(w * x).sum())(w)  # counted root
        is_finite = jnp.isfinite(gradient).all()
        return jnp.where(is_finite, w - 0.01 * gradient, w), skips + ~is_finite

    w, skips = ONES, np.int32(0)
    for x in with_zero(ROWS, 0):
        w, skips = step(w, skips, x)
    return int(skips)


@program("calls")
def running_total():
    add, total = jax.jit(lambda total, x: total + jnp.sqrt(x)), np.float32(0)  # added root
    for x in np.float32([-1, 1, 4, 9]):
        total = add(total, x)
    print(total)


@program("calls")
def skipped_by_hand():
    w = jnp.ones(3)
    for x in with_zero(ROWS, 1):
        proposed = w - 0.1 * jax.grad(lambda w, x: jnp.linalg.norm(w * x))(w, x)
        if jnp.isfinite(proposed).all():
            w = proposed
    return w.tolist()


@program("calls", compared=True)
def donation():
    step, first = jax.jit(sgd_step, donate_argnums=0), jnp.ones(3)
    return train(step, w=first), first.is_deleted()


@program("calls")
def donated_fault():
    train(jax.jit(lambda w, x: sgd_step(w, x), donate_argnums=0), with_zero(ROWS, 2), jnp.ones(3))


@program("calls")
def ahead_of_time():
    step = jax.jit(lambda w, x: sgd_step(w, x)).lower(ONES, ONES).compile()
    with contextlib.suppress(TypeError):
        step(ONES, np.ones(4, "float32"))
        return "it took the wrong shape"
    train(step, with_zero(ROWS, 2))


@program("calls")
def compiled_earlier():
    print(EARLIER(np.float32(-1)))


def sharded_rows(kind, rows):
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(kind,))
    return mesh, [jax.device_put(x, NamedSharding(mesh, P("batch"))) for x in rows]


def sharded_step(w, x):
    w, loss = lax.cond(x.sum() > 0, sgd_step, lambda w, x: (w, w.sum()), w, x)
    return w, loss, lax.scan(lambda x, _: (x / 2, None), x, length=2)[0]


@program("devices", compared=True)
def sharded():
    outcomes = []
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh, (x,) = sharded_rows(kind, [ROWS])
        with jax.set_mesh(mesh):
            results = jax.jit(sharded_step)(jnp.ones(3), x)
        outcomes += [[np.round(result, 4).tolist(), str(result.sharding)] for result in results]
    return outcomes


def sharded_fault(kind):
    mesh, rows = sharded_rows(kind, [ROWS, with_zero(ROWS, (3, 1))])
    with jax.set_mesh(mesh):
        w, step = jnp.ones(3), jax.jit(sharded_step)
        for x in rows:
            w, _, _ = step(w, x)


@program("devices")
def automatic_fault():
    sharded_fault(AxisType.Auto)


@program("devices")
def explicit_fault():
    sharded_fault(AxisType.Explicit)


def replica_step(w, x):
    loss, gradient = jax.value_and_grad(log_loss)(w, x)
    return w - 0.01 * lax.pmean(gradient, "batch"), lax.pmean(loss, "batch")


@program("devices", compared=True)
def replicas():
    step, w = jax.pmap(replica_step, "batch"), np.ones((4, 3), "float32")
    for x in (ROWS, ROWS + 1):
        w, loss = step(w, x)
    return np.round(w, 5).tolist(), np.round(loss, 5).tolist()


@program("devices")
def replica_fault():
    step, w = jax.pmap(replica_step, "batch"), np.ones((4, 3), "float32")
    for x in (ROWS, with_zero(ROWS, (2, 1))):
        w, loss = step(w, x)
        print(loss)


def manual_sum(rows):
    def on_device(rows, key):
        noise = jax.random.uniform(jax.random.fold_in(key, lax.axis_index("batch")))
        _, logs = lax.scan(lambda _, x: (None, jnp.log(x * noise)), None, rows[0])  # log on a device
        return lax.psum(logs, "batch")

    mesh, (x,) = sharded_rows(AxisType.Explicit, [rows])
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(on_device, in_specs=(P("batch"), P()), out_specs=P())
        return jax.jit(lambda x: mapped(x, jax.random.key(0)) + 1)(x)


@program("devices", compared=True, watch=opscope.Watch(op="log"))
def manual():
    return np.round(manual_sum(ROWS), 4).tolist()


@program("devices")
def manual_fault():
    print(manual_sum(with_zero(ROWS, (2, 1))))


@program("devices")
def partly_manual():
    mesh = jax.make_mesh((2, 2), ("batch", "model"), axis_types=(AxisType.Auto,) * 2)
    specs = {"in_specs": P("batch"), "out_specs": P("batch")}
    mapped = jax.shard_map(lambda x: jnp.log(x), mesh=mesh, axis_names={"batch"}, **specs)
    print(jax.jit(mapped)(with_zero(ROWS, 1)))


@program("calls")
def mutable_array():
    total = jax.new_ref(jnp.zeros(3))

    @jax.jit
    def add(x):
        total[...] += x

    add(ONES)
    add(ONES)
    return total[...].tolist()


@program("calls")
def read_from_mutable_array():
    cell = jax.new_ref(jnp.zeros(3))
    cell[0] = jnp.log(-1.0)
    print(cell[...])


@program("effects", keep_going=True)
def callbacks():
    heard = []

    def draw(x):
        heard.append("io")
        return np.float32(len(heard) > 2) * jnp.cos(x * 0)

    def look_up(x):
        heard.append("pure")
        return x

    @jax.jit
    def noisy(rows):
        def body(total, x):
            jax.debug.print("row {}", x, ordered=True)
            value = jax.pure_callback(look_up, x, io_callback(draw, x, x, ordered=True))
            return total + jnp.log(value), None  # after callbacks

        return lax.scan(body, 0.0, rows)[0]

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result = str(float(noisy(ONES)))
        jax.effects_barrier()
    return sorted(heard), printed.getvalue(), result


@program("effects")
def printed_inside():
    @jax.jit
    def report(x):
        jax.debug.print("{}", jnp.sqrt(x))  # printed root

    report(-1.0)


@program("effects", compared=True)
def random_numbers():
    @jax.jit
    def draw(key):
        def body(key, _):
            key, own = jax.random.split(key)
            return key, jax.random.uniform(own, (2,))

        key, rows = lax.scan(body, key, length=3)
        return key, rows, jax.random.bernoulli(key, 0.5, (4,)), 2.0 * lax.fori_loop(0, 2, lambda i, x: x + 1, 0.0)

    key, rows, bits, weak = draw(jax.random.key(7))
    return rows.tolist(), bits.tolist(), jax.random.normal(key, (3,)).tolist(), weak.weak_type


def unused_and_looped(rows):
    jnp.exp(rows[0])  # unused

    def body(total, x):
        return total + jnp.sin(x), None  # looped

    total = lax.scan(body, jnp.zeros(3), rows)[0]
    return lax.while_loop(lambda x: x[0] < 8, lambda x: jnp.square(x), total + 1)  # squared


@program("effects", watch=opscope.Watch(op="exp|sin|square"))
def watched():
    jax.jit(unused_and_looped)(ROWS)


@program("effects", detail="stats")
def detailed():
    jax.jit(lambda: lax.while_loop(lambda done: ~done, lambda _: True, False))()
    jax.jit(unused_and_looped)(ROWS)


@program("effects", watch=r"apply/params\['enc'\]")
def named():
    @jax.jit
    def apply(params, x):
        with jax.named_scope("encoder"), jax.named_scope("attention"):
            return jax.nn.softmax(x * params["enc"]["w"]).mean()

    apply({"enc": {"w": 2 * jnp.ones(3)}}, ROWS[0])


@program("effects")
def read_by_numpy():
    values = jnp.log(jnp.asarray(ONES) - 2)  # read in place
    np.concatenate([values, values])


@program("effects")
def refused_by_jax():
    with jax.debug_nans(True):
        jax.jit(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))(-ONES)
        jax.jit(lambda x: jnp.arccos(x) + 1)(ONES * 2)  # refused


@program("effects")
def refused_by_checkify():
    def checked(x):
        roots = jnp.sqrt(x)  # checked root
        checkify.check(jnp.isfinite(roots).all(), "not finite")

    jax.jit(checkify.checkify(checked))(-ONES)[0].throw()


@program("effects")
def noted_error():
    error = ValueError("the reason")
    error.add_note("as JAX adds to every error")
    raise error


@program("effects")
def forgotten_function():
    table = jnp.ones(5)
    alive = weakref.ref(table)
    jax.jit(lambda x, table=table: x + table)(1.0)
    del table
    for _ in range(2):  # the first pass frees the function, and the second what was kept for it
        gc.collect()
    return alive() is None


@program("effects")
def in_a_thread():
    def work():
        with contextlib.suppress(SystemExit):
            train(jax.jit(sgd_step), with_zero(ROWS, 1))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@program("effects")
def cached_before():
    print(CACHED(np.float32(-1)))


@program("effects", compared=True)
def own_errors():
    messages = []
    for call in (lambda: jnp.ones(3) + jnp.ones(4), lambda: jax.jit(lambda x: x)(DELETED)):
        try:
            call()
        except (TypeError, RuntimeError) as error:
            messages.append(str(error))
    return messages


@program("guard", mode="guard")
def printed_once():
    @jax.jit
    def noisy_step(w, x):
        jax.debug.print("step", ordered=True)
        return sgd_step(w, x)

    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(Stop):
        train(noisy_step, with_zero(ROWS, 2))
    return printed.getvalue()


def searching_step(w, x):
    """In newer releases `searchsorted` is a compound op, which JAX expands before it compiles."""
    return sgd_step(w, x[jnp.searchsorted(jnp.arange(3.0), jnp.arange(3.0))])[0], 0.0


@program("calls")
def compound_op():
    return train(jax.jit(searching_step), with_zero(ROWS, 2))


@program("calls")
def compound_op_ahead_of_time():
    return train(jax.jit(searching_step).lower(ONES, ONES).compile(), with_zero(ROWS, 2))


@program("control")
def library_primitive():
    """One that can only be compiled."""
    double = Primitive("double")
    double.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    return float(jax.jit(lambda x: jnp.sqrt(double.bind(x - 2)).sum())(ONES))  # after a library's primitive


@program("optimised", mode="guard")
def overflow_in_each_shape():
    """XLA can fold a probe's scale into a factor, and so hide an overflow. Whether it does depends on the shape."""
    grow = jax.jit(lambda x: sum_of(x * 1e20))
    alone = [grow(jnp.full(shape, 1e20)) for shape in [(9,), (9000,), (9000, 1), (1, 9000), (90, 100)]]
    return [str(total) for total in (*alone, *jax.jit(lambda x: sums_of([x * 1e20, x * 1e21]))(jnp.full(9, 1e20)))]


def one_of_many_alike():
    def step(weights):
        gradients = jax.grad(lambda own: sum(jnp.sqrt(w).sum() for w in own))(weights)  # root of each
        return [w - jnp.ceil(gradient) for w, gradient in zip(weights, gradients, strict=True)]

    step, weights = jax.jit(step), [jnp.array([2.0 if at == 65 else 8.0, 9.0]) for at in range(67)]
    for _ in range(4):
        weights = step(weights)


program("optimised")(one_of_many_alike)


@program("optimised", mode="guard")
def guarded_one_of_many_alike():
    one_of_many_alike()


@program("calls", compared=True)
def arguments_of_every_kind():
    """What is donated changes from call to call, and one argument is refused."""

    def step(first, second, key, batch, rate):
        return first + second * rate * jax.random.uniform(key), second + batch

    step, key, seen = jax.jit(step, donate_argnums=(0, 1)), jax.random.key(0), []
    for first in (jnp.ones(3), jnp.ones(3), ONES, jnp.ones(3)):
        results = step(first, second := jnp.ones(3), key, ONES, 0.5)
        seen.append([first is not ONES and first.is_deleted(), second.is_deleted(), np.array(results).tolist()])
    try:
        step(jnp.ones(3), jnp.ones(3), key, np.array(["text"]), 0.5)
    except TypeError as error:
        seen.append(str(error).partition("The problematic")[2])
    return seen


for guarded in (masks_each_step, loop_of_steps, donated_fault, refused_by_checkify, callbacks):
    program("guard", mode="guard")(guarded)


@program("optimised", mode="guard")
def guarded_fused_in_a_loop():
    return fused_in_a_loop()


def main(group):
    notes = {}
    for function, is_compared, options in GROUPS[group]:
        name, failure = function.__name__, None
        with opscope.record(name, **options):
            try:
                notes[name] = function()
            except (Stop, FloatingPointError, ValueError) as error:
                failure = error
            Session.active.close(failure)  # or leaving the block would start a process to print the answer
        if is_compared:
            notes[f"{name} plain"] = function()
    Path("notes.json").write_text(json.dumps(notes))


EARLIER = jax.jit(lax.sqrt).lower(np.float32(1)).compile()
CACHED = jax.jit(lambda x: jnp.log(x) + 1)  # cached log
DELETED = CACHED(np.float32(1)) + CACHED(np.float32(1))
DELETED.delete()
main(sys.argv[1])
