"""The forward pass's two loops over a block: one sums, and the other writes while it is in cache.

On the *fast path* the block's prescales are all 1 and its shifts 0, so the loops leave them out.
That changes no bits.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp

from jax_layernorm._src.backends.cpu.blocks import Block, Table
from jax_layernorm._src.core import equations
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.llvm import formats
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tiles import Tile, View
from jax_layernorm._src.llvm.vectors import Vector, exp, full, full_like, where

TILE_REGISTERS = 4


class Parameters(enum.Enum):
    """What scale and bias have one value for."""

    PER_FEATURE = enum.auto()  # of a group's head, so their gradients are sums over the samples
    PER_ELEMENT = enum.auto()  # each sample has its own
    PER_SAMPLE = enum.auto()  # so their gradients are among the sums that dx needs


class Options(NamedTuple):
    """What the loops need to know of the call."""

    center: bool
    scale_offset: float
    activation: str | None
    parameters: Parameters


@subroutine
def accumulate_moments(block: Block, memory: Pointer, center: bool, is_fast_path: bool) -> None:
    table = block.layout.view_table(memory)
    for tile in block.iterate_to_sum(TILE_REGISTERS):
        tile.prefetch(block.inputs.residual, block.prefetch_distance)
        deviation = compute_deviation(tile, table, load_x(tile, block.inputs), is_fast_path)
        if block.inputs.mask is not None:
            is_kept = tile.load(block.inputs.mask) > 0
            deviation = where(is_kept, deviation, 0)
            tile.accumulate(table.kept_count, where(is_kept, full_like(deviation, 1), 0))
        add_moments(tile, table, deviation, center)


@subroutine
def write_outputs(block: Block, memory: Pointer, options: Options, is_fast_path: bool) -> None:
    table = block.layout.view_table(memory)
    inputs = block.inputs
    for tile, target in block.iterate_to_write(TILE_REGISTERS):
        tile.prefetch(inputs.x, block.prefetch_distance)
        x = load_x(tile, inputs)
        deviation = compute_deviation(tile, table, x, is_fast_path)
        xhat = compute_xhat(tile, table, inputs, deviation, options.center)
        y = equations.compute_output(
            xhat, load_gamma(tile, inputs, options), load_beta(tile, inputs)
        )
        if options.activation:
            y = equations.apply_activation(options.activation, y, VECTOR_OPERATIONS)
        if target.outputs.residual_out is not None:
            tile.store(target.outputs.residual_out, x)
        tile.store(target.outputs.y, y)


def add_moments(tile: Tile, table: Table[View], deviation: Vector, center: bool) -> None:
    if center:  # otherwise the sum stays zero, and so does the mean
        tile.accumulate(table.sum_deviation, deviation)
    tile.accumulate(table.sum_squares, deviation * deviation)


def load_x(tile: Tile, inputs: Inputs[View]) -> Vector:
    """With a residual, this is the sum, rounded as it is returned."""
    x = tile.load(inputs.x)
    if inputs.residual is None:
        return x
    dtype = jnp.promote_types(inputs.x.pointer.dtype, inputs.residual.pointer.dtype)
    return formats.round_to(x + tile.load(inputs.residual), dtype)


def load_gamma(tile: Tile, inputs: Inputs[View], options: Options) -> Vector:
    if inputs.scale is None:
        return full(1, tile.lanes, tile.dtype)
    gamma: Vector = equations.compute_gamma(tile.load(inputs.scale), options.scale_offset)
    return gamma


def load_beta(tile: Tile, inputs: Inputs[View]) -> Vector:
    return full(-0.0, tile.lanes, tile.dtype) if inputs.bias is None else tile.load(inputs.bias)


def compute_deviation(tile: Tile, table: Table[View], x: Vector, is_fast_path: bool) -> Vector:
    if is_fast_path:
        return x
    return x * tile.load(table.prescale) - tile.load(table.shift)


def compute_xhat(
    tile: Tile, table: Table[View], inputs: Inputs[View], deviation: Vector, center: bool
) -> Vector:
    mean = tile.load(table.mean) if center else 0
    rstd = tile.load(table.rstd)
    xhat: Vector = equations.standardize(deviation, mean, rstd)
    if inputs.mask is None:
        return xhat
    # rstd is 0 in a sample of which the mask selects nothing, and 0 * inf would be NaN.
    return where(rstd.equals(0), full_like(xhat, 0), xhat)


def compute_sigmoid(y: Vector) -> Vector:
    return 1 / (1 + exp(-y))


VECTOR_OPERATIONS = equations.Operations(where, full_like, compute_sigmoid)
