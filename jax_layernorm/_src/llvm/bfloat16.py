"""Conversions of bfloat16, the upper half of a float32, with integer instructions."""

from llvmlite import ir

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.tracing import INT16, INT32, call_intrinsic, get_builder
from jax_layernorm._src.llvm.vectors import concatenate, reinterpret, shuffle, splat_constant


def widen_bits(stored: ir.Value) -> ir.Value:
    """The bits of float32s, of which each element is the upper half."""
    builder = get_builder()
    lanes = stored.type.count
    if lanes != 8 or not _is_avx2():
        bits = builder.zext(stored, ir.VectorType(INT32, lanes))
        return builder.shl(bits, splat_constant(bits.type, 16))
    # A load can fill both halves of a register at no cost, and one byte shuffle does the rest.
    # LLVM would extend and then shift.
    zero = -1
    indices = [index for byte in range(0, 16, 2) for index in (zero, zero, byte, byte + 1)]
    words = reinterpret(stored, ir.DoubleType(), 2)
    repeated = shuffle(words, words, [0, 1, 0, 1])
    return _shuffle_bytes(call_intrinsic("arithmetic.fence", repeated.type, repeated), indices)


def _shuffle_bytes(register: ir.Value, indices: list[int]) -> ir.Value:
    """AVX2's shuffle within each 16 bytes."""
    data = reinterpret(register, ir.IntType(8), 32)
    return call_intrinsic("x86.avx2.pshuf.b", data.type, data, data.type(indices))


def _is_avx2() -> bool:
    return host.has_feature("avx2") and not host.has_feature("avx512f")


def round_floats(floats: ir.Value) -> ir.Value:
    """Works on 16-bit lanes, so that each instruction serves two registers of floats.

    A NaN must be quiet, as every result of arithmetic is.
    """
    builder = get_builder()
    lanes = floats.type.count
    if lanes >= 16 and _is_avx2():
        low, high = _split_halves_on_avx2(floats)
        order = [lane & ~12 | (lane & 4) << 1 | (lane & 8) >> 1 for lane in range(lanes)]
    else:
        halves = reinterpret(floats, INT16, 2 * lanes)
        low, high = (shuffle(halves, halves, range(start, 2 * lanes, 2)) for start in (0, 1))
        order = list(range(lanes))

    def splat(value: int) -> ir.Value:
        return splat_constant(high.type, value)

    # Setting the last bit of `low` where `high` is odd breaks a tie upwards only there.
    low = builder.or_(low, builder.and_(high, splat(1)))
    is_rounded_up = builder.icmp_unsigned(">", low, splat(0x8000))
    # The NaNs 0x7FFF and 0xFFFF must not wrap to zero: saturation keeps one, and umax the other.
    rounded = call_intrinsic("ssub.sat", high.type, high, builder.sext(is_rounded_up, high.type))
    rounded = call_intrinsic("umax", high.type, rounded, high)
    return shuffle(rounded, rounded, order)


def _split_halves_on_avx2(floats: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The low and the high 16 bits, with lanes 4 to 7 and 8 to 11 of each 16 exchanged.

    That order needs no shuffle across the halves of a register.
    """
    lanes = floats.type.count
    low_then_high = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15] * 2
    registers = [shuffle(floats, floats, range(start, start + 8)) for start in range(0, lanes, 8)]
    sorted_bytes = concatenate([_shuffle_bytes(register, low_then_high) for register in registers])
    words = reinterpret(sorted_bytes, ir.DoubleType(), lanes // 2)
    words = call_intrinsic("arithmetic.fence", words.type, words)  # or LLVM undoes the sorting
    low_words = [start + word for start in range(0, lanes // 2, 8) for word in (0, 4, 2, 6)]
    low = shuffle(words, words, low_words)
    high = shuffle(words, words, [word + 1 for word in low_words])
    return reinterpret(low, INT16, lanes), reinterpret(high, INT16, lanes)
