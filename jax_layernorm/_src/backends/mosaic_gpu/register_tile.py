"""Lays a tile of rows out in the registers of a block's 128 threads, and loads and stores it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_layernorm._src.core.statistics import Samples

type Ref = Any  # Pallas has no public type for a reference that `.at` has indexed

_BLOCK_THREADS = 128
_WARP_THREADS = 32
# A thread holds at most this many elements, unless one row is too wide for all 128 threads.
_ELEMENTS_PER_THREAD = 32
# A thread holds at most this many elements of one slice from `split_features`.
_SLICE_ELEMENTS_PER_THREAD = 16


class FeatureSlice(NamedTuple):
    """A range of features, as columns of the tile and as columns of the array in global memory."""

    register_slice: slice
    gmem_slice: slice


@dataclass(frozen=True)
class RegisterTile(Samples):
    """Whole rows, each distributed in vectors over `threads_per_row` adjacent threads.

    A *span* is `threads_per_row * vector_length` features, which gives each thread one vector.
    Mosaic has no masked loads. So if `width` is not a multiple of the span, the tile starts with
    the row's last span and continues from the row's start. It then holds some features twice, and
    `shape[1]` exceeds `width`.
    """

    width: int
    threads_per_row: int
    vector_length: int

    @classmethod
    def from_shape(cls, row_count: int, width: int, vector_length: int) -> Self:
        """Returns the tile for an array of `row_count` rows of `width` features.

        Only its height depends on `row_count`, so a row is summed in the same order in any batch.
        """
        threads_per_row = pl.next_power_of_2(pl.cdiv(width, _ELEMENTS_PER_THREAD))
        threads_per_row = min(max(threads_per_row, 4), _BLOCK_THREADS)
        height = min(_BLOCK_THREADS // threads_per_row, 2 ** (row_count.bit_length() - 1))
        span = threads_per_row * vector_length
        padded_width = pl.cdiv(width, span) * span
        return cls((height, padded_width), (1,), width, threads_per_row, vector_length)

    @property
    def feature_count(self) -> int:
        return self.width

    def split_features(self, per_thread: int = _SLICE_ELEMENTS_PER_THREAD) -> list[FeatureSlice]:
        """Divides the tile's columns into slices of at most `per_thread` elements per thread."""
        span = self.threads_per_row * self.vector_length
        slice_width = self.threads_per_row * per_thread
        body_width = self.width // span * span
        tail_width = self.shape[1] - body_width
        slices = []
        if tail_width:
            slices.append(FeatureSlice(slice(0, span), slice(self.width - span, self.width)))
        for start in range(0, body_width, slice_width):
            stop = min(start + slice_width, body_width)
            register_slice = slice(tail_width + start, tail_width + stop)
            slices.append(FeatureSlice(register_slice, slice(start, stop)))
        return slices

    @property
    def layout(self) -> Any:
        """The Mosaic layout that assigns each element to a warp, a lane and a register.

        If the tile has too few rows for all threads, the spare ones repeat the others' work.
        """
        height = self.shape[0]
        span = self.threads_per_row * self.vector_length
        lanes_per_row = min(self.threads_per_row, _WARP_THREADS)
        rows_per_warp = min(height, _WARP_THREADS // lanes_per_row)
        tiles: list[tuple[int, ...]] = [(height, span)]
        # Mosaic counts the axes of the tiled shape from its end, and rejects a redundant split.
        lane_axes: list[Any] = [-3, -2] if rows_per_warp > 1 else [-2]
        warp_axes: list[Any] = []
        if self.threads_per_row > _WARP_THREADS:
            tiles.append((_WARP_THREADS * self.vector_length,))
            warp_axes = [-4, -3] if height > 1 else [-3]
        elif height > rows_per_warp > 1:
            tiles.append((rows_per_warp, span))
            warp_axes = [-5]
        elif height > rows_per_warp:
            warp_axes = [-3]

        lane_replicas = _WARP_THREADS // (rows_per_warp * lanes_per_row)
        if lane_replicas > 1:
            lane_axes.insert(0, plgpu.Replicated(lane_replicas))
        warp_replicas = _BLOCK_THREADS // (height * self.threads_per_row * lane_replicas)
        if warp_replicas > 1:
            warp_axes.insert(0, plgpu.Replicated(warp_replicas))
        tiling = plgpu.Tiling((*tiles, (self.vector_length,)))
        return plgpu.Layout.TILED(tiling, tuple(warp_axes), tuple(lane_axes), -1)

    def load_slice(self, ref: Ref) -> Array:
        """Loads some columns of the tile's rows. A one-row `ref` is repeated for every row."""
        layout = self.layout if ref.ndim == 2 else self.layout.reduce(0)
        values: Array = plgpu.load(ref, layout=layout, optimized=False)
        return values if ref.ndim == 2 else self._repeat_row(values)

    def store_slice(self, ref: Ref, values: Array) -> None:
        if jax.__version_info__ >= (0, 12):
            # From JAX 0.12 on, `ref[...] = values` requires stores of whole cache lines.
            plgpu.store(ref, values.astype(ref.dtype), optimized=False)
        else:
            ref[...] = values.astype(ref.dtype)

    def load_rows(self, ref: Ref) -> Array:
        """Loads the whole tile from the `width` columns of `ref`, in as few slices as possible."""
        slices = self.split_features(self.width)
        return jnp.concatenate([self.load_slice(ref.at[:, s.gmem_slice]) for s in slices], 1)

    def store_rows(self, ref: Ref, values: Array) -> None:
        """Stores a whole tile of `values` to the `width` columns of `ref`."""
        for register_slice, gmem_slice in self.split_features(self.width):
            self.store_slice(ref.at[..., gmem_slice], values[..., register_slice])

    def sum_rows(self, smem_ref: Ref) -> Array:
        """Returns the sum of the rows of a float32 tile in shared memory."""
        # Mosaic adds across warps 16 bytes at a time, which is four float32 elements.
        return replace(self, vector_length=4).load_slice(smem_ref).sum(0)

    def apply_layout(self, values: Array) -> Array:
        result: Array = plgpu.layout_cast(values, self.layout)
        return result

    def create_indices(self, axis: int) -> Array:
        """Returns each element's index along `axis` of the tile."""
        # An iota of the tile's own shape would cost an integer division for each element, and would
        # spill registers to memory.
        indices = lax.iota(jnp.int32, self.shape[axis])
        indices = plgpu.layout_cast(indices, self.layout.reduce(1 - axis))
        return self._repeat_row(indices) if axis else self.broadcast(indices)

    def broadcast(self, statistic: Array) -> Array:
        statistic = plgpu.layout_cast(statistic, self.layout.reduce(1))
        return self.apply_layout(super().broadcast(statistic))

    def mean(self, values: Array) -> Array:
        """Returns each row's mean, counting the features that the tile holds twice only once."""
        if duplicate_count := self.shape[1] - self.width:
            values = jnp.where(self.create_indices(1) >= duplicate_count, values, 0.0)
        return values.sum(1) * (1 / self.width)

    def _repeat_row(self, row: Array) -> Array:
        return self.apply_layout(lax.broadcast_in_dim(row, (self.shape[0], row.size), (1,)))
