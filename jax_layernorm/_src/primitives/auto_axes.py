"""Runs a kernel on each device's shard, under Auto mesh axes.

XLA decides how to shard arrays over Auto axes after lowering, and it cannot partition a kernel. So
the primitive is lowered to a `custom_partitioning` call. XLA later calls auto_callback.py with the
shardings that it selected, and gets the per-device program back.

A kernel cannot run on every sharding, and in the callback it is too late to have XLA partition the
XLA back end's operations instead. Where such a sharding is possible, the XLA back end's results are
therefore passed to the call as extra operands, named the *fallback*. The callback either runs the
kernel or returns the fallback, and XLA deletes the computation that is not used.
"""

import itertools
import math
import uuid
from collections.abc import Sequence
from functools import partial

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_layernorm._src.backends.interface import Target, UnsupportedError
from jax_layernorm._src.core.operands import AnyRecord, NormConfig, Shaped
from jax_layernorm._src.primitives import auto_callback, definitions
from jax_layernorm._src.primitives.auto_callback import DeviceGroup
from jax_layernorm._src.primitives.definitions import PrimitiveParams

_POINTER_FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"
_FIRST_VERSION_WITHOUT_GSPMD = (0, 12, 1)  # From here on, JAX ignores jax_use_shardy_partitioner.
_ALTERNATIVES = "Explicit axes and jax.shard_map have no such limit"


def check_jax_settings(config: NormConfig) -> None:
    """Checks that JAX's partitioner and compilation cache allow a kernel under Auto axes.

    `custom_partitioning` puts the address of its callback into the program, so JAX's persistent
    compilation cache misses in every process. By default we prefer the cache to the kernel.

    Args:
        config: The configuration of the call, whose `implementations` may rule out XLA.

    Raises:
        UnsupportedError: If the kernel must not be used. The message names the setting.
    """
    settings = jax.config.values
    has_gspmd = jax.__version_info__ < _FIRST_VERSION_WITHOUT_GSPMD
    if has_gspmd and not settings["jax_use_shardy_partitioner"]:
        raise UnsupportedError(
            "under Auto mesh axes it needs the Shardy partitioner, but "
            f"jax_use_shardy_partitioner=False selects GSPMD ({_ALTERNATIVES})"
        )
    if not (settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]):
        return
    if settings[_POINTER_FLAG]:
        raise UnsupportedError(
            "under Auto mesh axes it cannot be loaded from the persistent compilation cache, as "
            f"{_POINTER_FLAG}=True requires ({_ALTERNATIVES})"
        )
    if config.implementations is None or "xla" in config.implementations:
        raise UnsupportedError(
            "under Auto mesh axes it would make the persistent compilation cache "
            f"(jax_compilation_cache_dir) miss in every process ({_ALTERNATIVES})"
        )


def get_device_group(context: mlir.LoweringRuleContext) -> DeviceGroup:
    """Returns the devices over which XLA will partition the operation that is being lowered."""
    axis_context = context.module_context.axis_context
    if isinstance(axis_context, mlir.ShardingContext):
        return DeviceGroup(axis_context.num_devices)
    # The operation is inside a shard_map or a pmap.
    mesh = auto_callback.create_manual_mesh(axis_context.mesh)
    axes = tuple(name for name in mesh.axis_names if name not in axis_context.manual_axes)
    return DeviceGroup(math.prod(mesh.shape[name] for name in axes), mesh, axes)


def attach_devices(
    context: mlir.LoweringRuleContext, target: Target, device_count: int
) -> mlir.LoweringRuleContext:
    """Returns `context` with a list of devices, which `custom_partitioning` needs to be lowered.

    It uses only the devices' indices, so any `device_count` devices of the platform will do.
    Asking JAX for the program's own devices would break lowering for an `AbstractMesh`.

    Raises:
        UnsupportedError: If the program is being exported, or too few devices are attached.
    """
    module = context.module_context
    if target.is_exported or module.backend is None or module.backend.device_count() < device_count:
        raise UnsupportedError("under Auto mesh axes it needs the devices to be attached")
    devices = tuple(module.backend.devices()[:device_count])
    axis_context = mlir.ShardingContext(device_count, devices)
    result: mlir.LoweringRuleContext = context.replace(
        module_context=module.replace(axis_context=axis_context)
    )
    return result


def needs_fallback(group: DeviceGroup, config: NormConfig, shape: tuple[int, ...]) -> bool:
    """Returns whether XLA could select a sharding of `shape` that the callback cannot run on."""
    feature_sizes = [shape[axis] for axis in config.axes]
    can_be_padded = any(size > 1 and size % group.size for size in feature_sizes)
    return group.is_inside_shard_map or can_be_padded


def bind_with_custom_partitioning(
    primitive: Primitive, params: PrimitiveParams, group: DeviceGroup, *records: AnyRecord
) -> AnyRecord:
    """Binds `primitive` inside a `custom_partitioning` call.

    Args:
        primitive: The primitive to bind.
        params: Its parameters.
        group: The devices over which XLA will partition it.
        *records: The primitive's operands, optionally followed by the fallback.

    Returns:
        The primitive's results.
    """

    def bind(operands: Sequence[AnyRecord], _: Sequence[AnyRecord]) -> AnyRecord:
        return definitions.bind(primitive, params.config, params.results, *operands)

    operands = records[: len(params.operands)]
    fallback = records[len(params.operands) :]
    result_types = jax.eval_shape(bind, operands, fallback)
    call = custom_partitioning(bind)
    call.def_partition(
        partial(auto_callback.partition_primitive, primitive, params, group),
        decode_shardings=False,
        sharding_rule=_create_sharding_rule(records, result_types),
    )
    results: AnyRecord = call(operands, fallback)
    return results


def _create_sharding_rule(operands: Sequence[AnyRecord], results: AnyRecord) -> SdyShardingRule:
    """Tells the partitioner, Shardy, that all operands and results are sharded alike.

    A rule labels each array axis with a *factor*, like a letter of an einsum. Axes that have the
    same factor get the same sharding. A broadcast axis, of size 1, gets a factor of its own.
    """
    counter = itertools.count()

    def label_axes(array: Shaped) -> ArrayMapping:
        factors = [
            f"broadcast{next(counter)}" if size == 1 else f"axis{axis}"
            for axis, size in enumerate(array.shape)
        ]
        return ArrayMapping(*factors)

    return SdyShardingRule(
        tuple(map(label_axes, jax.tree.leaves(operands))),
        tuple(map(label_axes, jax.tree.leaves(results))),
    )


def prevent_false_cache_hit(call: ir.OpView, primitive: Primitive, params: PrimitiveParams) -> None:
    """Adds an attribute to the lowered `custom_partitioning` operation `call`, for the cache key.

    The callback's address is all that distinguishes, say, a LayerNorm from an RMSNorm in the
    program. Python reuses addresses, so the persistent cache could return the wrong executable.
    `check_jax_settings` cannot rule that out: a kernel may be named, and JAX may use a cache that
    is not configured at the time of lowering.
    """
    # A random value forces a miss, so that the callback runs and loads the kernel. The processes of
    # a distributed job need equal values, because they exchange profiles under this cache key.
    is_distributed = jax.distributed.is_initialized()
    identifier = repr((primitive, params)) if is_distributed else uuid.uuid4().hex
    call.attributes["jax_layernorm.call_id"] = ir.StringAttr.get(identifier)
