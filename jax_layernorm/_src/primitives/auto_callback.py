"""The callback of `custom_partitioning`, which XLA calls while it compiles a program.

By then XLA has selected a sharding for every operand and result. The callback returns the function
that each device runs on its shards, and the shardings which that function requires. XLA inserts
collectives wherever those differ from its own.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    use_abstract_mesh,
)

from jax_layernorm._src.core.operands import AnyRecord, OperandKind, get_full_shape, map_operands
from jax_layernorm._src.primitives import auto_tilings, definitions, shards
from jax_layernorm._src.primitives.auto_tilings import AxisNames
from jax_layernorm._src.primitives.definitions import PrimitiveParams

_EMPTY_MESH = AbstractMesh((), ())


class DeviceGroup(NamedTuple):
    """The devices over which XLA partitions an operation.

    Outside a `shard_map` these are all of the program's devices. Inside one, they are the devices
    along the mesh axes that are not Manual. There XLA renumbers them for each operation and does
    not report their order. A device then cannot know which shard it holds, and a collective must
    span the whole group.

    Attributes:
        size: The number of devices.
        mesh: The mesh of the enclosing `shard_map`, with every axis made Manual.
        axes: The axes of `mesh` along which the group lies.
    """

    size: int
    mesh: AbstractMesh = _EMPTY_MESH
    axes: AxisNames = ()

    @property
    def is_inside_shard_map(self) -> bool:
        return bool(self.axes)


def create_manual_mesh(mesh: Mesh | AbstractMesh) -> AbstractMesh:
    """Returns a mesh with the axis names and sizes of `mesh`, in which every axis is Manual."""
    axis_types = (AxisType.Manual,) * len(mesh.axis_names)
    return AbstractMesh(mesh.axis_sizes, mesh.axis_names, axis_types)


def partition_primitive(
    primitive: Primitive,
    params: PrimitiveParams,
    group: DeviceGroup,
    _: object,
    arguments: tuple[Sequence[AnyRecord], Sequence[AnyRecord]],
    results: AnyRecord,
) -> tuple[AbstractMesh, Callable[..., AnyRecord], Any, Any]:
    """Decides what each device runs, given the shardings that XLA has selected.

    Args:
        primitive: The primitive to partition.
        params: Its parameters.
        group: The devices to partition it over.
        _: The mesh that JAX passes, which is empty here.
        arguments: The records of operands, and a sequence that holds the fallback results (see
            auto_axes.py) or is empty. Each array is a global shape with its sharding.
        results: The global shape and the sharding of each result.

    Returns:
        What `custom_partitioning` expects: the mesh that names the axes of any collectives, the
        per-device function, the shardings of its results, and the shardings of its arguments.
    """
    global_records, fallback = arguments

    # All operands follow the sharding of the largest array, so that XLA need not move that one.
    arrays: list[ShapeDtypeStruct] = jax.tree.leaves((global_records, results))
    largest = max(arrays, key=lambda array: (array.size, auto_tilings.count_shards(array)))
    mesh, names_per_axis = auto_tilings.find_mesh(largest.sharding, largest.ndim)
    manual_mesh = group.mesh if group.is_inside_shard_map else create_manual_mesh(mesh)
    shard_counts = [math.prod(mesh.shape[name] for name in names) for names in names_per_axis]

    shape = get_full_shape(*arrays)
    if not _can_run_on_shards(primitive, params, group, shape, shard_counts, results):
        if fallback:
            shardings = jax.tree.map(lambda array: array.sharding, arguments)
            _, (fallback_shardings,) = shardings
            return manual_mesh, _select_fallback, fallback_shardings, shardings
        # The caller ruled out the XLA back end, so XLA must gather the operands for the kernel.
        names_per_axis = [()] * largest.ndim

    def get_sharding(array: ShapeDtypeStruct) -> NamedSharding:
        pairs = zip(names_per_axis, array.shape, strict=True)
        partitions = [None if size == 1 else names for names, size in pairs]
        return NamedSharding(mesh, PartitionSpec(*partitions))

    def sum_gradient(partial_gradient: Array, spec: PartitionSpec) -> Array:
        if not group.is_inside_shard_map:
            return shards.sum_over_devices(names_per_axis, partial_gradient, spec)
        if any(spec) or not any(names_per_axis):
            return partial_gradient
        # The psum must span the whole group, so it adds each shard once for each device that holds
        # a replica of it. The division undoes that.
        replica_count = group.size // math.prod(shard_counts)
        total: Array = lax.psum(partial_gradient, group.axes)
        return total / replica_count

    result_shardings = jax.tree.map(get_sharding, results)
    result_specs: AnyRecord = jax.tree.map(lambda sharding: sharding.spec, result_shardings)
    feature_names = tuple(name for axis in params.config.axes for name in names_per_axis[axis])
    config = dataclasses.replace(params.config, mesh_axes=feature_names)

    def run_on_device(records: Sequence[AnyRecord], _: Sequence[AnyRecord]) -> AnyRecord:
        # Under the caller's mesh, JAX would add Explicit shardings that XLA cannot compile here.
        # JAX replaces a mesh by one of another size only if the empty mesh is set in between.
        with use_abstract_mesh(_EMPTY_MESH), use_abstract_mesh(manual_mesh):
            if primitive is definitions.backward_p and not group.is_inside_shard_map:
                records = _overwrite_padding(records, global_records, names_per_axis)
            return shards.bind_on_shard(primitive, config, sum_gradient, result_specs, *records)

    return manual_mesh, run_on_device, result_shardings, jax.tree.map(get_sharding, arguments)


def _select_fallback(_: Sequence[AnyRecord], fallback: Sequence[AnyRecord]) -> AnyRecord:
    return fallback[0]


def _can_run_on_shards(
    primitive: Primitive,
    params: PrimitiveParams,
    group: DeviceGroup,
    shape: tuple[int, ...],
    shard_counts: list[int],
    results: AnyRecord,
) -> bool:
    """Returns whether the primitive can run with `shape` split into `shard_counts` shards.

    XLA pads an axis whose size is not a multiple of its shard count.
    """
    split_axes = {axis for axis, count in enumerate(shard_counts) if count > 1}
    padded_axes = {axis for axis in split_axes if shape[axis] % shard_counts[axis]}
    if not group.is_inside_shard_map:
        # Padding along a normalised axis would enter the statistics.
        return padded_axes.isdisjoint(params.config.axes)

    # Inside a shard_map, a collective must span the whole group. The statistics of a split sample
    # need a collective over only the devices that hold that sample.
    if not split_axes.isdisjoint(params.config.axes):
        return False
    if primitive is not definitions.backward_p:
        return True
    # Inside a shard_map, a device does not know which shard it holds, so it cannot overwrite its
    # padding. And because a sum spans the whole group, each gradient must be summed along either
    # all of the split axes or none of them.
    return not padded_axes and all(
        len({gradient.shape[axis] == 1 for axis in split_axes}) <= 1
        for gradient in jax.tree.leaves(results)
    )


def _overwrite_padding(
    records: Sequence[AnyRecord],
    global_records: Sequence[AnyRecord],
    names_per_axis: list[AxisNames],
) -> list[AnyRecord]:
    """Keeps the padding of an unevenly split batch out of the parameter gradients.

    XLA pads with arbitrary values. This sets padded cotangents to zero. It sets padded inputs to
    finite values that vary within a sample, so that xhat is finite even if epsilon is zero.

    Args:
        records: This device's shards of the backward primitive's inputs and cotangents.
        global_records: The global shapes of those operands, without padding.
        names_per_axis: For each array axis, the mesh axes that split it.

    Returns:
        `records` with their padding overwritten.
    """

    def create_varying_values(shard: Array) -> Array:
        return (1 + jnp.arange(shard.size) % 7).reshape(shard.shape).astype(shard.dtype)

    def overwrite_operand(
        create_filler: Callable[[Array], Array],
        _: OperandKind,
        shard: Array,
        global_array: ShapeDtypeStruct,
    ) -> Array:
        for axis, names in enumerate(names_per_axis):
            size = global_array.shape[axis]
            if size > 1 and size % lax.axis_size(names):
                indices = lax.broadcasted_iota(jnp.int32, shard.shape, axis)
                indices += lax.axis_index(names) * shard.shape[axis]
                shard = jnp.where(indices < size, shard, create_filler(shard))
        return shard

    inputs, cotangents = records
    global_inputs, global_cotangents = global_records
    return [
        map_operands(partial(overwrite_operand, create_varying_values), inputs, global_inputs),
        map_operands(partial(overwrite_operand, jnp.zeros_like), cotangents, global_cotangents),
    ]
