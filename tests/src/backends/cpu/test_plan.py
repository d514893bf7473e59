"""Every way of dividing and storing a call gives the same bits, on seeded random shapes."""

import math
import os
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, draw_normal, mlpack
from traced import call_traced

import jax_layernorm as ln
from jax_layernorm._src.backends.cpu import kernel, plan
from jax_layernorm._src.backends.cpu.blocks import TABLE_SIZE, Block, Layout
from jax_layernorm._src.backends.cpu.forward import Options, Parameters
from jax_layernorm._src.core.operands import Inputs, Outputs

pytestmark = pytest.mark.usefixtures("cpu")

# With these, a small input takes the routes of a large one.
EAGER_THRESHOLDS = {
    "MIN_SPECIALIZED_SIZE": 0,
    "_MIN_PARALLEL_BYTES": 0,
    "_MIN_TASK_BYTES": 1,
    "_MIN_PREFETCH_BYTES": 0,
    "_MIN_HUGE_PAGE_BYTES": 0,
    "_LAST_LEVEL_CACHE_BYTES": 0,
}


def draw_case(seed):
    rng = np.random.default_rng(seed)

    def draw_size(maximum):
        size = round(math.exp(rng.uniform(0, math.log(maximum))))
        return -(-size // 32) * 32 if rng.random() < 0.3 else size  # often whole cache lines

    feature_count = 2 + draw_size(20_000) if seed % 4 else draw_size(20_000) + 32
    sample_count = 1 + draw_size(200_000 // feature_count)
    if seed % 3 == 0:
        shape = (2, feature_count, draw_size(sample_count) + 32 * (seed % 2))
    else:
        shape = (sample_count, feature_count)
    dtype = [np.float32, jnp.bfloat16][rng.integers(2)]
    return shape, dtype, bool(rng.integers(2))


def run_step(has_residual, x, scale, dy):
    def apply_layer(x, scale):
        options = {"axis": 1, "implementation": "llvm"}
        if has_residual:
            return ln.add_layer_norm(x, jnp.zeros_like(x), scale, **options)
        return (ln.layer_norm(x, scale, **options),)

    outputs, pullback = jax.vjp(apply_layer, x, scale)
    return *outputs, *pullback((dy, jnp.zeros_like(dy))[: len(outputs)])


@pytest.mark.parametrize("seed", range(16))
def test_the_routes_of_large_inputs_keep_the_bits(seed, monkeypatch):
    shape, dtype, has_residual = draw_case(seed)
    x = draw_normal(shape)
    x[-1] += 30  # the last block takes the slow path
    arguments = (x.astype(dtype), draw_normal(shape[1], seed=1), draw_normal(shape, dtype, seed=2))
    *expected, _ = jax.jit(partial(run_step, has_residual))(*arguments)
    for name, value in EAGER_THRESHOLDS.items():
        monkeypatch.setattr(plan, name, value)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    *actual, dscale = jax.jit(partial(run_step, has_residual))(*arguments)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)

    x, scale, dy = arguments
    expected_y, expected_dx, expected_dscale, _ = mlpack(x, scale, 0 * scale, dy, axis=1)
    assert_close(actual[0], expected_y)
    assert_close(actual[-1], expected_dx, 1e-4)
    assert_close(dscale, expected_dscale, 1e-4)


def stream_row(x, y, table, feature_count):
    layout = Layout(feature_count, 1, x.dtype)
    options = Options(True, 0.0, None, Parameters.PER_FEATURE)
    variant = SimpleNamespace(stores=plan.Stores.STREAMED, options=options)
    inputs = Inputs(layout.view_elements(x))
    block = Block(layout, 1, feature_count, inputs, outputs=Outputs(layout.view_elements(y)))
    kernel._write_block(variant, block, table, (0, feature_count), is_fast_path=False)


def test_a_streamed_result_may_have_any_alignment():
    """XLA's buffers are usually aligned. A streaming store to one that is not would crash."""
    x = np.arange(256, dtype=np.float32)
    table = np.ones(TABLE_SIZE, np.float32)  # prescale, shift, mean and rstd
    for offset in range(16):
        y = np.zeros(offset + len(x), np.float32)[offset:]
        call_traced(stream_row, x, y, table, len(x))
        np.testing.assert_array_equal(y, x - 2)
