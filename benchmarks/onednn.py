"""oneDNN's layer normalization, through its C API. conda-forge has it as `onednn`.

It is called bare, into buffers that it reuses, with float32 parameters: its fastest use. Put a
conda environment's lib directory in LD_LIBRARY_PATH, since it needs the C++ library from there too.
"""

import ctypes
import ctypes.util
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

# From dnnl_types.h and dnnl_common_types.h, version 3.
DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
_CPU, _IN_ORDER, _SCALE_AND_SHIFT, _UNIMPLEMENTED = 1, 1, 6, 3
_TRAINING, _INFERENCE, _BACKWARD = 64, 96, 128
_INDICES = {"x": 1, "y": 17, "mean": 49, "variance": 50, "scale": 51, "bias": 52}
_INDICES |= {"dx": 129, "dy": 145, "dscale": 255, "dbias": 256}


class _Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


@cache
def _library() -> ctypes.CDLL | None:
    path = ctypes.util.find_library("dnnl")
    return ctypes.CDLL(path) if path else None


def get_version() -> str | None:
    """None if it is not installed."""
    if (library := _library()) is None:
        return None
    library.dnnl_version.restype = ctypes.POINTER(c_int)
    return ".".join(map(str, library.dnnl_version()[:3]))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"dnnl_{name}")(*arguments):
        error = NotImplementedError if status == _UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{name} returned status {status}")


def _create(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


@cache
def _engine_and_stream() -> tuple[c_void_p, c_void_p]:
    engine = _create("engine_create", _CPU, c_size_t(0))
    return engine, _create("stream_create", engine, _IN_ORDER)


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as JAX's and PyTorch's arrays do."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def build_call(x: Any, scale: Any, bias: Any, dy: Any, epsilon: float) -> Callable[[], Any]:
    """A call that returns y and, given dy, dx. Raises NotImplementedError if oneDNN cannot."""
    engine, stream = _engine_and_stream()
    shape, x = x.shape, np.asarray(x).reshape(-1, x.shape[-1])
    scale, bias, per_row = np.float32(scale), np.float32(bias), np.zeros(len(x), np.float32)
    arrays = {"x": x, "y": x, "scale": scale, "bias": bias}
    if dy is not None:
        arrays |= {"mean": per_row, "variance": per_row, "dscale": scale, "dbias": bias}
        arrays |= {"dy": np.asarray(dy).reshape(x.shape), "dx": x}
    arrays = {name: _aligned(array) for name, array in arrays.items()}

    def describe(array: np.ndarray) -> c_void_p:
        sizes, dtype = (c_int64 * 12)(*array.shape), DTYPES[array.dtype.name]
        return _create("memory_desc_create_with_strides", array.ndim, sizes, dtype, None)

    memories = {
        name: _create("memory_create", describe(array), engine, c_void_p(array.ctypes.data))
        for name, array in arrays.items()
    }
    data, common = describe(x), (describe(per_row), c_float(epsilon), _SCALE_AND_SHIFT)
    name = "layer_normalization_{}_primitive_desc_create"
    kind = _INFERENCE if dy is None else _TRAINING
    plans = [_create(name.format("forward"), engine, kind, data, data, *common, None)]
    if dy is not None:
        layouts = data, data, data, *common
        plans.append(_create(name.format("backward"), engine, _BACKWARD, *layouts, plans[0], None))

    def bind(plan: c_void_p, names: str) -> tuple[Any, ...]:
        given = [_Argument(_INDICES[n], memories[n]) for n in names.split() if n in memories]
        primitive = _create("primitive_create", plan)
        return primitive, stream, len(given), (_Argument * len(given))(*given)

    operands = ["x y mean variance scale bias", "x dy mean variance scale dx dscale dbias"]
    steps = list(map(bind, plans, operands))
    results = [arrays[name].reshape(shape) for name in ("y", "dx") if name in arrays]

    def call() -> Any:
        for step in steps:
            _call("primitive_execute", *step)
        _call("stream_wait", stream)
        return results

    weakref.finalize(call, arrays.clear)  # oneDNN holds only their addresses
    return call
