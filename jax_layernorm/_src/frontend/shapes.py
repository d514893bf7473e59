"""Checks the axes, the parameters and the mask against x's shape, and gives them x's rank."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import groups, validation
from jax_layernorm._src.frontend.options import CallOptions
from jax_layernorm._src.frontend.validation import AnyArray, Axes

type Shape = tuple[int, ...]


def arrange_operands(
    options: CallOptions, inputs: Inputs[Array]
) -> tuple[tuple[int, ...], Inputs[Array]]:
    """Validates the user's arrays, and reshapes them as the primitives require.

    Args:
        options: The static options of the call.
        inputs: The user's arrays. `inputs.epsilon` is passed through.

    Returns:
        The sorted, non-negative axes to normalise, and operands that all have the same rank. That
        rank can be higher than x's, as in a group norm, so pass each result to `restore_shape`.

    Raises:
        TypeError: If an operand is not real.
        ValueError: If an axis or an operand does not match x's shape.
    """
    validation.check_terms(inputs)
    shape = inputs.x.shape
    axes = options.axes
    if options.feature_axes is None:
        axes = canonicalize_reduction_axes(axes, shape)
    parameters = {
        name: _reshape_parameter(name, value, shape, axes, options.feature_axes)
        for name, value in {"scale": inputs.scale, "bias": inputs.bias}.items()
        if value is not None
    }
    mask = None if inputs.mask is None else _convert_mask(inputs.mask, shape)
    operands = inputs._replace(mask=mask, **parameters)

    if not axes or any(shape[axis] == 0 for axis in axes):
        # Flax's modules accept both of these cases, and the primitives accept neither. With no
        # axes, each element is a sample. With an empty axis, there are no elements to compute.
        # So both are computed as samples of one element, along a new last axis.
        arrays = operands._replace(epsilon=None)  # type: ignore[arg-type]
        arrays = jax.tree.map(lambda value: jnp.expand_dims(value, -1), arrays)
        return (len(shape),), arrays._replace(epsilon=operands.epsilon)
    if options.group_count is not None:
        assert options.feature_axes is not None
        return groups.split_channels(operands, axes, options.feature_axes[0], options.group_count)
    return axes, operands


def restore_shape(result: Array, x: Array) -> Array:
    """Gives `result` the shape of the user's `x` again, after `arrange_operands` changed it."""
    if result.ndim == x.ndim:
        return result
    sharding = jax.typeof(x).sharding
    out_sharding = sharding if any(sharding.spec.partitions) else None
    # jax2onnx replaces jnp.reshape with a function that has no out_sharding, but not this method.
    return result.reshape(x.shape, out_sharding=out_sharding)


def canonicalize_axis(name: str, axis: int, shape: Shape) -> int:
    """Returns `axis` as a non-negative axis of x's `shape`. `name` is the argument's name."""
    _check_axis_range(name, (axis,), shape)
    return axis % len(shape)


def canonicalize_reduction_axes(axes: tuple[int, ...], shape: Shape) -> tuple[int, ...]:
    """Returns the `axis` argument of a function, sorted and non-negative.

    Raises:
        ValueError: If `axes` is empty, or has an axis that is repeated, is out of range for x's
            `shape`, or has size zero.
    """
    if not axes:
        raise ValueError("axis=() selects nothing to normalise; name at least one axis.")
    _check_axis_range("axis", axes, shape)
    result = sorted(axis % len(shape) for axis in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"axis={axes} names an axis of x twice; x has shape {shape}.")
    if any(shape[axis] == 0 for axis in result):
        raise ValueError(f"x of shape {shape} has no features along axis={_format_axes(axes)}.")
    return tuple(result)


def infer_axes(x: AnyArray | None, scale: AnyArray | None, bias: AnyArray | None) -> Axes:
    """Returns the axes that `apply` normalises if it is given no `axis`.

    These are the trailing axes of x whose shape the parameters have, or the last axis if there are
    no parameters.

    Raises:
        ValueError: If the parameters differ in shape, do not match x's trailing axes, or have size
            1 along one of several axes. Such an axis could also be meant to broadcast, and a guess
            would change what a model computes when its input has one token or one example.
    """
    shape = () if x is None else x.shape
    parameters = (("scale", scale), ("bias", bias))
    parameter_shapes = {name: value.shape for name, value in parameters if value is not None}
    distinct_shapes = set(parameter_shapes.values())
    # If x is None or a scalar, `shape` is empty, and `arrange_operands` raises the error later.
    if not shape or distinct_shapes <= {shape[-1:]}:
        return -1
    parameter_shape = next(iter(parameter_shapes.values()))
    if distinct_shapes == {shape[-len(parameter_shape) :]} and 1 not in parameter_shape:
        return range(-len(parameter_shape), 0)
    description = " and ".join(
        f"{name} of shape {actual}" for name, actual in parameter_shapes.items()
    )
    raise ValueError(
        f"Cannot infer the axes to normalise from {description}: x of shape {shape} needs "
        f"{shape[-1:]} for its last axis, or one trailing shape with no size 1 for several axes. "
        "For any other shape, pass axis, such as axis=-1."
        f"{_suggest_leading_axes(parameter_shape, shape)}"
    )


def lay_along_axes(parameter: Array, axes: tuple[int, ...], shape: Shape) -> Array:
    """Reshapes `parameter` to the size of x's `shape` along `axes`, and size 1 along the others."""
    return parameter.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def _check_axis_range(name: str, axes: tuple[int, ...], shape: Shape) -> None:
    rank = len(shape)
    if not all(-rank <= axis < rank for axis in axes):
        hint = f"use {-rank} to {rank - 1}" if rank else "x needs at least one axis"
        raise ValueError(
            f"{name}={_format_axes(axes)} is out of range for x of shape {shape}: {hint}."
        )


def _reshape_parameter(
    name: str,
    value: Array,
    shape: Shape,
    reduction_axes: tuple[int, ...],
    feature_axes: tuple[int, ...] | None,
) -> Array:
    """Gives the scale or the bias the rank of x's `shape`.

    The parameter must lie along `feature_axes`. If that is None, it may lie along
    `reduction_axes`, or else broadcast to x.
    """
    parameter_axes = reduction_axes if feature_axes is None else feature_axes
    expected = tuple(shape[axis] for axis in parameter_axes)
    validation.check_real(name, value)
    if value.shape == expected:
        return lay_along_axes(value, parameter_axes, shape)
    hint = ""
    if feature_axes is None:
        expanded = _expand_to_rank(value, shape)
        if expanded is None:
            hint = " Any other shape must broadcast to x's."
        elif _is_ambiguous(value.shape, expanded.shape, parameter_axes, expected):
            hint = f" To broadcast it along those axes, reshape it to {expanded.shape}."
        else:
            return expanded
    raise ValueError(
        f"{name} has shape {value.shape}, but x of shape {shape} needs {expected} "
        f"for axis={_format_axes(parameter_axes)}.{hint}{_suggest_leading_axes(value.shape, shape)}"
    )


def _is_ambiguous(
    actual: Shape, expanded: Shape, parameter_axes: tuple[int, ...], expected: Shape
) -> bool:
    """Returns whether a parameter has the rank of `parameter_axes`, but broadcasts to other axes.

    For x of shape (4, 6) and axis=0, a scale of shape (6,) is probably a mistake. If it were
    accepted, the same call would apply it along the other axis for x of shape (6, 6).

    Args:
        actual: The parameter's shape.
        expanded: That shape, with leading ones up to x's rank.
        parameter_axes: The axes that the parameter lies along by default.
        expected: x's sizes along those axes.
    """
    aligned = tuple(expanded[axis] for axis in parameter_axes)
    return len(actual) == len(parameter_axes) and aligned not in (actual, expected)


def _suggest_leading_axes(parameter_shape: Shape, shape: Shape) -> str:
    """Returns a sentence for an error message if the parameter matches x's leading axes."""
    rank = len(parameter_shape)
    if not 0 < rank < len(shape) or parameter_shape != shape[:rank]:
        return ""
    leading_axes = _format_axes(tuple(range(rank)))
    return f" If x holds one sample per column, as in mlpack, pass axis={leading_axes}."


def _convert_mask(value: Array, shape: Shape) -> Array:
    """Returns `value` as a boolean array with the rank of x's `shape`."""
    expanded = _expand_to_rank(value, shape)
    if expanded is None:
        raise ValueError(f"mask of shape {value.shape} does not broadcast to x's shape {shape}.")
    return expanded.astype(bool)


def _expand_to_rank(value: Array, shape: Shape) -> Array | None:
    """Returns `value` with the rank of `shape`, or None if it does not broadcast to `shape`."""
    trailing_sizes = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size not in (1, full) for size, full in trailing_sizes):
        return None
    return jnp.expand_dims(value, range(len(shape) - value.ndim))


def _format_axes(axes: tuple[int, ...]) -> int | tuple[int, ...]:
    return axes[0] if len(axes) == 1 else axes
