"""The GPU kernels at the edges of their tiles, and with each option."""

import json
import math
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    apply_formula,
    assert_close,
    assert_matches_reference,
    assert_trees_close,
    draw_normal,
    mlpack,
    run_vjp,
)

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("gpu_kernels")

KERNEL = "mosaic_gpu"
GOLDEN = json.loads((Path(__file__).parents[3] / "data" / "golden.json").read_text())["cases"]


def run_training_step(layer, dy, *arguments):
    y, pullback = jax.vjp(layer, *arguments)
    return y, pullback(dy)


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (1, 72, np.float32),
        (5, 64, jnp.bfloat16),
        (145, 128, np.float16),
        (9, 200, np.float32),
        (21, 320, jnp.bfloat16),
        (2, 576, jnp.bfloat16),
        (19, 1000, jnp.bfloat16),
        (3, 1216, np.float32),
        (1, 2048, np.float16),
        (5, 2496, jnp.bfloat16),
        (1, 8192, jnp.bfloat16),
    ],
)
@pytest.mark.usefixtures("unoptimized")
def test_every_shape_of_tile(rows, width, dtype):
    assert_matches_reference(draw_normal((rows, width), dtype) + dtype(3), KERNEL, center=rows != 5)


# With one or two features the terms of dx cancel, and only those widths take it in closed form.
@pytest.mark.parametrize(
    "case", [c for c in GOLDEN if len(c["gamma"]) > 2], ids=lambda case: case["name"]
)
def test_equals_mlpack(case):
    """Repeating a sample's features keeps its mean and variance, and so repeats every result."""
    features = len(case["gamma"])
    copies = 8 * math.ceil(8 / features)

    def repeat_features(values):
        return np.tile(values, copies).astype(np.float32)

    x = np.array(case["input"])
    x -= x[:, :1]  # changes no result, and lets float32 hold the differences
    operands = map(repeat_features, (x, case["gamma"], case["beta"], case["gy"]))
    ours = run_vjp(*operands, epsilon=case["eps"], implementation=KERNEL)
    theirs = case["output"], case["g"], *np.split(np.array(case["gradient"]), 2)
    for actual, expected, tolerance in zip(ours, theirs, (1e-5, 1e-4, 1e-4, 1e-4), strict=True):
        assert_close(actual, repeat_features(expected), tolerance)


@pytest.mark.parametrize("offset", [1e6, -1e6])
def test_features_held_twice_count_once(offset):
    assert_matches_reference(draw_normal((3, 200)) + np.float32(offset), KERNEL, epsilon=0)


@pytest.mark.parametrize(("size", "upstream", "epsilon"), [(1e11, 1e28, 1e-8), (1e-12, 1e-28, 0)])
def test_dx_where_dy_times_x_leaves_the_range(size, upstream, epsilon):
    x, dy = (np.float32(np.tile(row, (1, 16))) for row in ([1, -1, 2, -2], [upstream, 0, 0, 0]))
    ones = np.ones(64, np.float32)
    _, dx, *_ = assert_matches_reference(
        x * np.float32(size), KERNEL, ones, ones, dy, epsilon=epsilon
    )
    expected = np.array([0.4111, -0.0949, -0.2846, -0.0316]) * upstream / size
    np.testing.assert_allclose(dx[0, :4], expected, rtol=1e-3)


@pytest.mark.usefixtures("unoptimized")
def test_several_normalised_axes():
    assert_matches_reference(draw_normal((8, 5, 24)), KERNEL, axis=(0, 2))


@pytest.mark.parametrize(
    "in_axes", [(0, 0, 0, 0), (None, 0, 0, None), (0, None, None, 0), (0, None, None, None)]
)
@pytest.mark.usefixtures("unoptimized")
def test_gradients_per_group(in_axes):
    batched = draw_normal((3, 37, 64)), draw_normal((3, 64), seed=1), draw_normal((3, 64), seed=2)
    batched += (np.float32([1e-8, 0.1, 2]),)
    arguments = [a if axis == 0 else a[1] for a, axis in zip(batched, in_axes, strict=True)]

    def run_member(layer, dy, x, scale, bias, epsilon):
        return run_training_step(partial(layer, epsilon=epsilon), dy, x, scale, bias)

    ours, expected = (
        jax.jit(jax.vmap(partial(run_member, layer), (0, *in_axes)))(batched[0][::-1], *arguments)
        for layer in (partial(ln.layer_norm, implementation=KERNEL), apply_formula)
    )
    assert_trees_close(ours, expected)


@pytest.mark.parametrize(
    ("shape", "parameters", "activation"),
    [
        ((2, 35, 72), (2, 1, 72), None),
        ((35, 3, 64), (3, 64), jax.nn.relu),
        ((2, 5, 3, 64), (2, 1, 3, 64), None),
        ((3, 200), (3, 200), jax.nn.silu),
    ],
    ids=["groups", "heads", "both", "samples"],
)
@pytest.mark.usefixtures("unoptimized")
def test_broadcast_parameters_an_offset_and_activations(shape, parameters, activation):
    def apply_plain_layer(x, scale, bias):
        scale, bias = (jnp.broadcast_to(parameter, shape) for parameter in (scale, bias))
        return (activation or jnp.asarray)(apply_formula(x) * (1 + scale) + bias)

    layer = partial(ln.layer_norm, scale_offset=1.0, activation=activation, implementation=KERNEL)
    arguments = [
        draw_normal(s, seed=n) for n, s in enumerate((shape, shape, parameters, parameters))
    ]
    assert_trees_close(
        *(jax.jit(partial(run_training_step, f))(*arguments) for f in (layer, apply_plain_layer))
    )


def test_a_residual():
    x, residual, dy, dtotal = (draw_normal((9, 1000), np.float16, seed) for seed in range(4))
    layer = partial(ln.add_layer_norm, implementation=KERNEL)
    (y, total), (dx, _) = run_training_step(layer, (dy, dtotal), x, residual)
    np.testing.assert_array_equal(total, x + residual)
    expected_y, expected_dx, *_ = mlpack(total, np.ones(1000), np.zeros(1000), dy)
    assert_close(y, expected_y)
    assert_close(dx, expected_dx + dtotal)


def assert_same_bits_in_any_batch(rows, width, dtype, batches):
    x, dy, scale = (
        draw_normal((rows, width), dtype),
        draw_normal((rows, width), dtype, 1),
        draw_normal(width),
    )
    whole = run_vjp(x, scale, scale, dy, implementation=KERNEL)
    for batch in batches:
        part = run_vjp(x[batch], scale, scale, dy[batch], implementation=KERNEL)
        for among_all, among_few in zip(whole[:2], part[:2], strict=True):
            np.testing.assert_array_equal(np.asarray(among_all)[batch], among_few)


@pytest.mark.parametrize(("width", "batch"), [(72, [8, 0, 5]), (1216, [4])])
def test_a_sample_has_the_same_bits_in_any_batch(width, batch):
    assert_same_bits_in_any_batch(9, width, np.float32, [batch])


@pytest.mark.large
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("width", [64, 200, 768, 2048, 8192])
def test_a_sample_has_the_same_bits_alone_and_on_a_full_gpu(width, dtype):
    rows = 2**22 // width + 1
    assert_same_bits_in_any_batch(rows, width, dtype, [[7], [9, 2, 4], slice(1, None)])


@pytest.mark.large
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("width", [64, 328, 1000, 1536, 4096, 7168, 8184])
def test_a_full_gpu_is_right_and_repeats_its_bits(width, dtype):
    x = draw_normal((2**23 // width + 1, width), dtype)
    jax.tree.map(
        np.testing.assert_array_equal,
        assert_matches_reference(x, KERNEL),
        assert_matches_reference(x, KERNEL),
    )
