"""Reshapes operands of any rank to the five axes that the kernels take, and results back.

    operand            canonical shape
    per element        (groups, rows, heads, features, columns)
    scale and bias     (groups, 1, heads, features, 1)
    epsilon            (groups, 1, 1, 1, 1)
    result per sample  (groups, rows, heads, 1, columns)

*Features* are the normalised axes, and the other four axes index the samples.

- *Groups* are leading axes along which the parameters or epsilon vary. Parameters of shape
  (B, 1, D) make B groups. If all groups have the same x or epsilon, that operand has one group.
- *Rows* are the axes before the features along which nothing but x varies.
- *Heads* are axes between the rows and the features along which the parameters vary. Parameters of
  shape (H, D) make H heads. There are several heads only with several rows and one column.
- *Columns* are the axes after the features, as with `axis=0`.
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
    map_operands,
    unbroadcast,
)


class CanonicalShape(NamedTuple):
    """The sizes of the canonical axes."""

    group_count: int
    row_count: int
    head_count: int
    feature_count: int
    column_count: int


class CanonicalAxes(NamedTuple):
    """The axes of the original operands that make up each canonical axis."""

    groups: list[int]
    rows: list[int]
    heads: list[int]
    features: list[int]
    columns: list[int]

    @property
    def order(self) -> list[int]:
        """The permutation that brings the original axes into canonical order."""
        return list(chain(*self))


class KernelLayouts(NamedTuple):
    """The layouts that a kernel takes for a call, beyond rows with parameters per feature.

    Attributes:
        takes_columns: If false, axes after the features are transposed into rows.
        takes_sample_parameters: If true, scale and bias get the shape of a result per sample. They
            must not vary along the normalised axes.
    """

    takes_columns: bool = False
    takes_sample_parameters: bool = False


_ROWS_ONLY = KernelLayouts()


def run_canonical[Record: AnyRecord](
    kernel: Callable[..., Record],
    config: NormConfig,
    inputs: Inputs[Array],
    *cotangents: Outputs[Array],
    layouts: KernelLayouts = _ROWS_ONLY,
) -> Record:
    """Calls `kernel(inputs, *cotangents)` on canonical shapes, and restores its results' shapes.

    Both steps are reshapes if the axes are already in canonical order, and otherwise transpose.

    Args:
        kernel: Returns a record of outputs or, if it is given cotangents, of gradients.
        config: Gives the normalised axes.
        inputs: The layer's inputs.
        *cotangents: The record of cotangents, for a backward pass.
        layouts: The layouts that `kernel` takes.

    Returns:
        The record that `kernel` returned. A parameter's gradient has the parameter's shape.
    """
    shape = get_full_shape(*jax.tree.leaves((inputs, cotangents)))
    canonical = classify_axes(config, inputs, shape, layouts)
    order = canonical.order
    sample_axes = [axis for axis in order if axis not in canonical.features]
    # An operand of each kind is broadcast to its full size along these axes.
    full_size_axes = {
        OperandKind.ELEMENT: order,
        OperandKind.SAMPLE: canonical.groups,
        OperandKind.PARAMETER: canonical.groups + canonical.heads + canonical.features,
    }
    if layouts.takes_sample_parameters:
        full_size_axes[OperandKind.PARAMETER] = sample_axes

    def get_shape_along(axes: list[int]) -> tuple[int, ...]:
        return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))

    def canonicalize_shape(kind: OperandKind, value: Array, is_shareable: bool = False) -> Array:
        axes = full_size_axes[kind]
        if is_shareable and all(value.shape[axis] == 1 for axis in canonical.groups):
            axes = [axis for axis in axes if axis not in canonical.groups]
        if kind is OperandKind.PARAMETER and value.shape != get_shape_along(axes):
            # The gradients of the parameter's copies will be summed, which needs the compute dtype.
            value = value.astype(inputs.epsilon.dtype)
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

    shareable_inputs = Inputs(x=True, epsilon=True)  # the groups can share one copy of these
    results = kernel(
        map_operands(canonicalize_shape, inputs, shareable_inputs),
        *(map_operands(canonicalize_shape, record) for record in cotangents),
    )
    if cotangents:
        return map_operands(restore_shape, results, inputs)
    return map_operands(restore_shape, results)


def classify_axes(
    config: NormConfig, inputs: Inputs[Array], shape: tuple[int, ...], layouts: KernelLayouts
) -> CanonicalAxes:
    """Assigns each axis of `shape`, which all operands broadcast to, to a canonical axis."""
    feature_axes = list(config.axes)
    other_axes = [axis for axis in range(len(shape)) if axis not in feature_axes]
    unit_axes = [axis for axis in other_axes if shape[axis] == 1]
    sample_axes = [axis for axis in other_axes if shape[axis] != 1]

    epsilon_axes = _get_varying_axes(inputs.epsilon)
    parameter_axes = get_parameter_axes(inputs)
    if layouts.takes_sample_parameters:
        # Such parameters fit any order of the samples. They need groups only to share one x.
        parameter_axes -= _get_varying_axes(inputs.x)
    # Along a shared axis, the samples have the same parameters and epsilon.
    shared_axes = [axis for axis in sample_axes if axis not in epsilon_axes | parameter_axes]

    columns = []
    if layouts.takes_columns:
        long_feature_axes = [axis for axis in feature_axes if shape[axis] != 1] or feature_axes
        columns = [axis for axis in shared_axes if axis > long_feature_axes[-1]]
    heads = []
    if shared_axes and not columns:
        heads = [axis for axis in sample_axes if axis > shared_axes[-1]]
    if epsilon_axes.intersection(heads):
        heads = []
    leading_axes = [axis for axis in sample_axes if axis not in columns + heads]
    # A shared axis before a group axis becomes a group axis too, because repeating the parameters
    # along it costs less than transposing x.
    last_group_axis = max((axis for axis in leading_axes if axis not in shared_axes), default=-1)
    groups = [axis for axis in leading_axes if axis <= last_group_axis]
    rows = [axis for axis in leading_axes if axis > last_group_axis]
    return CanonicalAxes(groups, rows + unit_axes, heads, feature_axes, columns)


def get_parameter_axes(inputs: Inputs[Array]) -> set[int]:
    """Returns the axes along which scale or bias varies."""
    return _get_varying_axes(inputs.scale) | _get_varying_axes(inputs.bias)


def _get_varying_axes(operand: Array | None) -> set[int]:
    shape = () if operand is None else operand.shape
    return {axis for axis, size in enumerate(shape) if size != 1}
