"""A copy with the CPU kernel's threads and stores. Its time is a lower bound for the kernel's."""

from collections.abc import Callable
from functools import partial

import jax

from jax_layernorm._src.llvm import abi, ffi
from jax_layernorm._src.llvm.memory import Pointer, emit_fence, request_huge_pages
from jax_layernorm._src.llvm.threads import parallel_for
from jax_layernorm._src.llvm.tracing import Scalar, ceil_div, emit_if, emit_loop, minimum
from jax_layernorm._src.llvm.vectors import FLOAT32

_LANES = 16  # float32s in a cache line
_TASK_SIZE = 1 << 16  # float32s
_MIN_HUGE_PAGE_SIZE = 1 << 20  # float32s


def _run_copy(
    frame: abi.Struct, is_streamed: bool, size: Scalar, inputs: list[Pointer], result: Pointer
) -> None:
    """Writes the sum of `inputs` to `result`. Every buffer is treated as `size` float32s."""
    *inputs, result = (Pointer(pointer.ir, FLOAT32) for pointer in (*inputs, result))
    with emit_if(size >= _MIN_HUGE_PAGE_SIZE):
        request_huge_pages(result, size)
    task_count = ceil_div(size, _TASK_SIZE)
    parallel_for(frame, task_count, _copy_range, is_streamed, size, inputs, result)


def _copy_range(
    task: Scalar, is_streamed: bool, size: Scalar, inputs: list[Pointer], result: Pointer
) -> None:
    start = task * _TASK_SIZE + result.count_to_cache_line()
    with emit_loop(start, minimum(start + _TASK_SIZE, size - _LANES), _LANES) as index:
        first, *others = ((pointer + index).load(_LANES) for pointer in inputs)
        write = (result + index).stream if is_streamed else (result + index).store
        write(sum(others, first))
    emit_fence()


def _run_step(is_streamed: bool, x: jax.Array, dy: jax.Array | None) -> list[jax.Array]:
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    size = x.nbytes // FLOAT32.itemsize
    return [
        ffi.call_kernel("copy", _run_copy, is_streamed, size, inputs, result)
        for inputs in ([[x]] if dy is None else [[x], [x, dy]])
    ]


def build_copy(x: jax.Array, dy: jax.Array | None, is_streamed: bool) -> Callable[[], object]:
    """Returns a call that moves the bytes of a forward pass, and of a backward pass if given dy.

    Its stores bypass the caches if `is_streamed`. It skips up to a cache line at each end.
    """
    step = jax.jit(partial(_run_step, is_streamed))
    return lambda: step(x, dy)[0].block_until_ready()
