"""mlpack's flat [gamma; beta]."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import numpy as np
import pytest

from jax_layernorm import mlpack


def test_the_packages_docstrings(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    names = [module.name for module in pkgutil.iter_modules(mlpack.__path__, f"{mlpack.__name__}.")]
    results = [doctest.testmod(module) for module in (mlpack, *map(importlib.import_module, names))]
    assert any(result.attempted for result in results)
    assert not any(result.failed for result in results)


def test_gamma_comes_first_whatever_the_order_of_the_keys():
    flat = mlpack.to_weights({"bias": np.float32([3, 4]), "scale": [1, 2]})
    np.testing.assert_array_equal(flat, [1.0, 2.0, 3.0, 4.0], strict=True)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (1, 4)])
def test_from_weights_copies_any_vector(shape):
    flat = np.arange(4.0).reshape(shape)
    params = mlpack.from_weights(flat)
    flat[:] = np.nan
    np.testing.assert_array_equal(params["scale"], [0.0, 1.0], strict=True)
    np.testing.assert_array_equal(params["bias"], [2.0, 3.0], strict=True)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"scale": [1]}, r"params has \['scale'\]"),
        ({"params": {"scale": [1], "bias": [0]}}, r"params has \['params'\]"),
        ({"scale": [1], "bias": [0], "mean": [0]}, "exactly 'scale' and 'bias'"),
        (np.ones(4), "must be a dict"),
        ({"scale": [1], "bias": None}, "bias must be real"),
        ({"scale": [1j], "bias": [0]}, "scale must be real"),
        ({"scale": ["1"], "bias": [0]}, "scale must be real"),
        ({"scale": [1, 2, 3], "bias": [0]}, "scale has 3 entries but bias has 1"),
        ({"scale": [], "bias": []}, "scale is empty"),
        ({"scale": np.ones((2, 3)), "bias": np.ones((2, 3))}, r"shape \(2, 3\); flatten"),
    ],
)
def test_to_weights_refuses(params, cause):
    with pytest.raises(ValueError, match=cause):
        mlpack.to_weights(params)


@pytest.mark.parametrize(
    ("flat", "cause"),
    [([1, 2, 3], "even length"), ([], "empty"), (np.ones((2, 2)), "vector"), (1.0, "vector")],
)
def test_from_weights_refuses(flat, cause):
    with pytest.raises(ValueError, match=cause):
        mlpack.from_weights(flat)
