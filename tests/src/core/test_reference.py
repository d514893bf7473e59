"""Tests what is particular to `implementation="reference"`.

Its values and derivatives are tested with those of the other back ends, in tests/src/backends.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from reference import assert_close, draw_normal, mlpack, run_vjp

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

UNSUPPORTED_PRIMITIVES = {"bitcast_convert_type", "optimization_barrier", "cond", "while", "reduce"}
MASK = np.arange(16) > 2
LAYERS = {
    "plain": ln.layer_norm,
    "rms": ln.rms_norm,
    "every option": lambda x: ln.add_layer_norm(
        x, x, x[0, 0], x[0, 1], mask=MASK, scale_offset=1.0, activation=jax.nn.silu
    )[0],
    "groups": partial(ln.group_norm, num_groups=4, activation=jax.nn.relu),
    "axis_name": jax.vmap(
        partial(ln.LayerNorm(use_scale=False, use_bias=False, axis_name="i").apply, {}),
        axis_name="i",
    ),
}


def collect_primitive_names(jaxpr):
    """Returns the names of the primitives in `jaxpr` and in all jaxprs that it contains."""
    names = set()
    for equation in jaxpr.eqns:
        names.add(equation.primitive.name)
        for inner_jaxpr in jaxprs_in_params(equation.params):
            names |= collect_primitive_names(inner_jaxpr)
    return names


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("name", LAYERS)
def test_the_jaxpr_has_only_ordinary_operations(name, dtype):
    def run_step(x):
        y, pullback = jax.vjp(LAYERS[name], x)
        return y, pullback(y)

    with ln.default_implementation("reference"):
        jaxpr = jax.make_jaxpr(run_step)(draw_normal((2, 3, 16), dtype))
    names = collect_primitive_names(jaxpr.jaxpr)
    assert "rsqrt" in names
    assert not names & UNSUPPORTED_PRIMITIVES
    assert not [name for name in names if name.startswith("layer_norm")]


@pytest.mark.parametrize(("feature_count", "center"), [(2, True), (1, False)])
def test_with_one_degree_of_freedom_the_error_is_relative_to_the_terms(feature_count, center):
    """The exact dx is far smaller than `rstd * dy * scale`, the terms that cancel in it."""
    x = 3 * draw_normal((20, feature_count))
    dy = draw_normal(x.shape, seed=1)
    ones = np.ones(feature_count, np.float32)
    y, dx, *_ = run_vjp(x, ones, ones, dy, center=center, implementation="reference")
    expected_y, expected_dx, *_ = mlpack(x, ones, ones, dy, center=center)
    assert_close(y, expected_y)
    deviation = x.std(-1, keepdims=True) if center else np.abs(x)
    largest_term = np.abs(dy).max(-1, keepdims=True) / deviation
    assert (np.abs(np.asarray(dx) - expected_dx) < 1e-6 * largest_term).all()


def test_a_large_masked_element_keeps_its_gradient():
    """Only a masked element whose y exceeds 9e18 is a constant."""
    x = np.float32([[1, 2, 4, 1e19]])
    ones = np.ones(4, np.float32)
    arguments = x, ones, ones, np.float32([[1, 2, 3, 100]])
    mask = np.arange(4) < 3
    actual = run_vjp(*arguments, mask=mask, implementation="reference")
    for result, expected in zip(actual, mlpack(*arguments, mask=mask), strict=True):
        assert_close(result, expected)


@pytest.mark.regression
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
def test_no_masked_value_changes_the_gradient_of_a_separate_gelu(dtype):
    mask = np.arange(4) < 3

    @jax.jit
    @jax.grad
    def compute_gradient(x):
        y = ln.layer_norm(x, mask=mask, implementation="reference")
        return jnp.where(mask, jax.nn.gelu(y), 0).sum()

    expected = compute_gradient(np.array([0, 0.1, 0.4, 0], dtype))
    for magnitude in np.geomspace(1, float(jnp.finfo(dtype).max), 300):
        for masked_value in (magnitude, -magnitude):
            actual = compute_gradient(np.array([0, 0.1, 0.4, masked_value], dtype))
            assert_close(actual, expected, 0, name=str(masked_value))


@pytest.mark.parametrize("center", [True, False])
def test_a_fully_masked_sample_without_epsilon_has_no_gradient(center):
    x = draw_normal((2, 4))
    ones = np.ones(4, np.float32)
    options = {"mask": np.zeros(4, bool), "epsilon": 0, "center": center}
    y, dx, dscale, _ = run_vjp(x, ones, ones, x, implementation="reference", **options)
    np.testing.assert_array_equal(y, 1)
    np.testing.assert_array_equal(dx, 0)
    np.testing.assert_array_equal(dscale, 0)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_a_constant_sample_from_a_fused_product_gives_zero(dtype):
    u = np.repeat(np.float32([[201.3], [12.34], [1234.567]]), 72, 1).astype(dtype)
    y = jax.jit(lambda u: ln.layer_norm(u * 0.1, implementation="reference"))(u)
    np.testing.assert_array_equal(y, 0)
