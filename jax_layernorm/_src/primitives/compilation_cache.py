"""Lets JAX's persistent compilation cache store kernels that run under Auto mesh axes.

`custom_partitioning` identifies its callback by an address in the program, so the cache would miss
in every new process. A digest of all that the callback depends on replaces that address.
"""

import hashlib
import itertools
import math
from collections.abc import MutableMapping, Sequence
from functools import cache, partial
from pathlib import Path

import jax
from jax import ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_layernorm._src.backends.interface import Target, UnsupportedError
from jax_layernorm._src.core.operands import get_full_shape
from jax_layernorm._src.primitives import definitions, partitioning
from jax_layernorm._src.primitives.auto_axes import EMPTY_MESH, DeviceGroup
from jax_layernorm._src.primitives.definitions import PrimitiveParams


def prepare_key(
    primitive: Primitive,
    params: PrimitiveParams,
    target: Target,
    group: DeviceGroup,
    avals: Sequence[ShapedArray],
) -> str | None:
    """The callback's key, or None with no cache. Loads the kernels that a cached program calls."""
    flags = jax.config.values
    if not (flags["jax_enable_compilation_cache"] and flags["jax_compilation_cache_dir"]):
        return None
    get_callback_registry()
    # After a cache hit XLA never calls back, so the shape of a shard stays unknown. The CPU kernel
    # is linked for each shape. A GPU's is inside the executable, and needs only its runtime.
    tilings = _list_tilings(get_full_shape(*avals), params.config.axes, group.size)
    if target.platform != "cpu":
        tilings = [max(tilings, key=math.prod)]
    # These name the CPU kernels, which differ between processors.
    programs = [_lower_shard(primitive, params, target, avals, tiling) for tiling in tilings]
    types = [(aval.shape, aval.dtype) for aval in avals]
    description = repr((jax.__version__, primitive.name, params, target, group, types, programs))
    return hashlib.sha256(_hash_sources() + description.encode()).hexdigest()


@cache
def _hash_sources() -> bytes:
    paths = sorted(Path(__file__).parent.rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def replace_pointer(context: mlir.LoweringRuleContext, call: ir.OpView, key: str) -> None:
    """Has `call`, from `custom_partitioning`, find its callback under `key`."""
    registry = get_callback_registry()
    pointer = ir.StringAttr(call.attributes["backend_config"]).value
    # The registry's references are weak, and programs with equal keys share its one entry.
    callback = registry.setdefault(key.encode(), registry[pointer.encode()])
    context.module_context.add_keepalive(callback)
    call.attributes["backend_config"] = ir.StringAttr.get(key)


def get_callback_registry() -> MutableMapping[bytes, object]:
    """The package's only private import from JAX. Raises UnsupportedError if it has moved."""
    try:
        from jax._src.custom_partitioning import _sharding_callbacks
    except ImportError as error:
        raise UnsupportedError(
            f"under Auto mesh axes JAX {jax.__version__} cannot store it in "
            "jax_compilation_cache_dir; use Explicit axes or jax.shard_map"
        ) from error
    return _sharding_callbacks


def _list_tilings(
    shape: tuple[int, ...], normalized_axes: tuple[int, ...], device_count: int
) -> list[tuple[int, ...]]:
    """Each way to split `shape` between samples, as the shard count along each axis."""
    divisors = [count for count in range(1, device_count + 1) if device_count % count == 0]
    choices = [[1] if n == 1 or a in normalized_axes else divisors for a, n in enumerate(shape)]
    tilings = itertools.product(*choices)
    return [counts for counts in tilings if device_count % math.prod(counts) == 0]


def _lower_shard(
    primitive: Primitive,
    params: PrimitiveParams,
    target: Target,
    avals: Sequence[ShapedArray],
    shard_counts: tuple[int, ...],
) -> str:
    """The primitive's program for one shard. Lowering it loads its kernels."""

    def get_shard_type(aval: ShapedArray) -> ShapeDtypeStruct:
        pairs = zip(aval.shape, shard_counts, strict=True)
        return ShapeDtypeStruct([math.ceil(size / count) for size, count in pairs], aval.dtype)

    assert target.platform is not None  # every kernel has one
    bind = partial(definitions.bind, primitive, params.config, params.results)
    run_shard = partial(partitioning.run_shard, bind, lambda part, _: part, params.results)
    with jax.sharding.use_abstract_mesh(EMPTY_MESH), definitions.enable_operand_precision(avals):
        shards = params.unflatten_operands([get_shard_type(aval) for aval in avals])
        traced = jax.jit(run_shard).trace(*shards)
        text: str = traced.lower(lowering_platforms=(target.platform,)).as_text()
    return text
