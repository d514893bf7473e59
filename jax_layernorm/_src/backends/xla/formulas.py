"""The layer and its derivatives in jax.numpy, given xhat and rstd.

They are smooth in those two, so differentiating them gives the higher derivatives. autodiff.py has
the derivations.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.backends.xla.samples import MaskedSamples
from jax_layernorm._src.core import activations, equations
from jax_layernorm._src.core.operands import (
    Inputs,
    NormConfig,
    OperandKind,
    Outputs,
    Standardized,
    get_full_shape,
    map_operands,
    unbroadcast,
)

# Multiplies by the Jacobian of xhat.
type Projection = Callable[[Array], Array]


def get_samples(config: NormConfig, values: Array, mask: Array | None = None) -> MaskedSamples:
    return MaskedSamples(values.shape, config.axes, mask, config.mesh_axes)


def compute_output(config: NormConfig, inputs: Inputs[Array], xhat: Array) -> Array:
    y = _apply_parameters(config, inputs, xhat)
    if config.activation:
        y = activations.apply_fused(config.activation, y)
    return y.astype(config.dtype)


def compute_output_tangent(
    config: NormConfig,
    inputs: Inputs[Array],
    tangents: Inputs[Array],
    xhat: Array,
    xhat_tangent: Array,
) -> Array:
    y_tangent = _get_gamma(config, inputs) * xhat_tangent
    if tangents.scale is not None:
        y_tangent += tangents.scale.astype(xhat.dtype) * _zero_nonfinite_masked(inputs, xhat, xhat)
    if tangents.bias is not None:
        y_tangent += _zero_nonfinite_masked(inputs, xhat, tangents.bias.astype(xhat.dtype))
    return _differentiate_activation(config, inputs, xhat, y_tangent).astype(config.dtype)


def compute_gradients(
    config: NormConfig,
    inputs: Inputs[Array],
    cotangents: Outputs[Array],
    standardized: Standardized[Array],
    projection: Projection | None = None,
    samples_type: type[MaskedSamples] = MaskedSamples,
) -> Inputs[Array]:
    """Of every input but the mask."""
    xhat, rstd = standardized
    dy = cotangents.y.astype(xhat.dtype)
    dy = jnp.broadcast_to(dy, get_full_shape(dy, *inputs))
    dy = _zero_nonfinite_masked(inputs, xhat, _differentiate_activation(config, inputs, xhat, dy))
    xhat = _zero_nonfinite_masked(inputs, xhat, xhat)
    dxhat = dy * _get_gamma(config, inputs)
    if projection:
        dx = projection(dxhat)
    else:
        samples = samples_type(dxhat.shape, config.axes, inputs.mask, config.mesh_axes)
        means = _compute_means(config, samples, xhat, dxhat)
        dx = _project(config, inputs, Standardized(xhat, rstd), means, dxhat)
    if inputs.mask is not None:  # the statistics do not depend on the other elements
        dx = jnp.where(inputs.mask, dx, dxhat * rstd)
    if cotangents.residual_out is not None:
        dx += cotangents.residual_out.astype(dx.dtype)
    dscale, dbias = equations.compute_parameter_gradients(dy, xhat)
    depsilon = dxhat * _differentiate_by_epsilon(xhat, rstd)
    terms = Inputs(x=dx, epsilon=depsilon, scale=dscale, bias=dbias)
    return map_operands(_sum_gradient_terms, terms, inputs)


def _sum_gradient_terms(kind: OperandKind, terms: Array, operand: Array | None) -> Array | None:
    if operand is None:
        return None
    return (
        terms.astype(operand.dtype) if kind is OperandKind.ELEMENT else unbroadcast(terms, operand)
    )


def compute_standardized_tangents(
    config: NormConfig,
    inputs: Inputs[Array],
    tangents: Inputs[Array],
    standardized: Standardized[Array],
    projection: Projection | None,
) -> Standardized[Array]:
    rstd = standardized.rstd
    xhat = _zero_nonfinite_masked(inputs, standardized.xhat, standardized.xhat)
    xhat_tangent = jnp.zeros_like(xhat)
    rstd_tangent = jnp.zeros_like(rstd)
    if tangents.x is not None:
        direction = _zero_nonfinite_masked(inputs, standardized.xhat, tangents.x.astype(xhat.dtype))
        direction = jnp.broadcast_to(direction, get_full_shape(direction, xhat))
        samples = get_samples(config, direction, inputs.mask)
        direction = _subtract_offset(config, samples, direction)
        means = _compute_means(config, samples, xhat, samples.apply_mask(direction))
        if projection:
            xhat_tangent = projection(tangents.x)
        else:
            xhat_tangent = _project(config, inputs, Standardized(xhat, rstd), means, direction)
        rstd_tangent = -rstd * (rstd * means[1])
    if tangents.epsilon is not None:
        xhat_tangent += _differentiate_by_epsilon(xhat, rstd) * tangents.epsilon
        rstd_tangent += _differentiate_by_epsilon(rstd, rstd) * tangents.epsilon
    return Standardized(xhat_tangent, rstd_tangent)


def compute_derivative(
    config: NormConfig, standardized: Standardized[Array], directions: list[Array]
) -> Array:
    """Of xhat, along one to three directions."""
    xhat, rstd = standardized
    if len(directions) > 1:  # XLA would multiply constant directions together, out of range
        directions = [lax.optimization_barrier(direction) for direction in directions]
    scaled = [_subtract_offset(config, get_samples(config, d), d) for d in directions]
    scaled = [direction * rstd for direction in scaled]
    means = get_samples(config, xhat).average_each(equations.compute_products(xhat, scaled))
    means = [jnp.expand_dims(mean, config.axes) for mean in means]
    result: Array = equations.compute_derivative(config.center, xhat, scaled, means)
    return result


def _subtract_offset(config: NormConfig, samples: MaskedSamples, direction: Array) -> Array:
    """A centred xhat ignores a direction's offset, but sums of products with it would cancel."""
    if not config.center:
        return direction
    return direction - samples.broadcast(samples.mean(direction))


def _compute_means(
    config: NormConfig, samples: MaskedSamples, xhat: Array, vector: Array
) -> tuple[Array | float, Array]:
    """The means of `vector`, or 0 if samples are not centred, and of `vector * xhat`."""
    terms = [vector, vector * xhat] if config.center else [vector * xhat]
    means = [jnp.expand_dims(mean, config.axes) for mean in samples.average_each(terms)]
    return means[0] if config.center else 0.0, means[-1]


def _project(
    config: NormConfig,
    inputs: Inputs[Array],
    standardized: Standardized[Array],
    means: tuple[Array | float, Array],
    vector: Array,
) -> Array:
    """The Jacobian of xhat, which is symmetric without a mask, times `vector`."""
    xhat, rstd = standardized
    mean, mean_product = means
    if inputs.mask is None:
        epsilon_fraction = inputs.epsilon * rstd * rstd
        adjust = partial(
            equations.get_degenerate_coefficients, rstd, mean_product, epsilon_fraction
        )
        freedom = get_samples(config, xhat).feature_count - config.center
        if jax.export.is_symbolic_dim(freedom):
            select = partial(lax.select_n, jnp.minimum(jnp.asarray(freedom), 2))
            cases = [jnp.broadcast_arrays(*adjust(count)) for count in range(3)]
            rstd, mean_product = map(select, *cases)
        else:
            rstd, mean_product = adjust(freedom)
    result: Array = equations.compute_input_gradient(vector, xhat, rstd, mean, mean_product)
    return result


def _get_gamma(config: NormConfig, inputs: Inputs[Array]) -> Array | float:
    if inputs.scale is None:
        return 1.0
    scale = inputs.scale.astype(inputs.epsilon.dtype)
    gamma: Array = equations.compute_gamma(scale, config.scale_offset)
    return gamma


def _apply_parameters(config: NormConfig, inputs: Inputs[Array], xhat: Array) -> Array:
    beta = 0.0 if inputs.bias is None else inputs.bias.astype(xhat.dtype)
    y: Array = equations.compute_output(xhat, _get_gamma(config, inputs), beta)
    return y


def _differentiate_activation(
    config: NormConfig, inputs: Inputs[Array], xhat: Array, dy: Array
) -> Array:
    if config.activation is None:
        return dy
    y = _apply_parameters(config, inputs, xhat)
    return activations.differentiate_fused(config.activation, y, dy)


def _zero_nonfinite_masked(inputs: Inputs[Array], xhat: Array, values: Array) -> Array:
    """Masked elements are normalised too. One whose xhat is not finite must stay out of the
    derivatives, where even a zero cotangent would turn the sums into NaN."""
    if inputs.mask is None:
        return values
    return jnp.where(inputs.mask | jnp.isfinite(xhat), values, 0)


def _differentiate_by_epsilon(value: Array, rstd: Array) -> Array:
    """The derivative of xhat or of rstd, both of which are proportional to rstd."""
    return -0.5 * value * rstd * rstd
