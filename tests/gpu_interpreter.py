"""A back end that runs the GPU kernels in Pallas's interpreter, on the CPU."""

import contextlib
import dataclasses
import io
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from unittest import mock

import jax

from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.backends.interface import GpuSpec
from jax_layernorm._src.backends.mosaic_gpu.backend import MosaicGpuBackend

# On a GPU this small, a few dozen rows give each block several tiles.
_SMALL_GPU = GpuSpec(multiprocessor_count=1)

# The interpreter has one global memory, and must not see the caller's mesh, which is per thread.
_worker = ThreadPoolExecutor(1)


def install_backend():
    """Returns a context in which implementation="mosaic_gpu" means this module."""
    return mock.patch.dict(
        dispatch.BACKENDS, mosaic_gpu=dispatch.Registration("cpu", InterpretedBackend)
    )


def compile_interpreted(function, *types):
    """Compiles `function` with kernels that raise on a race or an access out of bounds."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    checked = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    with checked, jax.default_device("cpu"):
        compiled = jax.jit(function).lower(*types).compile()

    def run(*operands):
        with contextlib.redirect_stdout(io.StringIO()) as report:  # JAX 0.11 only prints races
            results = jax.device_get(compiled(*operands))
        assert "RACE DETECTED" not in report.getvalue(), report.getvalue()
        return results

    return run, _get_types(compiled.out_info)


def _get_types(tree):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)


@cache
def _compile(method, backend, types):
    backend = MosaicGpuBackend(backend.target._replace(gpu=_SMALL_GPU), backend.config)
    return _worker.submit(compile_interpreted, partial(method, backend), *types).result()


def _call(method, backend, *operands):
    # The kernels read neither hint, so calls that differ only in them share a compiled program.
    config = dataclasses.replace(backend.config, training=False, has_moderate_epsilon=False)
    backend = MosaicGpuBackend(backend.target, config)
    run, results = _compile(method, backend, _get_types(operands))

    def callback(operands):
        return _worker.submit(run, *jax.device_get(operands)).result()

    # The interpreter has ordered effects, which the lowering of a pure primitive cannot hold.
    return jax.pure_callback(callback, results, operands)


class InterpretedBackend(MosaicGpuBackend):
    def forward(self, inputs):
        return _call(MosaicGpuBackend.forward, self, inputs)

    def backward(self, inputs, cotangents):
        return _call(MosaicGpuBackend.backward, self, inputs, cotangents)
