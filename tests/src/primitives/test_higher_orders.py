"""Derivatives of every order equal those of the plain formula in float64."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import apply_formula, assert_close, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.no_gpu_kernel("it has no kernel for higher derivatives")


def make_jvp(function, direction):
    return lambda x: jax.jvp(function, (x,), (direction.astype(x.dtype),))[1]


def make_vjp(function, direction):
    return lambda x: jax.vjp(function, x)[1](direction.astype(x.dtype))[0]


@cache
def jit_formula(transform, **options):
    """Tests that pass the same `transform` and `options` share the compiled program."""
    return jax.jit(transform(partial(apply_formula, **options)))


def assert_matches_formula(transform, x, implementation, tolerance=2e-5, **options):
    ours = partial(ln.layer_norm, implementation=implementation, **options)
    with jax.enable_x64(x.dtype == np.float64):
        actual = jax.jit(transform(ours))(x)
    with jax.enable_x64(True):
        expected = jit_formula(transform, **options)(np.float64(x))
    assert_close(actual, expected, tolerance)


@cache
def nest_derivatives(modes, shape, magnitude=1.0):
    """Returns a transform that differentiates once for each letter of `modes`.

    "f" is forward mode and "r" is reverse mode. The directions have a mean that is not zero.
    """

    def transform(function):
        for seed, mode in enumerate(modes):
            direction = np.float32(magnitude * (0.5 + draw_normal(shape, seed=seed + 1)))
            function = {"f": make_jvp, "r": make_vjp}[mode](function, direction)
        return function

    return transform


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("modes", ["f", "rf", "fr", "fff", "rfr", "rrr", "rfrf"])
@pytest.mark.usefixtures("unoptimized")
def test_each_order(modes, center, implementation):
    assert_matches_formula(
        nest_derivatives(modes, (5, 37)), 1 + draw_normal((5, 37)), implementation, center=center
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2,), 0), ((9, 3), -1), ((3001, 64), -1), ((1, 300_001), -1), ((3, 45, 7), 1), ((0, 9), -1)],
    ids=str,
)
@pytest.mark.usefixtures("unoptimized")
def test_shapes(shape, axis, implementation):
    assert_matches_formula(
        nest_derivatives("rf", shape),
        draw_normal(shape),
        implementation,
        1e-4,
        axis=axis,
        epsilon=0.1,
    )


@pytest.mark.parametrize(("offset", "magnitude"), [(1e4, 1), (0, 1e25), (0, 1e-25)])
def test_hard_inputs(offset, magnitude, implementation):
    x = np.float32(offset + magnitude * draw_normal((5, 37)))
    assert_matches_formula(
        nest_derivatives("fff", x.shape, magnitude), x, implementation, epsilon=0
    )


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("modes", ["f", "ff", "fff", "fr", "ffff"])
def test_the_offset_of_a_direction_changes_nothing(modes, masked, implementation):
    shape = (5, 37)
    mask = draw_normal(shape, seed=9) > -1 if masked else None
    layer = partial(ln.layer_norm, mask=mask, implementation=implementation)

    @jax.jit
    def differentiate(x, directions, offset):
        function = layer
        for mode, direction in zip(modes, directions, strict=False):
            if mode == "f":
                function = make_jvp(function, direction + offset)
            else:
                function = make_vjp(function, direction)
        return function(x)

    directions = np.round(4 * draw_normal((4, *shape), seed=1))  # Adding an offset is then exact.
    directions[:, 0] = np.arange(37) == 0
    expected = differentiate(draw_normal(shape), directions, 0.0)
    for offset in (1e4, -1e6):
        assert_close(differentiate(draw_normal(shape), directions, offset), expected)


def test_a_second_derivative_along_an_offset_direction(implementation):
    layer = partial(ln.layer_norm, implementation=implementation)
    direction = np.float32([1e4 + 1, 1e4, 1e4, 1e4])
    second = make_jvp(make_jvp(layer, direction), direction)(np.float32([1, 2, 4, 8]))
    assert abs(np.asarray(second)[0] - 0.0521) < 1e-4


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.usefixtures("unoptimized")
def test_a_hessian_needs_no_implicit_promotion(center, implementation):
    with jax.numpy_dtype_promotion("strict"):
        assert_matches_formula(jax.hessian, draw_normal(6), implementation, center=center)


def test_float64(implementation):
    assert_matches_formula(
        nest_derivatives("rfr", (5, 37)), draw_normal((5, 37), np.float64), implementation, 1e-12
    )


def make_laplacian_gradient(layer):
    def compute_laplacian(point):
        return jnp.trace(jax.hessian(lambda z: jnp.sin(layer(jnp.tanh(z))).sum())(point))

    return jax.grad(lambda x: jnp.sum(jax.vmap(compute_laplacian)(x) ** 2))


@pytest.mark.usefixtures("unoptimized")
def test_directions_that_are_mapped_over_different_axes(implementation):
    assert_matches_formula(make_laplacian_gradient, draw_normal((11, 6)), implementation, 1e-4)


@pytest.mark.parametrize("linear_index", [0, 1])
@pytest.mark.usefixtures("unoptimized")
def test_a_second_derivative_transposes_in_either_direction(linear_index, implementation):
    u, v = draw_normal((2, 5, 37), seed=1)

    def transform(layer):
        def compute_second(x, w):
            first, last = [(w, u), (u, w)][linear_index]
            return make_jvp(make_jvp(layer, first), last)(x)

        return lambda x: jax.grad(lambda w: jnp.vdot(compute_second(x, w), v))(x)

    assert_matches_formula(transform, draw_normal((5, 37)), implementation)


def test_on_cpu_the_statistics_are_taken_once_and_nothing_branches(cpu):
    step = jax.jit(nest_derivatives("rfr", (5, 37))(ln.layer_norm))
    text = step.lower(draw_normal((5, 37))).compile().as_text()
    assert text.count('custom_call_target="jax_layernorm_forward') == 1
    assert "jax_layernorm_derivative" in text and " conditional(" not in text
