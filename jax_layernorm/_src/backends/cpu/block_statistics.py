"""A block's sums and statistics, and the functions that derive the statistics from the sums.

The loops sum two rescaled quantities:

    deviation = x * prescale - shift
    dxhat = gamma * dy_prescale * dy

Unlike the shift in core/statistics.py, this one is subtracted after the prescale is applied.

Every sample starts with prescale 1, shift 0 and dy_prescale 1. That is accurate unless its mean is
much larger than its standard deviation, or its products leave the range of the dtype. The
`finalize_*` functions detect both cases, adjust those samples, and ask for the block to be summed
again. They leave the other samples alone, so a result never depends on the rest of the block.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_layernorm._src.core import equations
from jax_layernorm._src.llvm import arrays, host
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tracing import Index, Scalar, Variable, emit_if, emit_loop, to_scalar
from jax_layernorm._src.llvm.vectors import (
    Vector,
    full,
    full_like,
    is_any_true,
    is_lane_below,
    sqrt,
    where,
)

# A sample whose dxhat is all zero is common, and normally needs no second attempt. The zeros may be
# underflows, though, and those would show in dx if rstd exceeded this value.
_MAX_RSTD_FOR_ZERO_DXHAT = 2**16

# The default of a sum that a loop does not accumulate.
_ABSENT: Any = None


class BlockSums[T](NamedTuple):
    """Sums over the features, with one value per sample in each field."""

    deviation: T = _ABSENT
    squared_deviation: T = _ABSENT
    kept_count: T = _ABSENT  # the number of elements that the mask selects
    dxhat: T = _ABSENT
    # The sum of dxhat * xhat, or of dxhat * deviation in a loop that runs before xhat is known.
    dxhat_product: T = _ABSENT
    abs_dxhat: T = _ABSENT

    def select(self, *names: str) -> "BlockSums[T]":
        """Returns a record that has only the fields in `names`."""
        return BlockSums(**{name: getattr(self, name) for name in names})


class BlockStatistics[T](NamedTuple):
    """What the loops need to know of each sample, with one value per sample in each field."""

    prescale: T
    shift: T
    dy_prescale: T
    mean: T  # The mean of the deviation.
    prescaled_rstd: T  # The rstd of the deviation. That of x is prescaled_rstd * prescale.
    # The last four fields are the coefficients of dx, which is dx_factor times
    # equations.compute_input_gradient(dxhat, xhat, inner_dx_factor, mean_dxhat, mean_dxhat_xhat).
    inner_dx_factor: T
    mean_dxhat: T
    mean_dxhat_xhat: T
    dx_factor: T


class StatisticsBuffer(NamedTuple):
    """The memory of a BlockStatistics: an array per field, `pitch` elements apart."""

    pointer: Pointer
    pitch: Index

    def get_fields(self) -> BlockStatistics[Pointer]:
        field_count = len(BlockStatistics._fields)
        return BlockStatistics(*(self.pointer + index * self.pitch for index in range(field_count)))


class Normalization(NamedTuple):
    """What the statistics depend on, apart from the sums."""

    epsilon: Pointer
    feature_count: Scalar  # of a whole sample, which may consist of several channels


class SampleRegister(NamedTuple):
    """As many of a block's samples as a register has lanes."""

    start: Index
    is_inside: Vector  # false in the lanes beyond the block's last sample

    def load(self, pointers: Any) -> Any:
        """Loads the register's samples from a per-sample array, or from a record of them."""
        return arrays.load_fields(pointers, self.start, self.is_inside.lanes)

    def store(self, array: Pointer, values: Vector) -> None:
        (array + self.start).store(values)


def iterate_registers(sample_count: Scalar, dtype: np.dtype) -> Iterator[SampleRegister]:
    """Emits a loop over a block's samples. The arrays that it accesses must be padded."""
    lanes = host.get_register_lanes(dtype)
    with emit_loop(0, sample_count, lanes) as start:
        yield SampleRegister(start, is_lane_below(sample_count - start, lanes))


@subroutine
def reset_scaling(buffer: StatisticsBuffer, sample_count: Scalar) -> None:
    """Sets both prescales to 1 and the shift to 0."""
    fields = buffer.get_fields()
    for register in iterate_registers(sample_count, buffer.pointer.dtype):
        one = full(1, register.is_inside.lanes, buffer.pointer.dtype)
        register.store(fields.prescale, one)
        register.store(fields.shift, full_like(one, 0))
        register.store(fields.dy_prescale, one)


@subroutine
def finalize_moments(
    buffer: StatisticsBuffer,
    sum_arrays: BlockSums[Pointer],
    sample_count: Scalar,
    normalization: Normalization,
    max_offset_ratio: int,
) -> Index:
    """Computes the mean and the rstd, and adjusts the prescale and shift of inaccurate samples.

    Args:
        buffer: The statistics to update.
        sum_arrays: The sums of the deviation and its square, and any count of kept elements.
        sample_count: The number of samples in the block.
        normalization: The epsilon and the feature count.
        max_offset_ratio: A sample is shifted if mean**2 / variance reaches this value. Below it,
            the variance loses at most log2(1 + max_offset_ratio) bits to cancellation.

    Returns:
        A condition that is false if the block must be summed again.
    """
    fields = buffer.get_fields()
    step = _get_prescale_step(buffer.pointer.dtype)
    is_final = Variable(to_scalar(True))
    for register in iterate_registers(sample_count, buffer.pointer.dtype):
        sums = register.load(sum_arrays)
        prescale = register.load(fields.prescale)
        shift = register.load(fields.shift)
        weight = compute_weight(sums, normalization, like=prescale)
        mean = (sums.deviation * weight).rounded()
        mean_square = (sums.squared_deviation * weight).rounded()
        # In an RMSNorm an infinite element would give rstd = 0, which marks a fully masked sample.
        variance = where(mean_square < math.inf, mean_square - mean * mean, math.nan)
        epsilon = (normalization.epsilon.load(1) * prescale * prescale).rounded()
        register.store(fields.mean, mean)
        register.store(fields.prescaled_rstd, where(weight > 0, 1 / sqrt(variance + epsilon), 0))

        can_shrink = prescale >= 1 / step
        can_grow = (prescale < step**3) & (abs(shift) * step < math.inf)
        can_shift = ~(shift + mean).equals(shift)
        is_too_large = can_shrink & ~(mean_square < step**2)
        is_too_small = can_grow & (weight > 0) & (mean_square + epsilon < step**-2)
        is_offset = can_shift & (mean * mean >= variance * max_offset_ratio)
        with emit_if(is_any_true(register.is_inside & (is_too_large | is_too_small | is_offset))):
            is_final.set(to_scalar(False))
            factor = _select_prescale_factor(prescale, is_too_large, is_too_small)
            register.store(fields.prescale, prescale * factor)
            register.store(fields.shift, where(is_offset, shift + mean, shift) * factor)
    return is_final.get()


@subroutine
def finalize_gradient(
    buffer: StatisticsBuffer,
    sum_arrays: BlockSums[Pointer],
    sample_count: Scalar,
    normalization: Normalization,
    is_product_with_xhat: bool,
    degrees_of_freedom: int,
    may_grow: Scalar,
) -> Index:
    """Computes the coefficients of dx, and adjusts the dy_prescale of inaccurate samples.

    Args:
        buffer: The statistics to update. Their `mean` and `prescaled_rstd` must be set.
        sum_arrays: The three sums of dxhat, and any count of kept elements.
        sample_count: The number of samples in the block.
        normalization: The epsilon and the feature count.
        is_product_with_xhat: False if `dxhat_product` is the sum of dxhat * deviation.
        degrees_of_freedom: See `equations.get_degenerate_coefficients`.
        may_grow: A condition that allows dy_prescale to increase.

    Returns:
        A condition that is false if the block must be summed again.
    """
    fields = buffer.get_fields()
    dtype = buffer.pointer.dtype
    step = _get_prescale_step(dtype)
    is_final = Variable(to_scalar(True))
    for register in iterate_registers(sample_count, dtype):
        sums = register.load(sum_arrays)
        statistics = register.load(fields)
        dy_prescale = statistics.dy_prescale
        weight = compute_weight(sums, normalization, like=dy_prescale)
        epsilon = normalization.epsilon.load(1) * statistics.prescale * statistics.prescale
        rstd, mean_dxhat_xhat = equations.get_degenerate_coefficients(
            statistics.prescaled_rstd,
            compute_sum_dxhat_xhat(sums, statistics, is_product_with_xhat) * weight,
            epsilon * statistics.prescaled_rstd * statistics.prescaled_rstd,
            degrees_of_freedom,
        )
        # `rescale` undoes both prescales. Its product with rstd could leave the dtype's range, so
        # dx is multiplied by one and then by the other.
        rescale = statistics.prescale / dy_prescale
        is_unscaled = rescale.equals(1)
        register.store(fields.inner_dx_factor, where(is_unscaled, rescale, rstd))
        register.store(fields.dx_factor, where(is_unscaled, rstd, rescale))
        register.store(fields.mean_dxhat, sums.dxhat * weight)
        register.store(fields.mean_dxhat_xhat, mean_dxhat_xhat)

        magnitude = sums.abs_dxhat
        can_shrink = dy_prescale >= step**-2
        can_grow = dy_prescale < full(may_grow, weight.lanes, dtype) * step**3
        has_large_rstd = statistics.prescaled_rstd * rescale > _MAX_RSTD_FOR_ZERO_DXHAT
        may_affect_dx = (magnitude > 0) | (dy_prescale < 1) | has_large_rstd
        is_too_large = can_shrink & ~(magnitude < step**1.5)
        is_too_small = can_grow & may_affect_dx & (weight > 0) & (magnitude * weight < step**-1.5)
        with emit_if(is_any_true(register.is_inside & (is_too_large | is_too_small))):
            is_final.set(to_scalar(False))
            factor = _select_prescale_factor(dy_prescale, is_too_large, is_too_small)
            register.store(fields.dy_prescale, dy_prescale * factor)
    return is_final.get()


@subroutine
def write_rstd(result: Pointer, buffer: StatisticsBuffer, sample_count: Scalar) -> None:
    """Writes the rstd of x, which is `prescaled_rstd * prescale`, to `result`."""
    fields = buffer.get_fields()
    for index, lanes in arrays.iterate_elements(sample_count):
        rstd = (fields.prescaled_rstd + index).load(lanes)
        prescale = (fields.prescale + index).load(lanes)
        (result + index).store(rstd * prescale)


def compute_sum_dxhat_xhat(
    sums: BlockSums[Vector], statistics: BlockStatistics[Vector], is_product_with_xhat: bool
) -> Vector:
    """Returns the sum of dxhat * xhat, whichever product `sums.dxhat_product` is the sum of."""
    if is_product_with_xhat:
        return sums.dxhat_product
    return (sums.dxhat_product - sums.dxhat * statistics.mean) * statistics.prescaled_rstd


def compute_weight(sums: BlockSums[Vector], normalization: Normalization, like: Vector) -> Vector:
    """Returns an element's weight in its sample's mean, or 0 if the mask selects no element."""
    if sums.kept_count is not None:
        return where(sums.kept_count > 0, 1 / sums.kept_count, 0)
    return 1 / full(normalization.feature_count, like.lanes, like.dtype)


def _get_prescale_step(dtype: np.dtype) -> float:
    """Returns the power of two by which one attempt adjusts a prescale: 2**40 for float32."""
    return math.ldexp(1, np.finfo(dtype).maxexp * 5 // 16)


def _select_prescale_factor(prescale: Vector, is_too_large: Vector, is_too_small: Vector) -> Vector:
    step = _get_prescale_step(prescale.dtype)
    factor = where(is_too_small, full_like(prescale, step), 1)
    return where(is_too_large, full_like(prescale, 1 / step), factor)
