"""vmap: the mapped axis becomes one more axis of the operands, of size 1 where unmapped."""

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

_MAX_SLICE_COUNT = 32


def _batch_primitive(
    primitive: Primitive,
    _: object,
    values: Sequence[Array],
    batch_axes: Sequence[int | None],
    params: PrimitiveParams,
) -> tuple[list[Array], list[int | None]]:
    kinds = jax.tree.leaves([map_operands(lambda kind, _: kind, r) for r in params.operands])
    pairs = zip(kinds, batch_axes, strict=True)
    mapped = [(kind, axis) for kind, axis in pairs if axis is not None]
    if not mapped:
        results = primitive.bind(*values, params=params)
        return results, [None] * len(results)

    # Each example has gradients of its own, so an operand that the examples share is repeated.
    used_gradients = params.results if isinstance(params.results, Inputs) else Inputs()
    needs_repeat = map_operands(lambda kind, _: kind is not OperandKind.ELEMENT, used_gradients)
    axis = _select_batch_axis(params.config.axes, mapped, any(needs_repeat))
    values = [
        jnp.expand_dims(value, axis) if source is None else jnp.moveaxis(value, source, axis)
        for value, source in zip(values, batch_axes, strict=True)
    ]

    def repeat_operand(_: OperandKind, value: Array, is_needed: bool | None) -> Array:
        return alignment.broadcast(value, *values, along=axis) if is_needed else value

    inputs, *other_records = params.unflatten_operands(values)
    inputs = map_operands(repeat_operand, inputs, needs_repeat)
    axes = tuple(normalized + (normalized >= axis) for normalized in params.config.axes)
    config = dataclasses.replace(params.config, axes=axes)
    results = jax.tree.leaves(bind(primitive, config, params.results, inputs, *other_records))
    return results, [axis] * len(results)


def _select_batch_axis(
    normalized_axes: tuple[int, ...],
    mapped: Sequence[tuple[OperandKind, int]],
    repeats_operands: bool,
) -> int:
    """The axis stays where x has it if kernels can read that layout, which saves a transposition.

    After the normalised axes they take only samples that share their parameters and epsilon.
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
    """Sums over the axes along which vmap gave one operand to several sets of parameters."""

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
