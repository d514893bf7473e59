"""The differentiation rules of the standardize and derivative primitives.

The layer is elementwise in xhat, so its tangent and its higher derivatives all reduce to
derivatives of xhat. This file uses the notation of autodiff.py, and also:

    D(u), D(u, v), D(u, v, w)   the first, second and third derivatives of xhat with respect to x,
                                along the directions u, v and w
    <a, b>                      the sum of a b over a sample

The derivative primitive computes D in closed form (see `equations.compute_derivative`). It is its
own transpose, and its tangent is the next order, so these rules bind little else.
"""

import math
from functools import partial

from jax import Array
from jax.core import ShapedArray

from jax_layernorm._src.backends.xla import formulas
from jax_layernorm._src.core.operands import AnyRecord, Inputs, NormConfig, Standardized
from jax_layernorm._src.primitives import definitions, record_rules
from jax_layernorm._src.primitives.record_rules import Records

_MAX_CLOSED_FORM_ORDER = 3


def get_projection(config: NormConfig, inputs: Inputs[Array]) -> formulas.Projection | None:
    """Returns the function u -> D(u) as one derivative primitive, or None where that is unsuitable.

    Given None, `formulas` computes D(u) from elementwise operations and means. That is necessary
    with a mask, which makes the Jacobian of xhat asymmetric. It is also necessary if a sample may
    have fewer than three features, because the terms of the closed form then cancel.
    """
    feature_count = math.prod(inputs.x.shape[axis] for axis in config.axes)
    is_static = isinstance(feature_count, int)  # Under jax.export it may be symbolic.
    if inputs.mask is None and is_static and feature_count > 2:
        return partial(definitions.derivative, config, inputs)
    return None


def compute_standardize_jvp(
    config: NormConfig, primals: Records, tangents: Records
) -> tuple[Standardized[Array], Standardized[Array]]:
    """The forward-mode rule of the standardize primitive.

    Since variance = mean((x - mean(x))^2), its tangent is 2 mean(xhat t(x)) / rstd. Differentiating
    rstd = (variance + epsilon)^(-1/2) and xhat = (x - mean(x)) rstd then gives

        t(rstd) = -rstd^2 mean(xhat t(x))  -  rstd^3 t(epsilon) / 2
        t(xhat) = D(t(x))                  -  xhat rstd^2 t(epsilon) / 2

    where D(u) = rstd (u - mean(u) - xhat mean(xhat u)).

    Args:
        config: The static configuration of the call.
        primals: One record, of the layer's inputs.
        tangents: One record, of their tangents.

    Returns:
        xhat and rstd, and their tangents.
    """
    (inputs,) = primals
    (input_tangents,) = tangents
    standardized = definitions.standardize(config, inputs)
    standardized_tangents = formulas.compute_standardized_tangents(
        config, inputs, input_tangents, standardized, get_projection(config, inputs)
    )
    return standardized, standardized_tangents


def _compute_derivative_jvp(
    config: NormConfig, primals: Records, tangents: Records
) -> tuple[AnyRecord, AnyRecord]:
    """The forward-mode rule of the derivative primitive.

    D depends on x, and is linear in each direction. For two directions the chain rule gives

        t(D(u, v)) = D(u, v, t(x))  +  D(t(u), v)  +  D(u, t(v))

    and likewise for one or three. We have no closed form for a fourth direction, or for the term in
    t(epsilon). In those cases JAX differentiates the closed form of D instead.
    """
    inputs, *direction_records = primals
    input_tangents, *tangent_records = tangents
    directions = [record.x for record in direction_records]
    exceeds_max_order = input_tangents.x is not None and len(directions) == _MAX_CLOSED_FORM_ORDER
    if exceeds_max_order or input_tangents.epsilon is not None:
        return record_rules.differentiate_expansion(_expand_derivative, config, primals, tangents)

    differentiate = partial(definitions.derivative, config, inputs)
    terms = []
    # D(u, v, t(x))
    if input_tangents.x is not None:
        terms.append(differentiate(*directions, input_tangents.x))
    # D(t(u), v) + D(u, t(v))
    for index, record in enumerate(tangent_records):
        if record.x is not None:
            terms.append(differentiate(*directions[:index], record.x, *directions[index + 1 :]))
    return Standardized(differentiate(*directions)), Standardized(record_rules.add_terms(terms))


def _expand_derivative(
    config: NormConfig, inputs: Inputs[Array], *direction_records: Inputs[Array]
) -> Standardized[Array]:
    """Computes the derivative primitive from xhat and rstd, with differentiable operations."""
    standardized = definitions.standardize(config, inputs)
    directions = [record.x for record in direction_records]
    return Standardized(formulas.compute_derivative(config, standardized, directions))


def _transpose_derivative(
    config: NormConfig,
    _: Inputs[ShapedArray],
    cotangents: Standardized[Array],
    inputs: Inputs[Array],
    *other_records: Inputs[Array],
) -> Inputs[Array]:
    """Transposes the derivative primitive with respect to one of its directions, say v.

    For a sample of n features, xhat is the gradient of the scalar n sqrt(variance + epsilon). So
    <c, D(u, v)> is a mixed derivative of that scalar along c, u and v, whose order does not matter:

        <c, D(u, v)> = <v, D(u, c)>

    For the cotangent c, the cotangent of v is therefore D(u, c).
    """
    directions = [record.x for record in other_records]
    return Inputs(x=definitions.derivative(config, inputs, *directions, cotangents.xhat))


record_rules.define_jvp(definitions.standardize_p, compute_standardize_jvp)
record_rules.define_jvp(definitions.derivative_p, _compute_derivative_jvp)
record_rules.define_transpose(definitions.derivative_p, _transpose_derivative)
