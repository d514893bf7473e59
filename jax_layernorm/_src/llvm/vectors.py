"""Traced SIMD vectors. The number of lanes is any power of two, and LLVM splits it into registers.

`a * b + c` becomes a fused multiply-add here, at trace time. LLVM is allowed neither to fuse nor to
reassociate, so an expression is rounded the same way in every loop that contains it. NaN and
infinity follow IEEE 754.
"""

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
    """A vector of floats, or of the booleans that a comparison gives.

    In a binary operation, an operand with fewer lanes is repeated, and a number is broadcast.

    Attributes:
        factors: The two factors, if the vector is a product. An addition fuses with them.
        lanes: The number of lanes.
    """

    def __init__(self, ir_value: ir.Value, factors: "tuple[Vector, Vector] | None" = None) -> None:
        super().__init__(ir_value)
        self.factors = factors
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
        """Compares lane by lane. The result is false where either operand is NaN."""
        left, right = _broadcast(self, other)
        return Vector(get_builder().fcmp_ordered(operator, left.ir, right.ir))

    __radd__ = __add__
    __rmul__ = __mul__

    def rounded(self) -> Self:
        """Returns the same value without its `factors`, so that no addition fuses with it."""
        return self.with_ir(self.ir)

    def astype(self, dtype: np.dtype) -> "Vector":
        if dtype == self.dtype:
            return self
        convert = get_builder().fpext if dtype == FLOAT64 else get_builder().fptrunc
        return Vector(convert(self.ir, ir.VectorType(FLOAT_TYPES[dtype], self.lanes)))

    def take(self, indices: Iterable[int]) -> "Vector":
        """Returns the vector of the lanes at `indices`."""
        indices = tuple(indices)
        if indices == tuple(range(self.lanes)):
            return self
        if self.factors:
            return self.factors[0].take(indices) * self.factors[1].take(indices)
        return Vector(shuffle(self.ir, self.ir, indices))

    def resize(self, lanes: int) -> "Vector":
        """Returns the vector, repeated or truncated to `lanes` lanes."""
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
    """Returns a constant with `value` in every lane.

    It uses LLVM's `splat` syntax. llvmlite's own constants format each lane, which slows tracing.
    """
    constant = ir.FormattedConstant(vector_type.element, f"splat ({vector_type.element(value)})")
    constant.type = vector_type
    return constant


@cache
def _get_index_constant(indices: tuple[int, ...]) -> ir.Constant:
    return ir.VectorType(INT32, len(indices))(list(indices))


def shuffle(low: ir.Value, high: ir.Value, indices: Iterable[int]) -> ir.Value:
    """Concatenates `low` and `high`, and returns the lanes at `indices`."""
    return get_builder().shuffle_vector(low, high, _get_index_constant(tuple(indices)))


def reinterpret(value: ir.Value, element_type: ir.Type, lanes: int) -> ir.Value:
    """Returns the bits of `value` as a vector of `lanes` elements of `element_type`."""
    return get_builder().bitcast(value, ir.VectorType(element_type, lanes))


def hide_from_optimizer(floats: ir.Value) -> ir.Value:
    """Returns `floats` unchanged, and keeps LLVM from merging its computation with its uses."""
    return call_intrinsic("arithmetic.fence", floats.type, floats)


def concatenate(pieces: list[ir.Value]) -> ir.Value:
    """Concatenates vectors of one type. Their number must be a power of two."""
    while len(pieces) > 1:
        indices = range(2 * pieces[0].type.count)
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(low, high, indices) for low, high in pairs]
    return pieces[0]


def full(value: float | Scalar, lanes: int, dtype: np.dtype) -> Vector:
    """Returns a vector with `value` in every lane. A Scalar is converted to a float."""
    if isinstance(value, Scalar):
        builder = get_builder()
        converted = builder.sitofp(value.ir, FLOAT_TYPES[dtype])
        return Vector(reinterpret(converted, converted.type, 1)).resize(lanes)
    return Vector(splat_constant(ir.VectorType(FLOAT_TYPES[dtype], lanes), float(value)))


def full_like(vector: Vector, value: float) -> Vector:
    return full(value, vector.lanes, vector.dtype)


def where(condition: Vector, if_true: Vector, if_false: Operand) -> Vector:
    """Selects lane by lane, as `numpy.where` does."""
    if_true, if_false = _broadcast(if_true, if_false)
    lanes = max(condition.lanes, if_true.lanes)
    operands = [vector.resize(lanes).ir for vector in (condition, if_true, if_false)]
    return Vector(get_builder().select(*operands))


def is_lane_below(count: Index, lanes: int) -> Vector:
    """Returns a vector of `lanes` booleans, of which the first `count` are true."""
    builder = get_builder()
    if isinstance(count, int):
        flags = [int(lane < count) for lane in range(lanes)]
        return Vector(ir.VectorType(ir.IntType(1), lanes)(flags))
    limit = reinterpret(builder.trunc(to_ir(count), INT32), INT32, 1)
    indices = _get_index_constant(tuple(range(lanes)))
    return Vector(builder.icmp_signed("<", indices, Vector(limit).resize(lanes).ir))


def is_any_true(condition: Vector) -> Scalar:
    """Returns a condition for `emit_if` that is true if any lane of `condition` is."""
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
