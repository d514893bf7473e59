"""Tests the shift and the prescale, on which the accuracy of the exact statistics depends."""

import jax
import numpy as np
import pytest
from reference import assert_close, draw_normal

from jax_layernorm._src.core import statistics

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_prescale_is_the_power_of_two_that_brings_a_magnitude_between_1_and_2(dtype, x64):
    info = np.finfo(dtype)
    generator = np.random.default_rng(0)
    exponents = generator.integers(info.minexp, -info.minexp, 1000)
    magnitudes = np.ldexp(generator.uniform(1, 1.99, 1000), exponents).astype(dtype)
    prescales = jax.jit(statistics.compute_prescale)(magnitudes)
    np.testing.assert_array_equal(prescales, np.ldexp(1.0, -exponents))


def test_the_prescale_of_an_extreme_magnitude_is_a_normal_number():
    magnitudes = np.float32([0, 3.4e38, np.inf])
    prescales = jax.jit(statistics.compute_prescale)(magnitudes)
    np.testing.assert_array_equal(prescales, [2.0**126, 2.0**-126, 2.0**-126])


@pytest.mark.parametrize(
    ("center", "expected_shift", "expected_magnitude"),
    [(True, [10, -10, 0, 5], [3, 3, 7, 0.5]), (False, [0, 0, 0, 0], [13, 13, 7, 5])],
)
def test_the_shift_is_the_point_of_the_range_nearest_zero(
    center, expected_shift, expected_magnitude
):
    minimum = np.float32([10, -13, -7, 5])
    maximum = np.float32([13, -10, 2, 5])
    find_shift_and_magnitude = jax.jit(statistics.find_shift_and_magnitude, static_argnums=3)
    shift, magnitude = find_shift_and_magnitude(minimum, maximum, 0.25, center)
    np.testing.assert_array_equal(shift, expected_shift)
    np.testing.assert_array_equal(magnitude, expected_magnitude)


def test_statistics_are_accurate_at_any_offset_and_magnitude():
    generator = np.random.default_rng(0)
    magnitudes = 10 ** generator.uniform(-25, 30, (200, 1))
    offsets = generator.choice([-1, 1], (200, 1)) * 10 ** generator.uniform(-1, 6, (200, 1))
    x = np.float32(magnitudes * (offsets + draw_normal((200, 50))))
    samples = statistics.Samples(x.shape, axes=(1,))

    @jax.jit
    def standardize(x):
        result = statistics.compute_statistics(samples, x, np.float32(0), center=True)
        return result.standardize(samples, x), result.rstd

    xhat, rstd = standardize(x)
    x = x.astype(np.float64)
    assert_close(xhat, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), 1e-6)
    np.testing.assert_allclose(rstd, 1 / x.std(1), rtol=1e-6)
