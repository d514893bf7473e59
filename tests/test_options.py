"""Broadcast parameters, scale_offset and activation, against the formula in jax.numpy."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    apply_formula,
    assert_close,
    assert_trees_close,
    count_kernel_calls,
    draw_normal,
)

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

SHAPE = (2, 5, 3, 64)
X = draw_normal(SHAPE)
DY = draw_normal(SHAPE, seed=3)
PARAMETER_SHAPES = {
    "adaLN": [(2, 1, 1, 64)] * 2,
    "heads": [(3, 64)] * 2,
    "middle": [(5, 1, 64)] * 2,
    "groups_and_heads": [(2, 1, 3, 64), (64,)],
    "crossed": [(2, 1, 1, 64), (5, 1, 64)],
    "samples": [SHAPE, (1, 64)],
}


def apply_expected(x, scale, bias, scale_offset=0.0, activation=jnp.asarray, **options):
    scale, bias = (jnp.broadcast_to(parameter, x.shape) for parameter in (scale, bias))
    return activation(apply_formula(x, **options) * (scale + scale_offset) + bias)


def run_step(layer, x, scale, bias):
    y, pullback = jax.vjp(layer, x, scale, bias)
    return y, pullback(DY)


def draw_parameters(shapes):
    return [draw_normal(shape, seed=seed + 1) for seed, shape in enumerate(shapes)]


@cache
def jit_transform(transform, layer, **options):
    """Tests that pass the same arguments share the compiled program."""
    return jax.jit(partial(transform, partial(layer, **options)))


def assert_matches_formula(transform, arguments, implementation=None, **options):
    actual_step = jit_transform(transform, ln.layer_norm, implementation=implementation, **options)
    expected_step = jit_transform(transform, apply_expected, **options)
    assert_trees_close(actual_step(*arguments), expected_step(*arguments), 1e-4)


@pytest.mark.parametrize("name", ["middle", "groups_and_heads", "crossed", "samples"])
def test_broadcast_parameters(name, implementation):
    assert_matches_formula(
        run_step, [X, *draw_parameters(PARAMETER_SHAPES[name])], implementation, scale_offset=1.0
    )


@pytest.mark.no_gpu_kernel("too few features")
@pytest.mark.parametrize("shape", [(2, 5, 1, 1), (5, 3, 1), (5, 1, 64)], ids=str)
def test_broadcast_parameters_on_an_inner_axis(shape, implementation):
    assert_matches_formula(run_step, [X, *draw_parameters([shape] * 2)], implementation, axis=1)


def normalize_trailing_axes(x, scale, bias, *, axis):
    xhat = apply_formula(x.reshape(*SHAPE[: axis[0]], -1)).reshape(SHAPE)
    return xhat * jnp.broadcast_to(scale, SHAPE) + jnp.broadcast_to(bias, SHAPE)


@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        ((3,), [(), (2, 1, 1, 1)]),
        ((2, 3), [(3, 1), (64,)]),
        ((1, 2, 3), [(1, 5, 1, 1), (5, 1, 1)]),
    ],
    ids=str,
)
def test_parameters_that_broadcast_along_the_normalised_axes(axis, shapes, implementation):
    actual_step = jit_transform(run_step, ln.layer_norm, axis=axis, implementation=implementation)
    expected_step = jit_transform(run_step, normalize_trailing_axes, axis=axis)
    arguments = [X, *draw_parameters(shapes)]
    assert_trees_close(actual_step(*arguments), expected_step(*arguments), 1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_random_broadcasts_along_any_axis(seed):
    rng = np.random.default_rng(seed)
    shapes = [np.where(rng.random(4) < 0.5, SHAPE, 1) for _ in range(2)]
    assert_matches_formula(
        run_step, [X, *draw_parameters(shapes)], "xla", axis=[0, 1, 2, 3][seed % 4]
    )


@pytest.mark.xla_for("cuda")
def test_the_gradient_of_a_scalar_is_summed_in_float32(implementation):
    dy = np.zeros((2, 64), jnp.bfloat16)
    dy[:, 0] = 256, 1  # bfloat16 cannot represent their sum, 257.
    dy[0, 1] = -256
    layer = partial(
        ln.layer_norm, draw_normal((2, 64), jnp.bfloat16), None, implementation=implementation
    )
    assert_trees_close(jax.vjp(layer, jnp.bfloat16(0))[1](dy)[0], jnp.bfloat16(1), 0)


@pytest.mark.parametrize("name", ["adaLN", "heads"])
def test_adaln_and_heads_are_one_kernel_call_with_no_copy(name, cpu):
    @jax.jit
    def run_training_step(x, scale, bias):
        y, pullback = jax.vjp(ln.layer_norm, x, scale, bias)
        return y, pullback(x)

    arguments = [np.tile(X, (1, 400, 1, 1)), *draw_parameters(PARAMETER_SHAPES[name])]
    assert count_kernel_calls(run_training_step, *arguments) == (1, 1)
    memory = run_training_step.lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < arguments[0].nbytes / 4


def test_a_parameter_with_the_shape_of_the_axes_lies_along_them():
    x = draw_normal((4, 4))
    scale = draw_normal(4)
    assert_close(ln.layer_norm(x, scale, axis=0), apply_formula(x, scale, axis=0))


def test_the_gradient_of_a_repeated_parameter_is_summed_in_float32(implementation):
    x = draw_normal((3, 2, 64), jnp.bfloat16)
    dy = np.zeros((3, 2, 64), jnp.bfloat16)
    dy[0, 0] = 256
    dy[0, 1] = 1  # bfloat16 cannot represent the sum so far, 257.
    dy[1, 0] = -256
    layer = partial(ln.layer_norm, x, x[:, :1], implementation=implementation)
    np.testing.assert_array_equal(jax.vjp(layer, x[0, 0])[1](dy)[0], np.ones(64))


def test_a_small_offset_from_one_is_not_rounded_away(implementation):
    options = {"scale_offset": 1.0, "implementation": implementation}
    scale = jnp.full(64, 0.002, jnp.bfloat16)
    assert_close(ln.layer_norm(X, scale, **options), apply_formula(X) * (1 + float(scale[0])))
    assert_close(ln.layer_norm(X, **options), apply_formula(X))


def test_an_unfused_activation(implementation):
    arguments = [X, *draw_parameters([(64,)] * 2)]
    assert_matches_formula(
        run_step, arguments, implementation, activation=jnp.tanh, scale_offset=-2
    )


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
def test_activations_far_from_zero_and_at_it(activation, implementation):
    bias = np.float32([-1e30, -200, -90, 0, 20, 90, 200, 1e30] * 8)
    arguments = [X, np.zeros(64, np.float32), bias]
    actual_step = jit_transform(
        run_step, ln.layer_norm, activation=activation, implementation=implementation
    )
    expected_step = jit_transform(run_step, apply_expected, activation=activation)
    assert_allclose = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(assert_allclose, actual_step(*arguments), expected_step(*arguments))


def test_an_activation_may_close_over_a_tracer():
    def compute_sum(slope):
        return ln.layer_norm(X, activation=partial(jax.nn.leaky_relu, negative_slope=slope)).sum()

    assert_close(jax.grad(compute_sum)(0.1), jnp.minimum(apply_formula(X), 0).sum())


def compute_gradient_penalty(layer, *arguments):
    return sum((gradient**2).sum() for gradient in run_step(layer, *arguments)[1])


TRANSFORMS = {
    "jvp": lambda f, *a: jax.jvp(f, a, jax.tree.map(jnp.cos, a)),
    "grad_of_grad": lambda f, *a: jax.grad(partial(compute_gradient_penalty, f), (0, 1, 2))(*a),
    "grad_of_x": lambda f, *a: jax.grad(lambda x: (f(x, *a[1:]) * DY).sum())(a[0]),
    "vmap": lambda f, x, s, b: jax.vmap(partial(run_step, f, x))(
        *(jnp.stack([p, -p]) for p in (s, b))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_options_together_under_transforms(name):
    arguments = [X, *draw_parameters(PARAMETER_SHAPES["groups_and_heads"])]
    assert_matches_formula(TRANSFORMS[name], arguments, activation=jax.nn.silu, scale_offset=1.0)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_scalar_scale_under_transforms(name):
    assert_matches_formula(TRANSFORMS[name], [X, *draw_parameters([(), (5, 1, 1)])])
