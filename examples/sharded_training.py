"""Trains a small model with data parallelism: each device holds a part of the batch.

The mesh has an Auto axis. docs/sharding.md says which back end runs under it.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_layernorm as ln

jax.config.update("jax_num_cpu_devices", 4)  # JAX uses these if there is no accelerator.

model = nn.Sequential([nn.Dense(128), ln.LayerNorm(), nn.gelu, nn.Dense(1)])
optimizer = optax.adam(3e-3)


def compute_loss(params, x, y):
    return jnp.mean((model.apply(params, x) - y) ** 2)


@jax.jit
def train_step(params, state, x, y):
    loss, gradients = jax.value_and_grad(compute_loss)(params, x, y)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    x = np.random.default_rng(0).standard_normal((128 * jax.device_count(), 8), np.float32)
    y = np.sin(x[:, :1]) * x[:, 1:2]
    with jax.set_mesh(Mesh(jax.devices(), "data")):
        x, y = jax.device_put((x, y), P("data"))
        params = model.init(jax.random.key(0), x)
        state = optimizer.init(params)
        print(f"x has shape {x.shape}, and each device holds {x.sharding.shard_shape(x.shape)}")
        for step in range(201):
            params, state, loss = jax.block_until_ready(train_step(params, state, x, y))
            if step % 50 == 0:
                print(f"step {step:3d}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
