"""Constructor arguments on which our modules must match Flax's, for an input of `SHAPE`."""

import jax.numpy as jnp
import numpy as np
from jax.nn import initializers

SHAPE = (4, 6, 16)
MASK = np.indices(SHAPE[1:]).sum(0) % 3 > 0
NORMS = ["LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"]
DEFAULT_EPSILONS = dict.fromkeys(NORMS, 1e-6) | {"LayerNorm": 1e-8}
# What each class needs for SHAPE. GroupNorm's default of 32 groups does not divide 16 channels.
REQUIRED_OPTIONS = {norm: {} for norm in NORMS} | {"GroupNorm": {"num_groups": 4}}

_RANDOM_SCALE = {"epsilon": 1e-3, "scale_init": initializers.normal(1.0)}
_RANDOM_PARAMETERS = _RANDOM_SCALE | {"bias_init": initializers.normal(1.0)}
# These add an epsilon and parameters that affect the result.
COMMON_OPTIONS = {
    norm: REQUIRED_OPTIONS[norm] | (_RANDOM_SCALE if norm == "RMSNorm" else _RANDOM_PARAMETERS)
    for norm in NORMS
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
_GROUP_NORM_OPTIONS = [
    {},
    {"num_groups": 1, "use_scale": False},
    {"num_groups": 16, "use_bias": False},
    {"num_groups": None, "group_size": 8},
    {"reduction_axes": -1},
    {"reduction_axes": (0, -1)},
    {"reduction_axes": [2, 0, 1, -1]},
    {"dtype": jnp.float32, "param_dtype": jnp.bfloat16, "use_fast_variance": False},
]
_INSTANCE_NORM_OPTIONS = [
    {},
    {"use_scale": False, "use_bias": False},
    {"feature_axes": 1},
    {"feature_axes": ()},
]
CASES = [
    *(("LayerNorm", options) for options in _LAYER_NORM_OPTIONS),
    *(("RMSNorm", options) for options in _RMS_NORM_OPTIONS),
    *(("GroupNorm", options) for options in _GROUP_NORM_OPTIONS),
    *(("InstanceNorm", options) for options in _INSTANCE_NORM_OPTIONS),
]
