"""Prints, for each of six random Auto meshes, whether the kernel ran on shards of the right shape.

It needs 12 CPU devices.
"""

import re

import jax
import numpy as np

import jax_layernorm as ln

generator = np.random.default_rng(0)
x = generator.standard_normal((24, 36, 16), np.float32)
for shape in [(2, 3, 2), (3, 4, 1), (4, 1, 3), (1, 3, 2), (5, 1, 1), (2, 2, 3)]:
    devices = generator.permutation(jax.devices())[: np.prod(shape)].reshape(shape)
    names = generator.permutation(["a", "b", "c"]).tolist()
    spec = jax.P() if 5 in shape else jax.P(names[0], tuple(names[1:]))
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("a", "b", "c")), spec)
    sharded = jax.device_put(x, sharding)
    compiled = jax.jit(ln.layer_norm).lower(sharded).compile()
    np.testing.assert_array_equal(compiled(sharded), ln.layer_norm(x))
    sizes = ",".join(map(str, sharding.shard_shape(x.shape)))
    print(bool(re.search(sizes + r".* custom-call", compiled.as_text())))
