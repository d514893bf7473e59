"""Turns arguments into their canonical forms, or raises an error that names the fix."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.backends.dispatch import IMPLEMENTATIONS
from jax_layernorm._src.frontend.integers import AnyArray

Axes = int | Iterable[int]
ImplementationName = Literal["xla", "llvm", "mosaic_gpu"]
Implementation = ImplementationName | Sequence[ImplementationName] | None

_ARRAY_TYPES = (np.ndarray, jax.Array)


def validate_integers(name: str, value: Axes) -> tuple[int, ...]:
    if type(value) is int:
        return (value,)
    try:
        items = tuple(value) if np.iterable(value) else (value,)
        if not any(isinstance(item, bool) for item in items):
            return tuple(map(operator.index, items))
    except TypeError:
        pass
    raise TypeError(
        f"{name} must be an int or a tuple of ints, known before tracing; got {value!r}."
    )


def validate_sizes(name: str, value: Axes) -> tuple[int, ...]:
    shape = validate_integers(name, value)
    if not shape or min(shape) < 1:
        raise ValueError(f"{name} must be a positive int or a tuple of them; got {value!r}.")
    return shape


def canonicalize_axes(name: str, value: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the axes in `value`, sorted and non-negative."""
    rank = len(shape)
    if not all(-rank <= axis < rank for axis in value):
        hint = f"use {-rank} to {rank - 1}" if rank else "x needs at least one axis"
        raise ValueError(
            f"{name}={_format_axes(value)} is out of range for x of shape {shape}: {hint}."
        )
    result = sorted(axis % rank for axis in value)
    if len(set(result)) < len(result):
        raise ValueError(f"{name}={value} names an axis of x twice; x has shape {shape}.")
    return tuple(result)


def canonicalize_reduction_axes(
    name: str, value: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[int, ...]:
    if not value:
        raise ValueError(f"{name}=() selects nothing to normalise; name at least one axis.")
    result = canonicalize_axes(name, value, shape)
    if any(shape[axis] == 0 for axis in result):
        raise ValueError(f"x of shape {shape} has no features along {name}={_format_axes(value)}.")
    return result


def validate_epsilon(value: object) -> float | jax.Array:
    """A float for a Python number, an np.float64 for a concrete array, or else the tracer."""
    if type(value) is float:
        epsilon = value
    elif isinstance(value, jax.Array | np.ndarray | np.generic) and _is_real(value.dtype):
        if value.ndim:
            raise ValueError(f"epsilon must be a scalar; got shape {value.shape}. Use jax.vmap.")
        if isinstance(value, jax.core.Tracer):
            return value
        epsilon = np.float64(float(value))
    elif isinstance(value, numbers.Real) and not isinstance(value, np.generic):
        epsilon = float(value)
    else:
        raise TypeError(f"epsilon must be a real number such as 1e-5; got {value!r}.")
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and not negative, such as 1e-5; got {epsilon}.")
    return epsilon


def is_representable(value: float, dtype: type[np.floating] | np.dtype) -> bool:
    """Whether `value` is zero or a normal number of `dtype`. XLA flushes subnormal ones."""
    limits = np.finfo(dtype)
    return not value or float(limits.tiny) <= value <= float(limits.max)


def check_epsilon_range(value: float, dtype: np.dtype) -> float:
    if not is_representable(value, dtype):
        limits = np.finfo(dtype)
        raise ValueError(
            f"epsilon={value} is outside {dtype}: use 0, or {limits.tiny:.2g} to {limits.max:.2g}."
        )
    return value


def validate_implementations(value: Implementation) -> tuple[ImplementationName, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not names or not all(isinstance(name, str) and name in IMPLEMENTATIONS for name in names):
        choices = ", ".join(map(repr, (None, *IMPLEMENTATIONS)))
        raise ValueError(
            f"Unknown implementation {value!r}; choose from {choices}, or give a sequence of names "
            "in order of preference."
        )
    return names


def validate_scale_offset(value: float) -> float:
    if type(value) is not float and (type(value) is bool or not isinstance(value, numbers.Real)):
        raise TypeError(
            f"scale_offset must be a number such as 1.0, known before tracing; got {value!r}."
        )
    if not math.isfinite(value):
        raise ValueError(f"scale_offset must be finite; got {value}.")
    return float(value)


def validate_float_dtype(value: DTypeLike) -> np.dtype:
    if not jnp.issubdtype(value, jnp.floating):
        raise TypeError(f"dtype must be a floating type such as float32; got {np.dtype(value)}.")
    return jax.dtypes.canonicalize_dtype(value)


@overload
def convert_to_array(name: str, value: ArrayLike) -> AnyArray: ...


@overload
def convert_to_array(name: str, value: None) -> None: ...


def convert_to_array(name: str, value: ArrayLike | None) -> AnyArray | None:
    """Cheap enough for every eager call: arrays pass through untouched."""
    if value is None or isinstance(value, _ARRAY_TYPES):
        return value
    try:
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            numpy_value = np.asarray(value)
            if numpy_value.dtype.kind in "iu":  # jnp.asarray would narrow it to 32 bits
                return numpy_value
        return jnp.asarray(value)
    except OverflowError as error:
        raise ValueError(f"{name} has integers beyond 64 bits; convert them to floats.") from error
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers; got {type(value)}.") from error


def check_real[T: AnyArray](name: str, value: T | None) -> T:
    if value is None or not _is_real(value.dtype):
        dtype = None if value is None else value.dtype
        raise TypeError(f"{name} must be an array of real numbers; got {dtype}.")
    return value


def check_residual[T: AnyArray](value: T, shape: tuple[int, ...]) -> T:
    check_residual_shape(check_real("residual", value).shape, shape)
    return value


def check_residual_shape(actual: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if actual != shape:
        raise ValueError(f"residual has shape {actual} and x {shape}; they must be equal.")


def infer_axes(shape: tuple[int, ...], parameter_shapes: dict[str, tuple[int, ...]]) -> Axes:
    """The trailing axes of x's `shape` that the parameters cover, or the last if there are none.

    Among several axes, one of size 1 could also be meant to broadcast. Guessing would change what
    a model computes when its input has one token or one example.
    """
    distinct_shapes = set(parameter_shapes.values())
    if not shape or distinct_shapes <= {shape[-1:]}:  # a scalar x has an error of its own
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


def reshape_parameter(
    name: str,
    value: jax.Array,
    shape: tuple[int, ...],
    reduction_axes: tuple[int, ...],
    feature_axes: tuple[int, ...] | None,
) -> jax.Array:
    """Gives a parameter x's rank. A Flax module's must lie along its `feature_axes`."""
    parameter_axes = reduction_axes if feature_axes is None else feature_axes
    expected = tuple(shape[axis] for axis in parameter_axes)
    if check_real(name, value).shape == expected:
        return value.reshape(
            [size if axis in parameter_axes else 1 for axis, size in enumerate(shape)]
        )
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
    actual: tuple[int, ...],
    expanded: tuple[int, ...],
    parameter_axes: tuple[int, ...],
    expected: tuple[int, ...],
) -> bool:
    """Whether a parameter has the rank of `parameter_axes`, but would broadcast to other axes.

    For x of shape (4, 6) and axis=0, a scale of shape (6,) is probably a mistake. If it were
    accepted, it would move to the other axis for x of shape (6, 6).
    """
    aligned = tuple(expanded[axis] for axis in parameter_axes)
    return len(actual) == len(parameter_axes) and aligned not in (actual, expected)


def _suggest_leading_axes(actual: tuple[int, ...], shape: tuple[int, ...]) -> str:
    if not actual or actual != shape[: len(actual)] or actual == shape:
        return ""
    leading = _format_axes(tuple(range(len(actual))))
    return f" If x holds one sample per column, as in mlpack, pass axis={leading}."


def convert_mask(value: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns `value` as a boolean array with the rank of x's `shape`."""
    expanded = _expand_to_rank(value, shape)
    if expanded is None:
        raise ValueError(f"mask of shape {value.shape} does not broadcast to x's shape {shape}.")
    return expanded.astype(bool)


def _expand_to_rank(value: jax.Array, shape: tuple[int, ...]) -> jax.Array | None:
    """`value` with the rank of `shape`, or None if it does not broadcast to `shape`."""
    trailing = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size not in (1, full) for size, full in trailing):
        return None
    return jnp.expand_dims(value, range(len(shape) - value.ndim))


def _is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _format_axes(value: tuple[int, ...]) -> int | tuple[int, ...]:
    return value[0] if len(value) == 1 else value
