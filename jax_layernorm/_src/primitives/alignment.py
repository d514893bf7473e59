"""Makes the operands of one call agree in sharding, and broadcasts them without losing it.

JAX records two kinds of mesh axes in an array's type: the Explicit axes that shard it, and the
Manual axes of an enclosing `shard_map` over which it varies. The primitives assume that their
operands are *aligned*: each is sharded like x along its axes of full size, and all of them vary
over the same Manual axes.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_layernorm._src.core.operands import (
    Inputs,
    OperandKind,
    get_aval,
    get_full_shape,
    map_operands,
)


def align_operands(inputs: Inputs[Array]) -> Inputs[Array]:
    """Reshards every operand like x, and casts all of them to vary over the same Manual axes.

    JAX transposes these two operations into the sums over devices that the gradient of a
    replicated parameter needs. Without a mesh, the operands are returned unchanged.

    Args:
        inputs: The layer's inputs. Each has the rank of x, with size 1 where it is broadcast.

    Returns:
        The aligned inputs, with the same shapes and values.
    """
    avals = [jax.typeof(value) for value in jax.tree.leaves(inputs)]
    explicit_meshes = [aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes]
    varying_axes = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))

    def align_operand(kind: OperandKind, value: Array) -> Array:
        if explicit_meshes:
            value = _reshard_like(value, inputs.x, explicit_meshes[0])
        if missing_axes := varying_axes - jax.typeof(value).manual_axis_type.varying:
            value = upcast_parameter(inputs, kind, value)
            value = lax.pcast(value, tuple(sorted(missing_axes, key=str)), to="varying")
        return value

    return map_operands(align_operand, inputs)


def _reshard_like(value: Array, x: Array, mesh: jax.sharding.AbstractMesh) -> Array:
    """Shards `value` on `mesh` like `x`, except along the axes where `value` has size 1."""
    sharding = jax.typeof(value).sharding
    pairs = zip(jax.typeof(x).sharding.spec, value.shape, strict=True)
    partitions = [None if size == 1 else names for names, size in pairs]
    # An array cannot be both sharded and reduced over one mesh axis.
    reduced = sharding.spec.reduced - set(jax.tree.leaves(partitions))
    if sharding.mesh.empty:
        # Under vmap, JAX cannot transpose the reshard of an array that is on no mesh. This product
        # puts the array on the mesh first.
        value *= jnp.ones((), value.dtype, out_sharding=NamedSharding(mesh, PartitionSpec()))
    resharded: Array = jax.reshard(
        value, NamedSharding(mesh, PartitionSpec(*partitions, reduced=reduced))
    )
    return resharded


def upcast_parameter(inputs: Inputs[Array], kind: OperandKind, value: Array) -> Array:
    """Casts `value` to the compute dtype of `inputs` if it is a scale or a bias.

    A parameter's gradient has the parameter's dtype. Casting the parameter therefore keeps its
    gradient from being summed over devices in 16 bits. The compute dtype is that of epsilon.
    """
    return value.astype(inputs.epsilon.dtype) if kind is OperandKind.PARAMETER else value


def get_full_sharding(avals: Iterable[ShapedArray]) -> NamedSharding:
    """Returns the sharding of the full shape, which the aligned operands `avals` broadcast to."""
    shardings = [aval.sharding for aval in avals]
    names_per_axis = zip(*(sharding.spec for sharding in shardings), strict=True)
    spec = PartitionSpec(*(next(filter(None, names), None) for names in names_per_axis))
    meshes = [sharding.mesh for sharding in shardings]
    return NamedSharding(next((mesh for mesh in meshes if not mesh.empty), meshes[0]), spec)


def collapse_axes(aval: ShapedArray, axes: Iterable[int]) -> ShapedArray:
    """Returns `aval` with size 1, and no sharding, along each of `axes`."""
    shape = list(aval.shape)
    spec = list(aval.sharding.spec)
    for axis in axes:
        shape[axis] = 1
        spec[axis] = None
    sharding = NamedSharding(aval.sharding.mesh, PartitionSpec(*spec))
    collapsed: ShapedArray = aval.update(shape=tuple(shape), sharding=sharding)
    return collapsed


def broadcast(value: Array, *others: Array | ShapedArray | None, along: int | None = None) -> Array:
    """Broadcasts `value` against `others`. Each axis that grows takes their sharding.

    Args:
        value: The array to broadcast.
        *others: Arrays or abstract values of the same rank. None is ignored.
        along: The only axis to broadcast along, or None for every axis.

    Returns:
        The broadcast array, or `value` itself if its shape does not change.
    """
    own = jax.typeof(value)
    avals = [own] + [get_aval(other) for other in others if other is not None]
    full = own.update(shape=get_full_shape(*avals), sharding=get_full_sharding(avals))
    if along is not None:
        unit_axes = [axis for axis, size in enumerate(own.shape) if size == 1]
        full = collapse_axes(full, [axis for axis in unit_axes if axis != along])
    if full.shape == own.shape:
        return value
    sharding = full.sharding if full.sharding.mesh.explicit_axes else None
    return jnp.broadcast_to(value, full.shape, out_sharding=sharding)
