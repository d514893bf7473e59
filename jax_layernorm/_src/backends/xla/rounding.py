"""Makes every use of an operand see the same value.

XLA repeats the computation of an operand in each fusion that needs it. There it may skip the
rounding to a 16-bit dtype, or contract a product with our subtraction into an FMA. The statistics
would then describe another x than the one that is normalised.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_layernorm._src.core.operands import Inputs, get_full_shape
from jax_layernorm._src.core.statistics import upcast_rounded


def upcast_x(inputs: Inputs[Array], allow_bitcast: bool = True) -> Array:
    """x in the dtype of the arithmetic, with a sample for each epsilon and each mask."""
    x = upcast(inputs.x, inputs.epsilon.dtype, allow_bitcast)
    return jnp.broadcast_to(x, get_full_shape(x, inputs.epsilon, inputs.mask))


def upcast(value: Array, dtype: np.dtype, allow_bitcast: bool = True) -> Array:
    """Converts `value` as it is rounded in its own dtype. A bitcast has no derivative."""
    if value.dtype == jnp.bfloat16 and allow_bitcast:
        # On a GPU this costs one operation, where reduce_precision costs seven.
        bits = lax.bitcast_convert_type(value, jnp.uint16).astype(jnp.uint32)
        return lax.bitcast_convert_type(bits << 16, jnp.float32).astype(dtype)
    return upcast_rounded(value, dtype)
