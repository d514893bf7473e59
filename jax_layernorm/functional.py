"""mlpack's LayerNorm as pure functions."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.backends.xla import rounding
from jax_layernorm._src.core import statistics
from jax_layernorm._src.core.activations import Activation
from jax_layernorm._src.core.operands import Inputs, get_compute_dtype
from jax_layernorm._src.frontend import integers, validation
from jax_layernorm._src.frontend.entry import Options, call_layer
from jax_layernorm._src.frontend.validation import Axes, Implementation
from jax_layernorm._src.primitives import reduced_axes

DEFAULT_EPSILON = 1e-8  # mlpack's
DEFAULT_RMS_EPSILON = 1e-6  # Flax's


def init(
    size: Axes, dtype: DTypeLike = jnp.float32, *, scale_offset: float = 0.0
) -> dict[str, jax.Array]:
    """Returns a new layer's parameters: `scale` (mlpack's gamma) of ones, `bias` (beta) of zeros.

    `size` is the number of features, or the shape of several normalised axes. Pass the same
    `scale_offset` as to `apply`: the stored scale starts at 1 - scale_offset.

    >>> init(3)["scale"]
    Array([1., 1., 1.], dtype=float32)
    >>> init(3, scale_offset=1.0)["scale"]
    Array([0., 0., 0.], dtype=float32)
    """
    shape = validation.validate_sizes("size", size)
    validation.validate_float_dtype(dtype)
    scale = jnp.full(shape, 1 - validation.validate_scale_offset(scale_offset), dtype)
    return {"scale": scale, "bias": jnp.zeros(shape, dtype)}


def apply(
    params: Mapping[str, ArrayLike | None],
    x: ArrayLike,
    *,
    axis: Axes | None = None,
    epsilon: ArrayLike = DEFAULT_EPSILON,
    center: bool = True,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Applies the layer with the parameters from `init`; either of them may be left out.

    Without `axis`, it normalises the trailing axes whose shape the parameters have, or the last if
    there are none. Parameters that broadcast, or have size 1 along one of several axes, need
    `axis`. `axis=0` is mlpack's layout of one sample per column. See `layer_norm` for the options.

    >>> apply(init(2), jnp.array([[1.0, 3.0]])).round(3)
    Array([[-1.,  1.]], dtype=float32)
    """
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params must be a dict such as init(size) returns; got {type(params)}. "
            "The order is apply(params, x)."
        )
    if unknown := [name for name in params if name not in ("scale", "bias")]:
        raise ValueError(
            f"Unknown parameter names {unknown}; the layer has 'scale' (gamma, weight) and 'bias' "
            "(beta). From Flax variables, pass the layer's own entry under 'params'."
        )
    x = validation.convert_to_array("x", x)
    arrays = {
        name: validation.convert_to_array(name, p) for name, p in params.items() if p is not None
    }
    if axis is None:
        shapes = {name: array.shape for name, array in arrays.items()}
        axis = validation.infer_axes(getattr(x, "shape", ()), shapes)
    options = _build_options(axis, center, dtype, scale_offset, implementation)
    return call_layer(options, Inputs(x=x, epsilon=epsilon, mask=mask, **arrays), activation).y


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = DEFAULT_EPSILON,
    center: bool = True,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns scale * (x - mean) / sqrt(variance + epsilon) + bias.

    Args:
        x: Floats or integers, of any rank.
        scale, bias: Optional, with the shape of the normalised axes in x's order. Any other shape
            broadcasts to x: (B, 1, D) is adaLN, and a scalar is shared by all elements.
        axis: The axis or axes to normalise.
        epsilon: Added to the variance. It may be a scalar array, traced or not.
        center: False leaves the mean in, which is RMSNorm.
        mask: Broadcasts to x, and selects the elements that the statistics use.
        dtype: The result's dtype. By default x's, or float32 for integers.
        scale_offset: Added to `scale`, in float32 or wider.
        activation: An elementwise function of the result. jax.nn.relu and jax.nn.silu are fused.
        implementation: "xla", "llvm", "mosaic_gpu", or several in order of preference. None
            selects "llvm" on a CPU, except for unsupported calls and large inputs that it would
            have to transpose, and "xla" otherwise.

    >>> [round(y, 3) for y in layer_norm(40000 + jnp.arange(4.0)).tolist()]
    [-1.342, -0.447, 0.447, 1.342]
    """
    options = _build_options(axis, center, dtype, scale_offset, implementation)
    inputs = Inputs(x=x, epsilon=epsilon, scale=scale, bias=bias, mask=mask)
    return call_layer(options, inputs, activation).y


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    axis: Axes = -1,
    epsilon: ArrayLike = DEFAULT_RMS_EPSILON,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns scale * x / sqrt(mean(x ** 2) + epsilon).

    This is `layer_norm` with center=False and Flax's default epsilon, and takes its other options.

    >>> [round(y, 3) for y in rms_norm(jnp.array([1.0, 7.0]), jnp.array([1.0, 2.0])).tolist()]
    [0.2, 2.8]
    """
    options = _build_options(axis, False, dtype, scale_offset, implementation)
    inputs = Inputs(x=x, epsilon=epsilon, scale=scale, bias=bias, mask=mask)
    return call_layer(options, inputs, activation).y


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = DEFAULT_EPSILON,
    center: bool = True,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns `layer_norm(x + residual, ...)` and `x + residual`. The kernels fuse the addition.

    >>> y, residual_out = add_layer_norm(jnp.array([1.0, 2.0]), jnp.array([0.0, 1.0]))
    >>> y.round(3), residual_out
    (Array([-1.,  1.], dtype=float32), Array([1., 3.], dtype=float32))
    """
    options = _build_options(axis, center, dtype, scale_offset, implementation)
    if residual is None:
        raise TypeError("residual must be an array of real numbers; got None.")
    inputs = Inputs(x=x, epsilon=epsilon, scale=scale, bias=bias, residual=residual, mask=mask)
    y, residual_out = call_layer(options, inputs, activation)
    assert residual_out is not None
    return y, residual_out


def moments(x: ArrayLike, axis: Axes = -1) -> tuple[jax.Array, jax.Array]:
    """Returns mlpack's Mean() and Variance() over `axis`, which is dropped, in at least float32.

    >>> moments(jnp.array([[1.0, 3.0]]))
    (Array([2.], dtype=float32), Array([1.], dtype=float32))
    """
    array = validation.convert_to_array("x", x)
    digits = integers.split_if_wrapping(array)
    result: tuple[jax.Array, jax.Array] = _moments(
        array, validation.validate_integers("axis", axis), digits
    )
    return result


@partial(jax.jit, static_argnums=1)
def _moments(
    operand: jax.Array, axis: tuple[int, ...], digits: list[jax.Array] | None
) -> tuple[jax.Array, jax.Array]:
    """`digits` replace an `operand` that has wrapped."""
    x = validation.check_real("x", reduced_axes.strip_reduced_axes("x", operand))
    dtype = get_compute_dtype(x.dtype)
    samples = statistics.Samples(
        x.shape, validation.canonicalize_reduction_axes("axis", axis, x.shape)
    )
    # epsilon=1 does not affect the moments, and keeps a constant sample's prescale moderate.
    compute_statistics = partial(
        statistics.compute_statistics, samples, epsilon=jnp.ones((), dtype), center=True
    )
    digits = digits or [x]
    values = integers.join_digits(digits, dtype)
    if x.dtype.itemsize > 1 and jnp.issubdtype(x.dtype, jnp.floating):
        values = rounding.upcast(x, dtype, allow_bitcast=False)
    unshifted = compute_statistics(values)
    mean = unshifted.shift + unshifted.mean / unshifted.prescale
    shifted = unshifted
    if integers.is_wide_integer(x):
        shifted = compute_statistics(integers.subtract_maximum(digits, samples.axes, dtype))
    variance = shifted.variance / shifted.prescale / shifted.prescale
    return reduced_axes.restore_reduced_axes(mean, operand), reduced_axes.restore_reduced_axes(
        variance, operand
    )


def _build_options(
    axis: Axes,
    center: bool,
    dtype: DTypeLike | None,
    scale_offset: float,
    implementation: Implementation,
) -> Options:
    if center not in (True, False):
        raise TypeError(f"center must be True or False; got {center!r}.")
    axes = validation.validate_integers("axis", axis)
    implementations = validation.validate_implementations(implementation)
    return Options(
        axes, bool(center), dtype, implementations, validation.validate_scale_offset(scale_offset)
    )
