"""The layer as JAX primitives over records of operands.

Being primitives lets vmap fold its axis into one call, and lets the back end be selected at
lowering, when the platform and the partitioning are known.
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
    """A primitive's one parameter. Each record holds True for the operands present."""

    config: NormConfig
    operands: tuple[AnyRecord, ...]  # the layer's Inputs come first
    results: AnyRecord

    def unflatten_operands(self, values: Sequence[object]) -> list[Any]:
        return list(jax.tree.unflatten(jax.tree.structure(self.operands), values))

    def unflatten_results(self, values: Sequence[object]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.results), values)

    def flatten_results(self, record: AnyRecord) -> list[Any]:
        """The primitive's results, from a record that may hold more."""
        return [value for value, is_used in zip(record, self.results, strict=True) if is_used]


def forward(config: NormConfig, inputs: Inputs[Array]) -> Outputs[Array]:
    return bind(forward_p, config, Outputs(y=inputs.x, residual_out=inputs.residual), inputs)


def backward(
    config: NormConfig, inputs: Inputs[Array], cotangents: Outputs[Array], perturbed: Inputs[Array]
) -> Inputs[Array]:
    """The gradients of the inputs present in `perturbed`. Per-element ones have the full shape."""
    return bind(backward_p, config, perturbed, inputs, cotangents)


def tangent(config: NormConfig, inputs: Inputs[Array], tangents: Inputs[Array]) -> Outputs[Array]:
    """Also returns the tangent of x as that of residual_out, so that both transpose as one."""
    return bind(tangent_p, config, Outputs(y=inputs.x, residual_out=tangents.x), inputs, tangents)


def standardize(config: NormConfig, inputs: Inputs[Array]) -> Standardized[Array]:
    operands = Inputs(x=inputs.x, epsilon=inputs.epsilon, mask=inputs.mask)
    config = dataclasses.replace(config, training=False)  # no backward pass shares its statistics
    return bind(standardize_p, config, Standardized(inputs.x, inputs.epsilon), operands)


def derivative(config: NormConfig, inputs: Inputs[Array], *directions: Array) -> Array:
    """The derivative of xhat along one to three directions of x. `inputs.mask` must be None."""
    records = [Inputs(x=direction.astype(inputs.epsilon.dtype)) for direction in directions]
    operands = Inputs(x=inputs.x, epsilon=inputs.epsilon)
    return bind(derivative_p, config, Standardized(xhat=inputs.x), operands, *records).xhat


def bind[Record: AnyRecord](
    primitive: Primitive, config: NormConfig, used_results: Record, *operands: AnyRecord
) -> Record:
    """Computes the results that are not None in `used_results`."""
    mark_present = partial(map_operands, lambda *_: True)
    params = PrimitiveParams(config, tuple(map(mark_present, operands)), mark_present(used_results))
    results: Record = params.unflatten_results(
        primitive.bind(*jax.tree.leaves(operands), params=params)
    )
    return results


def enable_operand_precision(operands: Iterable[Shaped | None]) -> AbstractContextManager[object]:
    """Rules run after the caller's `jax.enable_x64` block has ended."""
    has_float64 = any(value.dtype == jnp.float64 for value in operands if value is not None)
    context: AbstractContextManager[object] = jax.enable_x64(has_float64 or jax.enable_x64.value)
    return context


def _evaluate_abstractly(*avals: ShapedArray, params: PrimitiveParams) -> list[ShapedArray]:
    inputs: Inputs[ShapedArray] = params.unflatten_operands(avals)[0]
    full = inputs.x.update(
        shape=get_full_shape(*avals),
        sharding=alignment.get_full_sharding(avals),
        weak_type=False,
    )
    if isinstance(params.results, Outputs):
        y = full.update(dtype=params.config.dtype)
        residual_out = full.update(dtype=get_residual_out_dtype(inputs.x, inputs.residual))
        return params.flatten_results(Outputs(y, residual_out))
    if isinstance(params.results, Standardized):
        xhat = full.update(dtype=inputs.epsilon.dtype)
        rstd = alignment.collapse_axes(xhat, params.config.axes)
        return params.flatten_results(Standardized(xhat, rstd))

    def get_gradient_aval(kind: OperandKind, aval: ShapedArray) -> ShapedArray:
        like = full if kind is OperandKind.ELEMENT else aval
        gradient: ShapedArray = like.update(dtype=aval.dtype, weak_type=False)
        return gradient

    return params.flatten_results(map_operands(get_gradient_aval, inputs))


def _evaluate_eagerly(primitive: Primitive, *values: Array, params: PrimitiveParams) -> list[Array]:
    debug_checks = [
        ("nan", jax.debug_nans.value, jnp.isnan),
        ("inf", jax.debug_infs.value, jnp.isinf),
    ]
    # To find a NaN's origin jit runs its body eagerly, which would lead back here.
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
