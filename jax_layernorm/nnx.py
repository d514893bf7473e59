"""The layer for flax.nnx."""

import math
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
from jax_layernorm.functional import FLAX_EPSILON, MLPACK_EPSILON


class _RMSNormOptions(TypedDict, total=False):
    """The keyword arguments other than epsilon, for type checkers and editors."""

    rngs: Required[nnx.Rngs]
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    use_scale: bool
    scale_init: nnx.Initializer
    reduction_axes: Axes
    feature_axes: Axes
    axis_name: Hashable | Sequence[Hashable]
    axis_index_groups: Sequence[Sequence[int]] | None
    use_fast_variance: bool
    promote_dtype: PromoteDtypeFn
    scale_metadata: Mapping[str, object]
    implementation: validation.Implementation
    scale_offset: float
    activation: activations.Activation | None


class _LayerNormOptions(_RMSNormOptions, total=False):
    use_bias: bool
    bias_init: nnx.Initializer
    bias_metadata: Mapping[str, object]


class _Norm(nnx.Module):
    """What our modules add to the Flax norm that follows this class among their bases."""

    implementation: validation.Implementation = None
    scale_offset: float = 0.0
    activation: activations.Activation | None = None

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: ArrayLike,
        scale_init: nnx.Initializer = flax_support.identity_scale,
        implementation: validation.Implementation = None,
        scale_offset: float = 0.0,
        activation: activations.Activation | None = None,
        **flax_arguments: object,
    ) -> None:
        if validation.validate_sizes("num_features", num_features) != (num_features,):
            raise TypeError(f"num_features must be one int, their total; got {num_features}.")
        extras = flax_support.ExtraOptions(implementation, scale_offset, activation).validate()
        flax_arguments["epsilon"] = validation.validate_epsilon(epsilon)
        flax_arguments["scale_init"] = flax_support.resolve_scale_init(
            scale_init, extras.scale_offset
        )
        super().__init__(num_features, **flax_arguments)  # type: ignore[call-arg]
        self.implementation = extras.implementation
        self.scale_offset = extras.scale_offset
        self.activation = extras.activation

    def __setattr__(self, name: str, value: Any) -> None:
        # A function that is assigned after __init__ must also survive a copy.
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
    ) -> jax.Array | tuple[jax.Array, jax.Array]:
        """Returns y. Given `residual`, returns the norm of x + residual, and that sum."""
        extras = flax_support.ExtraOptions(self.implementation, self.scale_offset, self.activation)
        layer = cast(flax_support.NnxNorm, self)
        if flax_support.needs_flax_fallback(layer, extras, x, residual):
            return flax_support.call_unfused(super().__call__, x, mask, residual)  # type: ignore[misc]
        if _has_custom_promotion(layer):  # which must see the sum, as it does in Flax
            apply_unfused: partial[Any] = partial(_apply_norm, layer, extras)
            return flax_support.call_unfused(apply_unfused, x, mask, residual)
        return _apply_norm(layer, extras, x, mask=mask, residual=residual)


def _has_custom_promotion(layer: flax_support.NnxNorm) -> bool:
    """The default promotion is skipped: it would copy x, and overflow it when `dtype` is narrow.

    Its only other effect, the output type, is kept.
    """
    return layer.promote_dtype is not dtypes.promote_dtype


def _apply_norm(
    layer: flax_support.NnxNorm,
    extras: flax_support.ExtraOptions,
    x: ArrayLike,
    *,
    mask: ArrayLike | None,
    residual: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    x = validation.convert_to_array("x", x)
    center = isinstance(layer, nnx.LayerNorm)
    variables = [layer.scale, layer.bias] if isinstance(layer, nnx.LayerNorm) else [layer.scale]
    params = [None if variable is None else variable[...] for variable in variables]
    if _has_custom_promotion(layer):
        promoted: tuple[Any, ...] = layer.promote_dtype((x, *params), dtype=layer.dtype)
        x, *params = promoted
    # NNX stores parameters flat, whatever the feature axes.
    shape = flax_support.get_feature_shape(layer, x)
    if len(shape) != 1 and math.prod(shape) == layer.num_features:
        params = [None if p is None else p.reshape(shape) for p in params]
    bias = params[1] if center else None
    residual = validation.convert_to_array("residual", residual)
    inputs = Inputs(x=x, scale=params[0], bias=bias, residual=residual, mask=mask)
    return flax_support.normalize(layer, inputs, center, extras)


class LayerNorm(_Norm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with its arguments, parameters and output dtype, on our layer.

    `epsilon` defaults to mlpack's 1e-8, not Flax's 1e-6. `use_fast_variance` only permits lower
    accuracy; the result is always the accurate one. `implementation`, `scale_offset` and
    `activation` are as in `layer_norm`. By default the scale starts at 1 - scale_offset.

    >>> x = jax.numpy.array([1.0, 2.0])
    >>> y, residual_out = LayerNorm(2, rngs=nnx.Rngs(0))(x, residual=x)
    >>> y.round(3), residual_out
    (Array([-1.,  1.], dtype=float32), Array([2., 4.], dtype=float32))
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: ArrayLike = MLPACK_EPSILON,
        **options: Unpack[_LayerNormOptions],
    ) -> None:
        super().__init__(num_features, epsilon=epsilon, **options)


class RMSNorm(_Norm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on our layer, with Flax's default epsilon. See `LayerNorm`."""

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: ArrayLike = FLAX_EPSILON,
        **options: Unpack[_RMSNormOptions],
    ) -> None:
        super().__init__(num_features, epsilon=epsilon, **options)


_REPLACEMENTS: dict[type, type] = {nnx.LayerNorm: LayerNorm, nnx.RMSNorm: RMSNorm}
_NO_MODEL: Any = None


def accelerate[Model](
    model: Model = _NO_MODEL, implementation: validation.Implementation = None
) -> Model:
    """Returns `model` with every stock `flax.nnx.LayerNorm` and `RMSNorm` running on our layer.

    Each keeps its own epsilon, options and parameters. The result shares its variables with
    `model`, so an optimizer made for either fits both. Subclasses are left alone. It warns if
    there is no stock norm, unless the model's norms are all ours already.
    """
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Pytree))
    if not any(isinstance(leaf, nnx.Pytree) for leaf in leaves):
        raise TypeError(
            f"ln.nnx.accelerate needs an NNX model; got {type(model).__name__}. Write "
            "model = ln.nnx.accelerate(model). For linen, write "
            "`with ln.linen.accelerate(): model.apply(...)`."
        )
    extras = flax_support.ExtraOptions(implementation).validate()
    accelerated = nnx.merge(*nnx.split(model))
    nodes = nnx.iter_graph(accelerated)
    norms = [(path, node) for path, node in nodes if isinstance(node, nnx.LayerNorm | nnx.RMSNorm)]
    has_stock_norm = any(type(node) in _REPLACEMENTS for _, node in norms)
    for path, node in norms:
        if type(node) in _REPLACEMENTS:
            _replace_norm(path, node, extras)
        elif not isinstance(node, _Norm):
            flax_support.log_acceleration(path, node, "it is a subclass")
    is_accelerated = bool(norms) and all(isinstance(node, _Norm) for _, node in norms)
    if not has_stock_norm and not is_accelerated:
        flax_support.warn_once(
            "ln.nnx.accelerate found no stock flax.nnx.LayerNorm or RMSNorm in this "
            f"{type(model).__name__}, and changed nothing. Replace a subclass or a custom norm "
            "with ln.nnx.LayerNorm or ln.nnx.RMSNorm, or call ln.layer_norm or ln.rms_norm in it. "
            "For linen modules inside it, call the model under `with ln.linen.accelerate():`.",
            flax_support.get_call_site(),
        )
    return accelerated


def _replace_norm(
    path: tuple[Hashable, ...], norm: flax_support.NnxNorm, extras: flax_support.ExtraOptions
) -> None:
    flax_support.log_acceleration(path, norm)
    norm.__class__ = _REPLACEMENTS[type(norm)]
    for name, value in extras._asdict().items():
        setattr(norm, name, value)
