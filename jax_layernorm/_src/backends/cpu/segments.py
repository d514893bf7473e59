"""Runs a loop over a block one segment at a time, on several threads if the schedule says so.

A *segment* is a run of features that is short enough to be summed accurately in the compute dtype.
Each segment's sums are saved apart, and are then added in order in float64. A *part* is the run of
segments that one thread takes. The number of parts therefore has no effect on the bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jax_layernorm._src.backends.cpu.block_statistics import (
    BlockSums,
    StatisticsBuffer,
    iterate_registers,
)
from jax_layernorm._src.backends.cpu.blocks import Block
from jax_layernorm._src.backends.cpu.options import LoopOptions
from jax_layernorm._src.llvm import abi
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer, emit_fence
from jax_layernorm._src.llvm.threads import parallel_for
from jax_layernorm._src.llvm.tracing import (
    Index,
    Scalar,
    Variable,
    emit_if,
    emit_if_else,
    emit_loop,
    to_scalar,
)
from jax_layernorm._src.llvm.vectors import FLOAT64, full

# A SumLoop is one of the `accumulate_*` functions of forward.py and backward.py.
type SumLoop = Callable[[Block, StatisticsBuffer, BlockSums[Pointer], LoopOptions, bool], object]


class Segmentation(NamedTuple):
    """How a block is split into segments, and where their sums are saved."""

    frame_address: Scalar  # XLA's call frame, which gives access to its thread pool
    segment_count: Scalar
    part_count: Scalar
    saved_sums: Pointer
    pitch: Scalar  # the distance between two arrays of saved sums, in elements

    def get_saved_sums(self, segment: Index, like: BlockSums[Pointer]) -> BlockSums[Pointer]:
        """Returns the arrays for the sums of `segment`, with the fields and the dtype of `like`."""
        arrays, structure = jax.tree.flatten(like)
        start = Pointer(self.saved_sums.ir, arrays[0].dtype) + segment * len(arrays) * self.pitch
        saved_arrays = [start + index * self.pitch for index in range(len(arrays))]
        saved_sums: BlockSums[Pointer] = jax.tree.unflatten(structure, saved_arrays)
        return saved_sums


class Summation(NamedTuple):
    """A loop that accumulates sums, with all its arguments but the block."""

    loop: SumLoop
    buffer: StatisticsBuffer
    sum_arrays: BlockSums[Pointer]
    options: LoopOptions
    is_fast_path: Index


def sum_block(block: Block, segmentation: Segmentation | None, summation: Summation) -> None:
    """Sets `summation.sum_arrays` to the sums of `block`, which may have no segmentation."""
    if segmentation is None:
        _sum_features(block, summation)
        return
    for_each_segment(block, segmentation, _save_segment_sums, segmentation, summation)
    _add_saved_sums(summation.sum_arrays, segmentation, to_scalar(block.sample_count))


def for_each_segment(
    block: Block, segmentation: Segmentation, body: Callable[..., None], *arguments: object
) -> None:
    """Calls `body(segment, index, *arguments)` for each segment of `block`, in any order."""
    frame = abi.Struct(segmentation.frame_address, abi.CallFrame)
    counts = (segmentation.segment_count, segmentation.part_count)
    parallel_for(frame, segmentation.part_count, _run_part, block, *counts, body, arguments)


def _run_part(
    part: Scalar,
    block: Block,
    segment_count: Scalar,
    part_count: Scalar,
    body: Callable[..., None],
    arguments: tuple[object, ...],
) -> None:
    start = part * segment_count // part_count
    stop = (part + 1) * segment_count // part_count
    with emit_loop(start, stop) as index:
        body(block.get_segment(index), index, *arguments)
    with emit_if(part_count > 1):
        # The task's final fence may run on another thread, so this thread completes its own
        # streaming stores here.
        emit_fence()


def _save_segment_sums(
    segment: Block, index: Index, segmentation: Segmentation, summation: Summation
) -> None:
    saved_sums = segmentation.get_saved_sums(index, like=summation.sum_arrays)
    _sum_features(segment, summation._replace(sum_arrays=saved_sums))


def _sum_features(block: Block, summation: Summation) -> None:
    loop, buffer, sum_arrays, options, is_fast_path = summation
    _zero_sums(jax.tree.leaves(sum_arrays), to_scalar(block.sample_count))
    emit_if_else(
        is_fast_path,
        lambda: loop(block, buffer, sum_arrays, options, True),
        lambda: loop(block, buffer, sum_arrays, options, False),
    )


@subroutine
def _zero_sums(arrays: list[Pointer], sample_count: Scalar) -> None:
    for register in iterate_registers(sample_count, arrays[0].dtype):
        for array in arrays:
            register.store(array, full(0, register.is_inside.lanes, array.dtype))


@subroutine
def _add_saved_sums(
    sum_arrays: BlockSums[Pointer], segmentation: Segmentation, sample_count: Scalar
) -> None:
    """Sets `sum_arrays` to the totals of the segments' saved sums."""
    arrays = jax.tree.leaves(sum_arrays)
    for register in iterate_registers(sample_count, arrays[0].dtype):
        totals = [Variable(full(0, register.is_inside.lanes, FLOAT64)) for _ in arrays]
        with emit_loop(0, segmentation.segment_count) as segment:
            saved_sums = register.load(segmentation.get_saved_sums(segment, like=sum_arrays))
            for total, term in zip(totals, jax.tree.leaves(saved_sums), strict=True):
                total.set(total.get() + term.astype(FLOAT64))
        for array, total in zip(arrays, totals, strict=True):
            register.store(array, total.get())
