"""Loops over a matrix in tiles: vectors that hold adjacent lanes of one line.

The body of `for tile in iterate_...` is traced for the whole tiles, and again for the last, partial
one. A `View` is an array that is broadcast against the matrix: loading repeats its values, and
accumulating sums into them. Loads and sums that the inner loop does not move stay in registers.
"""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from jax_layernorm._src.llvm import arrays, host
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.tracing import (
    Index,
    Variable,
    emit_if,
    emit_loop,
    emit_preheader,
    minimum,
    to_scalar,
    use_builder,
)
from jax_layernorm._src.llvm.vectors import Vector, full, is_lane_below, where

MAX_LINES = 256  # of a matrix in which `iterate_by_line` accumulates a sum per line
MAX_TILE_REGISTERS = 4
_MIN_LANES = 4


class Matrix(NamedTuple):
    """A part of a larger matrix, which starts at a multiple of any tile's width."""

    line_count: Index
    lane_count: Index
    total_lane_count: int  # of the larger matrix; it decides the width of a partial tile
    dtype: np.dtype  # of the arithmetic


class Axis(NamedTuple):
    size: int
    stride: int


class View(NamedTuple):
    pointer: Pointer
    line_stride: int  # 0 if all lines have the same values
    varies_by_lane: bool
    is_padded: bool = False  # by a tile, so that accesses may go beyond the matrix
    is_streamed: bool = False  # stores bypass the caches; every line must fill whole cache lines
    lane_period: int = 0  # if not 0, the values repeat after so many lanes, and `advance` wraps
    # If given, `first_line + line` is unravelled over these axes, innermost first. The sum of
    # the products with their strides is the index that `line_stride` applies to.
    line_axes: tuple[Axis, ...] = ()
    first_line: Index = 0

    def advance(self, line: Index, lane: Index) -> "View":
        """The view of the part of the matrix that starts there."""
        if self.lane_period:
            lane %= self.lane_period
        if self.line_axes:
            view = self._replace(first_line=self.first_line + line)
        else:
            view = self._replace(pointer=self.pointer + self._get_line_offset(line))
        return view._replace(pointer=view.pointer + lane) if self.varies_by_lane else view

    def get_line_pointer(self, line: Index) -> Pointer:
        return self.pointer + self._get_line_offset(line)

    def _get_line_offset(self, line: Index) -> Index:
        if not self.line_stride:
            return 0
        if not self.line_axes:
            return line * self.line_stride
        remaining = self.first_line + line
        index: Index = 0
        for size, stride in self.line_axes:
            index += remaining % size * stride
            remaining //= size
        return index * self.line_stride


@dataclass
class Tile(abc.ABC):
    line: Index
    lane: Index
    count: int  # of the lanes that are inside the matrix; the others hold nothing of use
    lanes: int
    dtype: np.dtype
    preheader: ir.IRBuilder  # of the inner loop

    @abc.abstractmethod
    def _get_pointer(self, view: View) -> Pointer: ...

    @abc.abstractmethod
    def _is_invariant(self, view: View) -> bool:
        """Whether the view has the same values throughout the inner loop."""

    @abc.abstractmethod
    def _accumulate_in_registers(self, view: View, terms: Vector) -> None: ...

    def load(self, view: View) -> Vector:
        if self._is_invariant(view):
            with use_builder(self.preheader):
                return self._load(view)
        return self._load(view)

    def store(self, view: View, vector: Vector) -> None:
        if view.is_streamed:
            pointer = self._get_pointer(view)
            size = min(self.count, host.CACHE_LINE_BYTES // pointer.dtype.itemsize)
            for start in range(0, self.count, size):
                (pointer + start).stream(vector.take(range(start, start + size)))
        else:
            self._get_pointer(view).store(vector.resize(self.lanes), self._get_count(view))

    def accumulate(self, view: View, terms: Vector) -> None:
        terms = terms.resize(self.lanes)
        if self._is_invariant(view):
            self._accumulate_in_registers(view, terms)
        else:
            self.store(view, self._load(view) + terms)

    def prefetch(self, view: View | None, distance: int) -> None:
        """Requests the memory `distance` elements ahead, unless that is 0."""
        if view is not None and distance:
            (self._get_pointer(view) + distance).prefetch(self.count)

    def _load(self, view: View) -> Vector:
        pointer = self._get_pointer(view)
        if view.varies_by_lane:
            return pointer.load(self.lanes, self._get_count(view)).astype(self.dtype)
        register_lanes = min(self.lanes, host.get_register_lanes(self.dtype))
        return pointer.load(1).astype(self.dtype).resize(register_lanes)

    def _get_count(self, view: View) -> int:
        return self.lanes if view.is_padded and view.varies_by_lane else self.count


@dataclass
class _LineTile(Tile):
    """The inner loop moves along a line."""

    sums: dict[View, list[Variable[Vector]]]  # shared by the line's tiles
    sums_per_view: int

    def _get_pointer(self, view: View) -> Pointer:
        with use_builder(self.preheader):
            pointer = view.get_line_pointer(self.line)
        return pointer + self.lane if view.varies_by_lane else pointer

    def _is_invariant(self, view: View) -> bool:
        return not view.varies_by_lane

    def _accumulate_in_registers(self, view: View, terms: Vector) -> None:
        lanes = min(self.lanes, host.get_register_lanes(self.dtype))
        if view not in self.sums:
            with use_builder(self.preheader):
                zero = full(-0.0, lanes, self.dtype)
                self.sums[view] = [Variable(zero) for _ in range(self.sums_per_view)]
        for start in range(0, self.count, lanes):
            variable = self.sums[view][start // lanes % self.sums_per_view]
            total = variable.get() + terms.take(range(start, start + lanes))
            if self.count - start < lanes:
                total = where(is_lane_below(self.count - start, lanes), total, variable.get())
            variable.set(total)


@dataclass
class _LaneTile(Tile):
    """The inner loop moves from line to line."""

    sums: dict[View, Variable[Vector]] = field(default_factory=dict)

    def _get_pointer(self, view: View) -> Pointer:
        pointer = view.get_line_pointer(self.line)
        return pointer + self.lane if view.varies_by_lane else pointer

    def _is_invariant(self, view: View) -> bool:
        return not view.line_stride

    def _accumulate_in_registers(self, view: View, terms: Vector) -> None:
        with use_builder(self.preheader):
            self.sums[view] = Variable(full(-0.0, self.lanes, self.dtype))
        self.sums[view].set(self.sums[view].get() + terms)


def iterate_by_line(matrix: Matrix, register_count: int) -> Iterator[Tile]:
    """Visits memory in order, `register_count` registers at a time. Suits sums along a line."""
    tile_lanes = _get_tile_lanes(matrix, register_count)
    sum_lanes = min(tile_lanes, host.get_register_lanes(matrix.dtype))
    # Independent sums hide the latency of an addition, but each costs one more at a line's end.
    sums_per_view = min(register_count, max(1, matrix.total_lane_count // (4 * sum_lanes)))
    sums: dict[View, list[Variable[Vector]]] = {}
    lane_sums: dict[View, Pointer] = {}
    with emit_loop(0, matrix.line_count) as line:
        with emit_preheader() as preheader:
            for lane, count, lanes in _iterate_lanes(matrix, tile_lanes):
                yield _LineTile(
                    line, lane, count, lanes, matrix.dtype, preheader, sums, sums_per_view
                )
        for view, variables in sums.items():
            # One more vector keeps the views' buffers out of each other's cache sets.
            lane_sums[view] = allocate_stack((MAX_LINES + 1) * sum_lanes, matrix.dtype)
            first, *others = (variable.get() for variable in variables)
            (lane_sums[view] + line * sum_lanes).store(sum(others, first))
    for view, vectors in lane_sums.items():
        _add_line_sums(view, vectors, sum_lanes, matrix)


def _add_line_sums(view: View, vectors: Pointer, lanes: int, matrix: Matrix) -> None:
    count = to_scalar(matrix.line_count)
    if view.is_padded:
        arrays.add_lane_sums(view.pointer, vectors, lanes, count)
        return
    padded_sums = allocate_stack(MAX_LINES + lanes, matrix.dtype)
    arrays.zero_array(padded_sums, count)
    arrays.add_lane_sums(padded_sums, vectors, lanes, count)
    arrays.add_array(view.pointer, padded_sums, count)


def iterate_by_lane(matrix: Matrix, register_count: int, band_height: int) -> Iterator[Tile]:
    """Visits the same lanes of `band_height` lines in turn. Suits sums across the lines."""
    tile_lanes = _get_tile_lanes(matrix, register_count)
    with emit_loop(0, matrix.line_count, band_height) as first_line:
        stop_line = minimum(first_line + band_height, matrix.line_count)
        for lane, count, lanes in _iterate_lanes(matrix, tile_lanes):
            with emit_preheader() as preheader, emit_loop(first_line, stop_line) as line:
                tile = _LaneTile(line, lane, count, lanes, matrix.dtype, preheader)
                yield tile
            for view, variable in tile.sums.items():
                tile.store(view, tile._load(view) + variable.get())


def _iterate_lanes(matrix: Matrix, tile_lanes: int) -> Iterator[tuple[Index, int, int]]:
    """Yields a tile's first lane, the number inside the matrix, and the width of its vectors."""
    partial_count = matrix.total_lane_count % tile_lanes
    remainder = matrix.lane_count % tile_lanes
    stop = matrix.lane_count - remainder
    if matrix.total_lane_count >= tile_lanes:
        with emit_loop(0, stop, tile_lanes) as lane:
            yield lane, tile_lanes, tile_lanes
    if partial_count:
        register_lanes = min(tile_lanes, host.get_register_lanes(matrix.dtype))
        with emit_if(remainder):
            yield stop, partial_count, max(register_lanes, _round_up_to_power_of_two(partial_count))


def _get_tile_lanes(matrix: Matrix, register_count: int) -> int:
    line_lanes = max(_MIN_LANES, _round_up_to_power_of_two(matrix.total_lane_count))
    return min(line_lanes, register_count * host.get_register_lanes(matrix.dtype))


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
