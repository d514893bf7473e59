"""Converts integers to floats without losing the differences between a sample's elements.

Wide integers can differ in bits that a float drops, so a sample's maximum is subtracted first.
With x64 off, JAX would also wrap NumPy's 64-bit integers, so those enter it as int32 digits.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_layernorm._src.backends.xla.across_devices import Devices

AnyArray = jax.Array | np.ndarray
# Three digits hold 64 bits, and float32 holds the difference of two sums of digits exactly.
_DIGIT_BITS = 22


def is_wide_integer(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4


def is_narrowed(value: AnyArray | None) -> bool:
    """Whether JAX will convert `value` from 64-bit to 32-bit integers."""
    if not isinstance(value, np.ndarray):
        return False
    return value.dtype.kind in "iu" and value.itemsize == 8 and not jax.enable_x64.value


def convert_if_wrapping(value: AnyArray | None) -> AnyArray | None:
    """Returns `value`, as float32 if JAX would wrap it."""
    if value is None or not is_narrowed(value) or _is_in_range(value, jnp.result_type(value)):
        return value
    return value.astype(np.float32)


def split_if_wrapping(*terms: AnyArray) -> list[AnyArray] | None:
    """The digits of the sum of integer `terms`, if narrowing would change a term or the sum."""
    if not any(map(is_narrowed, terms)) or any(term.dtype.kind not in "iub" for term in terms):
        return None
    dtype = jnp.result_type(*terms)
    concrete = [np.asarray(term) for term in terms if not isinstance(term, jax.core.Tracer)]
    if all(_is_in_range(term, dtype) for term in concrete) and _is_in_range(sum(concrete), dtype):
        return None
    return [sum(column[1:], column[0]) for column in zip(*map(_split_digits, terms), strict=True)]


def join_digits(digits: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """Horner's rule, in which leading digits that cancel do so before anything is rounded."""
    result = digits[0].astype(dtype)
    for digit in digits[1:]:
        result = result * 2.0**_DIGIT_BITS + digit.astype(dtype)
    return result


def subtract_maximum(
    digits: Sequence[jax.Array],
    axes: tuple[int, ...],
    dtype: np.dtype,
    mask: jax.Array | None = None,
    devices: Devices | None = None,
) -> jax.Array:
    """Each element minus its sample's maximum, as `dtype`. A JAX array is a single digit."""
    differences = []
    for digit in map(jnp.asarray, digits):
        minimum = digit.dtype.type(jnp.iinfo(digit.dtype).min)
        maximum = jnp.max(digit, axes, keepdims=True, where=mask, initial=minimum)
        if devices is not None:
            maximum = jax.lax.pmax(maximum, **devices._asdict())
        unsigned = jnp.dtype(f"uint{8 * digit.dtype.itemsize}")  # holds any difference
        distance = jnp.maximum(digit, maximum) - jnp.minimum(digit, maximum)
        distance = distance.astype(unsigned).astype(dtype)
        differences.append(jnp.where(digit < maximum, -distance, distance))
        # The next digit must come from the same element as this one.
        mask = digit == maximum if mask is None else mask & (digit == maximum)
    return join_digits(differences, dtype)


def _is_in_range(value: AnyArray | int, dtype: np.dtype) -> bool:
    limits = np.iinfo(dtype)
    return bool(limits.min <= np.min(value, initial=0) and np.max(value, initial=0) <= limits.max)


def _split_digits(value: AnyArray) -> list[AnyArray]:
    """Most significant first. Only that digit can be negative."""
    if value.dtype.itemsize < 4:
        value = value.astype(np.int32)
    upper = value >> _DIGIT_BITS
    digits = upper >> _DIGIT_BITS, upper % 2**_DIGIT_BITS, value % 2**_DIGIT_BITS
    return [digit.astype(np.int32) for digit in digits]
