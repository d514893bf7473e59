"""Several CPU devices give the one-device result, keep the sharding and gather nothing."""

import re
import socket
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from processes import read_stdout, start_script
from reference import apply_formula, assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu", "unoptimized")

X = draw_normal((4, 8, 32))
SCALE = draw_normal(32, seed=1)
BIAS = draw_normal(32, seed=2)
SPECS = {
    "replicated": P(),
    "batch": P(("a", "b")),
    "sequence": P(None, "a"),
    "batch_and_sequence": P("a", "b"),
    "features": P(None, None, "b"),
    "batch_and_features": P("a", None, "b"),
}
AUTO = (AxisType.Auto,) * 2
EXPLICIT = (AxisType.Explicit,) * 2


def create_mesh(axis_types=EXPLICIT):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types, devices=jax.devices("cpu"))


@cache
def differentiate(layer):
    def compute_loss(*arguments):
        y = layer(*arguments)
        return jnp.sin(y).sum(), y

    def run_step(*arguments):
        gradients, y = jax.grad(compute_loss, (0, 1, 2), has_aux=True)(*arguments)
        return y, *gradients

    return jax.jit(run_step)


@cache
def compute_expected():
    return jax.device_get(differentiate(apply_formula)(X, SCALE, BIAS))


def apply_with_residual(x, scale, bias):
    return ln.add_layer_norm(x / 4, x * 0.75, scale, bias)[0]


def assert_sharded_step(layer, mesh, spec, uses_kernel, statistic_shape="[24],8,2"):
    """Checks the values and shardings of y and the gradients, and which back end computed them.

    XLA may gather only parameters, and per-shard statistics whose shape matches `statistic_shape`.
    """
    x = jax.device_put(X, NamedSharding(mesh, spec))
    program = differentiate(layer)
    results = program(x, SCALE, BIAS)
    assert_trees_close(results, compute_expected())
    assert all(result.sharding.is_equivalent_to(x.sharding, 3) for result in results[:2])
    text = program.lower(x, SCALE, BIAS).compile().as_text()
    gathers = [line for line in text.splitlines() if " all-gather(" in line or "all-to-all" in line]
    allowed_pattern = rf"= f32\[((1,)*32|{statistic_shape})\]"
    assert all(re.search(allowed_pattern, line) for line in gathers), gathers
    assert count_kernel_calls(program, x, SCALE, BIAS) == (uses_kernel, uses_kernel)


@pytest.mark.parametrize("name", SPECS)
def test_auto_axes(name):
    assert_sharded_step(
        ln.layer_norm, create_mesh(AUTO), SPECS[name], uses_kernel="features" not in name
    )


@pytest.mark.parametrize("layer", [ln.layer_norm, apply_with_residual])
@pytest.mark.parametrize("name", SPECS)
def test_explicit_axes(name, layer):
    with jax.set_mesh(mesh := create_mesh()):
        assert_sharded_step(layer, mesh, SPECS[name], uses_kernel="features" not in name)


def test_explicit_axes_without_a_context_mesh():
    x = jax.device_put(X, NamedSharding(create_mesh(), SPECS["sequence"]))
    y = ln.layer_norm(x, SCALE, BIAS)
    assert_trees_close(y, apply_formula(X, SCALE, BIAS))
    assert y.sharding.is_equivalent_to(x.sharding, 3)


@pytest.mark.parametrize("name", ["batch_and_sequence", "batch_and_features"])
def test_vmap_over_an_explicit_axis(name):
    with jax.set_mesh(mesh := create_mesh()):
        layer = jax.vmap(ln.layer_norm, (0, None, None))
        assert_sharded_step(layer, mesh, SPECS[name], uses_kernel="features" not in name)


@pytest.mark.parametrize("name", ["batch", "batch_and_features"])
def test_per_example_gradients_with_parameters_made_before_the_mesh(name):
    def differentiate_per_example(layer):
        return jax.jit(jax.vmap(jax.grad(lambda p, x: jnp.sin(layer(x, *p)).sum()), (None, 0)))

    params = jax.device_put((SCALE, BIAS))
    expected = differentiate_per_example(apply_formula)(params, X)
    with jax.set_mesh(create_mesh()):
        actual = differentiate_per_example(ln.layer_norm)(params, jax.device_put(X, SPECS[name]))
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("specs", [(P(), P("a")), (P("a"), P()), (P("a"), P(None, "b"))], ids=str)
def test_residual_out_is_sharded_like_x_plus_residual(specs):
    with jax.set_mesh(create_mesh()):
        x, residual = (jax.device_put(X, spec) for spec in specs)
        y, residual_out = ln.add_layer_norm(x, residual, SCALE)
        assert jax.typeof(y) == jax.typeof(residual_out) == jax.typeof(x + residual)
    assert_trees_close((y, residual_out), (apply_formula(2 * X, SCALE), 2 * X))


def apply_broadcast_formula(x, scale, bias):
    return apply_formula(x) * jnp.broadcast_to(scale, x.shape) + jnp.broadcast_to(bias, x.shape)


@pytest.mark.parametrize("name", ["batch_and_sequence", "batch_and_features"])
@pytest.mark.parametrize(
    "shapes", [((4, 1, 32), (32,)), ((8, 32), (4, 1, 32)), ((), (4, 1, 1))], ids=str
)
def test_broadcast_parameters_on_an_explicit_mesh(shapes, name):
    parameters = [draw_normal(shape) for shape in shapes]
    expected = differentiate(apply_broadcast_formula)(X, *parameters)
    with jax.set_mesh(create_mesh()):
        actual = differentiate(ln.layer_norm)(jax.device_put(X, SPECS[name]), *parameters)
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("name", ["batch", "features", "batch_and_features"])
@pytest.mark.parametrize("axis_types", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("implementation", ["xla_for_cuda", "xla_for_tpu"], indirect=True)
def test_the_forms_for_accelerators_gather_nothing(implementation, axis_types, name):
    layer = partial(ln.layer_norm, implementation=implementation)
    with jax.set_mesh(mesh := create_mesh(axis_types)):
        assert_sharded_step(layer, mesh, SPECS[name], uses_kernel=False)


def test_an_array_epsilon_may_be_on_another_device():
    x = jax.device_put(X, NamedSharding(create_mesh(), SPECS["batch"]))
    for epsilon in (jnp.float32(0.5), jax.device_put(0.5, jax.devices("cpu")[1])):
        assert_trees_close(ln.layer_norm(x, epsilon=epsilon), apply_formula(X, epsilon=0.5))


@pytest.mark.parametrize("axis_types", [EXPLICIT, (AxisType.Explicit, AxisType.Auto)], ids=str)
def test_a_mesh_axis_of_size_one_splits_nothing(axis_types):
    mesh = jax.make_mesh((4, 1), ("a", "b"), axis_types, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        assert_sharded_step(ln.layer_norm, mesh, SPECS["batch_and_features"], uses_kernel=True)


def test_mixed_axis_types_without_a_context_mesh():
    mesh = create_mesh((AxisType.Explicit, AxisType.Auto))
    x = jax.device_put(X, NamedSharding(mesh, SPECS["batch_and_sequence"]))
    assert_trees_close(ln.layer_norm(x, SCALE, BIAS), apply_formula(X, SCALE, BIAS))


@jax.jit
def run_other_modes(x, scale):
    def layer(x, scale):
        return ln.layer_norm(x, scale, epsilon=jnp.abs(scale).mean())

    masked = jax.grad(lambda x: jnp.sin(ln.layer_norm(x, scale, mask=x > -1)).sum())(x)
    return jax.jvp(layer, (x, scale), (jnp.cos(x), scale)), masked, ln.moments(x)


@pytest.mark.parametrize("name", ["batch_and_sequence", "batch_and_features"])
def test_sharded_parameters_masks_moments_and_forward_mode(name):
    expected = run_other_modes(X, SCALE)
    with jax.set_mesh(create_mesh()):
        actual = run_other_modes(jax.device_put(X, SPECS[name]), jax.device_put(SCALE, P("b")))
    assert_trees_close(actual, expected)


def test_an_ensemble_sharded_over_its_members():
    scales = draw_normal((4, 32))
    in_axes = (None, 0, 0)
    expected = differentiate(jax.vmap(apply_formula, in_axes))(X, scales, scales)
    with jax.set_mesh(create_mesh()):
        scales = jax.device_put(scales, P("a"))
        assert_trees_close(
            differentiate(jax.vmap(ln.layer_norm, in_axes))(X, scales, scales), expected
        )


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_types", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", ["batch", "sequence", "batch_and_sequence"])
def test_shard_map(name, axis_types, check_vma):
    spec = SPECS[name]
    layer = jax.shard_map(
        ln.layer_norm, in_specs=(spec, P(), P()), out_specs=spec, check_vma=check_vma
    )
    with jax.set_mesh(mesh := create_mesh(axis_types)):
        assert_sharded_step(layer, mesh, spec, uses_kernel=True)


def test_residual_out_does_not_vary_with_the_parameters():
    layer = jax.shard_map(ln.add_layer_norm, in_specs=(P(), P(), P("a")), out_specs=(P("a"), P()))
    with jax.set_mesh(create_mesh(AUTO)):
        np.testing.assert_array_equal(jax.jit(layer)(X, X, draw_normal(64))[1], X + X)


def test_shard_map_over_features_with_axis_name():
    def apply_to_shard(x, scale, bias):
        return ln.LayerNorm(axis_name="b").apply({"params": {"scale": scale, "bias": bias}}, x)

    spec = SPECS["batch_and_features"]
    with jax.set_mesh(mesh := create_mesh(AUTO)):
        layer = jax.shard_map(apply_to_shard, in_specs=(spec, P("b"), P("b")), out_specs=spec)
        assert_sharded_step(layer, mesh, spec, uses_kernel=False, statistic_shape="2,5,2,8")


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.optimized
def test_parameter_gradients_cross_devices_in_float32(is_manual):
    x = X.astype(jnp.bfloat16)
    parameter = SCALE.astype(jnp.bfloat16)
    spec = SPECS["batch"]
    layer = ln.layer_norm
    if is_manual:
        layer = jax.shard_map(layer, in_specs=(spec, P(), P()), out_specs=spec)
    dy = np.zeros_like(x)
    dy[:, 0] = np.array([256, 1, -256, 0])[:, None]
    dy[0, 1] = 1  # The first device's partial sum is 257, which bfloat16 cannot represent.
    with jax.set_mesh(create_mesh()):
        _, pullback = jax.vjp(layer, jax.device_put(x, spec), parameter, parameter)
        np.testing.assert_array_equal(pullback(jax.device_put(dy, spec))[2], np.full(32, 2))


@pytest.mark.slow
def test_second_order_under_explicit_axes():
    def differentiate_penalty(layer):
        return jax.jit(jax.grad(lambda *a: (differentiate(layer)(*a)[1] ** 2).sum(), (0, 1, 2)))

    expected = differentiate_penalty(apply_formula)(X, SCALE, BIAS)
    with jax.set_mesh(create_mesh()):
        for spec in SPECS.values():
            actual = differentiate_penalty(ln.layer_norm)(jax.device_put(X, spec), SCALE, BIAS)
            assert_trees_close(actual, expected, 1e-4)


def test_pmap():
    mapped = jax.pmap(
        differentiate(ln.layer_norm), in_axes=(0, None, None), devices=jax.devices("cpu")
    )
    expected = jax.vmap(differentiate(apply_formula), (0, None, None))(X, SCALE, BIAS)
    assert_trees_close(mapped(X, SCALE, BIAS), expected)
    assert "jax_layernorm_backward" in mapped.lower(X, SCALE, BIAS).as_text()


@pytest.mark.slow
def test_a_data_parallel_step_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    for process in [start_script("train_in_two_processes.py", address, rank) for rank in range(2)]:
        assert read_stdout(process).endswith("agreed on 2")
