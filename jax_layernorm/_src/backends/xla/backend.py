"""The passes, with the form of the statistics that suits the target."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jax_layernorm._src.backends.interface import Backend
from jax_layernorm._src.backends.xla import across_devices, branchless, checked, formulas
from jax_layernorm._src.backends.xla.rounding import upcast, upcast_x
from jax_layernorm._src.backends.xla.samples import GpuRows, MaskedSamples
from jax_layernorm._src.core import statistics
from jax_layernorm._src.core.operands import Inputs, Outputs, Standardized, get_full_shape

type Statistics = statistics.ExactStatistics | branchless.Statistics

_MAX_FUSED_WIDTH = 16384  # XLA keeps no wider row in a GPU's registers
_LAUNCH_ELEMENTS = 2**19  # a GPU moves so many float32 values in about the time of one launch


class XlaBackend(Backend):
    def forward(self, inputs: Inputs[Array]) -> Outputs[Array]:
        residual_out = None
        if inputs.residual is not None:
            residual_out = jnp.broadcast_to(inputs.x + inputs.residual, get_full_shape(*inputs))
            inputs = inputs._replace(x=residual_out)
        if self._fits_one_fusion(inputs):
            x = upcast_x(inputs, allow_bitcast=False)  # a bitcast would split that fusion
            xhat = branchless.standardize_rows(x, inputs.epsilon, self.config.center)
        else:
            xhat = self.standardize(inputs).xhat
        return Outputs(formulas.compute_output(self.config, inputs, xhat), residual_out)

    def backward(self, inputs: Inputs[Array], cotangents: Outputs[Array]) -> Inputs[Array]:
        # XLA finds that the forward pass has the same statistics, and computes them once.
        shared_statistics = self._compute_statistics(inputs)
        if not self._is_launch_bound(inputs):
            # Or XLA would share xhat too, and store it in float32. The barrier costs a launch.
            shared_statistics = lax.optimization_barrier(shared_statistics)
        standardized = self._apply_statistics(inputs, shared_statistics)
        if cotangents.residual_out is not None:
            # Or XLA would store the residual stream's gradient between layers in float32.
            dresidual = upcast(cotangents.residual_out, inputs.epsilon.dtype)
            cotangents = cotangents._replace(residual_out=dresidual)
        samples_type = self._get_samples_type(inputs)
        return formulas.compute_gradients(
            self.config, inputs, cotangents, standardized, samples_type=samples_type
        )

    def standardize(self, inputs: Inputs[Array]) -> Standardized[Array]:
        return self._apply_statistics(inputs, self._compute_statistics(inputs))

    def differentiate(self, standardized: Standardized[Array], directions: list[Array]) -> Array:
        return formulas.compute_derivative(self.config, standardized, directions)

    def _is_launch_bound(self, inputs: Inputs[Array]) -> bool:
        size = inputs.x.size
        return self.target.platform == "cuda" and isinstance(size, int) and size < _LAUNCH_ELEMENTS

    def _fits_one_fusion(self, inputs: Inputs[Array]) -> bool:
        """Whether a GPU runs `standardize_rows` as one kernel, and no backward pass follows."""
        *row_shape, width = inputs.x.shape
        if self.target.platform != "cuda" or self.config.axes != (len(row_shape),):
            return False
        if not self.target.gpu.is_ampere_or_later:  # XLA emits that kernel through Triton
            return False
        if self.config.training or inputs.mask is not None or not self.config.has_moderate_epsilon:
            return False
        # Features that are split over devices would need a collective for each reduction.
        if self.target.is_partitioned or self.config.mesh_axes:
            return False
        is_single_row = all(size == 1 for size in row_shape)  # XLA does not fuse it
        return not is_single_row and isinstance(width, int) and width <= _MAX_FUSED_WIDTH

    def _get_samples_type(self, inputs: Inputs[Array]) -> type[MaskedSamples]:
        if self.target.platform != "cuda" or self.config.mesh_axes:
            return MaskedSamples
        axes = self.config.axes
        trailing_axes = range(axes[0], inputs.x.ndim)
        are_last = all(axis in axes or inputs.x.shape[axis] == 1 for axis in trailing_axes)
        # An exported program cannot constrain the layout.
        return GpuRows if are_last or not self.target.is_exported else MaskedSamples

    def _compute_statistics(self, inputs: Inputs[Array]) -> Statistics:
        axes = self.config.axes
        center = self.config.center
        x = upcast_x(inputs)
        epsilon = jnp.squeeze(inputs.epsilon, axes)
        mesh_axes = self.config.mesh_axes
        samples = self._get_samples_type(inputs)(x.shape, axes, inputs.mask, mesh_axes)

        def compute_exact(x: Array, epsilon: Array) -> statistics.ExactStatistics:
            if not mesh_axes:
                return statistics.compute_statistics(samples, x, epsilon, center)
            shard = MaskedSamples(x.shape, axes, inputs.mask)
            devices = across_devices.Devices(mesh_axes)
            return across_devices.compute_merged_statistics(shard, x, epsilon, center, devices)[0]

        if self.target.platform == "cpu":
            return checked.compute_statistics(samples, inputs, epsilon, center, compute_exact)
        scales = branchless.get_scales(x.dtype, self.config.has_moderate_epsilon)
        if not center:
            return branchless.sum_squares(samples, x, epsilon, scales)
        if isinstance(samples, GpuRows):
            x = upcast_x(self._constrain_to_rows(inputs))
            return branchless.merge_rows(samples, x, epsilon, scales)
        splits_features = mesh_axes or any(jax.typeof(x).sharding.spec[axis] for axis in axes)
        if inputs.mask is None and not splits_features:  # it needs each sample's first element
            return branchless.sum_around_mean(samples, x, epsilon)
        return compute_exact(x, epsilon)

    def _constrain_to_rows(self, inputs: Inputs[Array]) -> Inputs[Array]:
        """Has XLA store each sample contiguously. Across rows, the merge's five results exceed its
        budget of shared memory, and it then writes every operand of the reduction to memory."""
        if self.target.is_exported:  # the constraint has no stable serialisation
            return inputs
        axes = self.config.axes
        sample_axes = [axis for axis in range(inputs.x.ndim) if axis not in axes]
        layout = Layout(major_to_minor=(*sample_axes, *axes))
        return inputs._replace(x=with_layout_constraint(inputs.x, layout))

    def _apply_statistics(self, inputs: Inputs[Array], known: Statistics) -> Standardized[Array]:
        axes = self.config.axes
        x = upcast_x(inputs)
        samples = formulas.get_samples(self.config, x, inputs.mask)
        is_converted = x.dtype != inputs.x.dtype
        if self.target.platform == "cpu" and known.shift is not None and not is_converted:
            # A CPU would store the result of upcast_x. An FMA with this zero rounds a product too.
            x = inputs.x - samples.broadcast(0 * known.shift)
        xhat = known.standardize(samples, x)
        rstd = jnp.expand_dims(known.rstd, axes)
        if inputs.mask is None:
            return Standardized(xhat, rstd)
        has_elements = jnp.expand_dims(samples.count_kept() > 0, axes)
        return Standardized(jnp.where(has_elements, xhat, 0), jnp.where(has_elements, rstd, 0))
