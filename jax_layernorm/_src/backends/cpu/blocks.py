"""A block of samples as the loops see it: a matrix, views of the operands, and a table.

Samples are *rows* if each is contiguous, and *columns* if they lie side by side. The matrix follows
memory, so its lines are samples in the first case and features in the second.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jax_layernorm._src.core.operands import Inputs, Outputs
from jax_layernorm._src.llvm import host, tiles
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.streaming import StreamWriter
from jax_layernorm._src.llvm.tiles import Matrix, Tile, View
from jax_layernorm._src.llvm.tracing import Index, ceil_div, emit_loop, minimum

MAX_BLOCK_SIZE = 512  # samples
TABLE_PITCH = MAX_BLOCK_SIZE + 16  # keeps the table's fields out of each other's cache sets

_BAND_HEIGHT = 8  # features of columns that share a load and a store of the sums


class Table[T](NamedTuple):
    """A field has an element per sample of a block. The loops add the sums, table.py the rest."""

    # The sums are of deviation = x * prescale - shift, and of dxhat = gamma * dy_prescale * dy.
    prescale: T
    shift: T
    dy_prescale: T
    sum_deviation: T
    sum_squares: T
    kept_count: T  # of the elements that the mask selects
    sum_dxhat: T
    sum_dxhat_product: T  # dxhat * xhat, or dxhat * deviation until the statistics are known
    sum_abs_dxhat: T
    # Those of the deviation.
    mean: T
    rstd: T
    # The arguments of equations.compute_input_gradient. Its result is multiplied by dx_factor.
    mean_dxhat: T
    mean_dxhat_xhat: T
    inner_dx_factor: T
    dx_factor: T


TABLE_SIZE = len(Table._fields) * TABLE_PITCH


def split_table(memory: Pointer) -> Table[Pointer]:
    return Table(*(memory + offset for offset in range(0, TABLE_SIZE, TABLE_PITCH)))


class Layout(NamedTuple):
    """How the samples lie in memory."""

    feature_count: int
    column_count: int  # 1 for rows
    dtype: np.dtype  # of the arithmetic

    @property
    def is_columns(self) -> bool:
        return self.column_count > 1

    @property
    def segment_size(self) -> int:
        """How many features are summed in `dtype`. Longer sums would drift."""
        return tiles.MAX_LINES if self.is_columns else 256 * host.get_register_lanes(self.dtype)

    @property
    def segment_count(self) -> int:
        return ceil_div(self.feature_count, self.segment_size)

    def view_elements(self, pointer: Pointer) -> View:
        return View(pointer, self.column_count if self.is_columns else self.feature_count, True)

    def view_features(self, pointer: Pointer) -> View:
        return View(pointer, int(self.is_columns), not self.is_columns)

    def view_samples(self, pointer: Pointer) -> View:
        return View(pointer, int(not self.is_columns), self.is_columns)

    def view_table(self, memory: Pointer) -> Table[View]:
        views = [self.view_samples(field)._replace(is_padded=True) for field in split_table(memory)]
        return Table(*views)


class Block(NamedTuple):
    """Some features of some samples."""

    layout: Layout
    sample_count: Index
    feature_count: Index
    inputs: Inputs[View]  # all but epsilon
    cotangents: Outputs[View] = Outputs()
    outputs: Outputs[View] = Outputs()
    gradients: Inputs[View] = Inputs()
    prefetch_distance: int = 0  # elements to the next block, or 0
    stage_size: int = 0  # if not 0, the results are contiguous, and streamed by way of the stack

    @property
    def matrix(self) -> Matrix:
        layout = self.layout
        if layout.is_columns:
            return Matrix(self.feature_count, self.sample_count, layout.column_count, layout.dtype)
        return Matrix(self.sample_count, self.feature_count, layout.feature_count, layout.dtype)

    def get_large_results(self) -> list[View]:
        """Those of x's size: the outputs, or dx."""
        return [view for view in (*self.outputs, self.gradients.x) if view is not None]

    def with_large_results(self, views: list[View]) -> "Block":
        if self.gradients.x is None:
            return self._replace(outputs=Outputs(*views))
        return self._replace(gradients=self.gradients._replace(x=views[0]))

    def iterate_segments(self, start: Index, stop: Index) -> Iterator[tuple[Index, "Block"]]:
        """Yields the first feature and the block of each segment in a range of features."""
        layout = self.layout
        if layout.segment_count == 1:
            yield 0, self
            return
        with emit_loop(start, stop, layout.segment_size) as feature:
            offset = (feature, 0) if layout.is_columns else (0, feature)
            segment = jax.tree.map(
                lambda leaf: leaf.advance(*offset) if isinstance(leaf, View) else leaf,
                self,
                is_leaf=lambda node: isinstance(node, View),
            )
            feature_count = minimum(layout.segment_size, layout.feature_count - feature)
            yield feature, segment._replace(feature_count=feature_count)

    def iterate_to_sum(self, register_count: int) -> Iterator[Tile]:
        """The order for a loop that accumulates a sum per sample."""
        if self.layout.is_columns:
            return tiles.iterate_by_lane(self.matrix, register_count, _BAND_HEIGHT)
        return tiles.iterate_by_line(self.matrix, register_count)

    def iterate_to_write(self, register_count: int) -> Iterator[tuple[Tile, "Block"]]:
        """Visits memory in order. Store the results to the block that comes with each tile."""
        max_tile_lanes = tiles.MAX_TILE_REGISTERS * host.get_register_lanes(self.layout.dtype)
        if self.layout.is_columns or self.layout.feature_count > max_tile_lanes:
            all_tiles = tiles.iterate_by_line(self.matrix, register_count)
        else:  # a row is one tile, so the parameters and their sums can stay in registers
            all_tiles = tiles.iterate_by_lane(
                self.matrix, tiles.MAX_TILE_REGISTERS, tiles.MAX_LINES
            )
        if not self.stage_size:
            for tile in all_tiles:
                yield tile, self
            return
        views = self.get_large_results()
        writers = [StreamWriter(view.pointer, self.stage_size) for view in views]
        stages = [self.layout.view_elements(writer.stage) for writer in writers]
        for tile in all_tiles:
            yield tile, self.with_large_results(stages)
            for writer in writers:
                writer.advance(tile.line * self.layout.feature_count + tile.lane, tile.count)
        for writer in writers:
            writer.finish(self.sample_count * self.feature_count)
