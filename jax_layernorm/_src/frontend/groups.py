"""Expresses a group norm as a layer norm, by splitting the channel axis in two.

C channels in G groups become the axes (G, C / G), and the second of them is normalised along with
the spatial axes. For example, x of shape (B, H, W, C) becomes (B, H, W, G, C / G), with the axes
(1, 2, 4) normalised and parameters of shape (1, 1, 1, G, C / G). No element moves in memory.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.frontend import validation
from jax_layernorm._src.frontend.validation import AnyArray


def check_channels(inputs: Inputs[AnyArray], num_groups: int, channel_axis: int) -> None:
    """Checks the arguments of `group_norm` against the number of channels in `inputs.x`."""
    if inputs.x is None:
        validation.check_real("x", inputs.x)  # This raises the usual TypeError for x=None.
    shape = inputs.x.shape
    if not 0 < abs(channel_axis) < len(shape):
        raise ValueError(
            f"channel_axis={channel_axis} must be an axis of x after axis 0, which is the batch; "
            f"x has shape {shape}."
        )
    channel_count = shape[channel_axis]
    if num_groups < 1 or channel_count % num_groups != 0:
        raise ValueError(
            f"num_groups={num_groups} must be a positive divisor of the {channel_count} channels "
            f"that x of shape {shape} has along channel_axis={channel_axis}."
        )
    for name, parameter in (("scale", inputs.scale), ("bias", inputs.bias)):
        if parameter is not None and parameter.shape != (channel_count,):
            raise ValueError(
                f"{name} has shape {parameter.shape}, but needs ({channel_count},): x of shape "
                f"{shape} has {channel_count} channels along channel_axis={channel_axis}."
            )


def split_channels(
    inputs: Inputs[Array], axes: tuple[int, ...], channel_axis: int, group_count: int
) -> tuple[tuple[int, ...], Inputs[Array]]:
    """Splits the channel axis of every operand except epsilon, which is still a scalar.

    Args:
        inputs: Operands of x's rank, each with x's size or size 1 along `channel_axis`.
        axes: The axes to normalise, which include `channel_axis`.
        channel_axis: The axis to split. It is not negative.
        group_count: The number of groups, which divides the number of channels.

    Returns:
        The axes to normalise and the operands, after the split.
    """
    channel_count = inputs.x.shape[channel_axis]
    group_size = channel_count // group_count

    def split_operand(value: Array) -> Array:
        is_broadcast = value.shape[channel_axis] != channel_count
        sizes = (1, 1) if is_broadcast else (group_count, group_size)
        return _split_axis(value, channel_axis, sizes)

    operands = jax.tree.map(split_operand, inputs._replace(epsilon=None))  # type: ignore[arg-type]
    split_axes = tuple(axis if axis < channel_axis else axis + 1 for axis in axes)
    return split_axes, operands._replace(epsilon=inputs.epsilon)


def _split_axis(value: Array, axis: int, sizes: tuple[int, int]) -> Array:
    """Reshapes `axis` of `value` into two axes of `sizes`, and keeps any Explicit sharding."""
    shape = (*value.shape[:axis], *sizes, *value.shape[axis + 1 :])
    sharding = jax.typeof(value).sharding
    partitions = list(sharding.spec.partitions)
    if not any(partitions):
        return value.reshape(shape)
    mesh_axes = partitions[axis]
    shard_count = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(mesh_axes))
    if sizes[0] % shard_count == 0:  # Each device holds whole groups.
        partitions[axis : axis + 1] = [mesh_axes, None]
    elif sizes[0] == 1:  # Each device holds a part of the only group.
        partitions[axis : axis + 1] = [None, mesh_axes]
    else:  # No sharding of the two axes matches the devices' parts, so the channels are gathered.
        partitions[axis : axis + 1] = [None, None]
    spec = sharding.spec.update(partitions=partitions)
    return jnp.reshape(value, shape, out_sharding=sharding.update(spec=spec))
