"""The logistic function on traced vectors."""

import math

import numpy as np
from llvmlite import ir

from jax_layernorm._src.llvm.tracing import get_builder
from jax_layernorm._src.llvm.vectors import FLOAT32, Vector, full_like, splat_constant, where


def compute_sigmoid(x: Vector) -> Vector:
    """Returns 1 / (1 + exp(-x)), with a relative error below |x| + 3 ulps.

    LLVM's own exp would call the C library once for each lane. This function writes exp(-x) as
    2**n * 2**fraction for an integer n, and takes a Padé approximant of the second factor:

        2**fraction = (even + odd) / (even - odd)

    Here `even` and `odd` are the even and odd terms of one polynomial. The approximant's division
    merges with that of the sigmoid.
    """
    info = np.finfo(x.dtype)
    # At these limits, 2**n becomes zero and infinity.
    max_x = full_like(x, (info.maxexp - 1) * math.log(2))
    min_x = full_like(x, -info.maxexp * math.log(2))
    x = where(x > max_x, max_x, x)
    x = where(x < min_x, min_x, x)

    # Adding this offset rounds to the integer n, and leaves n's biased exponent in the low bits.
    rounding_offset = 1.5 * 2.0**info.nmant + info.maxexp - 1
    exponent = x * (-1 / math.log(2))
    biased_n = exponent + rounding_offset
    fraction = exponent + (rounding_offset - biased_n)
    builder = get_builder()
    integer_type = ir.VectorType(ir.IntType(info.bits), x.lanes)
    bits = builder.bitcast(biased_n.ir, integer_type)
    bits = builder.shl(bits, splat_constant(integer_type, info.nmant))
    power_of_two = Vector(builder.bitcast(bits, x.ir.type))

    coefficients = _get_pade_coefficients(degree=3 if x.dtype == FLOAT32 else 6)
    square = (fraction * fraction).rounded()
    even = _evaluate_polynomial(coefficients[0::2], square)
    odd = _evaluate_polynomial(coefficients[1::2], square) * fraction
    denominator = even - odd
    return denominator / (denominator + power_of_two * (even + odd))


def _get_pade_coefficients(degree: int) -> list[float]:
    """Returns the coefficients of p, lowest power first, where p(t) / p(-t) approximates 2**t."""
    return [
        math.comb(degree, power) / math.perm(2 * degree, power) * math.log(2) ** power
        for power in range(degree + 1)
    ]


def _evaluate_polynomial(coefficients: list[float], x: Vector) -> Vector:
    """Applies Horner's rule to `coefficients`, which start with the lowest power."""
    result = full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result
