"""Group norms and instance norms, whose samples the CPU kernel splits into channels."""

import math
import os
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    assert_close,
    assert_trees_close,
    count_kernel_calls,
    draw_normal,
    mlpack,
    run_vjp,
)

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu")

# The shape of x, the normalised axes, and the shape of the parameters.
LAYOUTS = {
    "instance_last": ((3, 31, 20, 37), (1, 2), (1, 1, 1, 37)),
    "instance_first": ((3, 37, 31, 20), (2, 3), (1, 37, 1, 1)),
    "instance_of_two_features": ((90, 2), (1,), (90, 1)),
    "instance_of_a_long_signal": ((1, 70_001, 3), (1,), (1, 1, 3)),
    "scalar_per_example": ((5, 300, 7), (2,), (5, 1, 1)),
    "scalar": ((2, 20_000), (1,), (1, 1)),
    "groups_last": ((2, 17, 19, 32, 10), (1, 2, 4), (1, 1, 1, 32, 10)),
    "groups_last_of_odd_size": ((2, 300, 45, 13), (1, 3), (1, 1, 45, 13)),
    "groups_last_and_narrow": ((3, 400, 3, 2), (1, 3), (1, 1, 3, 2)),
    "groups_last_of_one_channel": ((2, 300, 70, 1), (1, 3), (1, 1, 70, 1)),
    "groups_last_of_many_channels": ((2, 280, 2, 601), (1, 3), (1, 1, 2, 601)),
    "groups_last_of_two_pixels": ((700, 2, 5, 2), (1, 3), (1, 1, 5, 2)),
    "groups_first": ((2, 4, 10, 17, 19), (2, 3, 4), (1, 4, 10, 1, 1)),
    "groups_first_and_long": ((1, 3, 5, 9001), (2, 3), (1, 3, 5, 1)),
    "groups_first_of_many_channels": ((2, 1, 601, 70), (2, 3), (1, 1, 601, 1)),
    "groups_first_of_few_pixels": ((30, 4, 10, 3), (2, 3), (1, 4, 10, 1)),
    "groups_in_the_middle": ((2, 30, 4, 5, 33), (1, 3, 4), (1, 1, 4, 5, 1)),
    "image": ((3, 41, 20, 37), (1, 2, 3), (1, 1, 1, 37)),
    "image_of_three_colours": ((3, 41, 50, 3), (1, 2, 3), (1, 1, 1, 3)),
    "image_alone": ((1, 900, 96), (1, 2), (1, 1, 96)),
    "image_per_head": ((3, 2, 500, 40), (2, 3), (1, 2, 1, 40)),
    "image_with_parameters_per_example": ((3, 500, 40), (1, 2), (3, 1, 40)),
}
MAIN_LAYOUTS = ["instance_last", "instance_first", "groups_last", "groups_first"]


def compute_expected(x, scale, bias, dy, axis, **options):
    """Returns y, dx, dscale and dbias in float64, for parameters that broadcast against x."""
    ones = np.ones([x.shape[index] for index in axis])
    dy = np.float64(dy)
    xhat, dx, *_ = mlpack(x, ones, 0 * ones, dy * scale, axis, **options)
    broadcast_axes = tuple(np.flatnonzero(np.equal(scale.shape, 1)))
    sum_to_parameter = partial(np.sum, axis=broadcast_axes, keepdims=True)
    return xhat * scale + bias, dx, sum_to_parameter(dy * xhat), sum_to_parameter(dy)


def assert_matches_expected(x, scale, bias, dy, axis, **options):
    actual = run_vjp(x, scale, bias, dy, axis=axis, implementation="llvm", **options)
    expected = compute_expected(x, scale, bias, dy, axis, **options)
    names = ["y", "dx", "dscale", "dbias"]
    for comparison in zip(actual, expected, [1e-5, 1e-4, 1e-4, 1e-4], names, strict=True):
        assert_close(*comparison)


def draw_arguments(layout, dtype=np.float32):
    """Returns x, scale, bias and dy."""
    shape, _, parameter_shape = LAYOUTS[layout]
    shapes = (shape, parameter_shape, parameter_shape, shape)
    return [draw_normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("center", [True, False])
def test_values_and_gradients(layout, center, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)  # splits long samples between threads
    x, scale, bias, dy = draw_arguments(layout)
    x[0] += 100  # takes the slow path
    assert_matches_expected(x, scale, bias, dy, LAYOUTS[layout][1], center=center)


@pytest.mark.parametrize("layout", [*MAIN_LAYOUTS, "groups_last_of_odd_size"])
@pytest.mark.parametrize(
    ("dtype", "has_mask", "options"),
    [
        (np.float32, True, {"activation": jax.nn.silu, "scale_offset": 1.0}),
        (np.float32, False, {"activation": jax.nn.relu}),
        (jnp.bfloat16, False, {}),
    ],
    ids=["mask_and_silu", "relu", "bfloat16"],
)
def test_options_run_on_the_kernel_by_default(layout, dtype, has_mask, options):
    shape, axis, _ = LAYOUTS[layout]
    mask = draw_normal(shape, seed=4) > -1 if has_mask else None
    arguments = [*draw_arguments(layout, dtype), mask]
    step = partial(run_vjp, axis=axis, **options)
    assert count_kernel_calls(step, *arguments) == (1, 1)
    assert_trees_close(step(*arguments), step(*arguments, implementation="xla"))


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name.startswith("groups")])
@pytest.mark.parametrize("has_parameters", [True, False])
def test_a_group_norm_needs_no_copy_of_x(layout, has_parameters):
    x, scale, bias, dy = draw_arguments(layout)
    parameters = (scale, bias) if has_parameters else (None, None)
    step = partial(run_vjp, axis=LAYOUTS[layout][1], activation=jax.nn.silu)
    text = jax.jit(step).lower(x, *parameters, dy).compile().as_text()
    producers = re.findall(r"f32\[([\d,]+)\]\S* (?:fusion|copy|transpose)\(", text)
    assert text.count('custom_call_target="jax_layernorm') == 2
    assert all(math.prod(map(int, shape.split(","))) < x.size for shape in producers)


@pytest.mark.parametrize("channel_axis", [1, 2, 3])
def test_neighbouring_loops_keep_the_shape_of_the_image(channel_axis):
    """XLA's loops are several times slower with a reshape inside."""
    x = draw_normal((2, 12, 12, 12))

    def run_model(x, scale):
        return jnp.tanh(ln.group_norm(jnp.tanh(x), 4, scale, channel_axis=channel_axis)) * x

    text = jax.jit(run_model).lower(x, draw_normal(12)).compile().as_text()
    shapes = re.findall(r"f32\[([\d,]+)\]\S* fusion\(", text)
    large_shapes = {shape for shape in shapes if math.prod(map(int, shape.split(","))) == x.size}
    assert large_shapes == {"2,12,12,12"}


@pytest.mark.parametrize("layout", ["groups_last", "groups_first"])
def test_each_group_has_its_own_shift_and_prescale(layout):
    shape, axis, parameter_shape = LAYOUTS[layout]
    x, scale, bias, dy = draw_arguments(layout)
    sample_shape = [1 if index in axis else size for index, size in enumerate(shape)]
    spreads = np.resize(np.float32([1, 1, 1e30, 1e-30, 1e14, 1, 1]), sample_shape)
    offsets = np.resize(np.float32([0, 1000, 0, 0, 1e17, -1e6, 3]), sample_shape)
    x = (x + draw_normal(parameter_shape, seed=5)) * spreads + offsets
    y, dx, dscale, _ = run_vjp(x, scale, bias, dy, axis=axis, epsilon=0, implementation="llvm")
    expected = compute_expected(x, scale, bias, dy, axis, epsilon=0)
    assert_close(y, expected[0])
    assert_close(np.asarray(dx) * spreads, expected[1] * spreads, 1e-4)
    assert_close(dscale, expected[2], 1e-4)


@pytest.mark.parametrize("layout", ["groups_last", "groups_first"])
def test_a_constant_group_gives_exactly_the_bias(layout):
    shape, axis, _ = LAYOUTS[layout]
    _, scale, bias, _ = draw_arguments(layout)
    sample_shape = [1 if index in axis else size for index, size in enumerate(shape)]
    values = np.resize(np.float32([1234.567, 0.1, -7, 0, 1e-25, 1e19, -3e38]), sample_shape)
    y = ln.layer_norm(np.broadcast_to(values, shape), scale, bias, axis=axis, implementation="llvm")
    np.testing.assert_array_equal(y, np.broadcast_to(bias, shape))


@pytest.mark.parametrize("layout", ["instance_first", "groups_last"])
@pytest.mark.parametrize(
    ("dy_size", "scale_size"), [(1e-30, 1), (1e30, 1), (1e30, 0), (1e-30, 1e30), (1e30, 1e-30)]
)
def test_gradients_when_dy_is_prescaled(layout, dy_size, scale_size):
    x, scale, bias, dy = draw_arguments(layout)
    scale *= np.float32(scale_size)
    dy *= np.float32(dy_size)
    assert_matches_expected(x, scale, bias, dy, LAYOUTS[layout][1])


@pytest.mark.regression
@pytest.mark.parametrize(
    ("shape", "axis", "parameter_shape", "pixel_axis", "options"),
    [
        ((1, 4, 4096), (2,), (1, 4, 1), 2, {}),
        ((1, 65_536, 4), (1,), (1, 1, 4), 1, {}),
        ((1, 2, 2, 16_384), (2, 3), (1, 2, 2, 1), 3, {}),
        ((1, 16_384, 2, 2), (1, 3), (1, 1, 2, 2), 1, {"mask": True}),
        ((64, 1024), (1,), (1, 1), 1, {}),
        ((1024, 4, 56), (2,), (1, 4, 1), 2, {}),
    ],
    ids=["instance_first", "instance_last", "groups_first", "masked_groups", "scalar", "short"],
)
def test_dscale_when_dy_has_an_offset(shape, axis, parameter_shape, pixel_axis, options):
    """The terms of dscale cancel, and a float32 sum of many equal values of x has a bias."""
    rng = np.random.default_rng(0)
    pixels = np.indices(shape)[pixel_axis]
    x = np.float32(np.where(pixels < shape[pixel_axis] // 4, 0.3 + rng.random(shape), 0.2))
    dy = np.float32(1 + 0.1 * rng.standard_normal(shape))
    if options.get("mask"):
        options = {"mask": pixels % 1000 > 0}
    scale = np.ones(parameter_shape, np.float32)
    dscale = run_vjp(x, scale, scale, dy, axis=axis, implementation="llvm", **options)[2]
    assert_close(dscale, compute_expected(x, scale, scale, dy, axis, **options)[2], 2e-5)


@pytest.mark.parametrize("layout", ["groups_last", "groups_first"])
@pytest.mark.parametrize("in_axes", [(0, None), (0, 0), (None, 0), (-1, None)], ids=str)
def test_mapped_group_norms(layout, in_axes):
    x, scale, bias, dy = draw_arguments(layout)
    operands = [
        operand if axis is None else np.stack([operand, 1 + 2 * operand[::-1]], axis)
        for operand, axis in zip((x, scale), in_axes, strict=True)
    ]

    def run_mapped(implementation):
        options = {"axis": LAYOUTS[layout][1], "implementation": implementation}
        return jax.vmap(partial(run_vjp, bias=bias, dy=dy, **options), in_axes)(*operands)

    assert_trees_close(run_mapped("llvm"), run_mapped("xla"))


@pytest.mark.parametrize("layout", ["groups_last", "groups_last_and_narrow", "groups_first"])
def test_forward_mode_of_a_group_norm(layout):
    x, scale, bias, tangent = draw_arguments(layout)

    def compute_tangent(implementation):
        options = {"axis": LAYOUTS[layout][1], "implementation": implementation}
        layer = partial(ln.layer_norm, scale=scale, bias=bias, **options)
        return jax.jit(lambda x: jax.jvp(layer, (x,), (tangent,)))(x)

    assert_trees_close(compute_tangent(None), compute_tangent("xla"))


def test_parameters_per_channel_are_not_expanded():
    x, scale, bias, dy = draw_arguments("image_alone")
    step = jax.jit(partial(run_vjp, axis=LAYOUTS["image_alone"][1]))
    compiled = step.lower(x, scale, bias, dy).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 2
