"""oneDNN's layer normalization and group normalization, called through its C API.

The calls have no framework around them, reuse their buffers and take float32 parameters, which is
oneDNN's fastest use. conda-forge packages the library as `onednn`. Put the conda environment's lib
directory in LD_LIBRARY_PATH, because oneDNN also needs the C++ library from there.
"""

import ctypes
import ctypes.util
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from benchmarks.norms import EPSILON, NormOptions

# The constants below come from dnnl_types.h and dnnl_common_types.h, version 3.
DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
_CPU_ENGINE = 1
_IN_ORDER_STREAM = 1
_USE_SCALE_AND_SHIFT = 6
_STATUS_UNIMPLEMENTED = 3
_FORWARD_TRAINING = 64
_FORWARD_INFERENCE = 96
_BACKWARD = 128
_MAX_RANK = 12
# An activation's algorithm, and its two coefficients.
_ACTIVATIONS = {"relu": (0x20, c_float(0), c_float(0)), "silu": (0x2C, c_float(1), c_float(0))}
_ARGUMENT_INDICES = {
    "source": 1,
    "destination": 17,
    "mean": 49,
    "variance": 50,
    "scale": 51,
    "shift": 52,
    "source_gradient": 129,
    "destination_gradient": 145,
    "scale_gradient": 255,
    "shift_gradient": 256,
}


class _Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


class _Tensor(NamedTuple):
    """An array, and oneDNN's handles of its layout and its memory."""

    array: np.ndarray  # keeps the memory alive, since oneDNN holds only its address
    descriptor: c_void_p
    memory: c_void_p


class _Step:
    """A oneDNN primitive with its arguments, whose keywords are keys of _ARGUMENT_INDICES."""

    def __init__(self, descriptor: c_void_p, **tensors: _Tensor) -> None:
        self._tensors = tensors
        self._primitive = _create_handle("primitive_create", descriptor)
        arguments = [_Argument(_ARGUMENT_INDICES[name], tensors[name].memory) for name in tensors]
        self._arguments = (_Argument * len(arguments))(*arguments)

    def execute(self, stream: c_void_p) -> None:
        _call("primitive_execute", self._primitive, stream, len(self._arguments), self._arguments)


def get_version() -> str | None:
    """Returns oneDNN's version, or None if it is not installed."""
    if (library := _load_library()) is None:
        return None
    library.dnnl_version.restype = ctypes.POINTER(c_int)
    return ".".join(map(str, library.dnnl_version()[:3]))


def build_call(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray, dy: np.ndarray | None, options: NormOptions
) -> Callable[[], list[np.ndarray]]:
    """Returns a function that computes [y], or [y, dx] if `dy` is given.

    Raises:
        NotImplementedError: oneDNN has no implementation of the call on this processor.
    """
    if options.group_count:
        statistics_shape = (len(x), options.group_count)
        channel_axis = options.axis
    else:
        statistics_shape = x.shape[:-1]
        channel_axis = None
    source = _create_tensor(x, channel_axis)
    y = _create_tensor(x, channel_axis)
    parameters = {
        "scale": _create_tensor(np.float32(scale)),
        "shift": _create_tensor(np.float32(bias)),
    }
    statistics = {
        name: _create_tensor(np.zeros(statistics_shape, np.float32))
        for name in ("mean", "variance")
    }
    if options.group_count:
        norm = _Norm("group_normalization", source.descriptor, c_int64(options.group_count))
    else:
        norm = _Norm("layer_normalization", source.descriptor, statistics["mean"].descriptor)

    if dy is None:
        forward = norm.describe_forward(_FORWARD_INFERENCE, options.activation)
        return _bind_steps([_Step(forward, source=source, destination=y, **parameters)], [y])

    norm_output = _create_tensor(x, channel_axis) if options.activation else y
    cotangent = _create_tensor(dy, channel_axis)
    forward = norm.describe_forward(_FORWARD_TRAINING, activation=None)
    steps = [_Step(forward, source=source, destination=norm_output, **parameters, **statistics)]
    if options.activation:
        steps += _build_activation_steps(options.activation, norm_output, y, cotangent)
        cotangent = norm_output
    dx = _create_tensor(x, channel_axis)
    backward_step = _Step(
        norm.describe_backward(forward),
        source=source,
        scale=parameters["scale"],
        destination_gradient=cotangent,
        source_gradient=dx,
        scale_gradient=_create_tensor(np.float32(scale)),
        shift_gradient=_create_tensor(np.float32(bias)),
        **statistics,
    )
    return _bind_steps([*steps, backward_step], [y, dx])


class _Norm(NamedTuple):
    """Creates the primitive descriptors of a norm."""

    name: str  # the prefix of oneDNN's functions
    layout: c_void_p  # of x, y and their gradients
    argument: c_int64 | c_void_p  # the group count, or the layout of a layer norm's statistics

    def describe_forward(self, propagation_kind: int, activation: str | None) -> c_void_p:
        attributes = _create_handle("primitive_attr_create")
        if activation:
            post_operations = _create_handle("post_ops_create")
            _call("post_ops_append_eltwise", post_operations, *_ACTIVATIONS[activation])
            _call("primitive_attr_set_post_ops", attributes, post_operations)
        return self._describe("forward", propagation_kind, [self.layout] * 2, attributes)

    def describe_backward(self, forward: c_void_p) -> c_void_p:
        return self._describe("backward", _BACKWARD, [self.layout] * 3, forward, None)

    def _describe(
        self, direction: str, propagation_kind: int, layouts: list[c_void_p], *rest: Any
    ) -> c_void_p:
        return _create_handle(
            f"{self.name}_{direction}_primitive_desc_create",
            _get_engine(),
            propagation_kind,
            *layouts,
            self.argument,
            c_float(EPSILON),
            _USE_SCALE_AND_SHIFT,
            *rest,
        )


def _build_activation_steps(name: str, source: _Tensor, y: _Tensor, dy: _Tensor) -> list[_Step]:
    """Returns steps that write the activation to `y`, and replace `source` with its gradient."""
    algorithm, *coefficients = _ACTIVATIONS[name]
    layout = source.descriptor
    engine = _get_engine()
    forward_arguments = (engine, _FORWARD_TRAINING, algorithm, layout, layout, *coefficients, None)
    forward = _create_handle("eltwise_forward_primitive_desc_create", *forward_arguments)
    backward_arguments = (engine, algorithm, layout, layout, layout, *coefficients, forward, None)
    backward = _create_handle("eltwise_backward_primitive_desc_create", *backward_arguments)
    return [
        _Step(forward, source=source, destination=y),
        _Step(backward, source=source, destination_gradient=dy, source_gradient=source),
    ]


def _bind_steps(
    steps: Sequence[_Step], results: Sequence[_Tensor]
) -> Callable[[], list[np.ndarray]]:
    stream = _create_handle("stream_create", _get_engine(), _IN_ORDER_STREAM)
    arrays = [result.array for result in results]

    def run_steps() -> list[np.ndarray]:
        for step in steps:
            step.execute(stream)
        _call("stream_wait", stream)
        return arrays

    return run_steps


def _create_tensor(values: np.ndarray, channel_axis: int | None = None) -> _Tensor:
    """Copies `values`. Any `channel_axis` is described as axis 1, where oneDNN expects it."""
    # The copy starts on a cache line, as JAX's and PyTorch's arrays do.
    padded = np.empty(values.nbytes + 64, np.uint8)
    aligned = padded[-padded.ctypes.data % 64 :][: values.nbytes]
    array = aligned.view(values.dtype).reshape(values.shape)
    array[...] = values

    view = array if channel_axis is None else np.moveaxis(array, channel_axis, 1)
    sizes = (c_int64 * _MAX_RANK)(*view.shape)
    strides = (c_int64 * _MAX_RANK)(*(stride // view.itemsize for stride in view.strides))
    dtype = DTYPES[array.dtype.name]
    descriptor = _create_handle("memory_desc_create_with_strides", view.ndim, sizes, dtype, strides)
    memory = _create_handle("memory_create", descriptor, _get_engine(), c_void_p(array.ctypes.data))
    return _Tensor(array, descriptor, memory)


@cache
def _load_library() -> ctypes.CDLL | None:
    path = ctypes.util.find_library("dnnl")
    return ctypes.CDLL(path) if path else None


@cache
def _get_engine() -> c_void_p:
    return _create_handle("engine_create", _CPU_ENGINE, c_size_t(0))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_load_library(), f"dnnl_{name}")(*arguments):
        error = NotImplementedError if status == _STATUS_UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{name} returned status {status}")


def _create_handle(name: str, *arguments: Any) -> c_void_p:
    """Calls a function whose first parameter receives a new handle, and returns the handle."""
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle
