"""The logistic function on traced vectors, compared with NumPy's."""

import numpy as np
import pytest
from traced import call_traced

from jax_layernorm._src.llvm.sigmoid import compute_sigmoid
from jax_layernorm._src.llvm.tracing import emit_loop

LANES = 4


def map_sigmoid(source, target, count):
    with emit_loop(0, count, LANES) as index:
        (target + index).store(compute_sigmoid((source + index).load(LANES)))


def run_sigmoid(x):
    result = np.empty_like(x)
    call_traced(map_sigmoid, x, result, np.int64(len(x)))
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_relative_error_is_a_few_ulps(dtype):
    x = np.linspace(-80, 80, 100_000, dtype=dtype)
    expected = 1 / (1 + np.exp(-np.float64(x)))
    errors = abs(run_sigmoid(x) - expected) / expected / np.finfo(dtype).eps
    assert np.all(errors < abs(x) + 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_values(dtype):
    largest = np.finfo(dtype).max
    x = np.array([-np.inf, -largest, -1e4, 0, 1e4, largest, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(run_sigmoid(x), [0, 0, 0, 0.5, 1, 1, 1, np.nan])
