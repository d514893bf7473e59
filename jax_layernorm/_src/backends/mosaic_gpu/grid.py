"""Distributes the tiles of canonical operands over blocks, and sums the parameter gradients."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_layernorm._src.backends.interface import GpuSpec
from jax_layernorm._src.backends.mosaic_gpu.register_tile import Ref, RegisterTile
from jax_layernorm._src.core.operands import AnyRecord, OperandKind, get_full_shape, map_operands

_ACCESS_BYTES = 16  # A thread loads or stores this many bytes in one instruction.
# Each block writes one float32 row of partial sums per parameter, which `_sum_blocks` reads again.
# If a block processes at least this many rows, that traffic is under half the size of a 16-bit x.
_MIN_ROWS_PER_BLOCK = 20


class Kernel(NamedTuple):
    """The code that runs on each tile.

    Attributes:
        name: The name that profilers show.
        process_tile: Takes a RegisterTile, a record of references to the results, and a record of
            references for each record of operands. A per-element reference covers the tile's rows,
            and a parameter's covers its one row. Epsilon is passed by value, and the gradient of
            a parameter as an Accumulator.
        flops_per_element: An estimate, for XLA's scheduler.
    """

    name: str
    process_tile: Callable[..., None]
    flops_per_element: int


class Accumulator(NamedTuple):
    """A block's partial sums for one parameter's gradient: a float32 tile in shared memory."""

    tile: RegisterTile
    smem_ref: Ref
    # The number of leading rows that an earlier tile has already added, if tiles can overlap.
    overlap_row_count: Array | None

    def add(self, register_slice: slice, terms: Array) -> None:
        """Adds `terms` to the partial sums of the features in `register_slice`."""
        if self.overlap_row_count is not None:
            row_indices = self.tile.create_indices(0)[:, register_slice]
            terms = jnp.where(row_indices >= self.overlap_row_count, terms, 0.0)
        ref = self.smem_ref.at[:, register_slice]
        self.tile.store_slice(ref, self.tile.load_slice(ref) + terms)


class Grid(NamedTuple):
    """The division of a call into blocks. `backends/canonical.py` defines groups and heads.

    Each (group, head) pair has `block_count` blocks. Block i processes the pair's tiles i,
    i + block_count, i + 2 * block_count and so on.
    """

    tile: RegisterTile
    row_count: int
    head_count: int
    block_count: int


def map_tiles[Record: AnyRecord](
    kernel: Kernel, gpu: GpuSpec, result_dtypes: Record, *operands: AnyRecord
) -> Record:
    """Launches `kernel` on every tile of the operands.

    Args:
        kernel: The code for one tile.
        gpu: The target, whose size limits the number of blocks.
        result_dtypes: A record with the dtype of each result, and None for those not computed.
        *operands: Records of arrays in canonical shapes.

    Returns:
        A record of results in canonical shapes.
    """
    group_count, row_count, head_count, width, _ = get_full_shape(*jax.tree.leaves(operands))
    elements = _select_kind(OperandKind.ELEMENT, result_dtypes, *operands)
    vector_length = _ACCESS_BYTES // min(jnp.dtype(element).itemsize for element in elements)
    tile = RegisterTile.from_shape(row_count, width, vector_length)
    pair_count = group_count * head_count
    block_count = row_count // tile.shape[0]
    has_sums = bool(_select_kind(OperandKind.PARAMETER, result_dtypes))
    if has_sums:
        block_limit = _get_block_limit(tile, gpu, pair_count * row_count)
        block_count = min(block_count, max(block_limit // pair_count, 1))

    def get_result_type(kind: OperandKind, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        if kind is OperandKind.ELEMENT:
            return jax.ShapeDtypeStruct((group_count, row_count, head_count, width), dtype)
        return jax.ShapeDtypeStruct((group_count, block_count, head_count, width), jnp.float32)

    def get_scratch_type(kind: OperandKind, _: np.dtype) -> object:
        return plgpu.SMEM(tile.shape, jnp.float32) if kind is OperandKind.PARAMETER else None

    result_types = map_operands(get_result_type, result_dtypes)
    flops = kernel.flops_per_element * pair_count * row_count * width
    call = plgpu.kernel(
        partial(_run_block, kernel, Grid(tile, row_count, head_count, block_count)),
        out_type=[result_types],
        scratch_types=[map_operands(get_scratch_type, result_dtypes)],
        grid=(pair_count * block_count,),
        grid_names=("block",),
        kernel_name=kernel.name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        **_get_cost_options(flops, jax.tree.leaves((operands, result_types))),
    )
    results: Record
    (results,) = call(jax.tree.map(lambda operand: operand[..., 0], operands))
    if has_sums:
        results = _sum_blocks(results, result_dtypes)
    return map_operands(lambda _, result: result[..., None], results)


def _run_block(
    kernel: Kernel, grid: Grid, operands: list[AnyRecord], results: AnyRecord, smem_refs: AnyRecord
) -> None:
    """Processes one block's tiles, and then stores its row of partial sums for each parameter."""
    tile, row_count, head_count, block_count = grid
    height = tile.shape[0]
    full_tile_count = row_count // height
    has_partial_tile = row_count % height > 0
    flat_index = lax.axis_index("block")
    index_without_head = lax.div(flat_index, jnp.int32(head_count))
    head = lax.rem(flat_index, jnp.int32(head_count))
    group = lax.div(index_without_head, jnp.int32(block_count))
    block = lax.rem(index_without_head, jnp.int32(block_count))

    def run_step(step: Array) -> None:
        first_new_row = jnp.minimum(block + step * block_count, full_tile_count) * height
        first_row = jnp.minimum(first_new_row, row_count - height)

        def index_operand(kind: OperandKind, ref: Ref, smem_ref: Ref = None) -> object:
            """Narrows a reference to what `kernel.process_tile` takes for this tile."""
            ref = ref.at[group if ref.shape[0] > 1 else 0]
            if kind is OperandKind.ELEMENT:
                return ref.at[pl.ds(first_row, height), head]
            if smem_ref is not None:
                overlap_row_count = first_new_row - first_row if has_partial_tile else None
                return Accumulator(tile, smem_ref, overlap_row_count)
            return ref.at[0, head] if kind is OperandKind.PARAMETER else ref[0, 0, 0]

        result_refs = map_operands(index_operand, results, smem_refs)
        operand_refs = [map_operands(index_operand, record) for record in operands]
        kernel.process_tile(tile, result_refs, *operand_refs)

    for smem_ref in jax.tree.leaves(smem_refs):
        tile.store_slice(smem_ref, tile.apply_layout(jnp.zeros(tile.shape, jnp.float32)))
    step_count = lax.div(full_tile_count - 1 - block, jnp.int32(block_count)) + 1
    if has_partial_tile:
        # The rows after the last full tile get one more tile, which ends at the last row and so
        # overlaps the last full tile. The same block processes both tiles, so that no row is
        # written by two blocks.
        step_count += (block == (full_tile_count - 1) % block_count).astype(jnp.int32)
    pl.loop(jnp.int32(0), step_count)(run_step)
    for smem_ref, result in zip(smem_refs, results, strict=True):
        if smem_ref is not None and result is not None:
            tile.store_rows(result.at[group, block, head], tile.sum_rows(smem_ref))


def _get_block_limit(tile: RegisterTile, gpu: GpuSpec, row_count: int) -> int:
    """Returns the most blocks that a kernel with parameter gradients may launch.

    Each block writes a row of partial sums, so more blocks than the GPU can run at once would only
    add memory traffic. Rows that need more registers per thread allow fewer blocks at once.
    """
    blocks_per_multiprocessor = min(max(96 * tile.threads_per_row // tile.shape[1], 2), 4)
    resident_count = blocks_per_multiprocessor * gpu.multiprocessor_count
    return min(resident_count, max(row_count // _MIN_ROWS_PER_BLOCK, 2 * gpu.multiprocessor_count))


def _sum_blocks[Record: AnyRecord](results: Record, dtypes: Record) -> Record:
    """Adds up the blocks' partial sums of each parameter gradient, and casts it to its dtype.

    A variadic reduction takes one launch, where XLA would launch a kernel for each separate sum.
    """
    partial_sums = _select_kind(OperandKind.PARAMETER, results)
    zeros = [jnp.float32(0)] * len(partial_sums)
    sums = iter(lax.reduce(partial_sums, zeros, partial(jax.tree.map, operator.add), (1,)))

    def finalize_result(kind: OperandKind, result: Array, dtype: np.dtype) -> object:
        return next(sums)[:, None].astype(dtype) if kind is OperandKind.PARAMETER else result

    return map_operands(finalize_result, results, dtypes)


def _select_kind(kind: OperandKind, *records: AnyRecord) -> list[Any]:
    """Returns the operands of `records` that are of the given `kind`."""
    select = partial(map_operands, lambda own_kind, value: value if own_kind is kind else None)
    return jax.tree.leaves([select(record) for record in records])


def _get_cost_options(flops: int, arrays: list[Array]) -> dict[str, Any]:
    """Returns the keyword argument that tells XLA a kernel's cost, which JAX 0.11 lacks."""
    byte_count = sum(array.size * array.dtype.itemsize for array in arrays)
    cost = pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=byte_count)
    return {"cost_estimate": cost} if jax.__version_info__ >= (0, 12) else {}
