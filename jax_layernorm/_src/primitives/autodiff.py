"""The layer's derivatives: the custom_vjp with mlpack's equations, then the primitives' rules.

A custom_vjp rejects forward mode, so a call binds the *forward* primitive, whose jvp rule binds the
linear *tangent* primitive. Forward mode evaluates that. Reverse mode transposes it, into the
pullback of the custom_vjp. These are rules of primitives and not a custom_jvp, which scan discards
when it hoists loop-invariant work.

`equations.py` has the arithmetic. In the derivations, t(v) is the tangent of v.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_layernorm._src.backends.xla import formulas
from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    NormConfig,
    OperandKind,
    Outputs,
    Standardized,
    map_operands,
    unbroadcast,
)
from jax_layernorm._src.primitives import alignment, batching, definitions
from jax_layernorm._src.primitives.definitions import PrimitiveParams

type Records = Sequence[Inputs[Array]]
type Residuals = tuple[Inputs[Array], Inputs[Array]]  # all inputs, and the perturbed ones


# First-order reverse mode.


def _compute_outputs(config: NormConfig, inputs: Inputs[Array]) -> Outputs[Array]:
    """mlpack's Forward: y = gamma xhat + beta, where xhat = (x - mean) rstd.

    x is returned too, so that a residual stream's gradient joins dx in the same pass.
    """
    return Outputs(y=definitions.forward(config, inputs).y, residual_out=inputs.x)


def _layer_norm_fwd(
    config: NormConfig, primals: Inputs[CustomVJPPrimal]
) -> tuple[Outputs[Array], Residuals]:
    """Saves only the inputs. The backward pass must read x anyway, and derives the statistics."""
    inputs = jax.tree.map(lambda primal: primal.value, primals)
    perturbed = map_operands(lambda _, value, p: value if p.perturbed else None, inputs, primals)
    return _compute_outputs(config, inputs), (inputs, perturbed)


def _layer_norm_bwd(
    config: NormConfig, residuals: Residuals, cotangents: Outputs[Array]
) -> tuple[Inputs[Any]]:
    """mlpack's Backward and Gradient, in one pass. With dxhat = gamma dy:

    Backward   dx = rstd (dxhat - mean(dxhat) - xhat mean(dxhat xhat))
    Gradient   dgamma = sum(dy xhat) and dbeta = sum(dy), over the samples
    """
    inputs, perturbed = residuals
    cotangents = map_operands(lambda _, c: None if isinstance(c, SymbolicZero) else c, cotangents)
    if cotangents.y is None:
        return (Inputs(x=cotangents.residual_out),)
    gradients = definitions.backward(config, inputs, cotangents, perturbed)
    return (map_operands(batching.sum_shared_gradient, gradients, inputs),)


layer_norm = jax.custom_vjp(_compute_outputs, nondiff_argnums=(0,))
layer_norm.defvjp(_layer_norm_fwd, _layer_norm_bwd, symbolic_zeros=True)


# The forward primitive, and its tangent.


def _jvp_forward(
    config: NormConfig, primals: Records, tangents: Records
) -> tuple[Outputs[Array], Outputs[Array]]:
    """With s = x + residual, t(s) = t(x) + t(residual), and t(y) is the tangent of the layer at s.

    So s replaces x, and neither of its terms is kept for a backward pass.
    """
    (inputs,) = primals
    (input_tangents,) = tangents
    config = dataclasses.replace(config, training=True)
    outputs = definitions.forward(config, inputs)
    if outputs.residual_out is not None:
        terms = [input_tangents.x, input_tangents.residual]
        dtype = outputs.residual_out.dtype
        sum_tangent = _add_terms([term.astype(dtype) for term in terms if term is not None])
        inputs = inputs._replace(x=outputs.residual_out, residual=None)
        input_tangents = input_tangents._replace(x=sum_tangent, residual=None)
    return outputs, definitions.tangent(config, inputs, input_tangents)


def expand_tangent(
    config: NormConfig, inputs: Inputs[Array], tangents: Inputs[Array]
) -> Outputs[Array]:
    """t(y) = gamma t(xhat) + t(gamma) xhat + t(beta), in terms that JAX can differentiate."""
    standardized, standardized_tangents = _jvp_standardize(config, [inputs], [tangents])
    y = formulas.compute_output_tangent(
        config, inputs, tangents, standardized.xhat, standardized_tangents.xhat
    )
    y = alignment.broadcast(y, *inputs, *tangents)
    return Outputs(y, None if tangents.x is None else alignment.broadcast(tangents.x, y))


def _transpose_tangent(
    config: NormConfig,
    avals: Inputs[ShapedArray],
    cotangents: Outputs[Array],
    inputs: Inputs[Array],
) -> Inputs[Array]:
    """The tangent is J t for the layer's Jacobian J, and J^T is the pullback of the custom_vjp.

    Nothing uses the forward pass that jax.vjp traces here, so the compiler drops it.
    """

    def apply_layer(perturbed: Inputs[Array]) -> Outputs[Array]:
        return _select_like(layer_norm(config, _override(inputs, perturbed)), cotangents)

    # vmap may have given the tangents, or the results, axes that the inputs lack.
    perturbed = map_operands(lambda _, aval, v: alignment.broadcast(v, aval), avals, inputs)
    outputs, pullback = jax.vjp(apply_layer, perturbed)
    gradients: Inputs[Array] = pullback(map_operands(_unbroadcast_operand, outputs, cotangents))[0]
    return gradients


# The backward primitive.


def expand_backward(
    config: NormConfig, inputs: Inputs[Array], cotangents: Outputs[Array]
) -> Inputs[Array]:
    """The equations of `_layer_norm_bwd`, in terms that JAX can differentiate."""
    standardized = definitions.standardize(config, inputs)
    projection = _get_projection(config, inputs)
    return formulas.compute_gradients(config, inputs, cotangents, standardized, projection)


def _transpose_backward(
    config: NormConfig, _: Outputs[ShapedArray], cotangents: Inputs[Array], inputs: Inputs[Array]
) -> Outputs[Array]:
    """The backward pass is J^T dy, and (J^T)^T = J."""
    return definitions.tangent(config, inputs, cotangents)


# xhat and its derivatives. Every higher derivative of the layer reduces to these.


def _jvp_standardize(
    config: NormConfig, primals: Records, tangents: Records
) -> tuple[Standardized[Array], Standardized[Array]]:
    """From xhat = (x - mean) rstd and rstd = (variance + epsilon)^-1/2, with t = t(x):

    t(xhat) = rstd (t - mean(t) - xhat mean(xhat t))  -  xhat rstd^2 t(epsilon) / 2
    t(rstd) = -rstd^2 mean(xhat t)                    -  rstd^3 t(epsilon) / 2
    """
    (inputs,) = primals
    result = definitions.standardize(config, inputs)
    projection = _get_projection(config, inputs)
    result_tangents = formulas.compute_standardized_tangents(
        config, inputs, tangents[0], result, projection
    )
    return result, result_tangents


def _get_projection(config: NormConfig, inputs: Inputs[Array]) -> formulas.Projection | None:
    """The product with xhat's Jacobian as one derivative primitive, where that is accurate.

    A mask breaks the Jacobian's symmetry, and with two features or fewer its terms cancel.
    """
    feature_count = math.prod(inputs.x.shape[axis] for axis in config.axes)
    if inputs.mask is None and isinstance(feature_count, int) and feature_count > 2:
        return partial(definitions.derivative, config, inputs)
    return None


def _jvp_derivative(
    config: NormConfig, primals: Records, tangents: Records
) -> tuple[AnyRecord, AnyRecord]:
    """D(u, v), the derivative of xhat along u and v, is linear in each direction:

    t(D(u, v)) = D(u, v, t(x))  +  D(t(u), v)  +  D(u, t(v))

    There is no closed form for a fourth direction or for t(epsilon).
    """
    inputs, *direction_records = primals
    input_tangents, *tangent_records = tangents
    directions = [record.x for record in direction_records]
    needs_fourth_order = input_tangents.x is not None and len(directions) == 3
    if needs_fourth_order or input_tangents.epsilon is not None:
        return _jvp_expansion(_expand_derivative, config, primals, tangents)
    differentiate = partial(definitions.derivative, config, inputs)
    terms = [] if input_tangents.x is None else [differentiate(*directions, input_tangents.x)]
    for index, record in enumerate(tangent_records):
        if record.x is not None:
            terms.append(differentiate(*directions[:index], record.x, *directions[index + 1 :]))
    return Standardized(differentiate(*directions)), Standardized(_add_terms(terms))


def _expand_derivative(
    config: NormConfig, inputs: Inputs[Array], *direction_records: Inputs[Array]
) -> Standardized[Array]:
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
    """xhat is the gradient of n sqrt(variance + epsilon), so <c, D(u, v)> = <v, D(u, c)>."""
    directions = [record.x for record in other_records]
    return Inputs(x=definitions.derivative(config, inputs, *directions, cotangents.xhat))


# Rules on records, as JAX's rules on flat lists. In a record of tangents, None stands for zero.


def _jvp_expansion(
    expand: Callable[..., AnyRecord], config: NormConfig, primals: Records, tangents: Records
) -> tuple[AnyRecord, AnyRecord]:
    """JAX differentiates `expand`, down to the standardize and derivative primitives."""

    def apply_expansion(perturbed: Records) -> AnyRecord:
        return expand(config, *map(_override, primals, perturbed))

    perturbed = tuple(map(_select_like, primals, tangents))
    results, result_tangents = jax.jvp(apply_expansion, [perturbed], [tuple(tangents)])
    return results, result_tangents


def _add_terms(terms: list[Array]) -> Any:
    """Their sum, or None, which stands for zero."""
    return sum(terms[1:], terms[0]) if terms else None


def _select_like[Record: AnyRecord](record: Record, like: Record) -> Record:
    return map_operands(lambda _, __, value: value, like, record)


def _override[Record: AnyRecord](record: Record, changes: Record) -> Record:
    return map_operands(lambda _, old, new: old if new is None else new, record, changes)


def _unbroadcast_operand(_: OperandKind, like: ShapedArray, value: Array | None) -> Array | None:
    return None if value is None else unbroadcast(value, like)


def _replace_zeros(values: Sequence[Array | ad.Zero]) -> list[Array | None]:
    return [None if isinstance(value, ad.Zero) else value for value in values]


def _define_jvp(primitive: Primitive, rule: Callable[..., tuple[AnyRecord, AnyRecord]]) -> None:
    """`rule(config, operand records, tangent records)` returns results and their tangents."""

    def apply_rule(
        values: Sequence[Array], tangents: Sequence[Array | ad.Zero], params: PrimitiveParams
    ) -> tuple[list[Array], list[Array | ad.Zero]]:
        operands = params.unflatten_operands(values)
        tangent_records = params.unflatten_operands(_replace_zeros(tangents))
        with definitions.enable_operand_precision(values):
            records = rule(params.config, operands, tangent_records)
        results, result_tangents = map(params.flatten_results, records)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, result_tangents, strict=True)
        ]

    ad.primitive_jvps[primitive] = apply_rule


def _define_transpose(primitive: Primitive, rule: Callable[..., AnyRecord]) -> None:
    """For a primitive that is linear in any one record but its first.

    `rule(config, that record's abstract values, cotangents, *the other records)` returns that
    record's cotangents.
    """

    def apply_rule(
        cotangents: Sequence[Array | ad.Zero],
        *values: Array | ad.UndefinedPrimal,
        params: PrimitiveParams,
    ) -> list[Array | None]:
        cotangent_record = params.unflatten_results(_replace_zeros(cotangents))
        if not jax.tree.leaves(cotangent_record):
            return [None] * len(values)
        avals = [v.aval if isinstance(v, ad.UndefinedPrimal) else None for v in values]
        records = params.unflatten_operands(avals)
        linear_index = next(i for i, record in enumerate(records) if jax.tree.leaves(record))
        linear_avals = records[linear_index]
        known_records = params.unflatten_operands(values)
        del known_records[linear_index]
        with definitions.enable_operand_precision(known_records[0]):
            result = rule(params.config, linear_avals, cotangent_record, *known_records)
            records[linear_index] = map_operands(_unbroadcast_operand, linear_avals, result)
        pairs = zip(chain(*records), chain(*params.operands), strict=True)
        return [cotangent for cotangent, is_present in pairs if is_present]

    ad.primitive_transposes[primitive] = apply_rule


_define_jvp(definitions.forward_p, _jvp_forward)
_define_jvp(definitions.tangent_p, partial(_jvp_expansion, expand_tangent))
_define_jvp(definitions.backward_p, partial(_jvp_expansion, expand_backward))
_define_jvp(definitions.standardize_p, _jvp_standardize)
_define_jvp(definitions.derivative_p, _jvp_derivative)
_define_transpose(definitions.tangent_p, _transpose_tangent)
_define_transpose(definitions.backward_p, _transpose_backward)
_define_transpose(definitions.derivative_p, _transpose_derivative)
