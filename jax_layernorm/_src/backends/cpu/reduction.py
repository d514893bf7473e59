"""Adds up the chunks' partial sums of the parameter gradients: in order, and in float64."""

from typing import NamedTuple

from jax_layernorm._src.backends.cpu.plan import REDUCTION_PIECE_SIZE, Plan, Variant
from jax_layernorm._src.llvm import abi, arrays
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.threads import parallel_for
from jax_layernorm._src.llvm.tracing import Scalar, ceil_div, emit_loop, minimum, to_scalar
from jax_layernorm._src.llvm.vectors import FLOAT64


class Sizes(NamedTuple):
    """None is static, so all variants with the same dtypes share one function."""

    task_count: Scalar
    group_count: Scalar
    chunks_per_group: Scalar
    parameter_count: Scalar


def reduce_partial_sums(
    frame: abi.Struct,
    variant: Variant,
    plan: Plan[Scalar],
    partial_sums: list[Pointer],
    gradients: list[Pointer],
) -> None:
    sizes = Sizes(
        task_count=plan.reduction_task_count,
        group_count=plan.group_count,
        chunks_per_group=plan.chunks_per_group,
        parameter_count=to_scalar(variant.parameter_count),
    )
    parallel_for(frame, sizes.task_count, _reduce_pieces, sizes, partial_sums, gradients)


def _reduce_pieces(
    task: Scalar, sizes: Sizes, partial_sums: list[Pointer], gradients: list[Pointer]
) -> None:
    task_count, group_count, chunks_per_group, parameter_count = sizes
    totals = allocate_stack(REDUCTION_PIECE_SIZE, FLOAT64)
    pieces_per_group = ceil_div(parameter_count, REDUCTION_PIECE_SIZE)
    piece_count = group_count * pieces_per_group
    first_piece = task * piece_count // task_count
    with emit_loop(first_piece, (task + 1) * piece_count // task_count) as piece:
        group = to_scalar(piece) // pieces_per_group
        start = to_scalar(piece) % pieces_per_group * REDUCTION_PIECE_SIZE
        count = minimum(parameter_count - start, REDUCTION_PIECE_SIZE)
        for sums, gradient in zip(partial_sums, gradients, strict=True):
            arrays.zero_array(totals, count)
            with emit_loop(group * chunks_per_group, (group + 1) * chunks_per_group) as chunk:
                arrays.add_array(totals, sums + chunk * parameter_count + start, count)
            arrays.copy_array(gradient + group * parameter_count + start, totals, count)
