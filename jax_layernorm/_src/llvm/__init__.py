"""Traces Python functions into LLVM IR, compiles them with llvmlite, and runs them from XLA.

Calling a traced function emits its instructions, as in JAX and Pallas. Python's `if` and `for` run
at trace time. Control flow at run time is spelled `emit_if`, `emit_loop` and so on.

Nothing here knows of LayerNorm, and nothing here imports another part of the package. Importing
any module but `errors` imports llvmlite, which may be missing.

To write a kernel, start with `tracing` (integers and control flow), and then read `memory` and
`vectors`. To see how a kernel runs, start with `ffi.call_kernel`, which leads through `functions`
to `compiler`.
"""
