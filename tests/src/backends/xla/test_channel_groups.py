"""The arrangement of channels-last group norms for a GPU, run on the CPU."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_trees_close, draw_normal

import jax_layernorm as ln
from jax_layernorm._src.backends.xla import channel_groups

pytestmark = pytest.mark.parametrize("implementation", ["xla_for_cuda"], indirect=True)


def run_training_step(layer, implementation, arguments):
    outputs, pullback = jax.vjp(partial(layer, implementation=implementation), *arguments)
    return outputs, pullback(jax.tree.map(jnp.cos, outputs))


def assert_equals_xla_on_cpu(layer, implementation, *arguments):
    compute_gradients = mock.Mock(wraps=channel_groups.compute_group_norm_gradients)
    with mock.patch.object(channel_groups, "compute_group_norm_gradients", compute_gradients):
        actual = jax.jit(partial(run_training_step, layer, implementation))(arguments)
    assert compute_gradients.called
    assert_trees_close(actual, jax.jit(partial(run_training_step, layer, "xla"))(arguments))


@pytest.mark.parametrize(
    ("shape", "parameter_shapes", "options"),
    [
        ((2, 8, 12, 3, 5), [(3, 5), (3, 5)], {"activation": jax.nn.silu, "scale_offset": 1.0}),
        ((1, 37, 4, 1), [(4, 1)], {}),
        ((2, 600, 2, 3), [], {}),
        ((2, 3, 2, 3), [(2, 1, 2, 3), ()], {"center": False}),
    ],
)
def test_values_and_gradients(shape, parameter_shapes, options, implementation):
    axes = (*range(1, len(shape) - 2), -1)
    parameters = [
        draw_normal((1,) * (len(shape) - len(parameter_shape)) + parameter_shape, seed=index + 1)
        for index, parameter_shape in enumerate(parameter_shapes)
    ]
    layer = partial(ln.layer_norm, axis=axes, **options)
    assert_equals_xla_on_cpu(layer, implementation, 1000 + draw_normal(shape), *parameters)


def test_an_instance_norm_takes_the_same_route(implementation):
    scale = draw_normal((1, 1, 1, 6), seed=1)
    layer = partial(ln.layer_norm, axis=(1, 2))
    assert_equals_xla_on_cpu(layer, implementation, 1000 + draw_normal((2, 5, 8, 6)), scale, -scale)


def test_a_residual_and_the_gradient_of_epsilon(implementation):
    def apply_layer(x, residual, epsilon, implementation):
        options = {"axis": (1, 3), "epsilon": epsilon, "implementation": implementation}
        return ln.add_layer_norm(x, residual, **options)

    x = draw_normal((2, 9, 4, 3))
    assert_equals_xla_on_cpu(apply_layer, implementation, x, x[::-1], np.float32(0.5))


def test_per_example_cotangents(implementation):
    x = draw_normal((2, 3, 2, 2))
    scale = draw_normal((1, 1, 2, 2), seed=1)

    def compute_jacobians(implementation):
        layer = partial(ln.layer_norm, axis=(1, 3), implementation=implementation)
        return jax.jit(jax.jacrev(layer, (0, 1)))(x, scale)

    assert_trees_close(compute_jacobians(implementation), compute_jacobians("xla"))


@pytest.mark.regression
@pytest.mark.parametrize("axis", [(1, 3), (1, 2)], ids=["groups", "instances"])
@pytest.mark.parametrize(
    "in_axes", [(0, None, None), (None, 0, None), (0, 0, None), (0, None, 0), (None, None, 0)]
)
def test_operands_that_vmap_does_not_map(in_axes, axis, implementation):
    shapes = [(2, 3, 2, 4), (1, 1, 2, 4) if axis == (1, 3) else (1, 1, 1, 4), (2, 3, 2, 4)]
    arguments = [
        draw_normal(shape if mapped_axis is None else (5, *shape), seed=seed)
        for seed, (shape, mapped_axis) in enumerate(zip(shapes, in_axes, strict=True))
    ]

    def compute_gradients(implementation, x, scale, dy):
        layer = partial(ln.layer_norm, axis=axis, implementation=implementation)
        return jax.vjp(layer, x, scale, scale)[1](dy)

    actual, expected = (
        jax.jit(jax.vmap(partial(compute_gradients, name), in_axes))(*arguments)
        for name in (implementation, "xla")
    )
    assert_trees_close(actual, expected)
