"""The forward pass's two loops over a block: one sums x, and the other writes y.

Each loop is compiled twice. The version for the *fast path* assumes that all prescales are 1 and
all shifts are 0, and leaves them out. Both versions give the same bits.
"""

import jax
import jax.numpy as jnp

from jax_layernorm._src.backends.cpu.block_statistics import (
    BlockStatistics,
    BlockSums,
    StatisticsBuffer,
)
from jax_layernorm._src.backends.cpu.blocks import Block
from jax_layernorm._src.backends.cpu.options import LoopOptions
from jax_layernorm._src.core import equations
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.llvm import formats
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.sigmoid import compute_sigmoid
from jax_layernorm._src.llvm.tiles import Tile, View
from jax_layernorm._src.llvm.vectors import Vector, full_like, where

TILE_REGISTERS = 4
VECTOR_OPERATIONS = equations.Operations(where, full_like, compute_sigmoid)


@subroutine
def accumulate_moments(
    block: Block,
    buffer: StatisticsBuffer,
    sum_arrays: BlockSums[Pointer],
    options: LoopOptions,
    is_fast_path: bool,
) -> None:
    """Adds each sample's deviations, their squares and any count of kept elements to its sums."""
    statistics = view_statistics(block, buffer)
    sums = view_sums(block, sum_arrays)
    for tile in block.iterate_to_sum(TILE_REGISTERS):
        tile.prefetch(block.inputs.residual, block.prefetch_distance)
        deviation = compute_deviation(tile, statistics, load_x(tile, block.inputs), is_fast_path)
        if block.inputs.mask is not None:
            is_kept = tile.load(block.inputs.mask) > 0
            deviation = where(is_kept, deviation, 0)
            tile.accumulate(sums.kept_count, where(is_kept, tile.create_constant(1), 0))
        add_moments(tile, sums, deviation, options.center)


@subroutine
def write_outputs(
    block: Block, buffer: StatisticsBuffer, options: LoopOptions, is_fast_path: bool
) -> None:
    """Writes y, and x + residual if there is a residual."""
    statistics = view_statistics(block, buffer)
    inputs = block.inputs
    for tile, target in block.iterate_to_write(TILE_REGISTERS):
        tile.prefetch(inputs.x, block.prefetch_distance)
        x = load_x(tile, inputs)
        deviation = compute_deviation(tile, statistics, x, is_fast_path)
        xhat = compute_xhat(tile, statistics, inputs, deviation, options.center)
        gamma = load_gamma(tile, inputs, options)
        y = equations.compute_output(xhat, gamma, load_beta(tile, inputs))
        if options.activation:
            y = equations.apply_activation(options.activation, y, VECTOR_OPERATIONS)
        if target.outputs.residual_out is not None:
            tile.store(target.outputs.residual_out, x)
        tile.store(target.outputs.y, y)


def view_statistics(block: Block, buffer: StatisticsBuffer) -> BlockStatistics[View]:
    return BlockStatistics(*map(block.layout.view_padded_samples, buffer.get_fields()))


def view_sums(block: Block, sum_arrays: BlockSums[Pointer]) -> BlockSums[View]:
    sums: BlockSums[View] = jax.tree.map(block.layout.view_padded_samples, sum_arrays)
    return sums


def add_moments(tile: Tile, sums: BlockSums[View], deviation: Vector, center: bool) -> None:
    if center:  # Otherwise this sum stays zero, and so does the mean.
        tile.accumulate(sums.deviation, deviation)
    tile.accumulate(sums.squared_deviation, deviation * deviation)


def load_x(tile: Tile, inputs: Inputs[View]) -> Vector:
    """Loads x. With a residual, returns x + residual, rounded to the dtype of `residual_out`."""
    x = tile.load(inputs.x)
    if inputs.residual is None:
        return x
    dtype = jnp.promote_types(inputs.x.pointer.dtype, inputs.residual.pointer.dtype)
    return formats.round_to(x + tile.load(inputs.residual), dtype)


def load_gamma(tile: Tile, inputs: Inputs[View], options: LoopOptions) -> Vector:
    if inputs.scale is None:
        return tile.create_constant(1)
    gamma: Vector = equations.compute_gamma(tile.load(inputs.scale), options.scale_offset)
    return gamma


def load_beta(tile: Tile, inputs: Inputs[View]) -> Vector:
    # Adding -0.0 changes no value, so LLVM deletes the addition.
    return tile.create_constant(-0.0) if inputs.bias is None else tile.load(inputs.bias)


def compute_deviation(
    tile: Tile, statistics: BlockStatistics[View], x: Vector, is_fast_path: bool
) -> Vector:
    if is_fast_path:
        return x
    return x * tile.load(statistics.prescale) - tile.load(statistics.shift)


def compute_xhat(
    tile: Tile,
    statistics: BlockStatistics[View],
    inputs: Inputs[View],
    deviation: Vector,
    center: bool,
) -> Vector:
    mean = tile.load(statistics.mean) if center else 0
    rstd = tile.load(statistics.prescaled_rstd)
    xhat: Vector = equations.standardize(deviation, mean, rstd)
    if inputs.mask is None:
        return xhat
    # A fully masked sample has rstd = 0. Its xhat must be 0 even where x is infinite or NaN.
    return where(rstd.equals(0), full_like(xhat, 0), xhat)
