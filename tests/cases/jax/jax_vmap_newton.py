import jax
import jax.numpy as jnp
import numpy as np


def solve(target, guess):
    def unfinished(state):
        i, _, error = state
        return (i < 30) & (error > 1e-4)

    def refine(state):
        i, x, _ = state
        residual = x**3 - 3 * x - target
        slope = 3 * x**2 - 3
        move = residual / slope
        return i + 1, x - move, jnp.abs(move)

    return jax.lax.while_loop(unfinished, refine, (0, guess, jnp.inf))[1]


solve_all = jax.jit(jax.vmap(solve))
targets = jnp.array([3.0, 5.0, 8.0, 12.0])
for run, lowest in enumerate([2.0, 1.5, 1.0]):
    roots = solve_all(targets, lowest + 0.5 * jnp.arange(4))
    print(f"run {run} roots {np.round(roots, 3)}")
