"""The tests' own reference implementations, and the assertions that compare the layer with them.

They share no code with the package, including its `implementation="reference"`.
"""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_layernorm as ln

_LAYER_PARAMETERS = inspect.signature(ln.layer_norm).parameters


def mlpack(x, gamma, beta, dy, axis=-1, epsilon=1e-8, center=True, mask=None):
    """mlpack's equations, literally, in float64 NumPy. Returns y, dx, dgamma and dbeta.

    All elements are normalised, with the statistics of those that `mask` selects.
    """
    x, gamma, beta, dy = (np.asarray(value).astype(np.float64) for value in (x, gamma, beta, dy))
    axes = tuple(sorted(a % x.ndim for a in np.atleast_1d(axis)))
    sample_axes = tuple(a for a in range(x.ndim) if a not in axes)
    gamma = np.expand_dims(gamma, sample_axes)
    beta = np.expand_dims(beta, sample_axes)
    mask = np.broadcast_to(True if mask is None else mask, x.shape)
    count = mask.sum(axes, keepdims=True)

    mu = x.mean(axes, keepdims=True, where=mask) if center else 0.0
    var = ((x - mu) ** 2).mean(axes, keepdims=True, where=mask)
    rstd = 1 / np.sqrt(var + epsilon)
    xhat = (x - mu) * rstd
    y = gamma * xhat + beta

    dxhat = gamma * dy
    dvar = -0.5 * rstd**3 * (dxhat * (x - mu)).sum(axes, keepdims=True)
    dmu = -rstd * dxhat.sum(axes, keepdims=True) if center else 0.0
    dx = dxhat * rstd + np.where(mask, dvar * 2 * (x - mu) / count + dmu / count, 0)
    return y, dx, (dy * xhat).sum(sample_axes), dy.sum(sample_axes)


def apply_formula(x, scale=None, bias=None, *, axis=-1, epsilon=1e-8, center=True):
    """Computes the textbook formula in jax.numpy, for JAX to transform. `axis` is one int."""
    centered = x - x.mean(axis, keepdims=True) if center else x
    y = centered / jnp.sqrt((centered**2).mean(axis, keepdims=True) + epsilon)
    sample_axes = [a for a in range(x.ndim) if a != axis % x.ndim]
    y = y if scale is None else y * jnp.expand_dims(scale, sample_axes)
    return y if bias is None else y + jnp.expand_dims(bias, sample_axes)


def run_vjp(x, scale, bias, dy, mask=None, **options):
    """Returns the y, dx, dscale and dbias of `ln.layer_norm`, called with `options`.

    Calls with equal types and options share a compiled program.
    """
    overrides = frozenset(option for option in options.items() if not _is_default(*option))
    return _run_step(overrides, x, scale, bias, dy, mask)


def _is_default(name, value):
    default = _LAYER_PARAMETERS[name].default
    return type(value) is type(default) and value == default


@partial(jax.jit, static_argnums=0)
def _run_step(options, x, scale, bias, dy, mask):
    y, pullback = jax.vjp(partial(ln.layer_norm, mask=mask, **dict(options)), x, scale, bias)
    return y, *pullback(dy.astype(y.dtype))


def assert_close(actual, expected, tolerance=1e-5, name=""):
    """Asserts that no error exceeds `tolerance` times the largest expected magnitude.

    If `actual` has 16 bits, the bound is one unit in the last place of that magnitude. A tolerance
    of zero requires equality in any dtype. `name` labels a failure.
    """
    expected = np.asarray(expected).astype(np.float64)
    max_magnitude = np.abs(expected).max(initial=0)
    absolute_tolerance = tolerance * max_magnitude
    if actual.dtype.itemsize == 2 and max_magnitude and tolerance:
        info = jnp.finfo(actual.dtype)
        exponent = np.floor(np.log2(max(max_magnitude, float(info.tiny))))
        absolute_tolerance = float(info.eps) * 2**exponent
    assert actual.shape == expected.shape, name
    actual = np.asarray(actual).astype(np.float64)
    np.testing.assert_allclose(
        actual, expected, 0, absolute_tolerance, equal_nan=False, err_msg=name
    )


def assert_matches_reference(
    x, implementation, scale=None, bias=None, dy=None, dtype=None, **options
):
    """Compares y and every gradient with mlpack's equations, and returns the actual values.

    Parameters and dy that are not given are drawn at random.
    """
    axes = sorted(a % x.ndim for a in np.atleast_1d(options.get("axis", -1)))
    feature_shape = [x.shape[a] for a in axes]
    parameter_dtype = np.float64 if x.dtype == np.float64 else np.float32
    scale = 1 + draw_normal(feature_shape, parameter_dtype, seed=1) / 4 if scale is None else scale
    bias = draw_normal(feature_shape, parameter_dtype, seed=2) if bias is None else bias
    dy = draw_normal(x.shape, dtype or x.dtype, seed=3) if dy is None else dy
    actual = run_vjp(x, scale, bias, dy, implementation=implementation, dtype=dtype, **options)
    actual = jax.device_get(actual)  # each operation on a jax.Array would compile a program
    expected = mlpack(x, scale, bias, dy, **options)
    tolerances = [1e-12] * 4 if parameter_dtype == np.float64 else [1e-5, 1e-4, 1e-4, 1e-4]
    names = ["y", "dx", "dscale", "dbias"]
    for arguments in zip(actual, expected, tolerances, names, strict=True):
        assert_close(*arguments)
    expected_dtypes = [dtype or x.dtype, x.dtype, scale.dtype, bias.dtype]
    assert [result.dtype for result in actual] == expected_dtypes
    return actual


def assert_trees_close(actual, expected, tolerance=2e-5):
    """Asserts that two pytrees have equal structures and dtypes, and leaves that are close."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        assert actual_leaf.dtype == expected_leaf.dtype
        assert_close(actual_leaf, expected_leaf, tolerance)


def draw_normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def count_kernel_calls(function, *arguments):
    """Returns the CPU kernel's forward and backward call counts in the compiled `function`."""
    if not isinstance(function, jax.stages.Wrapped):  # a second jit would compile it again
        function = jax.jit(function)
    text = function.lower(*arguments).compile().as_text()
    return tuple(
        text.count(f'custom_call_target="jax_layernorm_{name}') for name in ("forward", "backward")
    )
