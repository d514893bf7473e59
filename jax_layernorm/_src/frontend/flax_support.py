"""What the linen and NNX modules share: the options of Flax's norms, mapped onto our layer."""

import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.backends.dispatch import logger
from jax_layernorm._src.backends.xla.across_devices import Devices
from jax_layernorm._src.core import activations
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import shapes, validation
from jax_layernorm._src.frontend.entry import call_layer
from jax_layernorm._src.frontend.options import CallOptions
from jax_layernorm._src.frontend.validation import AnyArray

if TYPE_CHECKING:  # Flax is slow to import, and the functions do not need it
    from flax import linen, nnx

# Flax's norms, and so ours, which are their subclasses.
type LinenNorm = linen.LayerNorm | linen.RMSNorm
type NnxNorm = nnx.LayerNorm | nnx.RMSNorm
type FlaxNorm = LinenNorm | NnxNorm


class ExtraOptions(NamedTuple):
    """The options that our modules add to Flax's."""

    implementation: validation.Implementation = None
    scale_offset: float = 0.0
    activation: activations.Activation | None = None

    def validate(self) -> "ExtraOptions":
        """Returns hashable options, as the attributes of a module must be."""
        names = validation.validate_implementations(self.implementation)
        return ExtraOptions(
            self.implementation if isinstance(self.implementation, str) else names,
            validation.validate_scale_offset(self.scale_offset),
            activations.canonicalize(self.activation),
        )


def identity_scale(
    key: jax.Array, shape: Sequence[int], dtype: DTypeLike | None = jnp.float32, **options: Any
) -> jax.Array:
    """The default `scale_init`: ones, less the module's `scale_offset`."""
    return jax.nn.initializers.ones(key, shape, dtype, **options)


def resolve_scale_init(init: Initializer, offset: float) -> Initializer:
    return jax.nn.initializers.constant(1 - offset) if init is identity_scale and offset else init


def log_acceleration(
    path: Sequence[Hashable], layer: FlaxNorm, skip_reason: str | None = None
) -> None:
    action = "left" if skip_reason else "swapped"
    suffix = f": {skip_reason}" if skip_reason else ""
    location = "/".join(map(str, path))
    logger.info("accelerate %s %s at /%s%s", action, type(layer).__name__, location, suffix)


class CallSite(NamedTuple):
    filename: str
    line_number: int


def get_call_site() -> CallSite:
    """The line that called the function that calls this one."""
    frame = sys._getframe(2)
    return CallSite(frame.f_code.co_filename, frame.f_lineno)


_issued_warnings: set[tuple[str, CallSite]] = set()


def warn_once(message: str, call_site: CallSite) -> None:
    """Python's own record of warnings is cleared whenever a library changes the filters."""
    if (message, call_site) not in _issued_warnings:
        warnings.warn_explicit(message, UserWarning, *call_site)
        _issued_warnings.add((message, call_site))


def needs_flax_fallback(layer: FlaxNorm, extras: ExtraOptions, *terms: object) -> bool:
    """mlpack's layer has no complex dtypes. Flax's does, but supports none of `extras`."""
    dtypes = [layer.dtype, layer.param_dtype, *(getattr(term, "dtype", None) for term in terms)]
    is_complex = any(d is not None and jnp.issubdtype(d, jnp.complexfloating) for d in dtypes)
    return is_complex and not extras.scale_offset and extras.activation is None


def get_feature_shape(layer: FlaxNorm, x: AnyArray) -> tuple[int, ...]:
    return tuple(x.shape[axis] for axis in _get_axes(layer, "feature_axes", x))


def _get_axes(layer: FlaxNorm, name: str, x: AnyArray) -> tuple[int, ...]:
    """Flax lets an axis be named twice."""
    axes = validation.validate_integers(name, getattr(layer, name))
    if axes == (-1,) and x.ndim:  # the checks would take longer than a small eager call
        return (x.ndim - 1,)
    return tuple(sorted({shapes.canonicalize_axis(name, axis, x.shape) for axis in axes}))


def normalize(
    layer: FlaxNorm, inputs: Inputs[ArrayLike], center: bool, extras: ExtraOptions
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Applies the options of `layer`, which also supplies `inputs.epsilon`."""
    x = cast(AnyArray, inputs.x)  # the caller converted it, to find the parameters' shape
    dtype = layer.dtype
    if dtype is None:
        promoted = (x, inputs.residual, inputs.scale, inputs.bias)
        dtype = jnp.result_type(*(value for value in promoted if value is not None))
        dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else None
    devices = None
    if layer.axis_name is not None:
        names = tuple(layer.axis_name) if isinstance(layer.axis_name, list) else layer.axis_name
        groups = layer.axis_index_groups
        devices = Devices(names, None if groups is None else tuple(map(tuple, groups)))
    options = CallOptions(
        axes=_get_axes(layer, "reduction_axes", x),
        center=center,
        dtype=dtype,
        implementations=validation.validate_implementations(extras.implementation),
        scale_offset=extras.scale_offset,
        feature_axes=_get_axes(layer, "feature_axes", x),
        devices=devices,
    )
    outputs = call_layer(options, inputs._replace(epsilon=layer.epsilon), extras.activation)
    return outputs.y if outputs.residual_out is None else (outputs.y, outputs.residual_out)


def call_unfused(
    norm: Callable[..., jax.Array], x: ArrayLike, mask: ArrayLike | None, residual: ArrayLike | None
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Calls `norm(x, mask=mask)`, which takes no residual, after adding any to x."""
    if residual is None:
        return norm(x, mask=mask)
    validation.check_residual_shape(jnp.shape(residual), jnp.shape(x))
    residual_out = jnp.add(x, residual)
    return norm(residual_out, mask=mask), residual_out
