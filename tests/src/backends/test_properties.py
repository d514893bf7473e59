"""Compares seeded random calls with mlpack's equations, and bounds the memory that they keep."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    assert_close,
    assert_matches_reference,
    assert_trees_close,
    draw_normal,
    mlpack,
)

import jax_layernorm as ln


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.no_gpu_kernel("mosaic_gpu/test_kernels.py tests the shapes that it supports")
@pytest.mark.xla_for("cuda")
@pytest.mark.usefixtures("unoptimized")
def test_any_rank_and_axes(seed, implementation):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 3, 5, 8, 17, 33], rng.integers(1, 5))
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)]
    shape[axes[0]] += 3
    axes = tuple(int(axis - len(shape) * rng.integers(2)) for axis in axes)
    x = draw_normal(shape, seed=seed) * rng.uniform(0.1, 10) + rng.normal() * 5
    assert_matches_reference(
        x, implementation, axis=axes, center=bool(seed % 3), epsilon=rng.choice([1e-8, 0.1])
    )


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.xla_for("cuda")
def test_a_large_epsilon_in_inference(center, implementation):
    """On a GPU, XLA computes the statistics differently when no derivative is taken."""
    x = draw_normal((5, 64))
    options = {"epsilon": 0.5, "center": center}
    expected, *_ = mlpack(x, np.ones(64), np.zeros(64), x, **options)
    assert_close(ln.layer_norm(x, implementation=implementation, **options), expected)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("width", [3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 197, 1000, 4097])
def test_widths_around_the_vector_length(width, dtype, cpu):
    x = draw_normal((19, width), dtype, width)
    assert_matches_reference(x, "llvm")
    assert_matches_reference(x, "llvm", axis=0)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("width", [3, 15, 16, 4097])
def test_widths_around_the_xla_threshold_for_exact_statistics(width, dtype):
    assert_matches_reference(draw_normal((19, width), dtype, width), "xla")


@pytest.mark.parametrize("row_count", [1, 2, 15, 16, 17, 63, 65, 127, 129, 511, 513, 2049])
@pytest.mark.parametrize("width", [24, 320])
def test_row_counts_around_the_chunk_size(row_count, width, cpu):
    assert_matches_reference(draw_normal((row_count, width), seed=row_count), "llvm")


@pytest.mark.parametrize(
    ("present", "axis"), [((), -1), ((), 0), (("scale",), -1), (("bias",), -1)], ids=str
)
@pytest.mark.usefixtures("unoptimized")
def test_optional_parameters(present, axis, implementation):
    x = draw_normal((64, 64))
    dy = draw_normal((64, 64), seed=1)
    params = {name: draw_normal(64, seed=2) for name in present}
    y, pullback = jax.vjp(partial(ln.apply, axis=axis, implementation=implementation), params, x)
    gradients, dx = pullback(dy)
    scale = params.get("scale", np.ones(64))
    bias = params.get("bias", np.zeros(64))
    expected = mlpack(x, scale, bias, dy, axis)
    assert_close(y, expected[0])
    assert_close(dx, expected[1])
    for name in present:
        assert_close(gradients[name], expected[2 if name == "scale" else 3])


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.xla_for("cuda")
def test_a_residual_of_a_wider_dtype(axis, implementation):
    x = draw_normal((72, 192), jnp.bfloat16)
    residual = draw_normal(x.shape, seed=1)
    scale = draw_normal(x.shape[axis], seed=2)
    bias = draw_normal(x.shape[axis], seed=3)
    layer = partial(ln.add_layer_norm, axis=axis, implementation=implementation)
    (y, residual_out), pullback = jax.vjp(layer, x, residual, scale, bias)
    dy = draw_normal(x.shape, y.dtype, seed=4)
    dresidual_out = draw_normal(x.shape, y.dtype, seed=5)
    np.testing.assert_array_equal(residual_out, jnp.add(x, residual))
    expected_y, dx, dscale, dbias = mlpack(residual_out, scale, bias, dy, axis)
    dx += dresidual_out.astype(np.float64)
    assert_close(y, expected_y)
    for actual, expected in zip(
        pullback((dy, dresidual_out)), (dx, dx, dscale, dbias), strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_, jnp.float8_e4m3fn])
def test_other_input_types(dtype, implementation):
    x = np.random.default_rng(0).integers(0, 3, (5, 64)).astype(dtype)
    y = ln.layer_norm(x, implementation=implementation)
    expected = ln.layer_norm(x.astype(np.float32), implementation=implementation)
    assert_trees_close(y, expected.astype(dtype) if dtype == jnp.float8_e4m3fn else expected, 0)


def count_saved_elements(function, *arguments):
    """Returns the number of array elements that `function` saves for its backward pass."""
    _, pullback = jax.eval_shape(partial(jax.vjp, function), *arguments)
    return sum(leaf.size for leaf in jax.tree.leaves(pullback))


@pytest.mark.no_reference("JAX chooses what to save")
def test_the_backward_pass_saves_no_second_tensor(implementation):
    x = jnp.asarray(draw_normal((256, 64)))
    layer = partial(ln.apply, implementation=implementation)
    assert x.size <= count_saved_elements(layer, ln.init(64), x) <= x.size + 4 * 256


@pytest.mark.parametrize("option", ["mask", "activation", "axis_name"])
def test_no_option_saves_a_second_tensor(option):
    layer = {
        "mask": partial(ln.layer_norm, mask=np.arange(64) > 3),
        "activation": partial(ln.layer_norm, activation=jax.nn.silu),
        "axis_name": jax.vmap(
            partial(ln.RMSNorm(use_scale=False, axis_name="i").apply, {}), axis_name="i"
        ),
    }[option]
    x = jnp.asarray(draw_normal((2, 256, 64)))
    # With axis_name, five statistics are saved for each of the two parts of each sample.
    statistic_count = 5 * 2 * 256 if option == "axis_name" else 0
    assert x.size <= count_saved_elements(layer, x) <= x.size + 4 * 256 + statistic_count


def test_xla_stores_no_xhat_between_the_passes(cpu):
    """In a stack of layers, each stored xhat would be live in float32 until the backward pass."""
    x = draw_normal((1024, 256))

    def measure_temporary_bytes(layer_count):
        def compute_loss(params, x):
            for _ in range(layer_count):
                x = ln.apply(params, x, implementation="xla")
            return x.astype(jnp.float32).var()

        step = jax.jit(jax.grad(compute_loss)).lower(ln.init(256), x).compile()
        return step.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(layer_count=2) < 3.5 * x.nbytes
    assert measure_temporary_bytes(layer_count=6) < 7.5 * x.nbytes
