"""Exits while XLA's threads are still running the CPU kernel."""

import jax.numpy as jnp
from reference import run_vjp

x = jnp.ones((4096, 1024))
scale = jnp.ones(1024)
pending_results = [run_vjp(x, scale, scale, x, implementation="llvm") for _ in range(20)]
print("exiting")
