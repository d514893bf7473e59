"""Trains a small diffusion transformer to draw the shape that it is asked for.

It has the norms of current models: adaLN, a norm per head, RMSNorm with its scale stored as an
offset from one, and a norm followed by an activation. Each is one call.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_layernorm as ln

IMAGE_SIZE = 8
WIDTH = 64
HEAD_COUNT = 4
BATCH_SIZE = 64
SHAPES = ("box", "plus", "cross")


def create_images():
    """Draws each shape, five pixels wide, at each position.

    Returns:
        Pixels of -1 and 1, with the axes (shape, position, row, column).
    """
    i, j = np.abs(np.mgrid[-2:3, -2:3])
    patterns = np.stack([np.maximum(i, j) == 2, i * j == 0, i == j])
    corner = np.pad(patterns, [(0, 0), (0, IMAGE_SIZE - 5), (0, IMAGE_SIZE - 5)])
    shifts = np.ndindex(IMAGE_SIZE - 4, IMAGE_SIZE - 4)
    shifted = [np.roll(corner, shift, (1, 2)) for shift in shifts]
    return 2 * np.stack(shifted, 1).astype(np.float32) - 1


def apply_ada_ln(x, condition):
    """Normalises x with a scale and a shift, of shape (batch, 1, width), from `condition`."""
    modulation = nn.Dense(2 * WIDTH, kernel_init=nn.initializers.zeros)(condition)
    scale, shift = jnp.split(modulation[:, None], 2, axis=-1)
    return ln.layer_norm(x, scale, shift, scale_offset=1.0, epsilon=1e-6)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, condition):
        packed = nn.DenseGeneral((3, HEAD_COUNT, 16))(apply_ada_ln(x, condition))
        q, k, v = jnp.unstack(packed, axis=2)
        # Each head is normalised alone and has its own scale, of shape (heads, 16).
        q, k = (ln.RMSNorm(feature_axes=(-2, -1))(heads) for heads in (q, k))
        x += nn.DenseGeneral(WIDTH, axis=(-2, -1))(nn.dot_product_attention(q, k, v))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(apply_ada_ln(x, condition))))


class Denoiser(nn.Module):
    """Predicts an image from a blend of it with noise. Each row of pixels is a token.

    The blend is pure noise at time 0, and the clean image at time 1.
    """

    layer_count: int

    @nn.compact
    def __call__(self, noisy, time, shape):
        time_embedding = jnp.cos(jnp.outer(time, jnp.pi * jnp.arange(8)))
        condition = nn.Dense(WIDTH)(time_embedding) + nn.Embed(len(SHAPES), WIDTH)(shape)
        condition = ln.LayerNorm(activation=nn.silu)(condition)
        row_embedding = self.param("rows", nn.initializers.normal(1), (1, IMAGE_SIZE, WIDTH))
        x = nn.Dense(WIDTH)(noisy) + row_embedding
        for _ in range(self.layer_count):
            x = Block()(x, condition)
        # The scale is stored as an offset from one, so weight decay moves it to one, not zero.
        return nn.Dense(IMAGE_SIZE)(ln.RMSNorm(scale_offset=1.0)(x))


def main(steps, layer_count):
    model = Denoiser(layer_count)
    data = create_images()
    rng = np.random.default_rng(0)

    def draw_noise(count):
        return rng.standard_normal((count, IMAGE_SIZE, IMAGE_SIZE), np.float32)

    def draw_batch():
        shape, position = (rng.integers(size, size=BATCH_SIZE) for size in data.shape[:2])
        image = data[shape, position]
        start = draw_noise(BATCH_SIZE)
        # Early times are sampled more often, because they determine which shape is drawn.
        time = rng.random(BATCH_SIZE, np.float32) ** 2
        return (start + time[:, None, None] * (image - start), time, shape), image

    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, 5e-3, pct_start=0.1))
    params = jax.jit(model.init)(jax.random.key(0), *draw_batch()[0])
    state = jax.jit(optimizer.init)(params)

    @jax.jit
    def train_step(params, state, inputs, image):
        loss, gradients = jax.value_and_grad(
            lambda params: optax.squared_error(model.apply(params, *inputs), image).mean()
        )(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    for step in range(1, steps + 1):
        params, state, loss = train_step(params, state, *draw_batch())
        if step in (1, steps) or step % 250 == 0:
            print(f"step {step:4d}/{steps}  loss {loss:.3f}", flush=True)

    # Generate each shape twice, in 32 Euler steps from noise towards the predicted image.
    shape = np.arange(len(SHAPES)).repeat(2)
    x = draw_noise(len(shape))
    predict = jax.jit(model.apply)
    for time in np.arange(32, dtype=np.float32) / 32:
        image = predict(params, x, np.full(len(shape), time), shape)
        x += (np.asarray(image) - x) / (1 - time) / 32
    print("", "   ".join(SHAPES[index].ljust(IMAGE_SIZE) for index in shape), sep="\n")
    for row in np.where(x > 0, "#", ".").swapaxes(0, 1):
        print("   ".join(map("".join, row)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="at least 10")
    parser.add_argument("--layers", type=int, default=2)
    arguments = parser.parse_args()
    main(max(10, arguments.steps), arguments.layers)
