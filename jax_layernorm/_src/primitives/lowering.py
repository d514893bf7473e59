"""The lowering rules, which replace each primitive with the operations of a back end.

JAX calls a lowering rule once it knows the platform and the devices. The rule takes one of three
routes:

1. If Explicit mesh axes split only the batch, it binds the primitive again inside a `shard_map`
   (explicit_axes.py). Lowering that inner primitive takes route 3.
2. If XLA will partition the program and the back end is a kernel, it binds the primitive again
   inside a `custom_partitioning` call (auto_axes.py). That also ends in route 3, for each shard.
3. Otherwise it calls the back end's method for the primitive, and lowers the operations it traces.

This file and auto_axes.py are the only ones that read JAX's lowering context, whose fields JAX does
not document.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.backends.interface import (
    Backend,
    GpuSpec,
    KernelBackend,
    Target,
    UnsupportedError,
)
from jax_layernorm._src.backends.xla.backend import XlaBackend
from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    Outputs,
    Standardized,
    get_full_shape,
)
from jax_layernorm._src.primitives import auto_axes, autodiff, definitions, explicit_axes
from jax_layernorm._src.primitives.definitions import PrimitiveParams

# An evaluator computes one primitive on a back end. It takes the back end, the primitive's
# parameters and its records of operands, and returns a record of results.
type Evaluator = Callable[..., AnyRecord]
type IrValue = Any  # This is ir.Value, which is generic for type checkers but not at run time.


# The evaluators.


def _evaluate_forward(
    backend: Backend, _: PrimitiveParams, inputs: Inputs[Array]
) -> Outputs[Array]:
    return backend.forward(inputs)


def _evaluate_backward(
    backend: Backend, params: PrimitiveParams, inputs: Inputs[Array], cotangents: Outputs[Array]
) -> Inputs[Array]:
    requested = Inputs(*params.results)
    # A kernel computes the gradient of every parameter that it is given, even if nothing uses it.
    # The other gradients depend on the bias only through an activation.
    needs_bias = requested.bias or params.config.activation
    if isinstance(backend, KernelBackend) and not needs_bias:
        inputs = inputs._replace(bias=None)
    gradients = backend.backward(inputs, cotangents)
    if requested.epsilon and gradients.epsilon is None:  # A back end may omit this gradient.
        depsilon = autodiff.expand_backward(params.config, inputs, cotangents).epsilon
        return gradients._replace(epsilon=depsilon)
    return gradients


def _evaluate_standardize(
    backend: Backend, _: PrimitiveParams, inputs: Inputs[Array]
) -> Standardized[Array]:
    return backend.standardize(inputs)


def _evaluate_derivative(
    backend: Backend, params: PrimitiveParams, inputs: Inputs[Array], *directions: Inputs[Array]
) -> Standardized[Array]:
    # All derivatives at the same x bind equal standardize primitives, which XLA computes only once.
    standardized = definitions.standardize(params.config, inputs)
    return Standardized(backend.differentiate(standardized, [record.x for record in directions]))


# What the lowering context says about the program.


def read_target(platform: str | None, context: mlir.LoweringRuleContext) -> Target:
    """Collects what a back end needs to know about the program that is being lowered.

    Args:
        platform: The platform of the lowering rule: "cpu", "cuda", or None for any other.
        context: The context that JAX passed to that rule.

    Returns:
        The target. It describes a default GPU if none is attached.
    """
    module = context.module_context
    gpu = GpuSpec()
    if platform == "cuda" and module.backend is not None:
        device = module.backend.devices()[0]
        if device.platform == "gpu":
            gpu = GpuSpec(device.device_kind, device.compute_capability, device.core_count)
    is_partitioned = auto_axes.get_device_group(context).size > 1
    return Target(platform, module.lowering_parameters.for_export, is_partitioned, gpu)


def _check_program_platform(platform: str | None, context: mlir.LoweringRuleContext) -> None:
    """Raises UnsupportedError unless the whole program is being compiled for `platform` alone.

    A kernel is a custom call that only its own platform's runtime can resolve. JAX also selects
    the CPU rule for the parts of a GPU or TPU program that are under `compute_on("device_host")`,
    and the GPU runtime aborts the process if it meets the CPU kernel there.
    """
    module = context.module_context
    # `module.platforms` cannot show this case, because JAX narrows it inside a platform's rule.
    if module.shape_poly_state.has_platform_index_argument:
        raise UnsupportedError("the program is being lowered for several platforms")
    if platform not in module.platforms:
        raise UnsupportedError(
            f"compute_on places this call on {platform}, in a program that is being compiled for "
            f"{module.platforms[0]}"
        )


# The lowering rules.


@dataclasses.dataclass(frozen=True)
class _Equation:
    """One application of a primitive, as JAX passes it to a lowering rule."""

    primitive: Primitive
    params: PrimitiveParams
    context: mlir.LoweringRuleContext
    values: tuple[IrValue, ...]  # The flat operands, already lowered.

    @property
    def avals(self) -> Sequence[ShapedArray]:
        """The abstract value of each of `values`."""
        return cast(Sequence[ShapedArray], self.context.avals_in)

    def lower_as(self, function: Callable[..., AnyRecord]) -> list[IrValue]:
        """Lowers the JAX operations of `function(*operand records)` in place of the primitive."""

        def call_flat(*operands: Array) -> list[Array]:
            return self.params.flatten_results(function(*self.params.unflatten_operands(operands)))

        with definitions.enable_operand_precision(self.avals):
            return list(mlir.lower_fun(call_flat)(self.context, *self.values))

    def append_fallback(self, results: Sequence[IrValue]) -> "_Equation":
        """Returns this equation with the lowered `results` as one more record of operands.

        auto_axes.py explains this *fallback*.
        """
        operands = (*self.params.operands, self.params.results)
        return _Equation(
            self.primitive,
            dataclasses.replace(self.params, operands=operands),
            self.context.replace(avals_in=(*self.avals, *self.context.avals_out)),
            (*self.values, *results),
        )


def _lower_tangent(
    context: mlir.LoweringRuleContext, *values: IrValue, params: PrimitiveParams
) -> list[IrValue]:
    """Expands the tangent primitive into the others, since no back end implements it."""
    equation = _Equation(definitions.tangent_p, params, context, values)
    return equation.lower_as(partial(autodiff.expand_tangent, params.config))


def _lower_primitive(
    primitive: Primitive,
    evaluate: Evaluator,
    platform: str | None,
    context: mlir.LoweringRuleContext,
    *values: IrValue,
    params: PrimitiveParams,
) -> list[IrValue]:
    """Lowers any primitive but tangent, on the first back end that supports the call."""
    equation = _Equation(primitive, params, context, values)
    config = params.config
    if explicit_axes.can_bind_in_shard_map(config, equation.avals):
        result_avals = params.unflatten_results(context.avals_out)
        bind = partial(explicit_axes.bind_in_shard_map, primitive, config, result_avals)
        return equation.lower_as(bind)

    target = read_target(platform, context)
    inputs = params.unflatten_operands(equation.avals)[0]
    label = f"{primitive.name.removeprefix('layer_norm_')} {inputs.x.dtype}{list(inputs.x.shape)}"
    names = config.implementations or dispatch.get_default_names(target)
    if 0 in get_full_shape(*equation.avals):
        label += ", which is empty,"
        names = ("xla",)
    elif primitive in (definitions.standardize_p, definitions.derivative_p):
        # A kernel need not implement these two, and naming it must not rule out forward mode.
        names = (*names, "xla")

    def lower_on_backend(backend: Backend) -> list[IrValue]:
        if isinstance(backend, KernelBackend):
            _check_program_platform(platform, context)
            if target.is_partitioned:
                backend.check_supported(inputs)
                xla = partial(evaluate, XlaBackend(target, config), params)
                return _lower_under_auto_axes(equation, target, xla if "xla" in names else None)
        return equation.lower_as(partial(evaluate, backend, params))

    return dispatch.lower_first_supported(lower_on_backend, names, target, config, label)


def _lower_under_auto_axes(
    equation: _Equation, target: Target, evaluate_on_xla: Callable[..., AnyRecord] | None
) -> list[IrValue]:
    """Lowers `equation` to a `custom_partitioning` call that runs a kernel on each shard.

    Args:
        equation: The primitive to lower, with its operands.
        target: What the program is being lowered for.
        evaluate_on_xla: Computes the fallback from the records of operands. It is None if the
            caller's `implementation` rules out the XLA back end.

    Returns:
        The flat results.

    Raises:
        UnsupportedError: If `custom_partitioning` cannot be used in this program.
    """
    primitive = equation.primitive
    params = equation.params
    auto_axes.check_jax_settings(params.config)
    group = auto_axes.get_device_group(equation.context)
    context = auto_axes.attach_devices(equation.context, target, group.size)
    call = dataclasses.replace(equation, context=context)
    shape = get_full_shape(*equation.avals)
    if evaluate_on_xla and auto_axes.needs_fallback(group, params.config, shape):
        call = call.append_fallback(equation.lower_as(evaluate_on_xla))
    bind = partial(auto_axes.bind_with_custom_partitioning, primitive, params, group)
    results = call.lower_as(bind)
    auto_axes.prevent_false_cache_hit(results[0].owner, primitive, params)
    return results


def _register_lowering(primitive: Primitive, evaluate: Evaluator) -> None:
    for platform in ("cpu", "cuda", None):
        rule = partial(_lower_primitive, primitive, evaluate, platform)
        mlir.register_lowering(primitive, rule, platform)


_register_lowering(definitions.forward_p, _evaluate_forward)
_register_lowering(definitions.backward_p, _evaluate_backward)
_register_lowering(definitions.standardize_p, _evaluate_standardize)
_register_lowering(definitions.derivative_p, _evaluate_derivative)
mlir.register_lowering(definitions.tangent_p, _lower_tangent)
