"""Compares first and second derivatives with JAX's own, under `jax_custom_vjp3`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_layernorm as ln

X = np.random.default_rng(0).standard_normal((3, 8), np.float32)


@partial(jax.jit, static_argnums=0)
def differentiate(layer):
    compute_gradients = jax.grad(lambda x, scale: jnp.sin(layer(x, scale)).sum(), (0, 1))

    def compute_penalty(x):
        return (compute_gradients(x, x[0])[0] ** 2).sum()

    return (
        compute_gradients(X, X[0]),
        jax.vmap(compute_gradients)(X, X),
        jax.grad(compute_penalty)(X),
    )


def apply_ours(x, scale):
    return sum(ln.add_layer_norm(x, x, scale, implementation="xla"))


def apply_standardize(x, scale):
    return jax.nn.standardize(2 * x, epsilon=1e-8) * scale + 2 * x


assert jax.config.jax_custom_vjp3
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
jax.tree.map(assert_close, differentiate(apply_ours), differentiate(apply_standardize))
print("equal")
