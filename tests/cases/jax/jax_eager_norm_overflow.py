import jax.numpy as jnp

x = jnp.full((4, 8), 100, jnp.float16)
gram = x @ x.T
print((x / jnp.sqrt(jnp.diag(gram))[:, None]).mean())
