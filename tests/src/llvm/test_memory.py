"""Loads, stores and conversions between the element types."""

import ctypes
import mmap
import os

import numpy as np
import pytest
from jax.numpy import bfloat16
from traced import call_traced

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.memory import emit_fence
from jax_layernorm._src.llvm.streaming import StreamWriter
from jax_layernorm._src.llvm.tracing import emit_loop

HALF_DTYPES = ["bfloat16", "float16"] if host.can_convert_float16() else ["bfloat16"]
ONE = np.ones(1, np.float32)


def copy_partial_vector(source, target, lanes, load_count, store_count):
    target.store(source.load(lanes, load_count), store_count)


def convert_array(source, target, one, count, lanes):
    with emit_loop(0, count, lanes) as index:
        # Results come from arithmetic, which makes every NaN quiet.
        (target + index).store((source + index).load(lanes) * one.load(1))


def run_conversion(values, dtype, lanes):
    result = np.empty(len(values), dtype)
    call_traced(convert_array, values, result, ONE, np.int64(len(values)), lanes)
    return result


def allocate_before_guard_page(dtype):
    """Returns an array. Accessing the memory after it crashes the process, except on Windows."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    if os.name == "posix":
        guard_page = ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(guard_page, mmap.PAGESIZE, 0) == 0
    return memory[: mmap.PAGESIZE].view(dtype)


@pytest.mark.parametrize("dtype", ["float64", "float32", *HALF_DTYPES])
@pytest.mark.parametrize(("lanes", "count"), [(4, 1), (4, 3), (8, 5), (16, 8), (32, 23), (64, 63)])
def test_a_partial_vector_touches_only_its_own_memory(dtype, lanes, count):
    expected = list(range(1, count + 1))
    source = allocate_before_guard_page(dtype)[-count:]
    source[:] = expected
    whole = np.full(lanes, -1, np.float32)
    call_traced(copy_partial_vector, source, whole, lanes, count, lanes)
    assert whole.tolist() == expected + [0] * (lanes - count)

    target = allocate_before_guard_page(dtype)
    target[:] = -1
    call_traced(copy_partial_vector, whole, target[-count:], lanes, lanes, count)
    call_traced(copy_partial_vector, whole, target, lanes, lanes, count)
    assert target.tolist() == expected + [-1] * (len(target) - 2 * count) + expected


@pytest.mark.parametrize("lanes", [1, 4, 8, 32])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_every_16_bit_value_widens_exactly(dtype, lanes):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run_conversion(values, "float32", lanes), np.float32(values))


@pytest.mark.parametrize("lanes", [1, 4, 8, 32])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_narrowing_rounds_as_numpy_does(dtype, lanes):
    """Tests every tie and its two neighbours, which includes overflow, infinities and NaNs."""
    tie = 1 << (15 if np.dtype(dtype) == bfloat16 else 12)
    upper_bits = np.arange(1 << 16, dtype=np.uint32) << 16
    lower_bits = np.uint32([0, tie - 1, tie, tie + 1, 3 * tie & 0xFFFF, 0xFFFF])
    values = (upper_bits[:, None] | lower_bits).ravel().view(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        values[abs(values) < np.finfo(np.float32).tiny] = 0  # some processors flush these
        actual = np.float32(run_conversion(values, dtype, lanes))
        np.testing.assert_array_equal(actual, np.float32(values.astype(dtype)))


def stream_array(target, source, count):
    writer = StreamWriter(target, max_size=1000)
    with emit_loop(0, count, 4) as index:
        (writer.stage + index).store((source + index).load(4))
        writer.advance(index, 4)
    writer.finish(count)
    emit_fence()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_streaming_copies_any_range(dtype):
    source = np.arange(1, 1001).astype(dtype)
    for start, count in np.random.default_rng(0).integers(0, [40, 900], (300, 2)):
        target = np.zeros(1000, dtype)
        call_traced(stream_array, target[start:], source, count)
        expected = np.pad(source[:count], (start, 1000 - start - count))
        np.testing.assert_array_equal(target, expected)
