"""Subroutines on contiguous arrays whose length is known only at run time."""

from collections.abc import Iterator
from typing import Any

import jax

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tracing import Index, Scalar, emit_loop
from jax_layernorm._src.llvm.vectors import FLOAT32, Vector, full, shuffle

_SHUFFLE_BYTES = 16  # shuffles are cheapest within such a part of a register


def iterate_elements(count: Scalar) -> Iterator[tuple[Index, int]]:
    """Yields an index and a number of lanes: for whole registers, and then for single elements."""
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
    for index, lanes in iterate_elements(count):
        (target + index).store(full(0, lanes, target.dtype))


@subroutine
def copy_array(target: Pointer, source: Pointer, count: Scalar) -> None:
    """Converts to the target's dtype."""
    for index, lanes in iterate_elements(count):
        (target + index).store((source + index).load(lanes))


@subroutine
def add_array(target: Pointer, source: Pointer, count: Scalar) -> None:
    """Adds in the target's precision."""
    for index, lanes in iterate_elements(count):
        terms = (source + index).load(lanes).astype(target.dtype)
        (target + index).store((target + index).load(lanes) + terms)


@subroutine
def add_lane_sums(target: Pointer, vectors: Pointer, lanes: int, count: Scalar) -> None:
    """Adds the sum of the lanes of each of `count` vectors to one element of `target`.

    Both arrays must be padded to a multiple of `lanes` vectors or elements.
    """
    with emit_loop(0, count, lanes) as index:
        first_vector = vectors + index * lanes
        sums = _sum_lanes([(first_vector + i * lanes).load(lanes) for i in range(lanes)])
        (target + index).store((target + index).load(lanes) + sums)


def _sum_lanes(vectors: list[Vector]) -> Vector:
    """Lane i of the result is the sum of `vectors[i]`. It takes one addition per vector."""
    lanes = len(vectors)
    span = min(lanes, _SHUFFLE_BYTES // vectors[0].dtype.itemsize)
    while len(vectors) > 1:
        merged_count = lanes // len(vectors)  # of the original vectors in each present one
        if merged_count < span:  # interleave runs from the two halves of each span
            low = [
                start + run + operand + lane
                for start in range(0, lanes, span)
                for run in range(0, span // 2, merged_count)
                for operand in (0, lanes)
                for lane in range(merged_count)
            ]
            high = [lane + span // 2 for lane in low]
        else:  # add neighbouring spans
            low = [lane for lane in range(2 * lanes) if lane // span % 2 == 0]
            high = [lane + span for lane in low]
        vectors = [
            Vector(shuffle(left.ir, right.ir, low)) + Vector(shuffle(left.ir, right.ir, high))
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]
