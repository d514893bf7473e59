"""Runs a primitive on each device's shard, under Explicit mesh axes.

Explicit axes are part of an array's type, so the lowering rule can see that they split only the
batch. It then wraps the primitive in a `shard_map`, inside which a kernel sees one plain shard.
"""

from collections.abc import Sequence
from functools import partial

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jax_layernorm._src.backends.interface import splits_features
from jax_layernorm._src.core.operands import AnyRecord, NormConfig, map_operands
from jax_layernorm._src.primitives import alignment, shards


def can_bind_in_shard_map(config: NormConfig, avals: Sequence[ShapedArray]) -> bool:
    """Returns whether only Explicit axes split the operands, and no sample is split."""
    sharding = alignment.get_full_sharding(avals)
    mesh = sharding.mesh
    if not mesh.explicit_axes or any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        return False
    return not splits_features(config, sharding)


def bind_in_shard_map[Record: AnyRecord](
    primitive: Primitive, config: NormConfig, result_avals: Record, *records: AnyRecord
) -> Record:
    """Binds `primitive` to each device's shards, inside a `shard_map` over the whole mesh.

    Args:
        primitive: The primitive to bind.
        config: Its static configuration.
        result_avals: The abstract value of each result to compute, with its sharding.
        *records: The primitive's operands, for which `can_bind_in_shard_map` holds.

    Returns:
        The results, sharded like `result_avals`.
    """
    sharding = alignment.get_full_sharding(map(jax.typeof, jax.tree.leaves(records)))
    result_specs = map_operands(lambda _, aval: aval.sharding.spec, result_avals)
    sum_gradient = partial(shards.sum_over_devices, sharding.spec)
    results: Record = jax.shard_map(
        partial(shards.bind_on_shard, primitive, config, sum_gradient, result_specs),
        mesh=sharding.mesh,
        in_specs=jax.tree.map(lambda value: jax.typeof(value).sharding.spec, records),
        out_specs=result_specs,
        axis_names=frozenset(sharding.mesh.explicit_axes + sharding.mesh.auto_axes),
        check_vma=False,
    )(*records)
    return results
