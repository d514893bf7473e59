"""Converts models with jax2onnx, and compares ONNX's reference evaluator with the CPU kernel."""

import runpy
from functools import partial
from pathlib import Path

import jax
import jax2onnx
import numpy as np
import optax
from flax import nnx
from framework_recipes import run_recipe
from onnx.reference import ReferenceEvaluator
from reference import count_kernel_calls, draw_normal

import jax_layernorm as ln

QUICKSTART = Path(__file__).parents[2] / "examples" / "quickstart.py"
TOLERANCE = 1e-4


def run_onnx(onnx_model, x):
    (y,) = ReferenceEvaluator(onnx_model).run(None, {onnx_model.graph.input[0].name: x})
    return y


def assert_onnx_matches_kernel(name, onnx_model, model, x):
    """Asserts that `model` runs on the CPU kernel, and that `onnx_model` gives the same values."""
    forward_call_count, _ = count_kernel_calls(lambda x: model(x), x)
    assert forward_call_count > 0, name
    actual = run_onnx(onnx_model, x)
    expected = model(x)
    assert actual.shape == expected.shape, name
    error = np.abs(actual - expected).max()
    assert error < TOLERANCE, f"{name}: the largest error is {error}"
    print(f"{name}: ONNX is within {error:.1e} of the CPU kernel")


def assert_model_converts(name, model, x):
    with ln.default_implementation("reference"):
        onnx_model = jax2onnx.to_onnx(model, [jax.ShapeDtypeStruct(x.shape, x.dtype)])
        # jax2onnx patches jax.numpy while it traces. No trace from then may break a later call.
        np.testing.assert_allclose(model(x), run_onnx(onnx_model, x), 0, TOLERANCE)
    assert_onnx_matches_kernel(name, onnx_model, model, x)


def create_nnx_models():
    """Returns NNX models of 32 features or channels, by name."""
    initializer = nnx.initializers.normal(1)
    options = {"scale_init": initializer, "rngs": nnx.Rngs(0)}
    masked_norm = ln.nnx.LayerNorm(32, activation=jax.nn.relu, **options)
    return {
        "LayerNorm": ln.nnx.LayerNorm(32, bias_init=initializer, **options),
        "RMSNorm": ln.nnx.RMSNorm(32, scale_offset=1.0, **options),
        "GroupNorm": ln.nnx.GroupNorm(32, num_groups=4, activation=jax.nn.silu, **options),
        "LayerNorm with a mask": lambda x: masked_norm(x, mask=np.arange(32) > 2),
        "accelerate": ln.nnx.accelerate(nnx.Sequential(nnx.LayerNorm(32, **options))),
    }


def train_quickstart_model(tokens):
    """Trains the quickstart's transformer to predict `tokens`, and returns its logits function."""
    model = runpy.run_path(QUICKSTART)["Transformer"]()
    optimizer = optax.adam(1e-2)

    def compute_loss(params):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.roll(tokens, -1)).mean()

    @jax.jit
    def train_step(params, state):
        updates, state = optimizer.update(jax.grad(compute_loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = jax.jit(model.init)(jax.random.key(0), tokens)
    state = optimizer.init(params)
    for _ in range(30):
        params, state = train_step(params, state)
    return partial(model.apply, params)


def main():
    recipe = run_recipe("ONNX")
    assert_onnx_matches_kernel("The recipe", recipe.onnx_model, recipe.model, draw_normal((3, 16)))

    # The examples are ordinary, have a large offset, and have squares that overflow float32.
    noise = draw_normal((6, 6, 32))
    x = np.stack([noise, 40000 + noise, 1e30 * noise])
    for name, model in create_nnx_models().items():
        assert_model_converts(name, model, x)

    tokens = np.random.default_rng(0).integers(128, size=(4, 32), dtype=np.int32)
    assert_model_converts("The quickstart's transformer", train_quickstart_model(tokens), tokens)


if __name__ == "__main__":
    main()
