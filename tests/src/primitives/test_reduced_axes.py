"""Operands that are `reduced` over a mesh axis work, and `unreduced` ones are refused by name."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import apply_formula, assert_trees_close, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

X, DY = draw_normal((2, 4, 32))
SCALE = draw_normal(32, seed=1)
REDUCED = P(reduced={"a"})


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))):
        yield


@partial(jax.jit, static_argnums=0)
def compute_gradients(layer, *arguments):
    """Returns y and the gradients of x and scale, all replicated.

    JAX itself checks that the gradient of a reduced argument is unreduced.
    """

    def compute_loss(*arguments):
        y = jax.reshard(layer(*arguments), P())
        return (jnp.sin(y) * DY).sum(), y

    gradients, y = jax.grad(compute_loss, (0, 1), has_aux=True)(*arguments)
    return y, *(jax.reshard(gradient, P()) for gradient in gradients)


def assert_same_step(layer, reference, x_spec, scale_spec):
    arguments = jax.device_put((X, SCALE), (x_spec, scale_spec))
    assert_trees_close(compute_gradients(layer, *arguments), compute_gradients(reference, X, SCALE))


SPECS = [
    (P("a", None), REDUCED),
    (P("b", None, reduced={"a"}), P()),
    (P(None, None, reduced={"a"}), REDUCED),
    (P(("a", "b"), None), P(reduced={"a", "b"})),
]


@pytest.mark.parametrize(
    ("x_spec", "scale_spec"), [*SPECS, (P("a", "b"), REDUCED), (P("a", "b"), P("b", reduced={"a"}))]
)
def test_over_explicit_axes_the_result_has_the_type_of_x(x_spec, scale_spec):
    def layer(x, scale):
        y = ln.layer_norm(x, scale)
        assert jax.typeof(y) == jax.typeof(x)
        return y

    assert_same_step(layer, apply_formula, x_spec, scale_spec)


@pytest.mark.parametrize(("x_spec", "scale_spec"), SPECS)
def test_inside_shard_map_the_result_varies(x_spec, scale_spec):
    def layer(x, scale):
        y = ln.layer_norm(x, scale)
        assert "a" in jax.typeof(y).manual_axis_type.varying
        return lax.pmean(y, "a") if x_spec.reduced else y

    layer = jax.shard_map(layer, out_specs=P(*x_spec.partitions))
    assert_same_step(layer, apply_formula, x_spec, scale_spec)


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
def test_every_operand_may_be_reduced(is_manual):
    def run_layer(x, scale, epsilon, mask):
        return ln.add_layer_norm(x, x, scale, epsilon, epsilon=epsilon, mask=mask), ln.moments(x)

    arguments = X, SCALE, jnp.float32(0.1), X > -1
    expected = jax.jit(run_layer)(*arguments)
    per_shard = jax.shard_map(lambda *a: lax.pmean(run_layer(*a), "a"), out_specs=P())
    actual = jax.jit(per_shard if is_manual else run_layer)(*jax.device_put(arguments, REDUCED))
    assert_trees_close(jax.reshard(actual, P()), expected)


@pytest.mark.regression
@pytest.mark.parametrize(
    ("x_axes", "residual_axes", "expected_axes"),
    [({"a"}, set(), set()), ({"b"}, {"a", "b"}, {"b"})],
)
def test_results_are_reduced_only_over_the_axes_that_both_terms_are(
    x_axes, residual_axes, expected_axes
):
    x = jax.device_put(X, P(reduced=x_axes))
    residual = jax.device_put(DY, P(reduced=residual_axes))
    for result in jax.jit(ln.add_layer_norm).trace(x, residual).jaxpr.out_avals:
        assert result.sharding.spec.reduced == expected_axes


def test_a_reduced_input_on_a_mesh_with_an_auto_axis():
    expected = np.asarray(apply_formula(X))
    axis_types = AxisType.Explicit, AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types, devices=jax.devices("cpu"))):
        assert_trees_close(ln.layer_norm(jax.device_put(X, REDUCED)), expected)


def differentiate_parameters(layer):
    return jax.grad(lambda params, x: jnp.sin(layer(x, *params)).sum())


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.parametrize(
    ("x_spec", "reduced_axes", "all_reduce_count"),
    [(P("b"), {"b"}, 0), (P(("b", "a")), {"a", "b"}, 0), (P(("a", "b")), {"b"}, 1)],
    ids=["one_axis", "two_axes", "one_of_two_axes"],
)
def test_gradients_are_not_summed_over_reduced_axes(
    x_spec, reduced_axes, all_reduce_count, is_manual
):
    expected = differentiate_parameters(apply_formula)((SCALE, SCALE), X)
    layer = jax.shard_map(ln.layer_norm, out_specs=x_spec) if is_manual else ln.layer_norm
    arguments = jax.device_put((SCALE, SCALE), P(reduced=reduced_axes)), jax.device_put(X, x_spec)
    compiled = jax.jit(differentiate_parameters(layer)).lower(*arguments).compile()
    gradients = compiled(*arguments)
    assert all(gradient.sharding.spec.unreduced == reduced_axes for gradient in gradients)
    assert_trees_close(jax.reshard(gradients, P()), expected)
    assert compiled.as_text().count(" all-reduce(") == all_reduce_count
    assert 'target="jax_layernorm_backward' in compiled.as_text()


@pytest.mark.optimized
def test_a_reduced_bfloat16_parameter_is_summed_over_other_axes_in_float32():
    dy = np.zeros((8, 32), jnp.bfloat16)
    # The two devices along "b" have the partial sums -256 and 257, which bfloat16 would round.
    dy[:3] = np.array([256, 1, -256])[:, None]

    @jax.jit
    def compute_bias_gradient(x, bias, dy):
        _, pullback = jax.vjp(partial(ln.layer_norm, x, None), bias)
        return jax.reshard(pullback(dy)[0], P())

    x, dy = jax.device_put((draw_normal(dy.shape, jnp.bfloat16), dy), P(("a", "b")))
    bias = jax.device_put(SCALE.astype(jnp.bfloat16), REDUCED)
    np.testing.assert_array_equal(compute_bias_gradient(x, bias, dy), np.ones(32))


def test_accumulation_under_scan_needs_one_all_reduce_after_the_loop():
    def accumulate(params, batches):
        def add_gradients(totals, x):
            gradients = differentiate_parameters(ln.layer_norm)(params, x)
            return jax.tree.map(jnp.add, totals, gradients), None

        params = jax.reshard(params, REDUCED)
        zeros = jnp.zeros(32, out_sharding=P(unreduced={"a"}))
        totals, _ = lax.scan(add_gradients, (zeros, zeros), batches)
        return jax.reshard(totals, P())

    batches = draw_normal((3, 4, 32))
    arguments = jax.device_put(((SCALE, SCALE), batches), (P(), P(None, "a")))
    compiled = jax.jit(accumulate).lower(*arguments).compile()
    expected = differentiate_parameters(apply_formula)((SCALE, SCALE), batches)
    assert_trees_close(compiled(*arguments), expected)
    loop, entry = compiled.as_text().split("\nENTRY ")
    assert (loop.count(" all-reduce("), entry.count(" all-reduce(")) == (0, 1)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA aborts on such a program")
def test_axis_name_with_a_parameter_that_is_reduced_over_an_explicit_axis():
    module = ln.LayerNorm(1e-8, use_bias=False, axis_name="b")

    @partial(jax.shard_map, in_specs=(P(None, "b"), P()), out_specs=P(None, "b"), axis_names={"b"})
    def layer(x, scale):
        return module.apply({"params": {"scale": jax.reshard(scale, REDUCED)}}, x)

    arguments = jax.device_put((X, SCALE[:16]), (P("a", "b"), P()))
    actual = compute_gradients(layer, *arguments)
    expected = compute_gradients(
        lambda x, scale: apply_formula(x, jnp.tile(scale, 2)), X, SCALE[:16]
    )
    assert_trees_close(actual, expected)


def compute_tangent(layer, x, scale):
    return jax.jvp(lambda x: layer(x, scale), (x,), (jnp.cos(x),))[1]


@pytest.mark.parametrize(
    "transform",
    [
        compute_tangent,
        lambda layer, x, scale: jax.vmap(layer, (0, None))(x, scale),
        lambda layer, x, scale: jax.checkpoint(layer)(x, scale),
    ],
    ids=["jvp", "vmap", "checkpoint"],
)
def test_transforms_of_a_call_with_a_reduced_parameter(transform):
    assert_same_step(
        partial(transform, ln.layer_norm), partial(transform, apply_formula), P("a"), REDUCED
    )


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (
            lambda x, scale: sum(ln.add_layer_norm(x, x, scale, 2 * SCALE)),
            lambda x, scale: apply_formula(2 * x, scale, 2 * SCALE) + 2 * x,
        ),
        (
            lambda x, scale: ln.layer_norm(x, scale[None], axis=(0, 1)),
            lambda x, scale: apply_formula(x.reshape(-1)).reshape(x.shape) * scale[None],
        ),
    ],
    ids=["residual and plain bias", "reduced over a normalised axis"],
)
def test_options_with_a_reduced_parameter(layer, reference):
    assert_same_step(layer, reference, P("a"), REDUCED)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX cannot lower such a gradient")
def test_a_reduced_parameter_on_a_mesh_with_an_auto_axis():
    expected = jax.device_get(differentiate_parameters(apply_formula)((SCALE,), X))
    axis_types = AxisType.Explicit, AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types, devices=jax.devices("cpu"))):
        arguments = jax.device_put(((SCALE,), X), (REDUCED, P("a")))
        gradients = jax.jit(differentiate_parameters(ln.layer_norm))(*arguments)
        assert_trees_close(jax.reshard(gradients, P()), expected)


def apply_linen(x, scale):
    return ln.LayerNorm(use_bias=False).apply({"params": {"scale": scale}}, x)


def apply_nnx(x, scale):
    module = ln.nnx.LayerNorm(32, use_bias=False, rngs=nnx.Rngs(0))
    module.scale = nnx.Param(scale)
    return module(x)


@pytest.mark.parametrize("layer", [apply_linen, apply_nnx])
def test_modules_take_reduced_operands(layer):
    assert_same_step(layer, apply_formula, P("b", reduced={"a"}), REDUCED)


UNREDUCED_CALLS = [
    ("x", X, ln.layer_norm),
    ("x", X, ln.rms_norm),
    ("x", X, ln.moments),
    ("x", X, lambda x: apply_linen(x, SCALE)),
    ("x", X, lambda x: apply_nnx(x, SCALE)),
    ("x", X, lambda x: ln.RMSNorm(use_scale=False, axis_name="b").apply({}, x)),
    ("x", X, lambda x: ln.add_layer_norm(x, x)),
    ("residual", X, lambda residual: ln.add_layer_norm(X, residual)),
    ("scale", SCALE, lambda scale: ln.layer_norm(X, scale)),
    ("bias", SCALE, lambda bias: ln.apply({"bias": bias}, X)),
    ("epsilon", X[0, 0], lambda epsilon: ln.layer_norm(X, epsilon=epsilon)),
]


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.parametrize(("name", "value", "layer"), UNREDUCED_CALLS)
def test_unreduced_operands_are_refused(name, value, layer, is_manual):
    def run_layer(value):
        if is_manual:
            return layer(lax.pcast(lax.pcast(value, "a", to="varying"), "a", to="unreduced"))
        return layer(jax.reshard(value, P(unreduced={"a"})))

    run_layer = jax.shard_map(run_layer, out_specs=P()) if is_manual else run_layer
    with pytest.raises(ValueError, match=rf"^{name} is unreduced over the mesh axes \('a',\)"):
        jax.jit(run_layer).trace(jax.device_put(value, P()))
