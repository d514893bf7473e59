"""Turns a block's sums into its statistics, a register of samples at a time.

The sums start from prescale 1, shift 0 and dy_prescale 1. That is accurate unless a sample's mean
dwarfs its spread, or its products leave the range of the dtype. The `finalize` functions detect
both, adjust those samples' prescales or shift, and return a false condition to have the block
summed again. The other samples are left alone, so a result never depends on its neighbours.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_layernorm._src.backends.cpu.blocks import Table, split_table
from jax_layernorm._src.core import equations
from jax_layernorm._src.core.operands import Inputs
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

# Zeros in dxhat are common. They may be underflows, which would show in dx if rstd exceeded this.
_MAX_RSTD_FOR_ZEROS = 2**16


class Normalization(NamedTuple):
    """What the statistics depend on, apart from the sums."""

    epsilon: Pointer
    feature_count: Scalar
    is_masked: bool


class Samples(NamedTuple):
    """One register of a block's samples."""

    fields: Table[Pointer]
    is_inside: Vector  # false beyond the block's last sample

    def load(self) -> Table[Vector]:
        """LLVM deletes the loads that are not used."""
        return Table(*(pointer.load(self.is_inside.lanes) for pointer in self.fields))


def _iterate_samples(memory: Pointer, sample_count: Scalar) -> Iterator[Samples]:
    lanes = host.get_register_lanes(memory.dtype)
    with emit_loop(0, sample_count, lanes) as index:
        yield Samples(split_table(memory + index), is_lane_below(sample_count - index, lanes))


def _get_step(dtype: np.dtype) -> float:
    """The power of two by which a prescale is adjusted: 2**40 for float32."""
    return math.ldexp(1, np.finfo(dtype).maxexp * 5 // 16)


@subroutine
def reset_scaling(memory: Pointer, sample_count: Scalar) -> None:
    for fields, is_inside in _iterate_samples(memory, sample_count):
        one = full(1, is_inside.lanes, memory.dtype)
        fields.prescale.store(one)
        fields.shift.store(full_like(one, 0))
        fields.dy_prescale.store(one)


@subroutine
def reset_sums(memory: Pointer, sample_count: Scalar, names: tuple[str, ...]) -> None:
    for fields, is_inside in _iterate_samples(memory, sample_count):
        for name in names:
            getattr(fields, name).store(full(0, is_inside.lanes, memory.dtype))


@subroutine
def finalize_statistics(
    memory: Pointer, sample_count: Scalar, normalization: Normalization, max_offset_ratio: int
) -> Index:
    """Fills in mean and rstd.

    A sample is shifted if mean**2 / variance reaches `max_offset_ratio`. Below that, the variance
    loses at most log2(1 + max_offset_ratio) bits to cancellation.
    """
    step = _get_step(memory.dtype)
    is_final = Variable(to_scalar(True))
    for samples in _iterate_samples(memory, sample_count):
        table = samples.load()
        weight = _compute_weight(table, normalization)
        mean = (table.sum_deviation * weight).rounded()
        mean_square = (table.sum_squares * weight).rounded()
        # Without a mean, an infinity would give rstd = 0, which reads as a sample with no elements.
        variance = where(mean_square < math.inf, mean_square - mean * mean, math.nan)
        epsilon = (normalization.epsilon.load(1) * table.prescale * table.prescale).rounded()
        samples.fields.mean.store(mean)
        samples.fields.rstd.store(where(weight > 0, 1 / sqrt(variance + epsilon), 0))

        can_shrink = table.prescale >= 1 / step
        can_grow = (table.prescale < step**3) & (abs(table.shift) * step < math.inf)
        can_shift = ~(table.shift + mean).equals(table.shift)
        is_too_large = can_shrink & ~(mean_square < step**2)
        is_too_small = can_grow & (weight > 0) & (mean_square + epsilon < step**-2)
        is_offset = can_shift & (mean * mean >= variance * max_offset_ratio)
        with emit_if(is_any_true(samples.is_inside & (is_too_large | is_too_small | is_offset))):
            is_final.set(to_scalar(False))
            factor = _select_factor(table.prescale, is_too_large, is_too_small)
            samples.fields.prescale.store(table.prescale * factor)
            samples.fields.shift.store(where(is_offset, table.shift + mean, table.shift) * factor)
    return is_final.get()


@subroutine
def finalize_gradient(
    memory: Pointer,
    sample_count: Scalar,
    normalization: Normalization,
    is_product_with_xhat: bool,
    degrees_of_freedom: int,
    may_grow: Scalar,
) -> Index:
    """Fills in what dx needs. See `equations.get_degenerate_coefficients`."""
    step = _get_step(memory.dtype)
    is_final = Variable(to_scalar(True))
    for samples in _iterate_samples(memory, sample_count):
        table = samples.load()
        weight = _compute_weight(table, normalization)
        sum_dxhat_xhat = table.sum_dxhat_product
        if not is_product_with_xhat:
            sum_dxhat_xhat = (sum_dxhat_xhat - table.sum_dxhat * table.mean) * table.rstd
            samples.fields.sum_dxhat_product.store(sum_dxhat_xhat)
        epsilon = normalization.epsilon.load(1) * table.prescale * table.prescale
        rstd, mean_dxhat_xhat = equations.get_degenerate_coefficients(
            table.rstd,
            sum_dxhat_xhat * weight,
            epsilon * table.rstd * table.rstd,
            degrees_of_freedom,
        )
        # This is a factor of its own, since its product with rstd can leave the range.
        rescale = table.prescale / table.dy_prescale
        is_unscaled = rescale.equals(1)
        samples.fields.inner_dx_factor.store(where(is_unscaled, rescale, rstd))
        samples.fields.dx_factor.store(where(is_unscaled, rstd, rescale))
        samples.fields.mean_dxhat.store(table.sum_dxhat * weight)
        samples.fields.mean_dxhat_xhat.store(mean_dxhat_xhat)

        magnitude = table.sum_abs_dxhat
        can_shrink = table.dy_prescale >= step**-2
        can_grow = table.dy_prescale < full(may_grow, weight.lanes, memory.dtype) * step**3
        may_show_in_dx = (
            (magnitude > 0) | (table.dy_prescale < 1) | (table.rstd * rescale > _MAX_RSTD_FOR_ZEROS)
        )
        is_too_large = can_shrink & ~(magnitude < step**1.5)
        is_too_small = can_grow & may_show_in_dx & (weight > 0) & (magnitude * weight < step**-1.5)
        with emit_if(is_any_true(samples.is_inside & (is_too_large | is_too_small))):
            is_final.set(to_scalar(False))
            factor = _select_factor(magnitude, is_too_large, is_too_small)
            samples.fields.dy_prescale.store(table.dy_prescale * factor)
    return is_final.get()


@subroutine
def write_rstd(result: Pointer, memory: Pointer, sample_count: Scalar) -> None:
    """That of x, where the table has that of the deviation."""
    for index, lanes in arrays.iterate_elements(sample_count):
        table = split_table(memory + index)
        (result + index).store(table.rstd.load(lanes) * table.prescale.load(lanes))


@subroutine
def write_parameter_gradients(
    gradients: Inputs[Pointer], memory: Pointer, sample_count: Scalar
) -> None:
    """For parameters with one value per sample, which dxhat leaves out."""
    for index, lanes in arrays.iterate_elements(sample_count):
        table = split_table(memory + index)
        pairs = (gradients.scale, table.sum_dxhat_product), (gradients.bias, table.sum_dxhat)
        for gradient, sums in pairs:
            if gradient is not None:
                (gradient + index).store(sums.load(lanes) / table.dy_prescale.load(lanes))


def _compute_weight(table: Table[Vector], normalization: Normalization) -> Vector:
    """Each element's weight in a mean, or 0 if the mask selects none of the sample."""
    if normalization.is_masked:
        return where(table.kept_count > 0, 1 / table.kept_count, 0)
    return 1 / full(normalization.feature_count, table.mean.lanes, table.mean.dtype)


def _select_factor(like: Vector, is_too_large: Vector, is_too_small: Vector) -> Vector:
    step = _get_step(like.dtype)
    factor = where(is_too_small, full_like(like, step), 1)
    return where(is_too_large, full_like(like, 1 / step), factor)
