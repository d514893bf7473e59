"""The layer's first derivatives: the rules of the forward, tangent and backward primitives.

Notation, for one sample:

    xhat    (x - mean(x)) rstd, where rstd = 1 / sqrt(variance + epsilon)
    y       gamma xhat + beta, where gamma is the scale and beta is the bias
    t(v)    the tangent of v, in forward mode
    dv      the cotangent of v, in reverse mode
    J       the Jacobian of the layer's outputs with respect to its inputs

mlpack's Backward and Gradient compute J^T dy, and they are written below as a `jax.custom_vjp`.
A call of the layer does not go through it directly, because a `custom_vjp` rejects forward mode.
Instead:

1. A call binds the forward primitive.
2. Its jvp rule binds the tangent primitive, t(y) = J t(inputs). Forward mode ends here.
3. Reverse mode transposes the tangent primitive. That rule calls the pullback of the `custom_vjp`,
   which binds the backward primitive.
4. For a higher derivative, JAX differentiates the *expansion* of the tangent or backward primitive:
   its formula in terms of xhat. xhat_derivatives.py has the rules for xhat.

A `custom_jvp` cannot replace steps 1 and 2, because `scan` discards its rule when it moves
loop-invariant work out of the loop. The arithmetic itself is in core/equations.py.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_layernorm._src.backends.xla import formulas
from jax_layernorm._src.core.operands import Inputs, NormConfig, Outputs, map_operands
from jax_layernorm._src.primitives import (
    alignment,
    batching,
    definitions,
    record_rules,
    xhat_derivatives,
)
from jax_layernorm._src.primitives.record_rules import Records

# What the custom_vjp saves for its backward pass: all inputs, and the inputs that need gradients.
type SavedInputs = tuple[Inputs[Array], Inputs[Array]]


# mlpack's Forward, Backward and Gradient, as a custom_vjp. Only `_transpose_tangent` calls it.


def _compute_outputs(config: NormConfig, inputs: Inputs[Array]) -> Outputs[Array]:
    """Computes mlpack's Forward, y = gamma xhat + beta.

    Any residual has already been added to x, so x is also returned as `residual_out`. The backward
    pass then receives the cotangent of that output, and adds it to dx without another pass.
    """
    return Outputs(y=definitions.forward(config, inputs).y, residual_out=inputs.x)


def _layer_norm_fwd(
    config: NormConfig, primals: Inputs[CustomVJPPrimal]
) -> tuple[Outputs[Array], SavedInputs]:
    """Computes the outputs, and saves only the inputs.

    The backward pass has to read x in any case, so it recomputes the statistics from it.
    """
    inputs = jax.tree.map(lambda primal: primal.value, primals)
    perturbed = map_operands(
        lambda _, value, primal: value if primal.perturbed else None, inputs, primals
    )
    return _compute_outputs(config, inputs), (inputs, perturbed)


def _layer_norm_bwd(
    config: NormConfig, saved: SavedInputs, cotangents: Outputs[Array]
) -> tuple[Inputs[Any]]:
    """Computes mlpack's Backward and Gradient, in one call of the backward primitive.

    With dxhat = gamma dy, they are

        Backward   dx = rstd (dxhat - mean(dxhat) - xhat mean(dxhat xhat))
        Gradient   dgamma = sum(dy xhat) and dbeta = sum(dy), summed over the samples
    """
    inputs, perturbed = saved
    cotangents = map_operands(
        lambda _, cotangent: None if isinstance(cotangent, SymbolicZero) else cotangent, cotangents
    )
    if cotangents.y is None:  # Only `residual_out` is used, and that is x itself.
        return (Inputs(x=cotangents.residual_out),)
    gradients = definitions.backward(config, inputs, cotangents, perturbed)
    return (map_operands(batching.sum_shared_gradient, gradients, inputs),)


layer_norm_custom_vjp = jax.custom_vjp(_compute_outputs, nondiff_argnums=(0,))
layer_norm_custom_vjp.defvjp(_layer_norm_fwd, _layer_norm_bwd, symbolic_zeros=True)


# The forward primitive.


def _compute_forward_jvp(
    config: NormConfig, primals: Records, tangents: Records
) -> tuple[Outputs[Array], Outputs[Array]]:
    """The forward-mode rule of the forward primitive.

    With a residual, the layer normalises s = x + residual. So

        t(s) = t(x) + t(residual)
        t(y) = J t(inputs), for the layer without a residual at the input s

    Passing s in place of x means that reverse mode saves one array, s, instead of its two terms.
    """
    (inputs,) = primals
    (input_tangents,) = tangents
    config = dataclasses.replace(config, training=True)
    outputs = definitions.forward(config, inputs)

    # t(s) = t(x) + t(residual)
    if outputs.residual_out is not None:
        dtype = outputs.residual_out.dtype
        term_tangents = [input_tangents.x, input_tangents.residual]
        terms = [tangent.astype(dtype) for tangent in term_tangents if tangent is not None]
        inputs = inputs._replace(x=outputs.residual_out, residual=None)
        input_tangents = input_tangents._replace(x=record_rules.add_terms(terms), residual=None)

    # t(y) = J t(inputs)
    return outputs, definitions.tangent(config, inputs, input_tangents)


# The tangent primitive, which computes J t(inputs).


def expand_tangent(
    config: NormConfig, inputs: Inputs[Array], tangents: Inputs[Array]
) -> Outputs[Array]:
    """Computes the tangent primitive with operations that JAX can lower and differentiate.

    Applying the product rule to y = gamma xhat + beta gives

        t(y) = gamma t(xhat) + t(gamma) xhat + t(beta)

    Any activation then multiplies t(y) by its own derivative. The arguments and the results are
    those of `definitions.tangent`.
    """
    # xhat and t(xhat)
    standardized, standardized_tangents = xhat_derivatives.compute_standardize_jvp(
        config, [inputs], [tangents]
    )

    # t(y)
    y_tangent = formulas.compute_output_tangent(
        config, inputs, tangents, standardized.xhat, standardized_tangents.xhat
    )

    # The primitive's results have the shape that all of its operands broadcast to.
    y_tangent = alignment.broadcast(y_tangent, *inputs, *tangents)
    if tangents.x is None:
        return Outputs(y_tangent)
    return Outputs(y_tangent, residual_out=alignment.broadcast(tangents.x, y_tangent))


def _transpose_tangent(
    config: NormConfig,
    tangent_avals: Inputs[ShapedArray],
    cotangents: Outputs[Array],
    inputs: Inputs[Array],
) -> Inputs[Array]:
    """Transposes t(y) = J t(inputs) into J^T dy, which is the pullback of the custom_vjp.

    `jax.vjp` also traces a forward pass here. Nothing uses its result, so the compiler removes it.
    """

    def apply_layer(perturbed: Inputs[Array]) -> Outputs[Array]:
        outputs = layer_norm_custom_vjp(config, record_rules.replace_operands(inputs, perturbed))
        return record_rules.select_operands(outputs, cotangents)

    # The perturbed inputs are those that have a tangent. Under vmap a tangent may have an axis that
    # its input lacks, and the input is broadcast so that its gradient gets that axis too.
    perturbed = map_operands(
        lambda _, aval, value: alignment.broadcast(value, aval), tangent_avals, inputs
    )

    # J^T dy
    outputs, pullback = jax.vjp(apply_layer, perturbed)
    gradients: Inputs[Array] = pullback(record_rules.unbroadcast_record(cotangents, outputs))[0]
    return gradients


# The backward primitive, which computes J^T dy.


def expand_backward(
    config: NormConfig, inputs: Inputs[Array], cotangents: Outputs[Array]
) -> Inputs[Array]:
    """Computes the backward primitive with operations that JAX can lower and differentiate.

    Args:
        config: The static configuration of the call.
        inputs: The layer's inputs, with any residual already added to x.
        cotangents: The cotangents of its outputs.

    Returns:
        The gradient of every input but the mask, by the equations in `_layer_norm_bwd`.
    """
    standardized = definitions.standardize(config, inputs)
    projection = xhat_derivatives.get_projection(config, inputs)
    return formulas.compute_gradients(config, inputs, cotangents, standardized, projection)


def _transpose_backward(
    config: NormConfig, _: Outputs[ShapedArray], cotangents: Inputs[Array], inputs: Inputs[Array]
) -> Outputs[Array]:
    """Transposes J^T dy with respect to dy. Since (J^T)^T = J, that is the tangent primitive."""
    return definitions.tangent(config, inputs, cotangents)


record_rules.define_jvp(definitions.forward_p, _compute_forward_jvp)
record_rules.define_jvp(
    definitions.tangent_p, partial(record_rules.differentiate_expansion, expand_tangent)
)
record_rules.define_jvp(
    definitions.backward_p, partial(record_rules.differentiate_expansion, expand_backward)
)
record_rules.define_transpose(definitions.tangent_p, _transpose_tangent)
record_rules.define_transpose(definitions.backward_p, _transpose_backward)
