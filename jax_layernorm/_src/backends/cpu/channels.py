"""The steps between the loops that make group norms and instance norms work.

In those layers a sample consists of one or more *channels*, and a channel's features share one
scale and one bias. The loops treat each channel as if it were a sample. Before the statistics are
derived, `merge_sums` gives each channel the sums of its whole sample. All channels of a sample thus
get the same statistics, and the same prescales and shift.

The backward loops leave gamma out of a channel's sums, which makes those sums the channel's dscale
and dbias. `write_gradients` stores them, and `apply_gamma` then turns them into what dx needs.
"""

from jax_layernorm._src.backends.cpu import block_statistics
from jax_layernorm._src.backends.cpu.block_statistics import (
    BlockSums,
    Normalization,
    StatisticsBuffer,
)
from jax_layernorm._src.core import equations
from jax_layernorm._src.llvm import arrays
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tracing import Index, Scalar, Variable, emit_loop
from jax_layernorm._src.llvm.vectors import (
    FLOAT64,
    full,
    is_any_true,
    reduce_max,
    reduce_sum,
    sqrt,
    where,
)

# If dy has an offset, the terms of dscale cancel, and float32 sums leave an error of up to about
# 1e-6 * dbias. That is accepted while dbias is at most this many times dscale.
_MAX_CANCELLATION = 16
# dy counts as having an offset if its sum is this many times that of terms with random signs.
_MIN_OFFSET_SIGNIFICANCE = 8
# The sums without gamma must stay in the dtype's range too, so dy_prescale is chosen as if no
# gamma were smaller than this.
_MIN_GAMMA_MAGNITUDE = 2.0**-20


@subroutine
def merge_sums(
    sum_arrays: list[Pointer], channel_count: Scalar, channels_per_sample: Scalar
) -> None:
    """Replaces each channel's value in each array with the float64 total over its sample."""
    with emit_loop(0, channel_count // channels_per_sample) as sample:
        sample_arrays = [array + sample * channels_per_sample for array in sum_arrays]
        totals = [Variable(full(0, 1, FLOAT64)) for _ in sum_arrays]
        for index, lanes in arrays.iterate_elements(channels_per_sample):
            for total, array in zip(totals, sample_arrays, strict=True):
                total.set(total.get() + reduce_sum((array + index).load(lanes).astype(FLOAT64)))
        rounded_totals = [total.get().astype(sum_arrays[0].dtype) for total in totals]
        for index, lanes in arrays.iterate_elements(channels_per_sample):
            for rounded_total, array in zip(rounded_totals, sample_arrays, strict=True):
                (array + index).store(rounded_total.resize(lanes))


@subroutine
def write_gradients(
    dscale_array: Pointer | None,
    dbias_array: Pointer | None,
    buffer: StatisticsBuffer,
    sum_arrays: BlockSums[Pointer],
    channel_count: Scalar,
    features_per_channel: Scalar,
    is_product_with_xhat: bool,
) -> Index:
    """Writes each channel's dscale and dbias from its sums.

    Args:
        dscale_array: The address of the first channel's dscale, if there is a scale.
        dbias_array: The address of the first channel's dbias, if that is needed.
        buffer: The block's statistics.
        sum_arrays: The three sums of dxhat, without gamma.
        channel_count: The number of channels in the block.
        features_per_channel: The number of terms in each sum.
        is_product_with_xhat: False if `dxhat_product` is the sum of dxhat * deviation.

    Returns:
        A condition that is true if cancellation may have made dscale inaccurate.
    """
    dtype = buffer.pointer.dtype
    max_dscale = Variable(full(0, 1, dtype))
    max_offset_dbias = Variable(full(0, 1, dtype))
    # Terms with random signs sum to about this fraction of the sum of their magnitudes.
    random_fraction = 1 / sqrt(full(features_per_channel, 1, dtype))
    offset_fraction = (random_fraction * _MIN_OFFSET_SIGNIFICANCE).rounded()
    offset_fraction = where(offset_fraction < 0.5, offset_fraction, 0.5)  # for a short channel
    for index, lanes in arrays.iterate_elements(channel_count):
        sums, statistics = arrays.load_fields((sum_arrays, buffer.get_fields()), index, lanes)
        product = block_statistics.compute_sum_dxhat_xhat(sums, statistics, is_product_with_xhat)
        dscale = product / statistics.dy_prescale
        dbias = sums.dxhat / statistics.dy_prescale
        if dscale_array is not None:
            (dscale_array + index).store(dscale)
        if dbias_array is not None:
            (dbias_array + index).store(dbias)

        has_offset = abs(sums.dxhat) > sums.abs_dxhat * offset_fraction
        offset_dbias = where(has_offset, abs(dbias), 0)
        max_dscale.set(reduce_max(abs(dscale), max_dscale.get()))
        max_offset_dbias.set(reduce_max(offset_dbias, max_offset_dbias.get()))
    return is_any_true(max_offset_dbias.get() > max_dscale.get() * _MAX_CANCELLATION)


@subroutine
def write_precise_dscale(
    dscale: Pointer,
    sum_arrays: BlockSums[Pointer],
    channel_count: Scalar,
    normalization: Normalization,
) -> None:
    """Writes each channel's dscale from the sums of `backward.accumulate_precise_sums`.

    The sums of xhat and the counts of kept elements must have been merged. The mean of xhat would
    be zero but for the rounding errors of the statistics, so subtracting it removes those errors.
    """
    for index, lanes in arrays.iterate_elements(channel_count):
        sums = arrays.load_fields(sum_arrays, index, lanes)
        weight = block_statistics.compute_weight(sums, normalization, like=sums.dxhat)
        mean_xhat = sums.deviation * weight
        (dscale + index).store(sums.dxhat_product - sums.dxhat * mean_xhat)


@subroutine
def apply_gamma(
    sum_arrays: BlockSums[Pointer], scale: Pointer, scale_offset: float, channel_count: Scalar
) -> None:
    """Multiplies each channel's three sums of dxhat by its gamma."""
    for index, lanes in arrays.iterate_elements(channel_count):
        sums = arrays.load_fields(sum_arrays, index, lanes)
        stored_scale = (scale + index).load(lanes).astype(sums.dxhat.dtype)
        gamma = equations.compute_gamma(stored_scale, scale_offset)
        gamma_magnitude = abs(gamma) + _MIN_GAMMA_MAGNITUDE
        (sum_arrays.dxhat + index).store(sums.dxhat * gamma)
        (sum_arrays.dxhat_product + index).store(sums.dxhat_product * gamma)
        (sum_arrays.abs_dxhat + index).store(sums.abs_dxhat * gamma_magnitude)
