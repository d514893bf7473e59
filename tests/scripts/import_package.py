"""Checks that importing every public name loads no LLVM and starts no device."""

import sys

import jax

import jax_layernorm as ln

for name in ln.__all__:
    getattr(ln, name)
assert "llvmlite" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a device has started.
