"""Handles operands whose type is `reduced` or `unreduced` over a mesh axis.

An *unreduced* array holds a partial sum on each device. A *reduced* array is replicated, and its
cotangent is unreduced. Programs mark parameters as reduced to postpone the all-reduce of their
gradients, for example until several microbatches have been accumulated.

The primitives support neither state, so the frontend takes these steps for a call that has such an
operand:

1. `strip_reduced_axes` converts each operand to a plain array. A scale or a bias may stay reduced.
2. `call_forward` binds the forward primitive, in place of `definitions.forward`.
3. `restore_reduced_axes` marks each result as reduced if x was.
"""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_layernorm._src.core.operands import Inputs, NormConfig, OperandKind, Outputs, map_operands
from jax_layernorm._src.primitives import alignment, definitions


def strip_reduced_axes(name: str, value: Array | None) -> Array | None:
    """Converts a reduced operand to a plain array with the same values.

    Args:
        name: The operand's field in `Inputs`.
        value: The operand, or None if it is absent.

    Returns:
        `value`, replicated over the Explicit axes and varying over the Manual axes that it was
        reduced over. A scale or a bias stays reduced over Explicit axes wherever JAX can broadcast
        it, so that `call_forward` can leave its gradient unreduced.

    Raises:
        ValueError: If `value` is unreduced.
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
    # JAX fails to reshape or broadcast a reduced array that is sharded, or whose mesh has an axis
    # that is not Explicit.
    is_sharded = any(aval.sharding.spec.partitions)
    can_broadcast = aval.sharding.mesh.are_all_axes_explicit and not is_sharded
    stays_reduced = name in ("scale", "bias") and can_broadcast
    if _get_reduced_axes(value) and not stays_reduced:
        value = _set_reduced_axes(value, frozenset())
    if aval.manual_axis_type.reduced:
        value = lax.pcast(value, _sort_axes(aval.manual_axis_type.reduced), to="varying")
    return value


def _has_reduced_operand(inputs: Inputs[Array]) -> bool:
    """Returns whether any of `inputs` is reduced over an Explicit mesh axis."""
    return any(map(_get_reduced_axes, jax.tree.leaves(inputs)))


def restrict_reduced_axes(inputs: Inputs[Array], axes: frozenset[Hashable]) -> Inputs[Array]:
    """Returns `inputs` with no operand reduced over a mesh axis outside `axes`.

    The gradients are then summed over those other axes as usual.
    """

    def restrict_operand(_: OperandKind, value: Array) -> Array:
        reduced = _get_reduced_axes(value)
        return value if reduced <= axes else _set_reduced_axes(value, reduced & axes)

    return map_operands(restrict_operand, inputs)


def call_forward(config: NormConfig, inputs: Inputs[Array]) -> Outputs[Array]:
    """Binds the forward primitive so that a reduced parameter gets an unreduced gradient.

    The parameter is broadcast to one copy for each shard of the batch, and the primitive runs
    inside a `shard_map`, where each copy is a plain array. JAX transposes that broadcast into an
    unreduced sum, which needs no communication.

    Args:
        config: The static configuration of the call.
        inputs: Aligned inputs, of which only the scale and the bias may be reduced.

    Returns:
        The same outputs as `definitions.forward`.
    """
    batch_spec = _get_batch_spec(config, inputs.x)
    batch_mesh_axes = _get_mesh_axes(batch_spec)
    inputs = restrict_reduced_axes(inputs, batch_mesh_axes)
    if not _has_reduced_operand(inputs):
        return definitions.forward(config, inputs)

    def copy_if_reduced(kind: OperandKind, value: Array) -> Array:
        if not _get_reduced_axes(value):
            return value
        return _copy_to_shards(alignment.upcast_parameter(inputs, kind, value), batch_spec)

    operands = map_operands(copy_if_reduced, inputs)
    outputs: Outputs[Array] = jax.shard_map(
        lambda shards: definitions.forward(config, alignment.align_operands(shards)),
        mesh=jax.typeof(inputs.x).sharding.mesh,
        in_specs=(map_operands(lambda _, value: _get_batch_spec(config, value), operands),),
        out_specs=batch_spec,
        axis_names=batch_mesh_axes,
    )(operands)
    return outputs


def restore_reduced_axes(result: Array, *terms: Array) -> Array:
    """Marks `result` as reduced over the Explicit axes that all of `terms` are reduced over.

    Over a Manual axis the result stays varying, since only a collective could undo that.

    Args:
        result: An output of the layer.
        *terms: The caller's x, and any residual, from before `strip_reduced_axes`.

    Returns:
        An array with the values of `result`.
    """
    axes = frozenset.intersection(*map(_get_reduced_axes, terms))
    # JAX cannot lower a jitted function that returns a reduced array on a mesh with Auto axes.
    if not axes or jax.typeof(result).sharding.mesh.auto_axes:
        return result
    return _set_reduced_axes(result, axes)


def _copy_to_shards(parameter: Array, batch_spec: PartitionSpec) -> Array:
    """Broadcasts a reduced `parameter` so that each shard of `batch_spec` holds one copy."""
    sharding = jax.typeof(parameter).sharding
    # One array axis may be split by several mesh axes. JAX can leave a sum along it unreduced over
    # all of them, but not over only some.
    reduced = _get_mesh_axes(batch_spec) - _get_mesh_axes(sharding.spec)
    parameter = _set_reduced_axes(parameter, reduced)
    shape = list(parameter.shape)
    partitions = list(sharding.spec.partitions)
    for axis, names in enumerate(batch_spec):
        if names and not partitions[axis]:
            shape[axis] = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
            partitions[axis] = names
    copies_sharding = sharding.update(spec=PartitionSpec(*partitions))
    return jnp.broadcast_to(parameter, shape, out_sharding=copies_sharding)


def _get_batch_spec(config: NormConfig, value: Array) -> PartitionSpec:
    """Returns the spec of `value`, without the mesh axes that split the normalised axes."""
    partitions = enumerate(jax.typeof(value).sharding.spec.partitions)
    return PartitionSpec(*(None if axis in config.axes else names for axis, names in partitions))


def _get_mesh_axes(spec: PartitionSpec) -> frozenset[Hashable]:
    """Returns the mesh axes that split any array axis in `spec`."""
    return frozenset(jax.tree.leaves(spec.partitions))


def _get_reduced_axes(value: Array) -> frozenset[Hashable]:
    return frozenset(jax.typeof(value).sharding.spec.reduced)


def _set_reduced_axes(value: Array, axes: frozenset[Hashable]) -> Array:
    sharding = jax.typeof(value).sharding
    result: Array = jax.reshard(value, sharding.update(spec=sharding.spec.update(reduced=axes)))
    return result


def _sort_axes(axes: frozenset[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(axes, key=str))
