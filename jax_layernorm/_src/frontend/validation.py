"""Checks single arguments, and raises errors that name the argument and the correction.

A `validate_*` or `convert_*` function returns its argument in a canonical form. A `check_*`
function converts nothing. Where a function takes `name`, that is the argument's name for the error
message. The checks that compare the axes, the parameters and the mask with x's shape are in
`shapes`.
"""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.backends.dispatch import IMPLEMENTATIONS
from jax_layernorm._src.core.operands import Inputs

AnyArray = jax.Array | np.ndarray
Axes = int | Iterable[int]
BackendName = Literal["xla", "llvm", "mosaic_gpu"]
Implementation = BackendName | Literal["reference"] | Sequence[BackendName] | None

# What `validate_implementations` returns for "reference". That implementation is not a back end:
# `entry` calls it during tracing, in place of the primitive that the back ends lower.
REFERENCE = ("reference",)

_ARRAY_TYPES = (np.ndarray, jax.Array)


def validate_integers(name: str, value: Axes) -> tuple[int, ...]:
    """Returns an int, or an iterable of ints, as a tuple of Python ints."""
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


def validate_integer(name: str, value: int) -> int:
    """Returns a Python or NumPy integer as a Python int."""
    if type(value) is int:
        return value
    if not isinstance(value, np.integer):
        raise TypeError(f"{name} must be an int, known before tracing; got {value!r}.")
    return int(value)


def validate_sizes(name: str, value: Axes) -> tuple[int, ...]:
    """Returns a positive int, or an iterable of them, as a shape."""
    shape = validate_integers(name, value)
    if not shape or min(shape) < 1:
        raise ValueError(f"{name} must be a positive int or a tuple of them; got {value!r}.")
    return shape


def validate_epsilon(value: object) -> float | jax.Array:
    """Checks that epsilon is a real scalar and, unless it is traced, finite and not negative.

    Returns:
        A `float` for a Python number, an `np.float64` for a concrete array, and a tracer as it is.
    """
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
    """Returns whether `value` is zero or a normal number of `dtype`.

    A subnormal number does not count, because XLA flushes it to zero.
    """
    limits = np.finfo(dtype)
    return not value or float(limits.tiny) <= value <= float(limits.max)


def check_epsilon_range(value: float, dtype: np.dtype) -> float:
    """Refuses an epsilon that the compute dtype, `dtype`, would turn into zero or infinity."""
    if not is_representable(value, dtype):
        limits = np.finfo(dtype)
        raise ValueError(
            f"epsilon={value} is outside {dtype}: use 0, or {limits.tiny:.2g} to {limits.max:.2g}."
        )
    return value


def validate_implementations(value: Implementation) -> tuple[Any, ...] | None:
    """Returns the `implementation` argument as a tuple of names, or None for the default."""
    if value is None:
        return None
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    choices = IMPLEMENTATIONS + REFERENCE
    if not names or not all(isinstance(name, str) and name in choices for name in names):
        raise ValueError(
            f"Unknown implementation {value!r}; choose from None, {', '.join(map(repr, choices))}, "
            "or give a sequence of names in order of preference."
        )
    if "reference" in names and names != REFERENCE:
        raise ValueError(
            f"implementation={value!r} combines 'reference' with other names. Pass 'reference' "
            "alone, or end the sequence with 'xla', which supports every call."
        )
    return names


def validate_scale_offset(value: float) -> float:
    """Returns `scale_offset` as a finite Python float."""
    if type(value) is not float and (type(value) is bool or not isinstance(value, numbers.Real)):
        raise TypeError(
            f"scale_offset must be a number such as 1.0, known before tracing; got {value!r}."
        )
    if not math.isfinite(value):
        raise ValueError(f"scale_offset must be finite; got {value}.")
    return float(value)


def validate_float_dtype(value: DTypeLike) -> np.dtype:
    """Returns the `dtype` argument as a NumPy dtype. With x64 off, float64 becomes float32."""
    if not jnp.issubdtype(value, jnp.floating):
        raise TypeError(f"dtype must be a floating type such as float32; got {np.dtype(value)}.")
    return jax.dtypes.canonicalize_dtype(value)


def convert_arguments(arguments: Inputs[ArrayLike], epsilon: ArrayLike | None) -> Inputs[Any]:
    """Converts each of the user's `arguments` to an array, and replaces epsilon by `epsilon`."""
    x = convert_to_array("x", arguments.x)
    return Inputs(
        x=x,
        epsilon=epsilon,
        scale=convert_scale(arguments.scale, x),
        bias=convert_to_array("bias", arguments.bias),
        residual=convert_to_array("residual", arguments.residual),
        mask=convert_to_array("mask", arguments.mask),
    )


@overload
def convert_to_array(name: str, value: ArrayLike) -> AnyArray: ...


@overload
def convert_to_array(name: str, value: None) -> None: ...


def convert_to_array(name: str, value: ArrayLike | None) -> AnyArray | None:
    """Converts a number or a nested sequence to an array. An array or None is returned as it is."""
    if value is None or isinstance(value, _ARRAY_TYPES):
        return value
    try:
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            numpy_value = np.asarray(value)
            if numpy_value.dtype.kind in "iu":  # `jnp.asarray` would narrow it to 32 bits.
                return numpy_value
        return jnp.asarray(value)
    except OverflowError as error:
        raise ValueError(f"{name} has integers beyond 64 bits; convert them to floats.") from error
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers; got {type(value)}.") from error


def convert_scale(value: ArrayLike | None, x: AnyArray | None) -> AnyArray | None:
    """Converts the `scale` argument as `convert_to_array` does.

    Raises:
        TypeError: If `value` is an int or a sequence of ints that equals x's trailing shape. That
            is PyTorch's `normalized_shape`, which has the position of our `scale`. As a scale it
            would broadcast, and multiply the result by the width.
    """
    if value is None or isinstance(value, _ARRAY_TYPES):
        return value
    sizes = tuple(value) if isinstance(value, Sequence) else (value,)
    if x is not None and sizes and all(map(_is_size, sizes)) and sizes == x.shape[-len(sizes) :]:
        axis = -1 if len(sizes) == 1 else tuple(range(-len(sizes), 0))
        raise TypeError(
            f"scale={value!r} equals the trailing shape of x, {x.shape}, like PyTorch's "
            f"normalized_shape. There is no such argument: leave it out, and pass axis={axis}. "
            "To use these numbers as the scale, pass them as floats or as an array."
        )
    return convert_to_array("scale", value)


def check_real[T: AnyArray](name: str, value: T | None) -> T:
    """Refuses None, and an array whose dtype is not floating, integer or boolean."""
    if value is None or not _is_real(value.dtype):
        dtype = None if value is None else value.dtype
        raise TypeError(f"{name} must be an array of real numbers; got {dtype}.")
    return value


def check_terms[T: AnyArray](inputs: Inputs[T]) -> list[T]:
    """Checks x and any residual, which are the *terms* of the sum to normalise. Returns them."""
    x = check_real("x", inputs.x)
    if inputs.residual is None:
        return [x]
    residual = check_real("residual", inputs.residual)
    check_residual_shape(residual.shape, x.shape)
    return [x, residual]


def check_residual_shape(residual_shape: tuple[int, ...], x_shape: tuple[int, ...]) -> None:
    if residual_shape != x_shape:
        raise ValueError(
            f"residual has shape {residual_shape} and x {x_shape}; they must be equal."
        )


def _is_size(value: object) -> bool:
    """Returns whether `value` could be an entry of a shape."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer or jax.export.is_symbolic_dim(value)  # type: ignore[arg-type]


def _is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
