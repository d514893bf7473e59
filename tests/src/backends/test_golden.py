"""Compares every back end with outputs recorded from mlpack, and with finite differences."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from jax.test_util import check_grads
from reference import draw_normal, run_vjp

import jax_layernorm as ln

CASES = json.loads((Path(__file__).parents[2] / "data" / "golden.json").read_text())["cases"]

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.no_gpu_kernel("float64; mosaic_gpu/test_kernels.py has these cases in float32"),
]


@pytest.mark.parametrize("axis", [-1, 0], ids=["rows", "mlpack_columns"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.xla_for("cuda")
def test_equals_mlpack(case, axis, implementation):
    orient = np.transpose if axis == 0 else np.asarray
    x = orient(case["input"])
    dy = orient(case["gy"])
    gamma = np.array(case["gamma"])
    beta = np.array(case["beta"])
    y, dx, dgamma, dbeta = run_vjp(
        x, gamma, beta, dy, axis=axis, epsilon=case["eps"], implementation=implementation
    )
    mean, variance = ln.moments(x, axis)
    actual = {  # the keys are mlpack's names
        "output": orient(y),
        "mean": mean,
        "variance": variance,
        "g": orient(dx),
        "gradient": np.concatenate([dgamma, dbeta]),
    }
    for name, value in actual.items():
        # The factor 1.1 allows for the rounding of mlpack's recorded error to two digits.
        mlpack_error = 1.1 * case["max_abs_error_vs_exact"][name]
        tolerance = mlpack_error + 1e-13 * np.abs(case[name]).max()
        np.testing.assert_allclose(value, case[name], rtol=0, atol=tolerance, err_msg=name)
    for name, rounded in case.get("unit_test_expected", {}).items():
        if name != "note":
            np.testing.assert_allclose(actual[name], rounded, rtol=0, atol=1e-4)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.usefixtures("unoptimized")
def test_finite_differences(center, implementation):
    layer = partial(ln.layer_norm, center=center, implementation=implementation)
    arguments = [draw_normal(shape, np.float64, seed) for seed, shape in enumerate([(3, 7), 7, 7])]
    check_grads(layer, arguments, order=2, eps=1e-6)
