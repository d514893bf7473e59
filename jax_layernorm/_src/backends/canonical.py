"""Reshapes operands of any rank to the five canonical axes of the kernels, and results back.

    per element   (groups, rows, heads, features, columns); x may have one group for all
    parameters    (groups, 1, heads, features, 1)
    per sample    (groups or 1, 1, 1, 1, 1); a result has (groups, rows, heads, 1, columns)

Parameters of shape (B, 1, D) make B groups, and of shape (H, D) make H heads. There are several
heads only with several rows and one column.

A kernel that `takes_columns` also takes parameters that are constant within each sample, as an
instance norm's are, in the shape of a result per sample.
"""

import math
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    NormConfig,
    OperandKind,
    Outputs,
    get_full_shape,
    get_operand_kinds,
    map_operands,
    unbroadcast,
)


class CanonicalAxes(NamedTuple):
    """The axes of the operands that make up each canonical axis."""

    groups: list[int]
    rows: list[int]
    heads: list[int]
    features: list[int]
    columns: list[int]

    @property
    def order(self) -> list[int]:
        return list(chain(*self))


def run_canonical[Record: AnyRecord](
    kernel: Callable[..., Record],
    config: NormConfig,
    inputs: Inputs[Array],
    *cotangents: Outputs[Array],
    takes_columns: bool = False,
) -> Record:
    """Calls `kernel(inputs, *cotangents)` on canonical shapes, and restores those of its results.

    That is a reshape where the axes already lie in order, and otherwise a transposition. Unless the
    kernel `takes_columns`, samples that lie side by side are transposed into rows.
    """
    shape = get_full_shape(*jax.tree.leaves((inputs, cotangents)))
    canonical = classify_axes(config, inputs, shape, takes_columns)
    order = canonical.order
    sample_axes = [axis for axis in order if axis not in canonical.features]
    full_size_axes = {
        OperandKind.ELEMENT: order,
        OperandKind.SAMPLE: canonical.groups,
        OperandKind.PARAMETER: canonical.groups + canonical.heads + canonical.features,
    }
    if takes_columns and has_scalar_parameters(config, inputs):
        full_size_axes[OperandKind.PARAMETER] = sample_axes

    def get_shape_along(axes: list[int]) -> tuple[int, ...]:
        return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))

    def canonicalize_shape(kind: OperandKind, value: Array, is_shareable: bool = False) -> Array:
        axes = full_size_axes[kind]
        if is_shareable and all(value.shape[axis] == 1 for axis in canonical.groups):
            axes = [axis for axis in axes if axis not in canonical.groups]
        if kind is OperandKind.PARAMETER and value.shape != get_shape_along(axes):
            value = value.astype(inputs.epsilon.dtype)  # its copies' gradients will be summed
        value = jnp.broadcast_to(value, get_shape_along(axes))
        sizes = [math.prod(value.shape[axis] for axis in part) for part in canonical]
        return value.transpose(order).reshape(sizes)

    def restore_shape(kind: OperandKind, value: Array, operand: Array | None = None) -> Array:
        axes = sample_axes if kind is OperandKind.SAMPLE else full_size_axes[kind]
        value = value.reshape([get_shape_along(axes)[axis] for axis in order])
        value = value.transpose([order.index(axis) for axis in range(len(shape))])
        if kind is OperandKind.PARAMETER and operand is not None:
            return unbroadcast(value, operand)
        return value

    results = kernel(
        map_operands(canonicalize_shape, inputs, Inputs(x=True, epsilon=True)),
        *(map_operands(canonicalize_shape, record) for record in cotangents),
    )
    if cotangents:
        return map_operands(restore_shape, results, inputs)
    return map_operands(restore_shape, results)


def has_scalar_parameters(config: NormConfig, inputs: Inputs[Array]) -> bool:
    """Whether the parameters differ between samples, but not between a sample's features."""
    varying_axes = _get_parameter_axes(inputs)
    has_several_features = any(inputs.x.shape[axis] > 1 for axis in config.axes)
    return has_several_features and bool(varying_axes) and varying_axes.isdisjoint(config.axes)


def get_parameter_period(config: NormConfig, inputs: Inputs[Array]) -> int:
    """The number of features after which the parameters repeat, as those per channel do."""
    shape = get_full_shape(*inputs)
    varying_axes = _get_parameter_axes(inputs).intersection(config.axes)
    first_axis = min(varying_axes, default=len(shape))
    return math.prod(shape[axis] for axis in config.axes if axis >= first_axis)


def _get_parameter_axes(inputs: Inputs[Array]) -> set[int]:
    """The axes along which scale or bias varies."""
    parameters = jax.tree.leaves((inputs.scale, inputs.bias))
    return {axis for value in parameters for axis, size in enumerate(value.shape) if size > 1}


def classify_axes(
    config: NormConfig, inputs: Inputs[Array], shape: tuple[int, ...], takes_columns: bool
) -> CanonicalAxes:
    if takes_columns and has_scalar_parameters(config, inputs):
        inputs = inputs._replace(scale=None, bias=None)  # they fit any order of the samples

    def varies_along(axis: int, *kinds: OperandKind) -> bool:
        pairs = zip(get_operand_kinds(Inputs), inputs, strict=True)
        return any(v is not None and v.shape[axis] != 1 for kind, v in pairs if kind in kinds)

    features = list(config.axes)
    unit_axes = [axis for axis, size in enumerate(shape) if size == 1 and axis not in features]
    rest = [axis for axis in range(len(shape)) if axis not in features + unit_axes]
    # Along these, the samples share their parameters and epsilon.
    shared = [a for a in rest if not varies_along(a, OperandKind.SAMPLE, OperandKind.PARAMETER)]
    columns = [axis for axis in shared if takes_columns and axis > features[-1]]
    heads = [axis for axis in rest if shared and not columns and axis > shared[-1]]
    if any(varies_along(axis, OperandKind.SAMPLE) for axis in heads):
        heads = []
    rest = [axis for axis in rest if axis not in columns + heads]
    # Repeating the parameters along a leading axis costs less than moving x's axes.
    last_group_axis = max((axis for axis in rest if axis not in shared), default=-1)
    groups = [axis for axis in rest if axis <= last_group_axis]
    rows = [axis for axis in rest if axis > last_group_axis]
    return CanonicalAxes(groups, rows + unit_axes, heads, features, columns)
