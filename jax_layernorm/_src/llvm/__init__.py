"""Traces Python functions into LLVM IR, compiles them with llvmlite, and runs them from XLA.

Calling a traced function emits its instructions, as in JAX and Pallas. Python's `if` and `for` run
at trace time. Control flow at run time is spelled `emit_if`, `emit_loop` and so on.

Nothing here knows of LayerNorm, and nothing here imports another part of the package. Importing
any module but `errors` imports llvmlite, which may be missing.

To write a kernel, start with tracing.py:

    tracing.py                run-time integers, control flow and calls
    memory.py                 pointers, loads and stores
    vectors.py, sigmoid.py    arithmetic on SIMD vectors
    formats.py, bfloat16.py   conversions between stored dtypes and vectors
    arrays.py                 loops over one-dimensional arrays
    tiles.py, tile_loops.py   loops over a matrix and the arrays that broadcast against it
    streaming.py              stores that bypass the caches, at any alignment
    threads.py                a parallel loop on XLA's thread pool

To see how a kernel runs, start with `ffi.call_kernel`:

    ffi.py, abi.py            the custom call, and the C structs that XLA passes to it
    functions.py              traces each function once for each signature
    compiler.py               compiles and links a traced function
    disk_cache.py             keeps object code between processes, and limits its total size
    host.py                   the processor's features
    errors.py                 tells a failure of llvmlite from a bug in a kernel
"""
