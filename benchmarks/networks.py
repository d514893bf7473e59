"""Whole networks, as functions of a norm and an input that run inside a compact linen module."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from benchmarks.norms import NormFactory, NormOptions, Output

# A norm layer creates its own parameters. It takes x, and optionally the keywords `mask` and
# `residual` and the fields of NormOptions.
type NormLayer = Callable[..., Output]
type Network = Callable[[NormLayer, Array], Array]

LAYER_COUNT = 2  # each case's norm_count depends on it
HEAD_WIDTH = 64
GROUP_COUNT = 32  # of a group norm


class NetworkModule(nn.Module):
    """The linen module that holds the parameters of `network`."""

    network: Network
    norm: NormLayer

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.network(self.norm, x)


class NormModule(nn.Module):
    """Holds a norm's float32 parameters, under the same names for every contender."""

    build_norm: NormFactory
    options: NormOptions

    @nn.compact
    def __call__(self, x: Array, mask: Array | None, residual: Array | None) -> Output:
        shapes = self.options.get_parameter_shapes(x.shape)
        params = {name: self.param(name, nn.initializers.ones, shapes[name]) for name in shapes}
        norm = self.build_norm(self.options, jax.ShapeDtypeStruct(x.shape, x.dtype))
        return norm(params, x, mask=mask, residual=residual)


def apply_dense(x: Array, width: int, use_bias: bool = True) -> Array:
    return nn.Dense(width, use_bias, dtype=x.dtype, param_dtype=x.dtype)(x)


def apply_attention(x: Array, use_bias: bool = True, head_norm: NormLayer | None = None) -> Array:
    width = x.shape[-1]
    head_shape = (*x.shape[:-1], width // HEAD_WIDTH, HEAD_WIDTH)
    query, key, value = (apply_dense(x, width, use_bias).reshape(head_shape) for _ in range(3))
    if head_norm is not None:
        query = head_norm(query)
        key = head_norm(key)
    attended = jax.nn.dot_product_attention(query, key, value)
    return apply_dense(attended.reshape(x.shape), width, use_bias)


def apply_mlp(x: Array) -> Array:
    width = x.shape[-1]
    return apply_dense(nn.gelu(apply_dense(x, 4 * width)), width)


def apply_gated_mlp(x: Array) -> Array:
    dense = partial(apply_dense, use_bias=False)
    width = x.shape[-1]
    return dense(nn.silu(dense(x, 3 * width)) * dense(x, 3 * width), width)


def apply_gpt_block(norm: NormLayer, x: Array) -> Array:
    x += apply_attention(norm(x))
    return x + apply_mlp(norm(x))


def apply_gpt(norm: NormLayer, x: Array) -> Array:
    for _ in range(LAYER_COUNT):
        x = apply_gpt_block(norm, x)
    return x


def apply_gpt_with_fused_add(norm: NormLayer, x: Array) -> Array:
    """Each norm but the first also adds the preceding branch to the residual stream."""
    branch = apply_attention(norm(x))
    for apply_branch in ([apply_attention, apply_mlp] * LAYER_COUNT)[1:]:
        y, x = norm(branch, residual=x)
        branch = apply_branch(y)
    return x + branch


def apply_scanned_gpt(norm: NormLayer, x: Array) -> Array:
    """Runs the blocks with `scan`, and each block under `checkpoint`."""

    def apply_block(block: nn.Module, x: Array, _: None) -> tuple[Array, None]:
        return block(x), None

    scan = nn.scan(
        nn.remat(apply_block, prevent_cse=False),
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=LAYER_COUNT,
    )
    return scan(NetworkModule(apply_gpt_block, norm), x, None)[0]


def apply_bert(norm: NormLayer, x: Array) -> Array:
    for _ in range(LAYER_COUNT):
        x = norm(x + apply_attention(x))
        x = norm(x + apply_mlp(x))
    return x


def apply_llama(norm: NormLayer, x: Array) -> Array:
    for _ in range(LAYER_COUNT):
        x += apply_attention(norm(x, center=False), use_bias=False)
        x += apply_gated_mlp(norm(x, center=False))
    return x


def apply_gemma(norm: NormLayer, x: Array) -> Array:
    """Has an RMSNorm before and after each branch, and on each head's queries and keys."""
    rms_norm = partial(norm, center=False)
    for _ in range(LAYER_COUNT):
        x += rms_norm(apply_attention(rms_norm(x), use_bias=False, head_norm=rms_norm))
        x += rms_norm(apply_gated_mlp(rms_norm(x)))
    return x


def apply_vit(norm: NormLayer, x: Array) -> Array:
    """Has a LayerNorm on each head's queries and keys, which XLA prefers to store transposed."""
    for _ in range(LAYER_COUNT):
        x += apply_attention(norm(x), head_norm=norm)
        x += apply_mlp(norm(x))
    return x


def apply_dit(norm: NormLayer, x: Array) -> Array:
    """Uses adaLN: a norm without parameters, and then a scale and a shift for each example."""
    condition = x[:, :1]
    for apply_branch in [apply_attention, apply_mlp] * LAYER_COUNT:
        shift, scale, gate = jnp.split(apply_dense(condition, 3 * x.shape[-1]), 3, -1)
        y = norm(x, has_parameters=False)
        x += gate * apply_branch(y * (1 + scale) + shift)
    return x


def apply_stack(
    norm: NormLayer,
    x: Array,
    activation: Callable[[Array], Array] = nn.gelu,
    depth: int = 2 * LAYER_COUNT,
    width: int | None = None,
    output_width: int | None = None,
) -> Array:
    """Applies a dense layer, a norm and `activation`, `depth` times. The widths default to x's."""
    width = width or x.shape[-1]
    for _ in range(depth):
        x = activation(norm(apply_dense(x, width)))
    return apply_dense(x, output_width or width)


def apply_fused_stack(norm: NormLayer, x: Array) -> Array:
    return apply_stack(partial(norm, activation="silu"), x, activation=lambda y: y)


def apply_masked_stack(norm: NormLayer, x: Array) -> Array:
    return apply_stack(partial(norm, mask=x[:1] > -1), x)


def apply_channels_first(norm: NormLayer, x: Array) -> Array:
    """x has shape (batch, channels, pixels)."""
    channel_count = x.shape[1]
    for _ in range(2 * LAYER_COUNT):
        mix = nn.Einsum((channel_count,) * 2, "bcp,cd->bdp", False, x.dtype, x.dtype)
        x = nn.gelu(norm(mix(x), axis=1))
    return x


def apply_convnext_block(norm: NormLayer, x: Array) -> Array:
    width = x.shape[-1]
    return x + apply_mlp(norm(nn.Conv(width, (7, 7), feature_group_count=width)(x)))


def apply_unet_block(norm: NormLayer, x: Array) -> Array:
    branch = x
    for _ in range(2):
        branch = nn.Conv(x.shape[-1], (3, 3))(nn.silu(norm(branch)))
    return x + branch


def apply_group_norm_block(norm: NormLayer, x: Array) -> Array:
    """The residual block of a diffusion UNet: two group norms with SiLU, and two convolutions."""
    branch = x
    for _ in range(2):
        convolve = nn.Conv(x.shape[-1], (3, 3), dtype=x.dtype, param_dtype=x.dtype)
        branch = convolve(norm(branch, group_count=GROUP_COUNT, activation="silu"))
    return x + branch


def apply_group_norm_stack(norm: NormLayer, x: Array) -> Array:
    """Group norms with SiLU between dense layers, which need no GPU to compile as cuDNN does."""
    fused_norm = partial(norm, group_count=GROUP_COUNT, activation="silu")
    return apply_stack(fused_norm, x, activation=lambda y: y)


def apply_pair_update(norm: NormLayer, pair: Array) -> Array:
    """The gated projection, output norm and transition of AlphaFold's pair representation."""
    width = pair.shape[-1]
    normalized = norm(pair)
    gated = nn.sigmoid(apply_dense(normalized, width)) * apply_dense(normalized, width)
    pair += apply_dense(norm(gated), width)
    return pair + apply_dense(nn.relu(apply_dense(norm(pair), 2 * width)), width)


def apply_after_gelu(norm: NormLayer, x: Array) -> Array:
    """Normalises the result of GELU, which XLA can fuse with Flax's layer but not with a kernel."""
    return norm(nn.gelu(x + x[:1]))
