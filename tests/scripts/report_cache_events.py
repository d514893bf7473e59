"""Prints a gradient from the CPU kernel, and then the persistent cache's hits and misses."""

import jax
import numpy as np

import jax_layernorm as ln

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
step = jax.jit(jax.grad(lambda x: (ln.layer_norm(x, implementation="llvm") ** 3).sum()))
print(step(np.arange(9, dtype="float32") ** 2).tolist())
print(*(event.rsplit("/")[-1] for event in events if event.endswith(("hits", "misses"))))
