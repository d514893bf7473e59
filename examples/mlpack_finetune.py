"""Fine-tunes the last LayerNorm of a network that mlpack saved, and writes it back for mlpack.

python examples/mlpack_finetune.py [OUTPUT.json]

mlpack 4.7 wrote mlpack_network.json, an FFN of Linear, LayerNorm, ReLU, Linear and LayerNorm, and
computed the values in mlpack_network_prediction.json.
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_layernorm as ln

NETWORK_PATH = Path(__file__).with_name("mlpack_network.json")
PREDICTION_PATH = Path(__file__).with_name("mlpack_network_prediction.json")
Params = dict[str, jax.Array]


def main(output: Path) -> None:
    jax.config.update("jax_enable_x64", True)  # mlpack computes in float64
    first_norm, last_norm = ln.mlpack.load_network(NETWORK_PATH)
    params = jax.tree.map(jnp.asarray, last_norm.params)

    def predict(params: Params, x: jax.Array) -> jax.Array:
        return ln.apply(params, x, axis=0, epsilon=last_norm.epsilon)  # one sample per column

    recorded = json.loads(PREDICTION_PATH.read_bytes())
    prediction = predict(params, jnp.array(recorded["last_layer_input"]))
    np.testing.assert_allclose(prediction, recorded["prediction"], rtol=0, atol=1e-12)
    print("The prediction is within 1e-12 of mlpack's")

    x = jax.random.normal(jax.random.key(0), (params["scale"].size, 256))
    target = 2 * predict(params, x) + 1
    optimizer = optax.adam(0.1)

    @jax.jit
    def compute_loss(params: Params) -> jax.Array:
        return optax.squared_error(predict(params, x), target).mean()

    @jax.jit
    def train_step(params: Params, state: optax.OptState) -> tuple[optax.Params, optax.OptState]:
        updates, state = optimizer.update(jax.grad(compute_loss)(params), state)
        return optax.apply_updates(params, updates), state

    print(f"Loss before fine-tuning: {compute_loss(params):.2e}")
    state = optimizer.init(params)
    for _ in range(200):
        params, state = train_step(params, state)
    print(f"Loss after fine-tuning:  {compute_loss(params):.2e}")

    ln.mlpack.update_network(NETWORK_PATH, output, [first_norm.params, params])
    _, saved_norm = ln.mlpack.load_network(output)
    jax.tree.map(np.testing.assert_array_equal, saved_norm.params, params)
    print(f"Saved {output}, which loads back exactly")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, help="default: a temporary file")
    with tempfile.TemporaryDirectory() as directory:
        main(parser.parse_args().output or Path(directory) / "finetuned.json")
