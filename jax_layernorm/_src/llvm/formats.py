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
    def _to_string(self) -> str:
        return "bfloat"


def get_element_type(dtype: np.dtype) -> ir.Type:
    """All but float32 and float64 are loaded and stored as integers."""
    return FLOAT_TYPES.get(dtype) or ir.IntType(8 * dtype.itemsize)


def decode(stored: ir.Value, dtype: np.dtype) -> Vector:
    """Converts elements of `dtype` to float32, unless they are float64. This is exact."""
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
    """Rounds to the nearest value of `dtype`, with ties to even."""
    if dtype in FLOAT_TYPES:
        return vector.astype(dtype).ir
    floats = vector.astype(FLOAT32).ir
    if dtype == BFLOAT16 and not host.has_feature("avx512bf16"):
        return bfloat16.round_floats(floats)
    narrow_type = ir.HalfType() if dtype == FLOAT16 else _BFloatType()
    narrowed = get_builder().fptrunc(floats, ir.VectorType(narrow_type, vector.lanes))
    return reinterpret(narrowed, INT16, vector.lanes)


def round_to(vector: Vector, dtype: np.dtype) -> Vector:
    """What `vector` would load as after being stored as `dtype`."""
    return decode(encode(vector, dtype), dtype).astype(vector.dtype)
