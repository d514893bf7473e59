"""Compares the Equinox and Haiku recipes of docs/frameworks.md with the layers that they replace.

Keras and jax2onnx do not install with their dependencies on Python 3.15. `.ci/run` installs them
without, and runs scripts/check_keras_recipe.py and scripts/check_onnx_conversion.py.
"""

import io

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from framework_recipes import run_recipe
from reference import assert_trees_close, count_kernel_calls, draw_normal

pytestmark = pytest.mark.usefixtures("cpu", "unoptimized")

X = draw_normal((5, 32))


def randomize_arrays(tree):
    """Replaces each array of `tree`, so that no scale is 1 and no bias is 0."""
    arrays, other_leaves = eqx.partition(tree, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    leaves = [jnp.asarray(draw_normal(leaf.shape, seed=seed)) for seed, leaf in enumerate(leaves)]
    return eqx.combine(structure.unflatten(leaves), other_leaves)


def create_equinox_model():
    layers = [
        eqx.nn.Linear(32, 32, key=jax.random.key(0)),
        eqx.nn.RMSNorm(32, eps=0.5, use_bias=False),
        eqx.nn.Lambda(lambda x: x.reshape(4, 8)),
        eqx.nn.LayerNorm((4, 8), eps=0.1),
    ]
    return eqx.nn.Sequential(layers)


def test_equinox_keeps_its_outputs_and_gradients_on_the_kernel():
    model = randomize_arrays(create_equinox_model())
    replaced_model = run_recipe("Equinox").replace_norms(model)

    @eqx.filter_value_and_grad(has_aux=True)
    def compute_gradients(model):
        y = jax.vmap(model)(X)
        return jnp.sin(y).sum(), y

    def run_step(model):
        (_, y), gradients = eqx.filter_jit(compute_gradients)(model)
        return y, jax.tree.leaves(gradients)

    assert_trees_close(run_step(replaced_model), run_step(model))
    assert count_kernel_calls(lambda x: jax.vmap(replaced_model)(x), X) == (2, 0)


def test_equinox_loads_leaves_that_were_saved_before_the_replacement():
    model = randomize_arrays(create_equinox_model())
    saved = io.BytesIO()
    eqx.tree_serialise_leaves(saved, model)
    saved.seek(0)
    template = run_recipe("Equinox").replace_norms(create_equinox_model())
    loaded_model = eqx.tree_deserialise_leaves(saved, template)
    assert_trees_close(loaded_model[-1].weight, model[-1].weight, 0)
    assert_trees_close(loaded_model(X[0]), model(X[0]))


def test_haiku_keeps_its_parameters_outputs_and_gradients_on_the_kernel():
    recipe = run_recipe("Haiku")
    stock_layer = hk.transform(lambda x: hk.LayerNorm(-1, create_scale=True, create_offset=True)(x))
    recipe_layer = hk.transform(lambda x: recipe.LayerNorm()(x))
    params = stock_layer.init(None, X)
    assert_trees_close(recipe_layer.init(None, X), params, 0)

    def run_step(layer, params, x):
        y, pullback = jax.vjp(lambda params, x: layer.apply(params, None, x), params, x)
        return y, pullback(jnp.cos(y))

    run_step = jax.jit(run_step, static_argnums=0)
    x = X / 100  # With so small a variance, a different epsilon would change y.
    params = randomize_arrays(params)
    assert_trees_close(run_step(recipe_layer, params, x), run_step(stock_layer, params, x))
    assert count_kernel_calls(run_step, recipe_layer, params, x) == (1, 1)
