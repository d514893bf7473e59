"""The recipes in docs/migrating.md, as printed there, against the layers that they reproduce."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from reference import assert_trees_close, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

PAGE = Path(__file__).parents[1] / "docs" / "migrating.md"
X = draw_normal((64, 256), jnp.bfloat16)
WEIGHT = draw_normal(256, jnp.bfloat16, seed=1)


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def load_recipe(name):
    """Returns the function `name`, as the page defines it."""
    names = {"ln": ln}
    exec(re.search(rf"```python\n(def {name}\(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    return names[name]


def normalize_in_float32(x):
    x = x.astype(np.float32)
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(1e-6))


def get_mismatch_rate(actual, expected):
    """Returns the fraction of elements that differ.

    Between two layers that round at the same step, only the order of summation differs. That
    changes the bfloat16 result of very few elements.
    """
    assert_trees_close(actual, expected)
    return np.mean(np.asarray(actual) != expected)


def test_llama_rounds_before_the_scale():
    expected = WEIGHT * normalize_in_float32(X).astype(jnp.bfloat16)
    recipe = load_recipe("apply_llama_norm")
    for function in (recipe, jax.jit(recipe)):
        assert get_mismatch_rate(function(X, jnp.asarray(WEIGHT)), expected) < 1e-3
    assert get_mismatch_rate(ln.rms_norm(X, WEIGHT), expected) > 0.1


def test_gemma_rounds_after_the_scale():
    expected = (normalize_in_float32(X) * (1 + WEIGHT.astype(np.float32))).astype(jnp.bfloat16)
    assert get_mismatch_rate(load_recipe("apply_gemma_norm")(X, WEIGHT), expected) < 1e-3


@pytest.mark.parametrize("group_count", [1, 3, 6])
def test_group_norm_in_pytorch_s_layout(group_count):
    def apply_ours(x, weight, bias, group_count):
        return ln.group_norm(x, group_count, weight, bias, channel_axis=1, epsilon=1e-5)

    def apply_flax(x, weight, bias, group_count):
        variables = {"params": {"scale": weight, "bias": bias}}
        y = nn.GroupNorm(group_count, epsilon=1e-5).apply(variables, jnp.moveaxis(x, 1, -1))
        return jnp.moveaxis(y, -1, 1)

    def run_step(layer):
        x, dy = draw_normal((2, 2, 6, 4, 5))
        y, pullback = jax.vjp(lambda *a: layer(*a, group_count), x, *draw_normal((2, 6), seed=1))
        return y, pullback(dy)

    run_step = jax.jit(run_step, static_argnums=0)
    assert_trees_close(run_step(apply_ours), run_step(apply_flax))
