"""Trains a small U-Net with GroupNorm to remove noise from images, and writes a picture.

The picture has three rows: noisy inputs, the network's outputs, and the clean images.
"""

import argparse
import logging
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import jax_layernorm as ln

IMAGE_SIZE = 32
BATCH_SIZE = 8
CHANNEL_COUNT = 16
GROUP_COUNT = 4
DISC_COUNT = 3
NOISE_STANDARD_DEVIATION = 0.2


def draw_images(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns noisy and clean images of coloured discs, each (batch, height, width, 3)."""
    rows, columns = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE]
    clean = np.empty((BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 3), np.float32)
    for image in clean:
        image[:] = rng.random(3)
        for _ in range(DISC_COUNT):
            row, column = rng.uniform(0, IMAGE_SIZE, 2)
            radius = rng.uniform(4, 11)
            image[np.hypot(rows - row, columns - column) < radius] = rng.random(3)
    noise = NOISE_STANDARD_DEVIATION * rng.standard_normal(clean.shape, np.float32)
    return clean + noise, clean


class ResidualBlock(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        branch = x
        for _ in range(2):
            # On a CPU, the norm and its activation are one kernel call.
            branch = ln.GroupNorm(GROUP_COUNT, activation=nn.silu)(branch)
            branch = nn.Conv(x.shape[-1], (3, 3))(branch)
        return x + branch


class UNet(nn.Module):
    @nn.compact
    def __call__(self, noisy: jax.Array) -> jax.Array:
        fine = nn.Conv(CHANNEL_COUNT, (3, 3))(noisy - 0.5)
        coarse = nn.Conv(2 * CHANNEL_COUNT, (2, 2), strides=2)(fine)
        coarse = nn.Dense(CHANNEL_COUNT)(ResidualBlock()(coarse))
        upsampled = jnp.repeat(jnp.repeat(coarse, 2, axis=1), 2, axis=2)
        fine = ResidualBlock()(fine + upsampled)
        # The network predicts the noise. Its estimate starts at zero.
        return noisy - nn.Conv(3, (3, 3), kernel_init=nn.initializers.zeros)(nn.silu(fine))


def write_picture(path: Path, *batches: np.ndarray) -> None:
    """Writes each batch of images as one row, magnified four times."""
    border = [(0, 0), (1, 1), (1, 1), (0, 0)]
    rows = [np.hstack(list(np.pad(batch, border, constant_values=1))) for batch in batches]
    pixels = np.round(255 * np.clip(np.vstack(rows), 0, 1)).astype(np.uint8)
    Image.fromarray(pixels.repeat(4, axis=0).repeat(4, axis=1)).save(path)


def main(step_count: int, output_path: Path) -> None:
    rng = np.random.default_rng(0)
    test_noisy, test_clean = draw_images(rng)
    model = UNet()
    optimizer = optax.adam(optax.cosine_onecycle_schedule(step_count, 5e-3, pct_start=0.1))
    params = jax.jit(model.init)(jax.random.key(0), test_noisy)
    state = jax.jit(optimizer.init)(params)

    def compute_loss(params: optax.Params, noisy: jax.Array, clean: jax.Array) -> jax.Array:
        return optax.squared_error(model.apply(params, noisy), clean).mean()

    @jax.jit
    def train_step(
        params: optax.Params, state: optax.OptState, noisy: jax.Array, clean: jax.Array
    ) -> tuple[optax.Params, optax.OptState, jax.Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(params, noisy, clean)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    # The logger names the back end that runs each kind of call, as it is compiled.
    logging.basicConfig(stream=sys.stdout, format="%(name)s: %(message)s")
    logging.getLogger("jax_layernorm").setLevel(logging.INFO)
    for step in range(1, step_count + 1):
        params, state, loss = train_step(params, state, *draw_images(rng))
        if step in (1, step_count) or step % 100 == 0:
            print(f"step {step:4d}/{step_count}  loss {loss:.4f}", flush=True)
    logging.getLogger("jax_layernorm").setLevel(logging.NOTSET)

    denoised = np.asarray(jax.jit(model.apply)(params, test_noisy))
    for name, images in (("noisy", test_noisy), ("denoised", denoised)):
        print(
            f"Mean squared error of {name} test images: {np.mean((images - test_clean) ** 2):.4f}"
        )
    write_picture(output_path, test_noisy, denoised, test_clean)
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600, help="at least 10")
    parser.add_argument("--output", type=Path, default=Path("denoised.png"), help="a PNG file")
    arguments = parser.parse_args()
    if not arguments.output.parent.is_dir():
        parser.error(f"the directory of --output, {arguments.output.parent}, does not exist")
    main(max(10, arguments.steps), arguments.output)
