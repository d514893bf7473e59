"""mlpack's LayerNorm, and the norms that derive from it, as pure functions."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.core.activations import Activation
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import contexts, groups, shapes, validation
from jax_layernorm._src.frontend.entry import call_layer
from jax_layernorm._src.frontend.moments import compute_moments
from jax_layernorm._src.frontend.options import CallOptions
from jax_layernorm._src.frontend.validation import Axes, Implementation

MLPACK_EPSILON = 1e-8
FLAX_EPSILON = 1e-6


def init(
    size: Axes, dtype: DTypeLike = jnp.float32, *, scale_offset: float = 0.0
) -> dict[str, jax.Array]:
    """Creates the parameters of a new layer, for `apply`.

    >>> init(3)["scale"]
    Array([1., 1., 1.], dtype=float32)
    >>> init(3, scale_offset=1.0)["scale"]
    Array([0., 0., 0.], dtype=float32)

    Args:
        size: The number of features, or the shape of several normalised axes.
        dtype: The floating dtype of the parameters.
        scale_offset: The `scale_offset` that will be passed to `apply`.

    Returns:
        A dict with "scale" (mlpack's gamma), filled with `1 - scale_offset`, and "bias" (mlpack's
        beta), filled with zeros.

    Raises:
        TypeError: If `size` is not an int or a tuple of ints, or `dtype` is not floating.
        ValueError: If a size is not positive.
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
    epsilon: ArrayLike = MLPACK_EPSILON,
    center: bool = True,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Applies the layer with the parameters from `init`.

    >>> apply(init(2), jnp.array([[1.0, 3.0]])).round(3)
    Array([[-1.,  1.]], dtype=float32)

    Args:
        params: A mapping with "scale" and "bias". Either may be absent or None.
        x: Floats or integers, of any rank.
        axis: The axis or axes to normalise. By default they are the trailing axes whose shape the
            parameters have, or the last axis if there are no parameters. `axis=0` is mlpack's
            layout, with one sample per column.
        epsilon, center, mask, dtype, scale_offset, activation, implementation: As in `layer_norm`.

    Returns:
        The normalised array, with x's shape.

    Raises:
        TypeError: If `params` is not a mapping, or as in `layer_norm`.
        ValueError: If `params` has another key, if `axis` is None and the parameters' shape does
            not determine it, or as in `layer_norm`.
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
    scale = validation.convert_scale(params.get("scale"), x)
    bias = validation.convert_to_array("bias", params.get("bias"))
    if axis is None:
        axis = shapes.infer_axes(x, scale, bias)
    options = _build_options(axis, center, dtype, scale_offset, implementation)
    inputs = Inputs(x=x, epsilon=epsilon, scale=scale, bias=bias, mask=mask)
    return call_layer(options, inputs, activation).y


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = MLPACK_EPSILON,
    center: bool = True,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Computes `scale * (x - mean) / sqrt(variance + epsilon) + bias`.

    >>> [round(y, 3) for y in layer_norm(40000 + jnp.arange(4.0)).tolist()]
    [-1.342, -0.447, 0.447, 1.342]

    Args:
        x: Floats or integers, of any rank.
        scale, bias: Optional, with the shape of the normalised axes in x's order. Any other shape
            broadcasts to x: (B, 1, D) is adaLN, and a scalar is shared by all elements.
        axis: The axis or axes to normalise.
        epsilon: Added to the variance. It may be a scalar array, traced or not.
        center: Whether to subtract the mean. False gives RMSNorm.
        mask: Broadcasts to x, and selects the elements that the statistics use.
        dtype: The result's dtype. By default it is x's, or float32 for integers.
        scale_offset: A number added to `scale`, in float32 or wider.
        activation: An elementwise function applied to the result. The kernels fuse `jax.nn.relu`
            and `jax.nn.silu`.
        implementation: "xla", "llvm" or "mosaic_gpu", or a sequence of these in order of
            preference, or "reference" for ordinary `jax.numpy` operations. None follows
            `default_implementation`. Outside that context it selects "llvm" for most calls on a
            CPU, and "xla" otherwise.

    Returns:
        The normalised array, with x's shape.

    Raises:
        TypeError: If an array is not real, an option has the wrong type, or `scale` is Python ints
            that equal x's trailing shape, like PyTorch's `normalized_shape`.
        ValueError: If an axis, a parameter or the mask does not match x's shape, `epsilon` is
            negative or not finite, or no named implementation supports the call.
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
    epsilon: ArrayLike = FLAX_EPSILON,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Computes `scale * x / sqrt(mean(x ** 2) + epsilon)`.

    >>> [round(y, 3) for y in rms_norm(jnp.array([1.0, 7.0]), jnp.array([1.0, 2.0])).tolist()]
    [0.2, 2.8]

    Args:
        x: Floats or integers, of any rank.
        epsilon: Added to the mean square. The default is Flax's.
        scale, bias, axis, mask, dtype, scale_offset, activation, implementation: As in
            `layer_norm`.

    Returns:
        The normalised array, with x's shape.

    Raises:
        TypeError, ValueError: As in `layer_norm`.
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
    epsilon: ArrayLike = MLPACK_EPSILON,
    center: bool = True,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Adds a residual to x and normalises the sum. The kernels do both in one pass.

    >>> y, residual_out = add_layer_norm(jnp.array([1.0, 2.0]), jnp.array([0.0, 1.0]))
    >>> y.round(3), residual_out
    (Array([-1.,  1.], dtype=float32), Array([1., 3.], dtype=float32))

    Args:
        x: Floats or integers, of any rank.
        residual: An array of x's shape.
        scale, bias, axis, epsilon, center, mask, dtype, scale_offset, activation, implementation:
            As in `layer_norm`.

    Returns:
        `layer_norm(x + residual, ...)` and `x + residual`.

    Raises:
        TypeError: If `residual` is None, or as in `layer_norm`.
        ValueError: If `residual` does not have x's shape, or as in `layer_norm`.
    """
    options = _build_options(axis, center, dtype, scale_offset, implementation)
    if residual is None:
        raise TypeError("residual must be an array of real numbers; got None.")
    inputs = Inputs(x=x, epsilon=epsilon, scale=scale, bias=bias, residual=residual, mask=mask)
    y, residual_out = call_layer(options, inputs, activation)
    assert residual_out is not None
    return y, residual_out


def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    channel_axis: int = -1,
    epsilon: ArrayLike = FLAX_EPSILON,
    center: bool = True,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    scale_offset: float = 0.0,
    activation: Activation | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalises each group of adjacent channels in each example, together with all its pixels.

    One group for each channel gives an instance norm.

    >>> group_norm(jnp.array([[1.0, 3.0, 10.0, 30.0]]), 2).round(3)
    Array([[-1.,  1., -1.,  1.]], dtype=float32)

    Args:
        x: Floats or integers. Axis 0 is the batch, and every axis other than that and
            `channel_axis` is spatial.
        num_groups: The number of groups, which must divide the number of channels.
        scale, bias: Optional, of shape (channels,).
        channel_axis: The axis of the channels: -1 in Flax's layout, and 1 in PyTorch's.
        epsilon: Added to the variance. The default is Flax's.
        center, mask, dtype, scale_offset, activation, implementation: As in `layer_norm`.

    Returns:
        The normalised array, with x's shape.

    Raises:
        TypeError: If `num_groups` or `channel_axis` is not an int, or as in `layer_norm`.
        ValueError: If `channel_axis` is the batch axis, `num_groups` does not divide the number of
            channels, a parameter's shape is not (channels,), or as in `layer_norm`.
    """
    x = validation.convert_to_array("x", x)
    scale = validation.convert_to_array("scale", scale)
    bias = validation.convert_to_array("bias", bias)
    num_groups = validation.validate_integer("num_groups", num_groups)
    channel_axis = validation.validate_integer("channel_axis", channel_axis)
    groups.check_channels(Inputs(x=x, scale=scale, bias=bias), num_groups, channel_axis)
    options = _build_options(-1, center, dtype, scale_offset, implementation)._replace(
        axes=tuple(range(1, x.ndim)), feature_axes=(channel_axis % x.ndim,), group_count=num_groups
    )
    inputs = Inputs(x=x, epsilon=epsilon, scale=scale, bias=bias, mask=mask)
    return call_layer(options, inputs, activation).y


def moments(x: ArrayLike, axis: Axes = -1) -> tuple[jax.Array, jax.Array]:
    """Computes the statistics that mlpack's layer reports as `Mean()` and `Variance()`.

    >>> moments(jnp.array([[1.0, 3.0]]))
    (Array([2.], dtype=float32), Array([1.], dtype=float32))

    Args:
        x: Floats or integers, of any rank.
        axis: The axis or axes to reduce over.

    Returns:
        The mean, and the variance with the number of elements as its divisor. Both have x's shape
        without `axis`. They are float64 if x is, and otherwise float32.

    Raises:
        TypeError: If `x` is not real, or `axis` is not an int or a tuple of ints.
        ValueError: If an axis is out of range, repeated or empty.
    """
    axes = validation.validate_integers("axis", axis)
    return compute_moments(validation.convert_to_array("x", x), axes)


def default_implementation(implementation: Implementation) -> contexts.ReentrantContext:
    """Sets what `implementation=None` means, in functions, modules and both `accelerate`s.

    The setting applies to the thread that enters the context, and the innermost context decides.
    It is part of jit's cache key, so it also reaches a function that has been compiled before. A
    call that names an implementation keeps it.

    >>> with default_implementation("reference"):
    ...     "layer_norm_forward" in str(jax.make_jaxpr(layer_norm)(jnp.ones(4)))
    False

    Args:
        implementation: As in `layer_norm`. None restores the platform's default.

    Returns:
        A context manager, which is also a decorator.

    Raises:
        ValueError: If `implementation` is not a valid name or sequence of names.
    """
    names = validation.validate_implementations(implementation)
    return contexts.ReentrantContext(partial(contexts.set_default_implementations, names))


def _build_options(
    axis: Axes,
    center: bool,
    dtype: DTypeLike | None,
    scale_offset: float,
    implementation: Implementation,
) -> CallOptions:
    if center not in (True, False):
        raise TypeError(f"center must be True or False; got {center!r}.")
    return CallOptions(
        axes=validation.validate_integers("axis", axis),
        center=bool(center),
        dtype=dtype,
        implementations=validation.validate_implementations(implementation),
        scale_offset=validation.validate_scale_offset(scale_offset),
    )
