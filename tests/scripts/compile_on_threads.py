"""Compiles four kernels on eight threads at once.

Prints the set of results, which should be {1}, and whether any function missed the disk cache.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import jax
import jax.numpy as jnp

import jax_layernorm as ln
from jax_layernorm._src.llvm import compiler

THREAD_COUNT = 8
barrier = threading.Barrier(THREAD_COUNT)


def compile_and_run(index):
    x = jnp.array([1.0, 3.0] * (1 + index % 4))
    traced = jax.jit(lambda x: ln.layer_norm(x, implementation="llvm")).trace(x)
    barrier.wait()
    return round(traced.lower().compile()(x)[1].item())


compiler.compile_object = Mock(wraps=compiler.compile_object)
results = set(ThreadPoolExecutor(THREAD_COUNT).map(compile_and_run, range(THREAD_COUNT)))
print(results, compiler.compile_object.called)
