"""Traces Python functions into LLVM IR, and runs them from XLA. Nothing here knows of LayerNorm.

Calling a traced function emits its instructions, as in JAX and Pallas. Python's `if` and `for` run
at trace time. Control flow at run time is spelled `emit_if`, `emit_loop` and so on.
"""
