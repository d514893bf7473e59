"""A sample that is split along mapped axes gives the same results as the whole sample."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import assert_close, assert_trees_close, draw_normal, mlpack

import jax_layernorm as ln

# The two leading axes are mapped. With the last axis, they make up one sample of four parts.
X, DY = draw_normal((2, 2, 2, 3, 16))
PART_NUMBER = np.float32([[1, 2], [3, 4]])[..., None, None]
INPUTS = {
    "plain": X,
    "offset": 1e5 + X,
    "huge": 1e30 * X,
    "tiny": 1e-30 * X,
    "constant": np.full_like(X, 1234.567),
    "constant parts": 1e6 + PART_NUMBER + 0 * X,
    "parts far apart": np.float32(3e37) * (PART_NUMBER - 2.5) + 1e30 * X,
    "parts of different magnitudes": X * np.float32(1e9) ** PART_NUMBER * np.float32(1e-12),
    "integers": np.int32(2**30 + 4 * X.astype(float)),
}
MASKS = {
    "no mask": None,
    "random": draw_normal(X.shape, seed=1) > 0,
    "an empty part and an empty sample": np.broadcast_to(
        (PART_NUMBER > 1) & (np.arange(3) > 0)[:, None], X.shape
    ),
}


def create_module(**options):
    """Returns a LayerNorm without parameters, whose samples are split along the axis "i"."""
    return ln.LayerNorm(use_scale=False, use_bias=False, axis_name="i", **options)


def create_mesh():
    return jax.make_mesh((4,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))


def apply_with_split_features(module, x, mask=None):
    """Applies `module`, which has no parameters, with the last axis split over four devices."""

    def apply_to_shard(x, mask):
        return module.apply({}, x, mask=mask)

    spec = P(None, "i")
    return jax.shard_map(apply_to_shard, mesh=create_mesh(), in_specs=spec, out_specs=spec)(x, mask)


@pytest.mark.parametrize("module_type", [ln.LayerNorm, ln.RMSNorm])
@pytest.mark.parametrize("mask_name", MASKS)
def test_hard_inputs(mask_name, module_type):
    mask = MASKS[mask_name]
    is_kept = True if mask is None else mask

    def apply_to_part(x, mask):
        module = module_type(1e-37, use_scale=False, axis_name=("i", "j"))
        return module.init_with_output(jax.random.key(0), x, mask=mask)[0]

    def apply_split(x):
        return jax.vmap(jax.vmap(apply_to_part, axis_name="j"), axis_name="i")(x, mask)

    def apply_whole(x):
        options = {"epsilon": 1e-37, "center": module_type is ln.LayerNorm, "implementation": "xla"}
        return ln.layer_norm(x, axis=(0, 1, 3), mask=mask, **options)

    @partial(jax.jit, static_argnums=0)
    def run_step(layer, x):
        y, pullback = jax.vjp(lambda x: jnp.where(is_kept, layer(x), 0), x)
        return [y] if x.dtype == np.int32 else [y, *pullback(1e3 * DY)]

    for name, x in INPUTS.items():
        x = x if name == "integers" else np.where(is_kept, x, np.nan)
        pairs = zip(run_step(apply_split, x), run_step(apply_whole, x), strict=True)
        for actual, expected in pairs:
            assert_close(actual, expected, name=name)


@pytest.mark.regression
@pytest.mark.parametrize("activation", [jax.nn.silu, jax.nn.gelu], ids=["fused", "unfused"])
@pytest.mark.usefixtures("unoptimized")
def test_no_masked_value_changes_a_gradient(activation):
    module = ln.LayerNorm(axis_name="i", activation=activation)
    params = {"scale": np.float32([2, 2]), "bias": np.float32([0, 0])}
    mask = np.array([[True, True], [True, False]])

    def apply_to_part(params, x, mask):
        return jnp.where(mask, module.apply({"params": params}, x, mask=mask), 0)

    @jax.jit
    @partial(jax.grad, argnums=(0, 1))
    def compute_gradients(params, x):
        y = jax.vmap(apply_to_part, (None, 0, 0), axis_name="i")(params, x, mask)
        return (y * np.float32([[1, 2], [3, 4]])).sum()

    expected = compute_gradients(params, np.float32([[0, 1], [4, 0]]))
    limits = np.finfo(np.float32)
    for masked_value in (limits.min, limits.max, 1e20, -1e17, -np.inf, np.nan):
        actual = compute_gradients(params, np.float32([[0, 1], [4, masked_value]]))
        assert_trees_close(actual, expected, 0)
    if activation is jax.nn.silu:
        np.testing.assert_allclose(expected[1], [[0.253, -0.337], [0.084, 0]], atol=1e-3)


@pytest.mark.usefixtures("unoptimized")
def test_a_fully_masked_sample_gives_the_bias():
    params = {"scale": draw_normal(16), "bias": draw_normal(16, seed=1)}
    apply_to_part = partial(ln.LayerNorm(axis_name="i").apply, mask=np.zeros(16, bool))

    @jax.jit
    def run_step(params, x):
        layer = jax.vmap(apply_to_part, (None, 0), axis_name="i")
        y, pullback = jax.vjp(layer, {"params": params}, x)
        return y, *pullback(DY)

    y, gradients, dx = run_step(params, X)
    np.testing.assert_array_equal(y, np.broadcast_to(params["bias"], X.shape))
    np.testing.assert_array_equal(dx, 0)
    np.testing.assert_array_equal(gradients["params"]["scale"], 0)
    assert_close(gradients["params"]["bias"], DY.sum((0, 1, 2)))


@pytest.mark.usefixtures("unoptimized")
def test_each_pass_takes_one_collective_outside_the_slow_path(cpu):
    layer = partial(apply_with_split_features, ln.RMSNorm(use_scale=False, axis_name="i"))
    step = jax.jit(lambda x: jax.vjp(layer, x)[1](jnp.sin(layer(x))))
    entry_computation = step.lower(draw_normal((8, 64))).compile().as_text().partition("\nENTRY")[2]
    assert len(re.findall(r" (all-gather|all-reduce|reduce-scatter)\(", entry_computation)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("implementation", ["xla", "xla_for_cuda", "reference"], indirect=True)
def test_shard_map_at_every_order(implementation, is_masked, cpu):
    x = draw_normal((6, 64)) + np.float32([[0], [0], [0], [0], [1e5], [-1e3]])
    mask = draw_normal(x.shape, seed=1) > -1 if is_masked else None
    module = create_module(implementation=implementation)
    apply_split = partial(apply_with_split_features, module, mask=mask)
    apply_whole = partial(ln.layer_norm, mask=mask, implementation="xla")

    @partial(jax.jit, static_argnums=0)
    def differentiate_twice(layer, x):
        compute_gradient = jax.grad(lambda x: jnp.sin(layer(x)).sum())
        return layer(x), jax.jvp(compute_gradient, (x,), (jnp.cos(x),))

    jaxpr = str(jax.make_jaxpr(jax.grad(lambda x: apply_split(x).sum()))(x))
    assert ("layer_norm_backward" in jaxpr) == (implementation != "reference")
    expected = differentiate_twice(apply_whole, x)
    assert_trees_close(differentiate_twice(apply_split, x), expected, 1e-4)


def test_a_replicated_input_gives_a_replicated_result(cpu):
    apply_module = partial(create_module().apply, {})
    layer = jax.shard_map(apply_module, mesh=create_mesh(), in_specs=P(), out_specs=P())
    assert_close(jax.jit(layer)(X), ln.layer_norm(X))


@pytest.mark.parametrize("module_type", [ln.LayerNorm, ln.RMSNorm])
@pytest.mark.usefixtures("unoptimized")
def test_groups_of_unequal_sizes(module_type):
    groups = [[0, 1], [2]]
    module = module_type(1e-6, axis_name="i", axis_index_groups=groups)

    def run_step(x, dy):
        y, pullback = jax.vjp(partial(module.apply, {"params": ln.init(16)}), x)
        return y, *pullback(dy)

    x, dy = draw_normal((2, 3, 5, 16))
    y, dx = jax.device_get(jax.pmap(run_step, "i", devices=jax.devices("cpu")[:3])(x, dy))
    options = {"axis": (0, 2), "epsilon": 1e-6, "center": module_type is ln.LayerNorm}
    for group in groups:
        ones = np.ones((len(group), 16))
        expected_y, expected_dx, *_ = mlpack(x[group], ones, 0 * ones, dy[group], **options)
        assert_close(y[group], expected_y)
        assert_close(dx[group], expected_dx)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_gradient_of_16_bit_input(dtype):
    x, dy = draw_normal((2, 2, 3, 16), dtype)
    _, pullback = jax.vjp(jax.vmap(partial(create_module().apply, {}), axis_name="i"), x)
    ones = np.ones((2, 16))
    assert_close(pullback(dy)[0], mlpack(x, ones, ones, dy, axis=(0, 2))[1])


def test_the_offset_of_a_direction_changes_nothing():
    layer = jax.vmap(partial(create_module().apply, {}), axis_name="i")

    @jax.jit
    def differentiate(direction):
        def compute_tangent(x):
            return jax.jvp(layer, (x,), (direction,))[1]

        return jax.jvp(compute_tangent, (X,), (direction,))

    direction = np.round(4 * DY)
    assert_trees_close(differentiate(direction + np.float32(1e5)), differentiate(direction))
