"""Runs a primitive on each shard under Auto mesh axes, which only XLA knows how it will use.

XLA calls `_partition` once it has propagated the shardings. By then it is too late to have it
partition the XLA form. So where `_partition` may decline, that form's results are passed as one
more record, the fallback, and XLA deletes whichever computation is not used.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    use_abstract_mesh,
)

from jax_layernorm._src.backends.interface import Target, UnsupportedError
from jax_layernorm._src.core.operands import AnyRecord, OperandKind, Shaped, map_operands
from jax_layernorm._src.primitives import definitions, shards, tilings
from jax_layernorm._src.primitives.definitions import PrimitiveParams
from jax_layernorm._src.primitives.tilings import AxisNames

EMPTY_MESH = AbstractMesh((), ())


class DeviceGroup(NamedTuple):
    """The devices that XLA partitions over: all, or those along the axes that are not Manual.

    Inside a shard_map, XLA numbers a group's devices anew for each operation, and does not report
    that order. So a shard cannot know its index, and a collective must span the whole group.
    """

    size: int
    mesh: AbstractMesh = EMPTY_MESH  # of the enclosing shard_map
    axes: AxisNames = ()  # of `mesh`, along which the group lies


def get_device_group(context: mlir.LoweringRuleContext) -> DeviceGroup:
    axis_context = context.module_context.axis_context
    if isinstance(axis_context, mlir.ShardingContext):
        return DeviceGroup(axis_context.num_devices)
    mesh = _make_manual(axis_context.mesh)
    axes = tuple(name for name in mesh.axis_names if name not in axis_context.manual_axes)
    return DeviceGroup(math.prod(mesh.shape[name] for name in axes), mesh, axes)


def _make_manual(mesh: Mesh | AbstractMesh) -> AbstractMesh:
    axis_types = (AxisType.Manual,) * len(mesh.axis_names)
    return AbstractMesh(mesh.axis_sizes, mesh.axis_names, axis_types)


def attach_devices(
    context: mlir.LoweringRuleContext, target: Target, device_count: int
) -> mlir.LoweringRuleContext:
    """The context that `custom_partitioning` needs. Raises UnsupportedError if it cannot be used.

    It wants the program's devices, but uses only their positions, so any others will do. Asking
    JAX for the real ones would break programs that are lowered for an AbstractMesh.
    """
    module = context.module_context
    if target.is_exported or module.backend is None or module.backend.device_count() < device_count:
        raise UnsupportedError("under Auto mesh axes it needs the devices to be attached")
    axis_context = mlir.ShardingContext(
        device_count, tuple(module.backend.devices()[:device_count])
    )
    result: mlir.LoweringRuleContext = context.replace(
        module_context=module.replace(axis_context=axis_context)
    )
    return result


def needs_fallback(group: DeviceGroup, params: PrimitiveParams, shape: tuple[int, ...]) -> bool:
    """Whether XLA could select a sharding of `shape` that `_partition` declines."""
    sizes = [shape[axis] for axis in params.config.axes]
    return bool(group.axes) or any(size > 1 and size % group.size for size in sizes)


def map_shards(
    primitive: Primitive, params: PrimitiveParams, group: DeviceGroup, *records: AnyRecord
) -> AnyRecord:
    """`records` are the primitive's operands, and then any fallback."""

    def bind(records: Sequence[AnyRecord], _: Sequence[AnyRecord]) -> AnyRecord:
        return definitions.bind(primitive, params.config, params.results, *records)

    arguments = records[: len(params.operands)], records[len(params.operands) :]
    result_types = jax.eval_shape(bind, *arguments)
    rule = SdyShardingRule(*_name_factors(jax.tree.leaves(records), jax.tree.leaves(result_types)))
    call = custom_partitioning(bind)
    partition = partial(_partition, primitive, params, group)
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    results: AnyRecord = call(*arguments)
    return results


def _name_factors(*groups: Sequence[Shaped]) -> list[tuple[ArrayMapping, ...]]:
    """Axes of full size share a factor, and so a sharding. Each axis of size 1 has its own."""
    counter = itertools.count()

    def map_axes(array: Shaped) -> ArrayMapping:
        sizes = enumerate(array.shape)
        return ArrayMapping(*(f"a{axis}" if n != 1 else f"b{next(counter)}" for axis, n in sizes))

    return [tuple(map(map_axes, arrays)) for arrays in groups]


def _partition(
    primitive: Primitive,
    params: PrimitiveParams,
    group: DeviceGroup,
    _: object,
    arguments: tuple[Sequence[AnyRecord], Sequence[AnyRecord]],
    results: AnyRecord,
) -> tuple[AbstractMesh, Callable[..., AnyRecord], Any, Any]:
    global_records, fallback = arguments
    arrays: list[ShapeDtypeStruct] = jax.tree.leaves((global_records, results))
    full = max(arrays, key=lambda array: (array.size, tilings.count_shards(array)))
    mesh, names_per_axis = tilings.find_mesh(full.sharding, full.ndim)
    manual_mesh = group.mesh if group.axes else _make_manual(mesh)
    shard_counts = [math.prod(mesh.shape[name] for name in names) for names in names_per_axis]
    if not _can_run_on_shards(primitive, params, group, shard_counts, arrays, results):
        if fallback:
            shardings = jax.tree.map(lambda array: array.sharding, arguments)
            return manual_mesh, lambda _, shards: shards[0], shardings[1][0], shardings
        names_per_axis = [()] * full.ndim  # only a kernel was named, so XLA must gather

    def get_sharding(array: ShapeDtypeStruct) -> NamedSharding:
        pairs = zip(names_per_axis, array.shape, strict=True)
        return NamedSharding(
            mesh, PartitionSpec(*(None if n == 1 else names for names, n in pairs))
        )

    def sum_over_devices(part: Array, spec: PartitionSpec) -> Array:
        if not group.axes:
            return shards.sum_over_devices(names_per_axis, part, spec)
        if any(spec) or not any(names_per_axis):
            return part
        replica_count = group.size // math.prod(shard_counts)
        total: Array = lax.psum(part, group.axes)
        return total / replica_count

    result_shardings = jax.tree.map(get_sharding, results)
    feature_names = tuple(name for axis in params.config.axes for name in names_per_axis[axis])
    config = dataclasses.replace(params.config, mesh_axes=feature_names)

    def run_shard(records: Sequence[AnyRecord], _: Sequence[AnyRecord]) -> AnyRecord:
        specs: AnyRecord = jax.tree.map(lambda sharding: sharding.spec, result_shardings)
        # Under the caller's mesh, JAX would add Explicit shardings that XLA cannot compile here.
        # That mesh may have another size, and only the empty one can replace it then.
        with use_abstract_mesh(EMPTY_MESH), use_abstract_mesh(manual_mesh):
            if primitive is definitions.backward_p and not group.axes:
                records = _fill_padding(records, global_records, names_per_axis)
            return shards.bind_on_shard(primitive, config, sum_over_devices, specs, *records)

    return manual_mesh, run_shard, result_shardings, jax.tree.map(get_sharding, arguments)


def _can_run_on_shards(
    primitive: Primitive,
    params: PrimitiveParams,
    group: DeviceGroup,
    shard_counts: list[int],
    arrays: list[ShapeDtypeStruct],
    results: AnyRecord,
) -> bool:
    shape = jnp.broadcast_shapes(*(array.shape for array in arrays))
    split_axes = {axis for axis, count in enumerate(shard_counts) if count > 1}
    padded_axes = {axis for axis in split_axes if shape[axis] % shard_counts[axis]}
    if not group.axes:
        return padded_axes.isdisjoint(params.config.axes)  # or padding would enter the statistics
    if not split_axes.isdisjoint(params.config.axes):
        return False
    if primitive is not definitions.backward_p:
        return True
    # Each gradient must be summed along all of the split axes, or along none.
    return not padded_axes and all(
        len({gradient.shape[axis] == 1 for axis in split_axes}) <= 1
        for gradient in jax.tree.leaves(results)
    )


def _fill_padding(
    records: Sequence[AnyRecord],
    global_records: Sequence[AnyRecord],
    names_per_axis: list[AxisNames],
) -> list[AnyRecord]:
    """XLA pads an unevenly split axis with arbitrary values, which must add nothing to the sums.

    So there the cotangents become zero, and the inputs become finite and not constant.
    """

    def fill(is_cotangent: bool, _: OperandKind, shard: Array, whole: ShapeDtypeStruct) -> Array:
        filler = jnp.zeros_like(shard)
        if not is_cotangent:
            filler = (1 + jnp.arange(shard.size) % 7).reshape(shard.shape).astype(shard.dtype)
        for axis, names in enumerate(names_per_axis):
            if whole.shape[axis] > 1 and whole.shape[axis] % lax.axis_size(names):
                indices = lax.broadcasted_iota(jnp.int32, shard.shape, axis)
                indices += lax.axis_index(names) * shard.shape[axis]
                shard = jnp.where(indices < whole.shape[axis], shard, filler)
        return shard

    inputs, cotangents = records
    return [
        map_operands(partial(fill, False), inputs, global_records[0]),
        map_operands(partial(fill, True), cotangents, global_records[1]),
    ]
