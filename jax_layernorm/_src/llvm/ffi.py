"""Calls a traced kernel from a JAX program, through XLA's foreign function interface (FFI).

XLA calls a handler: a C function that takes a call frame, which lists the buffers of the arguments
and the results. Here the handler is traced and compiled too, so no Python runs at run time.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_layernorm._src.llvm import abi, compiler
from jax_layernorm._src.llvm.functions import (
    Parameter,
    Signature,
    compile_function,
    split_arguments,
    subroutine,
)
from jax_layernorm._src.llvm.memory import WORD, Pointer
from jax_layernorm._src.llvm.tracing import Scalar, Variable, emit_if, to_scalar

type Kernel = Callable[..., None]
type PyTree = Any


def call_kernel(
    name: str, kernel: Kernel, static: PyTree, integers: PyTree, arguments: PyTree, results: PyTree
) -> PyTree:
    """Compiles `kernel` if necessary, and adds a call of it to the JAX program being traced.

    The kernel is compiled for `static` and the dtypes, so one compilation serves all values of
    `integers` and all shapes.

    Args:
        name: The prefix of the custom call's name in the HLO.
        kernel: A traced function `kernel(frame, static, integers, arguments, results)`. `frame`
            is XLA's call frame, which `threads.parallel_for` needs.
        static: A pytree of hashable values, which the kernel receives unchanged.
        integers: A pytree of ints. The kernel receives a Scalar for each.
        arguments: A pytree of arrays. The kernel receives a Pointer for each.
        results: A pytree of ShapeDtypeStructs. The kernel receives a Pointer for each, to memory
            that is not initialised.

    Returns:
        The arrays that the kernel wrote, in the structure of `results`.

    Raises:
        CodeLimitError: The process may link no more functions.
        CompilerError: llvmlite failed.
    """
    signature, _ = split_arguments(
        static,
        jax.tree.map(lambda _: Parameter(), integers),
        *jax.tree.map(lambda buffer: Parameter(buffer.dtype), (arguments, results)),
    )
    flat_integers: Sequence[int] = jax.tree.leaves(integers)
    flat_arguments: Sequence[Array] = jax.tree.leaves(arguments)
    flat_results: Sequence[ShapeDtypeStruct] = jax.tree.leaves(results)
    counts = (len(flat_integers), len(flat_arguments), len(flat_results))
    handler_signature, _ = split_arguments(kernel, signature, counts, Parameter())
    symbol = compile_function(_handle_call, handler_signature, name)
    _register_handler(symbol)
    # JAX has no 64-bit integers by default, so each integer is passed as two 32-bit halves.
    packed_integers = np.array(flat_integers, np.int64).view(np.uint32)
    values = jax.ffi.ffi_call(symbol, flat_results)(packed_integers, *flat_arguments)
    return jax.tree.unflatten(jax.tree.structure(results), values)


@functools.cache
def _register_handler(symbol: str) -> None:
    """Registers the compiled handler `symbol` with XLA, under that name.

    An interrupt or a second thread can make this run twice. XLA accepts that, because the
    handler's address is the same.
    """
    handler = ctypes.c_void_p(compiler.get_address(symbol))
    jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(handler), platform="cpu")


def _handle_call(
    kernel: Kernel, signature: Signature, counts: tuple[int, int, int], frame_address: Scalar
) -> None:
    """The handler, which reads the buffers' addresses from the call frame and runs `kernel`.

    It always returns 0, which XLA reads as a null error. JAX has already checked the shapes, and
    a kernel cannot fail.
    """
    integer_count, argument_count, result_count = counts
    frame = abi.Struct(frame_address, abi.CallFrame)
    with emit_if(_answer_metadata_query(frame_address).equals(0)):
        arguments = _read_addresses(frame.get_member("args")["args"], 1 + argument_count)
        results = _read_addresses(frame.get_member("rets")["rets"], result_count)
        packed_integers = Pointer.from_address(arguments[0], WORD)
        integers = [packed_integers[index] for index in range(integer_count)]
        kernel(frame, *signature.bind([*integers, *arguments[1:], *results]))


def _read_addresses(array_address: Scalar, count: int) -> list[Scalar]:
    """Returns the data address of each buffer in an array of `count` pointers to `abi.Buffer`."""
    buffers = Pointer.from_address(array_address, WORD)
    return [abi.Struct(buffers[index], abi.Buffer)["data"] for index in range(count)]


@subroutine
def _answer_metadata_query(frame_address: Scalar) -> Scalar:
    """Writes the handler's API version if the frame asks for it, and returns whether it does.

    XLA makes such a call when the handler is registered. That frame has no buffers.
    """
    extension_address = abi.Struct(frame_address, abi.CallFrame)["extension_start"]
    is_query = Variable(to_scalar(0))
    with emit_if(extension_address):
        extension = abi.Struct(extension_address, abi.Metadata_Extension)
        is_query.set(extension.get_member("extension_base")["type"].equals(abi.EXTENSION_METADATA))
        with emit_if(is_query.get()):
            metadata = abi.Struct(extension["metadata"], abi.Metadata)
            metadata["traits"] = 0
            version = metadata.get_member("api_version")
            version["struct_size"] = abi.Api_Version.itemsize
            version["extension_start"] = 0
            version["major_version"] = abi.API_MAJOR
            version["minor_version"] = abi.API_MINOR
    return is_query.get()
