"""The interpreter that stands in for a GPU must detect faults."""

import gpu_interpreter
import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu


def test_the_interpreter_fails_on_a_race(cpu):
    def both_blocks_write(x, y):
        y[...] = x[...]

    x = jnp.ones(128)
    kernel = plgpu.kernel(both_blocks_write, out_type=jax.typeof(x), grid=(2,), grid_names=("i",))
    run, _ = gpu_interpreter.compile_interpreted(kernel, x)
    with pytest.raises((AssertionError, RuntimeError), match="RACE DETECTED"):
        run(x)
