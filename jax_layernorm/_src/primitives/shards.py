"""The program that one device runs on its shard, under either Explicit or Auto mesh axes.

A device computes the outputs and dx of its own samples alone. For a replicated parameter it
computes only a partial gradient, which must then be summed over the devices.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial

from jax import Array, lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    NormConfig,
    OperandKind,
    map_operands,
)
from jax_layernorm._src.primitives import alignment, definitions


def bind_on_shard[Record: AnyRecord](
    primitive: Primitive,
    config: NormConfig,
    sum_gradient: Callable[[Array, PartitionSpec], Array],
    result_specs: Record,
    *records: AnyRecord,
) -> Record:
    """Binds `primitive` to one device's shards, and sums any gradients over the devices.

    Args:
        primitive: The primitive to bind.
        config: Its static configuration.
        sum_gradient: Takes this device's partial gradient and the gradient's spec, and returns the
            sum over the devices that share the operand.
        result_specs: The `PartitionSpec` of each result to compute.
        *records: This device's shards of the primitive's operands.

    Returns:
        This device's shards of the results.
    """
    if primitive is not definitions.backward_p:
        return definitions.bind(primitive, config, result_specs, *records)

    def complete_gradient(
        _: OperandKind, partial_gradient: Array, spec: PartitionSpec, operand: Array
    ) -> Array:
        return sum_gradient(partial_gradient, spec).astype(operand.dtype)

    inputs = Inputs[Array](*records[0])
    upcast_inputs = map_operands(partial(alignment.upcast_parameter, inputs), inputs)
    gradients = definitions.bind(primitive, config, result_specs, upcast_inputs, *records[1:])
    return map_operands(complete_gradient, gradients, result_specs, inputs)


def sum_over_devices(
    names_per_axis: Iterable[Hashable], partial_gradient: Array, spec: PartitionSpec
) -> Array:
    """Sums `partial_gradient` over the mesh axes that split the full shape but not the gradient.

    Args:
        names_per_axis: For each axis of the full shape, the mesh axes that split it.
        partial_gradient: The gradient of an operand, from this device's samples.
        spec: The sharding of the complete gradient.

    Returns:
        This device's shard of the complete gradient.
    """
    # XLA sums the other gradients of a model one axis at a time, from the last axis to the first.
    # Using the same order lets it combine our all-reduces with those.
    total = partial_gradient
    for names, gradient_names in reversed(list(zip(names_per_axis, spec, strict=True))):
        if names and not gradient_names:
            total = lax.psum(total, names)
    return total
