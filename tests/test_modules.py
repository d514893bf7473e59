"""What all our Flax modules share: `residual`, `activation`, copying and pickling."""

import copy
import doctest
from functools import partial

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax_options import COMMON_OPTIONS, MASK, NORMS, SHAPE
from reference import assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

X, RESIDUAL = draw_normal((2, *SHAPE))
KEY = jax.random.key(0)
MODULES = [getattr(library, norm) for library in (ln.linen, ln.nnx) for norm in NORMS]
parametrize_modules = pytest.mark.parametrize(
    "cls", MODULES, ids=lambda c: f"{c.__module__}.{c.__name__}"
)


def build_module(cls, **options):
    """Returns a module with random parameters, as a function of x."""
    options = COMMON_OPTIONS[cls.__name__] | options
    if issubclass(cls, nnx.Module):
        return cls(SHAPE[-1], rngs=nnx.Rngs(0), **options)
    variables = cls(**COMMON_OPTIONS[cls.__name__]).init(KEY, X)
    return partial(cls(**options).apply, variables)


def add_then_normalize(module, x, residual, **keywords):
    return module(x + residual, **keywords), x + residual


def add_in_module(module, x, residual, **keywords):
    return module(x, residual=residual, **keywords)


def run_step(layer, x, residual):
    outputs, pullback = jax.vjp(layer, x, residual)
    return outputs, pullback(jax.tree.map(jnp.cos, outputs))


def jit_step(add_and_normalize, module, **keywords):
    return jax.jit(partial(run_step, partial(add_and_normalize, module, **keywords)))


@parametrize_modules
def test_residual_is_one_kernel_call_each_way(cls, cpu):
    module = build_module(cls)
    fused = jit_step(add_in_module, module)
    unfused = jit_step(add_then_normalize, module)
    assert_trees_close(fused(X, RESIDUAL), unfused(X, RESIDUAL))
    assert count_kernel_calls(fused, X, RESIDUAL) == (1, 1)


@pytest.mark.parametrize("cls", [ln.LayerNorm, ln.nnx.RMSNorm])
def test_residual_with_the_other_options(cls):
    options = {"activation": jnp.tanh, "scale_offset": 1.0, "implementation": "xla"}
    module = build_module(cls, reduction_axes=(1, 2), **options)
    fused = jit_step(add_in_module, module, mask=MASK)
    unfused = jit_step(add_then_normalize, module, mask=MASK)
    assert_trees_close(fused(X, RESIDUAL), unfused(X, RESIDUAL))


@pytest.mark.parametrize("cls", [ln.LayerNorm, ln.nnx.RMSNorm])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_residual_with_axis_name(cls, dtype):
    module = build_module(cls, axis_name="i")
    x = X.astype(dtype)
    residual = RESIDUAL.astype(dtype)
    actual = jax.vmap(partial(add_in_module, module), axis_name="i")(x, residual)
    assert_trees_close(actual, (jax.vmap(module, axis_name="i")(x + residual), x + residual))


@parametrize_modules
def test_residual_has_the_types_of_the_unfused_call(cls):
    module = build_module(cls)
    for dtypes in [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("int32", "float16")]:
        terms = [jax.ShapeDtypeStruct(SHAPE, dtype) for dtype in dtypes]
        expected = jax.eval_shape(partial(add_then_normalize, module), *terms)
        assert jax.eval_shape(partial(add_in_module, module), *terms) == expected


def test_a_residual_wider_than_x_and_the_parameters_sets_the_output_dtype():
    module = build_module(ln.nnx.LayerNorm, param_dtype=jnp.bfloat16)
    y, _ = jax.eval_shape(partial(add_in_module, module), X.astype(jnp.bfloat16), RESIDUAL)
    assert y.dtype == jnp.float32


@pytest.mark.parametrize("norm", NORMS)
def test_a_custom_promote_dtype_is_applied_to_the_sum(norm):
    def shift_operands(arrays, dtype):
        return [2 * array + 1 for array in arrays]

    ours, stock = (
        build_module(getattr(m, norm), promote_dtype=shift_operands) for m in (ln.nnx, nnx)
    )
    assert_trees_close(ours(X, residual=RESIDUAL), add_then_normalize(stock, X, RESIDUAL))


@parametrize_modules
def test_a_complex_residual_is_left_to_flax(cls):
    module = build_module(cls)
    expected = add_then_normalize(module, X, 1j * RESIDUAL)
    jax.tree.map(np.testing.assert_array_equal, module(X, residual=1j * RESIDUAL), expected)


@parametrize_modules
@pytest.mark.parametrize("residual", [X[0], 1j * X[0]], ids=["real", "complex"])
def test_a_residual_of_another_shape_is_refused(cls, residual):
    with pytest.raises(ValueError, match=r"residual has shape \(6, 16\) and x \(4, 6, 16\)"):
        build_module(cls)(X, residual=residual)


def get_primitives(module):
    """Returns the jaxpr's primitives. An unfused activation adds one, and a fused one does not."""
    return [equation.primitive.name for equation in jax.make_jaxpr(module)(X).eqns]


def copy_by_pickling(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


@parametrize_modules
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
@pytest.mark.parametrize("make_copy", [copy.deepcopy, copy_by_pickling])
def test_a_copy_keeps_its_activation_fused(cls, activation, make_copy):
    module = make_copy(build_module(cls, activation=activation))
    assert get_primitives(module) == get_primitives(build_module(cls))
    assert_trees_close(module(X), activation(build_module(cls)(X)))


def test_an_activation_that_is_assigned_later_stays_fused():
    module = build_module(ln.nnx.RMSNorm)
    expected = get_primitives(module)
    module.activation = jax.nn.relu
    assert get_primitives(nnx.merge(*copy_by_pickling(nnx.split(module)))) == expected


def test_a_wrapper_with_relu_s_name_keeps_its_own_derivative():
    straight_through = jax.custom_jvp(jax.nn.relu)
    straight_through.defjvps(lambda tangent, *_: tangent)
    module = copy.deepcopy(build_module(ln.nnx.RMSNorm, activation=straight_through))
    expected = jax.jvp(build_module(ln.nnx.RMSNorm), (X,), (RESIDUAL,))[1]
    assert_trees_close(jax.jvp(module, (X,), (RESIDUAL,))[1], expected)


@parametrize_modules
@pytest.mark.parametrize("activation", [nn.PReLU, nnx.PReLU, nnx.Linear, lambda y: nn.PReLU()])
def test_an_activation_that_returns_a_module_is_refused(cls, activation):
    with pytest.raises(TypeError, match=r"^activation must be"):
        build_module(cls, activation=activation)(X)


def test_a_module_instance_is_an_activation():
    expected = jax.nn.leaky_relu(ln.layer_norm(X), 0.25)
    y, _ = ln.LayerNorm(activation=nn.PReLU(negative_slope_init=0.25)).init_with_output(KEY, X)
    assert_trees_close(y, expected)
    module = ln.nnx.LayerNorm(16, activation=nnx.PReLU(0.25), rngs=nnx.Rngs(0))
    assert_trees_close(module(X), expected)


@pytest.mark.parametrize("module", [ln.linen, ln.nnx])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
