"""The norms for flax.nnx, and `accelerate`, which runs Flax's own norms on our layer."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Required, TypedDict, Unpack, cast, overload

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Axes, PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.core import activations
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import flax_support, validation
from jax_layernorm._src.frontend.flax_support import ExtraOptions, ModuleResult, NnxNorm, NormAxes
from jax_layernorm._src.frontend.validation import AnyArray
from jax_layernorm.functional import FLAX_EPSILON, MLPACK_EPSILON


class _CommonArguments(TypedDict, total=False):
    """The keyword arguments of all four modules, except epsilon, for type checkers and editors."""

    rngs: Required[nnx.Rngs]
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    use_scale: bool
    scale_init: nnx.Initializer
    axis_name: Hashable | Sequence[Hashable]
    axis_index_groups: Sequence[Sequence[int]] | None
    use_fast_variance: bool
    promote_dtype: PromoteDtypeFn
    scale_metadata: Mapping[str, object]
    implementation: validation.Implementation
    scale_offset: float
    activation: activations.Activation | None


class _BiasArguments(TypedDict, total=False):
    use_bias: bool
    bias_init: nnx.Initializer
    bias_metadata: Mapping[str, object]


class _RMSNormArguments(_CommonArguments, total=False):
    reduction_axes: Axes
    feature_axes: Axes


class _LayerNormArguments(_RMSNormArguments, _BiasArguments):
    pass


class _GroupNormArguments(_CommonArguments, _BiasArguments, total=False):
    reduction_axes: Axes | None


class _InstanceNormArguments(_CommonArguments, _BiasArguments, total=False):
    feature_axes: Axes


class _Norm(nnx.Module):
    """What our modules add to Flax's. Each lists this class before Flax's among its bases."""

    implementation: validation.Implementation = None
    scale_offset: float = 0.0
    activation: activations.Activation | None = None

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: ArrayLike,
        scale_init: nnx.Initializer = flax_support.initialize_identity_scale,
        implementation: validation.Implementation = None,
        scale_offset: float = 0.0,
        activation: activations.Activation | None = None,
        **flax_arguments: object,
    ) -> None:
        if validation.validate_sizes("num_features", num_features) != (num_features,):
            raise TypeError(
                "num_features must be one int, the product of the feature axes' sizes; got "
                f"{num_features}."
            )
        extras = ExtraOptions(implementation, scale_offset, activation).validate()
        flax_arguments["epsilon"] = validation.validate_epsilon(epsilon)
        flax_arguments["scale_init"] = flax_support.resolve_scale_init(
            scale_init, extras.scale_offset
        )
        super().__init__(num_features, **flax_arguments)  # type: ignore[call-arg]
        _set_extra_options(self, extras)

    def __setattr__(self, name: str, value: Any) -> None:
        # Only the canonical form of ReLU or SiLU stays fused after the module is copied or pickled.
        if name == "activation":
            value = activations.canonicalize(value)
        super().__setattr__(name, value)

    @overload
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, residual: None = None
    ) -> jax.Array: ...

    @overload
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, residual: ArrayLike
    ) -> tuple[jax.Array, jax.Array]: ...

    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, residual: ArrayLike | None = None
    ) -> ModuleResult:
        """Normalises `x`.

        Args:
            x: The input.
            mask: Broadcasts to x, and selects the elements that the statistics use.
            residual: An array of x's shape, which is added to x first.

        Returns:
            y. Given `residual`, it returns the norm of `x + residual`, and that sum.

        Raises:
            ValueError: If the module's axes or size, `mask` or `residual` do not match x's shape.
        """
        extras = ExtraOptions(self.implementation, self.scale_offset, self.activation)
        layer = cast(NnxNorm, self)
        variables = [layer.scale] if isinstance(layer, nnx.RMSNorm) else [layer.scale, layer.bias]
        parameters = [None if variable is None else variable[...] for variable in variables]
        if flax_support.needs_flax_fallback(layer, extras, x, residual, *parameters):
            call_flax = super().__call__  # type: ignore[misc]
            return flax_support.add_residual_and_call(call_flax, x, mask, residual)
        if layer.promote_dtype is not dtypes.promote_dtype:
            # A custom function must be given x + residual, as it would be in a Flax model.
            promote_and_apply: partial[Any] = partial(_promote_and_apply, layer, extras, parameters)
            return flax_support.add_residual_and_call(promote_and_apply, x, mask, residual)
        # Flax's default promotion is skipped, because it would copy x, and make it overflow if
        # `dtype` is narrower. `flax_support.normalize` gives y the promoted dtype all the same.
        return _apply_norm(layer, extras, parameters, x, mask, residual)


class LayerNorm(_Norm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on our layer, with Flax's arguments, parameters and output dtype.

    >>> x = jax.numpy.array([1.0, 2.0])
    >>> y, residual_out = LayerNorm(2, rngs=nnx.Rngs(0))(x, residual=x)
    >>> y.round(3), residual_out
    (Array([-1.,  1.], dtype=float32), Array([2., 4.], dtype=float32))

    Args:
        num_features: The number of elements in the scale and in the bias.
        epsilon: Added to the variance. The default is mlpack's 1e-8, not Flax's 1e-6.
        **options: Flax's other arguments, and `implementation`, `scale_offset` and `activation` as
            in `layer_norm`. By default the scale starts at `1 - scale_offset`.
            `use_fast_variance` is ignored: the result is always the accurate one.

    Raises:
        TypeError: If `num_features` is not one int, or an option has the wrong type.
        ValueError: If `num_features`, `epsilon`, `implementation` or `scale_offset` has an invalid
            value.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: ArrayLike = MLPACK_EPSILON,
        **options: Unpack[_LayerNormArguments],
    ) -> None:
        super().__init__(num_features, epsilon=epsilon, **options)


class RMSNorm(_Norm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on our layer, with Flax's arguments, parameters and output dtype.

    Args:
        num_features: The number of elements in the scale.
        epsilon: Added to the mean square. The default is Flax's 1e-6.
        **options: As in `LayerNorm`.

    Raises:
        TypeError, ValueError: As in `LayerNorm`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: ArrayLike = FLAX_EPSILON,
        **options: Unpack[_RMSNormArguments],
    ) -> None:
        super().__init__(num_features, epsilon=epsilon, **options)


class GroupNorm(_Norm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm` on our layer, with Flax's arguments, parameters and output dtype.

    >>> GroupNorm(4, 2, rngs=nnx.Rngs(0))(jax.numpy.array([[1.0, 3.0, 10.0, 30.0]])).round(3)
    Array([[-1.,  1., -1.,  1.]], dtype=float32)

    Args:
        num_features: The number of channels, which are the last axis of x.
        num_groups: The number of groups that the channels are split into.
        group_size: The number of channels in a group. To use it, pass `num_groups=None`.
        epsilon: Added to the variance. The default is Flax's 1e-6.
        **options: As in `LayerNorm`.

    Raises:
        TypeError: As in `LayerNorm`.
        ValueError: If the groups do not divide `num_features`, or as in `LayerNorm`.
    """

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        epsilon: ArrayLike = FLAX_EPSILON,
        **options: Unpack[_GroupNormArguments],
    ) -> None:
        super().__init__(
            num_features, num_groups=num_groups, group_size=group_size, epsilon=epsilon, **options
        )


class InstanceNorm(_Norm, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm` on our layer, with Flax's arguments, parameters and output dtype.

    Args:
        num_features: The number of channels.
        epsilon: Added to the variance. The default is Flax's 1e-6.
        **options: As in `LayerNorm`.

    Raises:
        TypeError, ValueError: As in `LayerNorm`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: ArrayLike = FLAX_EPSILON,
        **options: Unpack[_InstanceNormArguments],
    ) -> None:
        super().__init__(num_features, epsilon=epsilon, **options)


_REPLACEMENTS: dict[type, type] = {
    nnx.LayerNorm: LayerNorm,
    nnx.RMSNorm: RMSNorm,
    nnx.GroupNorm: GroupNorm,
    nnx.InstanceNorm: InstanceNorm,
}
# `with accelerate():` is how the linen function is used. `model` has a default so that this mistake
# reaches the error in `_check_model`, instead of Python's error for a missing argument.
_NO_MODEL: Any = None


def accelerate[Model](
    model: Model = _NO_MODEL, implementation: validation.Implementation = None
) -> Model:
    """Returns a copy of `model` in which Flax's own NNX norms run on our layer.

    It replaces `LayerNorm`, `RMSNorm`, `GroupNorm` and `InstanceNorm`, but no subclass of them.
    Each keeps its own epsilon, options and parameters. It warns if it finds no norm to replace,
    unless the model's norms are all ours already.

    Args:
        model: An NNX module, or a pytree that contains some.
        implementation: As in `layer_norm`.

    Returns:
        A model that shares its variables with `model`. An `nnx.Optimizer`, or Optax state made
        from `nnx.state(model)`, fits both. Optax state made from the model itself records the
        norms' classes, so create that after this call.

    Raises:
        TypeError: If `model` contains no NNX module.
        ValueError: If `implementation` is not a valid name or sequence of names.
    """
    _check_model(model)
    extras = ExtraOptions(implementation).validate()
    accelerated = nnx.merge(*nnx.split(model))
    nodes = nnx.iter_graph(accelerated)
    norms: list[Any] = [
        (path, node) for path, node in nodes if isinstance(node, tuple(_REPLACEMENTS))
    ]
    has_stock_norm = any(type(norm) in _REPLACEMENTS for _, norm in norms)
    for path, norm in norms:
        if type(norm) in _REPLACEMENTS:
            flax_support.log_acceleration(path, norm)
            norm.__class__ = _REPLACEMENTS[type(norm)]
            _set_extra_options(norm, extras)
        elif not isinstance(norm, _Norm):
            flax_support.log_acceleration(path, norm, "it is a subclass")
    is_accelerated = bool(norms) and all(isinstance(norm, _Norm) for _, norm in norms)
    if not has_stock_norm and not is_accelerated:
        warnings.warn(
            "ln.nnx.accelerate found no stock flax.nnx LayerNorm, RMSNorm, GroupNorm or "
            f"InstanceNorm in this {type(model).__name__}, and changed nothing. Replace a subclass "
            "or a custom norm with ln.nnx.LayerNorm or another of those classes, or call "
            "ln.layer_norm in it. For linen modules inside it, call the model under "
            "`with ln.linen.accelerate():`.",
            stacklevel=2,
        )
    return accelerated


def _check_model(model: object) -> None:
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Pytree))
    if any(isinstance(leaf, nnx.Pytree) for leaf in leaves):
        return
    if model is None or isinstance(model, str):
        advice = "Write model = ln.nnx.accelerate(model)."
    else:
        advice = "In Equinox or another library, replace each norm with a call of ln.layer_norm."
    raise TypeError(
        f"ln.nnx.accelerate needs a model made of flax.nnx modules; got {type(model).__name__}. "
        f"{advice} For linen, write `with ln.linen.accelerate(): model.apply(...)`."
    )


def _set_extra_options(norm: nnx.Module, extras: ExtraOptions) -> None:
    for name, value in extras._asdict().items():
        setattr(norm, name, value)


def _promote_and_apply(
    layer: NnxNorm,
    extras: ExtraOptions,
    parameters: Sequence[jax.Array | None],
    x: ArrayLike,
    mask: ArrayLike | None,
) -> ModuleResult:
    """Calls the module's custom `promote_dtype` as Flax does, and then `_apply_norm`."""
    operands = (validation.convert_to_array("x", x), *parameters)
    promoted: tuple[Any, ...] = layer.promote_dtype(operands, dtype=layer.dtype)
    return _apply_norm(layer, extras, promoted[1:], promoted[0], mask, None)


def _apply_norm(
    layer: NnxNorm,
    extras: ExtraOptions,
    parameters: Sequence[jax.Array | None],
    x: ArrayLike,
    mask: ArrayLike | None,
    residual: ArrayLike | None,
) -> ModuleResult:
    """Computes the result on our layer. `parameters` holds the scale, and the bias if any."""
    x = validation.convert_to_array("x", x)
    residual = validation.convert_to_array("residual", residual)
    axes = _get_axes(layer, x)
    feature_shape = axes.get_feature_shape(x)
    center = not isinstance(layer, nnx.RMSNorm)
    scale = _unflatten_parameter(parameters[0], feature_shape)
    bias = _unflatten_parameter(parameters[1], feature_shape) if center else None
    inputs = Inputs(x=x, scale=scale, bias=bias, residual=residual, mask=mask)
    return flax_support.normalize(layer, inputs, axes, center, extras)


def _get_axes(layer: NnxNorm, x: AnyArray) -> NormAxes:
    if isinstance(layer, nnx.InstanceNorm):
        axes = flax_support.get_instance_norm_axes(x, layer.feature_axes)
        if 0 in axes.feature_axes:
            nnx.InstanceNorm.__call__(layer, x)  # This raises Flax's error about the batch axis.
        return axes
    if isinstance(layer, nnx.GroupNorm):
        return flax_support.get_group_norm_axes(x, layer.reduction_axes, layer.num_groups)
    return flax_support.get_layer_norm_axes(x, layer.reduction_axes, layer.feature_axes)


def _unflatten_parameter(value: jax.Array | None, shape: tuple[int, ...]) -> jax.Array | None:
    """Reshapes a parameter, which NNX stores flat, to `shape`.

    A parameter of the wrong size is returned unchanged, for `shapes.arrange_operands` to refuse.
    """
    if value is None or value.shape == shape or value.size != math.prod(shape):
        return value
    return value.reshape(shape)
