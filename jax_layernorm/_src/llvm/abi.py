"""The parts of XLA's FFI (xla/ffi/api/c_api.h) that the handler touches, as NumPy records.

Each record has the name of its C struct, without the prefix `XLA_FFI_`. XLA adds fields only at
the end of a struct, so each record stops at the last field that is used here.
"""

import jaxlib.version
import numpy as np
from numpy.typing import DTypeLike

from jax_layernorm._src.llvm.memory import BYTE, Pointer, allocate_stack
from jax_layernorm._src.llvm.tracing import Index, Scalar

API_MAJOR = 0
# XLA rejects a handler whose API version is newer than its own, or is no longer supported.
API_MINOR = 6 if jaxlib.version.__version_info__ >= (0, 12, 2) else 4
EXTENSION_METADATA = 1

_POINTER = np.int64
_SIZE = np.int64
_INT = np.int32


def _define_struct(**fields: DTypeLike) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


_HEADER = {"struct_size": _SIZE, "extension_start": _POINTER}

Api_Version = _define_struct(**_HEADER, major_version=_INT, minor_version=_INT)
Metadata = _define_struct(struct_size=_SIZE, api_version=Api_Version, traits=_INT)
InternalExtension = _define_struct(struct_size=_SIZE, type=_INT, next=_POINTER)
Metadata_Extension = _define_struct(extension_base=InternalExtension, metadata=_POINTER)

Buffer = _define_struct(**_HEADER, dtype=_INT, data=_POINTER)
Args = _define_struct(**_HEADER, size=_SIZE, types=_POINTER, args=_POINTER)
Rets = _define_struct(**_HEADER, size=_SIZE, types=_POINTER, rets=_POINTER)
CallFrame = _define_struct(**_HEADER, api=_POINTER, ctx=_POINTER, stage=_INT, args=Args, rets=Rets)

Error_Destroy_Args = _define_struct(**_HEADER, error=_POINTER)
ThreadPool_Schedule_Args = _define_struct(**_HEADER, ctx=_POINTER, task=_POINTER, data=_POINTER)
ThreadPool_NumThreads_Args = _define_struct(**_HEADER, ctx=_POINTER, num_threads=_POINTER)

# XLA's table of function pointers. The fields with a leading underscore span unused functions.
Api = _define_struct(
    **_HEADER,
    api_version=Api_Version,
    internal_api=_POINTER,
    _before=(_POINTER, 2),
    Error_Destroy=_POINTER,
    _between=(_POINTER, 8),
    ThreadPool_Schedule=_POINTER,
    ThreadPool_NumThreads=_POINTER,
)


class Struct:
    """A traced reference to one of the structs above, whose fields are read as Scalars."""

    def __init__(self, address: Scalar, layout: np.dtype) -> None:
        self.address = address
        self._fields = dict(layout.fields or {})

    def __getitem__(self, field: str) -> Scalar:
        return self._get_pointer(field)[0]

    def __setitem__(self, field: str, value: Index) -> None:
        self._get_pointer(field)[0] = value

    def get_member(self, field: str) -> "Struct":
        """Returns a reference to a `field` that is itself a struct."""
        layout, offset, *_ = self._fields[field]
        return Struct(self.address + offset, layout)

    def _get_pointer(self, field: str) -> Pointer:
        dtype, offset, *_ = self._fields[field]
        return Pointer.from_address(self.address + offset, dtype)


def create_arguments(layout: np.dtype, **fields: Index) -> Struct:
    """Allocates the struct that one of XLA's functions takes, on the stack.

    Args:
        layout: One of the `*_Args` records above.
        **fields: The values of the struct's fields, other than those of the common header.
    """
    arguments = Struct(allocate_stack(layout.itemsize, BYTE).address, layout)
    for field, value in {"struct_size": layout.itemsize, "extension_start": 0, **fields}.items():
        arguments[field] = value
    return arguments
