"""The backward pass's two loops over a block. It recomputes the statistics from x."""

from jax_layernorm._src.backends.cpu import forward
from jax_layernorm._src.backends.cpu.blocks import Block, Table
from jax_layernorm._src.backends.cpu.forward import Options, Parameters
from jax_layernorm._src.core import equations
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tiles import Tile, View
from jax_layernorm._src.llvm.vectors import Vector, full_like, where

# Five sums of two registers each leave six of AVX2's sixteen for the operands.
TILE_REGISTERS = 2


@subroutine
def accumulate_all_sums(
    block: Block, memory: Pointer, options: Options, is_fast_path: bool
) -> None:
    """The moments and the sums for dx at once, where there is no mask and no activation."""
    table = block.layout.view_table(memory)
    for tile in block.iterate_to_sum(TILE_REGISTERS):
        tile.prefetch(block.cotangents.y, block.prefetch_distance)
        deviation = forward.compute_deviation(tile, table, tile.load(block.inputs.x), is_fast_path)
        gamma = forward.load_gamma(tile, block.inputs, options)
        dxhat = _compute_dxhat(
            tile, table, options, gamma, tile.load(block.cotangents.y), is_fast_path
        )
        forward.add_moments(tile, table, deviation, options.center)
        _add_gradient_terms(tile, table, dxhat, deviation, options)


@subroutine
def accumulate_gradient_sums(
    block: Block, memory: Pointer, options: Options, is_fast_path: bool
) -> None:
    """The sums for dx, once the statistics are known."""
    table = block.layout.view_table(memory)
    for tile in block.iterate_to_sum(TILE_REGISTERS):
        tile.prefetch(block.cotangents.y, block.prefetch_distance)
        xhat, gamma, dy = _load_terms(tile, table, block, options, is_fast_path)
        dxhat = _compute_dxhat(tile, table, options, gamma, dy, is_fast_path)
        _add_gradient_terms(tile, table, dxhat, xhat, options)


@subroutine
def write_gradients(block: Block, memory: Pointer, options: Options, is_fast_path: bool) -> None:
    table = block.layout.view_table(memory)
    gradients = block.gradients
    for tile, target in block.iterate_to_write(TILE_REGISTERS):
        tile.prefetch(block.inputs.x, block.prefetch_distance)
        tile.prefetch(block.cotangents.residual_out, block.prefetch_distance)
        xhat, gamma, dy = _load_terms(tile, table, block, options, is_fast_path)
        dxhat = _compute_dxhat(tile, table, options, gamma, dy, is_fast_path)
        mean_dxhat = tile.load(table.mean_dxhat) if options.center else full_like(dxhat, 0)
        means = [mean_dxhat, tile.load(table.mean_dxhat_xhat)]
        if block.inputs.mask is not None:  # the statistics depend on the selected elements alone
            is_kept = tile.load(block.inputs.mask) > 0
            means = [where(is_kept, mean, 0) for mean in means]
        inner_factor = 1 if is_fast_path else tile.load(table.inner_dx_factor)
        dx = equations.compute_input_gradient(dxhat, xhat, inner_factor, *means)
        dx *= tile.load(table.dx_factor)
        if options.parameters is Parameters.PER_SAMPLE:
            dx *= gamma
        if block.cotangents.residual_out is not None:
            dx += tile.load(block.cotangents.residual_out)
        tile.store(target.gradients.x, dx)

        write = tile.accumulate if options.parameters is Parameters.PER_FEATURE else tile.store
        dscale, dbias = equations.compute_parameter_gradients(dy, xhat)
        if gradients.scale is not None:
            write(gradients.scale, dscale)
        if gradients.bias is not None:
            write(gradients.bias, dbias)


def _add_gradient_terms(
    tile: Tile, table: Table[View], dxhat: Vector, factor: Vector, options: Options
) -> None:
    if options.center or options.parameters is Parameters.PER_SAMPLE:
        tile.accumulate(table.sum_dxhat, dxhat)
    tile.accumulate(table.sum_dxhat_product, dxhat * factor)
    tile.accumulate(table.sum_abs_dxhat, abs(dxhat))


def _load_terms(
    tile: Tile, table: Table[View], block: Block, options: Options, is_fast_path: bool
) -> tuple[Vector, Vector, Vector]:
    """xhat, gamma, and the cotangent of y before the activation."""
    inputs = block.inputs
    deviation = forward.compute_deviation(tile, table, tile.load(inputs.x), is_fast_path)
    xhat = forward.compute_xhat(tile, table, inputs, deviation, options.center)
    gamma = forward.load_gamma(tile, inputs, options)
    dy = tile.load(block.cotangents.y)
    if inputs.mask is not None:  # even a zero in dy would spread a NaN that the mask excludes
        is_usable = (tile.load(inputs.mask) > 0) | (abs(xhat) < float("inf"))
        xhat = where(is_usable, xhat, 0)
        dy = where(is_usable, dy, 0)
    if options.activation:
        y = equations.compute_output(xhat, gamma, forward.load_beta(tile, inputs))
        dy = equations.differentiate_activation(
            options.activation, y, dy, forward.VECTOR_OPERATIONS
        )
    return xhat, gamma, dy


def _compute_dxhat(
    tile: Tile, table: Table[View], options: Options, gamma: Vector, dy: Vector, is_fast_path: bool
) -> Vector:
    if options.parameters is Parameters.PER_SAMPLE:  # gamma multiplies dx instead
        gamma = full_like(gamma, 1)
    return (gamma if is_fast_path else gamma * tile.load(table.dy_prescale)) * dy
