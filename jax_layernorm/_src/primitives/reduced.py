"""Operands whose type is `reduced` or `unreduced` over a mesh axis.

A reduced value is replicated, and its cotangent is unreduced: a partial sum on each device. The
primitives know neither state, so they are given plain operands.
"""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_layernorm._src.core.operands import Inputs, NormConfig, OperandKind, Outputs, map_operands
from jax_layernorm._src.primitives import definitions, partitioning


def strip_reduced_axes(name: str, value: jax.Array | None) -> jax.Array | None:
    """Returns `value` replicated over its reduced Explicit axes, and varying over Manual ones.

    A parameter may stay reduced over Explicit axes, for `call_forward`.
    """
    if value is None:
        return None
    aval = jax.typeof(value)
    if unreduced := aval.sharding.spec.unreduced | aval.manual_axis_type.unreduced:
        raise ValueError(
            f"{name} is unreduced over the mesh axes {_sort_axes(unreduced)}, and a norm cannot be "
            "applied to partial sums. Reduce it first, with jax.reshard, or with jax.lax.psum "
            "inside shard_map."
        )
    # JAX fails to reshape or broadcast a reduced array that is sharded, or on a mixed mesh.
    is_sharded = any(aval.sharding.spec.partitions)
    can_broadcast = aval.sharding.mesh.are_all_axes_explicit and not is_sharded
    if _is_reduced(value) and not (name in ("scale", "bias") and can_broadcast):
        value = _reshard(value, frozenset())
    if aval.manual_axis_type.reduced:
        value = lax.pcast(value, _sort_axes(aval.manual_axis_type.reduced), to="varying")
    return value


def restrict_reduced_axes(
    inputs: Inputs[jax.Array], axes: frozenset[Hashable]
) -> Inputs[jax.Array]:
    """Leaves parameters reduced only over `axes`, so their gradients are summed over the rest."""

    def restrict_operand(_: OperandKind, value: jax.Array) -> jax.Array:
        reduced = jax.typeof(value).sharding.spec.reduced
        return value if reduced <= axes else _reshard(value, reduced & axes)

    return map_operands(restrict_operand, inputs)


def call_forward(config: NormConfig, inputs: Inputs[jax.Array]) -> Outputs[jax.Array]:
    """Binds the forward primitive to aligned `inputs`, of which the parameters may be reduced.

    Each shard of the batch gets its own copy of such a parameter, inside a shard_map. That
    broadcast transposes to an unreduced gradient, with no collective.
    """
    sharding = jax.typeof(inputs.x).sharding

    def get_batch_spec(value: jax.Array) -> PartitionSpec:
        partitions = enumerate(jax.typeof(value).sharding.spec.partitions)
        return PartitionSpec(*(None if a in config.axes else names for a, names in partitions))

    batch_spec = get_batch_spec(inputs.x)
    batch_axes = frozenset(jax.tree.leaves(tuple(batch_spec)))
    inputs = restrict_reduced_axes(inputs, batch_axes)
    if not any(map(_is_reduced, jax.tree.leaves(inputs))):
        return definitions.forward(config, inputs)

    def copy_to_shards(value: jax.Array) -> jax.Array:
        if not _is_reduced(value):
            return value
        aval = jax.typeof(value)
        value = value.astype(inputs.epsilon.dtype)  # no sum over devices may be taken in 16 bits
        # JAX cannot leave a sum unreduced over only some of the mesh axes that split its axis.
        value = _reshard(value, batch_axes - set(jax.tree.leaves(aval.sharding.spec.partitions)))
        shape = list(aval.shape)
        partitions = list(aval.sharding.spec.partitions)
        for axis, names in enumerate(batch_spec):
            if names and not partitions[axis]:
                shape[axis] = math.prod(sharding.mesh.shape[n] for n in jax.tree.leaves(names))
                partitions[axis] = names
        copies_sharding = sharding.update(spec=PartitionSpec(*partitions))
        return jnp.broadcast_to(value, shape, out_sharding=copies_sharding)

    operands = jax.tree.map(copy_to_shards, inputs)
    outputs: Outputs[jax.Array] = jax.shard_map(
        lambda shards: definitions.forward(config, partitioning.align_operands(shards)),
        mesh=sharding.mesh,
        in_specs=(jax.tree.map(get_batch_spec, operands),),
        out_specs=batch_spec,
        axis_names=batch_axes,
    )(operands)
    return outputs


def restore_reduced_axes(result: jax.Array, *terms: jax.Array) -> jax.Array:
    """Marks `result` as reduced over the Explicit axes that all `terms`, x and any residual, are.

    Over a Manual axis it stays varying: only a collective could make it reduced again.
    """
    axes = frozenset.intersection(*(jax.typeof(term).sharding.spec.reduced for term in terms))
    # JAX cannot lower a jitted function that returns a reduced array on a mesh with Auto axes.
    if not axes or jax.typeof(result).sharding.mesh.auto_axes:
        return result
    return _reshard(result, axes)


def _is_reduced(value: jax.Array) -> bool:
    return bool(jax.typeof(value).sharding.spec.reduced)


def _reshard(value: jax.Array, reduced: frozenset[Hashable]) -> jax.Array:
    sharding = jax.typeof(value).sharding
    result: jax.Array = jax.reshard(
        value, sharding.update(spec=sharding.spec.update(reduced=reduced))
    )
    return result


def _sort_axes(axes: frozenset[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(axes, key=str))
