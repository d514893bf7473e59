"""A mask selects the elements that the statistics use. All are normalised."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    assert_close,
    assert_trees_close,
    count_kernel_calls,
    draw_normal,
    mlpack,
    run_vjp,
)

import jax_layernorm as ln

pytestmark = [pytest.mark.no_gpu_kernel("mask must be None"), pytest.mark.xla_for("cuda")]
F32 = np.float32


@pytest.mark.parametrize(
    ("shape", "mask_shape", "offset"),
    [((37, 45), (45,), 1e4), ((3001, 5), (3001, 5), 100)],
    ids=["large_mean", "narrow_tile"],
)
@pytest.mark.parametrize("center", [True, False])
def test_drawn_masks(shape, mask_shape, offset, center, implementation):
    x = offset + draw_normal(shape)
    arguments = (
        x,
        draw_normal(shape[-1], seed=2),
        draw_normal(shape[-1], seed=3),
        draw_normal(shape, seed=1),
    )
    mask = draw_normal(mask_shape, seed=4) > -0.5
    mask[..., -3:] = True
    options = {"mask": mask, "center": center}
    actual = run_vjp(*arguments, implementation=implementation, **options)
    expected = mlpack(*arguments, **options)
    for case in zip(actual, expected, [1e-5, 2e-5, 2e-5, 2e-5], strict=True):
        assert_close(*case)
    assert_close(ln.layer_norm(*arguments[:3], implementation=implementation, **options), actual[0])


@pytest.mark.parametrize("hidden", [np.nan, np.inf, 3e38, 5.0])
@pytest.mark.parametrize("center", [True, False])
def test_masked_elements_do_not_reach_the_kept_ones(hidden, center, implementation):
    x = F32([[1e-2, 2e-2, 4e-2, hidden], [hidden] * 4])
    mask = np.array([[True, True, True, False], [False] * 4])
    scale, bias, dy = draw_normal(4, seed=1), draw_normal(4, seed=2), draw_normal((2, 4)) * mask
    options = {"mask": mask, "center": center, "implementation": implementation}
    y, dx, dscale, dbias = jax.device_get(run_vjp(x, scale, bias, dy, **options))
    expected = mlpack(x[:1, :3], scale[:3], bias[:3], dy[:1, :3], center=center)
    for ours, kept in zip((y[:1, :3], dx[:1, :3], dscale[:3], dbias[:3]), expected, strict=True):
        assert_close(ours, kept)
    assert_close(np.asarray(ln.layer_norm(x, scale, bias, **options))[:1, :3], expected[0])
    assert not dx[~mask].any() and dscale[3] == 0 and dbias[3] == 0
    np.testing.assert_array_equal(y[1], bias)


@pytest.mark.regression
@pytest.mark.parametrize("activation", [jax.nn.silu, jax.nn.gelu], ids=["fused", "unfused"])
def test_no_masked_value_changes_a_gradient(activation, implementation):
    mask = np.arange(4) < 3

    def compute_loss(x, scale, bias, epsilon):
        options = {"mask": mask, "activation": activation, "implementation": implementation}
        y = ln.layer_norm(x, scale, bias, epsilon=epsilon, **options)
        return (jnp.where(mask, y, 0) * F32([1, 2, 3, 4])).sum()

    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1, 2, 3)))
    parameters = (np.full(4, 2, F32), np.zeros(4, F32), F32(1e-8))
    limits = np.finfo(F32)
    for spread in (1, 1e-2):
        kept_values = F32([0, 1, 4]) * F32(spread)
        expected = compute_gradients(np.append(kept_values, F32(0)), *parameters)
        for masked_value in F32([limits.min, limits.max, 1e36, -1e20, -np.inf, np.nan]):
            actual = compute_gradients(np.append(kept_values, masked_value), *parameters)
            assert_trees_close(actual, expected, 0)
        if activation is jax.nn.silu and spread == 1:
            np.testing.assert_allclose(expected[0], [0.253, -0.337, 0.084, 0], atol=1e-3)


def test_a_sample_with_nothing_kept_has_no_gradient(implementation):
    x, ones = draw_normal((37, 45)), np.ones(45, F32)
    results = run_vjp(x, ones, ones, x, mask=np.zeros(45, bool), implementation=implementation)
    _, dx, dscale, dbias = jax.device_get(results)
    assert not dx.any() and not dscale.any()
    assert_close(dbias, x.sum(0))


def test_masked_statistics_are_as_strict(implementation):
    x = F32([[40000, 40001, 40002, 40003, 0], [1e30, 2e30, 3e30, 4e30, 0]])
    y = ln.layer_norm(x, mask=np.arange(5) < 4, implementation=implementation)
    np.testing.assert_allclose(y[:, :4], [[-1.34164, -0.44721, 0.44721, 1.34164]] * 2, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int32, F32])
def test_a_numeric_mask_keeps_the_nonzero_elements(dtype, implementation):
    mask = np.array([1, 0, 2, -1], dtype)
    layer = partial(ln.layer_norm, draw_normal((2, 4)), implementation=implementation)
    assert_trees_close(layer(mask=mask), layer(mask=mask != 0), 0)


@pytest.mark.no_reference("it treats a masked element whose y exceeds 9e18 as a constant")
def test_a_huge_masked_element_with_a_cotangent(implementation):
    x, mask, ones = F32([[1e10, 2e10, 4e10, 1e38]]), np.arange(4) < 3, np.ones(4, F32)
    arguments = x, ones, ones, F32([[1, 2, 3, 100]])
    actual = run_vjp(*arguments, mask=mask, implementation=implementation)
    assert_close(actual[1], mlpack(*arguments, mask=mask)[1])


@pytest.mark.parametrize("center", [True, False])
def test_a_kept_infinity_shows(center, implementation):
    options = {"mask": np.arange(4) < 3, "center": center, "implementation": implementation}
    assert jnp.isnan(ln.layer_norm(F32([1, np.inf, 2, 3]), **options)[1])


def test_a_mapped_mask_is_one_kernel_call(cpu):
    x, masks, scale = draw_normal((7, 45)), draw_normal((3, 7, 45), seed=1) > -1, draw_normal(45)

    def step(implementation, masks):
        each = jax.vmap(
            lambda m: run_vjp(x, scale, scale, x, mask=m, implementation=implementation)
        )
        return each(masks)

    assert count_kernel_calls(partial(step, None), masks) == (1, 1)
    assert_trees_close(step(None, masks), step("xla", masks))
