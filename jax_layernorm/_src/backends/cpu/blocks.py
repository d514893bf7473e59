"""A block of samples as the loops see it: a matrix, and a view of each operand.

Samples are *rows* if each one is contiguous in memory, and *columns* if they are interleaved, as
with `axis=0`. The matrix follows memory. For rows its lines are samples and its lanes are features,
and for columns its lines are features and its lanes are samples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jax_layernorm._src.core.operands import Inputs, Outputs
from jax_layernorm._src.llvm import host, tile_loops
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.streaming import StreamWriter
from jax_layernorm._src.llvm.tiles import Matrix, Tile, View
from jax_layernorm._src.llvm.tracing import Index, Scalar, ceil_div, select

# A loop is compiled for the exact length of a line up to this many elements. The length of a longer
# line is a run-time value, so that a new width or image size compiles nothing.
MAX_STATIC_LINE_LENGTH = 64
# The float32 lanes of the widest register. A line of run-time length must not be shorter.
MIN_PIECE_SIZE = 16
# The elements that a block may have if a copy of it is kept on the stack.
MAX_STACK_COPY_SIZE = 1 << 14

# A sum in the compute dtype has about this many terms at most, because longer sums drift. With the
# remainder that a last segment takes, that must not exceed `tile_loops.MAX_BUFFERED_LINES`.
_TERMS_PER_SEGMENT = 256
# The sums of columns stay in registers for a band of this many features.
_SUM_BAND_HEIGHT = 8
# The sums of a row move to a subtotal after this many tiles. A longer sum of equal values has a
# systematic rounding error, which an offset in dy would amplify in dscale.
_SUM_RUN_LENGTH = 16


def count_pieces(total: int, piece_size: int) -> int:
    """Returns into how many pieces a line of `total` elements is split.

    All but the last piece have `piece_size` elements. The last one also takes any remainder that is
    shorter than MIN_PIECE_SIZE.
    """
    return max(1, ceil_div(total - (MIN_PIECE_SIZE - 1), piece_size))


def get_piece_size(total: Index, piece_size: Index, start: Index) -> Index:
    """Returns the size of the piece that begins at `start`. See `count_pieces`."""
    remaining = total - start
    is_last = remaining < piece_size + MIN_PIECE_SIZE
    return select(is_last, remaining, piece_size)


def get_segment_size(dtype: np.dtype, is_columns: bool) -> int:
    """Returns the number of features in a segment. Each lane of a register has its own sum."""
    return _TERMS_PER_SEGMENT * (1 if is_columns else host.get_register_lanes(dtype))


def has_whole_tiles(line_length: int, dtype: np.dtype) -> bool:
    """Returns whether `line_length` is a multiple of the width of every tile."""
    return line_length % (tile_loops.MAX_TILE_REGISTERS * host.get_register_lanes(dtype)) == 0


class Layout(NamedTuple):
    """How the samples lie in memory.

    Attributes:
        is_columns: Whether the samples are columns, and not rows.
        line_length: The feature count of rows, or the number of interleaved columns.
        dtype: The compute dtype.
        has_whole_tiles: See `Matrix`.
        has_many_lines: See `Matrix`. It is true only for some group norms, whose blocks are large.
    """

    is_columns: bool
    line_length: Index
    dtype: np.dtype
    has_whole_tiles: bool = False
    has_many_lines: bool = False

    def create_matrix(self, sample_count: Index, feature_count: Index) -> Matrix:
        counts = (feature_count, sample_count) if self.is_columns else (sample_count, feature_count)
        flags = (self.has_whole_tiles, self.has_many_lines)
        return Matrix(*counts, self.line_length, self.dtype, *flags)

    def view_elements(self, pointer: Pointer) -> View:
        """Returns a view of an array that has x's shape."""
        return View(pointer, varies_by_line=True, varies_by_lane=True)

    def view_features(self, pointer: Pointer) -> View:
        """Returns a view of an array with one value per feature."""
        return View(pointer, varies_by_line=self.is_columns, varies_by_lane=not self.is_columns)

    def view_samples(self, pointer: Pointer) -> View:
        """Returns a view of an array with one value per sample."""
        return View(pointer, varies_by_line=not self.is_columns, varies_by_lane=self.is_columns)

    def view_padded_samples(self, pointer: Pointer) -> View:
        """Returns a view of a padded array with one value per sample."""
        return self.view_samples(pointer)._replace(is_padded=True)


class Block(NamedTuple):
    """A run of samples, or one segment of their features, with a view of each operand.

    Attributes:
        saved_dy: If given, the backward pass stores dy here once it has multiplied it by the
            activation's derivative, so that it need not evaluate the activation twice.
        overwrites_saved_dy: Whether `saved_dy` is the memory of dx.
        prefetch_distance: The distance to the next block of rows, if that is to be prefetched.
        is_staged: Whether large results are written to the stack, and streamed from there.
    """

    layout: Layout
    sample_count: Index
    feature_count: Index
    inputs: Inputs[View]  # without epsilon
    cotangents: Outputs[View] = Outputs()
    outputs: Outputs[View] = Outputs()
    gradients: Inputs[View] = Inputs()
    saved_dy: View | None = None
    overwrites_saved_dy: bool = False
    prefetch_distance: Index | None = None
    is_staged: bool = False

    @property
    def matrix(self) -> Matrix:
        return self.layout.create_matrix(self.sample_count, self.feature_count)

    def get_large_results(self) -> list[View]:
        """Returns the views of the results that have x's shape: the outputs, or dx."""
        return [view for view in (*self.outputs, self.gradients.x) if view is not None]

    def replace_large_results(self, views: list[View]) -> "Block":
        """Returns the block with `views` in place of those of `get_large_results`."""
        if self.gradients.x is None:
            return self._replace(outputs=Outputs(*views))
        return self._replace(gradients=self.gradients._replace(x=views[0]))

    def remove_results(self) -> "Block":
        """Returns the block without its results, so that more variants share a loop that sums."""
        return self._replace(outputs=Outputs(), gradients=Inputs(), is_staged=False)

    def get_segment(self, index: Index) -> "Block":
        """Returns the block that has only the features of segment `index`."""
        layout = self.layout
        segment_size = get_segment_size(layout.dtype, layout.is_columns)
        start = index * segment_size

        def skip_features(node: object) -> object:
            if not isinstance(node, View):
                return node
            if layout.is_columns:
                return node.skip_lines(start, layout.line_length)
            return node.skip_lanes(start)

        block: Block = jax.tree.map(skip_features, self, is_leaf=lambda n: isinstance(n, View))
        return block._replace(feature_count=get_piece_size(self.feature_count, segment_size, start))

    def iterate_to_sum(self, register_count: int) -> Iterator[Tile]:
        """Emits a loop over the tiles, in the order that suits a sum per sample."""
        if not self.layout.is_columns:
            yield from tile_loops.iterate_by_line(self.matrix, register_count, _SUM_RUN_LENGTH)
            return
        for tile in tile_loops.iterate_by_lane(self.matrix, register_count, _SUM_BAND_HEIGHT):
            # On long lines the processor does not foresee this order, so prefetch the next band.
            if isinstance(self.layout.line_length, Scalar):
                for view in (self.inputs.x, self.inputs.residual, self.cotangents.y, self.saved_dy):
                    tile.prefetch(view, _SUM_BAND_HEIGHT * self.layout.line_length)
            yield tile

    def iterate_to_write(self, register_count: int) -> Iterator[tuple[Tile, "Block"]]:
        """Emits a loop over the tiles, in memory order.

        Yields:
            A tile, and the block whose views of the large results the tile must be stored to.
        """
        if not self.is_staged:
            for tile in self._iterate_in_memory_order(register_count):
                yield tile, self
            return
        views = self.get_large_results()
        writers = [StreamWriter(view.pointer, MAX_STACK_COPY_SIZE) for view in views]
        stages = [self.layout.view_elements(writer.stage) for writer in writers]
        for tile in self._iterate_in_memory_order(register_count):
            yield tile, self.replace_large_results(stages)
            offset = tile.line * self.layout.line_length + tile.lanes.start
            for writer in writers:
                writer.advance(offset, tile.lanes.inside_count)
        for writer in writers:
            writer.finish(self.sample_count * self.feature_count)

    def _iterate_in_memory_order(self, register_count: int) -> Iterator[Tile]:
        layout = self.layout
        max_registers = tile_loops.MAX_TILE_REGISTERS
        max_tile_width = max_registers * host.get_register_lanes(layout.dtype)
        is_one_tile = isinstance(layout.line_length, int) and layout.line_length <= max_tile_width
        if is_one_tile and not layout.is_columns:
            # In this order the parameters and their gradients stay in registers from row to row.
            return tile_loops.iterate_by_lane(self.matrix, max_registers, _TERMS_PER_SEGMENT)
        return tile_loops.iterate_by_line(self.matrix, register_count)
