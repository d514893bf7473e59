"""A fused activation equals the separate one, also where its input is not finite."""

from functools import partial

import jax
import numpy as np
import pytest
from reference import draw_normal

import jax_layernorm as ln

ACTIVATIONS = pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])


def assert_fused_equals_separate(activation, arguments, dy, **options):
    """Compares y, its tangent and the gradients, and returns the fused layer's y and dx.

    `arguments` are x, scale and bias. `dy` and its first two rows also serve as their tangents.
    """
    apply_fused = partial(ln.layer_norm, activation=activation, **options)

    def apply_separate(*arguments):
        return activation(ln.layer_norm(*arguments, **options))

    @partial(jax.jit, static_argnums=0)
    def differentiate(layer, arguments, dy):
        training_y, pullback = jax.vjp(layer, *arguments)
        _, tangent = jax.jvp(layer, arguments, (dy, dy[0], dy[1]))
        return layer(*arguments), training_y, tangent, pullback(dy)

    actual = differentiate(apply_fused, arguments, dy)
    expected = differentiate(apply_separate, arguments, dy)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), actual, expected)
    y, _, _, (dx, _, _) = jax.device_get(actual)
    return y, dx


@ACTIVATIONS
def test_a_bias_that_is_not_finite(activation, implementation):
    bias = np.float32([-np.inf, np.inf, np.nan, *draw_normal(61)])
    arguments = draw_normal((3, 64)), draw_normal(64, seed=1), bias
    dy = draw_normal((3, 64), seed=2)
    y, dx = assert_fused_equals_separate(activation, arguments, dy, implementation=implementation)
    if activation is jax.nn.relu:
        np.testing.assert_array_equal(y[0, :3], [0, np.inf, np.nan])
        assert np.isfinite(dx).all()


def test_relu_stops_a_cotangent_that_is_not_finite(implementation):
    bias = np.float32([-100, -100, *draw_normal(62)])
    dy = draw_normal((3, 64), seed=2)
    dy[:, :2] = np.inf, np.nan
    layer = partial(ln.layer_norm, activation=jax.nn.relu, implementation=implementation)
    _, pullback = jax.vjp(layer, draw_normal((3, 64)), np.ones_like(bias), bias)
    assert all(np.isfinite(gradient).all() for gradient in pullback(dy))


@ACTIVATIONS
@pytest.mark.no_gpu_kernel("mask must be None")
def test_masked_padding_that_overflows(activation, implementation):
    x = draw_normal((3, 64))
    x[:, :5] = -3e38, 3e38, -np.inf, np.inf, np.nan
    mask = np.arange(64) >= 5
    arguments = x, np.full(64, 8, np.float32), draw_normal(64, seed=1)
    dy = draw_normal(x.shape, seed=2) * mask[None]
    y, dx = assert_fused_equals_separate(
        activation, arguments, dy, mask=mask, implementation=implementation
    )
    assert np.isfinite(dx).all()
    if activation is jax.nn.relu:
        np.testing.assert_array_equal(y[0, :4], [0, np.inf, 0, np.inf])
