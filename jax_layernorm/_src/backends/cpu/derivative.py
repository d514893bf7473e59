"""The kernel for a derivative of xhat, which forward mode and higher orders reduce to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_layernorm._src.backends.cpu.blocks import Layout
from jax_layernorm._src.backends.cpu.plan import select_task_bytes
from jax_layernorm._src.core import equations
from jax_layernorm._src.core.operands import NormConfig, Standardized, get_full_shape
from jax_layernorm._src.llvm import abi, ffi, tiles
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.threads import parallel_for
from jax_layernorm._src.llvm.tiles import Axis, Matrix, Tile, View
from jax_layernorm._src.llvm.tracing import Index, Scalar, ceil_div, emit_loop, minimum, to_scalar
from jax_layernorm._src.llvm.vectors import Vector, full

_MAX_BLOCK_SIZE = 16  # rows at most: a register of sums on any processor
_BLOCK_BYTES = 16 << 10  # stays in L1


class Variant(NamedTuple):
    layout: Layout
    center: bool
    # For xhat and each direction: the axes of the rows, innermost first, with that operand's
    # strides in rows. Empty for an operand that is not broadcast.
    row_axes: list[tuple[Axis, ...]]
    block_size: int  # rows


class Plan[T](NamedTuple):
    row_count: T
    rows_per_task: T
    task_count: T


def differentiate(
    config: NormConfig, standardized: Standardized[Array], directions: list[Array]
) -> Array:
    """Operands are read in place along the axes that they are broadcast over."""
    feature_axes = tuple(range(-len(config.axes), 0))
    operands = [jnp.moveaxis(v, config.axes, feature_axes) for v in (*standardized, *directions)]
    shape = get_full_shape(*operands)
    row_shape = shape[: -len(config.axes)]
    layout = Layout(math.prod(shape[len(row_shape) :]), 1, standardized.xhat.dtype)
    row_axes = [_get_row_axes(row_shape, operand) for operand in (operands[0], *operands[2:])]

    row_count = math.prod(row_shape)
    row_bytes = layout.feature_count * layout.dtype.itemsize * len(operands)
    task_bytes = select_task_bytes(row_count * row_bytes, layout.dtype.itemsize)
    rows_per_task = ceil_div(task_bytes, row_bytes)
    block_size = min(_MAX_BLOCK_SIZE, ceil_div(_BLOCK_BYTES, row_bytes))
    result: Array = ffi.call_kernel(
        "jax_layernorm_derivative",
        _run_derivative,
        Variant(layout, config.center, row_axes, block_size),
        Plan(row_count, rows_per_task, ceil_div(row_count, rows_per_task)),
        [jnp.squeeze(operand) for operand in operands],
        jax.ShapeDtypeStruct([size for size in shape if size != 1], layout.dtype),
    )
    return jnp.moveaxis(result.reshape(shape), feature_axes, config.axes)


def _get_row_axes(row_shape: tuple[int, ...], operand: Array) -> tuple[Axis, ...]:
    operand_shape = operand.shape[: len(row_shape)]
    if operand_shape == row_shape:
        return ()
    axes = [
        Axis(size, math.prod(operand_shape[axis + 1 :]) * (operand_shape[axis] > 1))
        for axis, size in enumerate(row_shape)
        if size > 1
    ]
    return tuple(reversed(axes))


def _run_derivative(
    frame: abi.Struct,
    variant: Variant,
    plan: Plan[Scalar],
    operands: list[Pointer],
    result: Pointer,
) -> None:
    parallel_for(frame, plan.task_count, _process_rows, variant, plan, operands, result)


def _process_rows(
    task: Scalar, variant: Variant, plan: Plan[Scalar], operands: list[Pointer], result: Pointer
) -> None:
    layout = variant.layout
    xhat, rstd, *directions = operands
    views = [
        layout.view_elements(pointer)._replace(line_axes=axes)
        for pointer, axes in zip((xhat, *directions), variant.row_axes, strict=True)
    ]
    views.append(layout.view_samples(rstd)._replace(line_axes=variant.row_axes[0]))
    views.append(layout.view_elements(result))

    start = task * plan.rows_per_task
    stop = to_scalar(minimum(start + plan.rows_per_task, plan.row_count))
    with emit_loop(start, stop, variant.block_size) as row:
        block_views = [view.advance(row, 0) for view in views]
        _process_block(variant, minimum(variant.block_size, stop - row), block_views)


def _process_block(variant: Variant, row_count: Index, views: list[View]) -> None:
    layout = variant.layout
    xhat, *directions, rstd, result = views
    order = len(directions)
    weight = 1 / layout.feature_count

    def iterate_tiles(register_count: int) -> Iterator[Tile]:
        """A long row's segments are summed apart, so that its sums do not drift."""
        with emit_loop(0, layout.feature_count, layout.segment_size) as feature:
            count = minimum(layout.segment_size, layout.feature_count - feature)
            matrix = Matrix(row_count, count, layout.feature_count, layout.dtype)
            for tile in tiles.iterate_by_line(matrix, register_count):
                tile.lane += feature
                yield tile

    def load_directions(tile: Tile) -> list[Vector]:
        vectors = [tile.load(direction) for direction in directions]
        if variant.center:
            means = [tile.load(view) for view in direction_means]
            vectors = [vector - mean for vector, mean in zip(vectors, means, strict=True)]
        return [(vector * tile.load(rstd)).rounded() for vector in vectors]

    if variant.center:
        direction_means = [_allocate_sums(layout) for _ in directions]
        for tile in iterate_tiles(2):
            for mean, direction in zip(direction_means, directions, strict=True):
                tile.accumulate(mean, tile.load(direction) * weight)

    product_means = [_allocate_sums(layout) for _ in equations.compute_products(0, [0] * order)]
    for tile in iterate_tiles(2 if order == 1 else 1):
        products = equations.compute_products(tile.load(xhat), load_directions(tile))
        for mean, product in zip(product_means, products, strict=True):
            tile.accumulate(mean, product)
    for mean in product_means:
        mean.pointer.store(mean.pointer.load(_MAX_BLOCK_SIZE) * weight)

    for tile in iterate_tiles(2 if order == 1 else 1):
        means = [tile.load(mean) for mean in product_means]
        vectors = load_directions(tile)
        tile.store(
            result, equations.compute_derivative(variant.center, tile.load(xhat), vectors, means)
        )


def _allocate_sums(layout: Layout) -> View:
    pointer = allocate_stack(_MAX_BLOCK_SIZE, layout.dtype)
    pointer.store(full(0, _MAX_BLOCK_SIZE, layout.dtype))
    return layout.view_samples(pointer)._replace(is_padded=True)
