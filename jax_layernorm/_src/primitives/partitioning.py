"""Shardings that show in abstract values: Explicit mesh axes, and shard_map's Manual ones.

Auto axes do not show: see auto_axes.py.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_layernorm._src.backends.interface import splits_features
from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    NormConfig,
    OperandKind,
    get_full_shape,
    map_operands,
)


def align_operands(inputs: Inputs[Array]) -> Inputs[Array]:
    """Shards every operand like x, and has all vary over the same axes of an enclosing shard_map.

    Both transpose to the sums over devices that complete a replicated parameter's gradient.
    """
    avals = [jax.typeof(value) for value in jax.tree.leaves(inputs)]
    meshes = [aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes]
    varying_axes = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))

    def align_operand(kind: OperandKind, value: Array) -> Array:
        if meshes:
            sizes = zip(jax.typeof(inputs.x).sharding.spec, value.shape, strict=True)
            partitions = [None if size == 1 else names for names, size in sizes]
            reduced = jax.typeof(value).sharding.spec.reduced - set(jax.tree.leaves(partitions))
            spec = PartitionSpec(*partitions, reduced=reduced)
            if jax.typeof(value).sharding.mesh.empty:  # vmap could not transpose its reshard
                replicated = NamedSharding(meshes[0], PartitionSpec())
                value *= jnp.ones((), value.dtype, out_sharding=replicated)
            value = jax.reshard(value, NamedSharding(meshes[0], spec))
        if missing_axes := varying_axes - jax.typeof(value).manual_axis_type.varying:
            value = _upcast_parameter(inputs, kind, value)
            value = lax.pcast(value, tuple(sorted(missing_axes, key=str)), to="varying")
        return value

    return map_operands(align_operand, inputs)


def get_full_sharding(avals: Iterable[ShapedArray]) -> NamedSharding:
    """The sharding of the shape that aligned operands broadcast to."""
    shardings = [aval.sharding for aval in avals]
    names_per_axis = zip(*(sharding.spec for sharding in shardings), strict=True)
    spec = PartitionSpec(*(next(filter(None, names), None) for names in names_per_axis))
    mesh = next((s.mesh for s in shardings if not s.mesh.empty), shardings[0].mesh)
    return NamedSharding(mesh, spec)


def collapse_axes(aval: ShapedArray, axes: Iterable[int]) -> ShapedArray:
    """`aval` with size 1 along `axes`."""
    shape = list(aval.shape)
    spec = list(aval.sharding.spec)
    for axis in axes:
        shape[axis] = 1
        spec[axis] = None
    sharding = NamedSharding(aval.sharding.mesh, PartitionSpec(*spec))
    collapsed: ShapedArray = aval.update(shape=tuple(shape), sharding=sharding)
    return collapsed


def broadcast(value: Array, *others: Array | ShapedArray | None, along: int | None = None) -> Array:
    """`value` broadcast against `others`, along one axis or all."""
    own = jax.typeof(value)
    avals = [own]
    avals += [o if isinstance(o, ShapedArray) else jax.typeof(o) for o in others if o is not None]
    full = own.update(shape=get_full_shape(*avals), sharding=get_full_sharding(avals))
    if along is not None:
        unchanged_axes = [a for a, size in enumerate(own.shape) if size == 1 and a != along]
        full = collapse_axes(full, unchanged_axes)
    if full.shape == own.shape:
        return value
    sharding = full.sharding if full.sharding.mesh.explicit_axes else None
    return jnp.broadcast_to(value, full.shape, out_sharding=sharding)


def splits_between_samples(config: NormConfig, avals: Sequence[ShapedArray]) -> bool:
    """Whether only Explicit axes split the operands, and they leave each sample whole."""
    sharding = get_full_sharding(avals)
    mesh = sharding.mesh
    if not mesh.explicit_axes or any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        return False
    return not splits_features(config, sharding)


def map_shards[Record: AnyRecord](
    function: Callable[..., Record], result_avals: Record, *records: AnyRecord
) -> Record:
    """Calls `function` on each device's shards of `records`, under Explicit axes."""
    sharding = get_full_sharding(map(jax.typeof, jax.tree.leaves(records)))
    result_specs = map_operands(lambda _, aval: aval.sharding.spec, result_avals)
    results: Record = jax.shard_map(
        partial(run_shard, function, partial(sum_over_devices, sharding.spec), result_specs),
        mesh=sharding.mesh,
        in_specs=jax.tree.map(lambda value: jax.typeof(value).sharding.spec, records),
        out_specs=result_specs,
        axis_names=frozenset(sharding.mesh.explicit_axes + sharding.mesh.auto_axes),
        check_vma=False,
    )(*records)
    return results


def run_shard[Record: AnyRecord](
    function: Callable[..., Record],
    sum_gradient: Callable[[Array, PartitionSpec], Array],
    result_specs: Record,
    *shards: AnyRecord,
) -> Record:
    """Calls `function`, and sums each gradient over the devices that share its operand."""
    if not isinstance(result_specs, Inputs):
        return function(*shards)
    inputs = Inputs[Array](*shards[0])

    def complete_gradient(_: OperandKind, part: Array, spec: PartitionSpec, like: Array) -> Array:
        return sum_gradient(part, spec).astype(like.dtype)

    gradients = function(map_operands(partial(_upcast_parameter, inputs), inputs), *shards[1:])
    return map_operands(complete_gradient, gradients, result_specs, inputs)


def sum_over_devices(names_per_axis: Iterable[Hashable], part: Array, spec: PartitionSpec) -> Array:
    """Sums over the mesh axes that split the full shape, `names_per_axis`, but not `spec`."""
    # XLA sums other gradients axis by axis in this order, and can then combine the sums.
    for names, own_names in reversed(list(zip(names_per_axis, spec, strict=True))):
        if names and not own_names:
            part = lax.psum(part, names)
    return part


def _upcast_parameter(inputs: Inputs[Array], kind: OperandKind, value: Array) -> Array:
    """A parameter's gradient has its dtype, and must not be summed over devices in 16 bits."""
    return value.astype(inputs.epsilon.dtype) if kind is OperandKind.PARAMETER else value
