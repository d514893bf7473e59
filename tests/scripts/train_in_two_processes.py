"""Runs one process's half of a data-parallel step. The arguments are an address and a rank."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_layernorm as ln


@partial(jax.jit, static_argnums=2)
def update_parameters(params, x, implementation):
    def compute_loss(params):
        return jnp.sin(ln.apply(params, x, implementation=implementation)).mean()

    return jax.tree.map(jnp.subtract, params, jax.grad(compute_loss)(params))


address = sys.argv[1]
rank = int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
x = np.random.default_rng(0).standard_normal((8, 32), np.float32)
params = jax.device_get(ln.init(32))
expected = update_parameters(params, x, "xla")
for axis_type in (AxisType.Explicit, AxisType.Auto):
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("data",), (axis_type,))):
        sharding = jax.NamedSharding(mesh, P("data"))
        sharded = jax.make_array_from_process_local_data(sharding, np.split(x, 2)[rank])
        actual = update_parameters(params, sharded, "llvm")
    for name in params:
        assert np.abs(np.asarray(expected[name]) - params[name]).max() > 1e-3
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-6)
print("agreed on", jax.process_count())
