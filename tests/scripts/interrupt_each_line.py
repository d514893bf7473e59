"""Raises KeyboardInterrupt at each line that compiles, caches, links or registers a kernel.

After each interrupt the same kernel is requested again, and must work. Prints how many lines were
interrupted.
"""

import contextlib
import sys

import jax
import numpy as np
from llvmlite.binding import orcjit

from jax_layernorm._src.llvm import compiler, disk_cache, errors, ffi, functions

FILES = {module.__file__ for module in (compiler, disk_cache, errors, ffi, functions, orcjit)}


def write_constant(frame, constant, integers, arguments, result):
    result[0] = constant


def call_kernel(constant):
    """Each value of `constant` needs a new handler."""
    result_type = jax.ShapeDtypeStruct((), np.int32)
    return ffi.call_kernel("constant", write_constant, constant, (), (), result_type)


def visit_lines(constant, visit):
    """Traces `call_kernel(constant)`, and calls `visit((file, line))` before each line in FILES."""

    def trace_frame(frame, event, argument):
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return trace_frame if frame.f_code.co_filename in FILES else None

    sys.settrace(trace_frame)
    try:
        jax.eval_shape(lambda: call_kernel(constant))
    finally:
        sys.settrace(None)


def interrupt_at(target_line, constant):
    """Returns whether `target_line` was reached."""
    interrupts = []

    def visit(line):
        if line == target_line:
            interrupts.append(line)
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        visit_lines(constant, visit)
    return bool(interrupts)


lines = set()
call_kernel(-1)  # The first call also runs lines that no later call reaches.
visit_lines(-2, lines.add)
interrupt_count = sum(interrupt_at(line, constant) for constant, line in enumerate(sorted(lines)))
constants = list(range(len(lines)))
results = jax.jit(lambda: [call_kernel(constant) for constant in constants])()
assert [int(result) for result in results] == constants
print(interrupt_count)
