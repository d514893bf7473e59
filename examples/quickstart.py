"""Trains a tiny character-level transformer, built on our LayerNorm, on Python's own help text."""

import argparse
import logging
import sys
import time
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_layernorm as ln

CONTEXT_LENGTH = 32
WIDTH = 96
LAYER_COUNT = 2
BATCH_SIZE = 32
VOCABULARY_SIZE = 128  # ASCII


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY_SIZE, WIDTH)(tokens)
        x += nn.Embed(CONTEXT_LENGTH, WIDTH)(jnp.arange(CONTEXT_LENGTH))
        y = ln.LayerNorm()(x)
        for _ in range(LAYER_COUNT):
            # Each norm adds a branch to the residual stream x, and normalises the sum.
            branch = nn.MultiHeadAttention(num_heads=4)(y, mask=nn.make_causal_mask(tokens))
            y, x = ln.LayerNorm()(branch, residual=x)
            branch = nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(y)))
            y, x = ln.LayerNorm()(branch, residual=x)
        return nn.Dense(VOCABULARY_SIZE)(y)


def main(steps):
    text = " ".join(" ".join(topics.values()).split())
    data = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(data, CONTEXT_LENGTH + 1)
    rng = np.random.default_rng(0)

    model = Transformer()
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, 1e-2, pct_start=0.1))
    params = jax.jit(model.init)(jax.random.key(0), windows[:1, :-1])
    state = optimizer.init(params)

    def compute_loss(params, batch):
        logits = model.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit
    def train_step(params, state, batch):
        loss, gradients = jax.value_and_grad(compute_loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    print(f"Compiling, to train on {len(data):,} characters...", flush=True)
    # The logger names the back end that runs each kind of call, as it is compiled.
    logging.basicConfig(stream=sys.stdout, format="%(name)s: %(message)s")
    logging.getLogger("jax_layernorm").setLevel(logging.INFO)

    start = time.perf_counter()
    for step in range(1, steps + 1):
        batch = windows[rng.integers(len(windows), size=BATCH_SIZE)]
        params, state, loss = train_step(params, state, batch)
        if step in (1, steps) or step % 50 == 0:
            elapsed = time.perf_counter() - start
            print(f"step {step:4d}/{steps}  loss {loss:.3f}  {elapsed:4.1f} s", flush=True)

    predict = jax.jit(lambda tokens: model.apply(params, tokens[None])[0, -1])
    sample = list(b"The following statement defines ")
    for _ in range(160):
        logits = np.asarray(predict(np.int32(sample[-CONTEXT_LENGTH:])))
        sample.append(int(np.argmax(logits / 0.6 + rng.gumbel(size=VOCABULARY_SIZE))))
    print("\n" + bytes(sample).decode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="at least 10")
    main(max(10, parser.parse_args().steps))
