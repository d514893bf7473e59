"""Converts between the element types in memory and the floats of the arithmetic."""

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jax_layernorm._src.llvm import bfloat16, host
from jax_layernorm._src.llvm.tracing import INT16, get_builder
from jax_layernorm._src.llvm.vectors import FLOAT32, FLOAT_TYPES, Vector, reinterpret

BFLOAT16 = np.dtype(jnp.bfloat16)
FLOAT16 = np.dtype(np.float16)


class _BFloatType(ir.Type):
    """LLVM's `bfloat` type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


def get_element_type(dtype: np.dtype) -> ir.Type:
    """Returns the LLVM type that `dtype` is stored as: an integer, unless it is float32 or 64."""
    return FLOAT_TYPES.get(dtype) or ir.IntType(8 * dtype.itemsize)


def decode(stored: ir.Value, dtype: np.dtype) -> Vector:
    """Converts loaded elements of `dtype` to float32, exactly. float64 stays as it is."""
    builder = get_builder()
    lanes = stored.type.count
    float_type = ir.VectorType(ir.FloatType(), lanes)
    if dtype == np.bool_:
        return Vector(builder.uitofp(stored, float_type))
    if dtype == FLOAT16:
        return Vector(builder.fpext(reinterpret(stored, ir.HalfType(), lanes), float_type))
    if dtype == BFLOAT16:
        return Vector(builder.bitcast(bfloat16.widen_bits(stored), float_type))
    return Vector(stored)


def encode(vector: Vector, dtype: np.dtype) -> ir.Value:
    """Converts `vector` to the elements to store as `dtype`, rounding to nearest, ties to even."""
    if dtype in FLOAT_TYPES:
        return vector.astype(dtype).ir
    floats = vector.astype(FLOAT32).ir
    if dtype == BFLOAT16 and not host.has_feature("avx512bf16"):
        return bfloat16.round_floats(floats)
    narrow_type = ir.HalfType() if dtype == FLOAT16 else _BFloatType()
    narrowed = get_builder().fptrunc(floats, ir.VectorType(narrow_type, vector.lanes))
    return reinterpret(narrowed, INT16, vector.lanes)


def round_to(vector: Vector, dtype: np.dtype) -> Vector:
    """Rounds `vector` to the precision of `dtype`, as storing and loading it would."""
    return decode(encode(vector, dtype), dtype).astype(vector.dtype)
