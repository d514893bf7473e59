"""Selects the form of the statistics for a target, and runs each pass with it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jax_layernorm._src.backends.interface import Backend
from jax_layernorm._src.backends.xla import (
    across_devices,
    branchless,
    channel_groups,
    checked,
    formulas,
)
from jax_layernorm._src.backends.xla.branchless import OnePassStatistics
from jax_layernorm._src.backends.xla.rounding import upcast, upcast_x
from jax_layernorm._src.backends.xla.samples import GpuSamples, MaskedSamples
from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    Outputs,
    Standardized,
    get_full_shape,
)
from jax_layernorm._src.core.statistics import ExactStatistics, compute_statistics

type Statistics = ExactStatistics | OnePassStatistics

_MAX_FUSED_WIDTH = 16384  # This is the longest sample that XLA keeps in a GPU's registers.
# A GPU moves this many float32 elements in about the time that it takes to launch one kernel.
_ELEMENTS_PER_LAUNCH = 2**19


class XlaBackend(Backend):
    """The layer in jax.numpy. It supports every call, on every platform."""

    def forward(self, inputs: Inputs[Array]) -> Outputs[Array]:
        if self._is_gpu_instance_norm(inputs):
            return self._run_as_group_norm(XlaBackend.forward, inputs)
        residual_out = None
        if inputs.residual is not None:
            residual_out = jnp.broadcast_to(inputs.x + inputs.residual, get_full_shape(*inputs))
            inputs = inputs._replace(x=residual_out, residual=None)
        if self._fits_one_fusion(inputs):
            x = upcast_x(inputs, allow_bitcast=False)  # A bitcast would split that fusion.
            xhat = branchless.standardize_in_one_fusion(x, inputs.epsilon, self.config.center)
            return Outputs(formulas.compute_output(self.config, inputs, xhat), residual_out)
        statistics = self._select_and_compute_statistics(inputs)
        if isinstance(statistics, OnePassStatistics) and self._is_gpu_group_norm(inputs):
            y = channel_groups.compute_group_norm(self.config, inputs, statistics)
            return Outputs(y, residual_out)
        xhat = self._apply_statistics(inputs, statistics).xhat
        return Outputs(formulas.compute_output(self.config, inputs, xhat), residual_out)

    def backward(self, inputs: Inputs[Array], cotangents: Outputs[Array]) -> Inputs[Array]:
        if self._is_gpu_instance_norm(inputs):
            return self._run_as_group_norm(XlaBackend.backward, inputs, cotangents)
        # The forward pass traces the same statistics. XLA recognises that, and computes them once.
        statistics = self._select_and_compute_statistics(inputs)
        if not self._is_launch_bound(inputs):
            # Without the barrier, XLA would also share xhat between the two passes, and would keep
            # it in memory in float32 until the backward pass.
            statistics = lax.optimization_barrier(statistics)
        if cotangents.residual_out is not None:
            # A plain conversion would let XLA store this gradient between layers in float32.
            dresidual = upcast(cotangents.residual_out, inputs.epsilon.dtype)
            cotangents = cotangents._replace(residual_out=dresidual)
        if isinstance(statistics, OnePassStatistics) and self._is_gpu_group_norm(inputs):
            return channel_groups.compute_group_norm_gradients(
                self.config, inputs, cotangents, statistics
            )
        standardized = self._apply_statistics(inputs, statistics)
        samples_type = self._get_samples_type(inputs)
        return formulas.compute_gradients(
            self.config, inputs, cotangents, standardized, samples_type=samples_type
        )

    def standardize(self, inputs: Inputs[Array]) -> Standardized[Array]:
        return self._apply_statistics(inputs, self._select_and_compute_statistics(inputs))

    def differentiate(self, standardized: Standardized[Array], directions: list[Array]) -> Array:
        return formulas.compute_derivative(self.config, standardized, directions)

    def _is_launch_bound(self, inputs: Inputs[Array]) -> bool:
        """Returns whether x is so small that one more GPU kernel costs more than one more pass."""
        size = inputs.x.size
        is_small = isinstance(size, int) and size < _ELEMENTS_PER_LAUNCH
        return self.target.platform == "cuda" and is_small

    def _is_gpu_group_norm(self, inputs: Inputs[Array]) -> bool:
        """Returns whether channel_groups.py should compute the call in place of formulas.py."""
        if self.target.platform != "cuda" or self.config.mesh_axes:
            return False
        # JAX cannot always infer the sharding of a reshaped array under Explicit mesh axes.
        if any(jax.typeof(inputs.x).sharding.spec):
            return False
        return channel_groups.is_group_norm(self.config, inputs)

    def _is_gpu_instance_norm(self, inputs: Inputs[Array]) -> bool:
        """Returns whether the call trains a group norm that has one channel in each group.

        Without a backward pass, the general route moves fewer bytes for such a call.
        """
        if self.target.platform != "cuda" or not self.config.training:
            return False
        if inputs.x.ndim - 1 in self.config.axes:
            return False
        backend, (grouped_inputs,) = self._append_group_axis(inputs)
        return backend._is_gpu_group_norm(grouped_inputs)

    def _run_as_group_norm[Record: AnyRecord](
        self, method: Callable[..., Record], *records: AnyRecord
    ) -> Record:
        """Runs `method`, the forward or the backward pass, on groups of one channel."""
        backend, grouped_records = self._append_group_axis(*records)
        grouped_results = method(backend, *grouped_records)
        results: Record = jax.tree.map(lambda result: result.squeeze(-1), grouped_results)
        return results

    def _append_group_axis(self, *records: AnyRecord) -> tuple["XlaBackend", tuple[Any, ...]]:
        """Returns the back end and the `records` for one more normalised axis, of size 1."""
        rank = jax.tree.leaves(records)[0].ndim
        config = dataclasses.replace(self.config, axes=(*self.config.axes, rank))
        grouped_records = jax.tree.map(lambda operand: jnp.expand_dims(operand, -1), records)
        return XlaBackend(self.target, config), grouped_records

    def _fits_one_fusion(self, inputs: Inputs[Array]) -> bool:
        """Returns whether no backward pass follows, and XLA can emit one GPU kernel for y."""
        *row_shape, width = inputs.x.shape
        if self.target.platform != "cuda" or self.config.axes != (len(row_shape),):
            return False
        if not self.target.gpu.is_ampere_or_later:  # XLA emits that kernel through Triton.
            return False
        if self.config.training or inputs.mask is not None or not self.config.has_moderate_epsilon:
            return False
        # Features that are split over devices would need a collective for each reduction.
        if self.target.is_partitioned or self.config.mesh_axes:
            return False
        is_single_row = all(size == 1 for size in row_shape)  # XLA does not fuse a single row.
        return not is_single_row and isinstance(width, int) and width <= _MAX_FUSED_WIDTH

    def _get_samples_type(self, inputs: Inputs[Array]) -> type[MaskedSamples]:
        """Returns GpuSamples if each sample is, or can be made, contiguous on one GPU."""
        if self.target.platform != "cuda" or self.config.mesh_axes:
            return MaskedSamples
        axes = self.config.axes
        trailing_axes = range(axes[0], inputs.x.ndim)
        is_contiguous = all(axis in axes or inputs.x.shape[axis] == 1 for axis in trailing_axes)
        can_constrain_layout = not self.target.is_exported
        return GpuSamples if is_contiguous or can_constrain_layout else MaskedSamples

    def _select_and_compute_statistics(self, inputs: Inputs[Array]) -> Statistics:
        """Returns the statistics of each sample, in the form that suits the target."""
        axes = self.config.axes
        center = self.config.center
        mesh_axes = self.config.mesh_axes
        x = upcast_x(inputs)
        epsilon = jnp.squeeze(inputs.epsilon, axes)
        samples = self._get_samples_type(inputs)(x.shape, axes, inputs.mask, mesh_axes)

        def compute_exact(x: Array, epsilon: Array) -> ExactStatistics:
            if not mesh_axes:
                return compute_statistics(samples, x, epsilon, center)
            shard = MaskedSamples(x.shape, axes, inputs.mask)
            collective_axes = across_devices.CollectiveAxes(mesh_axes)
            return across_devices.compute_merged_statistics(
                shard, x, epsilon, center, collective_axes
            )[0]

        if self.target.platform == "cpu":
            return checked.compute_checked_statistics(
                samples, inputs, epsilon, center, compute_exact
            )
        range_factors = branchless.get_range_factors(x.dtype, self.config.has_moderate_epsilon)
        if not center:
            return branchless.compute_rms_statistics(samples, x, epsilon, range_factors)
        if isinstance(samples, GpuSamples):
            x = upcast_x(self._make_samples_contiguous(inputs))
            return branchless.compute_centered_statistics(samples, x, epsilon, range_factors)
        return compute_exact(x, epsilon)

    def _make_samples_contiguous(self, inputs: Inputs[Array]) -> Inputs[Array]:
        """Constrains the layout of x so that XLA stores each sample contiguously.

        In any other layout, the five results of `merging.reduce_moments` exceed XLA's budget of
        shared memory, and XLA then writes every operand of that reduction to memory.
        """
        if self.target.is_exported:  # The constraint has no stable serialisation.
            return inputs
        axes = self.config.axes
        sample_axes = [axis for axis in range(inputs.x.ndim) if axis not in axes]
        layout = Layout(major_to_minor=(*sample_axes, *axes))
        return inputs._replace(x=with_layout_constraint(inputs.x, layout))

    def _apply_statistics(
        self, inputs: Inputs[Array], statistics: Statistics
    ) -> Standardized[Array]:
        """Returns xhat and rstd. Both are 0 for a sample whose elements are all masked."""
        axes = self.config.axes
        x = upcast_x(inputs)
        samples = formulas.get_samples(self.config, x, inputs.mask)
        is_converted = x.dtype != inputs.x.dtype
        if self.target.platform == "cpu" and statistics.shift is not None and not is_converted:
            # A fused producer of x, such as `u * 0.1`, must be rounded before the shift is
            # subtracted. `upcast_x` ensures that, but on a CPU XLA would write its result to
            # memory. Subtracting a zero that is known only at run time forces the same rounding.
            x = inputs.x - samples.broadcast(0 * statistics.shift)
        xhat = statistics.standardize(samples, x)
        rstd = jnp.expand_dims(statistics.rstd, axes)
        if inputs.mask is None:
            return Standardized(xhat, rstd)
        has_elements = jnp.expand_dims(samples.count_kept() > 0, axes)
        return Standardized(jnp.where(has_elements, xhat, 0), jnp.where(has_elements, rstd, 0))
