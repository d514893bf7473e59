"""Sums a block, and repeats that with adjusted prescales and shifts until its table is final."""

import enum
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jax_layernorm._src.backends.cpu import backward, forward, table
from jax_layernorm._src.backends.cpu.blocks import TABLE_SIZE, Block, split_table
from jax_layernorm._src.backends.cpu.plan import Variant
from jax_layernorm._src.core.operands import Inputs, Outputs
from jax_layernorm._src.llvm import arrays, tiles
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.tracing import (
    Index,
    Scalar,
    Variable,
    emit_if_else,
    emit_repeat,
    to_scalar,
)
from jax_layernorm._src.llvm.vectors import FLOAT64

# A huge constant sample takes seven attempts. Only one whose squares all underflow, far below
# epsilon, uses them up, and by then its shift changes by rounding errors alone.
_MAX_ATTEMPTS = 16
# dy_prescale overshoots where a large gamma meets a zero in dy, so the last attempts only lower it.
_MAX_GROWING_ATTEMPTS = _MAX_ATTEMPTS - 3
# A few features often have a large mean by chance. Up to 8 have little rounding error to amplify,
# so they get a higher limit on mean**2 / variance. Up to 5 also start shifted by the first of them,
# which keeps that ratio below their number.
_MAX_OFFSET_RATIO = 4
_MAX_FEW_FEATURES = 8
_MAX_SHIFTED_FEATURES = 5


class Sums(enum.Flag):
    """What one loop over a block accumulates."""

    MOMENTS = enum.auto()
    GRADIENT = enum.auto()


class Workspace(NamedTuple):
    memory: Pointer  # of the table
    epsilon: Pointer
    # If given, an earlier parallel loop has left each segment's first sums here.
    saved_sums: Pointer | None = None


def compute_statistics(variant: Variant, block: Block, workspace: Workspace) -> Index:
    """Fills in the table. Returns whether the block stayed on the fast path."""
    is_fast_path: Index = reset_table(variant, block, workspace.memory)
    for sums in get_stages(variant, block):
        is_fast_path = _converge(variant, block, workspace, sums, is_fast_path)
        workspace = workspace._replace(saved_sums=None)
    return is_fast_path


def get_stages(variant: Variant, block: Block) -> list[Sums]:
    if block.cotangents.y is None:
        return [Sums.MOMENTS]
    if variant.options.activation or block.inputs.mask is not None:  # dxhat depends on xhat
        return [Sums.MOMENTS, Sums.GRADIENT]
    return [Sums.MOMENTS | Sums.GRADIENT]


def reset_table(variant: Variant, block: Block, memory: Pointer) -> bool:
    """Returns whether the block starts on the fast path."""
    table.reset_scaling(memory, to_scalar(block.sample_count))
    can_start_shifted = block.layout.feature_count <= _MAX_SHIFTED_FEATURES
    if can_start_shifted and variant.options.center and block.inputs.mask is None:
        _shift_by_first_feature(_select_moment_operands(block), memory)
        return False
    return variant.has_fast_path


@subroutine
def _shift_by_first_feature(block: Block, memory: Pointer) -> None:
    shift = block.layout.view_table(memory).shift
    first_feature = block._replace(layout=block.layout._replace(feature_count=1), feature_count=1)
    for tile in tiles.iterate_by_line(first_feature.matrix, 1):
        tile.store(shift, forward.load_x(tile, block.inputs))


def _converge(
    variant: Variant, block: Block, workspace: Workspace, sums: Sums, starts_fast: Index
) -> Index:
    """Returns whether the block is still on the fast path."""
    has_fast_path = starts_fast is not False
    attempt = Variable(to_scalar(0))
    with emit_repeat() as break_if:
        is_first_attempt = attempt.get().equals(0)
        is_fast_path = has_fast_path and is_first_attempt & starts_fast
        _accumulate_block(variant, block, workspace, sums, is_fast_path, is_first_attempt)
        is_final = _finalize(variant, block, workspace, sums, attempt.get())
        attempt.set(attempt.get() + 1)
        break_if(is_final | (attempt.get() >= _MAX_ATTEMPTS))
    return is_fast_path


def _accumulate_block(
    variant: Variant,
    block: Block,
    workspace: Workspace,
    sums: Sums,
    is_fast_path: Index,
    is_first_attempt: Scalar,
) -> None:
    """Sums the segments one by one, and adds up their sums in float64."""
    layout = block.layout
    if layout.segment_count == 1:
        accumulate_segment(variant, block, workspace.memory, sums, is_fast_path)
        return
    count = to_scalar(variant.padded_block_size)
    fields = get_sum_fields(block, workspace.memory, sums)
    totals = get_sum_fields(block, allocate_stack(TABLE_SIZE, FLOAT64), sums)
    for total in totals:
        arrays.zero_array(total, count)

    def add_to_totals(terms: Sequence[Pointer]) -> None:
        for total, term in zip(totals, terms, strict=False):
            arrays.add_array(total, term, count)

    def add_saved_sums(saved_sums: Pointer, feature: Index) -> None:
        add_to_totals(get_saved_fields(variant, saved_sums, feature))

    def add_computed_sums(segment: Block) -> None:
        accumulate_segment(variant, segment, workspace.memory, sums, is_fast_path)
        add_to_totals(fields)

    for feature, segment in block.iterate_segments(0, layout.feature_count):
        if workspace.saved_sums is None:
            add_computed_sums(segment)
        else:
            emit_if_else(
                is_first_attempt,
                partial(add_saved_sums, workspace.saved_sums, feature),
                partial(add_computed_sums, segment),
            )
    for field, total in zip(fields, totals, strict=True):
        arrays.copy_array(field, total, count)


def accumulate_segment(
    variant: Variant, segment: Block, memory: Pointer, sums: Sums, is_fast_path: Index
) -> None:
    """Sets the table's sums to those of one segment."""
    table.reset_sums(memory, to_scalar(segment.sample_count), _get_sum_names(segment, sums))
    segment = segment._replace(outputs=Outputs(), gradients=Inputs(), stage_size=0)

    def accumulate(is_fast: bool) -> None:
        if sums == Sums.MOMENTS:
            forward.accumulate_moments(
                _select_moment_operands(segment), memory, variant.options.center, is_fast
            )
        elif sums == Sums.GRADIENT:
            backward.accumulate_gradient_sums(segment, memory, variant.options, is_fast)
        else:
            backward.accumulate_all_sums(segment, memory, variant.options, is_fast)

    emit_if_else(is_fast_path, lambda: accumulate(is_fast=True), lambda: accumulate(is_fast=False))


def _finalize(
    variant: Variant, block: Block, workspace: Workspace, sums: Sums, attempt: Scalar
) -> Scalar:
    feature_count = block.layout.feature_count
    is_masked = block.inputs.mask is not None
    normalization = table.Normalization(workspace.epsilon, to_scalar(feature_count), is_masked)
    arguments = (workspace.memory, to_scalar(block.sample_count), normalization)
    is_final = to_scalar(True)
    if Sums.MOMENTS in sums:
        has_few_features = feature_count <= _MAX_FEW_FEATURES
        max_offset_ratio = _MAX_FEW_FEATURES if has_few_features else _MAX_OFFSET_RATIO
        is_final &= table.finalize_statistics(*arguments, max_offset_ratio)
    if Sums.GRADIENT in sums:
        degrees_of_freedom = 2 if is_masked else min(2, feature_count - variant.options.center)
        may_grow = attempt < _MAX_GROWING_ATTEMPTS
        is_product_with_xhat = sums == Sums.GRADIENT
        is_final &= table.finalize_gradient(
            *arguments, is_product_with_xhat, degrees_of_freedom, may_grow
        )
    return is_final


def _get_sum_names(block: Block, sums: Sums) -> tuple[str, ...]:
    names = []
    if Sums.MOMENTS in sums:
        names += ["sum_deviation", "sum_squares"]
        if block.inputs.mask is not None:
            names += ["kept_count"]
    if Sums.GRADIENT in sums:
        names += ["sum_dxhat", "sum_dxhat_product", "sum_abs_dxhat"]
    return tuple(names)


def get_sum_fields(block: Block, memory: Pointer, sums: Sums) -> list[Pointer]:
    fields = split_table(memory)
    return [getattr(fields, name) for name in _get_sum_names(block, sums)]


def get_saved_fields(variant: Variant, saved_sums: Pointer, feature: Index) -> list[Pointer]:
    """Where the sums of the segment that starts at `feature` are saved."""
    start = saved_sums + feature // variant.layout.segment_size * variant.saved_sums_size
    offsets = range(0, variant.saved_sums_size, variant.padded_block_size)
    return [start + offset for offset in offsets]


def _select_moment_operands(block: Block) -> Block:
    """Without the other operands, more variants share a subroutine."""
    inputs = block.inputs._replace(scale=None, bias=None)
    distance = 0 if inputs.residual is None else block.prefetch_distance
    return Block(
        block.layout, block.sample_count, block.feature_count, inputs, prefetch_distance=distance
    )
