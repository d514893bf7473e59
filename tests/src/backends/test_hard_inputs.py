"""Tests every back end, with default settings, on inputs that common LayerNorms get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, assert_matches_reference, draw_normal, mlpack, run_vjp

import jax_layernorm as ln

F32 = np.float32

pytestmark = pytest.mark.xla_for("cuda")


@pytest.fixture(params=[-1, 0], ids=["rows", "columns"])
def axis(request):
    return request.param


def build_batch(sample, axis):
    """Returns 20 rotations of `sample` in float32, with the features along `axis`."""
    x = np.stack([np.roll(sample, shift) for shift in range(20)]).astype(F32)
    return x if axis == -1 else x.T


@pytest.mark.parametrize(
    "sample",
    [
        40000 + np.tile(np.arange(4), 16),
        1000 + draw_normal(768),
        -1e6 + draw_normal(768),
        3 + draw_normal(768),
        np.r_[np.full(767, F32(1234.567)), np.nextafter(F32(1234.567), F32(2000))],
        np.r_[1000 + draw_normal(767), 0],
        np.r_[draw_normal(767), 1e6],
    ],
    ids=["40000", "1000", "-1e6", "3", "one_ulp_apart", "offset_and_zero", "outlier"],
)
def test_large_offset(sample, axis, implementation):
    assert_matches_reference(build_batch(sample, axis), implementation, axis=axis)


@pytest.mark.parametrize("step", [1, 1e5])
@pytest.mark.no_gpu_kernel("too few features")
def test_four_evenly_spaced_values(step, implementation):
    x = F32(40000 + np.arange(4) * step)
    y = ln.layer_norm(x, implementation=implementation)
    np.testing.assert_allclose(y, [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


def test_constant_sample_gives_exactly_the_bias(axis, implementation):
    values = F32([1234.567, 0.1, -7, 0, 1e-25, 1e12, 1e19, 1e30, -3e38, 3.4e38] * 2)
    x = np.repeat(values[:, None], 768, 1)
    bias = np.where(np.arange(768) % 2, draw_normal(768), 0)
    y, *_ = assert_matches_reference(x if axis == -1 else x.T, implementation, bias=bias, axis=axis)
    np.testing.assert_array_equal(y if axis == -1 else y.T, np.broadcast_to(bias, x.shape))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("magnitude", [1e14, 1e19, 1e30])
def test_huge_values(magnitude, center, axis, implementation):
    x = build_batch(np.tile([1, -1, 2, -2], 16) * magnitude, axis)
    assert_matches_reference(x, implementation, axis=axis, center=center)
    assert_matches_reference(x + F32(1000 * magnitude), implementation, axis=axis, center=center)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(
    ("magnitude", "dy_magnitude", "epsilon"),
    [(1e11, 1e28, 1e-8), (1e-12, 1e-28, 0), (1e30, 1e30, 1e-8), (1e-30, 1e-30, 0)],
)
def test_dy_times_x_outside_the_range(
    magnitude, dy_magnitude, epsilon, center, axis, implementation
):
    x = build_batch(draw_normal(64) * magnitude, axis)
    dy = build_batch(draw_normal(64, seed=1) * dy_magnitude, axis)
    assert_matches_reference(x, implementation, dy=dy, axis=axis, epsilon=epsilon, center=center)


@pytest.mark.parametrize("tail_mean", [0, 1000, 1e-20, 1e25])
def test_a_sample_whose_first_elements_are_unrepresentative(tail_mean, axis, implementation):
    x = np.r_[np.full(96, 3.0), tail_mean * (1 + draw_normal(672) / 1000)]
    assert_matches_reference(build_batch(x, axis), implementation, axis=axis)


def test_values_spanning_the_whole_float32_range(axis, implementation):
    x = build_batch(np.r_[np.full(63, 3.3e38), -3.3e38], axis)
    y = ln.layer_norm(x, axis=axis, implementation=implementation)
    assert_close(y, mlpack(x, np.ones(64), np.zeros(64), x, axis)[0])


@pytest.mark.parametrize(
    ("magnitude", "epsilon"), [(1e-30, 0), (1e-20, 0), (1e-30, 1e-8), (1e-4, 1e-8)]
)
def test_tiny_values(magnitude, epsilon, axis, implementation):
    assert_matches_reference(
        build_batch(draw_normal(64) * magnitude, axis), implementation, axis=axis, epsilon=epsilon
    )


@pytest.mark.parametrize(("magnitude", "dy_magnitude"), [(1e-30, 1), (1.2e7, 1e-6)])
def test_a_mean_of_exactly_zero(magnitude, dy_magnitude, implementation):
    x = build_batch(np.tile([magnitude, -magnitude], 32), -1)
    assert_matches_reference(
        x, implementation, dy=draw_normal(x.shape) * F32(dy_magnitude), epsilon=0
    )


@pytest.mark.parametrize("magnitude", [2.0**1000, 2.0**-900])
@pytest.mark.no_gpu_kernel("float64")
def test_float64_extremes(magnitude, implementation, x64):
    x = draw_normal((3, 64), np.float64)
    scale = np.ones(64)
    dy = draw_normal((3, 64), np.float64, seed=1)
    y, dx, *_ = run_vjp(x * magnitude, scale, scale, dy, epsilon=0, implementation=implementation)
    expected_y, expected_dx, *_ = mlpack(x, scale, scale, dy, epsilon=0)
    assert_close(y, expected_y, 1e-13)
    assert_close(dx * magnitude, expected_dx, 1e-13)


def test_float16_zeros_and_values_whose_squares_overflow(implementation):
    x = np.float16([[0] * 64, [300, -300] * 32, [60000, -60000] * 32])
    y = ln.layer_norm(x, implementation=implementation)
    np.testing.assert_array_equal(y, np.sign(x))
    assert_matches_reference(x[1:], implementation)


def test_narrow_output_of_wide_input(implementation):
    assert_matches_reference(
        F32(np.tile([1, 2, 3, 4], (2, 16)) * 1e5), implementation, dtype=np.float16
    )


@pytest.mark.no_gpu_kernel("too few features")
def test_one_feature(implementation):
    x = F32([[1e6], [0.3]])
    scale = F32([1.7])
    bias = F32([0.3])
    dy = F32([[0.7], [1.1]])
    y, dx, dscale, dbias = run_vjp(x, scale, bias, dy, implementation=implementation)
    np.testing.assert_array_equal(y, [bias, bias])
    assert not dx.any()
    assert not dscale.any()
    assert_close(dbias, dy.sum(0))


@pytest.mark.parametrize(("feature_count", "center"), [(2, True), (1, False)])
@pytest.mark.no_gpu_kernel("too few features")
@pytest.mark.no_reference("its dx cancels; core/test_reference.py tests the bound that it meets")
def test_one_degree_of_freedom(feature_count, center, implementation):
    assert_matches_reference(
        draw_normal((20, feature_count)) * 3, implementation, center=center, epsilon=1e-7
    )


@pytest.mark.parametrize(("row_count", "dtype"), [(4096, jnp.bfloat16), (1025, F32), (0, F32)])
def test_bias_gradient_counts_every_row(row_count, dtype, implementation):
    x = draw_normal((row_count, 64), dtype)
    parameter = draw_normal(64, dtype)
    *_, dbias = assert_matches_reference(x, implementation, parameter, parameter, np.ones_like(x))
    np.testing.assert_array_equal(dbias, np.full(64, row_count))


@pytest.mark.large
@pytest.mark.no_gpu_kernel("too few features")
def test_a_million_samples_do_not_drift(axis, implementation):
    """The samples are equal, so the expected values follow from those of one."""
    sample_count = 1_000_003
    sample = draw_normal((1, 16))
    scale = 1 + draw_normal(16, seed=1) / 4
    bias = draw_normal(16, seed=2)
    expected = mlpack(sample, scale, bias, np.abs(sample) * F32(0.1))
    orient = np.asarray if axis == -1 else np.transpose
    x = orient(np.tile(sample, (sample_count, 1)))
    actual = run_vjp(x, scale, bias, np.abs(x) * F32(0.1), axis=axis, implementation=implementation)
    y, dx, dscale, dbias = jax.device_get(actual)
    assert y.shape == dx.shape == x.shape
    assert y.dtype == dx.dtype == dscale.dtype == dbias.dtype == F32
    for select_extreme in (np.min, np.max):  # every sample lies between the two
        assert_close(select_extreme(orient(y), 0, keepdims=True), expected[0])
        assert_close(select_extreme(orient(dx), 0, keepdims=True), expected[1], 1e-4)
    assert_close(dscale, sample_count * expected[2], 1e-4)
    assert_close(dbias, sample_count * expected[3], 1e-4)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1, 4_000_001), (300_001, 16)], ids=["rows", "columns"])
@pytest.mark.no_gpu_kernel("too many features")
@pytest.mark.xla_for("tpu")  # a CPU runs the GPU form's variadic sums serially, so they drift
def test_a_very_wide_sample_does_not_drift(shape, implementation):
    x = np.where(draw_normal(shape) > 0, F32(0.7), F32(0.1))
    assert_matches_reference(x, implementation, axis=int(np.argmax(shape)))


@pytest.mark.large
@pytest.mark.no_gpu_kernel("too many features")
@pytest.mark.xla_for("tpu")  # a CPU runs the GPU form's variadic sums serially, so they drift
def test_a_wide_sample_that_starts_far_from_its_mean(implementation):
    x = draw_normal((3, 32768)) + F32(np.arange(32768) < 1024) * 1000
    assert_matches_reference(x, implementation)


# Each entry has a dtype, a value, and increments that are lost when they are added to that value.
ROUNDED_SUMS = {
    "bfloat16": (jnp.bfloat16, 256, [0, 0.25, 0.5, 0.75]),
    "float16": (jnp.float16, 2048, [0, 0.25, 0.5, 0.75]),
    "float8": (jnp.float8_e4m3fn, 64, [0, 1, 2, 3]),
}


@pytest.mark.parametrize("kind", ROUNDED_SUMS)
def test_residual_out_is_normalised_as_it_is_returned(kind, implementation):
    dtype, value, increments = ROUNDED_SUMS[kind]
    x = jnp.full(64, value, dtype)
    residual = jnp.asarray(increments * 16, dtype)
    y, residual_out = ln.add_layer_norm(x, residual, implementation=implementation)
    np.testing.assert_array_equal(residual_out, x)
    assert not y.any()


@pytest.mark.parametrize("mask", [None, np.arange(64) > 0], ids=["plain", "masked"])
@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_xla_rounds_a_sum_that_it_fuses(kind, mask, implementation):
    dtype, value, increments = ROUNDED_SUMS[kind]
    terms = jnp.full(64, value, dtype), jnp.asarray(increments * 16, dtype)
    options = {"mask": mask, "implementation": implementation}
    assert not ln.add_layer_norm(*terms, **options)[0].any()
    assert not jax.jit(lambda a, b: ln.layer_norm(a + b, **options))(*terms).any()


def test_float16_subnormal_numbers(implementation):
    x = np.float16([np.arange(64) * 2.0**-24])
    y = ln.layer_norm(x, epsilon=0, implementation=implementation)
    assert_close(y, mlpack(x, np.ones(64), np.zeros(64), x, epsilon=0)[0])


@pytest.mark.no_gpu_kernel("the behaviour is documented only for CPUs")
def test_float32_subnormal_numbers_count_as_zero(implementation, cpu):
    subnormal_values = draw_normal((3, 64)) * F32(1e-39)
    ones = np.ones(64, F32)
    arguments = subnormal_values, ones, 0 * ones, subnormal_values
    y, dx, *_ = jax.device_get(run_vjp(*arguments, implementation=implementation))
    assert subnormal_values.all()
    assert not y.any()
    assert not dx.any()


def test_zero_in_scale(implementation):
    assert_matches_reference(draw_normal((20, 64)), implementation, scale=F32(np.arange(64) % 3))


@pytest.mark.parametrize("dtype", [F32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_nonfinite_sample_leaves_the_others_unchanged(value, dtype, axis, implementation):
    x = draw_normal((64, 64), dtype)
    dy = draw_normal((64, 64), dtype, seed=1)
    scale = draw_normal(64)
    nonfinite_x = x.copy()
    nonfinite_x[7, 7] = value
    options = {"axis": axis, "implementation": implementation}
    finite_results = jax.device_get(run_vjp(x, scale, scale, dy, **options)[:2])
    nonfinite_results = jax.device_get(run_vjp(nonfinite_x, scale, scale, dy, **options)[:2])
    sample_axis = 0 if axis == -1 else 1
    for expected, actual in zip(finite_results, nonfinite_results, strict=True):
        np.testing.assert_array_equal(
            np.delete(actual, 7, sample_axis), np.delete(expected, 7, sample_axis)
        )
        assert np.isnan(np.take(actual, 7, sample_axis)).all()


def test_the_same_call_gives_the_same_bits(implementation):
    arguments = (
        draw_normal((700, 192)),
        draw_normal(192),
        draw_normal(192),
        draw_normal((700, 192), seed=1),
    )
    first, second = (run_vjp(*arguments, implementation=implementation) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    "x", [40000 + draw_normal(768), draw_normal(768) * F32(1e18), np.full(9, F32(3e38))]
)
def test_moments(x):
    mean, variance = ln.moments(x)
    assert_close(mean, x.astype(np.float64).mean())
    assert_close(variance, x.astype(np.float64).var())


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integers_that_differ_in_bits_that_float32_drops(dtype):
    info = np.iinfo(dtype)
    steps = np.arange(4, dtype=dtype)
    x = np.stack([info.max - steps[::-1], info.min + steps])
    expected = np.array([[-1.34164, -0.44721, 0.44721, 1.34164]] * 2)
    with jax.enable_x64(info.bits == 64):
        assert_close(ln.layer_norm(x), expected)
        assert_close(ln.moments(x)[1], [1.25, 1.25])
        assert_close(ln.layer_norm(x.reshape(1, 8), mask=np.arange(8) < 4)[:, :4], expected[:1])
        assert_close(ln.layer_norm(x.ravel()), np.repeat([1, -1], 4))
