import jax
import jax.numpy as jnp

log_bigram = jax.nn.log_softmax(jax.random.normal(jax.random.key(28), (9, 9)))


@jax.jit
def search(first):
    def extend(state):
        length, tokens, scores = state
        candidates = (scores[:, None] + log_bigram[tokens]).at[:, 0].set(-jnp.inf)
        scores, flat = jax.lax.top_k(candidates.ravel(), 3)
        return length + 1, flat % 9, scores

    start = (0, jnp.full(3, first), jnp.array([0.0, -jnp.inf, -jnp.inf]))
    _, tokens, scores = jax.lax.while_loop(lambda state: state[0] < 5, extend, start)
    return tokens[0], scores[0]


for first in [1, 4, 7]:
    last, score = search(jnp.int32(first))
    print(f"from {first} to {int(last)} score {float(score):.4f}")
