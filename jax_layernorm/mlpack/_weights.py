"""Converts between `{"scale", "bias"}` and mlpack's flat vector: gamma followed by beta."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.intp]


def to_weights(params: Mapping[str, ArrayLike]) -> FloatArray:
    """Joins `{"scale", "bias"}` parameters, or their gradients, into mlpack's float64 vector.

    >>> to_weights({"scale": [1, 2], "bias": [3, 4]})
    array([1., 2., 3., 4.])

    Args:
        params: Exactly "scale" and "bias", as real vectors of one length.

    Returns:
        A new vector that holds scale (mlpack's gamma) and then bias (beta).

    Raises:
        ValueError: `params` has other keys, or its values are not such vectors.
    """
    if not isinstance(params, Mapping):
        raise ValueError(f"params must be a dict of scale and bias, not {type(params).__name__}")
    # A missing key gets no default. A scale without a bias may be an RMSNorm's, which mlpack would
    # misread, and `params` may hold gradients, for which a default scale of 1 would be wrong.
    if set(params) != {"scale", "bias"}:
        raise ValueError(
            f"mlpack's LayerNorm has exactly 'scale' and 'bias', but params has {list(params)}; "
            "pass one layer's parameters, with ones for an unused scale or zeros for an unused bias"
        )
    scale = _to_vector(params["scale"], "scale")
    bias = _to_vector(params["bias"], "bias")
    if scale.size != bias.size:
        raise ValueError(f"scale has {scale.size} entries but bias has {bias.size}")
    return np.concatenate([scale, bias])


def from_weights(flat: ArrayLike) -> dict[str, FloatArray]:
    """Splits mlpack's vector into new float64 `{"scale", "bias"}` arrays.

    >>> from_weights([1, 2, 3, 4])
    {'scale': array([1., 2.]), 'bias': array([3., 4.])}

    Args:
        flat: Gamma and then beta, as a vector, a column or a row.

    Returns:
        The first half as "scale", and the second half as "bias".

    Raises:
        ValueError: `flat` is not a real vector of even, nonzero length.
    """
    weights = _to_vector(flat, "the weight vector")
    if weights.size % 2:
        raise ValueError(f"[gamma; beta] has an even length, but this vector's is {weights.size}")
    scale, bias = np.split(weights, 2)
    return {"scale": scale, "bias": bias}


def to_float64(values: ArrayLike, name: str) -> NDArray[np.float64]:
    """Copies `values` to float64. For text or complex numbers, raises a ValueError about `name`."""
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float64):
        raise ValueError(f"{name} must be real and fit float64, but has dtype {array.dtype}")
    with np.errstate(invalid="ignore"):  # NumPy would warn about a signalling NaN.
        return array.astype(np.float64)


def _to_vector(values: ArrayLike, name: str) -> FloatArray:
    array = to_float64(values, name)
    if array.size == 0:
        raise ValueError(f"{name} is empty")
    # NumPy flattens by rows and mlpack by columns, so only the caller knows the right order.
    is_vector = array.size in array.shape
    if not is_vector:
        raise ValueError(
            f"{name} must be a vector, but has shape {array.shape}; "
            "flatten it in the order of the rows of mlpack's input"
        )
    return array.ravel()
