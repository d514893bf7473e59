"""A group norm equals Flax's GroupNorm under JAX's transforms, under export and on meshes."""

import math
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax import export
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu", "unoptimized")

X = draw_normal((4, 6, 2, 24))
SCALE, BIAS = draw_normal((2, 24), seed=1)
CHANNEL_SPEC = P("a", None, None, "b")


def apply_ours(x, scale, bias, group_count=4):
    return ln.group_norm(x, group_count, scale, bias)


def apply_channels_first(x, scale, bias):
    y = ln.group_norm(jnp.moveaxis(x, -1, 1), 4, scale, bias, channel_axis=1)
    return jnp.moveaxis(y, 1, -1)


def apply_flax(x, scale, bias, group_count=4):
    return nn.GroupNorm(group_count).apply({"params": {"scale": scale, "bias": bias}}, x)


def differentiate(layer):
    def run_step(*arguments):
        y, pullback = jax.vjp(layer, *arguments)
        return y, pullback(jnp.sin(y))

    return jax.jit(run_step)


@cache
def compute_expected(group_count):
    step = differentiate(partial(apply_flax, group_count=group_count))
    return jax.device_get(step(X, SCALE, BIAS))


def map_over_rows(layer):
    return differentiate(jax.vmap(layer, (1, None, None), 1))


def map_over_parameters(layer):
    def apply_ensemble(x, scale, bias):
        return jax.vmap(layer, (None, 0, None))(x, jnp.stack([scale, bias]), bias)

    return differentiate(apply_ensemble)


def compute_tangent(layer):
    return lambda *arguments: jax.jvp(layer, arguments, jax.tree.map(jnp.cos, arguments))


def compute_hessian(layer):
    return lambda x, *parameters: jax.hessian(lambda *a: jnp.sin(layer(*a)).sum(), (0, 1))(
        x[:1, :1], *parameters
    )


@pytest.mark.parametrize("layer", [apply_ours, apply_channels_first])
@pytest.mark.parametrize(
    "transform", [map_over_rows, map_over_parameters, compute_tangent, compute_hessian]
)
def test_transforms(transform, layer):
    actual = jax.jit(transform(layer))(X, SCALE, BIAS)
    assert_trees_close(actual, jax.jit(transform(apply_flax))(X, SCALE, BIAS), 1e-4)


def test_export_with_every_size_symbolic():
    specs = export.symbolic_args_specs((X, SCALE, BIAS), ("b, h, w, 4*c", "4*c", "4*c"))
    exported = export.export(differentiate(apply_ours), platforms=("cpu", "cuda", "tpu"))(*specs)
    assert_trees_close(exported.call(X, SCALE, BIAS), compute_expected(4))


def create_mesh(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("spec", "group_count", "kernel_count"),
    [(P("a"), 4, 1), (P("a", "b"), 4, 0), (CHANNEL_SPEC, 4, 1), (CHANNEL_SPEC, 1, 0)],
    ids=["batch", "pixels", "whole groups", "one group"],
)
def test_a_mesh_keeps_the_sharding_and_gathers_only_parameters(
    spec, group_count, kernel_count, axis_type
):
    expected = compute_expected(group_count)
    step = differentiate(partial(apply_ours, group_count=group_count))
    with jax.set_mesh(create_mesh(axis_type)):
        arguments = jax.device_put(X, spec), SCALE, BIAS
        y, gradients = step(*arguments)
        assert count_kernel_calls(step, *arguments) == (kernel_count, kernel_count)
        text = step.lower(*arguments).compile().as_text()
    assert_trees_close((y, gradients), expected)
    assert y.sharding.is_equivalent_to(arguments[0].sharding, X.ndim)
    for shape in re.findall(r"f32\[([\d,]*)\]\S* all-gather\(", text):
        assert math.prod(map(int, shape.split(","))) == SCALE.size


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mesh_axis_that_does_not_divide_the_groups(axis_type):
    expected = compute_expected(3)
    step = differentiate(partial(apply_ours, group_count=3))
    with jax.set_mesh(create_mesh(axis_type)):
        assert_trees_close(step(jax.device_put(X, CHANNEL_SPEC), SCALE, BIAS), expected)


def apply_with_axis_name(x, scale, bias):
    return ln.GroupNorm(4, axis_name="b").apply({"params": {"scale": scale, "bias": bias}}, x)


@pytest.mark.parametrize(
    ("layer", "spec", "parameter_spec"),
    [
        (apply_ours, P("a"), P()),
        (apply_with_axis_name, P("a", "b"), P()),
        (partial(apply_ours, group_count=2), CHANNEL_SPEC, P("b")),
    ],
    ids=["batch", "pixels", "channels"],
)
def test_shard_map(layer, spec, parameter_spec):
    expected = compute_expected(4)
    specs = (spec, parameter_spec, parameter_spec)
    step = differentiate(jax.shard_map(layer, in_specs=specs, out_specs=spec))
    with jax.set_mesh(create_mesh(AxisType.Explicit)):
        assert_trees_close(step(*jax.device_put((X, SCALE, BIAS), specs)), expected)
