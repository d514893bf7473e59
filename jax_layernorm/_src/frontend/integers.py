"""Converts integers to floats without losing the differences between a sample's elements.

A plain conversion loses them in two ways:

- A float has fewer significant bits than a *wide* integer, one of 32 or 64 bits. So
  `subtract_maximum` first subtracts each sample's maximum, which does not change a centred norm.
- With x64 off, JAX *narrows* NumPy's 64-bit integers to 32 bits, and those out of range *wrap*.
  So `convert_wrapping_inputs` splits them into three int32 *digits*, which JAX receives intact,
  and computes the floats from those.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_layernorm._src.backends.xla.across_devices import CollectiveAxes
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import shapes, validation
from jax_layernorm._src.frontend.options import CallOptions
from jax_layernorm._src.frontend.validation import AnyArray

# Three digits of this width hold 64 bits. The digits of x + residual have one more bit, and their
# differences are still exact in the 24 significant bits of float32.
_DIGIT_BITS = 22
_FLOAT32 = np.dtype(np.float32)


def is_wide_integer(x: Array) -> bool:
    """Returns whether `x` has integers of 32 or 64 bits."""
    return jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4


def is_narrowed(value: object) -> bool:
    """Returns whether JAX will convert `value` from 64-bit to 32-bit integers."""
    if not isinstance(value, np.ndarray):
        return False
    return value.dtype.kind in "iu" and value.itemsize == 8 and not jax.enable_x64.value


def subtract_maximum(
    x: Array,
    axes: tuple[int, ...],
    dtype: np.dtype,
    mask: Array | None = None,
    collective_axes: CollectiveAxes | None = None,
) -> Array:
    """Subtracts each sample's maximum from integers, and rounds only the differences.

    Args:
        x: Integers.
        axes: The normalised axes.
        dtype: The floating dtype of the result.
        mask: Selects the elements that the maximum is taken over. None selects all.
        collective_axes: The mapped axes that split each sample, if any.

    Returns:
        `x - max(x)`, as `dtype`.
    """
    return _subtract_maximum_from_digits([x], axes, dtype, mask, collective_axes)


def convert_wrapping_inputs(
    options: CallOptions, inputs: Inputs[AnyArray]
) -> tuple[Inputs[AnyArray], Array | None]:
    """Converts to float32 every integer operand that would wrap on its way into jit.

    Args:
        options: The static options of the call, which define the samples.
        inputs: The user's arrays.

    Returns:
        A pair. The first item holds operands that give the same y as the exact integers. The
        second item is `x + residual` as float32 if that sum would wrap, and otherwise None. If it
        is not None, the operands have no residual, because their x already includes it.
    """
    digits = _split_if_wrapping(validation.check_terms(inputs))
    converted: Inputs[AnyArray] = Inputs._make(map(_convert_if_wrapping, inputs))
    if digits is None:
        return converted, None
    values, shifted_values = _convert_digits(options, digits, converted.mask)
    converted = converted._replace(x=shifted_values if options.center else values, residual=None)
    return converted, None if inputs.residual is None else values


def convert_wrapping_samples(x: AnyArray, axes: tuple[int, ...]) -> tuple[Array, Array] | None:
    """Returns `x` and `x - max(x, axes)` as float32 if `x` would wrap, and otherwise None."""
    digits = _split_if_wrapping([x])
    if digits is None:
        return None
    options = CallOptions(axes, center=True, dtype=None, implementations=None)
    result: tuple[Array, Array] = _convert_digits(options, digits, None)
    return result


def _convert_if_wrapping(value: AnyArray | None) -> AnyArray | None:
    if value is None or not is_narrowed(value) or _is_in_range(value, jnp.result_type(value)):
        return value
    return value.astype(np.float32)


def _split_if_wrapping(terms: Sequence[AnyArray]) -> list[AnyArray] | None:
    """Returns the digits of the sum of integer `terms`, or None if nothing would wrap."""
    if not any(map(is_narrowed, terms)) or any(term.dtype.kind not in "iub" for term in terms):
        return None
    dtype = jnp.result_type(*terms)
    concrete = [np.asarray(term) for term in terms if not isinstance(term, jax.core.Tracer)]
    if all(_is_in_range(term, dtype) for term in concrete) and _is_in_range(sum(concrete), dtype):
        return None
    # The terms are added digit by digit. No carry is needed, because each sum fits in int32.
    columns = zip(*map(_split_digits, terms), strict=True)
    return [sum(column[1:], column[0]) for column in columns]


def _is_in_range(value: AnyArray | int, dtype: np.dtype) -> bool:
    limits = np.iinfo(dtype)
    return bool(limits.min <= np.min(value, initial=0) and np.max(value, initial=0) <= limits.max)


def _split_digits(value: AnyArray) -> list[AnyArray]:
    """Returns three digits, the most significant first. Only that digit can be negative."""
    if value.dtype.itemsize < 4:
        value = value.astype(np.int32)
    upper = value >> _DIGIT_BITS
    digits = [upper >> _DIGIT_BITS, upper % 2**_DIGIT_BITS, value % 2**_DIGIT_BITS]
    return [digit.astype(np.int32) for digit in digits]


@partial(jax.jit, static_argnums=0)
def _convert_digits(
    options: CallOptions, digits: list[Array], mask: Array | None
) -> tuple[Array, Array]:
    """Returns the integers that `digits` represent, and those minus each sample's maximum."""
    arranged_digits = []
    for digit in digits:
        axes, operands = shapes.arrange_operands(options, Inputs(x=digit, mask=mask))
        arranged_digits.append(operands.x)
    shifted = _subtract_maximum_from_digits(
        arranged_digits, axes, _FLOAT32, operands.mask, options.collective_axes
    )
    return _join_digits(digits, _FLOAT32), shapes.restore_shape(shifted, digits[0])


def _subtract_maximum_from_digits(
    digits: Sequence[Array],
    axes: tuple[int, ...],
    dtype: np.dtype,
    mask: Array | None,
    collective_axes: CollectiveAxes | None,
) -> Array:
    """Computes `subtract_maximum` one digit at a time, starting with the most significant."""
    differences = []
    for digit in digits:
        minimum = digit.dtype.type(jnp.iinfo(digit.dtype).min)
        candidates = digit if mask is None else jnp.where(mask, digit, minimum)
        maximum = jnp.max(candidates, axes, keepdims=True)  # jax2onnx refuses `where` here.
        if collective_axes is not None:
            maximum = jax.lax.pmax(maximum, **collective_axes._asdict())
        # The signed subtraction may overflow, but its bits are right as an unsigned integer.
        unsigned_dtype = jnp.dtype(f"uint{8 * digit.dtype.itemsize}")
        distance = jnp.maximum(digit, maximum) - jnp.minimum(digit, maximum)
        distance = distance.astype(unsigned_dtype).astype(dtype)
        differences.append(jnp.where(digit < maximum, -distance, distance))
        # Only the elements that tie for the maximum so far can supply its next digit.
        mask = digit == maximum if mask is None else mask & (digit == maximum)
    return _join_digits(differences, dtype)


def _join_digits(digits: Sequence[Array], dtype: np.dtype) -> Array:
    """Evaluates `digits` by Horner's rule, so that leading digits cancel before any rounding."""
    result = digits[0].astype(dtype)
    for digit in digits[1:]:
        result = result * 2.0**_DIGIT_BITS + digit.astype(dtype)
    return result
