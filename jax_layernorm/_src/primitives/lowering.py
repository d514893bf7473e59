"""Lowers each primitive to a back end, now that the platform and the partitioning are known."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.backends.interface import Backend, GpuSpec, KernelBackend, Target
from jax_layernorm._src.backends.xla.backend import XlaBackend
from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    Outputs,
    Standardized,
    get_full_shape,
)
from jax_layernorm._src.primitives import (
    auto_axes,
    autodiff,
    definitions,
    explicit_axes,
)
from jax_layernorm._src.primitives.definitions import PrimitiveParams

# Takes a back end, the primitive's params and its records of operands.
type Evaluator = Callable[..., AnyRecord]
type Lowered = Sequence[IrValue]
type IrValue = Any  # ir.Value is generic only to type checkers


def _evaluate_forward(
    backend: Backend, _: PrimitiveParams, inputs: Inputs[Array]
) -> Outputs[Array]:
    return backend.forward(inputs)


def _evaluate_backward(
    backend: Backend, params: PrimitiveParams, inputs: Inputs[Array], cotangents: Outputs[Array]
) -> Inputs[Array]:
    used_gradients = Inputs(*params.results)
    is_kernel = isinstance(backend, KernelBackend)
    if is_kernel and not (used_gradients.bias or params.config.activation):
        inputs = inputs._replace(bias=None)  # which spares it the sums for that gradient
    gradients = backend.backward(inputs, cotangents)
    if used_gradients.epsilon and gradients.epsilon is None:
        epsilon = autodiff.expand_backward(params.config, inputs, cotangents).epsilon
        return gradients._replace(epsilon=epsilon)
    return gradients


def _evaluate_standardize(
    backend: Backend, _: PrimitiveParams, inputs: Inputs[Array]
) -> Standardized[Array]:
    return backend.standardize(inputs)


def _evaluate_derivative(
    backend: Backend, params: PrimitiveParams, inputs: Inputs[Array], *directions: Inputs[Array]
) -> Standardized[Array]:
    standardized = definitions.standardize(params.config, inputs)  # XLA merges the equal calls
    return Standardized(backend.differentiate(standardized, [record.x for record in directions]))


def read_target(platform: str | None, context: mlir.LoweringRuleContext) -> Target:
    """Reads JAX's undocumented lowering context, as only auto_axes.py also does."""
    module = context.module_context
    axis_context = module.axis_context
    if isinstance(axis_context, mlir.SPMDAxisContext):  # inside shard_map or pmap
        axis_sizes = axis_context.mesh.shape.items()
        shard_counts = [size for name, size in axis_sizes if name not in axis_context.manual_axes]
    else:
        shard_counts = [axis_context.num_devices]
    gpu = GpuSpec()
    if platform == "cuda" and module.backend is not None:
        device = module.backend.devices()[0]
        if device.platform == "gpu":
            gpu = GpuSpec(device.device_kind, device.compute_capability, device.core_count)
    is_partitioned = any(count > 1 for count in shard_counts)
    return Target(platform, module.lowering_parameters.for_export, is_partitioned, gpu)


def _get_avals(context: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], context.avals_in)


def _lower_function(
    context: mlir.LoweringRuleContext,
    values: tuple[IrValue, ...],
    params: PrimitiveParams,
    function: Callable[..., AnyRecord],
) -> Lowered:
    """Lowers `function(*records of operands)`."""

    def call_flat(*operands: Array) -> list[Array]:
        return params.flatten_results(function(*params.unflatten_operands(operands)))

    with definitions.enable_operand_precision(_get_avals(context)):
        return list(mlir.lower_fun(call_flat)(context, *values))


def _lower_tangent(
    context: mlir.LoweringRuleContext, *values: IrValue, params: PrimitiveParams
) -> Lowered:
    return _lower_function(context, values, params, partial(autodiff.expand_tangent, params.config))


def _lower_on_backend(
    primitive: Primitive,
    evaluate: Evaluator,
    platform: str | None,
    context: mlir.LoweringRuleContext,
    *values: IrValue,
    params: PrimitiveParams,
) -> Lowered:
    config = params.config
    avals = _get_avals(context)
    lower = partial(_lower_function, context, values, params)
    if explicit_axes.can_bind_in_shard_map(config, avals):
        result_avals = params.unflatten_results(context.avals_out)
        return lower(partial(explicit_axes.bind_in_shard_map, primitive, config, result_avals))

    target = read_target(platform, context)
    inputs = params.unflatten_operands(avals)[0]
    label = f"{primitive.name.removeprefix('layer_norm_')} {inputs.x.dtype}{list(inputs.x.shape)}"
    names = config.implementations or dispatch.get_default_names(target)
    if 0 in get_full_shape(*avals):
        label += ", which is empty,"
        names = ("xla",)
    elif primitive in (definitions.standardize_p, definitions.derivative_p):
        names = (*names, "xla")  # naming a kernel that lacks these must not rule out jvp

    def lower_on(backend: Backend) -> Lowered:
        if not (target.is_partitioned and isinstance(backend, KernelBackend)):
            return lower(partial(evaluate, backend, params))
        backend.check_supported(inputs)
        lower_on_xla = partial(lower_on, XlaBackend(target, config)) if "xla" in names else None
        return _lower_under_auto_axes(primitive, context, values, params, target, lower_on_xla)

    return dispatch.lower_first_supported(lower_on, names, target, config, label)


def _lower_under_auto_axes(
    primitive: Primitive,
    context: mlir.LoweringRuleContext,
    values: tuple[IrValue, ...],
    params: PrimitiveParams,
    target: Target,
    lower_on_xla: Callable[[], Lowered] | None,
) -> Lowered:
    avals = _get_avals(context)
    group = auto_axes.get_device_group(context)
    context = auto_axes.attach_devices(context, target, group.size)
    map_shards = partial(auto_axes.map_shards, primitive, params, group)
    if lower_on_xla and auto_axes.needs_fallback(group, params, get_full_shape(*avals)):
        values = (*values, *lower_on_xla())
        context = context.replace(avals_in=(*avals, *context.avals_out))
        params = dataclasses.replace(params, operands=(*params.operands, params.results))
    return _lower_function(context, values, params, map_shards)


def _register_lowering(primitive: Primitive, evaluate: Evaluator) -> None:
    for platform in ("cpu", "cuda", None):
        rule = partial(_lower_on_backend, primitive, evaluate, platform)
        mlir.register_lowering(primitive, rule, platform)


_register_lowering(definitions.forward_p, _evaluate_forward)
_register_lowering(definitions.backward_p, _evaluate_backward)
_register_lowering(definitions.standardize_p, _evaluate_standardize)
_register_lowering(definitions.derivative_p, _evaluate_derivative)
mlir.register_lowering(definitions.tangent_p, _lower_tangent)
