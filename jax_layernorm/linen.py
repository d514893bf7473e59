"""The layer for flax.linen."""

import numbers
from collections.abc import Callable
from typing import Any, Self, cast, overload

import jax
from flax import linen as nn
from jax.typing import ArrayLike

from jax_layernorm._src.core.activations import Activation
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import contexts, flax_support, validation
from jax_layernorm._src.frontend.acceleration import AccelerationContext
from jax_layernorm.functional import MLPACK_EPSILON


class _Norm(nn.Module):
    """What our modules add to the Flax norm that follows this class among their bases."""

    scale_init: nn.initializers.Initializer = flax_support.identity_scale
    implementation: validation.Implementation = None
    scale_offset: float = 0.0
    activation: Activation | None = None

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        if cls.__module__ == __name__ and ("rngs" in kwargs or "num_features" in kwargs):
            raise TypeError(
                f"ln.{cls.__name__} is the linen module, which takes neither a size nor rngs. "
                f"For NNX, write ln.nnx.{cls.__name__}(num_features, rngs=rngs)."
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        name = type(self).__name__
        epsilon = self.epsilon
        is_size = isinstance(epsilon, numbers.Integral) and int(epsilon) > 0
        if is_size or isinstance(epsilon, tuple | list):
            kind = "RMSNorm" if isinstance(self, nn.RMSNorm) else "LayerNorm"
            raise TypeError(
                f"{name}({epsilon}) sets epsilon, not the size, which comes from the input. Write "
                f"{name}(), or give epsilon as a float: {name}(epsilon=1e-5). For NNX, write "
                f"ln.nnx.{kind}({epsilon}, rngs=rngs)."
            )
        validation.validate_epsilon(epsilon)
        extras = flax_support.ExtraOptions(self.implementation, self.scale_offset, self.activation)
        vars(self).update(extras.validate()._asdict())
        super().__post_init__()

    @overload
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: None = None
    ) -> jax.Array: ...

    @overload
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike
    ) -> tuple[jax.Array, jax.Array]: ...

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array | tuple[jax.Array, jax.Array]:
        """Returns y. Given `residual`, returns the norm of x + residual, and that sum."""
        extras = flax_support.ExtraOptions(self.implementation, self.scale_offset, self.activation)
        layer = cast(flax_support.LinenNorm, self)
        if flax_support.needs_flax_fallback(layer, extras, x, residual):
            return flax_support.call_unfused(super().__call__, x, mask, residual)
        return _apply_norm(layer, extras, x, mask=mask, residual=residual)


class LayerNorm(_Norm, nn.LayerNorm):
    """`flax.linen.LayerNorm`, with its arguments, parameters and output dtype, on our layer.

    `epsilon` defaults to mlpack's 1e-8, not Flax's 1e-6. `use_fast_variance` and
    `force_float32_reductions` only permit lower accuracy; the result is always the accurate one.
    `implementation`, `scale_offset` and `activation` are as in `layer_norm`. By default the scale
    starts at 1 - scale_offset.

    >>> x = jax.numpy.array([1.0, 2.0])
    >>> (y, residual_out), _ = LayerNorm().init_with_output(jax.random.key(0), x, residual=x)
    >>> y.round(3), residual_out
    (Array([-1.,  1.], dtype=float32), Array([2., 4.], dtype=float32))
    """

    epsilon: float = MLPACK_EPSILON


class RMSNorm(_Norm, nn.RMSNorm):
    """`flax.linen.RMSNorm` on our layer, with Flax's default epsilon. See `LayerNorm`."""


def accelerate(implementation: validation.Implementation = None) -> AccelerationContext:
    """Inside this context every stock `flax.linen.LayerNorm` and `RMSNorm` runs on our layer.

    Each keeps its own epsilon, options and parameters. It acts on this thread, inside or outside
    `jax.jit`, and is also a decorator: `@accelerate()`. It warns if an NNX norm is called under it.
    """
    if not isinstance(implementation, str) and hasattr(implementation, "__dict__"):
        raise TypeError(
            f"ln.linen.accelerate takes no model or function; got {type(implementation).__name__}. "
            "Write `with ln.linen.accelerate(): model.apply(...)`, or decorate a function with "
            "@ln.linen.accelerate(). For NNX, write model = ln.nnx.accelerate(model)."
        )
    extras = flax_support.ExtraOptions(validation.validate_implementations(implementation))
    return AccelerationContext(_intercept_method, extras, flax_support.get_call_site())


def _intercept_method(
    method: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: nn.module.InterceptorContext,
) -> object:
    layer = context.module
    extras = contexts.acceleration_extras.value
    if not isinstance(layer, nn.LayerNorm | nn.RMSNorm) or isinstance(layer, _Norm):
        return method(*args, **kwargs)
    # Flax must refuse `residual` here too, or the model would run only inside the context.
    is_valid_call = context.method_name == "__call__" and "residual" not in kwargs
    if is_valid_call and layer.scope is not None:
        if type(layer).__call__ not in (nn.LayerNorm.__call__, nn.RMSNorm.__call__):
            flax_support.log_acceleration(layer.path, layer, "its class overrides __call__")
        elif flax_support.needs_flax_fallback(layer, extras, args[0] if args else kwargs.get("x")):
            flax_support.log_acceleration(layer.path, layer, "it works on complex numbers")
        else:
            flax_support.log_acceleration(layer.path, layer)
            return _apply_norm(layer, extras, *args, **kwargs)
    return method(*args, **kwargs)


def _apply_norm(
    layer: flax_support.LinenNorm,
    extras: flax_support.ExtraOptions,
    /,
    x: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    x = validation.convert_to_array("x", x)
    center = isinstance(layer, nn.LayerNorm)
    shape = flax_support.get_feature_shape(layer, x)
    scale = None
    bias = None
    if layer.use_scale:
        init = flax_support.resolve_scale_init(layer.scale_init, extras.scale_offset)
        scale = layer.param("scale", init, shape, layer.param_dtype)
    if center and layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    residual = validation.convert_to_array("residual", residual)
    inputs = Inputs(x=x, scale=scale, bias=bias, residual=residual, mask=mask)
    return flax_support.normalize(layer, inputs, center, extras)
