"""The norms for flax.linen, and `accelerate`, which runs Flax's own norms on our layer."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, cast, overload

import jax
from flax import linen as nn
from jax.typing import ArrayLike

from jax_layernorm._src.core.activations import Activation
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import contexts, flax_support, validation
from jax_layernorm._src.frontend.flax_support import ExtraOptions, LinenNorm, ModuleResult, NormAxes
from jax_layernorm._src.frontend.validation import AnyArray
from jax_layernorm.functional import MLPACK_EPSILON

_STOCK_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.InstanceNorm)


class _Norm(nn.Module):
    """What our modules add to Flax's. Each lists this class before Flax's among its bases."""

    scale_init: nn.initializers.Initializer = flax_support.initialize_identity_scale
    implementation: validation.Implementation = None
    scale_offset: float = 0.0
    activation: Activation | None = None

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        if cls.__module__ == __name__:  # A user's subclass may take other arguments.
            _refuse_size_argument(cls, args, kwargs)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validation.validate_epsilon(self.epsilon)
        extras = ExtraOptions(self.implementation, self.scale_offset, self.activation)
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
    ) -> ModuleResult:
        """Normalises `x`.

        Args:
            x: The input.
            mask: Broadcasts to x, and selects the elements that the statistics use.
            residual: An array of x's shape, which is added to x first.

        Returns:
            y. Given `residual`, it returns the norm of `x + residual`, and that sum.

        Raises:
            ValueError: If the module's axes or groups, `mask` or `residual` do not match x's shape.
        """
        extras = ExtraOptions(self.implementation, self.scale_offset, self.activation)
        layer = cast(LinenNorm, self)
        if flax_support.needs_flax_fallback(layer, extras, x, residual):
            return flax_support.add_residual_and_call(super().__call__, x, mask, residual)
        return _apply_norm(layer, extras, super().__call__, x, mask=mask, residual=residual)


class LayerNorm(_Norm, nn.LayerNorm):
    """`flax.linen.LayerNorm` on our layer, with Flax's arguments, parameters and output dtype.

    >>> x = jax.numpy.array([1.0, 2.0])
    >>> (y, residual_out), _ = LayerNorm().init_with_output(jax.random.key(0), x, residual=x)
    >>> y.round(3), residual_out
    (Array([-1.,  1.], dtype=float32), Array([2., 4.], dtype=float32))

    Args:
        epsilon: Added to the variance. The default is mlpack's 1e-8, not Flax's 1e-6.
        scale_init: By default the scale starts at `1 - scale_offset`.
        use_fast_variance, force_float32_reductions: Ignored. The result is always the accurate one.
        implementation, scale_offset, activation: As in `layer_norm`.

    Raises:
        TypeError: If it is given a size or `rngs`, as an NNX module is.
        ValueError: If `epsilon`, `implementation` or `scale_offset` has an invalid value.
    """

    epsilon: float = MLPACK_EPSILON


class RMSNorm(_Norm, nn.RMSNorm):
    """`flax.linen.RMSNorm` on our layer, with Flax's arguments, parameters and output dtype.

    Args:
        epsilon: Added to the mean square. The default is Flax's 1e-6.
        scale_init, implementation, scale_offset, activation: As in `LayerNorm`.

    Raises:
        TypeError, ValueError: As in `LayerNorm`.
    """


class GroupNorm(_Norm, nn.GroupNorm):
    """`flax.linen.GroupNorm` on our layer, with Flax's arguments, parameters and output dtype.

    >>> x = jax.numpy.array([[1.0, 3.0, 10.0, 30.0]])
    >>> GroupNorm(num_groups=2).init_with_output(jax.random.key(0), x)[0].round(3)
    Array([[-1.,  1., -1.,  1.]], dtype=float32)

    Args:
        num_groups: The number of groups that the last axis of x is split into.
        group_size: The number of channels in a group. To use it, pass `num_groups=None`.
        epsilon: Added to the variance. The default is Flax's 1e-6.
        scale_init, implementation, scale_offset, activation: As in `LayerNorm`.

    Raises:
        TypeError, ValueError: As in `LayerNorm`.
    """


class InstanceNorm(_Norm, nn.InstanceNorm):
    """`flax.linen.InstanceNorm` on our layer, with Flax's arguments, parameters and output dtype.

    Args:
        feature_axes: The axes of the channels. All other axes after the batch are normalised.
        epsilon: Added to the variance. The default is Flax's 1e-6.
        scale_init, implementation, scale_offset, activation: As in `LayerNorm`.

    Raises:
        TypeError, ValueError: As in `LayerNorm`.
    """


def accelerate(implementation: validation.Implementation = None) -> contexts.ReentrantContext:
    """Runs Flax's own linen norms on our layer, inside a `with` statement or a decorated function.

    It reaches `LayerNorm`, `RMSNorm`, `GroupNorm` and `InstanceNorm`, inside or outside `jax.jit`,
    on the thread that enters it. Each norm keeps its own epsilon, options and parameters. A
    subclass that overrides `__call__` is left alone, and so is any NNX norm.

    Args:
        implementation: As in `layer_norm`.

    Returns:
        A context manager, which is also a decorator.

    Raises:
        TypeError: If it is given a model or a function.
        ValueError: If `implementation` is not a valid name or sequence of names.
    """
    if not isinstance(implementation, str) and hasattr(implementation, "__dict__"):
        raise TypeError(
            f"ln.linen.accelerate takes no model or function; got {type(implementation).__name__}. "
            "Write `with ln.linen.accelerate(): model.apply(...)`, or decorate a function with "
            "@ln.linen.accelerate(). For NNX, write model = ln.nnx.accelerate(model)."
        )
    extras = ExtraOptions(validation.validate_implementations(implementation))
    return contexts.ReentrantContext(partial(_intercept_norms, extras))


@contextlib.contextmanager
def _intercept_norms(extras: ExtraOptions) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if contexts.acceleration_extras.value is None:  # A nested context shares the interceptor.
            stack.enter_context(nn.intercept_methods(_intercept_method))
        stack.enter_context(contexts.acceleration_extras(extras))
        yield


def _intercept_method(
    method: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: nn.module.InterceptorContext,
) -> object:
    """Runs a stock norm's `__call__` on our layer. linen calls this for every module's methods."""
    layer = context.module
    if not isinstance(layer, _STOCK_NORMS) or isinstance(layer, _Norm):
        return method(*args, **kwargs)
    # Invalid calls are left for Flax to refuse. If a stock norm took `residual` here, the model
    # would run only inside the context.
    if context.method_name != "__call__" or "residual" in kwargs or layer.scope is None:
        return method(*args, **kwargs)

    extras = contexts.acceleration_extras.value
    skip_reason = None
    if not any(type(layer).__call__ is norm.__call__ for norm in _STOCK_NORMS):
        skip_reason = "its class overrides __call__"
    elif flax_support.needs_flax_fallback(layer, extras, args[0] if args else kwargs.get("x")):
        skip_reason = "it works on complex numbers"
    flax_support.log_acceleration(layer.path, layer, skip_reason)
    if skip_reason:
        return method(*args, **kwargs)
    return _apply_norm(layer, extras, method, *args, **kwargs)


def _apply_norm(
    layer: LinenNorm,
    extras: ExtraOptions,
    call_flax: Callable[..., object],
    /,
    x: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
) -> ModuleResult:
    """Declares the parameters of `layer` as Flax does, and computes its result on our layer.

    `call_flax` is Flax's own `__call__`, bound to `layer`.
    """
    x = validation.convert_to_array("x", x)
    residual = validation.convert_to_array("residual", residual)
    axes = _get_axes(layer, x)
    if isinstance(layer, nn.InstanceNorm) and 0 in axes.feature_axes:
        call_flax(x)  # This raises Flax's error about the batch axis.
    feature_shape = axes.get_feature_shape(x)
    center = not isinstance(layer, nn.RMSNorm)
    scale = None
    bias = None
    if layer.use_scale:
        scale_init = flax_support.resolve_scale_init(layer.scale_init, extras.scale_offset)
        scale = layer.param("scale", scale_init, feature_shape, layer.param_dtype)
    if center and layer.use_bias:
        bias = layer.param("bias", layer.bias_init, feature_shape, layer.param_dtype)
    inputs = Inputs(x=x, scale=scale, bias=bias, residual=residual, mask=mask)
    return flax_support.normalize(layer, inputs, axes, center, extras)


def _get_axes(layer: LinenNorm, x: AnyArray) -> NormAxes:
    if isinstance(layer, nn.InstanceNorm):
        return flax_support.get_instance_norm_axes(x, layer.feature_axes)
    if not isinstance(layer, nn.GroupNorm):
        return flax_support.get_layer_norm_axes(x, layer.reduction_axes, layer.feature_axes)
    if layer.reduction_axes is not None:
        axes = flax_support.canonicalize_axes("reduction_axes", layer.reduction_axes, x)
        if x.ndim - 1 not in axes:
            raise ValueError(
                f"reduction_axes={layer.reduction_axes} must include the last axis of x, which "
                f"holds the channels; x has shape {x.shape}."
            )
    return flax_support.get_group_norm_axes(x, layer.reduction_axes, _get_group_count(layer, x))


def _get_group_count(layer: nn.GroupNorm, x: AnyArray) -> int:
    if (layer.num_groups is None) == (layer.group_size is None):
        raise ValueError(
            f"GroupNorm needs either num_groups or group_size; got num_groups={layer.num_groups} "
            f"and group_size={layer.group_size}. To use group_size, pass num_groups=None. The "
            "number of channels comes from the input."
        )
    if layer.group_size is None:
        return validation.validate_integer("num_groups", cast(int, layer.num_groups))
    group_size = validation.validate_integer("group_size", layer.group_size)
    if not x.ndim or group_size < 1 or x.shape[-1] % group_size != 0:
        raise ValueError(
            f"group_size={group_size} must be a positive divisor of the number of channels, which "
            f"is the last size in x's shape {x.shape}."
        )
    group_count: int = x.shape[-1] // group_size
    return group_count


def _refuse_size_argument(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Refuses the constructor arguments of an NNX or PyTorch norm."""
    name = cls.__name__
    if "rngs" in kwargs or "num_features" in kwargs:
        raise TypeError(
            f"ln.{name} is the linen module, which takes neither a size nor rngs. "
            f"For NNX, write ln.nnx.{name}(num_features, rngs=rngs)."
        )
    if not args or issubclass(cls, nn.GroupNorm):  # GroupNorm's first argument is num_groups.
        return
    epsilon = args[0]
    is_positive_integer = isinstance(epsilon, numbers.Integral) and int(epsilon) > 0
    if is_positive_integer or isinstance(epsilon, tuple | list):
        raise TypeError(
            f"{name}({epsilon}) sets epsilon, not the size, which comes from the input. Write "
            f"{name}(), or give epsilon by keyword: {name}(epsilon=1e-5). For NNX, write "
            f"ln.nnx.{name}({epsilon}, rngs=rngs)."
        )
