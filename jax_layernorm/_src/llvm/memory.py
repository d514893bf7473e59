"""Traced pointers: loads, stores, the stack, and hints to the caches and the operating system."""

import mmap
from typing import Self

import numpy as np
from llvmlite import ir

from jax_layernorm._src.llvm import formats, host
from jax_layernorm._src.llvm.tracing import (
    INT32,
    INT64,
    VOID,
    Index,
    Scalar,
    Traced,
    call_external,
    call_intrinsic,
    get_builder,
    to_ir,
)
from jax_layernorm._src.llvm.vectors import (
    FLOAT32,
    Vector,
    concatenate,
    full,
    is_lane_below,
    shuffle,
)

BYTE = np.dtype(np.uint8)
WORD = np.dtype(np.int64)
_POINTER_TYPE = ir.PointerType()
_MADV_HUGEPAGE = 14


class Pointer(Traced):
    """The address of an array of `dtype`. Offsets and counts are in elements."""

    def __init__(self, ir_value: ir.Value, dtype: np.dtype) -> None:
        super().__init__(ir_value)
        self.dtype = dtype
        self._element_type = formats.get_element_type(dtype)

    def with_ir(self, ir_value: ir.Value) -> Self:
        return type(self)(ir_value, self.dtype)

    @classmethod
    def from_address(cls, address: Scalar, dtype: np.dtype) -> Self:
        return cls(get_builder().inttoptr(address.ir, _POINTER_TYPE), dtype)

    @property
    def address(self) -> Scalar:
        return Scalar(get_builder().ptrtoint(self.ir, INT64))

    def __add__(self, offset: Index) -> Self:
        if isinstance(offset, int) and offset == 0:
            return self
        indices = [to_ir(offset)]
        return self.with_ir(get_builder().gep(self.ir, indices, source_etype=self._element_type))

    def __getitem__(self, index: Index) -> Scalar:
        """Loads one integer."""
        builder = get_builder()
        return Scalar(builder.sext(builder.load((self + index).ir, typ=self._element_type), INT64))

    def __setitem__(self, index: Index, value: Index) -> None:
        builder = get_builder()
        builder.store(builder.trunc(to_ir(value), self._element_type), (self + index).ir)

    def load(self, lanes: int, count: int | None = None) -> Vector:
        """Loads floats, and widens 16-bit ones to float32.

        Args:
            lanes: The length of the vector.
            count: How many elements to read, by default `lanes`. The remaining lanes are zero,
                and their memory is not accessed.
        """
        count = lanes if count is None else count
        register_lanes = host.get_register_lanes(FLOAT32)
        if self.dtype.itemsize >= FLOAT32.itemsize or lanes <= register_lanes:
            return self._load(lanes, count)
        # 16-bit elements are loaded one register at a time, so that LLVM widens them in the load.
        registers = [
            (self + start)._load(register_lanes, min(count - start, register_lanes))
            if start < count
            else full(0, register_lanes, FLOAT32)
            for start in range(0, lanes, register_lanes)
        ]
        return Vector(concatenate([register.ir for register in registers]))

    def _load(self, lanes: int, count: int) -> Vector:
        """Emits one load: a masked one, or else a short one that is padded with zeros."""
        builder = get_builder()
        vector_type = ir.VectorType(self._element_type, lanes)
        has_masked_load = host.has_feature("avx" if self.dtype.itemsize >= 4 else "avx512bw")
        if count < lanes and has_masked_load:
            operands = (self.ir, INT32(1), is_lane_below(count, lanes).ir, vector_type(None))
            return formats.decode(call_intrinsic("masked.load", vector_type, *operands), self.dtype)
        stored = builder.load(self.ir, align=1, typ=ir.VectorType(self._element_type, count))
        if count < lanes:
            stored = shuffle(stored, stored.type(None), [min(i, count) for i in range(lanes)])
        return formats.decode(stored, self.dtype)

    def store(self, vector: Vector, count: int | None = None) -> None:
        """Rounds `vector` to `dtype`, and stores its first `count` lanes, by default all."""
        count = count or vector.lanes
        stored = formats.encode(vector, self.dtype)
        # AVX2 has masked stores too, but on AMD processors they are slower than several plain ones.
        if count < vector.lanes and host.has_feature("avx512bw"):
            mask = is_lane_below(count, vector.lanes).ir
            call_intrinsic("masked.store", VOID, stored, self.ir, INT32(1), mask)
            return
        if count < vector.lanes:
            stored = shuffle(stored, stored, range(count))
        get_builder().store(stored, self.ir, align=1)

    def count_to_cache_line(self) -> Scalar:
        """Returns the number of elements from this address to the next cache line boundary."""
        return ((0 - self.address) & (host.CACHE_LINE_BYTES - 1)) // self.dtype.itemsize

    def stream(self, vector: Vector) -> None:
        """Stores `vector` with non-temporal stores, which bypass the cache.

        An ordinary store first reads its cache line from memory. These do not, provided that
        consecutive calls fill whole, aligned cache lines. Other threads are sure to see the
        values only after `emit_fence`.
        """
        self._stream(formats.encode(vector, self.dtype), vector.lanes * self.dtype.itemsize)

    def stream_line_from(self, source: "Pointer") -> None:
        """Copies one cache line from `source` to this aligned address, as `stream` stores."""
        line_type = ir.VectorType(ir.IntType(8), host.CACHE_LINE_BYTES)
        self._stream(get_builder().load(source.ir, align=1, typ=line_type), host.CACHE_LINE_BYTES)

    def _stream(self, stored: ir.Value, byte_count: int) -> None:
        builder = get_builder()
        # LLVM drops the non-temporal hint from a store of bfloat16, so the bits are stored as
        # float32. The arithmetic fence emits no instruction, but keeps LLVM from undoing the cast.
        words = builder.bitcast(stored, ir.VectorType(ir.FloatType(), byte_count // 4))
        words = call_intrinsic("arithmetic.fence", words.type, words)
        store = builder.store(words, self.ir, align=min(byte_count, host.CACHE_LINE_BYTES))
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    def prefetch(self, count: int) -> None:
        """Starts to load `count` elements into the cache. The addresses need not be valid."""
        for offset in range(0, count, host.CACHE_LINE_BYTES // self.dtype.itemsize):
            read_into_l1_data_cache = (INT32(0), INT32(3), INT32(1))
            call_intrinsic("prefetch", VOID, (self + offset).ir, *read_into_l1_data_cache)

    def fetch_add(self, amount: Index) -> Scalar:
        """Atomically adds to an integer, and returns its previous value."""
        return Scalar(get_builder().atomic_rmw("add", self.ir, to_ir(amount), "acq_rel"))

    def load_atomic(self) -> Scalar:
        """Loads an integer that other threads change with `fetch_add`, with acquire ordering."""
        return Scalar(get_builder().load_atomic(self.ir, "acquire", WORD.itemsize, typ=INT64))


def allocate_stack(count: int, dtype: np.dtype) -> Pointer:
    """Allocates `count` uninitialised elements, aligned to a cache line, on the stack.

    The memory is valid until the function that is being traced returns.
    """
    builder = get_builder()
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(formats.get_element_type(dtype), count))
    memory.align = host.CACHE_LINE_BYTES
    memory.type = _POINTER_TYPE  # llvmlite would give it the type of a pointer to the array.
    return Pointer(memory, dtype)


def emit_fence() -> None:
    """Makes all earlier stores, non-temporal ones included, visible before any later store."""
    get_builder().fence("seq_cst")


def request_huge_pages(pointer: Pointer, count: Index) -> None:
    """Asks Linux to back `count` elements at `pointer` with huge pages.

    The first write to each page of a new allocation causes a page fault. With ordinary pages,
    those faults take longer than the writes.
    """
    if host.is_system("linux"):
        start = pointer.address & -mmap.PAGESIZE
        call_external("madvise", start, (pointer + count).address - start, _MADV_HUGEPAGE)
