"""Reductions over each sample, which leave out masked elements and can span several devices."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.core.statistics import Samples


@dataclass(frozen=True, eq=False)
class MaskedSamples(Samples):
    """Samples whose statistics use only the *kept* elements: those where `mask` is true."""

    mask: Array | None = None
    # Along these mesh axes, other devices hold the rest of each sample.
    mesh_axes: tuple[str, ...] = ()

    @property
    def feature_count(self) -> int:
        """The size of a sample over all devices, masked elements included."""
        return super().feature_count * math.prod(map(lax.axis_size, self.mesh_axes))

    def count_kept(self) -> Array:
        """Returns each sample's number of kept elements, with size 1 where the mask has size 1."""
        mask = jnp.ones((1,) * len(self.shape), bool) if self.mask is None else self.mask
        repeat_count = math.prod(self.shape[axis] for axis in self.axes if mask.shape[axis] == 1)
        count: Array = lax.psum(jnp.sum(mask.astype(jnp.float32), self.axes), self.mesh_axes)
        return count * repeat_count

    def apply_mask(self, values: Array) -> Array:
        """Returns `values` with 0 at the masked elements."""
        return values if self.mask is None else jnp.where(self.mask, values, 0)

    def divide_by_count(self, sums: Array) -> Array:
        """Divides each sample's sum by its number of kept elements, or by 1 if it has none."""
        count = self.feature_count if self.mask is None else jnp.maximum(self.count_kept(), 1)
        return sums / jnp.asarray(count, sums.dtype)

    def sum_each(self, terms: list[Array]) -> list[Array]:
        """Sums each array in `terms` over all elements of a sample, masked ones included."""
        sums = lax.psum([jnp.sum(term, self.axes) for term in terms], self.mesh_axes)
        # Under shard_map, every operand and result of a primitive varies over the same axes.
        return list(lax.pcast(sums, self.mesh_axes, to="varying") if self.mesh_axes else sums)

    def average_each(self, terms: list[Array]) -> list[Array]:
        """Returns the results of `sum_each`, divided by the number of kept elements."""
        return [self.divide_by_count(total) for total in self.sum_each(terms)]

    def mean(self, values: Array) -> Array:
        return self.average_each([self.apply_mask(values)])[0]

    def max(self, values: Array) -> Array:
        """Returns the largest kept element, or 0 for a sample that has none."""
        assert not self.mesh_axes
        maximum = jnp.max(values, self.axes, where=self.mask, initial=values.dtype.type(-jnp.inf))
        return jnp.where(self.count_kept() > 0, maximum, 0)

    def min(self, values: Array) -> Array:
        return -self.max(-values)


class GpuSamples(MaskedSamples):
    """Samples on one GPU, whose sums are arranged so that XLA launches few kernels."""

    def sum_each(self, terms: list[Array]) -> list[Array]:
        """Takes all sums in one variadic reduction.

        XLA would give separate sums and their consumer a kernel of their own, and would then read
        x and dy again for the parameter gradients.
        """
        zeros = [jnp.zeros((), term.dtype) for term in terms]
        return list(lax.reduce(terms, zeros, partial(jax.tree.map, lax.add), self.axes))

    def average_each(self, terms: list[Array]) -> list[Array]:
        """Divides the terms before summing, since XLA would launch a kernel to divide each sum."""
        statistic_rank = len(self.shape) - len(self.axes)
        weight = self.divide_by_count(jnp.ones((1,) * statistic_rank, terms[0].dtype))
        return self.sum_each([term * jnp.expand_dims(weight, self.axes) for term in terms])
