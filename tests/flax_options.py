"""Constructor arguments on which our modules must match Flax's, for an input of `SHAPE`."""

import jax.numpy as jnp
import numpy as np
from jax.nn import initializers

SHAPE = (4, 6, 16)
MASK = np.indices(SHAPE[1:]).sum(0) % 3 > 0
NORMS = ["LayerNorm", "RMSNorm"]
COMMON = {
    "LayerNorm": {
        "epsilon": 1e-3,
        "scale_init": initializers.normal(1.0),
        "bias_init": initializers.normal(1.0),
    },
    "RMSNorm": {"epsilon": 1e-3, "scale_init": initializers.normal(1.0)},
}
_LAYER_NORM_OPTIONS = [
    {},
    {"use_scale": False},
    {"use_bias": False},
    {"use_scale": False, "use_bias": False},
    {"dtype": jnp.float32, "param_dtype": jnp.bfloat16},
    {"reduction_axes": (1, 2)},
    {"reduction_axes": [2, 1], "feature_axes": (1, 2)},
    {"reduction_axes": -1, "feature_axes": (1, 2)},
    {"reduction_axes": 1, "feature_axes": 1},
    {"reduction_axes": (0, 1)},
    {"reduction_axes": (2, -1)},
    {"reduction_axes": (0, 2), "feature_axes": 0},
    {"feature_axes": ()},
    {"use_fast_variance": False},
]
_RMS_NORM_OPTIONS = [{}, {"use_scale": False}, {"reduction_axes": -1, "feature_axes": (1, 2)}]
CASES = [
    *(("LayerNorm", options) for options in _LAYER_NORM_OPTIONS),
    *(("RMSNorm", options) for options in _RMS_NORM_OPTIONS),
]
