"""Decides which calls the CPU kernels take, and hands them their buffers."""

import math
from functools import partial

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_layernorm._src.backends.canonical import classify_axes, get_parameter_period, run_canonical
from jax_layernorm._src.backends.cpu import derivative, kernel
from jax_layernorm._src.backends.cpu.addressing import Arguments, Results
from jax_layernorm._src.backends.cpu.forward import Parameters
from jax_layernorm._src.backends.cpu.plan import CallShapes, Plan, Variant, plan_call
from jax_layernorm._src.backends.interface import KernelBackend, UnsupportedError
from jax_layernorm._src.core.operands import (
    Inputs,
    NormConfig,
    Outputs,
    Shaped,
    Standardized,
    get_full_shape,
    get_residual_out_dtype,
)
from jax_layernorm._src.llvm import ffi, host

_MIN_SLOW_TRANSPOSE_SIZE = 1 << 15  # elements


class CpuBackend(KernelBackend):
    def forward(self, inputs: Inputs[Array]) -> Outputs[Array]:
        self.check_supported(inputs)

        def run_kernel(canonical: Inputs[Array]) -> Outputs[Array]:
            describe = partial(ShapeDtypeStruct, get_full_shape(*canonical))
            outputs = Outputs[Shaped](describe(self.config.dtype))
            if canonical.residual is not None:
                dtype = get_residual_out_dtype(canonical.x, canonical.residual)
                outputs = outputs._replace(residual_out=describe(dtype))
            shape = get_full_shape(*inputs)
            period = get_parameter_period(self.config, inputs)
            return _call_kernel(
                self.config, shape, Arguments(canonical), Results(outputs), period
            ).outputs

        return run_canonical(run_kernel, self.config, inputs, takes_columns=True)

    def backward(self, inputs: Inputs[Array], cotangents: Outputs[Array]) -> Inputs[Array]:
        self.check_supported(inputs)

        def run_kernel(canonical: Inputs[Array], incoming: Outputs[Array]) -> Inputs[Array]:
            dx = ShapeDtypeStruct(incoming.y.shape, canonical.x.dtype)
            results = Results(
                gradients=Inputs[Shaped](dx, scale=canonical.scale, bias=canonical.bias)
            )
            if not self.config.activation:
                canonical = canonical._replace(bias=None)
            shape = get_full_shape(*inputs, *cotangents)
            return _call_kernel(
                self.config, shape, Arguments(canonical, incoming), results
            ).gradients

        return run_canonical(run_kernel, self.config, inputs, cotangents, takes_columns=True)

    def standardize(self, inputs: Inputs[Array]) -> Standardized[Array]:
        self.check_supported(inputs)
        config = NormConfig(self.config.axes, self.config.center, inputs.epsilon.dtype)

        def run_kernel(canonical: Inputs[Array]) -> Standardized[Array]:
            shape = get_full_shape(*canonical)
            xhat = ShapeDtypeStruct(shape, config.dtype)
            rstd = ShapeDtypeStruct((*shape[:3], 1, shape[4]), config.dtype)
            expected = Results[Shaped](Outputs(xhat), rstd=rstd)
            results = _call_kernel(config, get_full_shape(*inputs), Arguments(canonical), expected)
            assert results.rstd is not None
            return Standardized(results.outputs.y, results.rstd)

        return run_canonical(run_kernel, self.config, inputs, takes_columns=True)

    def differentiate(self, standardized: Standardized[Array], directions: list[Array]) -> Array:
        self.check_supported(Inputs(x=standardized.xhat), takes_columns=False)
        return derivative.differentiate(self.config, standardized, directions)

    def check_supported(self, inputs: Inputs[Array], takes_columns: bool = True) -> None:
        if self.target.is_exported:
            raise UnsupportedError("an exported program may run where the kernel cannot")
        super().check_supported(inputs)
        dtypes = [self.config.dtype, *(operand.dtype for operand in jax.tree.leaves(inputs))]
        if np.float16 in dtypes and not host.can_convert_float16():
            raise UnsupportedError("this processor has no float16 conversions")
        shape = get_full_shape(*inputs)
        if self.config.implementations is None and math.prod(shape) >= _MIN_SLOW_TRANSPOSE_SIZE:
            order = classify_axes(self.config, inputs, shape, takes_columns).order
            order = [axis for axis in order if shape[axis] > 1]
            if order != sorted(order):
                raise UnsupportedError("it would have to transpose x")


def _call_kernel(
    config: NormConfig,
    original_shape: tuple[int, ...],
    arguments: Arguments[Array],
    expected: Results[Shaped],
    parameter_period: int = 0,
) -> Results[Array]:
    """The operands have canonical shapes. `expected` gives the results' shapes and dtypes."""
    variant, plan = plan_call(
        CallShapes(config, *arguments, expected.outputs, expected.gradients, parameter_period)
    )
    if variant.parameter_period:  # XLA then never stores the rest of their broadcast
        inputs = arguments.inputs
        scale, bias = jax.tree.map(
            lambda array: array[..., : variant.parameters_per_head, :], (inputs.scale, inputs.bias)
        )
        arguments = Arguments(inputs._replace(scale=scale, bias=bias))
    buffers = _add_temporary_buffers(variant, plan, expected)

    def get_buffer_shape(buffer: Shaped, is_squeezed: bool) -> list[int]:
        """XLA would fuse a reshape into a neighbouring loop, and slow that loop down."""
        shape = original_shape if buffer.size == math.prod(original_shape) else buffer.shape
        return [size for size in shape if size != 1 or not is_squeezed]

    # Axes of size 1 cost a copy if an argument keeps them, or if a result gains them. Those of
    # xhat and rstd go, so that XLA merges equal calls to which vmap gave different ones.
    squeezes_results = expected.rstd is not None
    results = ffi.call_kernel(
        "jax_layernorm_forward" if expected.gradients.x is None else "jax_layernorm_backward",
        kernel.run_layer,
        variant,
        plan,
        jax.tree.map(lambda array: array.reshape(get_buffer_shape(array, True)), arguments),
        jax.tree.map(
            lambda buffer: ShapeDtypeStruct(
                get_buffer_shape(buffer, squeezes_results), buffer.dtype
            ),
            buffers,
        ),
    )
    restored: Results[Array] = jax.tree.map(
        lambda array, like: array.reshape(like.shape).astype(like.dtype),
        results._replace(partial_sums=Inputs(), scratch=None),
        expected,
    )
    return restored


def _add_temporary_buffers(
    variant: Variant, plan: Plan[int], results: Results[Shaped]
) -> Results[Shaped]:
    dtype = variant.layout.dtype
    if variant.has_parts:
        size = plan.group_count * plan.blocks_per_group * variant.scratch_size
        results = results._replace(scratch=ShapeDtypeStruct((size,), dtype))
    if variant.options.parameters is not Parameters.PER_FEATURE:
        return results
    gradients = results.get_parameter_sums()
    needs_conversion = any(gradient.dtype != dtype for gradient in jax.tree.leaves(gradients))
    if plan.chunks_per_group == 1 and not needs_conversion:
        return results
    size = plan.group_count * plan.chunks_per_group * variant.parameter_count
    partial_sums = jax.tree.map(lambda _: ShapeDtypeStruct((size,), dtype), gradients)
    return results._replace(partial_sums=partial_sums)
