"""The private implementation. docs/internals.md follows one call through it.

It has five parts, and each imports only those listed after it:

    frontend/     turns the user's arguments into operands
    primitives/   tells JAX how to differentiate, batch, shard and lower the layer
    backends/     computes the layer, with XLA or with a kernel
    llvm/         compiles traced Python to machine code, for the CPU kernel
    core/         defines the layer: start at core/reference.py

`self_check/` implements `python -m jax_layernorm`.
"""
