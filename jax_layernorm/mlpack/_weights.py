"""mlpack's flat weight vector, [gamma; beta]."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

Vector = NDArray[np.float64]
Indices = NDArray[np.intp]


def to_weights(params: Mapping[str, ArrayLike]) -> Vector:
    """Join `{"scale", "bias"}` parameters, or their gradients, into mlpack's float64 vector.

    >>> to_weights({"scale": [1, 2], "bias": [3, 4]})
    array([1., 2., 3., 4.])
    """
    if not isinstance(params, Mapping):
        raise ValueError(f"params must be a dict of scale and bias, not {type(params).__name__}")
    # No defaults: a lone scale may be an RMSNorm's, and ones are not a missing gradient.
    if set(params) != {"scale", "bias"}:
        raise ValueError(
            f"mlpack's LayerNorm has exactly 'scale' and 'bias', but params has {list(params)}; "
            "pass one layer's parameters, with ones for an unused scale or zeros for an unused bias"
        )
    scale = _as_vector(params["scale"], "scale")
    bias = _as_vector(params["bias"], "bias")
    if scale.size != bias.size:
        raise ValueError(f"scale has {scale.size} entries but bias has {bias.size}")
    return np.concatenate([scale, bias])


def from_weights(flat: ArrayLike) -> dict[str, Vector]:
    """Split mlpack's vector into new float64 `{"scale", "bias"}` arrays.

    >>> from_weights([1, 2, 3, 4])
    {'scale': array([1., 2.]), 'bias': array([3., 4.])}
    """
    weights = _as_vector(flat, "the weight vector")
    if weights.size % 2:
        raise ValueError(f"[gamma; beta] has an even length, but this vector's is {weights.size}")
    scale, bias = np.split(weights, 2)
    return {"scale": scale, "bias": bias}


def as_float64(values: ArrayLike, name: str) -> NDArray[np.float64]:
    """Copy to float64, refusing text, complex numbers and anything else that does not widen."""
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float64):
        raise ValueError(f"{name} must be real and fit float64, but has dtype {array.dtype}")
    with np.errstate(invalid="ignore"):  # a signalling NaN is still a NaN
        return array.astype(np.float64)


def _as_vector(values: ArrayLike, name: str) -> Vector:
    array = as_float64(values, name)
    if array.size == 0:
        raise ValueError(f"{name} is empty")
    # NumPy flattens by rows and mlpack by columns, so only the caller knows the right order.
    if array.size not in array.shape:
        raise ValueError(
            f"{name} must be a vector, but has shape {array.shape}; "
            "flatten it in the order of the rows of mlpack's input"
        )
    return array.ravel()
