"""The two orders in which a loop can visit the tiles of a matrix. tiles.py defines the terms.

    for tile in iterate_by_line(matrix, register_count=4):
        tile.accumulate(line_sums, tile.load(values))

The `for` statement runs at trace time, and emits a loop. Its body is traced once for the whole
tiles, and again for the lanes that remain at the end of a line.
"""

from collections.abc import Callable, Iterator
from functools import partial

from llvmlite import ir

from jax_layernorm._src.llvm import arrays, host
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.tiles import (
    LaneOrderTile,
    LaneRange,
    LineOrderTile,
    Matrix,
    Tile,
    View,
)
from jax_layernorm._src.llvm.tracing import (
    Index,
    Scalar,
    Variable,
    emit_if,
    emit_loop,
    emit_preheader,
    minimum,
    to_scalar,
    use_builder,
)
from jax_layernorm._src.llvm.vectors import Vector, full_like, is_lane_below

MAX_TILE_REGISTERS = 4
_MIN_TILE_WIDTH = 4
# `iterate_by_line` buffers the accumulators of this many lines, and then sums their lanes together.
# It must be a multiple of the lanes of every register.
MAX_BUFFERED_LINES = 272


def iterate_by_line(matrix: Matrix, register_count: int, run_length: int = 0) -> Iterator[Tile]:
    """Visits the matrix in memory order, which suits a loop that accumulates a sum per line.

    Args:
        matrix: The extent of the loop.
        register_count: The width of a tile in registers. It is a power of two, up to
            MAX_TILE_REGISTERS.
        run_length: If not 0, the number of tiles in a run. After each run the accumulators are
            moved to a subtotal, which makes the sum of a long line more accurate.
    """
    tile_width = _select_tile_width(matrix, register_count)
    sum_width = min(tile_width, host.get_register_lanes(matrix.dtype))
    # Independent accumulators hide the latency of an addition, but each one costs another addition
    # at the end of a line. So a short line has fewer.
    accumulator_count = register_count
    if isinstance(matrix.lane_count, int):
        accumulator_count = min(register_count, max(1, matrix.lane_count // (4 * sum_width)))

    accumulators: dict[View, list[Variable[Vector]]] = {}
    buffers: dict[View, Pointer] = {}
    for first_line, line_count in _iterate_line_ranges(matrix):
        with emit_loop(0, line_count) as index:
            line = first_line + index
            with emit_preheader() as preheader:
                end_run = partial(_move_to_subtotals, accumulators, preheader)
                for lanes in _iterate_lane_ranges(matrix, tile_width, run_length, end_run):
                    yield LineOrderTile(
                        matrix, line, lanes, preheader, accumulators, accumulator_count
                    )
            for view, variables in accumulators.items():
                total = _add_variables(variables)
                # The extra vector keeps the views' buffers out of each other's cache sets.
                buffers[view] = allocate_stack((MAX_BUFFERED_LINES + 1) * sum_width, total.dtype)
                (buffers[view] + index * sum_width).store(total)
        for view, buffer in buffers.items():
            target = view.skip_lines(first_line, matrix.line_stride)
            _add_line_sums(target, buffer, sum_width, to_scalar(line_count))


def iterate_by_lane(matrix: Matrix, register_count: int, band_height: int) -> Iterator[Tile]:
    """Visits the same lanes of several lines in turn, which suits a sum per lane.

    Args:
        matrix: The extent of the loop.
        register_count: The width of a tile in registers, as for `iterate_by_line`.
        band_height: The number of lines that are visited before the loop moves to the next lanes.
    """
    tile_width = _select_tile_width(matrix, register_count)
    with emit_loop(0, matrix.line_count, band_height) as first_line:
        stop_line = minimum(first_line + band_height, matrix.line_count)
        for lanes in _iterate_lane_ranges(matrix, tile_width):
            with emit_preheader() as preheader, emit_loop(first_line, stop_line) as line:
                tile = LaneOrderTile(matrix, line, lanes, preheader, accumulators={})
                yield tile
            for view, accumulator in tile.accumulators.items():
                tile.add_to_memory(view, accumulator.get())


def _add_variables(variables: list[Variable[Vector]]) -> Vector:
    first, *others = (variable.get() for variable in variables)
    return sum(others, first)


def _move_to_subtotals(
    accumulators: dict[View, list[Variable[Vector]]], preheader: ir.IRBuilder
) -> None:
    """Ends a run. Each view's list gets a subtotal as its last variable, which no tile adds to."""
    for variables in accumulators.values():
        run_total = _add_variables(variables)
        zero = full_like(run_total, -0.0)
        for variable in variables:
            variable.set(zero)
        with use_builder(preheader):
            subtotal = Variable(zero)
        subtotal.set(subtotal.get() + run_total)
        variables.append(subtotal)


def _add_line_sums(target: View, vectors: Pointer, width: int, line_count: Scalar) -> None:
    """Adds the sum of the `width` lanes of each line's vector to that line's value in `target`."""
    if target.is_padded:
        arrays.add_lane_sums(target.pointer, vectors, width, line_count)
        return
    padded_sums = allocate_stack(MAX_BUFFERED_LINES + width, vectors.dtype)
    arrays.zero_array(padded_sums, line_count)
    arrays.add_lane_sums(padded_sums, vectors, width, line_count)
    arrays.add_array(target.pointer, padded_sums, line_count)


def _iterate_line_ranges(matrix: Matrix) -> Iterator[tuple[Index, Index]]:
    """Yields the first line and the line count of each range whose accumulators fit the buffer."""
    if not matrix.has_many_lines:
        yield 0, matrix.line_count
        return
    with emit_loop(0, matrix.line_count, MAX_BUFFERED_LINES) as first_line:
        yield first_line, minimum(matrix.line_count - first_line, MAX_BUFFERED_LINES)


def _iterate_lane_ranges(
    matrix: Matrix, tile_width: int, run_length: int = 0, end_run: Callable[[], None] | None = None
) -> Iterator[LaneRange]:
    """Emits a loop over the whole tiles of a line, and then the code for the remaining lanes.

    If the line's length is a run-time value, `end_run` is called after every `run_length` tiles.
    """
    lane_count = matrix.lane_count
    remainder = lane_count % tile_width
    whole_stop = lane_count - remainder
    if isinstance(whole_stop, Scalar) and run_length and end_run:
        run_width = run_length * tile_width
        with emit_loop(0, whole_stop, run_width) as run_start:
            run_stop = minimum(run_start + run_width, whole_stop)
            with emit_loop(run_start, run_stop, tile_width) as start:
                yield LaneRange(start, tile_width, tile_width)
            end_run()
    elif isinstance(whole_stop, Scalar) or whole_stop > 0:
        with emit_loop(0, whole_stop, tile_width) as start:
            yield LaneRange(start, tile_width, tile_width)

    register_width = min(tile_width, host.get_register_lanes(matrix.dtype))
    if isinstance(remainder, int):
        if remainder:
            width = max(register_width, _round_up_to_power_of_two(remainder))
            yield LaneRange(whole_stop, remainder, width)
    elif not matrix.has_whole_tiles:
        yield from _iterate_remaining_registers(whole_stop, lane_count, register_width)


def _iterate_remaining_registers(start: Index, stop: Index, width: int) -> Iterator[LaneRange]:
    """Covers a run-time range of lanes with tiles of one register.

    A last, partial tile is moved back to end at `stop`, so it overlaps the previous one. Loads and
    stores with a run-time mask would do too, but most processors have none for 16-bit elements.
    """
    remainder = stop % width
    with emit_loop(start, stop - remainder, width) as tile_start:
        yield LaneRange(tile_start, width, width)
    is_new = ~is_lane_below(width - remainder, width)
    with emit_if(remainder):
        yield LaneRange(stop - width, width, width, is_new)


def _select_tile_width(matrix: Matrix, register_count: int) -> int:
    width = register_count * host.get_register_lanes(matrix.dtype)
    if isinstance(matrix.lane_count, int):
        return min(width, max(_MIN_TILE_WIDTH, _round_up_to_power_of_two(matrix.lane_count)))
    return width


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
