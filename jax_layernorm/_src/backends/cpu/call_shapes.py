"""The shapes and dtypes of one call, from which its variant and its schedule are chosen."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jax_layernorm._src.backends.canonical import CanonicalShape
from jax_layernorm._src.backends.cpu import blocks
from jax_layernorm._src.core.operands import Inputs, NormConfig, Outputs, Shaped, get_full_shape
from jax_layernorm._src.llvm import host

_LAST_LEVEL_CACHE_BYTES = 24 << 20  # a typical share of that cache for one process


@dataclass(frozen=True)
class CallShapes:
    """The operands and the results of a call, in the shapes that canonical.py gives them.

    If `channels_per_sample` is above 1, each sample of those shapes is in fact one channel.
    """

    config: NormConfig
    inputs: Inputs[jax.Array]
    cotangents: Outputs[jax.Array]
    outputs: Outputs[Shaped]
    gradients: Inputs[Shaped]
    channels_per_sample: int

    @cached_property
    def buffers(self) -> list[Shaped]:
        return jax.tree.leaves((self.inputs, self.cotangents, self.outputs, self.gradients))

    @cached_property
    def large_operands(self) -> list[Shaped]:
        """The operands that have a value per element of x."""
        inputs = self.inputs
        return jax.tree.leaves((inputs.x, inputs.residual, inputs.mask, self.cotangents))

    @cached_property
    def large_results(self) -> list[Shaped]:
        """The results that have a value per element of x."""
        return jax.tree.leaves((self.outputs, self.gradients.x))

    @cached_property
    def parameters(self) -> list[Shaped]:
        """Any scale and bias. The backward pass may have only the gradient of the bias."""
        return jax.tree.leaves((self.inputs.scale, self.inputs.bias, self.gradients.bias))

    @cached_property
    def shape(self) -> CanonicalShape:
        return CanonicalShape(*get_full_shape(*self.buffers))

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def sample_count(self) -> int:
        return self.element_count // self.shape.feature_count

    @property
    def compute_dtype(self) -> np.dtype:
        return self.inputs.epsilon.dtype

    @property
    def is_columns(self) -> bool:
        return self.shape.column_count > 1

    @property
    def line_length(self) -> int:
        """The length of the contiguous dimension. See `blocks.Layout`."""
        return self.shape.column_count if self.is_columns else self.shape.feature_count

    @property
    def segment_count(self) -> int:
        segment_size = blocks.get_segment_size(self.compute_dtype, self.is_columns)
        return blocks.count_pieces(self.shape.feature_count, segment_size)

    @property
    def sample_bytes(self) -> int:
        """The bytes that are read for one sample."""
        element_bytes = sum(operand.dtype.itemsize for operand in self.large_operands)
        return self.shape.feature_count * element_bytes

    @property
    def total_bytes(self) -> int:
        """The size of all operands and results."""
        return sum(buffer.size * buffer.dtype.itemsize for buffer in self.buffers)

    @property
    def should_bypass_caches(self) -> bool:
        """Whether the results would be evicted from the caches before they are read."""
        if host.is_arm():  # Arm's cores detect runs of whole cache lines, and stream them unasked.
            return False
        # In training, the buffers of the forward and the backward pass compete for the cache.
        pass_count = 2 if self.config.training else 1
        return pass_count * self.total_bytes >= _LAST_LEVEL_CACHE_BYTES

    @property
    def has_streamable_rows(self) -> bool:
        """Whether rows can be streamed tile by tile, with no copy on the stack."""
        # Two results that are streamed tile by tile can be 1.7 times slower than staged ones.
        return self.fills_cache_lines(self.shape.feature_count) and len(self.large_results) == 1

    def fills_cache_lines(self, element_count: int) -> bool:
        """Returns whether `element_count` elements of each large result are whole cache lines."""
        sizes = [element_count * result.dtype.itemsize for result in self.large_results]
        return all(size % host.CACHE_LINE_BYTES == 0 for size in sizes)
