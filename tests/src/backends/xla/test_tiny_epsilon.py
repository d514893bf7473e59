"""Samples with no deviation, whose rstd comes from a tiny epsilon alone."""

import numpy as np
import pytest

import jax_layernorm as ln


@pytest.mark.parametrize(("center", "value"), [(True, 3.0), (False, 0.0)])
@pytest.mark.xla_for("cuda", "tpu")
def test_a_sample_with_no_deviation_gives_zero(center, value, implementation):
    x = np.full((4, 64), value, np.float32)
    epsilon = float(np.finfo(np.float32).tiny)
    y = ln.layer_norm(x, epsilon=epsilon, center=center, implementation=implementation)
    np.testing.assert_array_equal(y, 0)


@pytest.mark.xla_for("cuda", "tpu")
@pytest.mark.no_gpu_kernel("a mask")
def test_a_huge_constant_sample_with_a_mask_gives_zero(implementation):
    x = np.full((4, 64), 1e20, np.float32)
    y = ln.layer_norm(x, epsilon=1e-30, mask=np.arange(64) != 1, implementation=implementation)
    np.testing.assert_array_equal(y, 0)
