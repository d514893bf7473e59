"""Checks gradients inside a shard_map that leaves two axes Auto, and prints where the kernel ran.

It needs 12 CPU devices.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jax_layernorm as ln


def compute_loss(scale, x):
    return jnp.sin(ln.layer_norm(x, scale, implementation="xla")).sum()


def compute_shard_loss(spec, scale, x):
    y = ln.layer_norm(jax.lax.with_sharding_constraint(x, spec), scale)
    return jax.lax.psum(jnp.sin(y).sum(), "a")


generator = np.random.default_rng(0)
mesh = jax.make_mesh((3, 2, 2), ("b", "a", "c"), (jax.sharding.AxisType.Auto,) * 3)
for shape, spec, scale_shape in [
    ((12, 6, 32), P(None, "c"), (32,)),  # Each partial sum has three replicas.
    ((12, 6, 32), P("c", "b"), (32,)),
    ((12, 6, 32), P(None, "b"), (6, 32)),  # The gradient is summed over no Auto axis.
    ((12, 6, 32), P("c", "b"), (6, 32)),  # The gradient is summed over only one of them.
    ((12, 5, 32), P(None, "b"), (32,)),  # XLA pads the batch.
]:
    x = generator.standard_normal(shape, np.float32)
    scale = generator.standard_normal(scale_shape, np.float32)
    expected = jax.jit(jax.grad(compute_loss))(scale, x)
    loss = jax.shard_map(
        partial(compute_shard_loss, spec), in_specs=(P(), P("a")), out_specs=P(), axis_names={"a"}
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(loss)).lower(scale, x).compile()
        np.testing.assert_allclose(compiled(scale, x), expected, atol=1e-4)
    print('target="jax_layernorm_backward' in compiled.as_text())
