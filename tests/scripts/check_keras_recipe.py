"""Trains a model with the Keras recipe of docs/frameworks.md, and one with Keras's own layer.

It needs Keras 3, and KERAS_BACKEND=jax.
"""

import keras
import numpy as np
from framework_recipes import run_recipe
from reference import assert_close, count_kernel_calls, draw_normal

X = draw_normal((16, 4, 32))
TARGET = draw_normal(X.shape, seed=1)


def train_model(layer_type):
    """Returns a model with two norms of `layer_type`, after a few steps from a fixed seed."""
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input(X.shape[1:]),
        keras.layers.Dense(32),
        layer_type(axis=(1, 2), center=False),
        layer_type(epsilon=0.1),
    ]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(0.5), loss="mse")
    model.fit(X, TARGET, batch_size=8, epochs=2, shuffle=False, verbose=0)
    return model


def main():
    layer_type = run_recipe("Keras").LayerNormalization
    model = train_model(layer_type)
    stock_model = train_model(keras.layers.LayerNormalization)
    for actual, expected in zip(model.get_weights(), stock_model.get_weights(), strict=True):
        assert_close(actual, expected, 1e-4)
    assert_close(model.predict(X, verbose=0), stock_model.predict(X, verbose=0), 1e-4)
    assert count_kernel_calls(lambda x: model(x), X) == (2, 0)

    actual = layer_type(dtype="mixed_bfloat16")(X)
    expected = keras.layers.LayerNormalization(dtype="mixed_bfloat16")(X)
    assert actual.dtype == expected.dtype != np.float32
    assert_close(actual, expected)
    print(f"Keras {keras.__version__} trains to the same weights with the recipe's layer")


if __name__ == "__main__":
    main()
