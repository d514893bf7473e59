"""Under Auto mesh axes the kernel runs on each shard, whatever shardings XLA selects."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from processes import run_script
from reference import (
    apply_formula,
    assert_close,
    assert_trees_close,
    count_kernel_calls,
    draw_normal,
    mlpack,
)

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu")

X = draw_normal((12, 8, 32))
SCALE = draw_normal(32, seed=1)
BIAS = draw_normal(32, seed=2)


def create_sharding(spec, shape=(2, 2)):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, ("a", "b")), spec)


@cache
def differentiate(layer):
    def run_step(*arguments):
        y, pullback = jax.vjp(layer, *arguments)
        return y, pullback(jnp.sin(y))

    return jax.jit(run_step)


def count_collectives(program, *arguments):
    """Returns the number of all-reduces, and the number of collectives that move data."""
    text = program.lower(*arguments).compile().as_text()
    names = ["all-reduce", "all-gather|all-to-all|collective-permute"]
    return [len(re.findall(rf" (?:{name})\(", text)) for name in names]


def apply_flax(x, scale, bias):
    return nn.LayerNorm(1e-8).apply({"params": {"scale": scale, "bias": bias}}, x)


@pytest.mark.parametrize(
    ("spec", "shape", "extra_reduce_count"),
    [
        (P("a"), (3, 1), 0),
        (P(("b", "a")), (2, 2), 0),
        (P("b", "a"), (2, 2), 0),
        (P("a", None, "b"), (4, 1), 0),
        (P("a", None, "b"), (2, 2), 2),
        (P(None, None, ("a", "b")), (2, 2), 2),
    ],
    ids=str,
)
@pytest.mark.usefixtures("unoptimized")
def test_values_and_collectives_beside_flax(spec, shape, extra_reduce_count):
    arguments = jax.device_put(X, create_sharding(spec, shape)), SCALE, BIAS
    ours = differentiate(ln.layer_norm)
    flax = differentiate(apply_flax)
    assert_trees_close(ours(*arguments), flax(*arguments))
    assert count_kernel_calls(ours, *arguments) == ((0, 0) if extra_reduce_count else (1, 1))
    reduce_count, gather_count = count_collectives(ours, *arguments)
    flax_reduce_count, flax_gather_count = count_collectives(flax, *arguments)
    assert reduce_count <= flax_reduce_count + extra_reduce_count
    assert gather_count <= flax_gather_count


@pytest.mark.slow
def test_any_mesh_and_spec_runs_on_shards_of_that_shape():
    assert run_script("shard_on_random_meshes.py", JAX_NUM_CPU_DEVICES=12).split() == ["True"] * 6


def compute_hessian_product(layer, x, scale, bias):
    gradient = jax.grad(lambda x: jnp.sin(layer(x, scale, bias)).sum())
    return jax.jvp(gradient, (x,), (jnp.cos(x),))[1]


def scan_with_checkpoint(layer, x, scale, bias):
    body = jax.checkpoint(lambda x, _: (jnp.tanh(layer(x, scale, bias)), None))
    return jax.lax.scan(body, x, length=2)[0]


TRANSFORMS = {
    "vmap": lambda layer, x, *params: jax.vmap(layer, (1, None, None), 1)(x, *params),
    "scan": scan_with_checkpoint,
    "third order": compute_hessian_product,
    "epsilon": lambda layer, x, scale, bias: layer(x, scale, bias, epsilon=jnp.abs(bias).mean()),
    "split mesh axis": lambda layer, x, *params: layer(x.reshape(2, 6, 8, 32), *params),
}


@cache
def differentiate_formula(name):
    return differentiate(partial(TRANSFORMS[name], apply_formula))


@pytest.mark.parametrize("spec", [P("a"), P(None, None, "a")], ids=["batch", "features"])
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.usefixtures("unoptimized")
def test_transforms(name, spec):
    ours = differentiate(partial(TRANSFORMS[name], ln.layer_norm))
    plain = differentiate_formula(name)
    arguments = jax.device_put(X, create_sharding(spec, (4, 1))), SCALE, BIAS
    assert_trees_close(ours(*arguments), plain(*arguments), 1e-4)
    assert count_collectives(ours, *arguments)[1] <= count_collectives(plain, *arguments)[1]
    assert (count_kernel_calls(ours, *arguments)[0] > 0) == (spec == P("a"))


@pytest.mark.parametrize("spec", [P("a", "b"), P("a", None, "b")], ids=["samples", "features"])
@pytest.mark.usefixtures("unoptimized")
def test_a_mask_a_residual_and_parameters_per_example(spec):
    def layer(implementation, x, scale):
        mask = (x > -1).at[0].set(False)
        options = {"mask": mask, "activation": jax.nn.silu, "implementation": implementation}
        return sum(ln.add_layer_norm(x, jnp.cos(x), scale, BIAS, **options))

    scale = draw_normal((12, 1, 32))
    actual = differentiate(partial(layer, None))(jax.device_put(X, create_sharding(spec)), scale)
    assert_trees_close(actual, differentiate(partial(layer, "xla"))(X, scale))


@pytest.mark.parametrize("spec", [P("a", "b"), P(None, None, "a")], ids=["samples", "features"])
@pytest.mark.usefixtures("unoptimized")
def test_axes_that_the_devices_do_not_divide(spec):
    def layer(norm, x, scale):
        # If XLA pads x with zeros, this division makes the padding infinite.
        x = 1 / jax.lax.with_sharding_constraint(x, create_sharding(spec))
        return norm(x, scale, scale, epsilon=0)

    arguments = 3 + draw_normal((5, 3, 33)) / 2, draw_normal(33)
    actual, expected = (differentiate(partial(layer, f)) for f in (ln.layer_norm, apply_formula))
    assert_trees_close(actual(*arguments), expected(*arguments), 1e-4)
    assert count_collectives(actual, *arguments)[1] <= count_collectives(expected, *arguments)[1]
    assert count_kernel_calls(actual, *arguments) == ((1, 1) if spec == P("a", "b") else (0, 0))


@pytest.mark.parametrize("name", [None, "llvm"])
@pytest.mark.usefixtures("unoptimized")
def test_unevenly_split_features_are_gathered_only_for_a_named_kernel(name):
    @jax.jit
    def compute_loss(x):
        x = jax.lax.with_sharding_constraint(x, create_sharding(P(None, "a")))
        return jnp.sin(ln.layer_norm(x, implementation=name)).sum()

    x = draw_normal((4, 33))
    assert_trees_close(compute_loss(x), jnp.sin(apply_formula(x)).sum())
    assert (count_collectives(compute_loss, x)[1] > 0) == (name == "llvm")


def test_only_some_devices_have_a_split_sample_that_needs_the_exact_statistics():
    x = X.copy()
    x[0] += 1e5
    x[1] *= 1e30
    sharded = jax.device_put(x, create_sharding(P("a", None, "b")))
    y, (dx, *_) = differentiate(ln.layer_norm)(sharded, SCALE, BIAS)
    expected_y, expected_dx, *_ = mlpack(x, SCALE, BIAS, np.sin(y))
    assert_close(y, expected_y)
    assert_close(dx, expected_dx, 1e-4)


def test_float64_that_is_enabled_only_inside_the_function():
    def layer(x):
        with jax.enable_x64(True):
            return ln.layer_norm(x.astype(jnp.float64)).astype(jnp.float32)

    assert_trees_close(jax.jit(layer)(jax.device_put(X, create_sharding(P("a")))), apply_formula(X))


def test_a_named_kernel_runs_on_whole_samples_and_refuses_split_ones():
    layer = jax.jit(partial(ln.layer_norm, implementation="llvm"))
    assert_trees_close(layer(jax.device_put(X, create_sharding(P("a")))), apply_formula(X))
    with pytest.raises(jax.errors.JaxRuntimeError, match="whole samples on each device"):
        layer(jax.device_put(X, create_sharding(P(None, None, "a"))))


def test_an_abstract_mesh_can_be_exported():
    sharding = NamedSharding(AbstractMesh((16,), ("a",), (AxisType.Auto,)), P("a"))
    x = jax.ShapeDtypeStruct((32, 8), jnp.float32, sharding=sharding)
    exported = jax.export.export(jax.jit(ln.layer_norm), platforms=["cpu", "cuda"])(x)
    assert exported.nr_devices == 16


def create_mixed_mesh(kind):
    """Axis "b" is Auto. Axis "a" is Explicit, or Auto for `map_over_a` to make Manual."""
    axis_types = AxisType.Explicit if kind == "explicit" else AxisType.Auto, AxisType.Auto
    return jax.make_mesh((2, 2), ("a", "b"), axis_types, devices=jax.devices("cpu"))


def map_over_a(kind, layer):
    if kind == "explicit":
        return layer
    return jax.shard_map(layer, in_specs=(P("a"), P(), P()), out_specs=P("a"), axis_names={"a"})


@pytest.mark.parametrize("kind", ["explicit", "manual"])
@pytest.mark.parametrize("spec", [P("a"), P("a", "b"), P("a", None, "b")], ids=str)
@pytest.mark.usefixtures("unoptimized")
def test_mixed_axis_types_beside_flax(kind, spec):
    expected = differentiate(apply_flax)(X, SCALE, BIAS)
    ours, flax = (differentiate(map_over_a(kind, f)) for f in (ln.layer_norm, apply_flax))
    with jax.set_mesh(create_mixed_mesh(kind)):
        arguments = jax.device_put(X, spec), SCALE, BIAS
        assert_trees_close(ours(*arguments), expected)
        reduce_count, gather_count = count_collectives(ours, *arguments)
        flax_reduce_count, flax_gather_count = count_collectives(flax, *arguments)
        kernel_counts = count_kernel_calls(ours, *arguments)
    assert gather_count <= flax_gather_count
    if len(spec) == 3:
        assert kernel_counts == (0, 0)
    else:
        assert kernel_counts == (1, 1)
        assert reduce_count <= flax_reduce_count


@pytest.mark.parametrize("kind", ["explicit", "manual"])
@pytest.mark.parametrize("name", ["vmap", "scan", "third order", "epsilon"])
@pytest.mark.usefixtures("unoptimized")
def test_transforms_under_mixed_axis_types(name, kind):
    expected = differentiate_formula(name)(X, SCALE, BIAS)
    ours = differentiate(map_over_a(kind, partial(TRANSFORMS[name], ln.layer_norm)))
    with jax.set_mesh(create_mixed_mesh(kind)):
        arguments = jax.device_put(X, P("a", "b")), SCALE, BIAS
        assert_trees_close(ours(*arguments), expected, 1e-4)
        assert count_collectives(ours, *arguments)[1] == 0
        assert min(count_kernel_calls(ours, *arguments)) > 0


@pytest.mark.slow
def test_gradients_inside_shard_map_beside_several_auto_axes():
    stdout = run_script(
        "differentiate_in_partial_shard_map.py",
        JAX_NUM_CPU_DEVICES=12,
        JAX_DISABLE_MOST_OPTIMIZATIONS=1,
    )
    assert stdout.split() == ["True"] * 3 + ["False"] * 2
