"""Every way of dividing and storing a call gives the same bits, on seeded random shapes."""

import math
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, assert_trees_close, draw_normal, mlpack
from traced import call_traced

import jax_layernorm as ln
from jax_layernorm._src.backends.cpu import backend, call_shapes, kernel, schedule, variant
from jax_layernorm._src.backends.cpu.block_statistics import BlockStatistics, StatisticsBuffer
from jax_layernorm._src.backends.cpu.blocks import Block, Layout
from jax_layernorm._src.backends.cpu.options import LoopOptions
from jax_layernorm._src.core.operands import Inputs, Outputs

pytestmark = pytest.mark.usefixtures("cpu")


def lower_size_thresholds(monkeypatch):
    """Makes a small input run in parallel, prefetch and stream, as a large one does."""
    monkeypatch.setattr(variant, "_MIN_SPECIALIZED_SIZE", 0)
    monkeypatch.setattr(variant, "_MIN_PREFETCH_BYTES", 0)
    monkeypatch.setattr(schedule, "_MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(schedule, "_MIN_TASK_BYTES", 1)
    monkeypatch.setattr(call_shapes, "_LAST_LEVEL_CACHE_BYTES", 0)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)


def draw_case(seed):
    """Returns a shape whose axis 1 is normalised, a dtype, and whether there is a residual."""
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
def test_the_schedule_of_a_large_input_gives_the_same_bits(seed, monkeypatch):
    shape, dtype, has_residual = draw_case(seed)
    x = draw_normal(shape)
    x[-1] += 30  # the last block takes the slow path
    arguments = (x.astype(dtype), draw_normal(shape[1], seed=1), draw_normal(shape, dtype, seed=2))
    *expected, _ = jax.jit(partial(run_step, has_residual))(*arguments)
    lower_size_thresholds(monkeypatch)
    *actual, dscale = jax.jit(partial(run_step, has_residual))(*arguments)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)

    x, scale, dy = arguments
    expected_y, expected_dx, expected_dscale, _ = mlpack(x, scale, 0 * scale, dy, axis=1)
    assert_close(actual[0], expected_y)
    assert_close(actual[-1], expected_dx, 1e-4)
    assert_close(dscale, expected_dscale, 1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_a_group_norm_gives_the_same_bits_on_any_schedule(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    group_count = rng.integers(1, 33)
    group_size = rng.choice([2, 3, 16, 21, 40])
    pixel_count = rng.integers(16, 400_000 // (group_count * group_size))
    if seed % 2:
        shape = (2, pixel_count, group_count, group_size)
        axis = (1, 3)
        scale = draw_normal((1, 1, group_count, group_size), seed=1)
    else:
        shape = (2, group_count, group_size, pixel_count)
        axis = (2, 3)
        scale = draw_normal((1, group_count, group_size, 1), seed=1)
    dtype = [np.float32, jnp.bfloat16][rng.integers(2)]
    x = draw_normal(shape)
    x[-1] += 30  # the last image takes the slow path
    arguments = (x.astype(dtype), scale, draw_normal(shape, dtype, seed=2))

    def run_on(implementation, x, scale, dy):
        options = {"axis": axis, "activation": jax.nn.silu, "implementation": implementation}
        y, pullback = jax.vjp(partial(ln.layer_norm, **options), x, scale)
        return y, *pullback(dy)

    expected = jax.jit(partial(run_on, "llvm"))(*arguments)
    assert_trees_close(expected, jax.jit(partial(run_on, "xla"))(*arguments), 1e-4)
    lower_size_thresholds(monkeypatch)
    assert_trees_close(jax.jit(partial(run_on, "llvm"))(*arguments), expected, 0)


def test_one_image_is_split_between_all_threads(monkeypatch):
    schedules = []

    def record_schedule(*arguments):
        schedules.append(schedule.create_schedule(*arguments))
        return schedules[-1]

    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(backend, "create_schedule", record_schedule)
    x = jax.ShapeDtypeStruct((1, 128, 128, 32, 2), np.float32)
    jax.jit(partial(ln.layer_norm, axis=(1, 2, 4), implementation="llvm")).lower(x)
    (only_schedule,) = schedules
    assert only_schedule.task_count * only_schedule.workspace.part_count >= 16


def stream_row(x, y, statistics, feature_count):
    layout = Layout(False, feature_count, x.dtype)
    inputs = Inputs(layout.view_elements(x))
    block = Block(layout, 1, feature_count, inputs, outputs=Outputs(layout.view_elements(y)))
    buffer = StatisticsBuffer(statistics, pitch=1)
    kernel.write_segment(block, 0, buffer, LoopOptions(True), is_streamed=True, is_fast_path=False)


def test_a_streamed_result_may_have_any_alignment():
    """XLA's buffers are usually aligned. A streaming store to one that is not would crash."""
    x = np.arange(256, dtype=np.float32)
    statistics = np.ones(len(BlockStatistics._fields), np.float32)
    for offset in range(16):
        y = np.zeros(offset + len(x), np.float32)[offset:]
        call_traced(stream_row, x, y, statistics, len(x))
        np.testing.assert_array_equal(y, x - 2)  # shift and mean are both 1
