"""The layer on samples that are split along a mapped axis, as Flax's `axis_name` asks.

vmap must see its collective, so `normalize` is no primitive: JAX differentiates it. The XLA back
end shares its statistics.
"""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_layernorm._src.backends.xla import formulas
from jax_layernorm._src.backends.xla.rounding import upcast_x
from jax_layernorm._src.backends.xla.samples import MaskedSamples
from jax_layernorm._src.core import statistics
from jax_layernorm._src.core.operands import Inputs, NormConfig

_CHECKPOINT_NAME = "layer_norm_statistics"


class Devices(NamedTuple):
    """The mapped axes along which each sample is split."""

    axis_name: Hashable
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None

    def get_mesh_axes(self, x: Array) -> tuple[str, ...]:
        """The names, if all are axes of a shard_map that splits x, and else an empty tuple.

        Only then can the primitives' lowering refer to them: vmap's names are gone by that time.
        """
        names = tuple(jax.tree.leaves(self.axis_name))
        for name in names:
            # An axis's own index varies along it only if it belongs to shard_map.
            values = (x, lax.axis_index(name))
            if not all(name in jax.typeof(value).manual_axis_type.varying for value in values):
                return ()
        return names if self.axis_index_groups is None else ()


class _Part(NamedTuple):
    """The statistics of one device's part of each sample."""

    shift: Array
    prescale: Array
    # Of (x - shift) * min(prescale, 1). Scaled up, its derivative could underflow beside that of
    # a much larger part.
    mean: Array
    variance: Array  # of x * prescale
    element_count: Array


# Recomputing in the backward pass keeps no second tensor alive, as with the primitives.
@partial(
    jax.checkpoint,
    static_argnums=(0, 1),
    policy=jax.checkpoint_policies.save_only_these_names(_CHECKPOINT_NAME),
)
def normalize(config: NormConfig, devices: Devices, inputs: Inputs[Array]) -> Array:
    x = upcast_x(inputs, allow_bitcast=False)
    mask = inputs.mask
    samples = MaskedSamples(x.shape, config.axes, mask)
    epsilon = jnp.squeeze(inputs.epsilon, config.axes)

    def replace_unless(condition: Array, statistic: Array) -> Array:
        """A masked element that is or becomes NaN or infinite stays out of the derivatives."""
        sharded_like_x = jnp.zeros_like(x) + samples.broadcast(statistic)
        return jnp.where(condition, x, sharded_like_x)

    kept_x = x if mask is None else replace_unless(mask, samples.max(lax.stop_gradient(x)))
    merged, has_elements = compute_statistics(samples, kept_x, epsilon, config.center, devices)

    compute_output = partial(formulas.compute_output, config, inputs)
    if mask is None:
        return compute_output(merged.standardize(samples, x))
    x = replace_unless(jnp.expand_dims(has_elements, config.axes), merged.shift)  # gives the bias
    xhat = lax.stop_gradient(merged.standardize(samples, x))
    is_usable = mask | jnp.isfinite(xhat)
    y = compute_output(merged.standardize(samples, replace_unless(is_usable, merged.shift)))
    return jnp.where(is_usable, y, lax.stop_gradient(compute_output(xhat)))


def compute_statistics(
    samples: MaskedSamples, x: Array, epsilon: Array, center: bool, devices: Devices
) -> tuple[statistics.ExactStatistics, Array]:
    """With one collective. Also returns whether each sample has an element that the mask keeps."""
    parts = _gather_parts(_measure_part(samples, x, epsilon, center), devices)
    return _merge_parts(parts, epsilon, center)


def _find_shift_and_prescale(
    samples: MaskedSamples, x: Array, epsilon: Array, center: bool
) -> tuple[Array, Array]:
    """The shift's tangent is the mean of x's, which removes the offset of a direction."""
    constant_x, epsilon = lax.stop_gradient((x, epsilon))
    shift, prescale = statistics.find_shift_and_prescale(samples, constant_x, epsilon, center)
    if center:
        shift += samples.mean(x - constant_x)
    return shift, prescale


def _measure_part(samples: MaskedSamples, x: Array, epsilon: Array, center: bool) -> _Part:
    shift, prescale = _find_shift_and_prescale(samples, x, epsilon, center)
    deviation = x - samples.broadcast(shift)
    mean_prescale = jnp.minimum(prescale, 1)
    zeros = jnp.zeros_like(prescale)
    mean = samples.mean(deviation * samples.broadcast(mean_prescale)) if center else zeros
    centered = deviation * samples.broadcast(prescale)
    centered -= samples.broadcast(mean * (prescale / mean_prescale))
    element_count = zeros + samples.count_kept().astype(x.dtype)
    return _Part(shift, prescale, mean, samples.mean(centered * centered), element_count)


def _gather_parts(part: _Part, devices: Devices) -> _Part:
    """Every device's part, along a new leading axis. Those outside this one's group are zero.

    Unlike all_gather, psum takes groups of unequal sizes, and its result is known to be replicated.
    """
    fields = jnp.stack(part)[:, None]
    indices = jnp.arange(lax.axis_size(devices.axis_name), dtype=jnp.int32)
    indices = jnp.expand_dims(indices, (0, *range(2, fields.ndim)))
    is_own = indices == lax.axis_index(devices.axis_name)
    gathered = lax.psum(jnp.where(is_own, fields, 0), **devices._asdict())
    return _Part(*checkpoint_name(gathered, _CHECKPOINT_NAME))


def _merge_parts(
    parts: _Part, epsilon: Array, center: bool
) -> tuple[statistics.ExactStatistics, Array]:
    counts, prescales = lax.stop_gradient((parts.element_count, parts.prescale))
    # A part outside the group has a prescale of 0, which would be the minimum and a divisor.
    prescales = jnp.where(prescales == 0, prescales.max(0, keepdims=True), prescales)
    devices = MaskedSamples(counts.shape, (0,), counts > 0)
    shift, prescale = _find_shift_and_prescale(devices, parts.shift, epsilon, center)
    prescale = jnp.minimum(prescale, prescales.min(0))

    weights = counts / jnp.maximum(counts.sum(0, keepdims=True), 1)
    means = devices.apply_mask(parts.shift - shift[None]) * prescale[None]
    means += parts.mean * (prescale[None] / jnp.minimum(prescales, 1))
    mean = jnp.sum(weights * means, 0)
    ratios = prescale[None] / prescales
    variances = parts.variance * ratios * ratios + (means - mean[None]) ** 2
    variance = jnp.sum(weights * variances, 0)
    has_elements = devices.count_kept() > 0
    rstd = lax.rsqrt(variance + jnp.where(has_elements, epsilon * prescale * prescale, 1))
    return statistics.ExactStatistics(shift, prescale, mean, variance, rstd), has_elements
