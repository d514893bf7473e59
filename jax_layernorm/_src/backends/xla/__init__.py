"""The back end for every platform: jax.numpy, compiled by XLA."""
