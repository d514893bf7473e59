"""A sample that is split along mapped axes gives what it gives whole."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import assert_close, assert_trees_close, draw_normal, mlpack

import jax_layernorm as ln

X, DY = draw_normal((2, 2, 2, 3, 16))  # the two leading axes and the last make up a sample
PART = np.float32([[1, 2], [3, 4]])[..., None, None]
INPUTS = {
    "plain": X,
    "offset": 1e5 + X,
    "huge": 1e30 * X,
    "tiny": 1e-30 * X,
    "constant": np.full_like(X, 1234.567),
    "constant parts": 1e6 + PART + 0 * X,
    "parts far apart": np.float32(3e37) * (PART - 2.5) + 1e30 * X,
    "parts of other sizes": X * np.float32(1e9) ** PART * np.float32(1e-12),
    "integers": np.int32(2**30 + 4 * X.astype(float)),
}
MASKS = {
    "whole": np.ones(X.shape, bool),
    "drawn": draw_normal(X.shape, seed=1) > 0,
    "an empty part and an empty sample": (PART > 1) & (np.arange(3) > 0)[:, None] & (X == X),
}


@pytest.mark.parametrize("norm", [ln.LayerNorm, ln.RMSNorm])
@pytest.mark.parametrize("mask", MASKS)
def test_hard_inputs(mask, norm):
    is_masked, mask = mask != "whole", MASKS[mask]

    def part(x, mask):
        module = norm(1e-37, use_scale=False, axis_name=("i", "j"))
        return module.init_with_output(jax.random.key(0), x, mask=mask if is_masked else None)[0]

    def split(x):
        return jax.vmap(jax.vmap(part, axis_name="j"), axis_name="i")(x, mask)

    def whole(x):
        options = {"epsilon": 1e-37, "center": norm is ln.LayerNorm, "implementation": "xla"}
        return ln.layer_norm(x, axis=(0, 1, 3), mask=mask, **options)

    def step(layer, x):
        y, pullback = jax.vjp(lambda x: jnp.where(mask, layer(x), 0), x)
        return [y, *pullback(1e3 * DY)][: 1 if x.dtype == np.int32 else 2]

    step = jax.jit(step, static_argnums=0)
    for name, x in INPUTS.items():
        x = x if name == "integers" else np.where(mask, x, np.nan)
        for actual, expected in zip(step(split, x), step(whole, x), strict=True):
            assert_close(actual, expected, name=name)


def split_features(module):
    """`module` without parameters, as a function of x and a mask, over four devices."""
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))
    spec = P(None, "i")

    def apply_module(x, mask):
        return module.apply({}, x, mask=mask)

    return jax.shard_map(apply_module, mesh=mesh, in_specs=spec, out_specs=spec)


@pytest.mark.usefixtures("unoptimized")
def test_each_pass_takes_one_collective_outside_the_slow_path(cpu):
    def layer(x):
        return split_features(ln.RMSNorm(use_scale=False, axis_name="i"))(x, None)

    step = jax.jit(lambda x: jax.vjp(layer, x)[1](jnp.sin(layer(x))))
    text = step.lower(draw_normal((8, 64))).compile().as_text().partition("\nENTRY")[2]
    assert len(re.findall(r" (all-gather|all-reduce|reduce-scatter)\(", text)) == 2


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("implementation", ["xla", "xla_for_cuda"], indirect=True)
def test_shard_map_runs_the_primitives_at_every_order(implementation, masked, cpu):
    options = {"use_scale": False, "use_bias": False, "implementation": implementation}
    x = draw_normal((6, 64)) + np.float32([[0], [0], [0], [0], [1e5], [-1e3]])
    mask = draw_normal(x.shape, seed=1) > -1 if masked else None

    def differentiate(layer):
        gradient = jax.grad(lambda x: jnp.sin(layer(x)).sum())
        return jax.jit(lambda x: (layer(x), jax.jvp(gradient, (x,), (jnp.cos(x),))))

    def split(x):
        return split_features(ln.LayerNorm(axis_name="i", **options))(x, mask)

    assert "layer_norm_backward" in str(jax.make_jaxpr(jax.grad(lambda x: split(x).sum()))(x))
    whole = partial(ln.layer_norm, mask=mask, implementation="xla")
    assert_trees_close(differentiate(split)(x), differentiate(whole)(x), 1e-4)


def test_a_replicated_input_gives_a_replicated_result(cpu):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))
    module = ln.LayerNorm(use_scale=False, use_bias=False, axis_name="i")
    layer = jax.shard_map(lambda x: module.apply({}, x), mesh=mesh, in_specs=P(), out_specs=P())
    assert_close(jax.jit(layer)(X), ln.layer_norm(X))


@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
@pytest.mark.usefixtures("unoptimized")
def test_groups_of_unequal_sizes(norm):
    def run_library(library):
        module = getattr(library, norm)(1e-6, axis_name="i", axis_index_groups=[[0, 1], [2]])
        layer = partial(module.apply, {"params": ln.init(16)})

        def step(x, dy):
            y, pullback = jax.vjp(layer, x)
            return y, pullback(dy)

        return jax.pmap(step, "i", devices=jax.devices("cpu")[:3])(*draw_normal((2, 3, 5, 16)))

    assert_trees_close(run_library(ln), run_library(nn))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_gradient_of_16_bit_input(dtype):
    module = ln.LayerNorm(use_scale=False, use_bias=False, axis_name="i")
    x, dy = draw_normal((2, 2, 3, 16), dtype)
    _, pullback = jax.vjp(jax.vmap(partial(module.apply, {}), axis_name="i"), x)
    ones = np.ones((2, 16))
    assert_close(pullback(dy)[0], mlpack(x, ones, ones, dy, axis=(0, 2))[1])


def test_the_offset_of_a_direction_changes_nothing():
    module = ln.LayerNorm(use_scale=False, use_bias=False, axis_name="i")
    layer = jax.vmap(partial(module.apply, {}), axis_name="i")

    @jax.jit
    def differentiate(direction):
        def compute_tangent(x):
            return jax.jvp(layer, (x,), (direction,))[1]

        return jax.jvp(compute_tangent, (X,), (direction,))

    direction = np.round(4 * DY)
    assert_trees_close(differentiate(direction + np.float32(1e5)), differentiate(direction))
