"""Defines the layer's five JAX primitives, and a function that binds each of them.

    forward       y = activation(scale * xhat + bias), and x + residual
    backward      the gradients of the inputs, from the cotangents of the outputs
    tangent       the tangents of the outputs, from the tangents of the inputs
    standardize   xhat = (x - mean) * rstd, and rstd = 1 / sqrt(variance + epsilon)
    derivative    the first, second or third derivative of xhat with respect to x

A call of the layer binds only the first. The differentiation rules bind the other four.

Primitives serve two purposes. `vmap` can fold its axis into one call of a kernel, and the back end
can be selected during lowering, when the platform and the partitioning are known.

A JAX primitive takes and returns flat lists of arrays. This package passes *records* instead: the
named tuples `Inputs`, `Outputs` and `Standardized`, in which an absent operand is None.
`PrimitiveParams` converts between the two forms.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    NormConfig,
    OperandKind,
    Outputs,
    Shaped,
    Standardized,
    get_full_shape,
    get_residual_out_dtype,
    map_operands,
)
from jax_layernorm._src.primitives import alignment


@dataclasses.dataclass(frozen=True)
class PrimitiveParams:
    """The static parameter that every primitive here takes.

    Attributes:
        config: The static configuration of the call.
        operands: One record for each group of operands, with True for each operand that is present
            and None for the others. The first record is always the layer's `Inputs`.
        results: A record with True for each result that the primitive returns.
    """

    config: NormConfig
    operands: tuple[AnyRecord, ...]
    results: AnyRecord

    def unflatten_operands(self, values: Sequence[object]) -> list[Any]:
        """Arranges `values`, one for each flat operand, into the records of operands."""
        return list(jax.tree.unflatten(jax.tree.structure(self.operands), values))

    def unflatten_results(self, values: Sequence[object]) -> Any:
        """Arranges `values`, one for each flat result, into the record of results."""
        return jax.tree.unflatten(jax.tree.structure(self.results), values)

    def flatten_results(self, record: AnyRecord) -> list[Any]:
        """Returns the fields of `record` that the primitive returns, and drops any others."""
        return [value for value, is_used in zip(record, self.results, strict=True) if is_used]


def forward(config: NormConfig, inputs: Inputs[Array]) -> Outputs[Array]:
    """Applies the layer.

    Args:
        config: The static configuration of the call.
        inputs: The operands, all of one rank and aligned by `alignment.align_operands`.

    Returns:
        y, and x + residual if there is a residual.
    """
    return bind(forward_p, config, Outputs(y=inputs.x, residual_out=inputs.residual), inputs)


def backward(
    config: NormConfig, inputs: Inputs[Array], cotangents: Outputs[Array], perturbed: Inputs[Array]
) -> Inputs[Array]:
    """Computes the layer's gradients.

    Args:
        config: The static configuration of the call.
        inputs: The layer's inputs, with any residual already added to x.
        cotangents: The cotangent of y, and optionally one of x + residual, which is added to dx.
        perturbed: A record that is not None for each input whose gradient is required.

    Returns:
        Those gradients. dx has the shape that all operands broadcast to, even if x is smaller.
    """
    return bind(backward_p, config, perturbed, inputs, cotangents)


def tangent(config: NormConfig, inputs: Inputs[Array], tangents: Inputs[Array]) -> Outputs[Array]:
    """Computes the layer's directional derivative, which is linear in `tangents`.

    Args:
        config: The static configuration of the call.
        inputs: The layer's inputs, with any residual already added to x.
        tangents: The tangents of `inputs`, where None stands for zero.

    Returns:
        The tangent of y, and `tangents.x` as the tangent of x + residual. Returning both from one
        primitive lets both cotangents reach one call of the backward primitive.
    """
    return bind(tangent_p, config, Outputs(y=inputs.x, residual_out=tangents.x), inputs, tangents)


def standardize(config: NormConfig, inputs: Inputs[Array]) -> Standardized[Array]:
    """Returns xhat and rstd in the compute dtype, from the x, epsilon and mask of `inputs`."""
    operands = Inputs(x=inputs.x, epsilon=inputs.epsilon, mask=inputs.mask)
    # `training` tells a back end that the backward primitive will reuse the statistics. It reuses
    # only those of the forward primitive, so the flag is cleared here.
    config = dataclasses.replace(config, training=False)
    return bind(standardize_p, config, Standardized(inputs.x, inputs.epsilon), operands)


def derivative(config: NormConfig, inputs: Inputs[Array], *directions: Array) -> Array:
    """Differentiates xhat with respect to x, once along each of `directions`.

    Args:
        config: The static configuration of the call.
        inputs: The layer's inputs. Only x and epsilon are read, and the mask must be None.
        *directions: One to three arrays that broadcast against x.

    Returns:
        The derivative, in the compute dtype.
    """
    records = [Inputs(x=direction.astype(inputs.epsilon.dtype)) for direction in directions]
    operands = Inputs(x=inputs.x, epsilon=inputs.epsilon)
    return bind(derivative_p, config, Standardized(xhat=inputs.x), operands, *records).xhat


def bind[Record: AnyRecord](
    primitive: Primitive, config: NormConfig, used_results: Record, *operands: AnyRecord
) -> Record:
    """Binds any of the primitives to records of operands.

    Args:
        primitive: One of `PRIMITIVES`.
        config: The static configuration of the call.
        used_results: A record that is not None for each result to compute. Its values are ignored.
        *operands: The layer's `Inputs`, followed by any other records that the primitive takes.

    Returns:
        The results, in a record of the same type as `used_results`.
    """
    mark_present = partial(map_operands, lambda *_: True)
    params = PrimitiveParams(config, tuple(map(mark_present, operands)), mark_present(used_results))
    results: Record = params.unflatten_results(
        primitive.bind(*jax.tree.leaves(operands), params=params)
    )
    return results


def enable_operand_precision(operands: Iterable[Shaped | None]) -> AbstractContextManager[object]:
    """Returns a context that enables 64-bit types if any of `operands` is float64.

    JAX may run a differentiation or lowering rule after the caller's `jax.enable_x64` block has
    ended. Without this context, the operations that the rule traces would be truncated to float32.
    """
    has_float64 = any(value.dtype == jnp.float64 for value in operands if value is not None)
    context: AbstractContextManager[object] = jax.enable_x64(has_float64 or jax.enable_x64.value)
    return context


def _evaluate_abstractly(*avals: ShapedArray, params: PrimitiveParams) -> list[ShapedArray]:
    """Returns the shape, dtype and sharding of each result, for any of the primitives."""
    inputs: Inputs[ShapedArray] = params.unflatten_operands(avals)[0]
    full = inputs.x.update(
        shape=get_full_shape(*avals),
        sharding=alignment.get_full_sharding(avals),
        weak_type=False,
    )
    if isinstance(params.results, Outputs):  # The forward and tangent primitives.
        y = full.update(dtype=params.config.dtype)
        residual_out = full.update(dtype=get_residual_out_dtype(inputs.x, inputs.residual))
        return params.flatten_results(Outputs(y, residual_out))
    if isinstance(params.results, Standardized):  # The standardize and derivative primitives.
        xhat = full.update(dtype=inputs.epsilon.dtype)
        rstd = alignment.collapse_axes(xhat, params.config.axes)
        return params.flatten_results(Standardized(xhat, rstd))

    # The backward primitive.
    def get_gradient_aval(kind: OperandKind, aval: ShapedArray) -> ShapedArray:
        like = full if kind is OperandKind.ELEMENT else aval
        gradient: ShapedArray = like.update(dtype=aval.dtype, weak_type=False)
        return gradient

    return params.flatten_results(map_operands(get_gradient_aval, inputs))


def _evaluate_eagerly(primitive: Primitive, *values: Array, params: PrimitiveParams) -> list[Array]:
    """Runs a primitive that is bound outside any jit, by compiling it on its own."""
    debug_checks = [
        ("nan", jax.debug_nans.value, jnp.isnan),
        ("inf", jax.debug_infs.value, jnp.isinf),
    ]
    # When a debug check fails, jit reruns its body eagerly to find the operation at fault. That
    # would call this function again without end, so the checks are disabled and made here instead.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results: list[Array] = _bind_compiled(primitive, params, *values)
        for name, is_enabled, detect in debug_checks:
            if is_enabled and any(detect(result).any() for result in results):
                raise FloatingPointError(f"invalid value ({name}) encountered in {primitive}")
    return results


@partial(jax.jit, static_argnums=(0, 1))
def _bind_compiled(primitive: Primitive, params: PrimitiveParams, *values: Array) -> list[Array]:
    return list(primitive.bind(*values, params=params))


def _define_primitive(name: str) -> Primitive:
    primitive = Primitive(f"layer_norm_{name}")
    primitive.multiple_results = True
    primitive.def_impl(partial(_evaluate_eagerly, primitive))
    primitive.def_abstract_eval(_evaluate_abstractly)
    return primitive


forward_p = _define_primitive("forward")
backward_p = _define_primitive("backward")
tangent_p = _define_primitive("tangent")
standardize_p = _define_primitive("standardize")
derivative_p = _define_primitive("derivative")
PRIMITIVES = (forward_p, backward_p, tangent_p, standardize_p, derivative_p)
