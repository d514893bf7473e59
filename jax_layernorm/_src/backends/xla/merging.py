"""Centred moments from one reduction, which merges those of the parts of a sample."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Moments(NamedTuple):
    """Of a subset of a sample's elements."""

    element_count: jax.Array
    shift: jax.Array  # one of the elements; subtracting it removes a common offset exactly
    mean: jax.Array  # of x - shift
    m2: tuple[jax.Array, ...]  # for each scale, the sum of (scale * (x - shift - mean))**2


def merge_moments(scales: tuple[float, ...], left: Moments, right: Moments) -> Moments:
    """Chan, Golub and LeVeque's update. It only adds squares, so nothing cancels."""
    element_count = left.element_count + right.element_count
    right_fraction = right.element_count / jnp.maximum(element_count, 1)
    shift = jnp.where(left.element_count > 0, left.shift, right.shift)
    delta = (right.shift - shift) + (right.mean - left.mean)
    weight = left.element_count * right_fraction
    m2 = []
    for scale, left_m2, right_m2 in zip(scales, left.m2, right.m2, strict=True):
        scaled_delta = delta * scale
        m2.append(left_m2 + right_m2 + scaled_delta * (scaled_delta * weight))
    return Moments(element_count, shift, left.mean + delta * right_fraction, tuple(m2))


def reduce_moments(
    x: jax.Array, weights: jax.Array, axes: tuple[int, ...], scales: tuple[float, ...]
) -> Moments:
    """`weights` has x's shape. It is 1, or 0 for an element that is left out."""
    zeros = jnp.full_like(x, -0.0)  # LLVM can drop the addition of -0, but not that of +0
    elements = Moments(weights, shift=x, mean=zeros, m2=(zeros,) * len(scales))
    identity = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), elements)
    moments: Moments = lax.reduce(elements, identity, partial(merge_moments, scales), axes)
    return moments
