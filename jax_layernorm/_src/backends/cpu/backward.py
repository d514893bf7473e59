"""The backward pass's loops over a block. The pass computes the statistics again from x.

With no mask and no activation, `accumulate_all_sums` takes all the sums in one loop. Otherwise
dxhat depends on xhat, so `forward.accumulate_moments` runs first, and `accumulate_gradient_sums`
runs once the statistics are known. In both cases `write_gradients` follows.
"""

import math
from collections.abc import Callable

from jax_layernorm._src.backends.cpu import forward
from jax_layernorm._src.backends.cpu.block_statistics import (
    BlockStatistics,
    BlockSums,
    StatisticsBuffer,
)
from jax_layernorm._src.backends.cpu.blocks import Block
from jax_layernorm._src.backends.cpu.options import LoopOptions, ParameterMode
from jax_layernorm._src.core import equations
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tiles import Tile, View
from jax_layernorm._src.llvm.vectors import FLOAT64, Vector, full_like, where

# Five sums of two registers each leave six of AVX2's sixteen registers for the operands.
TILE_REGISTERS = 2


@subroutine
def accumulate_all_sums(
    block: Block,
    buffer: StatisticsBuffer,
    sum_arrays: BlockSums[Pointer],
    options: LoopOptions,
    is_fast_path: bool,
) -> None:
    """Accumulates the moments and the sums of dxhat. `dxhat_product` gets dxhat * deviation."""
    statistics = forward.view_statistics(block, buffer)
    sums = forward.view_sums(block, sum_arrays)
    for tile in block.iterate_to_sum(TILE_REGISTERS):
        tile.prefetch(block.cotangents.y, block.prefetch_distance)
        x = tile.load(block.inputs.x)
        deviation = forward.compute_deviation(tile, statistics, x, is_fast_path)
        dy = tile.load(block.cotangents.y)
        dxhat = _compute_summed_dxhat(tile, block, statistics, dy, options, is_fast_path)
        forward.add_moments(tile, sums, deviation, options.center)
        _add_gradient_terms(tile, sums, dxhat, deviation, options)


@subroutine
def accumulate_gradient_sums(
    block: Block,
    buffer: StatisticsBuffer,
    sum_arrays: BlockSums[Pointer],
    options: LoopOptions,
    is_fast_path: bool,
) -> None:
    """Accumulates the sums of dxhat, and fills any `block.saved_dy`."""
    statistics = forward.view_statistics(block, buffer)
    sums = forward.view_sums(block, sum_arrays)
    for tile in block.iterate_to_sum(TILE_REGISTERS):
        tile.prefetch(block.cotangents.y, block.prefetch_distance)
        xhat, dy = _compute_xhat_and_dy(tile, block, statistics, options, is_fast_path)
        if block.saved_dy is not None:
            tile.store(block.saved_dy, dy)
        dxhat = _compute_summed_dxhat(tile, block, statistics, dy, options, is_fast_path)
        _add_gradient_terms(tile, sums, dxhat, xhat, options)


@subroutine
def accumulate_precise_sums(
    block: Block,
    buffer: StatisticsBuffer,
    sum_arrays: BlockSums[Pointer],
    options: LoopOptions,
    is_fast_path: bool,
) -> None:
    """Accumulates in float64 what `channels.write_precise_dscale` needs.

    It reuses the fields of BlockSums for these sums:

        dxhat          the sum of dy
        dxhat_product  the sum of dy * xhat
        deviation      the sum of xhat over the kept elements, which is zero but for rounding
    """
    statistics = forward.view_statistics(block, buffer)
    sums = forward.view_sums(block, sum_arrays)
    for tile in block.iterate_to_sum(register_count=1):
        terms = _reload_xhat_and_dy(tile, block, statistics, options, is_fast_path)
        xhat, dy = (vector.astype(FLOAT64) for vector in terms)
        tile.accumulate(sums.dxhat, dy)
        tile.accumulate(sums.dxhat_product, dy * xhat)
        if block.inputs.mask is not None:
            is_kept = tile.load(block.inputs.mask) > 0
            xhat = where(is_kept, xhat, 0)
            tile.accumulate(sums.kept_count, where(is_kept, full_like(xhat, 1), 0))
        if options.center:
            tile.accumulate(sums.deviation, xhat)


@subroutine
def write_gradients(
    block: Block, buffer: StatisticsBuffer, options: LoopOptions, is_fast_path: bool
) -> None:
    """Writes dx, and the parameter gradients unless they are per channel."""
    statistics = forward.view_statistics(block, buffer)
    for tile, target in block.iterate_to_write(TILE_REGISTERS):
        tile.prefetch(block.inputs.x, block.prefetch_distance)
        tile.prefetch(block.cotangents.residual_out, block.prefetch_distance)
        xhat, dy = _reload_xhat_and_dy(tile, block, statistics, options, is_fast_path)
        dxhat = _compute_summed_dxhat(tile, block, statistics, dy, options, is_fast_path)
        if options.parameter_mode is ParameterMode.PER_CHANNEL:
            dxhat = forward.load_gamma(tile, block.inputs, options) * dxhat
        mean_dxhat = tile.load(statistics.mean_dxhat) if options.center else full_like(dxhat, 0)
        means = [mean_dxhat, tile.load(statistics.mean_dxhat_xhat)]
        if block.inputs.mask is not None:  # A masked element has no effect on the statistics.
            is_kept = tile.load(block.inputs.mask) > 0
            means = [where(is_kept, mean, 0) for mean in means]
        inner_factor = 1 if is_fast_path else tile.load(statistics.inner_dx_factor)
        dx = equations.compute_input_gradient(dxhat, xhat, inner_factor, *means)
        dx *= tile.load(statistics.dx_factor)
        if block.cotangents.residual_out is not None:
            dx += tile.load(block.cotangents.residual_out)
        # Where this tile overlaps the previous one, it may have loaded dx in place of dy.
        store = tile.update if block.overwrites_saved_dy else tile.store
        store(target.gradients.x, dx)

        if options.parameter_mode is ParameterMode.PER_FEATURE:
            _write_parameter_gradients(tile.accumulate, block, dy, xhat)
        elif options.parameter_mode is ParameterMode.PER_ELEMENT:
            _write_parameter_gradients(store, block, dy, xhat)


def _write_parameter_gradients(
    write: Callable[[View, Vector], None], block: Block, dy: Vector, xhat: Vector
) -> None:
    dscale, dbias = equations.compute_parameter_gradients(dy, xhat)
    if block.gradients.scale is not None:
        write(block.gradients.scale, dscale)
    if block.gradients.bias is not None:
        write(block.gradients.bias, dbias)


def _add_gradient_terms(
    tile: Tile, sums: BlockSums[View], dxhat: Vector, factor: Vector, options: LoopOptions
) -> None:
    """Accumulates the three sums of dxhat. `factor` is xhat or the deviation."""
    # Without centring dx does not use this sum, but it is also a channel's dbias.
    if options.center or options.parameter_mode is ParameterMode.PER_CHANNEL:
        tile.accumulate(sums.dxhat, dxhat)
    tile.accumulate(sums.dxhat_product, dxhat * factor)
    tile.accumulate(sums.abs_dxhat, abs(dxhat))


def _compute_xhat_and_dy(
    tile: Tile,
    block: Block,
    statistics: BlockStatistics[View],
    options: LoopOptions,
    is_fast_path: bool,
) -> tuple[Vector, Vector]:
    """Returns xhat, and the cotangent of y before any activation."""
    inputs = block.inputs
    deviation = forward.compute_deviation(tile, statistics, tile.load(inputs.x), is_fast_path)
    xhat = forward.compute_xhat(tile, statistics, inputs, deviation, options.center)
    dy = tile.load(block.cotangents.y)
    if options.activation:
        gamma = forward.load_gamma(tile, inputs, options)
        y = equations.compute_output(xhat, gamma, forward.load_beta(tile, inputs))
        operations = forward.VECTOR_OPERATIONS
        dy = equations.differentiate_activation(options.activation, y, dy, operations).rounded()
    if inputs.mask is None:
        return xhat, dy
    # A masked element may hold any value, so its xhat may not be finite. If its y overflows, an
    # activation's derivative also turns dy = 0 into NaN. The sums would spread either to every
    # gradient, so such an element is left out.
    are_both_finite = abs(xhat * 0 + dy) < math.inf
    is_used = (tile.load(inputs.mask) > 0) | are_both_finite
    return where(is_used, xhat, 0), where(is_used, dy, 0)


def _reload_xhat_and_dy(
    tile: Tile,
    block: Block,
    statistics: BlockStatistics[View],
    options: LoopOptions,
    is_fast_path: bool,
) -> tuple[Vector, Vector]:
    """Returns the same values as `_compute_xhat_and_dy`, using any dy that has been saved."""
    if block.saved_dy is not None:
        block = block._replace(cotangents=block.cotangents._replace(y=block.saved_dy))
        options = options._replace(activation=None)
    return _compute_xhat_and_dy(tile, block, statistics, options, is_fast_path)


def _compute_summed_dxhat(
    tile: Tile,
    block: Block,
    statistics: BlockStatistics[View],
    dy: Vector,
    options: LoopOptions,
    is_fast_path: bool,
) -> Vector:
    """Returns gamma * dy_prescale * dy, but without gamma if that is per channel."""
    if options.parameter_mode is ParameterMode.PER_CHANNEL:
        factor = tile.create_constant(1)
    else:
        factor = forward.load_gamma(tile, block.inputs, options)
    if not is_fast_path:
        factor *= tile.load(statistics.dy_prescale)
    return factor * dy
