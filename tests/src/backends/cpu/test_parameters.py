"""Parameters that are constant or periodic within a sample, which the kernel does not expand."""

import os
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
CONSTANT = {
    "channels_last": ((3, 31, 20, 37), (1, 2), (1, 1, 1, 37)),
    "channels_first": ((3, 37, 31, 20), (2, 3), (1, 37, 1, 1)),
    "per_example": ((5, 300, 7), (2,), (5, 1, 1)),
    "two_features": ((90, 2), (1,), (90, 1)),
    "split_between_threads": ((1, 70_001, 3), (1,), (1, 1, 3)),
}
PERIODIC = {
    "channels_last": ((3, 41, 20, 37), (1, 2, 3), (1, 1, 1, 37)),
    "one_sample": ((1, 900, 96), (1, 2), (1, 1, 96)),
    "per_head": ((3, 2, 500, 40), (2, 3), (1, 2, 1, 40)),
    "per_example": ((3, 500, 40), (1, 2), (3, 1, 40)),
    "scalar": ((2, 20_000), (1,), (1, 1)),
}
CASES = [
    pytest.param(*case, id=f"{kind}-{name}")
    for kind, cases in {"constant": CONSTANT, "periodic": PERIODIC}.items()
    for name, case in cases.items()
]


@pytest.mark.parametrize(("shape", "axis", "parameter_shape"), CASES)
@pytest.mark.parametrize("center", [True, False])
def test_values_and_gradients(shape, axis, parameter_shape, center, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    x = draw_normal(shape)
    x[0] += 100  # takes the slow path
    dy = draw_normal(shape, seed=1)
    scale = draw_normal(parameter_shape, seed=2)
    bias = draw_normal(parameter_shape, seed=3)
    y, dx, dscale, dbias = run_vjp(
        x, scale, bias, dy, axis=axis, center=center, implementation="llvm"
    )

    ones = np.ones([shape[index] for index in axis])
    xhat, expected_dx, *_ = mlpack(x, ones, 0 * ones, np.float64(dy) * scale, axis, center=center)
    sum_to_parameter = partial(
        np.sum, axis=tuple(np.flatnonzero(np.equal(parameter_shape, 1))), keepdims=True
    )
    assert_close(y, xhat * scale + bias)
    assert_close(dx, expected_dx, 1e-4)
    assert_close(dscale, sum_to_parameter(dy * xhat), 1e-4)
    assert_close(dbias, sum_to_parameter(np.float64(dy)), 1e-4)


@pytest.mark.parametrize("name", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("dtype", "has_mask", "options"),
    [
        (np.float32, True, {"activation": jax.nn.silu, "scale_offset": 1.0}),
        (np.float32, False, {"activation": jax.nn.relu}),
        (jnp.bfloat16, False, {}),
    ],
    ids=["mask_and_silu", "relu", "bfloat16"],
)
def test_an_instance_norm_s_options_run_on_the_kernel_by_default(name, dtype, has_mask, options):
    shape, axis, parameter_shape = CONSTANT[name]
    shapes = (shape, parameter_shape, parameter_shape, shape)
    arguments = [draw_normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    arguments.append(draw_normal(shape, seed=4) > -1 if has_mask else None)
    step = partial(run_vjp, axis=axis, **options)
    assert count_kernel_calls(step, *arguments) == (1, 1)
    assert_trees_close(step(*arguments), step(*arguments, implementation="xla"))


@pytest.mark.parametrize("dy_size", [1e-30, 1e30])
def test_an_instance_norm_s_gradients_when_dy_is_prescaled(dy_size):
    x = draw_normal((4, 64))
    dy = draw_normal((4, 64), seed=1) * np.float32(dy_size)
    scale = draw_normal((4, 1), seed=2)
    _, dx, dscale, dbias = run_vjp(x, scale, scale, dy, axis=1, implementation="llvm")
    xhat, expected_dx, *_ = mlpack(x, np.ones(64), np.zeros(64), np.float64(dy) * scale)
    assert_close(dx, expected_dx)
    assert_close(dscale, np.sum(dy * xhat, 1, keepdims=True))
    assert_close(dbias, np.sum(dy, 1, np.float64, keepdims=True))


def test_a_forward_pass_does_not_expand_periodic_parameters():
    shape, axis, parameter_shape = PERIODIC["one_sample"]
    layer = jax.jit(partial(ln.layer_norm, axis=axis))
    x = draw_normal(shape)
    compiled = layer.lower(x, draw_normal(parameter_shape), draw_normal(parameter_shape)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 2
