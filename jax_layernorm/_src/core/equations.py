"""mlpack's Forward, Backward and Gradient for one element.

This is plain arithmetic, so jax.numpy, Pallas and the CPU kernel trace the same lines. The back
ends supply the sums. `rstd` is 1 / sqrt(variance + epsilon); docs/equations.md derives them.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

# A JAX array or one of the CPU kernel's SIMD vectors.
type Value = Any


class Operations(NamedTuple):
    """The functions that the activations need beyond Python's operators, for one type of Value."""

    where: Callable[[Value, Value, Value], Value]
    full_like: Callable[[Value, float], Value]
    sigmoid: Callable[[Value], Value]


def standardize(x: Value, mean: Value, rstd: Value) -> Value:
    """xhat: the element with zero mean and unit variance."""
    return (x - mean) * rstd


def compute_gamma(scale: Value, scale_offset: float) -> Value:
    """Returns the factor that multiplies xhat, from the stored `scale` in the compute dtype."""
    return scale + scale_offset if scale_offset else scale


def compute_output(xhat: Value, gamma: Value, beta: Value) -> Value:
    """mlpack's Forward."""
    return gamma * xhat + beta


def compute_input_gradient(
    dxhat: Value, xhat: Value, rstd: Value, mean_dxhat: Value, mean_dxhat_xhat: Value
) -> Value:
    """mlpack's Backward, for dxhat = gamma * dy.

    Its three terms share one factor rstd. The other powers are folded into xhat, because rstd**3
    underflows in float32.
    """
    direct = dxhat  # dxhat rstd
    through_mean = mean_dxhat  # dmu / n
    through_variance = xhat * mean_dxhat_xhat  # dvar 2 (x - mu) / n
    return (direct - through_mean - through_variance) * rstd


def get_degenerate_coefficients(
    rstd: Value, mean_dxhat_xhat: Value, epsilon_share: Value, degrees_of_freedom: int
) -> tuple[Value, Value]:
    """The `rstd` and `mean_dxhat_xhat` to give `compute_input_gradient`.

    A sample has n degrees of freedom, less one if it is centred. With one or none, the terms of dx
    cancel down to their rounding errors, so this takes the difference in closed form instead.
    `epsilon_share` is epsilon / (variance + epsilon).
    """
    if degrees_of_freedom > 1:
        return rstd, mean_dxhat_xhat
    return rstd * epsilon_share * degrees_of_freedom, mean_dxhat_xhat * 0


def compute_parameter_gradients(dy: Value, xhat: Value) -> tuple[Value, Value]:
    """mlpack's Gradient: what this element adds to dgamma and dbeta."""
    return dy * xhat, dy


def compute_products(xhat: Value, directions: list[Value]) -> list[Value]:
    """The terms whose means `compute_derivative` needs."""
    with_xhat = [xhat * direction for direction in directions]
    pairs = [u * v for u, v in combinations(directions, 2)]
    return [*directions, *with_xhat, *pairs]


def compute_derivative(
    center: bool, xhat: Value, directions: list[Value], means: list[Value]
) -> Value:
    """The first, second or third derivative of xhat, along as many directions.

    Each direction comes multiplied by rstd. If `center`, the caller subtracts each direction's
    rounded mean first, or the means of the products would cancel.
    """
    order = len(directions)
    direction_means = means[:order]
    means_with_xhat = means[order : 2 * order]
    pair_means = means[2 * order :]
    if center:
        directions = [u - mean for u, mean in zip(directions, direction_means, strict=True)]
        offsets = [mean_u * mean_v for mean_u, mean_v in combinations(direction_means, 2)]
        pair_means = [mean - offset for mean, offset in zip(pair_means, offsets, strict=True)]
    if order == 1:
        return directions[0] - xhat * means_with_xhat[0]
    if order == 2:
        u, v = directions
        a, b = means_with_xhat
        return xhat * (3 * a * b - pair_means[0]) - u * b - v * a
    u, v, w = directions
    a, b, c = means_with_xhat
    uv, uw, vw = pair_means
    along_xhat = 3 * (a * vw + b * uw + c * uv) - 15 * a * b * c
    return xhat * along_xhat + u * (3 * b * c - vw) + v * (3 * a * c - uw) + w * (3 * a * b - uv)


def apply_activation(name: str, y: Value, operations: Operations) -> Value:
    """Applies the activation `name`, which is "relu" or "silu", to `y`."""
    if name == "relu":
        # This is a select, because a product with 0 would turn an infinity into NaN.
        return operations.where(y <= 0, operations.full_like(y, 0), y)
    return y * operations.sigmoid(y)


def differentiate_activation(name: str, y: Value, dy: Value, operations: Operations) -> Value:
    """Multiplies the tangent or cotangent `dy` by the derivative of activation `name` at `y`."""
    if name == "relu":
        return operations.where(y > 0, dy, operations.full_like(dy, 0))
    sigmoid = operations.sigmoid(y)
    return dy * (sigmoid + y * sigmoid * (1 - sigmoid))
