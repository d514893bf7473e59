"""Subroutines on contiguous arrays whose length is known only at run time."""

from collections.abc import Iterator
from typing import Any

import jax

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tracing import Index, Scalar, emit_loop
from jax_layernorm._src.llvm.vectors import FLOAT32, Vector, full, shuffle

# A shuffle is cheapest if no lane leaves its aligned span of this many bytes.
_SHUFFLE_BYTES = 16


def iterate_elements(count: Scalar) -> Iterator[tuple[Index, int]]:
    """Emits a loop over `count` elements: first in whole registers, and then one at a time.

    Yields:
        The index of the first element, and the number of lanes to process.
    """
    lanes = host.get_register_lanes(FLOAT32)
    vector_stop = count - count % lanes
    with emit_loop(0, vector_stop, lanes) as index:
        yield index, lanes
    with emit_loop(vector_stop, count) as index:
        yield index, 1


def load_fields(arrays: Any, index: Index, lanes: int) -> Any:
    """Loads `lanes` elements at `index` from each Pointer in the pytree `arrays`.

    LLVM deletes the loads whose values are not used.
    """
    return jax.tree.map(lambda array: (array + index).load(lanes), arrays)


@subroutine
def zero_array(target: Pointer, count: Scalar) -> None:
    """Sets `count` elements of `target` to zero."""
    for index, lanes in iterate_elements(count):
        (target + index).store(full(0, lanes, target.dtype))


@subroutine
def copy_array(target: Pointer, source: Pointer, count: Scalar) -> None:
    """Copies `count` elements from `source` to `target`, converting them to its dtype."""
    for index, lanes in iterate_elements(count):
        (target + index).store((source + index).load(lanes))


@subroutine
def add_array(target: Pointer, source: Pointer, count: Scalar) -> None:
    """Adds `count` elements of `source` to those of `target`, in the dtype of `target`."""
    for index, lanes in iterate_elements(count):
        terms = (source + index).load(lanes).astype(target.dtype)
        (target + index).store((target + index).load(lanes) + terms)


@subroutine
def add_lane_sums(target: Pointer, vectors: Pointer, lanes: int, count: Scalar) -> None:
    """Adds the sum of the lanes of vector i to `target[i]`, for each i below `count`.

    `vectors` holds consecutive vectors of `lanes` lanes. `count` is rounded up to a multiple of
    `lanes`, so both arrays must be padded.
    """
    with emit_loop(0, count, lanes) as index:
        first_vector = vectors + index * lanes
        sums = _sum_lanes([(first_vector + i * lanes).load(lanes) for i in range(lanes)])
        (target + index).store((target + index).load(lanes) + sums)


def _sum_lanes(vectors: list[Vector]) -> Vector:
    """Returns a vector whose lane i is the sum of the lanes of `vectors[i]`.

    Each round combines pairs of vectors with two shuffles and an addition, which halves their
    number. That takes one addition per vector in all, however many lanes they have.
    """
    lanes = len(vectors)
    span = min(lanes, _SHUFFLE_BYTES // vectors[0].dtype.itemsize)
    while len(vectors) > 1:
        # Each current vector holds partial sums of this many of the original ones.
        merged_count = lanes // len(vectors)
        if merged_count < span:  # Add the two halves of each span, and interleave the operands.
            low = [
                start + run + operand + lane
                for start in range(0, lanes, span)
                for run in range(0, span // 2, merged_count)
                for operand in (0, lanes)
                for lane in range(merged_count)
            ]
            high = [lane + span // 2 for lane in low]
        else:  # Add adjacent spans.
            low = [lane for lane in range(2 * lanes) if lane // span % 2 == 0]
            high = [lane + span for lane in low]
        vectors = [
            Vector(shuffle(left.ir, right.ir, low)) + Vector(shuffle(left.ir, right.ir, high))
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]
