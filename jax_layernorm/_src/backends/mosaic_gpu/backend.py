"""Decides which calls the GPU kernel supports, and reshapes their operands for it.

`kernels` is imported only once a call is accepted, because Pallas is slow to import.
"""

import math
from functools import partial

import jax
import numpy as np
from jax import Array

from jax_layernorm._src.backends.canonical import run_canonical
from jax_layernorm._src.backends.interface import KernelBackend, UnsupportedError
from jax_layernorm._src.core.operands import Inputs, Outputs, get_full_shape

# The kernel supports these feature counts. A row must consist of whole 16-byte vectors, and must
# fit in the registers of one block.
WIDTHS = range(64, 8192 + 1, 8)


class MosaicGpuBackend(KernelBackend):
    """Runs the forward and the backward pass as one GPU kernel each."""

    def forward(self, inputs: Inputs[Array]) -> Outputs[Array]:
        self.check_supported(inputs)
        from jax_layernorm._src.backends.mosaic_gpu import kernels

        kernel = partial(kernels.run_forward, self.config, self.target.gpu)
        return run_canonical(kernel, self.config, inputs)

    def backward(self, inputs: Inputs[Array], cotangents: Outputs[Array]) -> Inputs[Array]:
        self.check_supported(inputs)
        from jax_layernorm._src.backends.mosaic_gpu import kernels

        kernel = partial(kernels.run_backward, self.config, self.target.gpu)
        return run_canonical(kernel, self.config, inputs, cotangents)

    def check_supported(self, inputs: Inputs[Array]) -> None:
        if self.config.implementations is None:  # The kernel runs only if the caller names it.
            raise UnsupportedError("it has not run on hardware")
        super().check_supported(inputs)
        gpu = self.target.gpu
        if not gpu.is_ampere_or_later:
            raise UnsupportedError(
                f"compute capability must be 8.0 or later; {gpu.name} has {gpu.compute_capability}"
            )
        if inputs.mask is not None:
            raise UnsupportedError(f"mask must be None; got shape {inputs.mask.shape}")
        dtypes = [self.config.dtype, *(operand.dtype for operand in jax.tree.leaves(inputs))]
        if np.dtype(np.float64) in dtypes:
            raise UnsupportedError("dtypes must be float32, bfloat16 or float16; got float64")
        shape = get_full_shape(*inputs)
        width = math.prod(shape[axis] for axis in self.config.axes)
        if width not in WIDTHS:
            raise UnsupportedError(
                f"the feature count must be a multiple of {WIDTHS.step} from {WIDTHS[0]} to "
                f"{WIDTHS[-1]}; got {width}"
            )
        # The kernels' offsets have 32 bits. A partitioned call is checked again for each shard.
        if math.prod(shape) >= 2**31 and not self.target.is_partitioned:
            raise UnsupportedError(f"x must have under 2**31 elements; got shape {shape}")
