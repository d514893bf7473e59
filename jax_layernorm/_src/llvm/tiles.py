"""Views of arrays that are broadcast against a matrix, and tiles that load and store them.

A matrix is row-major. Its rows are called *lines* and its columns *lanes*, because the callers use
"row" and "column" for something else. A *tile* is a run of adjacent lanes of one line, which is
processed as one vector. tile_loops.py has the loops that visit a matrix tile by tile.

Loading a view repeats its values along the dimensions that it is broadcast over, and accumulating
into a view sums over them. Loads and sums that do not move with the inner loop stay in registers.
"""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tracing import Index, Variable, use_builder
from jax_layernorm._src.llvm.vectors import Vector, full, hide_from_optimizer, is_lane_below, where


class Matrix(NamedTuple):
    """The extent of a loop over tiles.

    Attributes:
        line_count: The number of lines.
        lane_count: The number of lanes in a line. If it is a run-time value, it must be at least
            the number of lanes in a register.
        line_stride: The distance between the lines of a view that is not broadcast, in elements.
        dtype: The dtype that loads convert to.
        has_whole_tiles: A promise that a run-time `lane_count` is a multiple of the tile width.
            The loop body is then traced only once.
        has_many_lines: Must be true if `line_count` can exceed `tile_loops.MAX_BUFFERED_LINES`.
    """

    line_count: Index
    lane_count: Index
    line_stride: Index
    dtype: np.dtype
    has_whole_tiles: bool = False
    has_many_lines: bool = False


class View(NamedTuple):
    """An array with a value per element, per line or per lane of a matrix.

    Attributes:
        pointer: The address of the value for the first line and lane.
        varies_by_line: False if all lines have the same values.
        varies_by_lane: False if all lanes of a line have the same value.
        is_padded: Whether up to a tile of memory after the last value may be read and written.
        is_streamed: Whether stores bypass the caches. Each line must fill whole cache lines.
        line_indices: If given, line i of the matrix uses line `line_indices[i]` of the array.
    """

    pointer: Pointer
    varies_by_line: bool
    varies_by_lane: bool
    is_padded: bool = False
    is_streamed: bool = False
    line_indices: Pointer | None = None

    def skip_lines(self, count: Index, line_stride: Index) -> "View":
        """Returns the view of the matrix without its first `count` lines."""
        if self.line_indices is not None:
            return self._replace(line_indices=self.line_indices + count)
        return self._replace(pointer=self.get_line_pointer(count, line_stride))

    def skip_lanes(self, count: Index) -> "View":
        """Returns the view of the matrix without its first `count` lanes."""
        return self._replace(pointer=self.pointer + count) if self.varies_by_lane else self

    def get_line_pointer(self, line: Index, line_stride: Index) -> Pointer:
        """Returns the address of the value for the first lane of `line`."""
        if not self.varies_by_line:
            return self.pointer
        index = line if self.line_indices is None else self.line_indices[line]
        return self.pointer + (index * line_stride if self.varies_by_lane else index)


class LaneRange(NamedTuple):
    """The lanes that a tile covers.

    Attributes:
        start: The index of the first lane.
        inside_count: The number of lanes that are inside the matrix.
        width: The number of lanes in the tile's vectors. Any further ones hold no useful value.
        is_new: Given for a tile that may overlap the previous one, and false in the overlap.
    """

    start: Index
    inside_count: int
    width: int
    is_new: Vector | None = None


@dataclass
class Tile(abc.ABC):
    """The part of the matrix that one iteration of a loop processes."""

    matrix: Matrix
    line: Index
    lanes: LaneRange
    preheader: ir.IRBuilder  # emits instructions that run once, before the inner loop

    def create_constant(self, value: float) -> Vector:
        return full(value, self.lanes.width, self.matrix.dtype)

    def load(self, view: View) -> Vector:
        if self._is_invariant(view):
            with use_builder(self.preheader):
                return self._load(view, self.matrix.dtype)
        return self._load(view, self.matrix.dtype)

    def store(self, view: View, vector: Vector) -> None:
        """Stores `vector`. Where tiles overlap, both must compute the same values."""
        pointer = self._get_pointer(view)
        if not view.is_streamed:
            pointer.store(vector.resize(self.lanes.width), self._get_access_count(view))
            return
        size = min(self.lanes.inside_count, host.CACHE_LINE_BYTES // pointer.dtype.itemsize)
        for start in range(0, self.lanes.inside_count, size):
            (pointer + start).stream(vector.take(range(start, start + size)))

    def update(self, view: View, vector: Vector) -> None:
        """Stores a `vector` that was computed from the view's old values.

        Lanes that the previous tile has already updated keep their values.
        """
        if self.lanes.is_new is not None:
            # LLVM would otherwise emit a masked store, which is slow on AMD's processors.
            old_vector = Vector(hide_from_optimizer(self._load(view, vector.dtype).ir))
            vector = where(self.lanes.is_new, vector, old_vector)
        self.store(view, vector)

    def accumulate(self, view: View, terms: Vector) -> None:
        """Adds `terms` to the view, in the dtype of `terms`."""
        terms = terms.resize(self.lanes.width)
        if self._is_invariant(view):
            self._accumulate_in_registers(view, terms)
        else:
            self.add_to_memory(view, terms)

    def add_to_memory(self, view: View, terms: Vector) -> None:
        self.update(view, self._load(view, terms.dtype) + terms)

    def prefetch(self, view: View | None, distance: Index | None) -> None:
        """Prefetches the view `distance` elements ahead. Does nothing if either is None."""
        if view is not None and distance is not None:
            (self._get_pointer(view) + distance).prefetch(self.lanes.inside_count)

    def _load(self, view: View, dtype: np.dtype) -> Vector:
        pointer = self._get_pointer(view)
        if view.varies_by_lane:
            return pointer.load(self.lanes.width, self._get_access_count(view)).astype(dtype)
        return pointer.load(1).astype(dtype).resize(self._get_register_lanes())

    def _get_register_lanes(self) -> int:
        return min(self.lanes.width, host.get_register_lanes(self.matrix.dtype))

    def _get_access_count(self, view: View) -> int:
        """Returns how many elements to load or store. A whole vector is faster than part of one."""
        return (
            self.lanes.width if view.is_padded and view.varies_by_lane else self.lanes.inside_count
        )

    @abc.abstractmethod
    def _get_pointer(self, view: View) -> Pointer:
        """Returns the address of the view's value for the tile's first lane."""

    @abc.abstractmethod
    def _is_invariant(self, view: View) -> bool:
        """Returns whether the view has the same values throughout the inner loop."""

    @abc.abstractmethod
    def _accumulate_in_registers(self, view: View, terms: Vector) -> None:
        """Adds `terms` to accumulators, which are added to the view after the inner loop."""


@dataclass
class LineOrderTile(Tile):
    """A tile whose inner loop moves along a line."""

    accumulators: dict[View, list[Variable[Vector]]]  # shared by the tiles of the line
    accumulators_per_view: int

    def _get_pointer(self, view: View) -> Pointer:
        with use_builder(self.preheader):
            pointer = view.get_line_pointer(self.line, self.matrix.line_stride)
        return pointer + self.lanes.start if view.varies_by_lane else pointer

    def _is_invariant(self, view: View) -> bool:
        return not view.varies_by_lane

    def _accumulate_in_registers(self, view: View, terms: Vector) -> None:
        width = self._get_register_lanes()
        if view not in self.accumulators:
            with use_builder(self.preheader):
                zero = full(-0.0, width, terms.dtype)
                variables = [Variable(zero) for _ in range(self.accumulators_per_view)]
            self.accumulators[view] = variables
        for start in range(0, self.lanes.inside_count, width):
            accumulator = self.accumulators[view][start // width % self.accumulators_per_view]
            total = accumulator.get() + terms.take(range(start, start + width))
            is_counted = self.lanes.is_new
            if self.lanes.inside_count - start < width:
                is_counted = is_lane_below(self.lanes.inside_count - start, width)
            if is_counted is not None:
                total = where(is_counted, total, accumulator.get())
            accumulator.set(total)


@dataclass
class LaneOrderTile(Tile):
    """A tile whose inner loop moves from line to line, over the same lanes."""

    accumulators: dict[View, Variable[Vector]]

    def _get_pointer(self, view: View) -> Pointer:
        pointer = view.get_line_pointer(self.line, self.matrix.line_stride)
        return pointer + self.lanes.start if view.varies_by_lane else pointer

    def _is_invariant(self, view: View) -> bool:
        return not view.varies_by_line

    def _accumulate_in_registers(self, view: View, terms: Vector) -> None:
        with use_builder(self.preheader):
            accumulator = Variable(full(-0.0, self.lanes.width, terms.dtype))
        accumulator.set(accumulator.get() + terms)
        self.accumulators[view] = accumulator
