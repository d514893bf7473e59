"""Converts between float32 and bfloat16, which is its upper 16 bits, with integer instructions."""

from llvmlite import ir

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.tracing import INT16, INT32, call_intrinsic, get_builder
from jax_layernorm._src.llvm.vectors import (
    concatenate,
    hide_from_optimizer,
    reinterpret,
    shuffle,
    splat_constant,
)


def widen_bits(stored: ir.Value) -> ir.Value:
    """Returns the bits of the float32s that equal the bfloat16 elements of `stored`."""
    builder = get_builder()
    lanes = stored.type.count
    if lanes != 8 or not _is_avx2():
        bits = builder.zext(stored, ir.VectorType(INT32, lanes))
        return builder.shl(bits, splat_constant(bits.type, 16))
    # The code above takes two instructions after the load. On AVX2 one is enough: the load copies
    # the elements to both halves of a register at no cost, and a byte shuffle puts them in place.
    zero = -1  # this index makes the shuffle write a zero
    indices = [index for byte in range(0, 16, 2) for index in (zero, zero, byte, byte + 1)]
    words = reinterpret(stored, ir.DoubleType(), 2)
    repeated = shuffle(words, words, [0, 1, 0, 1])
    return _shuffle_bytes(hide_from_optimizer(repeated), indices)


def _shuffle_bytes(register: ir.Value, indices: list[int]) -> ir.Value:
    """Emits AVX2's byte shuffle, whose `indices` select within each half of the register."""
    data = reinterpret(register, ir.IntType(8), 32)
    return call_intrinsic("x86.avx2.pshuf.b", data.type, data, data.type(indices))


def _is_avx2() -> bool:
    return host.has_feature("avx2") and not host.has_feature("avx512f")


def round_floats(floats: ir.Value) -> ir.Value:
    """Rounds float32s to the nearest bfloat16, with ties to even, and returns the bits.

    The floats are split into their low and high 16 bits first, so that each further instruction
    handles two registers of floats. Any NaN must be quiet, as every result of arithmetic is.
    """
    builder = get_builder()
    lanes = floats.type.count
    if lanes >= 16 and _is_avx2():
        low, high = _split_halves_on_avx2(floats)
        # Swapping bits 2 and 3 of each lane's index restores the original order.
        order = [lane & ~12 | (lane & 4) << 1 | (lane & 8) >> 1 for lane in range(lanes)]
    else:
        halves = reinterpret(floats, INT16, 2 * lanes)
        low = shuffle(halves, halves, range(0, 2 * lanes, 2))
        high = shuffle(halves, halves, range(1, 2 * lanes, 2))
        order = list(range(lanes))

    def splat(value: int) -> ir.Value:
        return splat_constant(high.type, value)

    # A tie has low = 0x8000, and must round up only if `high` is odd. So `high`'s last bit is
    # ORed into `low`.
    low = builder.or_(low, builder.and_(high, splat(1)))
    is_rounded_up = builder.icmp_unsigned(">", low, splat(0x8000))
    # Subtracting a true condition, which is -1, adds 1. That must not turn a NaN into a zero:
    # saturation keeps 0x7FFF, and the unsigned maximum restores 0xFFFF.
    rounded = call_intrinsic("ssub.sat", high.type, high, builder.sext(is_rounded_up, high.type))
    rounded = call_intrinsic("umax", high.type, rounded, high)
    return shuffle(rounded, rounded, order)


def _split_halves_on_avx2(floats: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the low and the high 16 bits of each float.

    In each run of 16 lanes, lanes 4 to 7 change places with lanes 8 to 11. That order needs no
    shuffle between the halves of a register.
    """
    lanes = floats.type.count
    low_then_high = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15] * 2
    registers = [shuffle(floats, floats, range(start, start + 8)) for start in range(0, lanes, 8)]
    sorted_bytes = concatenate([_shuffle_bytes(register, low_then_high) for register in registers])
    words = reinterpret(sorted_bytes, ir.DoubleType(), lanes // 2)
    words = hide_from_optimizer(words)  # LLVM would merge these shuffles into slower ones
    low_words = [start + word for start in range(0, lanes // 2, 8) for word in (0, 4, 2, 6)]
    low = shuffle(words, words, low_words)
    high = shuffle(words, words, [word + 1 for word in low_words])
    return reinterpret(low, INT16, lanes), reinterpret(high, INT16, lanes)
