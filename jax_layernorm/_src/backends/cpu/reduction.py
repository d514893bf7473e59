"""Adds the chunks' partial sums of dscale and dbias, in order and in float64."""

from typing import NamedTuple

import jax

from jax_layernorm._src.backends.cpu.addressing import KernelCall
from jax_layernorm._src.backends.cpu.schedule import REDUCTION_PIECE_SIZE
from jax_layernorm._src.llvm import abi, arrays
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.threads import parallel_for
from jax_layernorm._src.llvm.tracing import Scalar, ceil_div, emit_loop, minimum, to_scalar
from jax_layernorm._src.llvm.vectors import FLOAT64


class ReductionSizes(NamedTuple):
    """All fields are run-time values, so one compiled function serves every shape."""

    task_count: Scalar
    group_count: Scalar
    chunks_per_group: Scalar
    parameter_count: Scalar  # in one group


def reduce_partial_sums(frame: abi.Struct, call: KernelCall) -> None:
    """Writes the call's dscale and dbias from its partial sums."""
    schedule = call.schedule
    sizes = ReductionSizes(
        task_count=schedule.reduction_task_count,
        group_count=schedule.group_count,
        chunks_per_group=schedule.chunks_per_group,
        parameter_count=call.parameter_count,
    )
    partial_sums = jax.tree.leaves(call.results.partial_sums)
    gradients = jax.tree.leaves((call.results.gradients.scale, call.results.gradients.bias))
    parallel_for(frame, sizes.task_count, _reduce_pieces, sizes, partial_sums, gradients)


def _reduce_pieces(
    task: Scalar, sizes: ReductionSizes, partial_sums: list[Pointer], gradients: list[Pointer]
) -> None:
    """Reduces the pieces of `task`. A piece is a run of one group's parameters that fits in L1."""
    task_count, group_count, chunks_per_group, parameter_count = sizes
    totals = allocate_stack(REDUCTION_PIECE_SIZE, FLOAT64)
    pieces_per_group = ceil_div(parameter_count, REDUCTION_PIECE_SIZE)
    piece_count = group_count * pieces_per_group
    first_piece = task * piece_count // task_count
    stop_piece = (task + 1) * piece_count // task_count
    with emit_loop(first_piece, stop_piece) as piece:
        group = to_scalar(piece) // pieces_per_group
        start = to_scalar(piece) % pieces_per_group * REDUCTION_PIECE_SIZE
        count = minimum(parameter_count - start, REDUCTION_PIECE_SIZE)
        for sums, gradient in zip(partial_sums, gradients, strict=True):
            arrays.zero_array(totals, count)
            with emit_loop(group * chunks_per_group, (group + 1) * chunks_per_group) as chunk:
                arrays.add_array(totals, sums + chunk * parameter_count + start, count)
            arrays.copy_array(gradient + group * parameter_count + start, totals, count)
