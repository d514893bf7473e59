"""`ln.default_implementation`."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from reference import assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized", "cpu")

X = draw_normal((2, 3, 8))
VARIABLES = {"params": {"scale": draw_normal(8, seed=1), "bias": draw_normal(8, seed=2)}}
# Tools that convert or analyse a jaxpr often have no rule for these, or for a primitive of ours.
UNCOMMON_PRIMITIVES = {"bitcast_convert_type", "optimization_barrier", "cond", "reduce"}


def apply_linen_accelerated(x):
    with ln.linen.accelerate():
        return nn.GroupNorm(2).apply(VARIABLES, x)


INTERFACES = {
    "apply": partial(ln.apply, VARIABLES["params"]),
    "layer_norm": ln.layer_norm,
    "rms_norm": ln.rms_norm,
    "add_layer_norm": lambda x: ln.add_layer_norm(x, x),
    "group_norm": lambda x: ln.group_norm(x, 2),
    "linen": partial(ln.LayerNorm().apply, VARIABLES),
    "nnx": lambda x: ln.nnx.InstanceNorm(8, rngs=nnx.Rngs(0))(x),
    "linen.accelerate": apply_linen_accelerated,
    "nnx.accelerate": lambda x: ln.nnx.accelerate(nnx.RMSNorm(8, rngs=nnx.Rngs(0)))(x),
}


def list_primitives(jaxpr):
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return names.union(*map(list_primitives, jax.extend.core.subjaxprs(jaxpr)))


def trace_primitives(function, x=X):
    return list_primitives(jax.make_jaxpr(function)(x).jaxpr)


def is_on_reference(function=ln.layer_norm):
    return "layer_norm_forward" not in trace_primitives(function)


@pytest.mark.parametrize("interface", INTERFACES)
def test_the_context_reaches_every_interface(interface):
    function = INTERFACES[interface]
    expected = function(X)
    assert not is_on_reference(function)
    with ln.default_implementation("reference"):
        assert is_on_reference(function)
        assert_trees_close(function(X), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int32])
@pytest.mark.parametrize(
    "function",
    [ln.moments, lambda x: ln.add_layer_norm(x, x, mask=X > 0), lambda x: ln.group_norm(x, 2)],
    ids=["moments", "add_layer_norm", "group_norm"],
)
def test_the_reference_uses_only_common_primitives(function, dtype):
    with ln.default_implementation("reference"):
        assert not trace_primitives(function, X.astype(dtype)) & UNCOMMON_PRIMITIVES


@pytest.mark.parametrize(("offset", "spread"), [(40000, 1), (0, 1e18), (1e30, 0)])
def test_moments_are_accurate_on_the_reference(offset, spread):
    x = np.float32(offset + spread * np.arange(4.0))
    with ln.default_implementation("reference"):
        actual = ln.moments(x)
    np.testing.assert_allclose(actual, (x.mean(dtype=float), x.var(dtype=float)), rtol=1e-6)


@pytest.mark.parametrize(("names", "call_count"), [("xla", 0), (["mosaic_gpu", "llvm"], 1)])
def test_the_context_takes_back_ends(names, call_count):
    with ln.default_implementation(names):
        assert count_kernel_calls(ln.layer_norm, X) == (call_count, 0)


def test_a_call_that_names_an_implementation_keeps_it():
    with ln.default_implementation("reference"):
        assert not is_on_reference(partial(ln.layer_norm, implementation="xla"))
        assert not is_on_reference(partial(ln.LayerNorm(implementation="xla").apply, VARIABLES))
        with ln.linen.accelerate("xla"):
            assert not is_on_reference(partial(nn.LayerNorm().apply, VARIABLES))
    with ln.default_implementation("xla"):
        assert is_on_reference(partial(ln.layer_norm, implementation="reference"))


def test_the_context_is_part_of_jit_s_cache_key():
    traces = []

    @jax.jit
    def normalize(x):
        traces.append(is_on_reference())
        return ln.layer_norm(x)

    for name in ("reference", ["reference"]):
        normalize(X)
        with ln.default_implementation(name):
            normalize(X)
    assert traces == [False, True]


def test_contexts_nest_and_end_on_an_error():
    context = ln.default_implementation("reference")
    with pytest.raises(KeyError), context:
        for inner_name in ("xla", None):
            with ln.default_implementation(inner_name):
                assert not is_on_reference()
                with context:
                    assert is_on_reference()
            assert is_on_reference()
        raise KeyError
    assert not is_on_reference()


def test_leaving_a_context_restores_the_enclosing_one():
    with ln.default_implementation("xla"):
        with ln.default_implementation("reference"):
            pass
        assert not is_on_reference()
        assert count_kernel_calls(ln.layer_norm, X) == (0, 0)
    assert count_kernel_calls(ln.layer_norm, X) == (1, 0)


def test_the_context_acts_on_its_own_thread():
    context = ln.default_implementation("reference")
    with ThreadPoolExecutor(1) as pool:
        with context:
            assert not pool.submit(is_on_reference).result()
        assert pool.submit(context(is_on_reference)).result()


def test_a_decorated_function_can_be_pickled():
    normalize = ln.default_implementation("reference")(lambda x: ln.layer_norm(x))
    assert is_on_reference(pickle.loads(cloudpickle.dumps(normalize)))


def test_an_unknown_name_is_refused_before_the_context_is_entered():
    with pytest.raises(ValueError, match=r"Unknown implementation 'onnx'.*'reference'"):
        ln.default_implementation("onnx")
