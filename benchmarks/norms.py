"""Builds this package's norm, and those of other JAX libraries, behind one interface."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array, ShapeDtypeStruct

import jax_layernorm as ln

EPSILON = 1e-5

type Shape = tuple[int, ...]
type Params = dict[str, Array]
type Output = Array | tuple[Array, Array]  # y, and x + residual if there is a residual
# A norm takes params and x, and optionally the keywords `mask` and `residual`.
type Norm = Callable[..., Output]
# A factory takes the options and the shape and dtype of x.
type NormFactory = Callable[[NormOptions, ShapeDtypeStruct], Norm]


class NormOptions(NamedTuple):
    """Selects the kind of norm, in terms that every contender can implement."""

    axis: int = -1  # the feature axis, or a group norm's channel axis
    reduction_axes: Shape | None = None  # a module's normalised axes, if they are not `axis`
    group_count: int | None = None  # makes the layer a group norm
    center: bool = True
    has_parameters: bool = True
    parameter_axis: int | None = None  # another axis of x along which the parameters vary
    scale_offset: float = 0.0
    activation: Literal["relu", "silu"] | None = None
    interface: Literal["function", "linen", "nnx"] = "function"

    @property
    def layer_name(self) -> str:
        """The name of the Flax module that these options describe."""
        if self.group_count:
            return "GroupNorm"
        return "LayerNorm" if self.center else "RMSNorm"

    @property
    def needs_separate_affine(self) -> bool:
        """Whether a peer's stock layer cannot take these parameters."""
        return self.parameter_axis is not None or self.scale_offset != 0

    def get_parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        if not self.has_parameters:
            return {}
        parameter_shape = (shape[self.axis],)
        if self.parameter_axis is not None:
            axes = (self.parameter_axis, self.axis % len(shape))
            parameter_shape = tuple(size if a in axes else 1 for a, size in enumerate(shape))
        return dict.fromkeys(["scale", "bias"] if self.center else ["scale"], parameter_shape)


def apply_affine[T](options: NormOptions, xhat: T, scale: T, bias: T | None = None) -> T:
    """Applies the parameters after a stock layer that has none. It works in JAX and PyTorch."""
    y = xhat * (options.scale_offset + scale if options.scale_offset else scale)
    return y if bias is None else y + bias


def build_ours(
    options: NormOptions, x_type: ShapeDtypeStruct, implementation: str | None = None
) -> Norm:
    if options.interface != "function":
        return _build_module("jax_layernorm", options, x_type, implementation=implementation)
    keywords = {
        "epsilon": EPSILON,
        "scale_offset": options.scale_offset,
        "activation": options.activation and getattr(jax.nn, options.activation),
        "implementation": implementation,
    }
    if options.group_count:
        keywords |= {"num_groups": options.group_count, "channel_axis": options.axis}
        return lambda params, x, mask=None, **_: ln.group_norm(x, **params, mask=mask, **keywords)
    keywords |= {"axis": options.axis, "center": options.center}

    def apply(
        params: Params, x: Array, mask: Array | None = None, residual: Array | None = None
    ) -> Output:
        if residual is None:
            return ln.layer_norm(x, **params, mask=mask, **keywords)
        return ln.add_layer_norm(x, residual, **params, mask=mask, **keywords)

    return apply


def build_unfused(build_norm: NormFactory, options: NormOptions, x_type: ShapeDtypeStruct) -> Norm:
    """Returns the norm of `build_norm`, with the residual and the activation applied outside it."""
    norm = build_norm(options._replace(activation=None), x_type)

    def apply(
        params: Params, x: Array, mask: Array | None = None, residual: Array | None = None
    ) -> Output:
        residual_out = x if residual is None else x + residual
        y = norm(params, residual_out, mask=mask)
        if options.activation:
            y = getattr(jax.nn, options.activation)(y)
        return y if residual is None else (y, residual_out)

    return apply


def build_flax(options: NormOptions, x_type: ShapeDtypeStruct) -> Norm:
    if options.group_count:
        return build_unfused(_build_flax_group_norm, options, x_type)
    if not options.needs_separate_affine:
        return build_unfused(partial(_build_module, "flax"), options, x_type)
    norm = _build_module("flax", options._replace(has_parameters=False), x_type)
    return lambda params, x, **_: apply_affine(options, norm({}, x), **params)


def build_equinox(options: NormOptions, x_type: ShapeDtypeStruct) -> Norm:
    import equinox

    template = equinox.nn.LayerNorm(x_type.shape[-1], eps=EPSILON)

    def apply(params: Params, x: Array, **_: None) -> Array:
        values = (params["scale"], params["bias"])
        module = equinox.tree_at(lambda m: (m.weight, m.bias), template, values)
        return jax.vmap(module)(x.reshape(-1, x_type.shape[-1])).reshape(x.shape)

    return apply


def build_identity(options: NormOptions, x_type: ShapeDtypeStruct) -> Norm:
    """Returns a stand-in that does not normalise, to time the rest of a network."""
    return lambda params, x, mask, residual: x if residual is None else (x + residual,) * 2


def _build_flax_group_norm(options: NormOptions, x_type: ShapeDtypeStruct) -> Norm:
    """Flax's GroupNorm needs the channels last, so any other channel axis is moved there."""
    module = linen.GroupNorm(
        options.group_count,
        epsilon=EPSILON,
        dtype=x_type.dtype,
        use_scale=options.has_parameters,
        use_bias=options.has_parameters,
        parent=None,
    )

    def apply(params: Params, x: Array, mask: Array | None = None) -> Array:
        x, mask = jax.tree.map(lambda array: jnp.moveaxis(array, options.axis, -1), (x, mask))
        y = module.apply({"params": params}, x, mask=mask)
        return jnp.moveaxis(y, -1, options.axis)

    return apply


def _build_module(
    package: str, options: NormOptions, x_type: ShapeDtypeStruct, **keywords: object
) -> Norm:
    """Returns a norm that applies a module of `package`, which is "flax" or "jax_layernorm"."""
    name = options.layer_name
    keywords |= {"epsilon": EPSILON, "feature_axes": options.axis}
    keywords["reduction_axes"] = options.reduction_axes or options.axis
    keywords["dtype"] = x_type.dtype
    keywords["use_scale"] = options.has_parameters
    if options.center:
        keywords["use_bias"] = options.has_parameters
    if options.interface == "nnx":
        from flax import nnx

        module_type = getattr(import_module(f"{package}.nnx"), name)
        graph, _ = nnx.split(module_type(x_type.shape[options.axis], rngs=nnx.Rngs(0), **keywords))
        return lambda params, x, mask=None, **_: nnx.merge(graph, params)(x, mask=mask)
    module = getattr(import_module(f"{package}.linen"), name)(parent=None, **keywords)
    return lambda params, x, mask=None, **_: module.apply({"params": params}, x, mask=mask)
