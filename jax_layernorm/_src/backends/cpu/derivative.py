"""The kernel for a derivative of xhat, to which forward mode and higher orders reduce.

It takes rows only. For each block of rows it runs three loops: one for the mean of each direction,
one for the means of `equations.compute_products`, and one that writes the result.
"""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_layernorm._src.backends.cpu import blocks
from jax_layernorm._src.backends.cpu.blocks import Layout
from jax_layernorm._src.backends.cpu.schedule import select_task_bytes
from jax_layernorm._src.core import equations
from jax_layernorm._src.core.operands import NormConfig, Standardized, get_full_shape
from jax_layernorm._src.llvm import abi, ffi, tile_loops
from jax_layernorm._src.llvm.memory import WORD, Pointer, allocate_stack
from jax_layernorm._src.llvm.threads import parallel_for
from jax_layernorm._src.llvm.tiles import Tile, View
from jax_layernorm._src.llvm.tracing import (
    Index,
    Scalar,
    ceil_div,
    emit_loop,
    minimum,
    to_scalar,
)
from jax_layernorm._src.llvm.vectors import Vector, full

_MAX_BLOCK_SIZE = 16  # rows; a multiple of the lanes of a register on any processor
_BLOCK_BYTES = 16 << 10  # stays in L1


class DerivativeVariant(NamedTuple):
    """What the kernel is compiled for, apart from which operands are broadcast."""

    dtype: np.dtype
    center: bool
    static_feature_count: int | None  # None if the count is a run-time value
    has_whole_tiles: bool  # see `Matrix`


class DerivativeSchedule[T](NamedTuple):
    """The run-time sizes of a call. T is int while lowering, and Scalar in the kernel.

    Attributes:
        row_shape: The sizes of the axes that are not normalised, without those of size 1. It is
            empty if no operand is broadcast.
        row_strides: For xhat and then each direction, its stride in rows along each axis of
            `row_shape`. It is None for an operand that is not broadcast.
    """

    row_count: T
    feature_count: T
    segment_count: T
    block_size: T
    rows_per_task: T
    task_count: T
    row_shape: list[T]
    row_strides: list[list[T] | None]


def differentiate(
    config: NormConfig, standardized: Standardized[Array], directions: list[Array]
) -> Array:
    """Returns the derivative of xhat along `directions`. A broadcast operand is not expanded."""
    feature_axes = tuple(range(-len(config.axes), 0))
    operands = [jnp.moveaxis(v, config.axes, feature_axes) for v in (*standardized, *directions)]
    shape = get_full_shape(*operands)
    dtype = standardized.xhat.dtype
    schedule = _create_schedule(operands, row_rank=len(shape) - len(feature_axes))
    feature_count = schedule.feature_count
    is_static = feature_count <= blocks.MAX_STATIC_LINE_LENGTH
    variant = DerivativeVariant(
        dtype=dtype,
        center=config.center,
        static_feature_count=feature_count if is_static else None,
        has_whole_tiles=blocks.has_whole_tiles(feature_count, dtype),
    )
    result: Array = ffi.call_kernel(
        "jax_layernorm_derivative",
        _run_derivative,
        variant,
        schedule,
        [jnp.squeeze(operand) for operand in operands],
        jax.ShapeDtypeStruct([size for size in shape if size != 1], dtype),
    )
    return jnp.moveaxis(result.reshape(shape), feature_axes, config.axes)


def _create_schedule(operands: list[Array], row_rank: int) -> DerivativeSchedule[int]:
    """`operands` are xhat, rstd and the directions. Their first `row_rank` axes index the rows."""
    xhat, _, *directions = operands
    shape = get_full_shape(*operands)
    row_shape = shape[:row_rank]
    row_count = math.prod(row_shape)
    feature_count = math.prod(shape[row_rank:])
    row_bytes = feature_count * xhat.dtype.itemsize * len(operands)
    task_bytes = select_task_bytes(row_count * row_bytes, xhat.dtype.itemsize)
    rows_per_task = ceil_div(task_bytes, row_bytes)
    segment_size = blocks.get_segment_size(xhat.dtype, is_columns=False)
    row_strides = [_get_row_strides(row_shape, operand) for operand in (xhat, *directions)]
    return DerivativeSchedule(
        row_count=row_count,
        feature_count=feature_count,
        segment_count=blocks.count_pieces(feature_count, segment_size),
        block_size=min(_MAX_BLOCK_SIZE, ceil_div(_BLOCK_BYTES, row_bytes)),
        rows_per_task=rows_per_task,
        task_count=ceil_div(row_count, rows_per_task),
        row_shape=[size for size in row_shape if size > 1] if any(row_strides) else [],
        row_strides=row_strides,
    )


def _get_row_strides(row_shape: tuple[int, ...], operand: Array) -> list[int] | None:
    operand_shape = operand.shape[: len(row_shape)]
    if operand_shape == row_shape:
        return None
    return [
        math.prod(operand_shape[axis + 1 :]) if operand_shape[axis] > 1 else 0
        for axis, size in enumerate(row_shape)
        if size > 1
    ]


def _run_derivative(
    frame: abi.Struct,
    variant: DerivativeVariant,
    schedule: DerivativeSchedule[Scalar],
    operands: list[Pointer],
    result: Pointer,
) -> None:
    parallel_for(frame, schedule.task_count, _run_task, variant, schedule, operands, result)


class _DerivativeBlock(NamedTuple):
    """A run of rows, with a view of each operand."""

    layout: Layout
    row_count: Index
    segment_count: Index
    xhat: View
    rstd: View
    directions: list[View]
    result: View

    def iterate_tiles(self, register_count: int) -> Iterator[Tile]:
        """Emits a loop over the tiles. Each segment is summed apart, so that sums do not drift."""
        feature_count = self.layout.line_length
        segment_size = blocks.get_segment_size(self.layout.dtype, is_columns=False)
        with emit_loop(0, self.segment_count) as segment:
            start = segment * segment_size
            size = blocks.get_piece_size(feature_count, segment_size, start)
            matrix = self.layout.create_matrix(self.row_count, size)
            for tile in tile_loops.iterate_by_line(matrix, register_count):
                tile.lanes = tile.lanes._replace(start=start + tile.lanes.start)
                yield tile


def _run_task(
    task: Scalar,
    variant: DerivativeVariant,
    schedule: DerivativeSchedule[Scalar],
    operands: list[Pointer],
    result: Pointer,
) -> None:
    start = task * schedule.rows_per_task
    stop = to_scalar(minimum(start + schedule.rows_per_task, schedule.row_count))
    block_count = (stop - start + schedule.block_size - 1) // schedule.block_size
    with emit_loop(0, block_count) as index:
        first_row = start + index * schedule.block_size
        row_count = minimum(schedule.block_size, stop - first_row)
        block = _locate_block(variant, schedule, operands, result, first_row, row_count)
        _process_block(block, variant.center)


def _locate_block(
    variant: DerivativeVariant,
    schedule: DerivativeSchedule[Scalar],
    operands: list[Pointer],
    result: Pointer,
    first_row: Scalar,
    row_count: Index,
) -> _DerivativeBlock:
    """Returns the block of `row_count` rows that starts at `first_row`."""
    feature_count = variant.static_feature_count or schedule.feature_count
    layout = Layout(
        is_columns=False,
        line_length=feature_count,
        dtype=variant.dtype,
        has_whole_tiles=variant.has_whole_tiles,
    )
    xhat, rstd, *directions = operands
    xhat_rows, *direction_rows = _compute_row_indices(schedule, first_row, row_count)

    def select_rows(view: View, row_indices: Pointer | None) -> View:
        if row_indices is None:
            return view.skip_lines(first_row, feature_count)
        return view._replace(line_indices=row_indices)

    return _DerivativeBlock(
        layout=layout,
        row_count=row_count,
        segment_count=1 if variant.static_feature_count else schedule.segment_count,
        xhat=select_rows(layout.view_elements(xhat), xhat_rows),
        rstd=select_rows(layout.view_samples(rstd), xhat_rows),
        directions=[
            select_rows(layout.view_elements(direction), row_indices)
            for direction, row_indices in zip(directions, direction_rows, strict=True)
        ],
        result=select_rows(layout.view_elements(result), None),
    )


def _compute_row_indices(
    schedule: DerivativeSchedule[Scalar], first_row: Scalar, row_count: Index
) -> list[Pointer | None]:
    """Maps each row of a block to the corresponding row of each broadcast operand.

    Returns:
        An array of row indices for xhat and for each direction, or None for one not broadcast.
    """
    index_arrays = [
        None if strides is None else allocate_stack(_MAX_BLOCK_SIZE, WORD)
        for strides in schedule.row_strides
    ]
    with emit_loop(0, row_count) as row:
        # Unravel the row's index over `row_shape`.
        coordinates: list[Scalar] = []
        remaining = first_row + row
        for size in reversed(schedule.row_shape[1:]):
            coordinates.insert(0, remaining % size)
            remaining //= size
        coordinates.insert(0, remaining)
        for indices, strides in zip(index_arrays, schedule.row_strides, strict=True):
            if indices is not None and strides is not None:
                indices[row] = sum(map(operator.mul, coordinates, strides))
    return index_arrays


def _process_block(block: _DerivativeBlock, center: bool) -> None:
    """Runs the three loops that the module's docstring lists."""
    layout = block.layout
    order = len(block.directions)
    register_count = 2 if order == 1 else 1  # higher orders need the registers for more sums
    weight = 1 / full(layout.line_length, 1, layout.dtype)  # of one element in a mean

    direction_means = [_allocate_sums(layout) for _ in block.directions] if center else []
    if center:
        for tile in block.iterate_tiles(2):
            for mean, direction in zip(direction_means, block.directions, strict=True):
                tile.accumulate(mean, tile.load(direction) * weight)

    def load_directions(tile: Tile) -> list[Vector]:
        """Returns the directions as `equations.compute_derivative` takes them."""
        vectors = [tile.load(direction) for direction in block.directions]
        if center:
            means = [tile.load(view) for view in direction_means]
            vectors = [vector - mean for vector, mean in zip(vectors, means, strict=True)]
        return [(vector * tile.load(block.rstd)).rounded() for vector in vectors]

    product_count = len(equations.compute_products(0, [0] * order))
    product_means = [_allocate_sums(layout) for _ in range(product_count)]
    for tile in block.iterate_tiles(register_count):
        products = equations.compute_products(tile.load(block.xhat), load_directions(tile))
        for mean, product in zip(product_means, products, strict=True):
            tile.accumulate(mean, product)
    for mean in product_means:
        mean.pointer.store(mean.pointer.load(_MAX_BLOCK_SIZE) * weight)

    for tile in block.iterate_tiles(register_count):
        xhat = tile.load(block.xhat)
        means = [tile.load(mean) for mean in product_means]
        derivative = equations.compute_derivative(center, xhat, load_directions(tile), means)
        tile.store(block.result, derivative)


def _allocate_sums(layout: Layout) -> View:
    """Returns a view of a zeroed array on the stack, with one value per row of a block."""
    pointer = allocate_stack(_MAX_BLOCK_SIZE, layout.dtype)
    pointer.store(full(0, _MAX_BLOCK_SIZE, layout.dtype))
    return layout.view_padded_samples(pointer)
