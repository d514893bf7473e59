"""Runs `python -m jax_layernorm` in a process that fails if it initialises a JAX back end."""

import runpy

import jax

jax.config.update("jax_platforms", "absent")  # The workers still inherit JAX_PLATFORMS=cpu.
runpy.run_module("jax_layernorm", run_name="__main__")
