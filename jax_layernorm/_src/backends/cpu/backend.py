"""Decides which calls the CPU kernels support, and passes them their buffers."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_layernorm._src.backends.canonical import KernelLayouts, classify_axes, run_canonical
from jax_layernorm._src.backends.cpu import derivative, kernel, workspace
from jax_layernorm._src.backends.cpu.addressing import Arguments, Results
from jax_layernorm._src.backends.cpu.block_size import select_block_size
from jax_layernorm._src.backends.cpu.call_shapes import CallShapes
from jax_layernorm._src.backends.cpu.channel_axes import find_channel_split, get_ungrouped_shape
from jax_layernorm._src.backends.cpu.options import ParameterMode
from jax_layernorm._src.backends.cpu.schedule import Schedule, create_schedule
from jax_layernorm._src.backends.cpu.variant import KernelVariant, select_variant
from jax_layernorm._src.backends.interface import KernelBackend, UnsupportedError
from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    NormConfig,
    Outputs,
    Shaped,
    Standardized,
    get_full_shape,
    get_residual_out_dtype,
)
from jax_layernorm._src.llvm import ffi, host

# From this many elements, XLA is faster than the kernel together with a transposition of x.
_MIN_SLOW_TRANSPOSE_SIZE = 1 << 15


class CpuBackend(KernelBackend):
    """The back end that `implementation="llvm"` names."""

    def forward(self, inputs: Inputs[Array]) -> Outputs[Array]:
        self.check_supported(inputs)
        launcher = _create_launcher(self.config, inputs)

        def run_kernel(canonical: Inputs[Array]) -> Outputs[Array]:
            describe = partial(ShapeDtypeStruct, get_full_shape(*canonical))
            outputs = Outputs[Shaped](describe(self.config.dtype))
            if canonical.residual is not None:
                dtype = get_residual_out_dtype(canonical.x, canonical.residual)
                outputs = outputs._replace(residual_out=describe(dtype))
            return launcher.call_kernel(Arguments(canonical), Results(outputs)).outputs

        return launcher.run_canonical(run_kernel, inputs)

    def backward(self, inputs: Inputs[Array], cotangents: Outputs[Array]) -> Inputs[Array]:
        self.check_supported(inputs)
        launcher = _create_launcher(self.config, inputs, *cotangents)

        def run_kernel(canonical: Inputs[Array], incoming: Outputs[Array]) -> Inputs[Array]:
            dx = ShapeDtypeStruct(incoming.y.shape, canonical.x.dtype)
            gradients = Inputs[Shaped](dx, scale=canonical.scale, bias=canonical.bias)
            if not self.config.activation:  # Only an activation's derivative depends on the bias.
                canonical = canonical._replace(bias=None)
            arguments = Arguments(canonical, incoming)
            return launcher.call_kernel(arguments, Results(gradients=gradients)).gradients

        return launcher.run_canonical(run_kernel, inputs, cotangents)

    def standardize(self, inputs: Inputs[Array]) -> Standardized[Array]:
        self.check_supported(inputs)
        config = NormConfig(self.config.axes, self.config.center, inputs.epsilon.dtype)
        launcher = _create_launcher(config, inputs)

        def run_kernel(canonical: Inputs[Array]) -> Standardized[Array]:
            shape = get_full_shape(*canonical)
            xhat = ShapeDtypeStruct(shape, config.dtype)
            rstd = ShapeDtypeStruct((*shape[:3], 1, shape[4]), config.dtype)
            result_types = Results[Shaped](Outputs(xhat), rstd=rstd)
            results = launcher.call_kernel(Arguments(canonical), result_types)
            assert results.rstd is not None
            return Standardized(results.outputs.y, results.rstd)

        xhat, rstd = launcher.run_canonical(run_kernel, inputs)
        # The kernel gives each channel of a sample a copy of the sample's rstd.
        first_channel = [slice(1 if axis in config.axes else None) for axis in range(rstd.ndim)]
        return Standardized(xhat, rstd[tuple(first_channel)])

    def differentiate(self, standardized: Standardized[Array], directions: list[Array]) -> Array:
        inputs = Inputs(x=standardized.xhat)
        self._check_environment(inputs)
        self._check_transposition(self.config, inputs, KernelLayouts())
        return derivative.differentiate(self.config, standardized, directions)

    def check_supported(self, inputs: Inputs[Array]) -> None:
        self._check_environment(inputs)
        launcher = _create_launcher(self.config, inputs)
        self._check_transposition(launcher.config, inputs, launcher.layouts)

    def _check_environment(self, inputs: Inputs[Array]) -> None:
        if self.target.is_exported:
            raise UnsupportedError("an exported program may run where the kernel cannot")
        super().check_supported(inputs)
        dtypes = [self.config.dtype, *(operand.dtype for operand in jax.tree.leaves(inputs))]
        if np.float16 in dtypes and not host.can_convert_float16():
            raise UnsupportedError("this processor has no float16 conversions")

    def _check_transposition(
        self, config: NormConfig, inputs: Inputs[Array], layouts: KernelLayouts
    ) -> None:
        """Declines a large call that needs a transposition, unless the user named the kernel."""
        shape = get_full_shape(*inputs)
        if config.implementations is None and math.prod(shape) >= _MIN_SLOW_TRANSPOSE_SIZE:
            order = classify_axes(config, inputs, shape, layouts).order
            order = [axis for axis in order if shape[axis] > 1]
            if order != sorted(order):
                raise UnsupportedError("it would have to transpose x")


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """Brings the operands of one call into canonical shapes, and calls the kernel on them."""

    config: NormConfig  # if the samples are split into channels, its axes are the pixel axes
    layouts: KernelLayouts
    channels_per_sample: int
    original_shape: tuple[int, ...]  # the shape of x in the rest of the program

    def run_canonical[Record: AnyRecord](
        self, function: Callable[..., Record], inputs: Inputs[Array], *cotangents: Outputs[Array]
    ) -> Record:
        return run_canonical(function, self.config, inputs, *cotangents, layouts=self.layouts)

    def call_kernel(
        self, arguments: Arguments[Array], result_types: Results[Shaped]
    ) -> Results[Array]:
        """Runs the kernel. Both `arguments` and `result_types` have canonical shapes."""
        call = CallShapes(
            self.config,
            *arguments,
            result_types.outputs,
            result_types.gradients,
            self.channels_per_sample,
        )
        block_size = select_block_size(call)
        variant = select_variant(call, block_size)
        schedule = create_schedule(call, variant, block_size)

        # Arguments drop their axes of size 1 and results keep theirs, because otherwise XLA copies
        # the buffer. The exceptions are xhat and rstd: they drop those axes, so that XLA can merge
        # calls that differ only in the axes that vmap added.
        squeezes_results = result_types.rstd is not None

        def reshape_argument(array: Array) -> Array:
            return array.reshape(self._get_buffer_shape(array, is_squeezed=True))

        def describe_result(buffer: Shaped) -> ShapeDtypeStruct:
            return ShapeDtypeStruct(self._get_buffer_shape(buffer, squeezes_results), buffer.dtype)

        is_forward = result_types.gradients.x is None
        results = ffi.call_kernel(
            "jax_layernorm_forward" if is_forward else "jax_layernorm_backward",
            kernel.run_layer,
            variant,
            schedule,
            jax.tree.map(reshape_argument, arguments),
            jax.tree.map(describe_result, _add_temporary_buffers(variant, schedule, result_types)),
        )
        canonical_results: Results[Array] = jax.tree.map(
            lambda array, result_type: array.reshape(result_type.shape),
            results._replace(partial_sums=Inputs(), scratch=None),
            result_types,
        )
        return canonical_results

    def _get_buffer_shape(self, buffer: Shaped, is_squeezed: bool) -> list[int]:
        """Returns the shape in which XLA passes `buffer`, which the kernel itself ignores.

        A buffer of x's size gets x's original shape. XLA would otherwise fuse a reshape into a
        neighbouring loop, and slow that loop down.
        """
        is_large = buffer.size == math.prod(self.original_shape)
        shape = self.original_shape if is_large else buffer.shape
        return [size for size in shape if size != 1 or not is_squeezed]


def _create_launcher(
    config: NormConfig, inputs: Inputs[Array], *cotangents: Array | None
) -> _Launcher:
    shape = get_full_shape(*inputs, *cotangents)
    split = find_channel_split(config.axes, inputs, shape, is_backward=bool(cotangents))
    layouts = KernelLayouts(takes_columns=True, takes_sample_parameters=split is not None)
    original_shape = get_ungrouped_shape(config.axes, inputs, shape)
    if split is None:
        return _Launcher(config, layouts, 1, original_shape)
    pixel_config = dataclasses.replace(config, axes=split.pixel_axes)
    return _Launcher(pixel_config, layouts, split.channel_count, original_shape)


def _add_temporary_buffers(
    variant: KernelVariant, schedule: Schedule[int], results: Results[Shaped]
) -> Results[Shaped]:
    """Returns `results` with the scratch buffer and the partial sums that the call needs."""
    dtype = variant.dtype
    if size_per_task := workspace.get_scratch_size(variant.workspace, schedule.workspace):
        scratch = ShapeDtypeStruct((schedule.task_count * size_per_task,), dtype)
        results = results._replace(scratch=scratch)
    if variant.options.parameter_mode is not ParameterMode.PER_FEATURE:
        return results
    gradients = results.get_parameter_sums()
    needs_conversion = any(gradient.dtype != dtype for gradient in jax.tree.leaves(gradients))
    if schedule.chunks_per_group == 1 and not needs_conversion:
        return results
    chunk_count = schedule.group_count * schedule.chunks_per_group
    size = chunk_count * schedule.head_count * schedule.feature_count
    partial_sums = jax.tree.map(lambda _: ShapeDtypeStruct((size,), dtype), gradients)
    return results._replace(partial_sums=partial_sums)
