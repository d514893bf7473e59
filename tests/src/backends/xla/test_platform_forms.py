"""The XLA path as it is lowered for each platform, run on the CPU through jax.export."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, draw_normal, mlpack

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu")

WIDTH = 192
NOISE = draw_normal(WIDTH)
HARD_SAMPLES = {
    "noise": NOISE,
    "offset": 1e6 + NOISE,
    "one ulp apart": 2**23 + (np.arange(WIDTH) == 5),
    "huge": 1e30 * NOISE,
    "huge with an offset": 1e33 + 1e30 * NOISE,
    "squares near overflow": 3e18 * NOISE,
    "tiny": 1e-30 * NOISE,
    "squares near underflow": 1e-19 * NOISE,
    "first is an outlier": np.r_[1e6, NOISE[1:]],
    "last is an outlier": np.r_[NOISE[1:], -1e6],
    "zero among an offset": np.r_[0, 1000 + NOISE[1:]],
}
# Their dx is subnormal or 0 / 0, so only y is compared.
EXTREME_SAMPLES = {
    "whole range": np.r_[-3.3e38, np.full(WIDTH - 1, 3.3e38)],
    "alternating": np.tile([3.4e38, -3.4e38], WIDTH // 2),
}
PLATFORMS = pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
AXES = pytest.mark.parametrize("axis", [-1, 0], ids=["rows", "columns"])


def run_exported(platform, function, *arguments):
    disabled_checks = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(
        jax.jit(function), platforms=[platform], disabled_checks=disabled_checks
    )
    return export(*arguments).call(*arguments)


def run_both_forms(layer, x, dy):
    """y without a derivative, y with one, and dx."""
    y, pullback = jax.vjp(layer, x)
    return layer(x), y, *pullback(dy)


@PLATFORMS
@AXES
@pytest.mark.parametrize("center", [True, False], ids=["centred", "rms"])
@pytest.mark.parametrize("epsilon", [1e-8, 0.0, 1e30])
def test_hard_samples(epsilon, center, axis, platform):
    samples = HARD_SAMPLES | EXTREME_SAMPLES
    if epsilon > 1:
        del samples["tiny"]  # its y would be subnormal
    x = np.float32(list(samples.values()))
    dy = draw_normal(x.shape, seed=1)
    options = {"epsilon": epsilon, "center": center}

    def layer(x):
        y = ln.layer_norm(jnp.moveaxis(x, 1, axis), axis=axis, **options)
        return jnp.moveaxis(y, axis, 1)

    *outputs, dx = map(np.asarray, run_exported(platform, partial(run_both_forms, layer), x, dy))
    expected_y, expected_dx, *_ = mlpack(x, np.ones(WIDTH), np.zeros(WIDTH), dy, **options)
    for index, name in enumerate(samples):
        for y in outputs:
            assert_close(y[index], np.float32(expected_y[index]), name=name)
        if name in HARD_SAMPLES:
            assert_close(dx[index], expected_dx[index], 1e-4, name=name)


@pytest.mark.regression
@pytest.mark.xla_for("cuda", "tpu")
@pytest.mark.no_gpu_kernel("this module tests the XLA back end")
def test_samples_near_the_smallest_normal_number(implementation):
    x = draw_normal((3, 4096)) * np.float32([[1e-31], [1e-32], [1e-33]])
    x = np.where(np.abs(x) < np.finfo(np.float32).tiny, 0, x)  # XLA reads subnormals as zero.
    expected_y, *_ = mlpack(x, np.ones(4096), np.zeros(4096), x, epsilon=0)
    assert_close(ln.layer_norm(x, epsilon=0, implementation=implementation), expected_y)


PRODUCERS = {
    "product": lambda u: u * 0.1,
    "quotient": lambda u: u / 7,
    "square": lambda u: u * u,
    "affine": lambda u: u * 0.1 + 1e3,
    "two products": lambda u: u * 0.1 + jnp.sqrt(u) * 1234.5,
}


@PLATFORMS
@AXES
@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_a_constant_sample_from_a_fused_producer_gives_zero(dtype, masked, axis, platform):
    values = [201.3, 12.34] if dtype == np.float16 else [3e7, 1234.567, 7.7e11]
    u = np.repeat(np.float32(values)[:, None], 72, 1).astype(dtype)
    u = np.moveaxis(u, 1, axis)
    mask = draw_normal(u.shape) > -1 if masked else None

    def compute_outputs(u):
        outputs = []
        for produce in PRODUCERS.values():

            def layer(u, produce=produce):
                return ln.layer_norm(produce(u), axis=axis, mask=mask)

            outputs += run_both_forms(layer, u, u)[:2]
        return outputs

    np.testing.assert_array_equal(run_exported(platform, compute_outputs, u), 0)


@PLATFORMS
@AXES
def test_a_fused_product_is_normalised_as_it_is_rounded(axis, platform):
    u = 1e6 + draw_normal((72, 72))
    ones = np.ones(72)

    def layer(u):
        return ln.layer_norm(u * 0.1, axis=axis)

    *outputs, du = run_exported(platform, partial(run_both_forms, layer), u, u - 1e6)
    expected_y, expected_dx, *_ = mlpack(u * np.float32(0.1), ones, 0 * ones, u - 1e6, axis)
    for y in outputs:
        assert_close(y, expected_y)
    assert_close(du, 0.1 * expected_dx, 1e-4)


def test_moments_describe_a_fused_product_as_it_is_rounded():
    u = 1e6 + draw_normal((3, 72))
    _, variance = jax.jit(lambda u: ln.moments(u * 0.1))(u)
    assert_close(variance, np.float64(u * np.float32(0.1)).var(1))


@AXES
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_do_not_branch(platform, axis):
    step = jax.jit(jax.grad(lambda x: (ln.layer_norm(x, axis=axis) ** 3).sum()))
    text = step.trace(draw_normal((128, 128))).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.rsqrt" in text
    assert not re.search(r"stablehlo\.(case|if|while)", text)
