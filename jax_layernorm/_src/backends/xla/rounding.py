"""Converts operands to the compute dtype. `statistics.upcast_rounded` says why that needs care."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_layernorm._src.core.operands import Inputs, get_full_shape
from jax_layernorm._src.core.statistics import upcast_rounded


def upcast_x(inputs: Inputs[Array], allow_bitcast: bool = True) -> Array:
    """Returns x in the compute dtype, broadcast against epsilon and any mask. See `upcast`."""
    x = upcast(inputs.x, inputs.epsilon.dtype, allow_bitcast)
    return jnp.broadcast_to(x, get_full_shape(x, inputs.epsilon, inputs.mask))


def upcast(value: Array, dtype: np.dtype, allow_bitcast: bool = True) -> Array:
    """Converts `value` to `dtype`, through an operation that keeps the rounding of its producer.

    Args:
        value: An array of floats that are no wider than `dtype`.
        dtype: float32 or float64.
        allow_bitcast: Whether bfloat16 may be widened with bit operations. They are cheaper, but
            JAX cannot differentiate them, and XLA keeps them out of some fusions.
    """
    if value.dtype == jnp.bfloat16 and allow_bitcast:
        # On a GPU this costs one instruction, where reduce_precision costs seven.
        bits = lax.bitcast_convert_type(value, jnp.uint16).astype(jnp.uint32)
        return lax.bitcast_convert_type(bits << 16, jnp.float32).astype(dtype)
    return upcast_rounded(value, dtype)
