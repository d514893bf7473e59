"""How a call is divided into work.

A *block* is a run of samples that is summed and then written while it is still in cache, a
*segment* of its features at a time. A *chunk* is a run of blocks that add into one partial sum of
the parameter gradients. Only shapes and dtypes decide these three, and they decide the bits.

A *task* is a run of chunks, and is what a thread takes. If that would leave threads idle, a task
takes only a *part* of the segments.
"""

import enum
import math
import os
from typing import NamedTuple

import jax

from jax_layernorm._src.backends.cpu.blocks import MAX_BLOCK_SIZE, TABLE_SIZE, Layout
from jax_layernorm._src.backends.cpu.forward import Options, Parameters
from jax_layernorm._src.core.operands import Inputs, NormConfig, Outputs, Shaped, get_full_shape
from jax_layernorm._src.llvm import host, tiles
from jax_layernorm._src.llvm.tracing import ceil_div

# Sizes in bytes. They follow from cache sizes and costs that current processors share.
_ROW_BLOCK_BYTES = 8 << 10  # stays in L1 with its results, its sums and the prefetched next block
_MAX_ROW_BLOCK_BYTES = 16 << 10
_COLUMN_BLOCK_BYTES = 2 << 20  # stays in L2, or near it
_MAX_PREFETCHED_BYTES = 256 << 10  # a next block that does not evict the present one
_MIN_COLUMN_RUN_BYTES = 512  # threads that write shorter runs contend for cache lines
_MIN_TASK_BYTES = 64 << 10  # far outweighs claiming the task
_MIN_PARALLEL_BYTES = 512 << 10  # outweighs waking a thread
_MIN_HUGE_PAGE_BYTES = 4 << 20  # always covers a whole huge page
_MIN_PREFETCH_BYTES = 8 << 20  # is unlikely to be in a cache
_LAST_LEVEL_CACHE_BYTES = 24 << 20  # a typical share

# Below so many elements, a specialised loop saves too little to be worth compiling.
MIN_SPECIALIZED_SIZE = 8192
_MIN_CHUNK_TERMS = 16  # fewer cost more to zero and to reduce than to accumulate
_MAX_CHUNK_TERMS = 1024  # more would drift in float32
_MAX_SUM_COUNT = 5  # per sample, in one loop
REDUCTION_PIECE_SIZE = 512  # parameters whose partial sums are added up at a time


class Stores(enum.Enum):
    """How results of x's size reach memory."""

    CACHED = enum.auto()
    STREAMED = enum.auto()  # past the caches, which needs lines that fill whole cache lines
    STAGED = enum.auto()  # to the stack, and streamed from there


class Variant(NamedTuple):
    """What a kernel is compiled for, with the dtypes of the operands present."""

    layout: Layout
    options: Options
    head_count: int
    shares_statistics: bool  # all groups normalise the same samples, as an ensemble does
    block_size: int  # samples
    has_fast_path: bool
    prefetch_distance: int
    stores: Stores
    requests_huge_pages: bool
    parameter_period: int  # if not 0, the parameters repeat after so many features
    has_parts: bool = False

    @property
    def parameters_per_head(self) -> int:
        """Periodic ones are stored for one segment, at any phase."""
        if self.parameter_period:
            return self.parameter_period + self.layout.segment_size
        return self.layout.feature_count

    @property
    def parameter_count(self) -> int:
        """Of one group."""
        return self.head_count * self.parameters_per_head

    @property
    def blocks_per_slab(self) -> int:
        """A slab is one (features, columns) matrix."""
        return ceil_div(self.layout.column_count, self.block_size)

    @property
    def padded_block_size(self) -> int:
        return _round_up(self.block_size, host.get_register_lanes(self.layout.dtype))

    @property
    def stage_size(self) -> int:
        segment_size = min(self.layout.feature_count, self.layout.segment_size)
        return self.block_size * segment_size if self.stores is Stores.STAGED else 0

    @property
    def saved_sums_size(self) -> int:
        return _MAX_SUM_COUNT * self.padded_block_size

    @property
    def scratch_size(self) -> int:
        """What a block keeps between parallel loops: its table, and each segment's sums."""
        return TABLE_SIZE + self.layout.segment_count * self.saved_sums_size


class Plan[T](NamedTuple):
    """What a kernel is told at run time, so that it serves any batch size."""

    group_count: T
    samples_per_group: T
    x_group_stride: T  # 0 if the groups share it
    epsilon_group_stride: T
    blocks_per_group: T
    blocks_per_chunk: T
    chunks_per_group: T
    chunks_per_task: T
    task_count: T
    part_count: T
    features_per_part: T
    reduction_task_count: T


class CallShapes(NamedTuple):
    """The operands and the results, in canonical shapes."""

    config: NormConfig
    inputs: Inputs[jax.Array]
    cotangents: Outputs[jax.Array]
    outputs: Outputs[Shaped]
    gradients: Inputs[Shaped]
    parameter_period: int  # in features, or 0 if each has to be stored

    @property
    def buffers(self) -> list[Shaped]:
        return jax.tree.leaves((self.inputs, self.cotangents, self.outputs, self.gradients))

    @property
    def large_operands(self) -> list[Shaped]:
        """Those with a value per element."""
        inputs = self.inputs
        return jax.tree.leaves((inputs.x, inputs.residual, inputs.mask, self.cotangents))

    @property
    def shape(self) -> tuple[int, ...]:
        return get_full_shape(*self.buffers)

    @property
    def sample_bytes(self) -> int:
        """What is read for one sample."""
        return self.shape[3] * sum(operand.dtype.itemsize for operand in self.large_operands)


def plan_call(call: CallShapes) -> tuple[Variant, Plan[int]]:
    variant = _select_variant(call)
    plan = _divide_work(call, variant)
    return variant._replace(has_parts=plan.part_count > 1), plan


def _select_variant(call: CallShapes) -> Variant:
    config = call.config
    x = call.inputs.x
    group_count, _, head_count, feature_count, column_count = call.shape
    size = math.prod(call.shape)
    layout = Layout(feature_count, column_count, call.inputs.epsilon.dtype)
    footprint = sum(buffer.size * buffer.dtype.itemsize for buffer in call.buffers)
    large_results = jax.tree.leaves((call.outputs, call.gradients.x))
    stores = _select_stores(layout, large_results, footprint, config)
    sample_bytes = call.sample_bytes
    if layout.is_columns:
        block_size = _select_column_count(layout, sample_bytes, x.dtype.itemsize)
    else:
        block_size = _select_row_count(layout, sample_bytes, stores)

    parameters = _select_parameters(call, layout)
    is_periodic = parameters is Parameters.PER_FEATURE and _has_short_period(call, layout)
    groups_share_inputs = x.shape[0] == call.inputs.epsilon.size == 1 < group_count
    return Variant(
        layout=layout,
        options=Options(config.center, config.scale_offset, config.activation, parameters),
        head_count=head_count,
        shares_statistics=groups_share_inputs and len(call.large_operands) == 1,
        block_size=block_size,
        has_fast_path=size >= MIN_SPECIALIZED_SIZE,
        prefetch_distance=_select_prefetch_distance(layout, block_size, sample_bytes, footprint),
        stores=stores,
        requests_huge_pages=size * x.dtype.itemsize >= _MIN_HUGE_PAGE_BYTES,
        parameter_period=call.parameter_period if is_periodic else 0,
    )


def _select_parameters(call: CallShapes, layout: Layout) -> Parameters:
    inputs = call.inputs
    parameters = jax.tree.leaves((inputs.scale, inputs.bias, call.gradients.bias))
    if any(parameter.shape[3] < layout.feature_count for parameter in parameters):
        return Parameters.PER_SAMPLE
    # A group of one sample would be a block of its own. As rows of one group, they share blocks.
    size = math.prod(call.shape)
    has_one_sample_per_group = size == len(inputs.x) * layout.feature_count
    can_merge_groups = has_one_sample_per_group and inputs.epsilon.size == 1
    if can_merge_groups and size >= MIN_SPECIALIZED_SIZE and not _has_short_period(call, layout):
        return Parameters.PER_ELEMENT
    return Parameters.PER_FEATURE


def _has_short_period(call: CallShapes, layout: Layout) -> bool:
    """Whether storing the parameters for one segment saves at least half of them."""
    if layout.is_columns or not call.parameter_period:
        return False
    return 2 * (call.parameter_period + layout.segment_size) <= layout.feature_count


def _divide_work(call: CallShapes, variant: Variant) -> Plan[int]:
    x = call.inputs.x
    group_count, row_count, head_count, feature_count, column_count = call.shape
    sample_count = group_count * row_count * head_count * column_count
    parameters = variant.options.parameters
    if parameters is Parameters.PER_ELEMENT:
        group_count = 1
    samples_per_group = sample_count // group_count
    has_parameter_gradients = call.gradients.scale is not None or call.gradients.bias is not None
    has_partial_sums = has_parameter_gradients and parameters is Parameters.PER_FEATURE
    if variant.layout.is_columns:
        blocks_per_group = row_count * variant.blocks_per_slab
    else:
        blocks_per_group = ceil_div(samples_per_group, variant.block_size)

    moved_bytes = sample_count * (call.sample_bytes + feature_count * x.dtype.itemsize)
    task_bytes = select_task_bytes(moved_bytes, x.dtype.itemsize)
    block_bytes = min(variant.block_size, samples_per_group) * call.sample_bytes
    blocks_per_task = ceil_div(task_bytes, block_bytes)

    blocks_per_chunk = 1 if variant.shares_statistics else blocks_per_task
    if has_partial_sums:
        blocks_per_chunk = _select_blocks_per_chunk(variant, sample_count, blocks_per_task)
    chunks_per_group = ceil_div(blocks_per_group, blocks_per_chunk)
    blocks_per_chunk = ceil_div(blocks_per_group, chunks_per_group)  # evens out their sizes
    chunk_count = group_count * chunks_per_group
    is_parallel = task_bytes < moved_bytes
    chunks_per_task = max(1, blocks_per_task // blocks_per_chunk) if is_parallel else chunk_count
    task_count = ceil_div(chunk_count, chunks_per_task)

    part_count = 1
    if _can_split_samples(head_count, task_count, has_partial_sums):
        part_count = max(1, moved_bytes // task_bytes // task_count)
    features_per_part = _round_up(ceil_div(feature_count, part_count), variant.layout.segment_size)
    return Plan(
        group_count=group_count,
        samples_per_group=samples_per_group,
        x_group_stride=samples_per_group * feature_count if x.shape[0] > 1 else 0,
        epsilon_group_stride=1 if call.inputs.epsilon.shape[0] > 1 else 0,
        blocks_per_group=blocks_per_group,
        blocks_per_chunk=blocks_per_chunk,
        chunks_per_group=chunks_per_group,
        chunks_per_task=chunks_per_task,
        task_count=task_count,
        part_count=ceil_div(feature_count, features_per_part),
        features_per_part=features_per_part,
        reduction_task_count=_select_reduction_task_count(variant, group_count, chunk_count),
    )


def select_task_bytes(moved_bytes: int, itemsize: int) -> int:
    """How many bytes a task moves: all of them, if they are not worth several threads."""
    float32_bytes = moved_bytes * max(1, 4 // itemsize)  # 16-bit elements take as long
    if float32_bytes < _MIN_PARALLEL_BYTES:
        return moved_bytes
    # The square root lets both the size and the number of tasks grow with the input.
    return max(_MIN_TASK_BYTES, math.isqrt(moved_bytes * 4096))


def _select_row_count(layout: Layout, sample_bytes: int, stores: Stores) -> int:
    if stores is Stores.STAGED and layout.segment_count > 1:
        return 1  # a segment of several rows is not contiguous
    register_lanes = host.get_register_lanes(layout.dtype)
    # Fewer rows than a register has lanes waste part of the work on the table.
    if _ROW_BLOCK_BYTES // sample_bytes >= register_lanes:
        row_count = min(_ROW_BLOCK_BYTES // sample_bytes, tiles.MAX_LINES)
        return row_count - row_count % register_lanes
    # Long rows share each segment of the parameters, while it is in L1.
    return max(2, min(register_lanes, _MAX_ROW_BLOCK_BYTES // sample_bytes))


def _select_column_count(layout: Layout, sample_bytes: int, itemsize: int) -> int:
    register_lanes = host.get_register_lanes(layout.dtype)
    is_aligned = layout.column_count * itemsize % host.CACHE_LINE_BYTES == 0
    min_size = _MIN_COLUMN_RUN_BYTES * (1 if is_aligned else 2) // itemsize
    size = min(max(_COLUMN_BLOCK_BYTES // sample_bytes, min_size), MAX_BLOCK_SIZE)
    even_size = ceil_div(layout.column_count, ceil_div(layout.column_count, size))
    return min(_round_up(even_size, tiles.MAX_TILE_REGISTERS * register_lanes), layout.column_count)


def _select_prefetch_distance(
    layout: Layout, block_size: int, sample_bytes: int, footprint: int
) -> int:
    if footprint < _MIN_PREFETCH_BYTES or block_size * sample_bytes > _MAX_PREFETCHED_BYTES:
        return 0
    is_within_slab = block_size < layout.column_count
    return block_size if is_within_slab else block_size * layout.feature_count


def _select_stores(
    layout: Layout, results: list[Shaped], footprint: int, config: NormConfig
) -> Stores:
    if config.training:  # the other pass needs as much of the cache again
        footprint *= 2
    # Arm's cores detect runs of whole cache lines, and bypass the caches by themselves.
    if footprint < _LAST_LEVEL_CACHE_BYTES or host.is_arm():
        return Stores.CACHED
    line_size = layout.column_count if layout.is_columns else layout.feature_count
    is_aligned = all(line_size * r.dtype.itemsize % host.CACHE_LINE_BYTES == 0 for r in results)
    if layout.is_columns:
        return Stores.STREAMED if is_aligned else Stores.CACHED
    # Two results that are streamed tile by tile can be up to 1.7 times slower than staged ones.
    return Stores.STREAMED if is_aligned and len(results) == 1 else Stores.STAGED


def _select_blocks_per_chunk(variant: Variant, sample_count: int, blocks_per_task: int) -> int:
    """Balances the work on the partial sums against the number of chunks that threads can share."""
    terms_per_block = variant.block_size / variant.head_count  # of each parameter's gradient
    term_count = max(_MIN_CHUNK_TERMS, math.isqrt(sample_count // variant.head_count))
    block_count = max(blocks_per_task, math.ceil(term_count / terms_per_block))
    if variant.layout.is_columns:  # a block's terms are summed first, and add as one
        return min(block_count, _MAX_CHUNK_TERMS)
    return min(block_count, int(_MAX_CHUNK_TERMS / terms_per_block))


def _can_split_samples(head_count: int, task_count: int, has_partial_sums: bool) -> bool:
    # Each task zeroes one contiguous range of the partial sums. With head_count > 1 its features
    # are strided there, so it would overwrite another task's sums.
    if has_partial_sums and head_count > 1:
        return False
    return 2 * task_count <= (os.cpu_count() or 1)


def _select_reduction_task_count(variant: Variant, group_count: int, chunk_count: int) -> int:
    partial_bytes = 8 * chunk_count * variant.parameter_count
    if partial_bytes < _MIN_PARALLEL_BYTES:
        return 1
    piece_count = group_count * ceil_div(variant.parameter_count, REDUCTION_PIECE_SIZE)
    return min(partial_bytes // _MIN_TASK_BYTES, piece_count)


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
