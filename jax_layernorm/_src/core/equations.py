"""mlpack's Forward, Backward and Gradient for one element.

Those are the three methods of mlpack's C++ layer. Forward computes y, Backward the gradient of x,
and Gradient the gradients of the parameters. docs/equations.md derives their formulas.

The functions here are plain arithmetic, so jax.numpy, Pallas and the CPU kernel all trace the same
lines. Each back end supplies the means that the formulas need.

The whole package uses this notation. A *sample* is the set of n elements that are normalised
together, and those elements are its *features*. A mean is taken over one sample. To *centre* a
sample is to subtract its mean, which LayerNorm does and RMSNorm does not.

    rstd    1 / sqrt(variance + epsilon), the reciprocal standard deviation
    xhat    (x - mean) * rstd, the standardised input
    gamma   scale + scale_offset
    beta    bias
    y       gamma * xhat + beta
    dv      the gradient of the loss with respect to v, also called the cotangent of v
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

# A Value is a JAX array or one of the CPU kernel's SIMD vectors.
type Value = Any


class Operations(NamedTuple):
    """The functions that the activations need beyond Python's operators, for one type of Value."""

    where: Callable[[Value, Value, Value], Value]
    full_like: Callable[[Value, float], Value]
    sigmoid: Callable[[Value], Value]


def standardize(x: Value, mean: Value, rstd: Value) -> Value:
    """Returns xhat, which has zero mean and unit variance over its sample."""
    return (x - mean) * rstd


def compute_gamma(scale: Value, scale_offset: float) -> Value:
    """Returns the factor that multiplies xhat, from the stored `scale` in the compute dtype."""
    return scale + scale_offset if scale_offset else scale


def compute_output(xhat: Value, gamma: Value, beta: Value) -> Value:
    """Returns y. This is mlpack's Forward."""
    return gamma * xhat + beta


def compute_input_gradient(
    dxhat: Value, xhat: Value, rstd: Value, mean_dxhat: Value, mean_dxhat_xhat: Value
) -> Value:
    """Returns dx. This is mlpack's Backward.

    mlpack sums three terms. The comments below give them in its notation, where mu is the mean,
    and dmu and dvar are the gradients of the mean and the variance. Here the terms share one factor
    of rstd. The other powers of rstd are folded into xhat, because rstd**3 can underflow float32.

    Args:
        dxhat: gamma * dy.
        xhat: The standardised input.
        rstd: The sample's reciprocal standard deviation.
        mean_dxhat: The sample's mean of dxhat, or 0 if the layer does not centre its samples.
        mean_dxhat_xhat: The sample's mean of dxhat * xhat.
    """
    direct = dxhat  # dxhat * rstd
    through_mean = mean_dxhat  # dmu / n
    through_variance = xhat * mean_dxhat_xhat  # dvar * 2 * (x - mu) / n
    return (direct - through_mean - through_variance) * rstd


def get_degenerate_coefficients(
    rstd: Value, mean_dxhat_xhat: Value, epsilon_share: Value, degrees_of_freedom: int
) -> tuple[Value, Value]:
    """Returns the `rstd` and the `mean_dxhat_xhat` to pass to `compute_input_gradient`.

    In a sample with at most one degree of freedom, the terms of dx cancel down to their rounding
    errors. The coefficients returned for such a sample give the difference in closed form instead.
    For any other sample, the arguments are returned unchanged.

    Args:
        rstd: The sample's reciprocal standard deviation.
        mean_dxhat_xhat: The sample's mean of dxhat * xhat.
        epsilon_share: epsilon / (variance + epsilon).
        degrees_of_freedom: The number of elements in the sample, less one if it is centred.
    """
    if degrees_of_freedom > 1:
        return rstd, mean_dxhat_xhat
    return rstd * epsilon_share * degrees_of_freedom, mean_dxhat_xhat * 0


def compute_parameter_gradients(dy: Value, xhat: Value) -> tuple[Value, Value]:
    """Returns this element's terms of dgamma and dbeta. This is mlpack's Gradient."""
    return dy * xhat, dy


def compute_products(xhat: Value, directions: list[Value]) -> list[Value]:
    """Returns the terms whose means `compute_derivative` needs, in the order that it expects."""
    with_xhat = [xhat * direction for direction in directions]
    pairs = [u * v for u, v in combinations(directions, 2)]
    return [*directions, *with_xhat, *pairs]


def compute_derivative(
    center: bool, xhat: Value, directions: list[Value], means: list[Value]
) -> Value:
    """Returns the first, second or third derivative of xhat, one order for each direction.

    In the code, u, v and w are the directions. a, b and c are the means of their products with
    xhat, and uv, uw and vw are the means of their products with each other.

    Args:
        center: Whether the layer centres its samples.
        xhat: The standardised input.
        directions: One to three tangents of x, each multiplied by rstd. If `center` is true, the
            caller must first subtract each one's mean, or the means of the products would cancel.
            This function removes the rounding error that such a subtraction leaves.
        means: The sample's mean of each term from `compute_products`.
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
        # ReLU uses `where`, because multiplying by `y > 0` would turn -inf into NaN.
        return operations.where(y <= 0, operations.full_like(y, 0), y)
    assert name == "silu", f"apply_activation has no formula for name={name!r}"
    return y * operations.sigmoid(y)


def differentiate_activation(name: str, y: Value, dy: Value, operations: Operations) -> Value:
    """Multiplies the tangent or cotangent `dy` by the derivative of activation `name` at `y`."""
    if name == "relu":
        return operations.where(y > 0, dy, operations.full_like(dy, 0))
    assert name == "silu", f"differentiate_activation has no formula for name={name!r}"
    sigmoid = operations.sigmoid(y)
    return dy * (sigmoid + y * sigmoid * (1 - sigmoid))
