"""The layer on samples that are split across devices, as Flax's `axis_name` asks.

Each device holds a *part* of every sample, and computes the exact statistics of that part (see
core/statistics.py). One collective gives each device the statistics of all parts, which it merges.
The reference's own statistics would need a collective for each of their reductions.

The XLA back end calls `compute_merged_statistics` for the axes of a shard_map. Other mapped axes
need `normalize`, because vmap must see the collective, and cannot see into a primitive.
"""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_layernorm._src.backends.xla.samples import MaskedSamples
from jax_layernorm._src.core import reference, statistics
from jax_layernorm._src.core.operands import Inputs, NormConfig

_CHECKPOINT_NAME = "layer_norm_statistics"


class CollectiveAxes(NamedTuple):
    """The mapped axes along which each sample is split, as arguments of a JAX collective."""

    axis_name: Hashable
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None

    def get_mesh_axes(self, x: Array) -> tuple[str, ...]:
        """Returns the axis names if all belong to a shard_map that splits `x`, and otherwise ().

        A primitive's lowering rule can use only such names. The axis names of vmap no longer exist
        when that rule runs.
        """
        names = tuple(jax.tree.leaves(self.axis_name))
        for name in names:
            # `lax.axis_index(name)` is typed as varying over `name` only if that is a mesh axis.
            values = (x, lax.axis_index(name))
            if not all(name in jax.typeof(value).manual_axis_type.varying for value in values):
                return ()
        return names if self.axis_index_groups is None else ()


class _PartStatistics(NamedTuple):
    """The statistics of one device's part of each sample."""

    shift: Array
    prescale: Array
    # This is the mean of (x - shift) * min(prescale, 1). If the mean were scaled up by a prescale
    # above 1, its cotangent could underflow when another part of the sample has much larger values.
    mean: Array
    variance: Array  # the variance of x * prescale
    element_count: Array


# The backward pass recomputes all but the gathered statistics, so that x is the only tensor that
# is saved for it, as with the primitives.
@partial(
    jax.checkpoint,
    static_argnums=(0, 1),
    policy=jax.checkpoint_policies.save_only_these_names(_CHECKPOINT_NAME),
)
def normalize(config: NormConfig, collective_axes: CollectiveAxes, inputs: Inputs[Array]) -> Array:
    """Computes the reference with merged statistics. JAX differentiates this function.

    Args:
        config: The static options of the call.
        collective_axes: The mapped axes that split each sample.
        inputs: This device's operands.

    Returns:
        This device's part of y.
    """
    statistics_function = partial(_compute_sample_statistics, collective_axes)
    return reference.apply_layer(config, inputs, statistics_function).y


def compute_merged_statistics(
    samples: MaskedSamples, x: Array, epsilon: Array, center: bool, collective_axes: CollectiveAxes
) -> tuple[statistics.ExactStatistics, Array]:
    """Computes the statistics of whole samples, with one collective.

    Args:
        samples: How this device's `x` divides into parts of samples.
        x: This device's input, in float32 or float64.
        epsilon: An array that broadcasts against a statistic.
        center: Whether the mean is subtracted.
        collective_axes: The mapped axes that split each sample.

    Returns:
        The statistics, and whether the mask keeps any element of each sample.
    """
    parts = _gather_parts(_compute_part_statistics(samples, x, epsilon, center), collective_axes)
    return _merge_parts(parts, epsilon, center)


def _compute_sample_statistics(
    collective_axes: CollectiveAxes, config: NormConfig, inputs: Inputs[Array]
) -> reference.SampleStatistics:
    """Returns the merged statistics in the form that the reference takes."""
    samples = MaskedSamples(inputs.x.shape, config.axes, inputs.mask)
    epsilon = jnp.squeeze(inputs.epsilon, config.axes)
    merged, has_elements = compute_merged_statistics(
        samples, inputs.x, epsilon, config.center, collective_axes
    )
    fields = merged.shift, merged.prescale, merged.mean, merged.prescaled_rstd, has_elements
    return reference.SampleStatistics(*(jnp.expand_dims(field, config.axes) for field in fields))


def _find_shift_and_prescale(
    samples: MaskedSamples, x: Array, epsilon: Array, center: bool
) -> tuple[Array, Array]:
    """Returns each sample's shift and prescale, with the tangents that the reference gives them."""
    constant_x = lax.stop_gradient(x)
    shift, magnitude = statistics.find_shift_and_magnitude(
        samples.min(constant_x), samples.max(constant_x), lax.stop_gradient(epsilon), center
    )
    if center:
        shift += samples.mean(x - constant_x)
    return shift, 1 / statistics.clip_magnitude(magnitude)


def _compute_part_statistics(
    samples: MaskedSamples, x: Array, epsilon: Array, center: bool
) -> _PartStatistics:
    shift, prescale = _find_shift_and_prescale(samples, x, epsilon, center)
    shifted = samples.apply_mask(x - samples.broadcast(shift))
    mean_prescale = jnp.minimum(prescale, 1)
    zeros = jnp.zeros_like(prescale)
    mean = samples.mean(shifted * samples.broadcast(mean_prescale)) if center else zeros
    centered = shifted * samples.broadcast(prescale)
    centered -= samples.broadcast(mean * (prescale / mean_prescale))
    variance = samples.mean(centered * centered)
    element_count = zeros + samples.count_kept().astype(x.dtype)
    return _PartStatistics(shift, prescale, mean, variance, element_count)


def _gather_parts(part: _PartStatistics, collective_axes: CollectiveAxes) -> _PartStatistics:
    """Returns every device's `part`, along a new leading axis.

    The entries of devices outside this device's group are zero. The collective is a psum, because
    all_gather takes no groups of unequal sizes, and its result is not typed as replicated.
    """
    fields = jnp.stack(part)[:, None]  # (field, device, *statistic shape)
    device_indices = jnp.arange(lax.axis_size(collective_axes.axis_name), dtype=jnp.int32)
    device_indices = jnp.expand_dims(device_indices, (0, *range(2, fields.ndim)))
    is_this_device = device_indices == lax.axis_index(collective_axes.axis_name)
    gathered = lax.psum(jnp.where(is_this_device, fields, 0), **collective_axes._asdict())
    return _PartStatistics(*checkpoint_name(gathered, _CHECKPOINT_NAME))


def _merge_parts(
    parts: _PartStatistics, epsilon: Array, center: bool
) -> tuple[statistics.ExactStatistics, Array]:
    """Reduces the leading axis of `parts`. The results are those of `compute_merged_statistics`."""
    counts = lax.stop_gradient(parts.element_count)
    part_prescales = lax.stop_gradient(parts.prescale)
    # A part outside the group has a prescale of 0, which must be neither the minimum nor a divisor.
    largest_prescale = part_prescales.max(0, keepdims=True)
    part_prescales = jnp.where(part_prescales == 0, largest_prescale, part_prescales)

    # The parts' shifts are treated as the elements of one sample. The whole sample's prescale must
    # bring both their differences and each part's own deviations to order one.
    nonempty_parts = MaskedSamples(counts.shape, (0,), counts > 0)
    shift, prescale = _find_shift_and_prescale(nonempty_parts, parts.shift, epsilon, center)
    prescale = jnp.minimum(prescale, part_prescales.min(0))

    # Convert each part's mean and variance to the whole sample's shift and prescale.
    part_means = nonempty_parts.apply_mask(parts.shift - shift[None]) * prescale[None]
    part_means += parts.mean * (prescale[None] / jnp.minimum(part_prescales, 1))
    prescale_ratios = prescale[None] / part_prescales
    part_variances = parts.variance * prescale_ratios * prescale_ratios

    # The total variance is the mean of the parts' variances plus the variance of their means.
    weights = counts / jnp.maximum(counts.sum(0, keepdims=True), 1)
    mean = jnp.sum(weights * part_means, 0)
    variance = jnp.sum(weights * (part_variances + (part_means - mean[None]) ** 2), 0)
    has_elements = nonempty_parts.count_kept() > 0
    prescaled_rstd = lax.rsqrt(variance + jnp.where(has_elements, epsilon * prescale * prescale, 1))
    merged = statistics.ExactStatistics(shift, prescale, mean, variance, prescaled_rstd)
    return merged, has_elements
