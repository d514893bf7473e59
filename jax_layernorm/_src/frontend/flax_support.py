"""What the linen and NNX modules share: the attributes of Flax's norms, mapped onto our layer.

A *stock* norm is an instance of one of Flax's own classes. Our modules are subclasses of those, so
the functions here take either kind as `layer`.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.backends.dispatch import logger
from jax_layernorm._src.backends.xla.across_devices import CollectiveAxes
from jax_layernorm._src.core import activations
from jax_layernorm._src.core.operands import Inputs, Outputs
from jax_layernorm._src.frontend import shapes, validation
from jax_layernorm._src.frontend.entry import call_layer
from jax_layernorm._src.frontend.options import CallOptions
from jax_layernorm._src.frontend.validation import AnyArray, Axes

if TYPE_CHECKING:
    from flax import linen, nnx

type LinenNorm = linen.LayerNorm | linen.RMSNorm | linen.GroupNorm | linen.InstanceNorm
type NnxNorm = nnx.LayerNorm | nnx.RMSNorm | nnx.GroupNorm | nnx.InstanceNorm
type FlaxNorm = LinenNorm | NnxNorm

# What a module returns: y, or y and `x + residual` if it was given a residual.
type ModuleResult = jax.Array | tuple[jax.Array, jax.Array]


class ExtraOptions(NamedTuple):
    """The options that our modules add to Flax's."""

    implementation: validation.Implementation = None
    scale_offset: float = 0.0
    activation: activations.Activation | None = None

    def validate(self) -> "ExtraOptions":
        """Checks the options, and returns them in a hashable form, as module attributes need."""
        names = validation.validate_implementations(self.implementation)
        return ExtraOptions(
            self.implementation if isinstance(self.implementation, str) else names,
            validation.validate_scale_offset(self.scale_offset),
            activations.canonicalize(self.activation),
        )


class NormAxes(NamedTuple):
    """The axes of x that a module works on. All are sorted and non-negative.

    Attributes:
        reduction_axes: The axes that are normalised.
        feature_axes: The axes that the scale and the bias lie along.
        group_count: For a GroupNorm, the number of groups along the feature axis.
    """

    reduction_axes: tuple[int, ...]
    feature_axes: tuple[int, ...]
    group_count: int | None = None

    def get_feature_shape(self, x: AnyArray) -> tuple[int, ...]:
        return tuple(x.shape[axis] for axis in self.feature_axes)


def get_layer_norm_axes(x: AnyArray, reduction_axes: Axes, feature_axes: Axes) -> NormAxes:
    """Returns the axes of a LayerNorm or an RMSNorm that has these attributes."""
    return NormAxes(
        canonicalize_axes("reduction_axes", reduction_axes, x),
        canonicalize_axes("feature_axes", feature_axes, x),
    )


def get_instance_norm_axes(x: AnyArray, feature_axes: Axes) -> NormAxes:
    """Returns the axes of an InstanceNorm, which normalises all but the batch and the features."""
    channel_axes = canonicalize_axes("feature_axes", feature_axes, x)
    return NormAxes(tuple(a for a in range(1, x.ndim) if a not in channel_axes), channel_axes)


def get_group_norm_axes(x: AnyArray, reduction_axes: Axes | None, group_count: int) -> NormAxes:
    """Returns the axes of a GroupNorm, whose channels are the last axis of `x`."""
    channel_axis = shapes.canonicalize_axis("the channel axis", -1, x.shape)
    if group_count < 1 or x.shape[channel_axis] % group_count != 0:
        raise ValueError(
            f"num_groups={group_count} must be a positive divisor of the {x.shape[channel_axis]} "
            f"channels that x of shape {x.shape} has along its last axis."
        )
    if reduction_axes is None:
        spatial_axes = tuple(range(1, channel_axis))
    else:
        # Flax takes the highest of these axes to be the channel axis. NNX does not check that.
        spatial_axes = canonicalize_axes("reduction_axes", reduction_axes, x)[:-1]
    return NormAxes((*spatial_axes, channel_axis), (channel_axis,), group_count)


def canonicalize_axes(name: str, value: Axes, x: AnyArray) -> tuple[int, ...]:
    """Returns the attribute `name` as sorted, non-negative axes of `x`. Flax allows repeats."""
    axes = validation.validate_integers(name, value)
    if axes == (-1,) and x.ndim:  # The general case would slow a small eager call noticeably.
        return (x.ndim - 1,)
    return tuple(sorted({shapes.canonicalize_axis(name, axis, x.shape) for axis in axes}))


def initialize_identity_scale(
    key: jax.Array, shape: Sequence[int], dtype: DTypeLike | None = jnp.float32, **options: Any
) -> jax.Array:
    """Returns ones. This is the default `scale_init`, which `resolve_scale_init` recognises."""
    return jax.nn.initializers.ones(key, shape, dtype, **options)


def resolve_scale_init(scale_init: Initializer, scale_offset: float) -> Initializer:
    """Makes the default `scale_init` return `1 - scale_offset`, and leaves any other as it is."""
    if scale_init is initialize_identity_scale and scale_offset:
        return jax.nn.initializers.constant(1 - scale_offset)
    return scale_init


def log_acceleration(
    path: Sequence[Hashable], layer: FlaxNorm, skip_reason: str | None = None
) -> None:
    """Logs that `accelerate` swapped the `layer` at `path`, or left it for `skip_reason`."""
    action = "left" if skip_reason else "swapped"
    suffix = f": {skip_reason}" if skip_reason else ""
    location = "/".join(map(str, path))
    logger.info("accelerate %s %s at /%s%s", action, type(layer).__name__, location, suffix)


def needs_flax_fallback(layer: FlaxNorm, extras: ExtraOptions, *operands: object) -> bool:
    """Returns whether the call must run on Flax's own code, because it has complex numbers.

    Flax's code has no `scale_offset` or `activation`. With either of those this returns False, and
    our layer then refuses the complex numbers.
    """
    dtypes: tuple[Any, Any] = (layer.dtype, layer.param_dtype)
    is_complex = any(map(_is_complex_dtype, dtypes)) or _has_complex_operand(*operands)
    return is_complex and _has_only_flax_options(extras)


def normalize(
    layer: FlaxNorm, inputs: Inputs[Any], axes: NormAxes, center: bool, extras: ExtraOptions
) -> ModuleResult:
    """Computes a module's result on our layer.

    Args:
        layer: The module, which supplies epsilon, the output dtype and `axis_name`.
        inputs: x and any residual as arrays, the parameters in the shape of the feature axes, and
            the mask.
        axes: The axes of x that the module works on.
        center: Whether the mean is subtracted.
        extras: The options that Flax's classes do not have.

    Returns:
        y, or y and `x + residual` if there is a residual.
    """
    options = CallOptions(
        axes=axes.reduction_axes,
        center=center,
        dtype=_get_output_dtype(layer, inputs),
        implementations=validation.validate_implementations(extras.implementation),
        scale_offset=extras.scale_offset,
        feature_axes=axes.feature_axes,
        group_count=axes.group_count,
        collective_axes=_get_collective_axes(layer),
    )
    inputs = inputs._replace(epsilon=layer.epsilon)
    if _has_complex_operand(inputs.scale, inputs.bias) and _has_only_flax_options(extras):
        outputs = _apply_complex_parameters(options, inputs, axes)
    else:
        outputs = call_layer(options, inputs, extras.activation)
    return outputs.y if outputs.residual_out is None else (outputs.y, outputs.residual_out)


def add_residual_and_call(
    norm: Callable[..., jax.Array], x: ArrayLike, mask: ArrayLike | None, residual: ArrayLike | None
) -> ModuleResult:
    """Adds any `residual` to `x`, and then calls `norm(x, mask=mask)`, which takes no residual."""
    if residual is None:
        return norm(x, mask=mask)
    validation.check_residual_shape(jnp.shape(residual), jnp.shape(x))
    residual_out = jnp.add(x, residual)
    return norm(residual_out, mask=mask), residual_out


def _get_output_dtype(layer: FlaxNorm, inputs: Inputs[Any]) -> DTypeLike | None:
    """Returns `layer.dtype` if it is set, and otherwise promotes the operands' dtypes as Flax does.

    If the promoted dtype is an integer or a boolean, the result is None, which selects float32.
    """
    if layer.dtype is not None:
        dtype: DTypeLike = layer.dtype
        return dtype
    operands = [inputs.x, inputs.residual, inputs.scale, inputs.bias]
    operands = [value for value in operands if value is not None]
    dtype = inputs.x.dtype
    # `jnp.result_type` would take a seventh of a small eager call, and is rarely needed.
    if any(getattr(value, "dtype", None) is not dtype for value in operands):
        dtype = jnp.result_type(*operands)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else None


def _get_collective_axes(layer: FlaxNorm) -> CollectiveAxes | None:
    """Returns the module's `axis_name` and `axis_index_groups` in a hashable form."""
    if layer.axis_name is None:
        return None
    names = tuple(layer.axis_name) if isinstance(layer.axis_name, list) else layer.axis_name
    groups = layer.axis_index_groups
    return CollectiveAxes(names, None if groups is None else tuple(map(tuple, groups)))


def _apply_complex_parameters(
    options: CallOptions, inputs: Inputs[Any], axes: NormAxes
) -> Outputs[jax.Array]:
    """Normalises a real x on our layer, and then applies the complex scale or bias.

    A linen module learns its parameters' dtypes only by declaring them. After that it cannot fall
    back to Flax's `__call__`, which would declare them a second time.
    """
    real_dtype = jnp.finfo(jnp.promote_types(options.dtype or float, jnp.float32)).dtype
    y, residual_out = call_layer(
        options._replace(dtype=real_dtype), inputs._replace(scale=None, bias=None)
    )
    for parameter, combine in ((inputs.scale, jnp.multiply), (inputs.bias, jnp.add)):
        if parameter is not None:
            y = combine(y, shapes.lay_along_axes(parameter, axes.feature_axes, y.shape))
    return Outputs(y.astype(options.dtype), residual_out)


def _has_only_flax_options(extras: ExtraOptions) -> bool:
    return not extras.scale_offset and extras.activation is None


def _has_complex_operand(*operands: object) -> bool:
    return any(_is_complex_dtype(getattr(value, "dtype", None)) for value in operands)


@functools.cache  # Each eager call asks about several dtypes.
def _is_complex_dtype(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating)
