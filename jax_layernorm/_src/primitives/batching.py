"""The `vmap` rule, which all of the primitives share.

The operands of a primitive broadcast against each other. So the rule inserts the mapped axis into
every operand, with size 1 in those that are not mapped, and binds the same primitive once.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_layernorm._src.core.operands import (
    Inputs,
    OperandKind,
    get_compute_dtype,
    map_operands,
    unbroadcast,
)
from jax_layernorm._src.primitives import alignment
from jax_layernorm._src.primitives.definitions import PRIMITIVES, PrimitiveParams, bind

# `sum_shared_gradient` adds the slices of an axis of up to this size, and reduces a longer one.
_MAX_SLICE_COUNT = 32


def _batch_primitive(
    primitive: Primitive,
    _: object,
    values: Sequence[Array],
    mapped_axes: Sequence[int | None],
    params: PrimitiveParams,
) -> tuple[list[Array], list[int | None]]:
    """Binds `primitive` to `values`, each of which is mapped along its entry in `mapped_axes`.

    Returns:
        The flat results, and the mapped axis of each.
    """
    kinds = jax.tree.leaves(
        [map_operands(lambda kind, _: kind, record) for record in params.operands]
    )
    pairs = zip(kinds, mapped_axes, strict=True)
    mapped = [(kind, axis) for kind, axis in pairs if axis is not None]
    if not mapped:
        results = primitive.bind(*values, params=params)
        return results, [None] * len(results)

    # The backward primitive gives the gradient of a parameter, or of epsilon, the shape of that
    # operand. vmap requires one gradient for each example, so a shared operand must be repeated.
    requested = params.results if isinstance(params.results, Inputs) else Inputs()
    needs_repeat = map_operands(lambda kind, _: kind is not OperandKind.ELEMENT, requested)
    axis = _select_mapped_axis(params.config.axes, mapped, any(needs_repeat))
    values = [
        jnp.expand_dims(value, axis) if source is None else jnp.moveaxis(value, source, axis)
        for value, source in zip(values, mapped_axes, strict=True)
    ]

    def repeat_operand(_: OperandKind, value: Array, is_needed: bool | None) -> Array:
        return alignment.broadcast(value, *values, along=axis) if is_needed else value

    inputs, *other_records = params.unflatten_operands(values)
    inputs = map_operands(repeat_operand, inputs, needs_repeat)
    axes = tuple(normalized + (normalized >= axis) for normalized in params.config.axes)
    config = dataclasses.replace(params.config, axes=axes)
    results = jax.tree.leaves(bind(primitive, config, params.results, inputs, *other_records))
    return results, [axis] * len(results)


def _select_mapped_axis(
    normalized_axes: tuple[int, ...],
    mapped: Sequence[tuple[OperandKind, int]],
    repeats_operands: bool,
) -> int:
    """Selects the index at which the mapped axis is inserted into every operand.

    The axis stays where x has it if a kernel can read that layout, which avoids transposing x.
    A kernel can read a mapped axis that precedes the normalised axes. It can read one that follows
    them only if all samples along it share their parameters and epsilon.

    Args:
        normalized_axes: The normalised axes, before the mapped axis is inserted.
        mapped: The kind and the mapped axis of each mapped operand, in the order of the operands.
        repeats_operands: Whether a parameter or epsilon will be repeated along the mapped axis.

    Returns:
        The mapped axis of the first mapped operand, if that operand has a value for each element
        and a kernel can read the layout. Otherwise the result is 0.
    """
    first_kind, axis = mapped[0]
    if first_kind is not OperandKind.ELEMENT:
        return 0
    if axis <= normalized_axes[0]:
        return axis
    maps_only_elements = all(kind is OperandKind.ELEMENT for kind, _ in mapped)
    if axis > normalized_axes[-1] and maps_only_elements and not repeats_operands:
        return axis
    return 0


def sum_shared_gradient(_: OperandKind, gradient: Array, operand: Array) -> Array:
    """Sums `gradient` to the shape of `operand`, for use with `map_operands`.

    The shapes differ where `vmap` applied several sets of parameters to one x, as in an ensemble.
    The backward primitive then returns one dx for each set.
    """

    def add_slices(gradient: Array) -> Array:
        for axis, size in enumerate(gradient.shape):
            is_short = size != operand.shape[axis] and size in range(2, _MAX_SLICE_COUNT + 1)
            if is_short and not jax.typeof(gradient).sharding.spec[axis]:
                gradient = gradient.astype(get_compute_dtype(gradient.dtype))
                first, *rest = jnp.split(gradient, size, axis)
                gradient = sum(rest, first)
        return unbroadcast(gradient, operand)

    if gradient.shape == operand.shape:
        return gradient
    # On CPU, XLA takes up to twice as long to reduce a short float32 axis as to add its slices.
    reduce = partial(unbroadcast, like=operand)
    result: Array = lax.platform_dependent(gradient, cpu=add_slices, default=reduce)
    return result


for _primitive in PRIMITIVES:
    batching.fancy_primitive_batchers[_primitive] = partial(_batch_primitive, _primitive)
