"""Traced SIMD vectors of any power of two of lanes. LLVM splits them into registers.

A sum with a product is fused here, at trace time, and LLVM may neither fuse nor reassociate. So an
expression rounds alike in every loop that contains it. NaN and infinity keep their meaning.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Self

import numpy as np
from llvmlite import ir

from jax_layernorm._src.llvm.tracing import (
    INT32,
    INT64,
    Index,
    Scalar,
    Traced,
    call_intrinsic,
    get_builder,
    to_ir,
)

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FLOAT_TYPES = {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}


class Vector(Traced):
    """Floats, or the booleans that comparing them gives.

    An operand with fewer lanes than the other is repeated, and a Python number is broadcast.
    """

    def __init__(self, ir_value: ir.Value, factors: "tuple[Vector, Vector] | None" = None) -> None:
        super().__init__(ir_value)
        self.factors = factors  # if it is a product
        self.lanes: int = ir_value.type.count

    @property
    def dtype(self) -> np.dtype:
        return FLOAT64 if isinstance(self.ir.type.element, ir.DoubleType) else FLOAT32

    def __add__(self, other: "Operand") -> "Vector":
        left, right = _broadcast(self, other)
        if right.factors:
            return _multiply_add(*right.factors, left)
        if left.factors:
            return _multiply_add(*left.factors, right)
        return Vector(get_builder().fadd(left.ir, right.ir))

    def __sub__(self, other: "Operand") -> "Vector":
        left, right = _broadcast(self, other)
        if left.factors or right.factors:
            return left + -right
        return Vector(get_builder().fsub(left.ir, right.ir))

    def __rsub__(self, other: float) -> "Vector":
        return full_like(self, other) - self

    def __neg__(self) -> "Vector":
        if self.factors:
            return -self.factors[0] * self.factors[1]
        return Vector(get_builder().fneg(self.ir))

    def __mul__(self, other: "Operand") -> "Vector":
        left, right = _broadcast(self, other)
        return Vector(get_builder().fmul(left.ir, right.ir), (left.rounded(), right.rounded()))

    def __truediv__(self, other: "Operand") -> "Vector":
        left, right = _broadcast(self, other)
        return Vector(get_builder().fdiv(left.ir, right.ir))

    def __rtruediv__(self, other: float) -> "Vector":
        return full_like(self, other) / self

    def __abs__(self) -> "Vector":
        return Vector(call_intrinsic("fabs", self.ir.type, self.ir))

    def __and__(self, other: "Vector") -> "Vector":
        left, right = _broadcast(self, other)
        return Vector(get_builder().and_(left.ir, right.ir))

    def __or__(self, other: "Vector") -> "Vector":
        left, right = _broadcast(self, other)
        return Vector(get_builder().or_(left.ir, right.ir))

    def __invert__(self) -> "Vector":
        return Vector(get_builder().not_(self.ir))

    def __lt__(self, other: "Operand") -> "Vector":
        return self._compare("<", other)

    def __le__(self, other: "Operand") -> "Vector":
        return self._compare("<=", other)

    def __gt__(self, other: "Operand") -> "Vector":
        return self._compare(">", other)

    def __ge__(self, other: "Operand") -> "Vector":
        return self._compare(">=", other)

    def equals(self, other: "Operand") -> "Vector":
        return self._compare("==", other)

    def _compare(self, operator: str, other: "Operand") -> "Vector":
        """False where either side is NaN."""
        left, right = _broadcast(self, other)
        return Vector(get_builder().fcmp_ordered(operator, left.ir, right.ir))

    __radd__ = __add__
    __rmul__ = __mul__

    def rounded(self) -> Self:
        """The same value, which a sum will not fuse with."""
        return self.with_ir(self.ir)

    def astype(self, dtype: np.dtype) -> "Vector":
        if dtype == self.dtype:
            return self
        convert = get_builder().fpext if dtype == FLOAT64 else get_builder().fptrunc
        return Vector(convert(self.ir, ir.VectorType(FLOAT_TYPES[dtype], self.lanes)))

    def take(self, indices: Iterable[int]) -> "Vector":
        """The lanes at `indices`."""
        indices = tuple(indices)
        if indices == tuple(range(self.lanes)):
            return self
        if self.factors:
            return self.factors[0].take(indices) * self.factors[1].take(indices)
        return Vector(shuffle(self.ir, self.ir, indices))

    def resize(self, lanes: int) -> "Vector":
        """Repeats the vector, or truncates it."""
        return self.take(lane % self.lanes for lane in range(lanes))


type Operand = Vector | float


def _broadcast(left: Vector, right: Operand) -> tuple[Vector, Vector]:
    if not isinstance(right, Vector):
        return left, full_like(left, right)
    if left.lanes == right.lanes:
        return left, right
    lanes = max(left.lanes, right.lanes)
    return left.resize(lanes), right.resize(lanes)


def _multiply_add(left: Vector, right: Vector, addend: Vector) -> Vector:
    return Vector(call_intrinsic("fmuladd", addend.ir.type, left.ir, right.ir, addend.ir))


def splat_constant(vector_type: ir.VectorType, value: float) -> ir.Value:
    """llvmlite would format each lane, which takes longer than the rest of an instruction."""
    constant = ir.FormattedConstant(vector_type.element, f"splat ({vector_type.element(value)})")
    constant.type = vector_type
    return constant


@cache
def _get_index_constant(indices: tuple[int, ...]) -> ir.Constant:
    return ir.VectorType(INT32, len(indices))(list(indices))


def shuffle(low: ir.Value, high: ir.Value, indices: Iterable[int]) -> ir.Value:
    """The lanes at `indices` of the concatenation of two vectors."""
    return get_builder().shuffle_vector(low, high, _get_index_constant(tuple(indices)))


def reinterpret(value: ir.Value, element_type: ir.Type, lanes: int) -> ir.Value:
    """The same bits as a vector of another type."""
    return get_builder().bitcast(value, ir.VectorType(element_type, lanes))


def hide_from_optimizer(floats: ir.Value) -> ir.Value:
    """Returns `floats` unchanged, and keeps LLVM from merging its computation with its uses."""
    return call_intrinsic("arithmetic.fence", floats.type, floats)


def concatenate(pieces: list[ir.Value]) -> ir.Value:
    """Joins a power of two of vectors of one type."""
    while len(pieces) > 1:
        indices = range(2 * pieces[0].type.count)
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(low, high, indices) for low, high in pairs]
    return pieces[0]


def full(value: float | Scalar, lanes: int, dtype: np.dtype) -> Vector:
    if isinstance(value, Scalar):
        builder = get_builder()
        converted = builder.sitofp(value.ir, FLOAT_TYPES[dtype])
        return Vector(reinterpret(converted, converted.type, 1)).resize(lanes)
    return Vector(splat_constant(ir.VectorType(FLOAT_TYPES[dtype], lanes), float(value)))


def full_like(vector: Vector, value: float) -> Vector:
    return full(value, vector.lanes, vector.dtype)


def where(condition: Vector, if_true: Vector, if_false: Operand) -> Vector:
    if_true, if_false = _broadcast(if_true, if_false)
    lanes = max(condition.lanes, if_true.lanes)
    operands = [vector.resize(lanes).ir for vector in (condition, if_true, if_false)]
    return Vector(get_builder().select(*operands))


def is_lane_below(count: Index, lanes: int) -> Vector:
    """True in the first `count` of `lanes` lanes."""
    builder = get_builder()
    if isinstance(count, int):
        flags = [int(lane < count) for lane in range(lanes)]
        return Vector(ir.VectorType(ir.IntType(1), lanes)(flags))
    limit = reinterpret(builder.trunc(to_ir(count), INT32), INT32, 1)
    indices = _get_index_constant(tuple(range(lanes)))
    return Vector(builder.icmp_signed("<", indices, Vector(limit).resize(lanes).ir))


def is_any_true(condition: Vector) -> Scalar:
    result = call_intrinsic("vector.reduce.or", ir.IntType(1), condition.ir)
    return Scalar(get_builder().zext(result, INT64))


def sqrt(x: Vector) -> Vector:
    return Vector(call_intrinsic("sqrt", x.ir.type, x.ir))


def reduce_sum(vector: Vector) -> Vector:
    """Returns the sum of the lanes, as a vector of one lane."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = vector.take(range(half)) + vector.take(range(half, vector.lanes))
    return vector


def reduce_max(vector: Vector, initial: Vector) -> Vector:
    """Returns the largest of the lanes of `vector` and the one lane of `initial`. Ignores NaN."""
    element = call_intrinsic("vector.reduce.fmax", vector.ir.type.element, vector.ir)
    largest = Vector(reinterpret(element, element.type, 1))
    return where(largest > initial, largest, initial)


def sigmoid(x: Vector) -> Vector:
    """Returns 1 / (1 + exp(-x)), with a relative error of a few units in the last place.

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
