"""The CPU kernel on extreme magnitudes, large shapes, several threads and long runs."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import run_script
from reference import (
    assert_close,
    assert_matches_reference,
    assert_trees_close,
    count_kernel_calls,
    draw_normal,
    mlpack,
    run_vjp,
)

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((2100, 1024), -1, np.float32),
        ((4300, 1001), -1, jnp.bfloat16),
        ((270_000, 16), -1, np.float16),
        ((40_001, 85), -1, np.float32),
        ((21_001, 197), -1, jnp.bfloat16),
        ((45, 50257), -1, np.float32),
        ((7, 20_001), -1, np.float32),
        ((700, 3104), 0, np.float32),
        ((33, 70, 1001), 1, np.float32),
        ((1, 70_001), -1, np.float32),
        ((50_257, 31), 0, np.float32),
        ((3001, 3), -1, np.float32),
        ((3001, 7), -1, np.float32),
        ((9, 301, 3), 1, np.float32),
    ],
    ids=str,
)
def test_sizes_that_stream_prefetch_split_and_take_each_tile(shape, axis, dtype):
    x = draw_normal(shape, dtype)
    assert_matches_reference(
        x, "llvm", axis=axis, dy=(draw_normal(shape, seed=1) / 8).astype(dtype)
    )


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dx_for_any_magnitudes_of_x_dy_and_scale(dtype, axis):
    """Each sample is scaled by its own powers of two. Those whose dx is in range are compared."""
    rng = np.random.default_rng(0)
    max_exponent = np.finfo(dtype).maxexp - 16
    x = draw_normal((400, 37), dtype)
    dy = draw_normal((400, 37), dtype, seed=1)
    scale = draw_normal(37, dtype, seed=2)
    expected = mlpack(x, scale, scale, dy, epsilon=0)[1]
    orient = np.asarray if axis else np.transpose
    for scale_exponent in np.array([0, 1, 2, -1, -2]) * max_exponent // 2:
        x_exponent, dy_exponent = rng.integers(-max_exponent, max_exponent, (2, 400, 1))
        dxhat_exponent = dy_exponent + scale_exponent
        dx_exponent = dxhat_exponent - x_exponent
        scaled_x = orient(np.ldexp(x, x_exponent))
        scaled_dy = orient(np.ldexp(dy, dy_exponent))
        arguments = (scaled_x, np.ldexp(scale, scale_exponent), scale, scaled_dy)
        with jax.enable_x64(dtype == np.float64):
            dx = orient(run_vjp(*arguments, axis=axis, epsilon=0, implementation="llvm")[1])
        has_finite_dx = abs(dx_exponent) < max_exponent - 10
        is_compared = (has_finite_dx & (abs(dxhat_exponent) < 1.5 * max_exponent))[:, 0]
        assert is_compared.sum() > 100
        unscaled_dx = np.ldexp(dx[is_compared], -dx_exponent[is_compared])
        assert_close(unscaled_dx, expected[is_compared], 50 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("x", "dy", "scale", "epsilon"),
    [
        (np.r_[1, -1, 2, -2] * 1e11, [1e28, 0, 0, 0], 1, 1e-8),
        (np.r_[1, -1, 2, -2] * 1e-12, [1e-28, 0, 0, 0], 1, 0),
        (np.r_[1, -1, 2, -2] * 1e-4, [1e-35, -1e-35, 0, 0], 1, 1e-8),
        (np.r_[1, -1, 2, -2] * 1.5e38, [1e10, 0, 0, 0], 1, 1e-8),
        (np.r_[1, -1, 2, -2] * 1e-20, [1e30, 1e-30, 0, 0], [0, 1, 1, 1], 0),
        (np.r_[1, -1, 2, -2] * 1e-20, [0, 0, 0, 0], 1e10, 0),
        (np.r_[1, -1, 2, -2], [0, 1e-20, 0, 0], [1e30, 1, 1, 1], 1e-8),
        (draw_normal(70_001), 1e36 * (2 + draw_normal(70_001, seed=1)), 1, 1e-8),
    ],
    ids=[
        "huge",
        "tiny",
        "cancelling",
        "subnormal_rstd",
        "zero_scale",
        "zero_dy",
        "huge_scale",
        "sum_overflows",
    ],
)
def test_dx_when_products_leave_the_range(x, dy, scale, epsilon):
    x, dy, scale = (np.broadcast_to(np.float32(a), (1, len(x))) for a in (x, dy, scale))
    dx = run_vjp(x, scale[0], scale[0], dy, epsilon=epsilon, implementation="llvm")[1]
    assert_close(dx, mlpack(x, scale[0], scale[0], dy, epsilon=epsilon)[1])


@pytest.mark.parametrize(
    ("feature_count", "batch_size", "dtype", "layer"),
    [
        (3, 3001, np.float32, ln.layer_norm),
        (7, 3001, np.float32, ln.layer_norm),
        (197, 3001, np.float32, partial(ln.layer_norm, activation=jax.nn.silu)),
        (300, 3001, np.float32, lambda x, *a, **k: sum(ln.add_layer_norm(x, x, *a, **k))),
        (1001, 4300, jnp.bfloat16, ln.layer_norm),
        (85, 40_001, np.float32, lambda x, *a, **k: sum(ln.add_layer_norm(x, x, *a, **k))),
        (40_001, 90, np.float32, ln.layer_norm),
    ],
    ids=["3", "7", "silu", "add", "streams", "staged", "splits"],
)
def test_a_row_has_the_same_bits_in_any_batch(feature_count, batch_size, dtype, layer):
    """The batches differ in their blocks, their stores, their threads and their attempts."""
    x_scales = np.float32([[1], [1], [1e25], [1], [np.nan]])
    x_offsets = np.float32([[0], [1e3], [0], [0], [0]])
    dy_scales = np.float32([[1], [1], [1e30], [1e-30], [1]])
    x = (draw_normal((5, feature_count)) * x_scales + x_offsets).astype(dtype)
    dy = (draw_normal((5, feature_count), seed=1) * dy_scales).astype(dtype)
    scale = draw_normal(feature_count, seed=2)

    @jax.jit
    def step(x, scale, dy):
        y, pullback = jax.vjp(partial(layer, implementation="llvm"), x, scale, scale)
        return y, pullback(dy)[0]

    def compute_y_and_dx(rows):
        return np.float32(step(x[rows], scale, dy[rows]))

    expected = compute_y_and_dx(np.arange(5))
    assert np.isfinite(expected[:, :4]).all()
    mostly_ordinary_rows = np.r_[np.zeros(batch_size - 9, int), 1, 0, 2, 0, 0, 3, 0, 4, 0]
    for rows in ([0], [1], [2], [3], mostly_ordinary_rows):
        np.testing.assert_array_equal(compute_y_and_dx(rows), expected[:, rows])


@pytest.mark.parametrize(("shape", "axis"), [((70, 20_001), -1), ((3001, 1000), 0)])
def test_splitting_samples_between_threads_keeps_the_bits(shape, axis, monkeypatch):
    arguments = (
        5 + draw_normal(shape),
        draw_normal(shape[axis]),
        draw_normal(shape[axis]),
        draw_normal(shape, seed=1),
    )
    programs = set()
    results = []
    for processor_count in (1, 64):
        monkeypatch.setattr(os, "cpu_count", lambda count=processor_count: count)
        step = jax.jit(lambda *a: run_vjp(*a, axis=axis, implementation="llvm")).lower(*arguments)
        programs.add(step.as_text())
        results.append(step.compile()(*arguments))
    assert len(programs) == 2
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize(
    ("shape", "parameters", "options"),
    [
        ((3, 101, 70), (3, 1, 70), {}),
        ((2, 203, 3, 70), (3, 70), {}),
        ((2, 41, 131, 70), (2, 1, 131, 70), {}),
        ((131, 70), (131, 70), {}),
        ((131, 70), (70,), {"activation": jax.nn.silu}),
        ((3, 20_001), (3, 20_001), {"activation": jax.nn.silu}),
        ((3, 70_001), (70_001,), {"activation": jax.nn.relu, "scale_offset": 1.0}),
    ],
)
def test_broadcast_parameters_and_activations_take_one_call(shape, parameters, options):
    arguments = (
        3 + draw_normal(shape),
        draw_normal(parameters, seed=1),
        draw_normal(parameters, seed=2),
        draw_normal(shape, seed=3),
    )

    def run_on_kernel(*arguments):
        return run_vjp(*arguments, implementation="llvm", **options)

    assert count_kernel_calls(run_on_kernel, *arguments) == (1, 1)
    expected = run_vjp(*arguments, implementation="xla", **options)
    assert_trees_close(run_on_kernel(*arguments), expected)


@pytest.mark.parametrize("axis", [-1, 0])
def test_an_infinity_makes_its_whole_sample_nan_without_centring(axis):
    x = draw_normal((9, 9))
    x[4, 4] = np.inf
    results = run_vjp(
        x, draw_normal(9), draw_normal(9), x, axis=axis, center=False, implementation="llvm"
    )
    expected = np.expand_dims(np.arange(9) == 4, axis) & np.ones_like(x, bool)
    for result in results[:2]:
        np.testing.assert_array_equal(np.isnan(result), expected)


@pytest.mark.regression
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("activation", [None, jax.nn.relu, jax.nn.silu])
def test_a_masked_element_whose_y_overflows_changes_no_gradient(activation, axis):
    orient = np.asarray if axis else np.transpose
    mask = draw_normal((70, 101), seed=1) > -1
    dy = orient(draw_normal(mask.shape, seed=2) * mask)
    scale = np.full(101, 1e3, np.float32)
    options = {"mask": orient(mask), "axis": axis, "activation": activation}

    def compute_gradients(masked_value):
        x = orient(np.where(mask, draw_normal(mask.shape), np.float32(masked_value)))
        return run_vjp(x, scale, scale, dy, implementation="llvm", **options)[1:]

    for masked_value in (1e36, -1e36, np.finfo(np.float32).min, np.inf, np.nan):
        assert_trees_close(compute_gradients(masked_value), compute_gradients(0), 0)


@pytest.mark.regression
def test_dscale_per_feature_when_dy_has_an_offset():
    """Each feature takes every value once, so the terms of its dscale cancel."""
    rng = np.random.default_rng(0)
    row = np.float32(np.r_[0.3 + rng.random(512), np.full(1536, 0.2)])
    x = np.stack([np.roll(row, shift) for shift in range(len(row))])
    dy = np.float32(1 + 0.1 * rng.standard_normal(x.shape))
    scale = np.ones_like(row)
    dscale = run_vjp(x, scale, scale, dy, implementation="llvm")[2]
    assert_close(dscale, mlpack(x, scale, scale, dy)[2], 5e-5)


def test_silu_over_the_whole_range():
    y = np.float32([*np.linspace(-110, 110, 2001), -3e38, 3e38, np.nan])
    zeros = np.zeros_like(y)
    actual, _, _, slope = run_vjp(
        zeros, zeros, y, zeros + 1, activation=jax.nn.silu, implementation="llvm"
    )
    sigmoid = np.exp(-np.logaddexp(0, -np.float64(y[:-1])))
    np.testing.assert_allclose(actual[:-1], y[:-1] * sigmoid, 1e-5, 1e-35)
    np.testing.assert_allclose(slope[:-1], sigmoid + y[:-1] * sigmoid * (1 - sigmoid), 0, 2e-6)
    assert np.isnan(actual[-1])


@pytest.mark.parametrize("shape", [(64, 48), (4, 16, 48), (2, 4, 8, 48)])
def test_neighbouring_loops_keep_the_shape_of_x(shape):
    """XLA's loops are several times slower with a reshape inside."""
    step = jax.jit(lambda x, b: jnp.tanh(ln.layer_norm(jnp.tanh(x + b), implementation="llvm")) * b)
    text = (
        step.lower(draw_normal(shape), draw_normal((1,) * (len(shape) - 1) + (48,)))
        .compile()
        .as_text()
    )
    assert set(re.findall(r"f32\[([\d,]+)\]\S* (?:fusion|custom-call)\(", text)) == {
        ",".join(map(str, shape))
    }


@pytest.mark.parametrize("shape", [(64, 1, 48), (4, 1, 16, 48)])
def test_an_axis_of_size_one_costs_no_copy(shape):
    step = jax.jit(lambda x, p: run_vjp(x, p, p, x, implementation="llvm"))
    assert " copy(" not in step.lower(draw_normal(shape), draw_normal(48)).compile().as_text()


def test_a_large_fused_add_with_parameters_per_group():
    x = draw_normal((3, 900, 777))
    residual = draw_normal((3, 900, 777), seed=1)
    scale = draw_normal((3, 777))

    def step(implementation):
        layer = jax.vmap(lambda *a: ln.add_layer_norm(*a, implementation=implementation))
        results, pullback = jax.vjp(layer, x, residual, scale, scale)
        return results, pullback((x, residual))

    assert_trees_close(step("llvm"), step("xla"))


def test_an_ensemble_whose_tasks_start_at_any_member():
    """A task reuses a block's statistics for the next member, but must compute its first."""
    x = draw_normal((300, 256))
    scales = draw_normal((23, 256), seed=1)
    layer = jax.vmap(partial(ln.layer_norm, implementation="llvm"), (None, 0))
    xhat = mlpack(x, np.ones(256), np.zeros(256), x)[0]
    assert_close(layer(x, scales), xhat * scales[:, None])


def test_eight_python_threads_at_once():
    inputs = [
        (draw_normal((600, 256), seed=i), draw_normal(256), draw_normal(256)) for i in range(8)
    ]
    step = jax.jit(lambda x, scale, bias: run_vjp(x, scale, bias, x * x, implementation="llvm"))
    expected = [step(*arguments) for arguments in inputs]

    def check_repeatedly(index):
        with jax.default_device(jax.devices("cpu")[0]):
            for _ in range(30):
                jax.tree.map(np.testing.assert_array_equal, step(*inputs[index]), expected[index])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_repeatedly, range(8)))


def test_inputs_are_not_modified_and_may_be_donated():
    originals = draw_normal((600, 256)), draw_normal((600, 256), seed=1), draw_normal(256)
    arguments = [jnp.array(array) for array in originals]

    def step(x, residual, scale):
        results, pullback = jax.vjp(ln.add_layer_norm, x, residual, scale)
        return results, pullback(results)

    expected = jax.block_until_ready(jax.jit(step)(*arguments))
    jax.tree.map(np.testing.assert_array_equal, tuple(arguments), originals)
    assert_trees_close(jax.jit(step, donate_argnums=(0, 1, 2))(*arguments), expected, 0)
    assert arguments[0].is_deleted()


@linux_only
@pytest.mark.slow
def test_one_processor_gives_the_same_bits_as_all():
    digests = [run_script("hash_kernel_results.py", count) for count in (1, os.cpu_count())]
    assert digests[0] == digests[1]


@linux_only
@pytest.mark.slow
def test_a_hundred_thousand_calls_keep_memory_flat():
    call_count = 100_000
    growth_bytes = int(run_script("measure_kernel_memory.py", call_count))
    assert growth_bytes < call_count * 32  # a leaked job is 64 bytes


@pytest.mark.slow
def test_exit_while_kernels_are_running():
    assert run_script("exit_with_pending_kernels.py") == "exiting"
