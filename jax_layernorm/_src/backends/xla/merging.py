"""Computes a sample's mean and squared deviations in one reduction.

The reduction starts with each element as a *part* of its own, and repeatedly merges the moments of
two parts into those of their union.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Moments(NamedTuple):
    """The moments of one part of a sample."""

    element_count: jax.Array
    # The shift is one of the part's elements, so subtracting it removes a common offset exactly.
    shift: jax.Array
    mean: jax.Array  # The mean of x - shift.
    # For each range factor, the sum of (factor * (x - shift - mean)) ** 2.
    square_sums: tuple[jax.Array, ...]


def merge_moments(range_factors: tuple[float, ...], left: Moments, right: Moments) -> Moments:
    """Returns the moments of the union of two parts, either of which may be empty.

    This is Chan, Golub and LeVeque's update. It only adds squares, so nothing cancels.
    """
    element_count = left.element_count + right.element_count
    right_fraction = right.element_count / jnp.maximum(element_count, 1)
    shift = jnp.where(left.element_count > 0, left.shift, right.shift)
    mean_difference = (right.shift - shift) + (right.mean - left.mean)
    weight = left.element_count * right_fraction
    square_sums = []
    for factor, left_sum, right_sum in zip(
        range_factors, left.square_sums, right.square_sums, strict=True
    ):
        scaled_difference = mean_difference * factor
        square_sums.append(left_sum + right_sum + scaled_difference * (scaled_difference * weight))
    mean = left.mean + mean_difference * right_fraction
    return Moments(element_count, shift, mean, tuple(square_sums))


def reduce_moments(
    x: jax.Array, weights: jax.Array, axes: tuple[int, ...], range_factors: tuple[float, ...]
) -> Moments:
    """Returns the moments of each sample.

    Args:
        x: The elements, in the compute dtype.
        weights: An array of x's shape that is 1, or 0 for an element that is left out.
        axes: The normalised axes. The result does not have them.
        range_factors: The factors from `branchless.get_range_factors`.
    """
    zeros = jnp.full_like(x, -0.0)  # LLVM can drop the addition of -0, but not that of +0.
    elements = Moments(weights, shift=x, mean=zeros, square_sums=(zeros,) * len(range_factors))
    empty_part = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), elements)
    moments: Moments = lax.reduce(elements, empty_part, partial(merge_moments, range_factors), axes)
    return moments
