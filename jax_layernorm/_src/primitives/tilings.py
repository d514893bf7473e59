"""Names the axes of the shardings that XLA reports, which are tilings of the devices.

They need not follow the user's mesh: a reshape can split a mesh axis in two.
"""

import math
from collections.abc import Iterator

import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

type AxisNames = tuple[str, ...]  # the mesh axes that split one axis of an array


def count_shards(array: ShapeDtypeStruct) -> int:
    return len(np.unique(_get_shard_indices(array.sharding, array.ndim), axis=0))


def _get_shard_indices(sharding: Sharding, rank: int) -> np.ndarray:
    """For each device, in order, where its shard starts along each axis of a divisible shape."""
    slices = sharding.devices_indices_map((sharding.num_devices,) * rank)
    return np.array([[part.start or 0 for part in index] for index in slices.values()])


def find_mesh(sharding: Sharding, rank: int) -> tuple[Mesh, list[AxisNames]]:
    """A mesh with axes of prime sizes, and the names that give `sharding` on it."""
    devices = np.array(list(sharding.devices_indices_map((sharding.num_devices,) * rank)))
    starts = _get_shard_indices(sharding, rank)
    for sizes in _factorize(len(devices)):
        names = tuple(f"factor_{index}" for index in range(len(sizes)))
        mesh = Mesh(devices.reshape(sizes), names)
        # How far one step along each mesh axis moves a shard. The major axis moves it furthest.
        steps = {name: starts[math.prod(sizes[index + 1 :])] for index, name in enumerate(names)}
        if any(np.count_nonzero(step) > 1 for step in steps.values()):
            continue  # a mesh axis can split only one axis of an array
        names_per_axis = [
            tuple(sorted((n for n in names if steps[n][axis]), key=lambda n: -steps[n][axis]))
            for axis in range(rank)
        ]
        if NamedSharding(mesh, PartitionSpec(*names_per_axis)).is_equivalent_to(sharding, rank):
            return mesh, names_per_axis
    return mesh, [()] * rank  # no mesh gives this tiling, so XLA must gather


def _factorize(number: int) -> Iterator[tuple[int, ...]]:
    """Yields the prime factors of `number` in each distinct order."""
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % divisor for divisor in range(2, factor)):
            yield from ((factor, *rest) for rest in _factorize(number // factor))
