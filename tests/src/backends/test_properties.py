"""Seeded random calls against mlpack's equations, on every back end."""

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
@pytest.mark.no_gpu_kernel("mosaic_gpu/test_kernels.py has its own edges")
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
    """Without a derivative, XLA has a form of its own for rows on a GPU."""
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
def test_widths_around_xla_s_threshold_for_exact_statistics(width, dtype):
    assert_matches_reference(draw_normal((19, width), dtype, width), "xla")


@pytest.mark.parametrize("rows", [1, 2, 15, 16, 17, 63, 65, 127, 129, 511, 513, 2049])
@pytest.mark.parametrize("width", [24, 320])
def test_row_counts_around_the_chunk_size(rows, width, cpu):
    assert_matches_reference(draw_normal((rows, width), seed=rows), "llvm")


@pytest.mark.parametrize(
    ("present", "axis"), [((), -1), ((), 0), (("scale",), -1), (("bias",), -1)], ids=str
)
@pytest.mark.usefixtures("unoptimized")
def test_optional_parameters(present, axis, implementation):
    x, dy = draw_normal((64, 64)), draw_normal((64, 64), seed=1)
    params = {name: draw_normal(64, seed=2) for name in present}
    y, pullback = jax.vjp(
        lambda p, x: ln.apply(p, x, axis=axis, implementation=implementation), params, x
    )
    gradients, dx = pullback(dy)
    scale, bias = params.get("scale", np.ones(64)), params.get("bias", np.zeros(64))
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
    scale, bias = draw_normal(x.shape[axis], seed=2), draw_normal(x.shape[axis], seed=3)
    (y, total), pullback = jax.vjp(
        lambda *a: ln.add_layer_norm(*a, axis=axis, implementation=implementation),
        *(x, residual, scale, bias),
    )
    dy, dtotal = draw_normal(x.shape, y.dtype, 4), draw_normal(x.shape, y.dtype, 5)
    np.testing.assert_array_equal(total, jnp.add(x, residual))
    expected_y, dx, dscale, dbias = mlpack(total, scale, bias, dy, axis)
    dx += dtotal.astype(np.float64)
    assert_close(y, expected_y)
    for ours, expected in zip(pullback((dy, dtotal)), (dx, dx, dscale, dbias), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_, jnp.float8_e4m3fn])
def test_other_input_types(dtype, implementation):
    x = np.random.default_rng(0).integers(0, 3, (5, 64)).astype(dtype)
    y = ln.layer_norm(x, implementation=implementation)
    expected = ln.layer_norm(x.astype(np.float32), implementation=implementation)
    assert_trees_close(y, expected.astype(dtype) if dtype == jnp.float8_e4m3fn else expected, 0)


def test_the_backward_pass_keeps_no_second_tensor(implementation):
    x, params = jnp.asarray(draw_normal((256, 64))), ln.init(64)
    layer = partial(ln.apply, implementation=implementation)
    _, pullback = jax.eval_shape(partial(jax.vjp, layer), params, x)
    saved = sum(leaf.size for leaf in jax.tree.leaves(pullback))
    assert x.size <= saved <= x.size + 4 * 256


@pytest.mark.parametrize("route", ["mask", "activation", "axis_name"])
def test_nor_does_any_other_route(route):
    layer = {
        "mask": partial(ln.layer_norm, mask=np.arange(64) > 3),
        "activation": partial(ln.layer_norm, activation=jax.nn.silu),
        "axis_name": jax.vmap(
            partial(ln.RMSNorm(use_scale=False, axis_name="i").apply, {}), axis_name="i"
        ),
    }[route]
    x = jnp.asarray(draw_normal((2, 256, 64)))
    statistics = 5 * 2 * 256 if route == "axis_name" else 0  # of each part of each sample
    _, pullback = jax.eval_shape(partial(jax.vjp, layer), x)
    saved = sum(leaf.size for leaf in jax.tree.leaves(pullback))
    assert x.size <= saved <= x.size + 4 * 256 + statistics


def test_xla_stores_no_xhat_between_the_passes(cpu):
    """In a stack of layers, each xhat would be alive in float32 until the backward pass."""

    def temporaries(layers):
        def loss(params, x):
            for _ in range(layers):
                x = ln.apply(params, x, implementation="xla")
            return x.astype(jnp.float32).var()

        step = jax.jit(jax.grad(loss)).lower(ln.init(256), x).compile()
        return step.memory_analysis().temp_size_in_bytes

    x = draw_normal((1024, 256))
    assert temporaries(2) < 3.5 * x.nbytes and temporaries(6) < 7.5 * x.nbytes
