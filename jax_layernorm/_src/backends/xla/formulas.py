"""The layer and its derivatives in jax.numpy, given xhat and rstd.

The XLA back end computes xhat and rstd, and finishes each pass with these functions. They are
smooth in xhat and rstd, so JAX also differentiates them to obtain the higher derivatives.
`core/equations.py` defines the notation, and `primitives/autodiff.py` derives the formulas.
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

# A function that multiplies a vector by the Jacobian of xhat with respect to x.
type Projection = Callable[[Array], Array]


def get_samples(config: NormConfig, values: Array, mask: Array | None = None) -> MaskedSamples:
    """Returns the division of `values` into samples along `config.axes`."""
    return MaskedSamples(values.shape, config.axes, mask, config.mesh_axes)


def compute_output(config: NormConfig, inputs: Inputs[Array], xhat: Array) -> Array:
    """Returns y: applies the parameters and any fused activation to `xhat`."""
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
    """Returns the tangent of y.

    Args:
        config: The static options of the call.
        inputs: The layer's operands.
        tangents: The tangents of `inputs`, where None stands for zero.
        xhat: The standardised input.
        xhat_tangent: The tangent of `xhat`, which covers those of x and epsilon.
    """
    y_tangent = get_gamma(config, inputs) * xhat_tangent
    if tangents.scale is not None:
        y_tangent += tangents.scale.astype(xhat.dtype) * _zero_nonfinite_masked(inputs, xhat, xhat)
    if tangents.bias is not None:
        y_tangent += _zero_nonfinite_masked(inputs, xhat, tangents.bias.astype(xhat.dtype))
    return differentiate_activation(config, inputs, xhat, y_tangent).astype(config.dtype)


def compute_gradients(
    config: NormConfig,
    inputs: Inputs[Array],
    cotangents: Outputs[Array],
    standardized: Standardized[Array],
    projection: Projection | None = None,
    samples_type: type[MaskedSamples] = MaskedSamples,
) -> Inputs[Array]:
    """Returns the gradient of every input but the mask.

    Args:
        config: The static options of the call.
        inputs: The layer's operands. If the call has a residual, `inputs.x` is the sum.
        cotangents: The cotangent of y, and any cotangent of that sum, which is added to dx.
        standardized: xhat and rstd.
        projection: Computes dx from dxhat. If it is None, jax.numpy operations do.
        samples_type: The class whose reductions compute the two means that dx needs.
    """
    xhat, rstd = standardized
    dy = cotangents.y.astype(xhat.dtype)
    dy = jnp.broadcast_to(dy, get_full_shape(dy, *inputs))
    dy = _zero_nonfinite_masked(inputs, xhat, dy)
    xhat = _zero_nonfinite_masked(inputs, xhat, xhat)
    dy = differentiate_activation(config, inputs, xhat, dy)
    # At a masked element with a huge y, the derivative of an activation can make dy NaN. That
    # applies both to the fused activation above and to one that the caller applied after the layer.
    dy = _zero_nonfinite_masked(inputs, dy, dy)
    dxhat = dy * get_gamma(config, inputs)
    if projection:
        dx = projection(dxhat)
    else:
        samples = samples_type(dxhat.shape, config.axes, inputs.mask, config.mesh_axes)
        means = _compute_means(config, samples, xhat, dxhat)
        dx = _project(config, inputs, Standardized(xhat, rstd), means, dxhat)
    if inputs.mask is not None:  # The statistics do not depend on the masked elements.
        dx = jnp.where(inputs.mask, dx, dxhat * rstd)
    if cotangents.residual_out is not None:
        dx += cotangents.residual_out.astype(dx.dtype)
    dscale, dbias = equations.compute_parameter_gradients(dy, xhat)
    # xhat is multiplied by dxhat first. Where dxhat is 0 and xhat is huge, the other order would
    # overflow, and give 0 * inf.
    depsilon = _differentiate_by_epsilon(dxhat * xhat, rstd)
    terms = Inputs(x=dx, epsilon=depsilon, scale=dscale, bias=dbias)
    return map_operands(_sum_gradient_terms, terms, inputs)


def _sum_gradient_terms(kind: OperandKind, terms: Array, operand: Array | None) -> Array | None:
    """Returns the gradient of `operand` from `terms`, which has one value per element of y."""
    if operand is None:
        return None
    if kind is OperandKind.ELEMENT:
        return terms.astype(operand.dtype)
    return unbroadcast(terms, operand)


def compute_standardized_tangents(
    config: NormConfig,
    inputs: Inputs[Array],
    tangents: Inputs[Array],
    standardized: Standardized[Array],
    projection: Projection | None,
) -> Standardized[Array]:
    """Returns the tangents of xhat and rstd.

    Args:
        config: The static options of the call.
        inputs: The layer's operands.
        tangents: The tangents of x and epsilon, where None stands for zero.
        standardized: xhat and rstd.
        projection: Computes xhat's tangent from x's. If it is None, jax.numpy operations do.
    """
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
    """Returns the derivative of xhat along one to three `directions`, each with the rank of x."""
    xhat, rstd = standardized
    if len(directions) > 1:
        # XLA would multiply constant directions together first, and that product can overflow.
        directions = [lax.optimization_barrier(direction) for direction in directions]
    scaled_directions = [
        _subtract_offset(config, get_samples(config, direction), direction) * rstd
        for direction in directions
    ]
    products = equations.compute_products(xhat, scaled_directions)
    means = get_samples(config, xhat).average_each(products)
    means = [jnp.expand_dims(mean, config.axes) for mean in means]
    result: Array = equations.compute_derivative(config.center, xhat, scaled_directions, means)
    return result


def _subtract_offset(config: NormConfig, samples: MaskedSamples, direction: Array) -> Array:
    """Subtracts each sample's mean from `direction`, if the layer centres its samples.

    The exact derivative does not depend on that mean, but a large one would make the sums of
    products with `direction` cancel.
    """
    if not config.center:
        return direction
    return direction - samples.broadcast(samples.mean(direction))


def _compute_means(
    config: NormConfig, samples: MaskedSamples, xhat: Array, vector: Array
) -> tuple[Array | float, Array]:
    """Returns the mean of `vector` (0 for samples that are not centred) and of `vector * xhat`."""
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
    """Multiplies `vector` by the Jacobian of xhat, given its `means` from `_compute_means`.

    Without a mask that Jacobian is symmetric, so this serves both tangents and cotangents. With a
    mask, the callers handle the difference between the two.
    """
    xhat, rstd = standardized
    mean, mean_product = means
    if inputs.mask is None:
        epsilon_share = inputs.epsilon * rstd * rstd
        get_coefficients = partial(
            equations.get_degenerate_coefficients, rstd, mean_product, epsilon_share
        )
        degrees_of_freedom = get_samples(config, xhat).feature_count - config.center
        if jax.export.is_symbolic_dim(degrees_of_freedom):
            # An exported program learns the feature count at run time, and selects its case then.
            select_case = partial(lax.select_n, jnp.minimum(jnp.asarray(degrees_of_freedom), 2))
            cases = [jnp.broadcast_arrays(*get_coefficients(count)) for count in range(3)]
            rstd, mean_product = map(select_case, *cases)
        else:
            rstd, mean_product = get_coefficients(degrees_of_freedom)
    result: Array = equations.compute_input_gradient(vector, xhat, rstd, mean, mean_product)
    return result


def get_gamma(config: NormConfig, inputs: Inputs[Array]) -> Array | float:
    """Returns the factor that multiplies xhat, in the compute dtype."""
    if inputs.scale is None:
        return 1.0
    scale = inputs.scale.astype(inputs.epsilon.dtype)
    gamma: Array = equations.compute_gamma(scale, config.scale_offset)
    return gamma


def _apply_parameters(config: NormConfig, inputs: Inputs[Array], xhat: Array) -> Array:
    beta = 0.0 if inputs.bias is None else inputs.bias.astype(xhat.dtype)
    y: Array = equations.compute_output(xhat, get_gamma(config, inputs), beta)
    return y


def differentiate_activation(
    config: NormConfig, inputs: Inputs[Array], xhat: Array, dy: Array
) -> Array:
    """Multiplies the tangent or cotangent `dy` by the derivative of any fused activation."""
    if config.activation is None:
        return dy
    y = _apply_parameters(config, inputs, xhat)
    return activations.differentiate_fused(config.activation, y, dy)


def _zero_nonfinite_masked(inputs: Inputs[Array], tested: Array, values: Array) -> Array:
    """Returns `values`, with 0 at each masked element where `tested` is infinite or NaN.

    Masked elements are normalised too, and may hold anything. In a derivative, the product of such
    a value with even a zero cotangent is NaN, which the sums would spread to every gradient.
    """
    if inputs.mask is None:
        return values
    return jnp.where(inputs.mask | jnp.isfinite(tested), values, 0)


def _differentiate_by_epsilon(value: Array, rstd: Array) -> Array:
    """Returns the derivative by epsilon of a `value` that is proportional to rstd, as xhat is."""
    return -0.5 * value * rstd * rstd
