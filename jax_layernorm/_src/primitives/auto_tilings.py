"""Converts a sharding that XLA selected under Auto axes into a mesh and a `PartitionSpec`.

XLA reports a sharding as a *tiling*: an assignment of devices to the shards of an array, with no
axis names. Collectives such as `psum` need names. The user's mesh cannot always supply them,
because a reshape can spread one mesh axis over two array axes. So this module builds a new mesh.
"""

import math
from collections.abc import Iterator

import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

type AxisNames = tuple[str, ...]  # The mesh axes that split one axis of an array.


def count_shards(array: ShapeDtypeStruct) -> int:
    """Returns the number of distinct shards of `array`. Replicas of a shard count once."""
    return len(np.unique(_get_shard_offsets(array.sharding, array.ndim), axis=0))


def find_mesh(sharding: Sharding, rank: int) -> tuple[Mesh, list[AxisNames]]:
    """Finds a mesh, with axes of prime sizes, on which a `PartitionSpec` expresses `sharding`.

    Args:
        sharding: The tiling of an array.
        rank: The rank of that array.

    Returns:
        The mesh, and for each array axis the mesh axes that split it. If no mesh can express the
        tiling, no axis is split, which makes XLA gather the array.
    """
    devices = np.array(list(sharding.devices_indices_map((sharding.num_devices,) * rank)))
    offsets = _get_shard_offsets(sharding, rank)
    for sizes in _list_factorizations(len(devices)):
        names = tuple(f"factor_{index}" for index in range(len(sizes)))
        mesh = Mesh(devices.reshape(sizes), names)
        # The stride of a mesh axis is the offset of the shard that is one device along that axis.
        strides = {name: offsets[math.prod(sizes[index + 1 :])] for index, name in enumerate(names)}
        if any(np.count_nonzero(stride) > 1 for stride in strides.values()):
            continue  # A mesh axis can split only one axis of an array.
        names_per_axis = [_get_splitting_axes(strides, axis) for axis in range(rank)]
        if NamedSharding(mesh, PartitionSpec(*names_per_axis)).is_equivalent_to(sharding, rank):
            return mesh, names_per_axis
    return mesh, [()] * rank


def _get_splitting_axes(strides: dict[str, np.ndarray], axis: int) -> AxisNames:
    """Returns the mesh axes that have a stride along array axis `axis`, largest stride first."""
    names = [name for name, stride in strides.items() if stride[axis]]
    return tuple(sorted(names, key=lambda name: -strides[name][axis]))


def _get_shard_offsets(sharding: Sharding, rank: int) -> np.ndarray:
    """Returns a (device count, rank) array of the index at which each device's shard starts.

    The indices refer to an array whose size along every axis is the device count, since any tiling
    divides that shape evenly.
    """
    indices = sharding.devices_indices_map((sharding.num_devices,) * rank)
    return np.array([[interval.start or 0 for interval in index] for index in indices.values()])


def _list_factorizations(number: int) -> Iterator[tuple[int, ...]]:
    """Yields the prime factors of `number` in each distinct order."""
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % divisor for divisor in range(2, factor)):
            yield from ((factor, *rest) for rest in _list_factorizations(number // factor))
