"""Writes an array of any alignment with streaming stores, while a loop is still computing it.

A streaming store bypasses the caches, and needs whole aligned cache lines. So the loop writes to a
*stage* on the stack, and whole cache lines are copied from there as they are completed.
"""

from jax_layernorm._src.llvm import arrays, host
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.tracing import (
    Index,
    Variable,
    ceil_div,
    emit_if,
    emit_loop,
    minimum,
    to_scalar,
)

# A load that spans two recent stores would wait for both, so the copy stays this far behind them.
_LAG_BYTES = 512


class StreamWriter:
    """Copies its `stage`, which a loop must fill in order, to `target`.

    The thread must call `emit_fence` before another one reads `target`.

    Args:
        target: The destination.
        max_size: The largest number of elements that the loop writes.
    """

    def __init__(self, target: Pointer, max_size: int) -> None:
        self.stage = allocate_stack(max_size, target.dtype)
        self._target = target
        self._line_size = host.CACHE_LINE_BYTES // target.dtype.itemsize
        self._head_size = target.count_to_cache_line()  # the elements before the first whole line
        self._cursor = Variable(self._head_size)  # the index of the next element to stream

    def advance(self, start: Index, count: int) -> None:
        """Streams finished lines. Call it after storing `count` elements at index `start`."""
        size = ceil_div(count, self._line_size) * self._line_size
        lag = _LAG_BYTES // self._target.dtype.itemsize
        cursor = self._cursor.get()
        with emit_if(cursor + (size + lag) < start):
            for offset in range(0, size, self._line_size):
                self._stream_line(cursor + offset)
            self._cursor.set(cursor + size)

    def finish(self, size: Index) -> None:
        """Copies the rest of `size` elements. Partial lines at the ends get ordinary stores."""
        start = minimum(self._cursor.get(), size)
        stop = to_scalar(size - (size - start) % self._line_size)
        with emit_loop(start, stop, self._line_size) as index:
            self._stream_line(index)
        arrays.copy_array(self._target, self.stage, to_scalar(minimum(self._head_size, size)))
        arrays.copy_array(self._target + stop, self.stage + stop, size - stop)

    def _stream_line(self, index: Index) -> None:
        (self._target + index).stream_line_from(self.stage + index)
